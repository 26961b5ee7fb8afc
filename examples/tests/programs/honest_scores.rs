//! "Best" means best, and a score is honest.

use std::fs;

use candle_lightning::data::DataModule;
use candle_lightning::nn::Rng;
use candle_lightning_examples::clip::{ClipData, Pairs};
use rand::Rng as _;
use serde_json::json;

use crate::finetuning::{IMAGES, SMALL_IMAGES, SMALL_TEXTS, TEXTS, logits, stocked};
use crate::support::*;

const CLIP: &str = env!("CARGO_BIN_EXE_clip");
const MAE: &str = env!("CARGO_BIN_EXE_mae");

#[track_caller]
fn metric(folder: &Folder, program: &str, arguments: &str, parts: &[&str], name: &str) -> f64 {
    folder.run_program(program, &format!("{arguments} --summary=summary"), 0, parts);
    folder.json("summary")["metrics"][name].as_f64().unwrap()
}

/// A hundred different texts with random labels, which a model can only learn by heart.
fn random_rows() -> Vec<String> {
    const WORDS: [&str; 10] =
        ["the", "a", "film", "book", "was", "is", "very", "not", "good", "bad"];
    let mut rng = Rng::new(0);
    let row = |number: usize| {
        format!("{} {},{}\n", WORDS[number / 10], WORDS[number % 10], rng.random_range(0..2))
    };
    (0..100).map(row).collect()
}

fn write_rows(folder: &Folder, name: &str, rows: &[String]) {
    fs::write(folder.path(name), "text,label\n".to_owned() + &rows.concat()).unwrap();
}

#[test]
fn the_text_classifier_is_scored_only_on_texts_that_it_has_not_seen() {
    let (folder, rows) = (stocked(), random_rows());
    // Each text is there four times, once with two spaces, which the tokenizer does not tell apart.
    let spaced = rows.iter().map(|row| row.replace(' ', "  ")).collect();
    let mut all = [rows.clone(), rows.clone(), rows.clone(), spaced].concat();
    write_rows(&folder, "rows.csv", &all);
    let fit = "--model.pretrained=distilbert --data.file=rows.csv --data.val_fraction=0.3 --model.dropout=0 \
        --optimizer.lr=0.03 --trainer.max_epochs=30 --data.batch_size=64 --export=tuned";
    let val_acc = metric(&folder, TEXTS, fit, &[], "val_acc");
    assert!((0.25..0.7).contains(&val_acc), "{val_acc}");

    all.reverse();
    write_rows(&folder, "reversed.csv", &all);
    for model in ["--resume=last", "--weights=tuned", "--model.pretrained=tuned"] {
        let test = format!("test {model} --data.file=reversed.csv");
        let test_acc = metric(&folder, TEXTS, &test, &["trained on 280", "other 120"], "test_acc");
        assert!((test_acc - val_acc).abs() < 1e-9, "{model}: {test_acc}");
    }
    let validate = "validate --resume=last --data.file=rows.csv --data.val_fraction=0.9";
    folder.run_program(TEXTS, validate, 0, &["trained on 280", "other 120"]);
    write_rows(&folder, "once.csv", &rows);
    folder.run_program(TEXTS, "test --resume=last --data.file=once.csv", 0, &["trained on 70"]);
    write_rows(&folder, "part.csv", &rows[..90]);
    let [from_run, from_export] = ["--resume=last", "--weights=tuned"].map(|model| {
        let test = format!("test {model} --data.file=part.csv");
        metric(&folder, TEXTS, &test, &["trained on 6"], "test_acc")
    });
    assert!((from_run - from_export).abs() < 1e-9, "{from_run} {from_export}");

    // An export must not tell whether a text was among its data.
    let record = folder.json("lightning_logs/version_0/trained_on.json");
    let export = fs::read(folder.path("tuned/model.safetensors")).unwrap();
    assert!(!String::from_utf8_lossy(&export).contains(&record["inputs"][0].to_string()));

    fs::remove_file(folder.path("lightning_logs/version_0/trained_on.json")).unwrap();
    folder.run_program(TEXTS, "test --resume=last --data.file=./rows.csv", 2, &["no record"]);
}

