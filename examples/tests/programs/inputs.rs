//! Labels, folders and flags as people write them, and data that changes under a run.

use std::fs;

use serde_json::{Value, json};

use crate::finetuning::{GPT2, IMAGES, SMALL_GPT2, SMALL_IMAGES, TEXTS, logits, stocked};
use crate::support::*;

const ON_LABELS: &str = "--model.pretrained=distilbert --data.file=labels.csv --data.val_fraction=0 --trainer.max_steps=0";

fn with_labels(labels: &[&str]) -> Folder {
    let folder = stocked();
    let rows: String = labels.iter().map(|label| format!("a film,{label}\n")).collect();
    fs::write(folder.path("labels.csv"), format!("text,label\n{rows}")).unwrap();
    folder
}

fn classes(labels: &[&str], flags: &str) -> Value {
    let folder = with_labels(labels);
    folder.run_program(TEXTS, &format!("{ON_LABELS} --export=tuned {flags}"), 0, &[]);
    folder.json("tuned/config.json")["id2label"].take()
}

#[test]
fn spellings_of_one_value_are_one_class() {
    assert_eq!(classes(&["1", "0.0", "1.0", "0"], ""), json!({ "0": "0", "1": "1" }));
    let accents = ["caf\u{e9}", "cafe\u{301}", "tea", "tea\u{200b}"];
    assert_eq!(classes(&accents, ""), json!({ "0": "caf\u{e9}", "1": "tea" }));
}

#[test]
fn a_label_that_may_be_no_class_is_refused_with_its_line() {
    let scores: Vec<_> = (10..30).map(|score| format!("0.{score}")).collect();
    let cases: [(&[&str], &[&str]); 4] = [
        (&["good", "bad", "NA"], &["line 4", "\"NA\"", "there is none"]),
        (&["0", "-1", "1"], &["line 3", "\"-1\"", "model.classes"]),
        (&["cat", "dog", "c\u{430}t"], &["line 4", "also spelled \"cat\""]),
        (&scores.iter().map(String::as_str).collect::<Vec<_>>(), &["line 2", "a score"]),
    ];
    for (labels, parts) in cases {
        with_labels(labels).run_program(TEXTS, ON_LABELS, 1, parts);
    }
}

#[test]
fn flags_mean_what_was_typed() {
    let numbers = classes(&["0", "-1", "1"], "--model.classes=[-1,0,1]");
    assert_eq!(numbers, json!({ "0": "-1", "1": "0", "2": "1" }));
    assert_eq!(
        classes(&["yes", "no"], "--model.classes=[no,yes]"),
        json!({ "0": "no", "1": "yes" })
    );

    let folder = stocked();
    let mut command =
        folder.command(GPT2, &format!("{SMALL_GPT2} --trainer.max_steps=0 --export=~/m"));
    command.arg("--data.prompt=[the film]").env("HOME", folder.path("home"));
    Running::start(&mut command).expect(0, &[]);
    assert!(folder.read("lightning_logs/version_0/config.yaml").contains("[the film]"));
    assert!(folder.path("home/m/model.safetensors").exists() && !folder.path("~").exists());
}

#[test]
fn json_lines_are_not_taken_for_prose() {
    let folder = stocked();
    fs::write(folder.path("lines.txt"), "{\"text\": \"a fine film\"}\n".repeat(40)).unwrap();
    let arguments = format!("{SMALL_GPT2} --trainer.max_steps=1");
    folder.run_program(GPT2, &arguments, 1, &["JSON Lines", "data.raw_json"]);
    folder.run_program(GPT2, &format!("{arguments} --data.raw_json"), 0, &[]);
}

#[test]
fn a_datasets_own_splits_are_used() {
    let folder = Folder::with_pictures();
    fs::create_dir_all(folder.path("set/val/light")).unwrap();
    fs::rename(folder.path(&picture_name(9)), folder.path("set/val/light/9.png")).unwrap();
    fs::rename(folder.path("pictures"), folder.path("set/train")).unwrap();
    let said = "Training on 10 of 11 samples, validating on 1 sample; 2 classes: dark, light";
    folder.run_program(
        IMAGES,
        &format!("{SMALL_IMAGES} --data.dir=set --trainer.max_steps=1"),
        0,
        &[said],
    );
}

#[test]
fn a_resume_notices_that_class_folders_were_swapped() {
    let folder = Folder::with_pictures();
    let rename = |from: &str, to: &str| fs::rename(folder.path(from), folder.path(to)).unwrap();
    for number in 0..6 {
        rename(&picture_name(number + 6), &format!("pictures/light/{number}.png"));
    }
    folder.run_program(IMAGES, &format!("{SMALL_IMAGES} --trainer.max_steps=1"), 0, &[]);
    rename("pictures/dark", "aside");
    rename("pictures/light", "pictures/dark");
    rename("aside", "pictures/light");
    let resume = format!("{SMALL_IMAGES} --resume={}", folder.checkpoints()[0].display());
    folder.run_program(IMAGES, &resume, 2, &["content of the training data has changed"]);
}

#[test]
fn a_bare_vocabulary_keeps_its_special_tokens_and_heeds_its_settings() {
    let folder = stocked();
    let write = |name, text| fs::write(folder.path(name), text).unwrap();
    fs::remove_file(folder.path("distilbert/tokenizer.json")).unwrap();
    write("distilbert/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\na\u{f1}o\nano\n");
    write("distilbert/tokenizer_config.json", "{\"strip_accents\": false}");
    write("years.csv", "text\nA\u{f1}o [SEP]\na\u{f1}o [SEP]\nano [SEP]\n");
    let arguments = "--model.pretrained=distilbert --data.file=years.csv";
    let found = logits(&folder, TEXTS, &format!("{arguments} --data.batch_size=1"));
    assert_eq!(found[0..2], found[2..4]);
    assert_ne!(found[0..2], found[4..6]);
    // With the two that frame every text.
    folder.run_program(
        TEXTS,
        &format!("predict {arguments} --data.max_length=3"),
        1,
        &["has 4 tokens"],
    );
}
