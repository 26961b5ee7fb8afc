//! `language-model` on preferences and rewards, and `text-embedder`.

use std::fs;

use serde_json::{Value, json};

use crate::chats::{metric, write_rows};
use crate::finetuning::assert_close;
use crate::language::{LANGUAGE, with_models};
use crate::support::*;

const EMBEDDER: &str = env!("CARGO_BIN_EXE_text-embedder");
const DPO: &str = "--model.pretrained=llama --model.objective=dpo --data.max_new_tokens=0";
pub const GRPO: &str = "--model.pretrained=llama --model.objective=grpo --data.file=prompts.jsonl --data.max_new_tokens=0 \
    --model.grpo.num_generations=4 --model.grpo.max_completion_length=4";
const TRIPLETS: &str =
    "--model.pretrained=embedder --data.file=post-training/triplets.jsonl --data.batch_size=2";

pub fn with_prompts() -> Folder {
    let folder = with_models();
    write_rows(
        &folder,
        "prompts.jsonl",
        (0..20).map(|row| json!({ "prompt": format!("{row} film"), "answer": row })),
    );
    folder
}

#[test]
fn dpo_resumes_and_its_checkpoint_is_compared_with_the_model_that_it_started_from() {
    for start in ["", "--model.lora.rank=2", "--model.pretrained=adapter"] {
        let arguments =
            format!("{DPO} {start} --data.file=post-training/chats.jsonl --optimizer.lr=1e-2");
        let folder = assert_resumes(with_models, LANGUAGE, &arguments, &["val_reward_accuracy"]);
        let margin = folder.newest().metrics()["val_reward_margin"] as f32;
        let validate =
            "validate --resume=last --data.file=post-training/chats.jsonl --data.max_new_tokens=0";
        assert!(margin != 0.);
        assert_close(&[metric(&folder, validate, &[], "val_reward_margin")], &[margin]);
    }
}

#[test]
fn dpo_from_weights_is_compared_with_those() {
    for lora in ["", "--model.lora.rank=2"] {
        let folder = with_models();
        let fit = format!(
            "{DPO} {lora} --data.file=post-training/texts.jsonl --data.val_fraction=0 --optimizer.lr=1e-2"
        );
        assert!((metric(&folder, &fit, &[], "train_loss") - 2f32.ln()).abs() > 1e-3);
        let checkpoint = folder.checkpoints().pop().unwrap();
        let again = format!("{fit} --weights={} --trainer.max_steps=1", checkpoint.display());
        assert_close(&[metric(&folder, &again, &[], "train_loss")], &[2f32.ln()]);
    }
}

#[test]
fn dpo_takes_no_dropout_from_the_adapter_that_it_starts_from() {
    let folder = with_models();
    let mut keys = folder.json("adapter/adapter_config.json");
    keys["lora_dropout"] = json!(0.5);
    fs::write(folder.path("adapter/adapter_config.json"), keys.to_string()).unwrap();
    let fit = format!(
        "{DPO} --model.pretrained=adapter --data.file=post-training/texts.jsonl --trainer.max_steps=1"
    );
    assert_close(&[metric(&folder, &fit, &[], "train_loss")], &[2f32.ln()]);
}

#[test]
fn dpo_is_never_compared_with_another_model_than_its_reference() {
    let folder = with_models();
    let data = "--data.file=post-training/chats.jsonl --data.max_new_tokens=0";
    let tune = |more: &str| {
        folder.run_program(LANGUAGE, &format!("{DPO} {data} --optimizer.lr=1e-2 {more}"), 0, &[])
    };
    tune("--export=tuned");
    folder.run_program(
        LANGUAGE,
        &format!("validate {DPO} {data} --weights=tuned"),
        2,
        &["model.reference"],
    );

    // The adapters lie on the tuned weights, which a named reference must not be taken for.
    let checkpoint = folder.checkpoints().pop().unwrap();
    let on_tuned = format!(
        "{DPO} {data} --weights={} --model.lora.rank=2 --model.reference=llama --trainer.max_steps=1",
        checkpoint.display()
    );
    assert!(metric(&folder, &on_tuned, &[], "train_reward_margin") != 0.);

    tune("--model.reference=tuned");
    tune("--export=tuned --trainer.max_steps=1 --trainer.enable_checkpointing=false");
    let validate = format!("validate {data} --resume=last");
    folder.run_program(LANGUAGE, &validate, 2, &["has changed"]);
}

