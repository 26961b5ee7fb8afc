//! Adapters and weights as Python's tools save them, from `tests/fixtures/adapted.py`.

use std::collections::HashMap;
use std::fs;

use candle_lightning::candle::quantized::gguf_file;
use candle_lightning::candle::{Device, Tensor, safetensors};
use serde_json::{Value, json};

use crate::finetuning::{assert_close, fixtures};
use crate::language::{CHATS, LANGUAGE, PIPELINE, PLAIN_SGD, losses, test_loss, with_models};
use crate::support::*;

const EMBEDDING: &str = "model.embed_tokens.weight";
const THINK: &str = "--model.pretrained=base --model.chat_template=think.jinja --model.lora.rank=8 \
    --data.file=many.jsonl --data.val_fraction=0 --data.max_new_tokens=0";
const ANSWER: &str = "<think>not dull</think>very good";

pub fn with_adapters() -> Folder {
    let folder = with_models();
    copy(&fixtures().join("../adapters"), &folder.path(""));
    for base in ["untied", "small-gpt2", "base"] {
        copy_files(
            &folder,
            "llama",
            base,
            &["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"],
        );
    }
    fs::write(folder.path("many.jsonl"), folder.read("facts.jsonl").repeat(150)).unwrap();
    folder
}

fn copy_files(folder: &Folder, from: &str, to: &str, names: &[&str]) {
    for name in names {
        fs::copy(folder.path(&format!("{from}/{name}")), folder.path(&format!("{to}/{name}")))
            .unwrap();
    }
}

fn tensors(folder: &Folder, path: &str) -> HashMap<String, Tensor> {
    safetensors::load(folder.path(path), &Device::Cpu).unwrap()
}

fn edit_weights(folder: &Folder, model: &str, edit: impl FnOnce(&mut HashMap<String, Tensor>)) {
    let path = format!("{model}/model.safetensors");
    let mut weights = tensors(folder, &path);
    edit(&mut weights);
    safetensors::save(&weights, folder.path(&path)).unwrap();
}

fn edit_json(folder: &Folder, path: &str, key: &str, value: Value) {
    let mut keys = folder.json(path);
    keys[key] = value;
    fs::write(folder.path(path), keys.to_string()).unwrap();
}

fn expected(folder: &Folder, file: &str, key: &str) -> Vec<f32> {
    serde_json::from_value(folder.json(file)[key].take()).unwrap()
}

/// The losses of five updates, in the first run of the `folder`.
fn tune(folder: &Folder, arguments: &str) -> Vec<f32> {
    folder.run_program(
        LANGUAGE,
        &format!("{CHATS} {PLAIN_SGD} --data.batch_size=4 {arguments}"),
        0,
        &[],
    );
    losses(folder)
}

/// The newest run has exported the adapter `peft`.
fn assert_exports_are_the_trained_model(folder: &Folder) {
    let trained = test_loss(folder, "--resume=last --export=merged");
    for model in ["--model.pretrained=peft", "--weights=peft", "--model.pretrained=merged"] {
        assert_close(&[test_loss(folder, model)], &[trained]);
    }
}

#[test]
fn what_peft_saves_trains_as_there_and_is_exported() {
    let all = with_adapters().json("losses.json");
    for name in all
        .as_object()
        .unwrap()
        .keys()
        .filter(|name| !["two-heads", "classifier"].contains(&name.as_str()))
    {
        println!("{name}");
        let folder = with_adapters();
        let found =
            tune(&folder, &format!("--model.pretrained={name} --export=peft --export_as=adapter"));
        assert_close(&found, &expected(&folder, "losses.json", name));
        assert_exports_are_the_trained_model(&folder);
        let ours = tensors(&folder, "peft/adapter_model.safetensors");
        let theirs = tensors(&folder, &format!("{name}/adapter_model.safetensors"));
        for (name, factor) in theirs.iter().filter(|(name, _)| name.contains(".lora_")) {
            assert_eq!(ours.get(name).map(Tensor::dims), Some(factor.dims()), "{name}");
        }
    }
}

#[test]
fn a_run_from_an_adapter_has_the_rate_of_adapters() {
    let folder = with_adapters();
    folder.run_program(
        LANGUAGE,
        &format!("--model.pretrained=adapter {CHATS} --trainer.max_steps=0"),
        0,
        &[],
    );
    assert!(folder.read("lightning_logs/version_0/config.yaml").contains("  lr: 0.0002\n"));
}

#[test]
fn embeddings_train_as_in_peft_on_every_strategy() {
    let layouts = [
        "--data.batch_size=2 --strategy.type=data_parallel --strategy.replicas=2".to_owned(),
        format!("--data.batch_size=1 {PIPELINE} --strategy.recompute"),
    ];
    for name in ["on-both-tied", "whole-embedding", "rows"] {
        for layout in &layouts {
            let folder = with_adapters();
            let found = tune(&folder, &format!("--model.pretrained={name} {layout}"));
            assert_close(&found, &expected(&folder, "losses.json", name));
        }
    }
}

