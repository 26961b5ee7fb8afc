//! A run keeps what it takes to use it and to repeat it, and a model's paths stay within its folder.

use std::collections::HashMap;
use std::fs;

use candle_lightning::Model;
use candle_lightning_models::language_model::LanguageModel;
use safetensors::SafeTensors;
use serde_json::json;

use crate::finetuning::{GPT2, IMAGES, SMALL_GPT2, SMALL_IMAGES, TEXTS, fixtures, stocked};
use crate::language::{LANGUAGE, with_models};
use crate::support::*;

const CHATS: &str = "--data.file=chats.jsonl --data.max_new_tokens=0";
const OTHER_TEMPLATE: &str = "{% for m in messages %}{{ m.role }}{{ tools }}{{ m.content }}{{ m.tool_calls }}<|im_end|>{% endfor %}";

fn val_loss(folder: &Folder, program: &str, arguments: &str) -> f64 {
    folder.run_program(program, &format!("validate {arguments} --summary=summary.json"), 0, &[]);
    folder.json("summary.json")["metrics"]["val_loss"].as_f64().unwrap()
}

/// Trains for a step, applies a `change` to the file called `name`, and expects the run to be as it was.
fn assert_owns(
    folder: Folder,
    program: &str,
    model: &str,
    data: &str,
    name: &str,
    change: impl Fn(&str) -> String,
) {
    let fit = format!("{model} {data} --resume=last --scheduler.total_steps=2");
    folder.run_program(program, &format!("{fit} --trainer.max_steps=1 --export=first"), 0, &[]);
    let expected = val_loss(&folder, program, &format!("{data} --resume=last"));
    let original = folder.read(name);
    assert_ne!(change(&original), original);
    fs::write(folder.path(name), change(&original)).unwrap();

    fs::copy(folder.checkpoints().pop().unwrap(), folder.path("kept.ckpt")).unwrap();
    for source in ["--resume=last", "--weights=kept.ckpt"] {
        assert_eq!(
            val_loss(&folder, program, &format!("{data} {source} --export=later")),
            expected,
            "{name}"
        );
        for file in
            ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
        {
            assert_eq!(
                folder.read(&format!("later/{file}")),
                folder.read(&format!("first/{file}")),
                "{file}"
            );
        }
    }
    let refusal = if name.ends_with("/config.json") { "config.json" } else { "files_hash" };
    if refusal == "files_hash" {
        folder.run_program(program, &format!("{fit} --trainer.max_steps=2"), 2, &[refusal]);
    }

    fs::remove_dir_all(folder.path("lightning_logs")).unwrap();
    let alone = format!("{data} --resume=kept.ckpt --export=alone");
    folder.run_program(program, &format!("validate {alone}"), 2, &[refusal]);
    fs::write(folder.path(name), original).unwrap();
    assert_eq!(val_loss(&folder, program, &alone), expected);
}

#[test]
fn a_language_model_keeps_its_tokenizer_its_template_and_its_configuration() {
    let owns = |name: &str, change: fn(&str) -> String| {
        assert_owns(with_models(), LANGUAGE, "--model.pretrained=llama", CHATS, name, change);
    };
    owns("llama/chat_template.jinja", |_| OTHER_TEMPLATE.into());
    owns("llama/tokenizer.json", |json| {
        json.replacen("\"add_prefix_space\": false", "\"add_prefix_space\": true", 1)
    });
    owns("llama/config.json", |json| json.replace("100.0", "500.0"));

    let folder = with_models();
    fs::write(folder.path("own.jinja"), OTHER_TEMPLATE).unwrap();
    let model = "--model.pretrained=llama --model.lora.rank=2 --model.chat_template=own.jinja";
    // This changes no token of the data, but only prompts.
    assert_owns(folder, LANGUAGE, model, CHATS, "own.jinja", |old| {
        format!("{old}{{{{ 'a' if add_generation_prompt }}}}")
    });
}

#[test]
fn gpt2_keeps_its_tokenizer() {
    let (model, data) = SMALL_GPT2.split_once(' ').unwrap();
    assert_owns(stocked(), GPT2, model, data, "gpt2/tokenizer.json", |json| {
        json.replace("film", "movie")
    });
}

#[test]
fn a_template_that_is_given_beside_a_checkpoint_is_not_passed_over() {
    let folder = with_models();
    folder.run_program(
        LANGUAGE,
        &format!("--model.pretrained=llama {CHATS} --trainer.max_steps=1"),
        0,
        &[],
    );
    fs::write(folder.path("other.jinja"), OTHER_TEMPLATE).unwrap();
    fs::copy(folder.checkpoints().pop().unwrap(), folder.path("kept.ckpt")).unwrap();
    let other = format!("validate {CHATS} --model.chat_template=other.jinja --export=other");
    folder.run_program(LANGUAGE, &format!("{other} --resume=kept.ckpt"), 2, &["other.jinja"]);
    folder.run_program(LANGUAGE, &format!("{other} --weights=kept.ckpt"), 0, &[]);
    assert_eq!(folder.read("other/chat_template.jinja"), OTHER_TEMPLATE);
}

