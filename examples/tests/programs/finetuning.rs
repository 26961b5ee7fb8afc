//! `image-classifier`, `text-classifier` and `gpt2`, on the tiny models of `tests/fixtures/pretrained.py`.

use std::fs;
use std::path::{Path, PathBuf};

use candle_lightning::candle::{Device, safetensors};
use serde_json::Value;

use crate::support::*;

pub const IMAGES: &str = env!("CARGO_BIN_EXE_image-classifier");
pub const TEXTS: &str = env!("CARGO_BIN_EXE_text-classifier");
pub const GPT2: &str = env!("CARGO_BIN_EXE_gpt2");
pub const SMALL_IMAGES: &str =
    "--data.dir=pictures --data.batch_size=2 --model.width=2 --model.preprocessing.size=32";
pub const SMALL_TEXTS: &str =
    "--model.pretrained=distilbert --data.file=reviews.csv --data.batch_size=2";
pub const SMALL_GPT2: &str =
    "--model.pretrained=gpt2 --data.file=lines.txt --data.batch_size=2 --data.block_size=16";

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/pretrained")
}

/// With the models, the texts and the pictures.
pub fn stocked() -> Folder {
    let folder = Folder::with_pictures();
    copy(&fixtures(), &folder.path(""));
    folder
}

pub fn logits(folder: &Folder, program: &str, arguments: &str) -> Vec<f32> {
    folder.run_program(
        program,
        &format!("predict {arguments} --predictions=out.safetensors"),
        0,
        &[],
    );
    safetensors::load(folder.path("out.safetensors"), &Device::Cpu).unwrap()["predictions"]
        .flatten_all()
        .unwrap()
        .to_vec1()
        .unwrap()
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32]) {
    let is_close = found.len() == expected.len()
        && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4);
    assert!(is_close, "found {found:?}, expected {expected:?}");
}

#[test]
fn the_text_models_have_the_losses_of_transformers() {
    let plain = "--model.dropout=0 --data.shuffle=false --data.val_fraction=0 --optimizer.type=sgd --optimizer.lr=0.1 \
        --scheduler.type=constant --trainer.gradient_clip_val=0 --trainer.max_steps=5 --trainer.log_every_n_steps=1";
    let layouts = [
        "--strategy.gradient_accumulation=2",
        "--strategy.type=data_parallel --strategy.replicas=2",
        "--strategy.type=ipu --strategy.ipus_per_replica=2 --strategy.execution=sharded --strategy.gradient_accumulation=2 --strategy.recompute",
    ];
    for (name, program, own) in [
        ("text-classifier", TEXTS, SMALL_TEXTS.into()),
        ("gpt2", GPT2, format!("{SMALL_GPT2} --data.by_line")),
    ] {
        for layout in layouts {
            let folder = stocked();
            folder.run_program(program, &format!("{own} {plain} {layout}"), 0, &[]);
            let found: Vec<f32> =
                folder.column("train_loss").iter().map(|(_, loss)| loss.parse().unwrap()).collect();
            assert_close(
                &found,
                &serde_json::from_value::<Vec<f32>>(folder.json("losses.json")[name].take())
                    .unwrap(),
            );
        }
    }
}

#[test]
fn the_image_classifier_resumes_predicts_and_exports_to_stock_candle() {
    let arguments = format!(
        "{SMALL_IMAGES} --model.pretrained=resnet.safetensors --model.preprocessing.std=[1,2,3] --export=tuned"
    );
    let folder = assert_resumes(stocked, IMAGES, &arguments, &["val_acc"]);
    fs::create_dir(folder.path("new"))
        .and_then(|()| fs::copy(folder.path("pictures/light/9.png"), folder.path("new/=a,b.PNG")))
        .unwrap();
    let stock =
        folder.run_program(env!("CARGO_BIN_EXE_stock-resnet"), "tuned new/=a,b.PNG", 0, &[]);
    let stock: Value = serde_json::from_str(&stock).unwrap();
    let expected: Vec<f32> = serde_json::from_value(stock["logits"].clone()).unwrap();
    for model in [
        "--resume=last --model.preprocessing.size=32",
        "--weights=tuned --model.preprocessing.size=32",
        "--model.pretrained=tuned",
        "--model.pretrained=tuned --model.classes=[dark,light]",
    ] {
        assert_close(&logits(&folder, IMAGES, &format!("{model} --data.dir=new")), &expected);
    }
    // 224 is also the default, and still overrides the export's 32.
    let [given, overridden] = ["--model.pretrained", "--weights"].map(|source| {
        logits(
            &folder,
            IMAGES,
            &format!("{source}=tuned --model.preprocessing.size=224 --data.dir=pictures"),
        )
    });
    assert_eq!(given, overridden);
    assert_ne!(given, logits(&folder, IMAGES, "--model.pretrained=tuned --data.dir=pictures"));
    folder.run_program(IMAGES, "predict --weights=tuned --data.dir=new", 0, &[]);
    let (table, probability) =
        (folder.read("predictions.csv"), 1. / (1. + (-(expected[0] - expected[1]).abs()).exp()));
    let start = format!(
        "index,file,label,probability,logit_dark,logit_light\n0,\"'=a,b.PNG\",{},",
        stock["class"].as_str().unwrap()
    );
    assert_close(
        &[table.strip_prefix(&start).expect(&table)[..8].parse().unwrap()],
        &[probability],
    );
}

