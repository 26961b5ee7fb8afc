//! `language-model` on rows as people have them, and what it shows and writes.

use std::fs;

use candle_lightning::candle::{D, Device, Tensor};
use candle_lightning::prelude::*;
use candle_lightning_models::language_model::{LanguageHparams, LanguageModel};
use candle_lightning_models::text::{Formatter, TokenBatch};
use serde_json::{Value, json};

use crate::finetuning::assert_close;
use crate::language::{LANGUAGE, with_models};
use crate::support::*;

const MODEL: &str = "--model.pretrained=llama";
const FIT: &str = "--model.pretrained=llama --data.max_new_tokens=0 --trainer.max_steps=1";
const EXCHANGES: [[&str; 2]; 4] = [
    ["When do you open?", "At nine."],
    ["Is the café shut, \"today\"?", "Yes,\nall day."],
    ["How much is tea?", "=2.50"],
    ["Where are you?", "007"],
];

fn messages([question, answer]: [&str; 2]) -> Value {
    json!([{ "role": "user", "content": question }, { "role": "assistant", "content": answer }])
}

pub fn write_rows(folder: &Folder, name: &str, rows: impl IntoIterator<Item = Value>) {
    fs::write(folder.path(name), String::from_iter(rows.into_iter().map(|row| format!("{row}\n"))))
        .unwrap();
}

fn with_chats() -> Folder {
    let folder = with_models();
    write_rows(&folder, "four.jsonl", EXCHANGES.map(|one| json!({ "messages": messages(one) })));
    folder
}

#[track_caller]
pub fn metric(folder: &Folder, arguments: &str, parts: &[&str], name: &str) -> f32 {
    folder.run_program(LANGUAGE, &format!("{arguments} --summary=summary.json"), 0, parts);
    folder.json("summary.json")["metrics"][name].as_f64().unwrap() as f32
}

#[track_caller]
fn test_loss(folder: &Folder, data: &str, parts: &[&str]) -> f32 {
    metric(folder, &format!("test {MODEL} {data}"), parts, "test_loss")
}

#[test]
fn every_layout_of_a_chat_has_the_same_loss() {
    let folder = with_chats();
    let expected = test_loss(&folder, "--data.file=four.jsonl", &[]);
    type Layout = fn([&str; 2]) -> Value;
    let layouts: [(Layout, &str); 5] = [
        (
            |[q, a]| json!({ "conversations": [{ "from": "human", "value": q }, { "from": "gpt", "value": a }] }),
            "",
        ),
        (|[q, a]| json!({ "instruction": q, "input": "", "output": a, "text": "all in one" }), ""),
        (
            |one| json!({ "prompt": [messages(one)[0]], "completion": [messages(one)[1]], "label": true }),
            "",
        ),
        (|one| json!({ "messages": messages(one).to_string(), "tools": [] }), ""),
        (
            |[q, a]| json!({ "q": q, "a": a, "s": "" }),
            "--data.columns.user=q --data.columns.assistant=a --data.columns.system=s",
        ),
    ];
    for (layout, keys) in layouts {
        write_rows(&folder, "rows.jsonl", EXCHANGES.map(layout));
        assert_eq!(test_loss(&folder, &format!("--data.file=rows.jsonl {keys}"), &[]), expected);
    }

    write_rows(
        &folder,
        "rows.jsonl",
        [json!({ "instruction": "Add.", "input": "2, 2", "output": 4 })],
    );
    write_rows(&folder, "same.jsonl", [json!({ "messages": messages(["Add.\n\n2, 2", "4"]) })]);
    let [found, expected] =
        ["rows", "same"].map(|name| test_loss(&folder, &format!("--data.file={name}.jsonl"), &[]));
    assert_eq!(found, expected);
}