#[test]
fn every_layout_of_a_preference_has_the_same_margin() {
    let folder = with_models();
    let [user, good, bad] = [("user", "a film"), ("assistant", "good"), ("assistant", "not bad")]
        .map(|(role, content)| json!({ "role": role, "content": content }));
    let margin = |row: Value, more: &str| {
        write_rows(&folder, "one.jsonl", [row]);
        let arguments = format!(
            "test {DPO} --model.pretrained=adapter --model.reference=llama --data.file=one.jsonl {more}"
        );
        metric(&folder, &arguments, &[], "test_reward_margin")
    };
    let expected = margin(json!({ "prompt": [user], "chosen": [good], "rejected": [bad] }), "");
    assert!(expected != 0.);
    for row in [
        json!({ "chosen": [user, good], "rejected": [user, bad] }),
        json!({ "prompt": "a film", "chosen": [user, good], "rejected": [user, bad] }),
        json!({ "prompt": [user], "chosen": "good", "rejected": "not bad" }),
        json!({ "prompt": "a film", "chosen": good, "rejected": json!([bad]).to_string() }),
    ] {
        assert_eq!(margin(row, ""), expected);
    }
    let asked =
        json!({ "system": "", "question": "a film", "chosen": "good", "rejected": "not bad" });
    assert_eq!(margin(asked, "--data.columns.user=question"), expected);
    folder.run_program(
        LANGUAGE,
        &format!("{DPO} --data.file=one.jsonl"),
        1,
        &["data.columns.user"],
    );
}

#[test]
fn grpo_resumes_between_the_updates_on_one_rollout() {
    let arguments = format!(
        "{GRPO} --model.grpo.num_iterations=2 --model.beta=0.1 --data.reward.pattern=[a-e]+ --optimizer.lr=1e-2"
    );
    assert_resumes(with_prompts, LANGUAGE, &arguments, &["val_reward"]);
}

#[test]
fn grpo_raises_a_reward() {
    let folder = with_prompts();
    let rewarded = format!(
        "{GRPO} --data.reward.pattern=^\\s?[a-z]{{3}} --data.batch_size=4 --optimizer.lr=1e-2"
    );
    let first = metric(&folder, &format!("{rewarded} --trainer.max_steps=1"), &[], "train_reward");
    let last = metric(&folder, &format!("{rewarded} --trainer.max_epochs=8"), &[], "val_reward");
    assert!(first < 0.4 && last == 1., "{first} and {last}");
}

#[test]
fn an_exact_answer_is_what_predict_writes() {
    let folder = with_prompts();
    let predict = "predict --model.pretrained=llama --data.file=prompts.jsonl --data.max_new_tokens=4 --predictions=said.jsonl";
    folder.run_program(LANGUAGE, predict, 0, &[]);
    let said = folder.read("said.jsonl");
    let row = |(index, line): (usize, &str)| {
        let said: Value = serde_json::from_str(line).unwrap();
        json!({ "prompt": said["prompt"], "answer": if index % 4 == 0 { said["completion"].clone() } else { json!("other") } })
    };
    write_rows(&folder, "prompts.jsonl", said.lines().enumerate().map(row));
    let test = format!("test {GRPO} --data.reward.answer=answer");
    assert_eq!(metric(&folder, &test, &[], "test_reward"), 0.25);
    // The pattern matches all of every answer, and adds 1.
    assert_eq!(
        metric(
            &folder,
            &format!("{test} --data.reward.pattern=(?s)^(?<answer>.*)$"),
            &[],
            "test_reward"
        ),
        1.25
    );
}