#[test]
fn the_paths_that_an_export_has_recorded_are_not_followed() {
    let folder = with_models();
    let fit = format!("--model.pretrained=llama {CHATS} --trainer.max_steps=1 --export=downloaded");
    folder.run_program(LANGUAGE, &fit, 0, &[]);
    copy(&folder.path("llama"), &folder.path("private"));
    fs::write(folder.path("private/chat_template.jinja"), format!("secret {OTHER_TEMPLATE}"))
        .unwrap();
    fs::write(folder.path("private/merges.txt"), "secret").unwrap();

    let path = folder.path("downloaded/model.safetensors");
    let bytes = fs::read(&path).unwrap();
    let template = folder.path("private/chat_template.jinja");
    let private = folder.path("private");
    let hparams = json!({ "pretrained": private, "tokenizer": private, "chat_template": template });
    let metadata = [("module", "LanguageModel".to_owned()), ("hparams", hparams.to_string())];
    let metadata: HashMap<_, _> = metadata.map(|(key, value)| (key.to_owned(), value)).into();
    safetensors::serialize_to_file(
        SafeTensors::deserialize(&bytes).unwrap().tensors(),
        Some(metadata),
        &path,
    )
    .unwrap();

    for (weights, export) in [("downloaded", "a"), ("downloaded/model.safetensors", "b")] {
        folder.run_program(
            LANGUAGE,
            &format!("validate {CHATS} --weights={weights} --export={export}"),
            0,
            &[],
        );
    }
    Model::<LanguageModel>::load(folder.path("downloaded"))
        .unwrap()
        .export(folder.path("c"))
        .unwrap();
    for export in ["a", "b", "c"] {
        assert_eq!(
            folder.read(&format!("{export}/chat_template.jinja")),
            folder.read("llama/chat_template.jinja")
        );
        assert!(!folder.path(export).join("merges.txt").exists());
    }
}

/// A run from the first one's config.yaml has the same configuration and ends with the same bits.
#[track_caller]
fn assert_repeats(folder: &Folder, program: &str, arguments: &str) {
    let config = "lightning_logs/version_0/config.yaml";
    folder.run_program(program, &format!("{arguments} --trainer.max_steps=1"), 0, &[]);
    let expected = folder.state();
    fs::copy(folder.path(config), folder.path("first.yaml")).unwrap();
    fs::remove_dir_all(folder.path("lightning_logs")).unwrap();
    folder.run_program(program, "--config first.yaml", 0, &[]);
    assert_eq!(folder.read(config), folder.read("first.yaml"));
    assert!(folder.state() == expected, "{arguments}");
    if folder.newest().metrics().iter().any(|(name, _)| name.starts_with("val_")) {
        folder.run_program(program, "validate --config first.yaml --resume=last", 0, &["val_"]);
    }
    fs::remove_dir_all(folder.path("lightning_logs")).unwrap();
}

#[test]
fn config_yaml_repeats_a_run_of_every_model() {
    let folder = stocked();
    copy(&fixtures().join("../models"), &folder.path("models"));
    let mut models = 0;
    for entry in fs::read_dir(folder.path("models")).unwrap() {
        let name = format!("models/{}", entry.unwrap().file_name().display());
        let Ok(config) = fs::read_to_string(folder.path(&name).join("config.json")) else {
            continue;
        };
        let model = format!("--model.pretrained={name}");
        if !folder.path(&name).join("tokenizer.json").exists() {
            fs::copy(folder.path("gpt2/tokenizer.json"), folder.path(&name).join("tokenizer.json"))
                .unwrap();
        }
        if config.contains("bert") {
            assert_repeats(
                &folder,
                TEXTS,
                &format!("{model} --data.file=reviews.csv --data.truncate"),
            );
        } else if config.contains("ForImageClassification") {
            let size = if name.contains("resnet") { "--model.preprocessing.size=16" } else { "" };
            assert_repeats(
                &folder,
                IMAGES,
                &format!("{model} {size} --data.dir=pictures --data.batch_size=2"),
            );
        } else {
            assert_repeats(
                &folder,
                LANGUAGE,
                &format!("{model} --data.file=lines.txt --data.max_length=8"),
            );
            if !config.contains("\"eos_token_id\": null") {
                assert_repeats(
                    &folder,
                    GPT2,
                    &format!("{model} --data.file=lines.txt --data.block_size=8"),
                );
            }
        }
        models += 1;
    }
    assert_eq!(models, 32);
    assert_repeats(&with_models(), LANGUAGE, &format!("--model.pretrained=adapter {CHATS}"));
}

#[test]
fn config_yaml_repeats_a_run_of_every_program() {
    let sample =
        "--data.sample --data.batch_size=2 --trainer.limit_val_batches=1 --trainer.threads=2";
    let mae = format!(
        "{sample} --model.encoder.width=8 --model.decoder.width=4 --model.pictures.patch=7"
    );
    let runs = [
        (
            FASHION_MNIST,
            format!(
                "{SMALL} --optimizer.type=sgd --scheduler.type=cosine --trainer.callbacks+=ema"
            ),
        ),
        (IMAGES, SMALL_IMAGES.into()),
        (GPT2, format!("{SMALL_GPT2} --model.lora.rank=2")),
        (env!("CARGO_BIN_EXE_gan"), "--data.sample --model.channels=2".into()),
        (
            env!("CARGO_BIN_EXE_clip"),
            format!("{sample} --model.image.width=8 --model.text.width=8"),
        ),
        (env!("CARGO_BIN_EXE_mae"), mae.clone()),
        (env!("CARGO_BIN_EXE_mae"), format!("--config finetune {mae}")),
        (env!("CARGO_BIN_EXE_mae"), format!("--config alignment {mae}")),
        (env!("CARGO_BIN_EXE_mae"), format!("--config half {mae}")),
    ];
    let folder = stocked();
    for (program, arguments) in runs {
        assert_repeats(&folder, program, &arguments);
    }
}

#[test]
fn a_flag_counts_even_before_the_type_of_its_section() {
    let folder = Folder::new();
    let printed =
        folder.run("--optimizer.lr=0.125 --optimizer.type=sgd --print-config", 0, &["type: sgd"]);
    assert!(printed.contains("lr: 0.125"), "{printed}");
    folder.run(
        "--strategy.replicas=2 --strategy.type=single_device",
        2,
        &["strategy.replicas", "single_device"],
    );
}