#[test]
fn a_chat_that_was_trained_on_is_known_in_another_layout() {
    let folder = with_chats();
    let alpaca = |[question, answer]: [&str; 2]| json!({ "instruction": question, "output": answer, "prompt": "Answer." });
    write_rows(&folder, "rows.jsonl", EXCHANGES.map(alpaca));
    folder.run_program(
        LANGUAGE,
        &format!("{FIT} --data.file=rows.jsonl --data.val_fraction=0.25"),
        0,
        &[],
    );
    folder.run_program(
        LANGUAGE,
        "test --resume=last --data.file=four.jsonl",
        0,
        &["trained on 3", "other 1"],
    );
}

#[test]
fn a_checkpoint_without_its_record_is_not_scored_on_a_shard_of_its_data() {
    let folder = with_chats();
    folder.run_program(
        LANGUAGE,
        &format!("{FIT} --data.file=four.jsonl --data.file=chats.jsonl"),
        0,
        &[],
    );
    fs::remove_file(folder.path("lightning_logs/version_0/trained_on.json")).unwrap();
    folder.run_program(LANGUAGE, "test --resume=last --data.file=four.jsonl", 2, &["no record"]);
}

#[test]
fn rows_that_must_not_be_learnt_are_left_out_aloud_or_refused() {
    let folder = with_models();
    write_rows(&folder, "one.jsonl", [json!({ "text": "a film" })]);
    write_rows(
        &folder,
        "rows.jsonl",
        [" ".into(), "a film".into(), Value::Null].map(|text| json!({ "text": text })),
    );
    let said = ["2 of the 3 rows are left out", "rows.jsonl\", line 1"];
    let loss = test_loss(&folder, "--data.file=rows.jsonl", &said);
    assert_eq!(loss, test_loss(&folder, "--data.file=one.jsonl", &[]));

    let refused = [
        (json!({ "prompt": "2+2?", "completion": "5", "label": false }), "", "\"label\" is false"),
        (json!({ "prompt": "2+2?", "chosen": "4", "rejected": "5" }), "", "model.objective=dpo"),
        (
            json!({ "q": "2+2?", "a": "4" }),
            "--data.columns.user=q --data.columns.assistant=b",
            "\"b\"",
        ),
        (json!({ "text": "" }), "", "every row"),
    ];
    for (row, keys, part) in refused {
        write_rows(&folder, "rows.jsonl", [row]);
        folder.run_program(LANGUAGE, &format!("{FIT} --data.file=rows.jsonl {keys}"), 1, &[part]);
    }
}

#[test]
fn a_file_that_is_not_trained_on_is_scored_whole() {
    let folder = with_chats();
    let whole = test_loss(&folder, "--data.file=four.jsonl", &[]);
    assert_eq!(
        metric(&folder, &format!("validate {MODEL} --data.file=four.jsonl"), &[], "val_loss"),
        whole
    );

    let fit = format!(
        "{FIT} --data.file=chats.jsonl --data.val_file=four.jsonl --trainer.max_steps=11 --export=tuned"
    );
    let during =
        metric(&folder, &fit, &["Training on 22 samples", "validating on 4 samples"], "val_loss");
    for arguments in [
        "--resume=last --data.file=four.jsonl",
        "--weights=tuned --data.file=four.jsonl",
        "--resume=last --data.file=chats.jsonl --data.val_file=four.jsonl",
    ] {
        assert_close(
            &[metric(&folder, &format!("validate {arguments}"), &[], "val_loss")],
            &[during],
        );
    }
    folder.run_program(
        LANGUAGE,
        &format!("{fit} --data.val_fraction=0.2"),
        2,
        &["data.val_fraction"],
    );
}