#[cfg(unix)]
#[test]
fn a_program_gives_rewards_or_is_named_with_what_it_did() {
    let folder = with_prompts();
    let test =
        format!("test {GRPO} --data.reward.program=[sh,score.sh] --data.reward.timeout_seconds=1");
    let script = |text: &str| fs::write(folder.path("score.sh"), text).unwrap();
    script(r#"sed 's/.*"answer":\([0-9]*\).*/{"reward": \1}/'"#);
    assert_eq!(metric(&folder, &test, &[], "test_reward"), 9.5);
    for (text, part) in [
        ("exit 3", "has failed"),
        ("echo 1", "1 numbers for 2 answers"),
        ("echo good", "neither a number"),
        ("exec sleep 60", "has not ended"),
    ] {
        script(text);
        folder.run_program(LANGUAGE, &test, 1, &[part]);
    }
}

#[test]
fn keys_and_rows_that_do_not_fit_the_objective_are_refused() {
    let folder = with_prompts();
    let texts = "--data.file=post-training/texts.jsonl";
    for (arguments, part) in [
        (format!("--model.pretrained=llama {texts}"), "model.objective=dpo"),
        (format!("--model.pretrained=llama {texts} --model.beta=0.1"), "model.beta"),
        (format!("{DPO} --data.file=prompts.jsonl"), "needs \"chosen\""),
        (
            format!(
                "{DPO} {texts} --model.pretrained=qwen3-moe --model.tokenizer=llama --model.lora.rank=2 --model.lora.targets=[q_proj,up_proj] --export=tuned --export_as=adapter"
            ),
            "export_as=merged",
        ),
        (format!("{DPO} {texts} --data.pack"), "data.pack"),
        (format!("{DPO} {texts} --data.max_length=6"), "data.overlong"),
        (format!("{DPO} {texts} --model.grpo.num_iterations=2"), "model.grpo"),
        (format!("{DPO} {texts} --data.reward.pattern=a"), "data.reward"),
        (GRPO.into(), "data.reward.answer"),
        (format!("{GRPO} --data.reward.answer=solution"), "\"solution\""),
        (format!("{GRPO} --data.reward.pattern=("), "regular expression"),
        (
            format!("{GRPO} --data.reward.pattern=a --model.grpo.num_generations=1"),
            "num_generations",
        ),
    ] {
        let output = Running::start(&mut folder.command(LANGUAGE, &arguments)).output();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(part), "{arguments}: {message}");
    }
}

fn embeddings(folder: &Folder, model: &str) -> Vec<f32> {
    let arguments = format!("predict {TRIPLETS} {model} --predictions=embeddings.safetensors");
    folder.run_program(EMBEDDER, &arguments, 0, &[]);
    let tensors = candle_lightning::candle::safetensors::load(
        folder.path("embeddings.safetensors"),
        &candle_lightning::candle::Device::Cpu,
    );
    tensors.unwrap()["predictions"].flatten_all().unwrap().to_vec1().unwrap()
}

#[test]
fn the_embedder_has_the_embeddings_of_sentence_transformers() {
    let folder = with_models();
    let expected: Vec<Vec<f32>> = serde_json::from_value(
        folder.json("post-training/expected.json")["embedder"]["embeddings"].clone(),
    )
    .unwrap();
    assert_close(&embeddings(&folder, "")[..32], &expected.concat());
}

#[test]
fn the_embedder_resumes_and_its_exports_keep_its_pooling() {
    for (lora, format) in
        [("", "merged"), ("--model.lora.rank=2 --model.lora.targets=[query]", "adapter")]
    {
        let arguments = format!(
            "{TRIPLETS} {lora} --model.pooling=cls --model.normalize=false --model.max_length=7 --model.dropout=0.1 \
             --optimizer.lr=1e-2 --export=tuned --export_as={format}"
        );
        let folder = assert_resumes(with_models, EMBEDDER, &arguments, &["val_ndcg_at_10"]);
        assert_close(
            &embeddings(&folder, "--model.pretrained=tuned"),
            &embeddings(&folder, "--resume=last"),
        );
        assert_eq!(folder.json("tuned/1_Pooling/config.json")["pooling_mode_cls_token"], true);
        assert_eq!(folder.json("tuned/sentence_bert_config.json")["max_seq_length"], 7);
    }
}

#[test]
fn the_embedder_refuses_modules_and_columns_that_it_would_misread() {
    let folder = with_models();
    write_rows(&folder, "scored.jsonl", [json!({ "query": "a", "passage": "the", "score": 0.5 })]);
    folder.run_program(
        EMBEDDER,
        "--model.pretrained=embedder --data.file=scored.jsonl",
        2,
        &["data.columns"],
    );
    fs::write(
        folder.path("embedder/1_Pooling/config.json"),
        r#"{"pooling_mode_max_tokens": true}"#,
    )
    .unwrap();
    folder.run_program(EMBEDDER, TRIPLETS, 2, &["max_tokens"]);
    fs::write(
        folder.path("embedder/modules.json"),
        r#"[{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]"#,
    )
    .unwrap();
    folder.run_program(EMBEDDER, TRIPLETS, 2, &["Dense"]);
}
