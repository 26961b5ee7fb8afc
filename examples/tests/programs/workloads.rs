//! The `clip` and `mae` programs.

use std::fs;

use candle_lightning::Model;
use candle_lightning::candle::Device;
use candle_lightning_examples::clip::Clip;

use crate::support::*;

const CLIP: &str = env!("CARGO_BIN_EXE_clip");
const MAE: &str = env!("CARGO_BIN_EXE_mae");
const SMALL_CLIP: &str =
    "--model.image.width=8 --model.text.width=8 --data.batch_size=2 --trainer.threads=2";
const SMALL_MAE: &str = "--model.encoder.width=8 --model.decoder.width=4 --model.pictures.patch=7 --data.batch_size=2 --trainer.threads=2";

/// With a table of the pictures' captions, which `extra` rows follow.
fn pictures(extra: &[u8]) -> Folder {
    let row = |number| format!("{};\"Shade {number}, plain\"\r\n", picture_name(number));
    let (folder, rows) = (Folder::with_pictures(), (0..12).map(row).collect::<String>());
    fs::write(
        folder.path("captions.csv"),
        [b"Image Path;Text\r\n", rows.as_bytes(), extra].concat(),
    )
    .unwrap();
    folder
}

#[test]
fn clip_reports_and_resumes() {
    let parts = [
        "Compiled in",
        "epoch 0  step 5  lr ",
        "Saved",
        "global batch 4  device iterations 1  steps 5  time",
        "zero_shot_acc",
    ];
    assert_resumes(
        Folder::new,
        CLIP,
        &format!("{SMALL_CLIP} --data.sample --trainer.limit_val_batches=2"),
        &parts,
    );

    let pipelined = "--strategy.replicas=1 --strategy.ipus_per_replica=2 --strategy.gradient_accumulation=3 --trainer.precision=16.32";
    let arguments =
        format!("{SMALL_CLIP} {pipelined} --data.captions=captions.csv --trainer.max_epochs=9");
    let folder = assert_resumes(|| pictures(b""), CLIP, &arguments, &["2 stages", "retrieval_acc"]);
    let own_tokenizer =
        format!("{arguments} --data.tokenizer=lightning_logs/version_0/tokenizer.json");
    folder.run_program(
        CLIP,
        &format!("validate {own_tokenizer} --resume=last"),
        0,
        &["retrieval_acc"],
    );
    folder.run_program(
        CLIP,
        &format!("{own_tokenizer} --model.vocab_size=9"),
        2,
        &["model.vocab_size of 17"],
    );
}

#[test]
fn clips_global_loss_is_the_same_on_every_layout() {
    let folder = pictures(b"");
    let common = format!("{SMALL_CLIP} --data.captions=captions.csv --trainer.max_steps=2");
    let loss = |flags: &str| {
        let arguments = format!("{common} --model.memory_size=0 {flags} --summary=summary");
        folder.run_program(CLIP, &arguments, 0, &[]);
        folder.json("summary")["metrics"]["train_loss"].as_f64().unwrap()
    };
    let of_one_batch = loss("--strategy.replicas=1 --data.batch_size=4");
    assert!((loss("--model.global_loss") - of_one_batch).abs() < 1e-4);
    assert!((loss("") - of_one_batch).abs() > 0.1);
    Model::<Clip>::load_from_checkpoint(&folder.checkpoints()[0]).unwrap();
    folder.run_program(CLIP, &format!("{common} --model.global_loss"), 2, &["memory_size=0"]);
    folder.run_program(CLIP, "--model.embed_dims=8", 2, &["did you mean model.embed_dim?"]);
}

#[test]
fn clip_keeps_its_tokenizer_and_notices_other_captions() {
    let folder = pictures(b"");
    let captions = folder.read("captions.csv");
    let arguments = format!("{SMALL_CLIP} --data.captions=captions.csv --data.val_fraction=0.3");
    folder.run_program(CLIP, &format!("{arguments} --trainer.max_steps=2 --export=tuned"), 0, &[]);
    let loss = |flags: &str| {
        folder.run_program(
            CLIP,
            &format!("validate {arguments} {flags} --summary=summary"),
            0,
            &[],
        );
        folder.json("summary")["metrics"]["val_loss"].as_f64().unwrap()
    };

    // A new commonest word would shift the numbers of all others.
    fs::write(folder.path("captions.csv"), captions.replace("plain", "plain a a")).unwrap();
    let expected = loss("--resume=last --data.tokenizer=lightning_logs/version_0/tokenizer.json");
    assert_eq!(loss("--resume=last"), expected);
    assert_eq!(loss("--weights=tuned"), expected);

    let resume = format!("{arguments} --resume={}", folder.checkpoints()[0].display());
    folder.run_program(CLIP, &resume, 2, &["training data has changed"]);
}

#[test]
fn clip_reads_an_accent_alike_however_it_is_stored() {
    let train = |word: &str| {
        let folder = pictures(b"");
        let captions = folder.read("captions.csv").replace("plain", word);
        fs::write(folder.path("captions.csv"), captions).unwrap();
        let flags = "--data.captions=captions.csv --trainer.max_steps=2 --resume=last";
        folder.run_program(CLIP, &format!("{SMALL_CLIP} {flags}"), 0, &[]);
        folder
    };
    let composed = train("S\u{e8}che");
    let decomposed = train("Se\u{300}che");
    let tokenizer = decomposed.json("lightning_logs/version_0/tokenizer.json");
    assert!(tokenizer["model"]["vocab"]["s\u{e8}che"].is_number(), "{tokenizer}");
    assert!(decomposed.state() == composed.state());
}