#[test]
fn a_run_shows_what_counts_and_logs_the_accuracy_and_the_gradients_norm() -> Result<()> {
    let folder = with_models();
    write_rows(&folder, "one.jsonl", [json!({ "messages": messages(["a film", "was good"]) })]);
    let formatter = Formatter::of(folder.path("llama"))?;
    let sample =
        formatter.chat(messages(["a film", "was good"]).as_array().unwrap(), &Value::Null)?;
    let share = format!("{} of the {} training tokens", sample.counted(), sample.ids.len());
    let shown = [
        &*share,
        "assistant\n⟦was good<|im_end|>⟧",
        "Prompt: <|im_start|>user\na film",
        "tokens/s",
    ];
    let sgd = "--optimizer.type=sgd --optimizer.lr=0.05 --scheduler.type=constant --trainer.gradient_clip_val=0";
    let fit = |epochs: usize| {
        let arguments = format!(
            "{MODEL} --data.file=one.jsonl {sgd} --trainer.log_every_n_steps=1 --trainer.max_epochs={epochs}"
        );
        folder.run_program(
            LANGUAGE,
            &format!("{arguments} --resume=last --export=after{epochs}"),
            0,
            &shown,
        );
        let hparams = LanguageHparams::new(folder.path(&format!("after{epochs}")));
        Model::<LanguageModel>::new(&hparams, 0)
    };
    let (before, after) = (fit(4)?, fit(5)?);
    let logged = |name| folder.column(name).last().unwrap().1.parse::<f32>().unwrap();

    let batch = TokenBatch::new(vec![vec![sample]])?;
    let likeliest = before.decoder().logits(&batch.inputs, false)?.argmax(D::Minus1)?;
    let hits = likeliest.to_dtype(DType::I64)?.eq(&batch.next)?.to_dtype(DType::F32)?.sum_all()?;
    let accuracy = hits.to_scalar::<f32>()? / batch.counted as f32;
    assert!(accuracy > 0. && accuracy < 1., "{accuracy}");
    assert_close(&[logged("train_token_accuracy")], &[accuracy]);

    // An update of SGD is the rate times the gradient.
    let mut squares = Tensor::new(0f32, &Device::Cpu)?;
    for (old, new) in before.store().parameters().iter().zip(after.store().parameters().iter()) {
        squares = (squares + old.tensor().sub(new.tensor())?.sqr()?.sum_all()?)?;
    }
    assert_close(&[logged("grad_norm")], &[squares.to_scalar::<f32>()?.sqrt() / 0.05]);
    Ok(())
}