#[test]
fn the_text_classifier_resumes_in_a_pipeline_with_varying_shapes_and_exports_a_folder() {
    let pipelined = "--strategy.type=ipu --strategy.ipus_per_replica=2 --strategy.gradient_accumulation=3 --strategy.device_iterations=2";
    let folder = assert_resumes(
        stocked,
        TEXTS,
        &format!("{SMALL_TEXTS} {pipelined} --export=tuned"),
        &["2 stages", "val_acc"],
    );
    assert_eq!(
        folder.json("tuned/config.json")["label2id"],
        serde_json::json!({ "bad": 0, "good": 1 })
    );
    fs::write(folder.path("new.csv"), "Sentence\na fine film\n\"not good, but fine\"\n").unwrap();
    let [resumed, exported] = ["--resume=last", "--model.pretrained=tuned"]
        .map(|model| logits(&folder, TEXTS, &format!("{model} --data.file=new.csv")));
    assert!(resumed.len() == 4 && resumed == exported);

    // Other labels get a new head, and whole numbers keep their order.
    fs::write(folder.path("stars.csv"), "text,label\nfine,10\nbad,-1\ngood,9\n").unwrap();
    folder.run_program(
        TEXTS,
        "--model.pretrained=tuned --data.file=stars.csv --export=stars",
        0,
        &[],
    );
    assert_eq!(
        folder.json("stars/config.json")["id2label"],
        serde_json::json!({ "0": "-1", "1": "9", "2": "10" })
    );
    folder.run_program(
        TEXTS,
        "--config lightning_logs/version_1/config.yaml --export=again",
        0,
        &[],
    );
    assert_eq!(
        fs::read(folder.path("again/model.safetensors")).unwrap(),
        fs::read(folder.path("stars/model.safetensors")).unwrap()
    );
}

#[test]
fn an_export_stands_alone_and_is_not_overwritten_by_accident() {
    let folder = stocked();
    folder.run_program(
        TEXTS,
        &format!("{SMALL_TEXTS} --trainer.max_steps=2 --export=tuned"),
        0,
        &[],
    );
    let (config, export) = ("--config lightning_logs/version_0/config.yaml", || {
        fs::read(folder.path("tuned/model.safetensors")).unwrap()
    });
    let (before, expected) =
        (export(), logits(&folder, TEXTS, "--resume=last --data.file=reviews.csv"));
    folder.run_program(TEXTS, &format!("predict {config}"), 2, &["needs a trained model"]);
    folder.run_program(
        TEXTS,
        &format!("{config} --trainer.fast_dev_run=true --trainer.check_gradients=false"),
        0,
        &[],
    );
    folder.run_program(
        TEXTS,
        "predict --weights=tuned --data.file=reviews.csv --predictions=./reviews.csv",
        2,
        &["data.file", "overwritten"],
    );
    assert_eq!(export(), before);

    fs::remove_dir_all(folder.path("distilbert")).unwrap();
    for model in ["--weights=tuned", "--model.pretrained=tuned --model.classes=[bad,good]"] {
        assert_eq!(logits(&folder, TEXTS, &format!("{model} --data.file=reviews.csv")), expected);
    }
}

#[test]
fn a_vocabulary_stands_in_for_a_tokenizer() {
    let folder = stocked();
    let with_tokenizer = logits(&folder, TEXTS, SMALL_TEXTS);
    let words =
        "[PAD] [UNK] [CLS] [SEP] the a film book was is very not good bad dull fine and but";
    fs::write(folder.path("distilbert/vocab.txt"), words.replace(' ', "\n")).unwrap();
    fs::write(folder.path("reviews.csv"), folder.read("reviews.csv").to_uppercase()).unwrap();
    fs::remove_file(folder.path("distilbert/tokenizer.json")).unwrap();
    assert_eq!(logits(&folder, TEXTS, SMALL_TEXTS), with_tokenizer);
}

