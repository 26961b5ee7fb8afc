//! `language-model`, on the tiny models of `tests/fixtures/architectures.py`.

use std::fs;

use candle_lightning::candle::quantized::gguf_file;
use candle_lightning::candle::{DType, Device, safetensors};
use serde_json::json;

use crate::finetuning::{GPT2, SMALL_GPT2, assert_close, fixtures, stocked};
#[cfg(unix)]
use crate::interruptions::{send, wait_until};
use crate::support::*;

pub const LANGUAGE: &str = env!("CARGO_BIN_EXE_language-model");
pub const CHATS: &str = "--data.file=chats.jsonl --data.max_new_tokens=3";
const LORA: &str = "--model.pretrained=llama --model.lora.rank=2 --model.lora.targets=all-linear --optimizer.lr=0.02";
pub const PLAIN_SGD: &str = "--data.shuffle=false --data.val_fraction=0 --optimizer.type=sgd --optimizer.lr=0.1 \
    --scheduler.type=constant --trainer.gradient_clip_val=0 --trainer.max_steps=5 --trainer.log_every_n_steps=1";
pub const PIPELINE: &str =
    "--strategy.type=ipu --strategy.ipus_per_replica=2 --strategy.gradient_accumulation=4";

pub fn with_models() -> Folder {
    let folder = Folder::new();
    copy(&fixtures().join("../models"), &folder.path(""));
    folder
}

pub fn losses(folder: &Folder) -> Vec<f32> {
    folder.column("train_loss").iter().map(|(_, loss)| loss.parse().unwrap()).collect()
}

/// Of chats like those that are trained on.
pub fn test_loss(folder: &Folder, model: &str) -> f32 {
    let others = folder
        .read("chats.jsonl")
        .replace("\"user\", \"content\": \"", "\"user\", \"content\": \"the ");
    fs::write(folder.path("others.jsonl"), others).unwrap();
    let arguments = format!("test {model} --data.file=others.jsonl --summary=summary.json");
    folder.run_program(LANGUAGE, &arguments, 0, &[]);
    folder.json("summary.json")["metrics"]["test_loss"].as_f64().unwrap() as f32
}

#[test]
fn it_has_the_losses_of_transformers_and_of_peft_on_every_strategy() {
    let layouts = [
        "--data.batch_size=4".to_owned(),
        "--data.batch_size=2 --strategy.type=data_parallel --strategy.replicas=2".to_owned(),
        format!("--data.batch_size=1 {PIPELINE} --strategy.recompute"),
    ];
    for (model, key) in [("llama", "full"), ("adapter", "adapter")] {
        for layout in &layouts {
            let folder = with_models();
            folder.run_program(
                LANGUAGE,
                &format!("--model.pretrained={model} {CHATS} {PLAIN_SGD} {layout}"),
                0,
                &[],
            );
            let expected: Vec<f32> =
                serde_json::from_value(folder.json("chats.json")[key].take()).unwrap();
            assert_close(&losses(&folder), &expected);
        }
    }
}

#[test]
fn packed_rows_with_dropout_and_quantized_weights_give_the_same_weights_on_every_strategy() {
    let own = "--model.base_format=q4 --model.lora.dropout=0.2 --model.dropout=0.1 --data.pack --data.max_length=128 \
        --data.batch_size=1 --trainer.max_epochs=5 --export=weights.d";
    let train = |layout: &str| {
        let folder = with_models();
        folder.run_program(LANGUAGE, &format!("{LORA} {CHATS} {own} {PLAIN_SGD} {layout}"), 0, &[]);
        fs::copy(folder.path("weights.d/model.safetensors"), folder.path("weights")).unwrap();
        folder
    };
    let start = train("--trainer.max_steps=0");
    let expected = train("--strategy.gradient_accumulation=4");
    for layout in ["--strategy.type=data_parallel --strategy.replicas=4", PIPELINE] {
        assert!(train(layout).drift(&expected, &start) < 1e-3, "{layout}");
    }
}

