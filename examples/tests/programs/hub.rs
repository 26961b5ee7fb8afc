//! Fetching a model from a stand-in for the hub.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::finetuning::{TEXTS, fixtures, stocked};
use crate::language::{CHATS, LANGUAGE, with_models};
use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

type Answer = (String, Vec<u8>);

fn no_such_file() -> Answer {
    let status = "404 Not Found\r\nX-Error-Code: EntryNotFound";
    (format!("{status}\r\nX-Repo-Commit: {COMMIT}"), Vec::new())
}

/// The file that `path` ends in, with these further headers.
fn file(path: &str, headers: &str) -> Answer {
    let name = path.rsplit('/').next().unwrap();
    match std::fs::read(fixtures().join("distilbert").join(name)) {
        Ok(bytes) => (format!("200 OK\r\nX-Repo-Commit: {COMMIT}{headers}"), bytes),
        Err(_) => no_such_file(),
    }
}

/// Trains `id` from a fresh cache, and returns the folder.
#[track_caller]
fn fetch(id: &str, variables: &[(&str, &str)], status: i32, parts: &[&str]) -> Folder {
    let folder = stocked();
    let arguments =
        format!("--model.pretrained={id} --data.file=reviews.csv --trainer.max_steps=0");
    let mut command = folder.command(TEXTS, &arguments);
    Running::start(command.envs(variables.iter().copied())).expect(status, parts);
    folder
}

fn has(folder: &Folder, part: &str) -> bool {
    folder.names().iter().any(|name| name.contains(part))
}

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
            (Some(_), _) => no_such_file(),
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

#[test]
fn a_missing_revision_is_not_recorded_as_a_missing_file() {
    let hub = serve(|_, _| ("404 Not Found\r\nX-Error-Code: RevisionNotFound".into(), Vec::new()));
    let folder =
        fetch(&format!("tiny/bert@{COMMIT}"), &[("HF_ENDPOINT", &hub)], 1, &["no revision"]);
    assert!(!has(&folder, ".no_exist"));
}

#[test]
fn a_file_of_the_wrong_size_or_hash_is_not_kept() {
    let wrong_hash = format!("\r\nETag: \"{}\"", "0".repeat(64));
    let cut_short = "\r\nX-Linked-Size: 99999\r\nConnection: close".to_owned();
    for (headers, cause) in [(wrong_hash, "has the hash"), (cut_short, "instead of 99999")] {
        let hub = serve(move |path, _| file(path, &headers));
        let folder = fetch("tiny/bert", &[("HF_ENDPOINT", &hub)], 1, &[cause]);
        assert!(!has(&folder, &format!("{COMMIT}/")), "{:?}", folder.names());
    }
}

#[test]
fn a_busy_hub_is_asked_again() {
    for status in ["429 Too Many Requests", "503 Service Unavailable"] {
        let is_busy = AtomicBool::new(true);
        let hub = serve(move |path, _| match is_busy.swap(false, Ordering::SeqCst) {
            true => (format!("{status}\r\nRetry-After: 0"), Vec::new()),
            false => file(path, ""),
        });
        fetch("tiny/bert", &[("HF_ENDPOINT", &hub)], 0, &["trying again in 0"]);
    }
}

#[test]
fn ids_and_variables_mean_what_they_do_in_python() {
    let hub = serve(|path, headers| {
        let revisions = ["refs%2Fpr%2F1", COMMIT];
        let is_known = revisions.iter().any(|at| path.starts_with(&format!("/bert/resolve/{at}/")));
        match is_known && !headers.contains("secret") {
            true => file(path, ""),
            false => ("400 Bad Request".into(), Vec::new()),
        }
    });
    let variables = [
        ("HF_ENDPOINT", hub.as_str()),
        ("HUGGINGFACE_HUB_CACHE", "elsewhere"),
        ("HF_TOKEN", "secret"),
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
    ];
    let folder = fetch("bert@refs/pr/1", &variables, 0, &[]);
    assert_eq!(folder.read("elsewhere/models--bert/refs/refs/pr/1"), COMMIT);
    fetch(
        "tiny/bert",
        &[variables[0], ("TRANSFORMERS_OFFLINE", "1")],
        1,
        &["TRANSFORMERS_OFFLINE"],
    );
}