#[test]
fn lora_trains_only_its_adapters_resumes_and_is_merged_on_export() {
    let arguments = format!(
        "{SMALL_GPT2} --model.lora.rank=2 --optimizer.lr=0.05 --trainer.max_epochs=2 --data.prompt=the --export=tuned"
    );
    let folder = assert_resumes(stocked, GPT2, &arguments, &["val_perplexity", "Sample: the "]);
    let newest = folder.newest();
    let state: Vec<_> =
        newest.tensors().keys().filter(|name| name.starts_with("optimizers/")).collect();
    assert!(state.len() == 8 && state.iter().all(|name| name.contains("lora_")), "{state:?}");
    let [adapted, merged, published] =
        ["--resume=last", "--model.pretrained=tuned", "--model.pretrained=gpt2"].map(|model| {
            logits(&folder, GPT2, &format!("{model} --data.file=lines.txt --data.block_size=16"))
        });
    assert_close(&merged, &adapted);
    assert!(merged.iter().zip(&published).any(|(a, b)| (a - b).abs() > 0.01));
    assert!(
        !safetensors::load(folder.path("tuned/model.safetensors"), &Device::Cpu)
            .unwrap()
            .keys()
            .any(|name| name.contains("lora"))
    );
}

#[test]
fn bad_data_and_bad_models_are_named() {
    let (long, by_line) = (
        format!("text,label\nfine,good\n{},bad\n", "dull ".repeat(15)),
        format!("{SMALL_GPT2} --data.by_line"),
    );
    let config = fs::read_to_string(fixtures().join("gpt2/config.json")).unwrap();
    let [deeper, wider] =
        [("\"n_layer\": 2", "\"n_layer\": 3"), ("\"n_embd\": 8", "\"n_embd\": 10")]
            .map(|(from, to)| config.replace(from, to));
    let no_rank = format!("{SMALL_GPT2} --model.lora.alpha=4");
    type Case<'a> = (&'a str, &'a str, &'a str, &'a [u8], i32, &'a [&'a str]);
    let cases: [Case; 15] = [
        (GPT2, &no_rank, "x", b"", 1, &["needs a rank"]),
        (
            TEXTS,
            SMALL_TEXTS,
            "reviews.csv",
            b"text,label\nfine,good\nfine,Good\n",
            1,
            &["line 3", "also spelled"],
        ),
        (
            IMAGES,
            SMALL_IMAGES,
            "pictures/none/notes.txt",
            b"",
            1,
            &["pictures/none", "no JPEG, PNG"],
        ),
        (
            IMAGES,
            SMALL_IMAGES,
            "pictures/dark/3.png",
            b"damaged",
            1,
            &["3.png", "not a whole image"],
        ),
        (
            IMAGES,
            "--data.dir=pictures --model.pretrained=resnet.safetensors",
            "x",
            b"",
            1,
            &["conv1.weight", "[2, 3, 7, 7]", "[64, 3, 7, 7]"],
        ),
        (
            TEXTS,
            SMALL_TEXTS,
            "reviews.csv",
            b"text,label\nfine,good\n ,bad\n",
            1,
            &["line 3", "text is empty"],
        ),
        (
            TEXTS,
            SMALL_TEXTS,
            "reviews.csv",
            long.as_bytes(),
            1,
            &["line 3", "17 tokens", "data.truncate"],
        ),
        (
            TEXTS,
            SMALL_TEXTS,
            "reviews.csv",
            b"text,label\nfine,good\ncaf\xe9,bad\n",
            1,
            &["line 3", "not UTF-8"],
        ),
        (
            TEXTS,
            "--model.pretrained=gpt2 --data.file=reviews.csv",
            "x",
            b"",
            2,
            &["\"gpt2\"", "bert, roberta, xlm-roberta"],
        ),
        (GPT2, SMALL_GPT2, "lines.txt", b" \r\n", 1, &["lines.txt", "is empty"]),
        (GPT2, SMALL_GPT2, "lines.txt", b"fine\ncaf\xe9", 1, &["line 2", "not UTF-8"]),
        (
            GPT2,
            &by_line,
            "lines.txt",
            long.as_bytes(),
            1,
            &["line 3", "17 tokens", "data.truncate"],
        ),
        (
            GPT2,
            SMALL_GPT2,
            "gpt2/config.json",
            deeper.as_bytes(),
            1,
            &["missing [transformer.h.2.ln_1.weight"],
        ),
        (
            GPT2,
            SMALL_GPT2,
            "gpt2/config.json",
            wider.as_bytes(),
            1,
            &["wte.weight", "[18, 8]", "[18, 10]"],
        ),
        (
            GPT2,
            SMALL_GPT2,
            "gpt2/model-00002-of-00003.safetensors",
            b"cut",
            1,
            &["model-00002", "truncated"],
        ),
    ];
    for (program, arguments, file, content, status, parts) in cases {
        let folder = stocked();
        fs::create_dir_all(folder.path(file).parent().unwrap())
            .and_then(|()| fs::write(folder.path(file), content))
            .unwrap();
        folder.run_program(program, arguments, status, parts);
    }
}