#[test]
fn adapters_resume_from_a_checkpoint_that_refers_to_the_published_weights() {
    let arguments = format!("{LORA} {CHATS} --data.pack --data.max_length=128 --data.batch_size=1");
    let folder = assert_resumes(with_models, LANGUAGE, &arguments, &["val_perplexity", "Sample: "]);
    assert!(folder.newest().tensors().keys().all(|name| name.contains("lora_")));
    let whole = with_models();
    whole.run_program(
        LANGUAGE,
        &format!("{arguments} --trainer.checkpoint_frozen_weights"),
        0,
        &[],
    );
    let loss = test_loss(&whole, "--resume=last");
    fs::remove_file(whole.path("llama/model.safetensors")).unwrap();
    assert_eq!(test_loss(&whole, "--resume=last"), loss);

    let path = folder.path("llama/model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, bytes).unwrap();
    let again = format!("test --resume=last {CHATS}");
    folder.run_program(LANGUAGE, &again, 1, &["llama", "has changed"]);
    fs::remove_file(&path).unwrap();
    folder.run_program(LANGUAGE, &again, 1, &["llama", "is gone"]);
}

#[test]
fn every_export_is_the_trained_model() {
    let folder = with_models();
    folder.run_program(
        LANGUAGE,
        &format!("{LORA} {CHATS} --export=peft --export_as=adapter"),
        0,
        &[],
    );
    let trained = test_loss(&folder, "--resume=last --export=merged");
    assert!(trained < test_loss(&folder, "--model.pretrained=llama") - 0.1);
    for model in [
        "--model.pretrained=peft",
        "--weights=peft",
        "--model.pretrained=merged",
        "--weights=merged",
    ] {
        assert_close(&[test_loss(&folder, model)], &[trained]);
    }
    assert_eq!(folder.json("peft/adapter_config.json")["task_type"], "CAUSAL_LM");
    assert_eq!(folder.json("merged/generation_config.json")["eos_token_id"], json!([0, 2]));
    assert_eq!(folder.read("merged/chat_template.jinja"), folder.read("llama/chat_template.jinja"));

    test_loss(&folder, "--weights=peft --export=half --export_dtype=bf16");
    assert_eq!(folder.json("half/config.json")["dtype"], "bfloat16");
    let load = |path| safetensors::load(folder.path(path), &Device::Cpu).unwrap();
    assert!(load("half/model.safetensors").values().all(|tensor| tensor.dtype() == DType::BF16));

    test_loss(&folder, "--weights=peft --export=model.gguf --export_as=gguf");
    let mut file = fs::File::open(folder.path("model.gguf")).unwrap();
    let gguf = gguf_file::Content::read(&mut file).unwrap();
    assert_eq!(gguf.metadata["tokenizer.ggml.eot_token_id"].to_u32().unwrap(), 2);
    let keys = gguf.tensor(&mut file, "blk.1.attn_k.weight", &Device::Cpu).unwrap();
    let keys = keys.dequantize(&Device::Cpu).unwrap().to_vec2::<f32>().unwrap();
    let ours = load("merged/model.safetensors")["model.layers.1.self_attn.k_proj.weight"]
        .to_vec2::<f32>()
        .unwrap();
    // Heads are 8 deep, and llama.cpp has the halves of each interleaved.
    for (row, our_row) in [0, 4, 1, 5, 2, 6, 3, 7, 8, 12].into_iter().enumerate() {
        assert_close(&keys[row], &ours[our_row]);
    }
}

#[test]
fn exports_keep_the_values_of_the_quantized_weights_that_were_trained_on() {
    let folder = with_models();
    let arguments =
        format!("{LORA} {CHATS} --model.base_format=q4 --export=peft --export_as=adapter");
    folder.run_program(LANGUAGE, &arguments, 0, &[]);
    let trained = test_loss(&folder, "--resume=last --export=merged");
    for model in ["--model.pretrained=peft", "--model.pretrained=merged"] {
        assert_close(&[test_loss(&folder, model)], &[trained]);
    }
}

#[test]
fn an_adapter_loads_over_a_base_that_was_saved_without_its_prefix() {
    let folder = Folder::new();
    copy(&fixtures(), &folder.path(""));
    let tune = "--model.pretrained=gpt2 --model.lora.rank=2 --optimizer.lr=0.02 --export=peft --export_as=adapter";
    folder.run_program(LANGUAGE, &format!("{tune} --data.file=lines.txt"), 0, &[]);
    fs::write(folder.path("new.txt"), "a fine book but a dull film").unwrap();
    let loss = |model: &str| {
        folder.run_program(
            LANGUAGE,
            &format!("test {model} --data.file=new.txt --summary=summary.json"),
            0,
            &[],
        );
        folder.json("summary.json")["metrics"]["test_loss"].as_f64().unwrap()
    };
    assert_eq!(loss("--weights=peft"), loss("--resume=last"));
}

#[test]
fn an_adapter_that_is_exported_later_names_the_weights_that_it_was_trained_on() {
    let folder = with_models();
    folder.run_program(
        LANGUAGE,
        &format!("--model.pretrained=llama {CHATS} --optimizer.lr=0.01 --export=full"),
        0,
        &[],
    );
    let base = "--weights=full/model.safetensors --trainer.checkpoint_frozen_weights";
    folder.run_program(LANGUAGE, &format!("{LORA} {CHATS} {base}"), 0, &[]);
    test_loss(&folder, "--resume=last --export=peft --export_as=adapter");
    let named = folder.json("peft/adapter_config.json")["base_model_name_or_path"].take();
    assert!(named.as_str().unwrap().ends_with("full/model.safetensors"), "{named}");
}

#[test]
fn files_that_would_mislead_are_named() {
    let folder = with_models();
    let run = |arguments: &str, status, part| {
        let file =
            if arguments.contains("--data.file") { "--data.max_new_tokens=3" } else { CHATS };
        folder.run_program(
            LANGUAGE,
            &format!("--model.pretrained=llama {file} {arguments}"),
            status,
            &[part],
        );
    };
    fs::write(
        folder.path("endless"),
        "{% for message in messages %}{{ message.content }}<end>{% endfor %}",
    )
    .unwrap();
    fs::write(folder.path("one.jsonl"), folder.read("chats.jsonl").lines().next().unwrap())
        .unwrap();
    run("--data.file=one.jsonl --model.chat_template=endless", 2, "would not learn to stop");
    run("--model.chat_template=llama/tokenizer_config.json", 2, "no use of `messages`");
    run("--data.file=one.jsonl --export=tuned", 0, "1 update");

    fs::remove_file(folder.path("llama/chat_template.jinja")).unwrap();
    run("--data.file=endless --export=tuned", 2, "\"chat_template.jinja\" of another model");

    fs::write(folder.path("texts.JSON"), "[\"a film\", \"a book\"]").unwrap();
    run("--data.file=texts.JSON", 1, "JSON object");
}

#[test]
fn a_model_from_a_config_alone_learns_to_answer() {
    let folder = with_models();
    fs::remove_file(folder.path("llama/model.safetensors")).unwrap();
    let chat = |question: &str, answer: &str| {
        let messages = json!([{ "role": "user", "content": question }, { "role": "assistant", "content": answer }]);
        format!("{}\n", json!({ "messages": messages }))
    };
    fs::write(
        folder.path("facts.jsonl"),
        (chat("film", "very good") + &chat("book", "dull")).repeat(60),
    )
    .unwrap();
    let arguments = "--model.pretrained=llama --data.file=facts.jsonl --optimizer.lr=0.02 --data.shuffle=false \
        --data.val_fraction=0 --export=tuned";
    // The fixture's other file may be the weights under another name.
    folder.run_program(LANGUAGE, arguments, 1, &["expected.safetensors"]);
    fs::remove_file(folder.path("llama/expected.safetensors")).unwrap();
    folder.run_program(LANGUAGE, arguments, 2, &["\"llama\"", "model.from_scratch"]);
    folder.run_program(
        LANGUAGE,
        &format!("{arguments} --model.from_scratch"),
        0,
        &["Sample: very good\n"],
    );
    folder.run_program(
        LANGUAGE,
        "predict --model.pretrained=tuned --data.prompt=book",
        0,
        &["dull\n"],
    );
}

#[test]
fn keys_that_cannot_work_are_refused_before_training() {
    let cases = [
        ("--model.base_format=q4", 2, "model.lora.rank"),
        ("--model.lora.rank=2 --model.lora.targets=[query]", 1, "q_proj"),
        ("--model.lora.targets=[q_proj]", 1, "rank above 0"),
        ("--model.lora.rank=2 --model.from_scratch", 2, "random weights"),
        ("--model.pretrained=adapter --model.lora.rank=4", 2, "rank 2"),
        ("--model.pretrained=bert-masked", 2, "\"bert\""),
        ("--data.max_length=90", 1, "data.overlong"),
        ("--data.max_length=257", 2, "256 positions"),
        ("--export=tuned --export_as=adapter", 2, "LoRA adapters"),
        ("--model.lora.rank=2 --export=llama", 2, "llama"),
    ];
    let folder = with_models();
    for (arguments, status, part) in cases {
        folder.run_program(
            LANGUAGE,
            &format!("--model.pretrained=llama {CHATS} {arguments}"),
            status,
            &[part],
        );
    }
    assert!(folder.checkpoints().is_empty());
}

/// Runs a command that must succeed, and returns one of its metrics.
fn metric(folder: &Folder, program: &str, arguments: &str, name: &str) -> f32 {
    folder.run_program(program, &format!("{arguments} --summary=summary.json"), 0, &[]);
    folder.json("summary.json")["metrics"][name].as_f64().unwrap() as f32
}

#[test]
fn a_test_on_the_training_file_scores_only_what_was_held_out() {
    let blocks = "--data.file=lines.txt --data.block_size=16";
    let cases = [
        (LANGUAGE, "llama", CHATS.to_owned()),
        (LANGUAGE, "llama", "--data.file=lines.txt --data.max_length=16".into()),
        (GPT2, "gpt2", blocks.into()),
        (GPT2, "gpt2", format!("{blocks} --data.by_line")),
    ];
    for (program, model, data) in cases {
        let folder = with_models();
        copy(&fixtures(), &folder.path(""));
        // That of the other fixtures, which has the same name.
        fs::remove_file(folder.path("gpt2/model.safetensors")).unwrap();
        let fit = format!(
            "--model.pretrained={model} {data} --data.val_fraction=0.25 --optimizer.lr=0.01 --export=tuned"
        );
        let held_out = metric(&folder, program, &fit, "val_loss");
        for source in ["--resume=last", "--weights=tuned", "--model.pretrained=tuned"] {
            assert_close(
                &[metric(&folder, program, &format!("test {source} {data}"), "test_loss")],
                &[held_out],
            );
        }
        let wider = format!("validate --resume=last {data} --data.val_fraction=0.9");
        assert_close(&[metric(&folder, program, &wider, "val_loss")], &[held_out]);

        fs::copy(folder.checkpoints().pop().unwrap(), folder.path("kept.ckpt")).unwrap();
        fs::remove_dir_all(folder.path("lightning_logs")).unwrap();
        let alone = format!("test --resume=kept.ckpt {data}");
        folder.run_program(program, &alone, 2, &["no record"]);
        assert_close(
            &[metric(&folder, program, &format!("{alone} --data.val_fraction=0.25"), "test_loss")],
            &[held_out],
        );
    }
}

#[test]
fn a_text_that_was_trained_on_is_refused_in_other_blocks_or_if_none_is_left() {
    let folder = stocked();
    folder.run_program(GPT2, &format!("{SMALL_GPT2} --data.val_fraction=0 --export=tuned"), 0, &[]);
    for source in ["--resume=last", "--weights=tuned"] {
        let test = format!("test {source} --data.file=lines.txt");
        folder.run_program(GPT2, &format!("{test} --data.block_size=16"), 1, &["trained on all"]);
        for other in ["--data.block_size=15", "--data.block_size=16 --data.by_line"] {
            folder.run_program(GPT2, &format!("{test} {other}"), 2, &["cut into other samples"]);
        }
    }
}

#[test]
fn equal_rows_fall_on_one_side_of_the_split() {
    let folder = stocked();
    let words = ["film", "book", "good", "bad", "dull", "fine", "very", "not"];
    fs::write(folder.path("lines.txt"), words.map(|word| format!("a {word}\n")).concat().repeat(4))
        .unwrap();
    let rows = words.map(|word| format!("{}\n", json!({ "text": format!("a {word}") })));
    fs::write(folder.path("rows.jsonl"), rows.concat().repeat(4)).unwrap();
    // A tenth of eight different rows is one, with its three copies.
    for (program, data) in [
        (GPT2, "--data.file=lines.txt --data.by_line --data.block_size=8"),
        (LANGUAGE, "--data.file=rows.jsonl"),
    ] {
        let arguments =
            format!("--model.pretrained=gpt2 {data} --data.val_fraction=0.1 --trainer.max_steps=1");
        folder.run_program(
            program,
            &arguments,
            0,
            &["Training on 28 samples", "validating on 4 samples"],
        );
    }
}

#[test]
fn a_finished_run_that_is_resumed_writes_no_sample() {
    for (folder, program, arguments) in [
        (with_models(), LANGUAGE, format!("--model.pretrained=llama {CHATS}")),
        (
            with_models(),
            LANGUAGE,
            format!("--model.pretrained=llama {CHATS} --data.val_fraction=0"),
        ),
        (stocked(), GPT2, SMALL_GPT2.into()),
    ] {
        let samples = || {
            let output =
                folder.command(program, &format!("{arguments} --resume=last")).output().unwrap();
            assert!(output.status.success());
            String::from_utf8_lossy(&output.stderr).matches("Sample: ").count()
        };
        assert_eq!([samples(), samples()], [1, 0]);
    }
}

#[cfg(unix)]
#[test]
fn a_signal_during_a_long_sample_saves_the_epoch() {
    let folder = with_models();
    // The model has no token to stop at, and room for a million.
    let mut config = folder.json("llama/config.json");
    config["max_position_embeddings"] = json!(1 << 20);
    config["eos_token_id"] = json!(null);
    fs::write(folder.path("llama/config.json"), config.to_string()).unwrap();
    for name in ["llama/tokenizer_config.json", "llama/chat_template.jinja"] {
        fs::remove_file(folder.path(name)).unwrap();
    }
    fs::write(folder.path("text.txt"), "a film was very good but the book is dull").unwrap();
    let arguments = "--model.pretrained=llama --data.file=text.txt --data.max_length=4 --data.batch_size=8 \
        --data.max_new_tokens=1000000 --trainer.log_every_n_steps=1";
    let running = Running::start(&mut folder.command(LANGUAGE, arguments));
    wait_until(|| folder.read("lightning_logs/version_0/metrics.csv").contains("train_loss"));
    // Time to get through one batch of validation. An earlier signal must end the same way.
    std::thread::sleep(std::time::Duration::from_millis(500));
    send("TERM", running.id());
    wait_until(|| !folder.checkpoints().is_empty());
    running.expect(143, &["after saving"]);
    assert_eq!(folder.newest().global_step(), 1);
}