#[test]
fn the_text_classifier_keeps_its_tokenizer_and_reads_only_the_start_of_a_huge_text() {
    let folder = stocked();
    folder.run_program(TEXTS, &format!("{SMALL_TEXTS} --trainer.max_steps=2"), 0, &[]);
    let predict = |repeats: usize| {
        write_rows(&folder, "long.csv", &[format!("{},good\n", "a fine film ".repeat(repeats))]);
        logits(&folder, TEXTS, "--resume=last --data.file=long.csv --data.truncate")
    };
    let (expected, tokenizer) = (predict(10), folder.read("distilbert/tokenizer.json"));
    fs::write(folder.path("distilbert/tokenizer.json"), tokenizer.replace("fine", "great"))
        .unwrap();
    assert_eq!(predict(10_000), expected);
    folder.run_program(
        TEXTS,
        "validate --resume=last --data.file=reviews.csv --export=again",
        0,
        &[],
    );
    assert_eq!(folder.read("again/tokenizer.json"), tokenizer);
}

#[test]
fn a_text_that_was_trained_on_is_known_after_an_edit_has_shifted_its_blocks() {
    const LANGUAGE: &str = env!("CARGO_BIN_EXE_language-model");
    let folder = Folder::new();
    copy(&crate::finetuning::fixtures().join("../models/llama"), &folder.path("base"));
    let mut rng = Rng::new(0);
    let [old, new] = [(); 2]
        .map(|()| String::from_iter((0..1500).map(|_| char::from(rng.random_range(b'a'..=b'z')))));
    fs::write(folder.path("old.txt"), &old).unwrap();
    fs::write(folder.path("edited.txt"), format!("A title\n{old}")).unwrap();
    fs::write(folder.path("new.txt"), new).unwrap();
    let fit =
        "--model.pretrained=base --data.file=old.txt --data.val_fraction=0 --trainer.max_steps=1";
    folder.run_program(LANGUAGE, &format!("{fit} --data.max_new_tokens=0"), 0, &[]);
    let test = "test --resume=last --data.file";
    folder.run_program(LANGUAGE, &format!("{test}=edited.txt"), 1, &["trained on all"]);
    folder.run_program(LANGUAGE, &format!("{test}=new.txt"), 0, &["test_loss"]);
}

#[test]
fn the_picture_programs_are_scored_only_on_pictures_that_they_have_not_seen() {
    let folder = Folder::with_pictures();
    let fit =
        format!("{SMALL_IMAGES} --trainer.max_steps=1 --data.val_fraction=0.25 --export=tuned");
    folder.run_program(IMAGES, &fit, 0, &[]);
    for model in ["--resume=last", "--weights=tuned"] {
        let test = format!("test {model} --data.dir=pictures");
        folder.run_program(IMAGES, &test, 0, &["trained on 9", "other 3"]);
    }

    fs::remove_file(folder.path("lightning_logs/version_0/trained_on.json")).unwrap();
    let test = "test --resume=last --data.dir=./pictures";
    folder.run_program(IMAGES, test, 2, &["val_fraction of 0.25"]);

    for part in ["parts/train", "parts/test"] {
        copy(&folder.path("pictures"), &folder.path(part));
    }
    folder.run_program(IMAGES, &format!("{fit} --data.dir=parts --data.val_fraction=0"), 0, &[]);
    for model in ["--resume=last", "--weights=tuned"] {
        folder.run_program(
            IMAGES,
            &format!("test {model} --data.dir=parts"),
            1,
            &["trained on all 12"],
        );
    }

    let mae = "--config finetune --strategy.type=single_device --model.encoder.width=8 --model.pictures.patch=7 \
        --data.dir=pictures --data.batch_size=1 --trainer.root_dir=mae";
    folder.run_program(MAE, &format!("{mae} --trainer.max_steps=1"), 0, &[]);
    let validate = format!("validate {mae} --resume=last");
    folder.run_program(MAE, &format!("{validate} --data.val_fraction=0.5"), 0, &["trained on 5"]);
    fs::rename(folder.path("pictures/dark"), folder.path("pictures/shady")).unwrap();
    folder.run_program(MAE, &validate, 2, &["[\"dark\", \"light\"]"]);
}