/// The lines that `predict` writes.
#[track_caller]
fn predict(folder: &Folder, arguments: &str) -> Vec<Value> {
    let predict =
        format!("predict {MODEL} --data.max_new_tokens=6 --predictions=out.jsonl {arguments}");
    folder.run_program(LANGUAGE, &predict, 0, &[]);
    folder.read("out.jsonl").lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn predict_answers_each_row_in_text_however_they_are_batched() -> Result<()> {
    let folder = with_chats();
    let formatter = Formatter::of(folder.path("llama"))?;
    let model = Model::<LanguageModel>::new(&LanguageHparams::new(folder.path("llama")), 0)?;
    let generation = candle_lightning_models::decoder::Generation::new(6).stop_tokens([]);
    let mut expected = Vec::new();
    for (index, exchange) in EXCHANGES.into_iter().enumerate() {
        let prompt = formatter.chat_prompt(&[messages(exchange)[0].clone()])?;
        let text = formatter.decode_all(&model.decoder().generate(&[prompt], &generation)?[0])?;
        expected.push(json!({ "index": index, "prompt": exchange[0], "completion": text, "finish_reason": "length" }));
    }
    write_rows(
        &folder,
        "prompts.jsonl",
        EXCHANGES.map(|[question, _]| json!({ "prompt": question })),
    );
    fs::write(folder.path("prompts.txt"), EXCHANGES.map(|[question, _]| question).join("\n\n"))
        .unwrap();
    for data in
        ["four.jsonl", "prompts.jsonl --data.batch_size=3", "prompts.txt --data.batch_size=1"]
    {
        assert_eq!(predict(&folder, &format!("--data.file={data}")), expected, "{data}");
    }

    let mut command = folder.command(LANGUAGE, &format!("predict {MODEL} --data.max_new_tokens=6"));
    let printed =
        command.arg(format!("--data.prompt={}", EXCHANGES[0][0])).output().unwrap().stdout;
    let text = expected[0]["completion"].as_str().unwrap();
    assert_eq!(String::from_utf8(printed).unwrap(), format!("{text}\n"));
    assert!(
        folder
            .read("predictions.csv")
            .starts_with("index,prompt,completion,finish_reason\n0,When do")
    );

    let onto_data = format!("predict {MODEL} --data.prompt=Hi --predictions=four.jsonl");
    folder.run_program(LANGUAGE, &onto_data, 2, &["would be overwritten"]);
    Ok(())
}

#[test]
fn samples_depend_on_the_seed_and_the_row_alone() {
    let folder = with_models();
    write_rows(&folder, "same.jsonl", vec![json!({ "prompt": "a film" }); 4]);
    let drawn = |keys: &str| {
        let lines = predict(&folder, &format!("--data.file=same.jsonl {keys}"));
        Vec::from_iter(lines.iter().map(|line| line["completion"].to_string()))
    };
    let by_seed =
        [1, 2, 3].map(|seed| drawn(&format!("--data.temperature=1 --trainer.seed={seed}")));
    assert_eq!(std::collections::BTreeSet::from_iter(by_seed.concat()).len(), 12);
    for layout in ["--data.batch_size=3", "--strategy.type=data_parallel --strategy.replicas=2"] {
        assert_eq!(drawn(&format!("--data.temperature=1 --trainer.seed=1 {layout}")), by_seed[0]);
    }
    for narrowest in ["--data.top_p=0.0001", "--data.top_k=1"] {
        assert_eq!(drawn(&format!("--data.temperature=1 {narrowest}")), drawn(""));
    }
}

#[test]
fn a_system_prompt_and_the_switch_for_thinking_reach_the_template() {
    let folder = with_models();
    let template = folder.read("llama/chat_template.jinja");
    let quick = template.replace(
        "{{ message.content }}",
        "{{ message.content }}{{ ' /quick' if enable_thinking is false }}",
    );
    fs::write(folder.path("quick.jinja"), quick).unwrap();
    let chat = messages(["Hi", "Yes"]);
    write_rows(&folder, "plain.jsonl", [json!({ "messages": chat })]);
    write_rows(
        &folder,
        "own.jsonl",
        [json!({ "messages": chat, "chat_template_kwargs": { "enable_thinking": false } })],
    );
    let fit = |keys: &str, status, part| {
        folder.run_program(LANGUAGE, &format!("{FIT} {keys}"), status, &[part]);
    };
    fit("--model.chat_template=quick.jinja --data.file=own.jsonl", 0, "Hi /quick<|im_end|>");
    fit(
        "--model.chat_template=quick.jinja --data.file=plain.jsonl --data.thinking=false",
        0,
        "Hi /quick<|im_end|>",
    );
    fit("--data.file=plain.jsonl --data.thinking=false", 2, "no switch");

    fs::write(folder.path("text.txt"), "a film was good").unwrap();
    fit("--data.file=text.txt --data.system=Brief.", 2, "only texts");

    let with_system = json!({ "role": "system", "content": "Brief." });
    write_rows(&folder, "system.jsonl", [json!({ "messages": [with_system, chat[0]] })]);
    let told = predict(&folder, "--data.prompt=Hi --data.system=Brief.");
    assert_eq!(told, predict(&folder, "--data.file=system.jsonl"));
    write_rows(&folder, "beside.jsonl", [json!({ "prompt": "Hi", "system": "Brief." })]);
    assert_eq!(told, predict(&folder, "--data.file=beside.jsonl"));
    assert_ne!(told, predict(&folder, "--data.prompt=Hi"));
}

#[test]
fn a_special_token_that_only_opens_a_turn_does_not_teach_to_stop() {
    let folder = with_models();
    let template = "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}";
    fs::write(folder.path("endless.jinja"), template).unwrap();
    let fit = format!(
        "{FIT} --data.file=chats.jsonl --model.chat_template=endless.jinja --data.allow_dropped_text"
    );
    folder.run_program(LANGUAGE, &fit, 2, &["would not learn to stop"]);
}

#[test]
fn a_run_keeps_the_date_on_which_it_began() {
    let folder = with_chats();
    let dated =
        "{{ strftime_now('%Y-%m-%d') }}".to_owned() + &folder.read("llama/chat_template.jinja");
    fs::write(folder.path("llama/chat_template.jinja"), dated).unwrap();
    let fit = format!("{FIT} --data.file=four.jsonl --resume=last");
    folder.run_program(
        LANGUAGE,
        &format!("{fit} --data.date=2001-02-03"),
        0,
        &["2001-02-03<|im_start|>"],
    );
    folder.run_program(
        LANGUAGE,
        &format!("{fit} --trainer.max_steps=2"),
        0,
        &["2001-02-03<|im_start|>", "at step 1"],
    );

    folder.run_program(LANGUAGE, &format!("{FIT} --data.file=four.jsonl"), 0, &[]);
    let config = folder.read("lightning_logs/version_1/config.yaml");
    let date = &config.split("  date: ").nth(1).unwrap().trim_start_matches(['"', '\''])[..10];
    assert!(date[..4].parse::<u32>().unwrap() > 2025, "{config}");
    let resumed = ["version_1", "at step 1", &format!("{date}<|im_start|>")];
    folder.run_program(LANGUAGE, &format!("{fit} --trainer.max_steps=2"), 0, &resumed);
}

#[test]
fn the_template_for_tools_is_chosen_and_exported() {
    let folder = with_models();
    let name = "additional_chat_templates/tool_use.jinja";
    fs::create_dir(folder.path("llama/additional_chat_templates")).unwrap();
    let template = "With tools:".to_owned() + &folder.read("llama/chat_template.jinja");
    fs::write(folder.path(&format!("llama/{name}")), &template).unwrap();
    let chat = messages(["Hi", "Yes"]);
    write_rows(
        &folder,
        "tools.jsonl",
        [json!({ "messages": chat, "tools": [{ "name": "tide" }] })],
    );
    write_rows(&folder, "plain.jsonl", [json!({ "messages": chat })]);
    folder.run_program(
        LANGUAGE,
        &format!("{FIT} --data.file=plain.jsonl"),
        0,
        &["⟧:\n<|im_start|>user"],
    );
    folder.run_program(
        LANGUAGE,
        &format!("{FIT} --data.file=tools.jsonl --export=tuned"),
        0,
        &["⟧:\nWith tools:"],
    );
    assert_eq!(folder.read(&format!("tuned/{name}")), template);
}

#[test]
fn a_large_corpus_is_kept_until_anything_that_made_it_changes() {
    let folder = with_models();
    let write = |first: &str| {
        let row =
            |number| json!({ "text": format!("{first} {number}"), "unused": "x".repeat(1 << 15) });
        write_rows(&folder, "large.jsonl", (0..40).map(row).chain([json!({ "text": "" })]));
    };
    let start = |keys: &str| {
        let arguments =
            format!("test {MODEL} --data.file=large.jsonl --summary=summary.json {keys}");
        let said = folder.command(LANGUAGE, &arguments).output().unwrap().stderr;
        let said = String::from_utf8(said).unwrap();
        assert!(said.contains("1 of the 41 rows"), "{said}");
        (said.contains("are read from"), folder.json("summary.json")["metrics"]["test_loss"].take())
    };
    write("a film");
    let (_, loss) = start("");
    assert_eq!(start(""), (true, loss.clone()));

    let kept = fs::read_dir(folder.path("lightning_logs/corpora"))
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let mut bytes = fs::read(&kept).unwrap();
    let last_id = bytes.len() - 4;
    bytes[last_id] ^= 1;
    fs::write(&kept, bytes).unwrap();
    assert_eq!(start(""), (false, loss.clone()));
    assert!(!start("--data.max_length=3").0);
    write("a book");
    let (is_kept, other_loss) = start("");
    assert!(!is_kept && other_loss != loss);
}