#[test]
fn new_tokens_on_a_quantized_base_resume_and_are_exported() {
    let cases = [
        ("llama", "", true),
        ("llama", "--model.lora.targets=[all-linear,embed_tokens]", false),
        ("llama", "--model.lora.targets=lm_head --model.lora.ensure_weight_tying", true),
        ("untied", "--model.lora.modules_to_save=lm_head", false),
    ];
    for (base, own, is_tied) in cases {
        println!("{base} {own}");
        let arguments = format!(
            "--model.pretrained={base} --model.lora.rank=2 --model.base_format=q4 --optimizer.lr=0.02 {CHATS} {own} \
             --model.added_tokens=[<a>,<b>,<c>,<d>,<e>,ery] --export=peft --export_as=adapter"
        );
        let folder = assert_resumes(with_adapters, LANGUAGE, &arguments, &["from 304 to 306"]);
        assert_exports_are_the_trained_model(&folder);
        let config = folder.json("merged/config.json");
        assert_eq!(
            [&config["vocab_size"], &config["tie_word_embeddings"]],
            [&json!(306), &json!(is_tied)]
        );
        assert_eq!(folder.json("merged/tokenizer.json")["added_tokens"][8]["id"], 305);

        test_loss(&folder, "--resume=last --export=tuned.gguf");
        let mut file = fs::File::open(folder.path("tuned.gguf")).unwrap();
        let gguf = gguf_file::Content::read(&mut file).unwrap();
        let merged = tensors(&folder, "merged/model.safetensors");
        assert_eq!(gguf.tensor_infos.contains_key("output.weight"), !is_tied);
        for (theirs, ours) in
            [("token_embd.weight", EMBEDDING), ("output.weight", "lm_head.weight")]
        {
            let Some(ours) = merged.get(ours) else { continue };
            let theirs =
                gguf.tensor(&mut file, theirs, &Device::Cpu).unwrap().dequantize(&Device::Cpu);
            assert_eq!(theirs.unwrap().to_vec2::<f32>().unwrap(), ours.to_vec2::<f32>().unwrap());
        }
    }
}

#[test]
fn a_larger_tokenizer_grows_a_model_by_the_mean_of_its_rows() {
    let folder = with_adapters();
    let arguments = "--model.pretrained=qwen3 --model.tokenizer=llama --data.file=chats.jsonl";
    folder.run_program(LANGUAGE, &format!("test {arguments}"), 2, &["vocab_size is 24"]);
    folder.run_program(
        LANGUAGE,
        &format!("{arguments} --trainer.max_steps=0 --export=grown"),
        0,
        &[],
    );
    assert_eq!(folder.json("grown/config.json")["vocab_size"], 300);
    for name in [EMBEDDING, "lm_head.weight"] {
        let published = &tensors(&folder, "qwen3/model.safetensors")[name];
        let grown = tensors(&folder, "grown/model.safetensors")[name].to_vec2::<f32>().unwrap();
        assert_eq!(grown[..24], published.to_vec2::<f32>().unwrap());
        assert_close(&grown[299], &published.mean(0).unwrap().to_vec1().unwrap());
    }
}

/// What the `model` writes for the first of the facts, until it stops.
fn answer(folder: &Folder, model: &str) -> Value {
    let arguments =
        format!("predict --model.pretrained={model} --data.prompt=film --predictions=said.jsonl");
    folder.run_program(LANGUAGE, &arguments, 0, &[]);
    folder.json("said.jsonl")["completion"].take()
}

#[test]
fn a_base_whose_markers_are_untrained_learns_a_template_and_stops() {
    let train = |folder: &Folder, own: &str, parts: &[&str]| {
        folder.run_program(
            LANGUAGE,
            &format!("{THINK} --optimizer.lr=0.02 --export=tuned {own}"),
            0,
            parts,
        );
        answer(folder, "tuned")
    };
    let both = ["beside the adapters: <|im_start|> <|im_end|>\n"];
    assert_eq!(train(&with_adapters(), "", &both), ANSWER);

    // In this head, the markers and the spare rows are just alike.
    let untied = with_adapters();
    edit_json(&untied, "base/config.json", "tie_word_embeddings", json!(false));
    edit_weights(&untied, "base", |all| {
        let rows = Tensor::from_iter(
            (0..304u32).map(|id| if id == 2 || id >= 300 { 1 } else { id }),
            &Device::Cpu,
        );
        all.insert(
            "lm_head.weight".into(),
            all[EMBEDDING].index_select(&rows.unwrap(), 0).unwrap(),
        );
    });
    assert_ne!(
        train(&untied.copy(), "--model.lora.trainable_token_indices.embed_tokens=[]", &[]),
        ANSWER
    );
    assert_eq!(train(&untied, "--export_as=adapter", &both), ANSWER);

    let more = "--model.added_tokens=[<think>,</think>] --export_as=adapter";
    assert_eq!(train(&with_adapters(), more, &["<|im_end|> <think> </think>\n"]), ANSWER);
}