#[test]
fn clip_splits_by_picture() {
    let folder = Folder::with_pictures();
    let row = |row: u8| format!("{},shade {} of {row}\n", picture_name(row / 5), row / 5);
    fs::write(
        folder.path("captions.csv"),
        "image,caption\n".to_owned() + &String::from_iter((0..60).map(row)),
    )
    .unwrap();

    // Each batch for validation has two different pictures.
    let settings =
        json!({ "captions": folder.path("captions.csv"), "val_fraction": 0.2, "batch_size": 2 });
    let data: ClipData = serde_json::from_value(settings).unwrap();
    let mut val = data.val_dataloader().unwrap()[0].batches().unwrap();
    let pictures = |pairs: Pairs| pairs.images.flatten_from(1).unwrap().to_vec2::<u8>().unwrap();
    let batches: Vec<_> = val.epoch().map(|pairs| pictures(pairs.unwrap())).collect();
    assert!(
        batches.len() == 5
            && batches.iter().all(|batch| *batch == batches[0] && batch[0] != batch[1])
    );

    let small = "--model.image.width=8 --model.text.width=8 --data.batch_size=2 --data.captions=captions.csv";
    let fit = format!("{small} --data.val_fraction=0.2 --trainer.max_steps=1");
    folder.run_program(CLIP, &fit, 0, &[]);
    // Ten pictures with all of their captions are trained on, and the other two are not.
    let record = folder.json("lightning_logs/version_0/trained_on.json");
    assert_eq!(record["inputs"].as_array().unwrap().len(), 10);
    let validate = format!("validate {small} --data.val_fraction=0.99 --resume=last");
    folder.run_program(CLIP, &validate, 0, &["trained on 45", "other 10"]);

    fs::remove_file(folder.path("lightning_logs/version_0/tokenizer.json")).unwrap();
    folder.run_program(CLIP, &validate, 2, &["was not found", "data.tokenizer"]);
}

#[test]
fn the_image_classifier_takes_a_published_models_preprocessing() {
    let folder = Folder::with_pictures();
    copy(&crate::finetuning::fixtures().join("../models/resnet-basic"), &folder.path("base"));
    let publish = |resample: u8| {
        let keys = json!({ "size": 14, "crop_pct": 0.875, "resample": resample });
        fs::write(folder.path("base/preprocessor_config.json"), keys.to_string()).unwrap();
    };
    let fit = "--model.pretrained=base --data.dir=pictures --trainer.max_steps=1 --export=tuned";
    publish(3);
    folder.run_program(IMAGES, fit, 0, &[]);
    let exported = folder.json("tuned/preprocessor_config.json");
    assert_eq!(
        (&exported["resample"], &exported["size"]),
        (&json!(3), &json!({ "shortest_edge": 16 }))
    );
    publish(1);
    folder.run_program(IMAGES, fit, 2, &["resample is 1", "model.preprocessing"]);
}

#[test]
fn a_configuration_that_spells_out_the_mode_of_no_monitor_still_runs() {
    let arguments = format!(
        "{SMALL} --trainer.max_steps=1 --trainer.enable_checkpointing=false --checkpoint.mode=min"
    );
    Folder::new().run(&arguments, 0, &[]);
}

#[test]
fn a_temporary_folder_that_cannot_be_written_is_named() {
    let folder = stocked();
    fs::copy(crate::finetuning::fixtures().join("../tables/people.parquet"), folder.path("rows"))
        .unwrap();
    let mut command = folder.command(TEXTS, "--model.pretrained=distilbert --data.file=rows");
    Running::start(command.env("TMPDIR", folder.path("reviews.csv")))
        .expect(1, &["TMPDIR", "reviews.csv"]);
}