#[test]
fn checkpoints_that_a_program_configures_can_be_turned_off() {
    let (folder, off) = (
        Folder::new(),
        format!(
            "{SMALL_CLIP} --data.sample --trainer.max_steps=1 --trainer.limit_val_batches=0 --trainer.enable_checkpointing=false"
        ),
    );
    folder.run_program(CLIP, &off, 0, &["steps 1"]);
    assert!(folder.checkpoints().is_empty());
    folder.run_program(
        CLIP,
        &format!("{off} --checkpoint.every_n_steps=5"),
        2,
        &["enable_checkpointing is off"],
    );
}

#[test]
fn generated_data_is_never_checkpointed() {
    for place in ["host", "device"] {
        let folder = Folder::new();
        folder.run_program(
            CLIP,
            &format!("{SMALL_CLIP} --data.generated={place} --trainer.max_steps=1"),
            0,
            &["steps 1", "no checkpoints"],
        );
        assert!(folder.checkpoints().is_empty());
    }
}

#[test]
fn bad_captions_and_pictures_are_named() {
    let long = format!("pictures/dark/0.png;{}", "word ".repeat(33));
    let cases: [(&[u8], &str, &[&str]); 6] = [
        (b"gone.png;a cat", "", &["captions.csv", "line 14", "gone.png"]),
        (
            b"captions.csv;a cat",
            "--data.val_fraction=0 --data.batch_size=1 --strategy.replicas=1",
            &["line 14", "not a whole image"],
        ),
        (b"pictures/dark/0.png; ", "", &["line 14", "empty"]),
        (long.as_bytes(), "", &["line 14", "33 tokens", "data.truncate"]),
        (b"pictures/dark/0.png;caf\xe9", "", &["line 14", "not UTF-8"]),
        (b"", "--data.batch_size=8", &["captions.csv has 11 samples", "one update takes 16"]),
    ];
    for (extra, flags, parts) in cases {
        pictures(extra).run_program(
            CLIP,
            &format!("{SMALL_CLIP} --data.captions=captions.csv {flags}"),
            1,
            parts,
        );
    }
    let truncating =
        format!("{SMALL_CLIP} --data.captions=captions.csv --data.truncate --trainer.max_steps=1");
    pictures(long.as_bytes()).run_program(CLIP, &truncating, 0, &[]);

    let (folder, arguments) = (pictures(b""), format!("{SMALL_MAE} --data.dir=pictures"));
    folder.run_program(MAE, &arguments, 1, &["pictures has 11 samples", "one update takes 30"]);
    fs::write(folder.path("pictures/dark/3.png"), "damaged").unwrap();
    folder.run_program(
        MAE,
        &format!("--config alignment {arguments} --data.batch_size=1"),
        1,
        &["3.png", "not a whole image"],
    );
}

#[test]
fn mae_pretrains_resumes_and_finetunes() {
    let small = format!("{SMALL_MAE} --data.sample --trainer.limit_val_batches=2");
    let arguments =
        format!("--config half {small} --strategy.replicas=2 --strategy.shard_optimizer_state");
    let folder = assert_resumes(
        Folder::new,
        MAE,
        &arguments,
        &["8 stages", "encoder.0 encoder.1 decoder.0"],
    );
    let files = fs::read_dir(folder.path("lightning_logs/version_0"))
        .unwrap()
        .flatten()
        .map(|entry| entry.path());
    let events: Vec<_> = files
        .filter(|path| path.to_str().unwrap().contains("tfevents"))
        .flat_map(|path| fs::read(path).unwrap())
        .collect();
    assert!(
        ["original", "masked", "reconstructed"]
            .iter()
            .all(|name| String::from_utf8_lossy(&events).contains(name))
    );

    fs::copy(folder.checkpoints().last().unwrap(), folder.path("pretrained")).unwrap();
    let finetuning = format!(
        "--config finetune {small} --weights=pretrained --trainer.max_steps=1 --optimizer.lr=0 --export=tuned"
    );
    folder.run_program(MAE, &finetuning, 0, &["8 stages", "val_acc"]);
    let (tuned, name) = (
        candle_lightning::candle::safetensors::load(folder.path("tuned"), &Device::Cpu).unwrap(),
        "encoder.7.fc1.weight",
    );
    assert_eq!(
        tuned[name].to_vec2::<f32>().unwrap(),
        folder.newest().tensors()[&format!("state_dict/{name}")].to_vec2::<f32>().unwrap()
    );
}

#[test]
fn maes_alignment_set_gives_the_weights_of_a_single_device() {
    let train = |more: &str| {
        let (folder, sgd) = (
            Folder::new(),
            "--optimizer.type=sgd --optimizer.lr=2 --optimizer.momentum=0.9 --scheduler.type=constant",
        );
        let arguments = format!(
            "--config alignment {SMALL_MAE} {sgd} --data.sample --trainer.limit_val_batches=0 --export=weights --trainer.max_steps=20"
        );
        folder.run_program(MAE, &format!("{arguments} {more}"), 0, &[]);
        folder
    };
    let drift =
        train("").drift(&train("--strategy.type=single_device"), &train("--trainer.max_steps=0"));
    assert!(drift < 1e-3, "drifted by {drift}");
}