#[test]
fn a_socks_proxy_is_not_passed_by() {
    let hub = serve(|path, _| file(path, ""));
    let variables = [
        ("HF_ENDPOINT", hub.as_str()),
        ("ALL_PROXY", "socks5://127.0.0.1:0"),
        ("NO_PROXY", "other.invalid"),
        ("no_proxy", "other.invalid"),
    ];
    fetch("tiny/bert", &variables, 1, &["cannot be reached"]);
}

#[test]
fn the_token_follows_a_redirect_only_within_its_origin() {
    let heard = Arc::new(Mutex::new(String::new()));
    let other_port = serve({
        let heard = heard.clone();
        move |path, headers| {
            heard.lock().unwrap().push_str(headers);
            file(path, "")
        }
    });
    let hub = serve(move |path, headers| {
        let name = path.rsplit('/').next().unwrap();
        let redirect =
            |to: String| (format!("307 Temporary Redirect\r\nLocation: {to}"), Vec::new());
        match path.starts_with("/moved/") {
            _ if !headers.contains("Bearer secret") => ("401 Unauthorized".into(), Vec::new()),
            false => redirect(format!("/moved/{name}")),
            true => redirect(format!("{other_port}/{name}")),
        }
    });
    fetch("tiny/bert", &[("HF_ENDPOINT", &hub), ("HF_TOKEN", "secret")], 0, &[]);
    let heard = heard.lock().unwrap();
    assert!(!heard.is_empty() && !heard.contains("secret"), "{heard}");
}

#[test]
fn a_dropped_connection_is_tried_again_and_no_file_is_gone_without() {
    const OPTIONAL: &str = "tokenizer_config.json";
    let hang_up = || (String::new(), Vec::new());
    let is_first = AtomicBool::new(true);
    let flaky = serve(move |path, _| {
        if path.ends_with(OPTIONAL) && is_first.swap(false, Ordering::SeqCst) {
            hang_up()
        } else {
            file(path, "")
        }
    });
    let broken =
        serve(move |path, _| if path.ends_with(OPTIONAL) { hang_up() } else { file(path, "") });
    let run = |folder: &Folder, variable: (&str, &str), status, parts: &[&str]| {
        let arguments = "--model.pretrained=tiny/bert --data.file=reviews.csv --trainer.max_steps=0 --export=tuned";
        Running::start(folder.command(TEXTS, arguments).envs([variable])).expect(status, parts);
    };
    let folder = stocked();
    run(
        &folder,
        ("HF_ENDPOINT", &broken),
        1,
        &["trying again", &format!("cannot fetch {OPTIONAL}")],
    );
    run(&folder, ("HF_HUB_OFFLINE", "1"), 1, &[OPTIONAL, "give its folder"]);
    run(&folder, ("HF_ENDPOINT", &flaky), 0, &["trying again"]);
    assert_eq!(
        folder.read(&format!("tuned/{OPTIONAL}")),
        folder.read(&format!("distilbert/{OPTIONAL}"))
    );
    run(&folder, ("HF_HUB_OFFLINE", "1"), 0, &[]);
}

#[test]
fn a_mirror_need_not_give_reasons_or_heed_ranges() {
    let is_first = AtomicBool::new(true);
    let mirror = serve(move |path, _| match file(path, "") {
        (status, _) if status.starts_with("404") => ("404 Not Found".into(), Vec::new()),
        (status, mut body) => {
            let status = format!("{status}\r\nContent-Length: {}", body.len());
            let is_transfer = path.contains(COMMIT) && path.ends_with("/config.json");
            if is_transfer && is_first.swap(false, Ordering::SeqCst) {
                body.truncate(100);
            }
            (status, body)
        }
    });
    let folder = fetch("tiny/bert", &[("HF_ENDPOINT", &mirror)], 0, &[]);
    let cached = format!("cache/huggingface/hub/models--tiny--bert/snapshots/{COMMIT}/config.json");
    assert_eq!(folder.read(&cached), folder.read("distilbert/config.json"));
    let arguments = "--model.pretrained=tiny/bert --data.file=reviews.csv --trainer.max_steps=0";
    Running::start(folder.command(TEXTS, arguments).env("HF_HUB_OFFLINE", "1")).expect(0, &[]);
}