#[test]
fn a_model_without_a_template_trains_its_markers_and_one_that_knows_them_does_not() {
    let trains_rows = |folder: &Folder| {
        let arguments = format!("{THINK} --model.pretrained=llama --trainer.max_steps=1");
        folder.run_program(LANGUAGE, &arguments, 0, &[]);
        folder.newest().tensors().keys().any(|name| name.contains("embed_tokens"))
    };
    assert!(!trains_rows(&with_adapters()));
    let folder = with_adapters();
    fs::remove_file(folder.path("llama/chat_template.jinja")).unwrap();
    assert!(trains_rows(&folder));
}

#[test]
fn a_run_that_trained_no_rows_goes_on_without_them() {
    let folder = with_adapters();
    let arguments = format!("{THINK} --resume=last --scheduler.total_steps=4");
    let without = "--model.lora.trainable_token_indices.embed_tokens=[] --trainer.max_steps=2";
    folder.run_program(LANGUAGE, &format!("{arguments} {without}"), 0, &[]);
    folder.run_program(LANGUAGE, &format!("{arguments} --trainer.max_steps=4"), 0, &["Resuming"]);
    assert!(folder.newest().tensors().keys().all(|name| !name.contains("embed_tokens")));
}

#[test]
fn a_tie_is_what_the_weights_show() {
    let folder = with_adapters();
    copy_files(&folder, "llama", "untied", &["config.json"]);
    let found = tune(&folder, "--model.pretrained=untied --export=merged");
    assert_close(&found, &expected(&folder, "losses.json", "two-heads"));
    assert_eq!(folder.json("merged/config.json")["tie_word_embeddings"], false);

    for keeps_embedding in [true, false] {
        let folder = with_adapters();
        edit_weights(&folder, "llama", |all| {
            all.insert("lm_head.weight".into(), all[EMBEDDING].clone());
            all.retain(|name, _| keeps_embedding || name != EMBEDDING);
        });
        assert_close(
            &tune(&folder, "--model.pretrained=llama"),
            &expected(&folder, "chats.json", "full"),
        );
    }
}

#[test]
fn an_adapter_beside_a_config_is_applied() {
    let adapter = ["adapter_config.json", "adapter_model.safetensors"];
    let alone = with_adapters();
    copy_files(&alone, "llama", "adapter", &["config.json"]);
    let with_base = with_adapters();
    edit_json(
        &with_base,
        "adapter/adapter_config.json",
        "base_model_name_or_path",
        json!("./gone"),
    );
    copy_files(&with_base, "adapter", "llama", &adapter);
    for (folder, model) in [(alone, "adapter"), (with_base, "llama")] {
        let found = tune(&folder, &format!("--model.pretrained={model} --export=merged"));
        assert_close(&found, &expected(&folder, "chats.json", "adapter"));
        let trained = test_loss(&folder, "--resume=last");
        assert_close(&[test_loss(&folder, "--model.pretrained=merged")], &[trained]);
    }
}

#[test]
fn gguf_has_the_template_for_tools() {
    let folder = with_adapters();
    fs::create_dir(folder.path("llama/additional_chat_templates")).unwrap();
    let template = folder.read("llama/chat_template.jinja").replace("tools\n", "functions\n");
    fs::write(folder.path("llama/additional_chat_templates/tool_use.jinja"), &template).unwrap();
    test_loss(&folder, "--weights=llama --export=y.gguf");
    let gguf =
        gguf_file::Content::read(&mut fs::File::open(folder.path("y.gguf")).unwrap()).unwrap();
    assert_eq!(*gguf.metadata["tokenizer.chat_template.tool_use"].to_string().unwrap(), template);
}

#[test]
fn rows_that_cannot_be_trained_or_stored_are_refused() {
    let folder = with_adapters();
    copy_files(&folder, "llama", "untied", &["config.json"]);
    let rows = "--model.lora.trainable_token_indices";
    let cases = [
        (format!("{rows}.embed_tokens=[304]"), 1, "ids below 304"),
        (format!("{rows}.embed_tokens=[1,1]"), 1, "different ids"),
        (format!("{rows}.words=[1]"), 1, "\"words\" names no"),
        ("--model.lora.modules_to_save=head".into(), 1, "\"head\" names no layer"),
        (format!("{rows}.embed_tokens=[1] --model.lora.targets=embed_tokens"), 1, "choose one"),
        (
            format!("{rows}.embed_tokens=[1,2] --model.pretrained=rows"),
            1,
            "tokens [2, 1], not [1, 2]",
        ),
        ("--model.pretrained=rows --model.added_tokens=[<a>,<b>,<c>,<d>,<e>]".into(), 2, "\"<e>\""),
        (
            format!(
                "{rows}.embed_tokens=[1] --model.pretrained=untied --export=peft --export_as=adapter"
            ),
            2,
            "ties the head",
        ),
    ];
    for (own, status, part) in cases {
        let arguments = format!("--model.pretrained=llama --model.lora.rank=2 {CHATS} {own}");
        folder.run_program(LANGUAGE, &arguments, status, &[part]);
    }
}
