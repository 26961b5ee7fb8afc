//! Fetching a model from a stand-in for the hub.

use std::net::TcpListener;

use crate::finetuning::{TEXTS, fixtures, stocked};
use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// Has `tiny/bert` for those with the token, and sends them elsewhere for the files, as the hub does.
fn hub() -> String {
    serve(|path, headers| {
        let in_model =
            path.strip_prefix("/tiny/bert/resolve/").filter(|_| headers.contains("Bearer secret"));
        match (in_model.and_then(|rest| rest.split_once('/')), path.strip_prefix("/files/")) {
            (Some((_, name)), _) if fixtures().join("distilbert").join(name).exists() => (
                format!("302 Found\r\nX-Repo-Commit: {COMMIT}\r\nLocation: /files/{name}"),
                Vec::new(),
            ),
            (Some(_), _) => (format!("404 Not Found\r\nX-Repo-Commit: {COMMIT}"), Vec::new()),
            (_, Some(name)) => {
                ("200 OK".into(), std::fs::read(fixtures().join("distilbert").join(name)).unwrap())
            }
            _ => ("401 Unauthorized".into(), Vec::new()),
        }
    })
}

#[test]
fn a_model_is_fetched_once_and_failures_name_their_cause() {
    let (folder, hub) = (stocked(), hub());
    let closed =
        format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let run = |id: &str, variables: &[(&str, &str)], status, parts: &[&str]| {
        let mut command = folder.command(TEXTS, &format!("--model.pretrained={id} --data.file=reviews.csv --trainer.max_steps=1 --export=tuned"));
        Running::start(command.envs(variables.iter().copied())).expect(status, parts);
    };
    let online = [("HF_ENDPOINT", hub.as_str()), ("HF_TOKEN", "secret")];
    run("tiny/bret", &online, 1, &["\"tiny/bret\"", "no such model"]);
    run("tiny/bert", &online[..1], 1, &["HF_TOKEN"]);
    run("tiny/bert", &[("HF_ENDPOINT", &closed)], 1, &["cannot be reached"]);
    run("tiny/bert", &[online[0], ("HF_HUB_OFFLINE", "1")], 1, &["HF_HUB_OFFLINE"]);
    run("pictures/bert", &online, 1, &["give a file, a folder, or a hub id"]);

    run("tiny/bert", &online, 0, &["Downloading model.safetensors"]);
    assert!(
        folder
            .path(&format!(
                "cache/huggingface/hub/models--tiny--bert/snapshots/{COMMIT}/config.json"
            ))
            .is_file()
    );
    run("tiny/bert", &[("HF_ENDPOINT", &closed)], 0, &[]);
    assert_eq!(folder.read("tuned/tokenizer.json"), folder.read("distilbert/tokenizer.json"));
}
