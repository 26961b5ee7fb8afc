//! Fetching a model from a stand-in for the hub.

use crate::finetuning::{TEXTS, fixtures, stocked};
use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Has `tiny/bert` for those with the token, and sends them elsewhere for the files, as the hub does.
/// Every transfer breaks off after `most_bytes`.
fn hub(most_bytes: usize) -> String {
    serve(move |path, headers| {
        let in_model =
            path.strip_prefix("/tiny/bert/resolve/").filter(|_| headers.contains("Bearer secret"));
        match (in_model.and_then(|rest| rest.split_once('/')), path.strip_prefix("/files/")) {
            (Some((_, name)), _) if fixtures().join("distilbert").join(name).exists() => (
                format!("302 Found\r\nX-Repo-Commit: {COMMIT}\r\nLocation: /files/{name}"),
                Vec::new(),
            ),
            (Some(_), _) => (format!("404 Not Found\r\nX-Repo-Commit: {COMMIT}"), Vec::new()),
            (_, Some(name)) => {
                let file = std::fs::read(fixtures().join("distilbert").join(name)).unwrap();
                let range = headers
                    .lines()
                    .find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
                let (first, len) = (range.map_or(0, |first| first.parse().unwrap()), file.len());
                let status = range.map_or("200 OK".into(), |_| {
                    format!("206 Partial Content\r\nContent-Range: bytes {first}-{}/{len}", len - 1)
                });
                (
                    format!("{status}\r\nContent-Length: {}", len - first),
                    file[first..len.min(first + most_bytes)].to_vec(),
                )
            }
            _ => ("401 Unauthorized".into(), Vec::new()),
        }
    })
}

#[test]
fn a_model_is_fetched_once_and_failures_name_their_cause() {
    let weights = std::fs::read(fixtures().join("distilbert/model.safetensors")).unwrap();
    let (folder, hub, failing) = (stocked(), hub(weights.len() / 3), hub(weights.len() / 7));
    // Nothing can listen on port 0.
    let closed = "http://127.0.0.1:0";
    let run = |id: &str, variables: &[(&str, &str)], status, parts: &[&str]| {
        let mut command = folder.command(TEXTS, &format!("--model.pretrained={id} --data.file=reviews.csv --trainer.max_steps=1 --export=tuned"));
        Running::start(command.envs(variables.iter().copied())).expect(status, parts);
    };
    let online = [("HF_ENDPOINT", hub.as_str()), ("HF_TOKEN", "secret")];
    run("tiny/bret", &online, 1, &["\"tiny/bret\"", "no such model"]);
    run("tiny/bert", &online[..1], 1, &["HF_TOKEN"]);
    run("tiny/bert", &[("HF_ENDPOINT", closed)], 1, &["cannot be reached"]);
    run("tiny/bert", &[online[0], ("HF_HUB_OFFLINE", "1")], 1, &["HF_HUB_OFFLINE"]);
    run("pictures/bert", &online, 1, &["give a file, a folder, or a hub id"]);

    let cached = folder.path(&format!(
        "cache/huggingface/hub/models--tiny--bert/snapshots/{COMMIT}/model.safetensors"
    ));
    run(
        "tiny/bert",
        &[("HF_ENDPOINT", &failing), online[1]],
        1,
        &["cannot fetch model.safetensors"],
    );
    assert!(!cached.exists());
    run("tiny/bert", &online, 0, &["Downloading model.safetensors"]);
    assert!(std::fs::read(cached).unwrap() == weights);
    run("tiny/bert", &[("HF_ENDPOINT", closed)], 0, &[]);
    assert_eq!(folder.read("tuned/tokenizer.json"), folder.read("distilbert/tokenizer.json"));
}