#[test]
fn a_password_is_sent_to_its_server_and_shown_nowhere() {
    let server = serve(|_, headers| {
        // `me:hunter2` in Base64.
        let is_known = headers.contains("Basic bWU6aHVudGVyMg==");
        (if is_known { "418 I'm a teapot" } else { "401 Unauthorized" }.into(), Vec::new())
    });
    let url = server.replace("://", "://me:hunter2@");
    let folder = stocked();
    let run = |command: &mut std::process::Command, part: &str| {
        let output = Running::start(command).output();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(said.contains(part) && !said.contains("hunter2"), "{said}");
    };
    let fashion =
        |flags: &str| folder.command(FASHION_MNIST, &format!("--data.mirror={url} {flags}"));
    run(&mut fashion("--data.download --data.dir=empty"), "418");
    run(&mut fashion("--print-config"), "://***@127.0.0.1");
    run(&mut fashion(&format!("--data.miror={url}")), "did you mean");
    run(
        &mut fashion(&format!("{SMALL} --trainer.max_steps=1 --trainer.loggers+=wandb")),
        "1 update",
    );
    let again = "--config lightning_logs/version_0/config.yaml --data.sample=false --data.download";
    run(&mut folder.command(FASHION_MNIST, again), "give the URL again");
    let mut texts = folder.command(TEXTS, "--model.pretrained=tiny/bert --data.file=reviews.csv");
    run(texts.env("HF_ENDPOINT", "http://me:hunter2@127.0.0.1:0"), "cannot be reached");
    for name in folder.names() {
        let bytes = std::fs::read(folder.path(&name)).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&bytes).contains("hunter2"), "{name}");
    }
}

#[test]
fn a_file_in_a_folder_is_fetched_and_one_that_is_absent_is_asked_for_once() {
    const NESTED: &str = "additional_chat_templates/tool_use.jinja";
    let asked = Arc::new(Mutex::new(Vec::new()));
    let mirror = serve({
        let asked = asked.clone();
        move |path, _| {
            let name = path.splitn(6, '/').last().unwrap();
            let stored = if name == NESTED { "chat_template.jinja" } else { name };
            let Ok(content) = std::fs::read(fixtures().join("../models/llama").join(stored)) else {
                asked.lock().unwrap().push(name.to_owned());
                return ("404 Not Found".into(), Vec::new());
            };
            (format!("200 OK\r\nX-Repo-Commit: {COMMIT}"), content)
        }
    });
    let folder = with_models();
    let arguments =
        format!("--model.pretrained=tiny/llama {CHATS} --trainer.max_steps=0 --export=tuned");
    let run = |variable| {
        Running::start(folder.command(LANGUAGE, &arguments).envs([variable])).expect(0, &[])
    };
    run(("HF_ENDPOINT", mirror.as_str()));
    assert_eq!(folder.read(&format!("tuned/{NESTED}")), folder.read("llama/chat_template.jinja"));
    let asked = asked.lock().unwrap();
    assert!(asked.len() > 5 && asked.len() == BTreeSet::from_iter(&*asked).len(), "{asked:?}");

    // `transformers` leaves no record of these.
    let records =
        folder.path(&format!("cache/huggingface/hub/models--tiny--llama/.not_found/{COMMIT}"));
    std::fs::remove_dir_all(records.join("additional_chat_templates")).unwrap();
    std::fs::remove_file(records.join("adapter_config.json")).unwrap();
    run(("HF_HUB_OFFLINE", "1"));
}
