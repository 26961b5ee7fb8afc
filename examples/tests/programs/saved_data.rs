//! The programs on files as other libraries save them, and on sets of files.

use std::fs;
use std::io::Write;

use candle_lightning::candle::{Device, safetensors};
use serde_json::json;

use crate::finetuning::{TEXTS, fixtures, stocked};
use crate::language::{LANGUAGE, with_models};
use crate::support::*;

/// It shows every field of a tool and of a call, so that one more changes the loss.
const TEMPLATE: &str = "{% if tools %}{{ tools|tojson }}{% endif %}{% for m in messages %}{{ m.role }}:\
    {{ m.reasoning_content or '' }}{{ m.content or '' }}\
    {% for call in m.tool_calls or [] %}{{ call.function|tojson }}{% endfor %}<|im_end|>{% endfor %}\
    {% if add_generation_prompt %}assistant:{% endif %}";
const TEST: &str =
    "test --model.pretrained=llama --model.chat_template=own.jinja --data.max_new_tokens=0";

fn with_tables(folder: Folder) -> Folder {
    copy(&fixtures().join("../tables"), &folder.path("tables"));
    fs::write(folder.path("own.jinja"), TEMPLATE).unwrap();
    folder
}

#[track_caller]
fn loss(folder: &Folder, data: &str) -> f64 {
    folder.run_program(LANGUAGE, &format!("{TEST} {data} --summary=summary.json"), 0, &[]);
    folder.json("summary.json")["metrics"]["test_loss"].as_f64().unwrap()
}

#[test]
fn what_datasets_pandas_and_polars_save_has_the_loss_of_the_json_lines() {
    let folder = with_tables(with_models());
    for name in ["chats", "pairs"] {
        let expected = loss(&folder, &format!("--data.file=tables/{name}.jsonl"));
        for entry in fs::read_dir(folder.path(&format!("tables/{name}"))).unwrap() {
            let data =
                format!("--data.file=tables/{name}/{}", entry.unwrap().file_name().display());
            assert_eq!(loss(&folder, &data), expected, "{data}");
        }
    }
}

#[test]
fn what_cannot_be_learnt_is_named() {
    let folder = with_tables(with_models());
    let cases = [
        ("chats-reprs.csv", "json.dumps"),
        ("unread/saved", "save_to_disk"),
        ("unread/saved/data-00000-of-00001.arrow", "to_parquet"),
        ("unread/rows.jsonl.xz", "xz -d"),
        ("types.parquet --data.columns.text=picture", "bytes that are not UTF-8"),
    ];
    for (data, part) in cases {
        folder.run_program(LANGUAGE, &format!("{TEST} --data.file=tables/{data}"), 1, &[part]);
    }
}

#[test]
fn a_set_of_files_has_the_loss_of_one_and_none_of_it_is_overwritten() {
    let folder = with_tables(with_models());
    fs::create_dir(folder.path("shards")).unwrap();
    let rows = folder.read("tables/pairs.jsonl");
    let (first, second) = rows.split_once('\n').unwrap();
    fs::write(folder.path("shards/a.jsonl"), first).unwrap();
    fs::write(folder.path("shards/b.jsonl"), second).unwrap();
    let expected = loss(&folder, "--data.file=tables/pairs.jsonl");
    let twice = "--data.file=shards/b.jsonl --data.file=shards/a.jsonl";
    for data in ["--data.file=shards", "--data.file=shards/*.jsonl", twice] {
        assert_eq!(loss(&folder, data), expected, "{data}");
        let overwriting = format!("{TEST} {data} --summary=shards/b.jsonl");
        folder.run_program(LANGUAGE, &overwriting, 2, &["is data.file", "overwritten"]);
    }
}

#[cfg(unix)]
#[test]
fn there_may_be_more_shards_than_open_files() {
    let folder = with_tables(with_models());
    fs::create_dir(folder.path("shards")).unwrap();
    let mut whole = String::new();
    for number in 0..400 {
        let line = format!("{}\n", json!({ "text": format!("a {number}") }));
        let mut file = fs::File::create(folder.path(&format!("shards/{number:03}.jsonl"))).unwrap();
        if number % 2 == 0 {
            file.write_all(line.as_bytes()).unwrap();
        } else {
            flate2::write::GzEncoder::new(file, Default::default())
                .write_all(line.as_bytes())
                .unwrap();
        }
        whole += &line;
    }
    fs::write(folder.path("whole.jsonl"), whole).unwrap();
    let mut limited = folder.command("sh", "-c");
    limited.arg("ulimit -n 100 && exec \"$0\" \"$@\"").arg(LANGUAGE);
    limited.args(TEST.split(' ')).args(["--data.file=shards", "--summary=limited.json"]);
    Running::start(&mut limited).expect(0, &[]);
    let expected = loss(&folder, "--data.file=whole.jsonl");
    assert_eq!(folder.json("limited.json")["metrics"]["test_loss"], expected);
}

#[test]
fn a_classifier_has_the_names_and_the_order_of_a_class_label() {
    let folder = with_tables(stocked());
    let fit = "--model.pretrained=distilbert --data.val_fraction=0 --trainer.max_steps=1";
    let labelled = "--data.file=tables/labelled.parquet";
    folder.run_program(TEXTS, &format!("{fit} {labelled} --export=named"), 0, &[]);
    assert_eq!(
        folder.json("named/config.json")["label2id"],
        json!({ "good": 0, "bad": 1, "dull": 2 })
    );

    // A model that knows its classes only by their numbers learns the same.
    let numbered = format!("{fit} {labelled} --model.classes=[0,1,2] --export=numbered");
    folder.run_program(TEXTS, &numbered, 0, &[]);
    let [named, numbered] = ["named", "numbered"].map(|export| {
        let path = folder.path(&format!("{export}/model.safetensors"));
        safetensors::load(path, &Device::Cpu).unwrap()["classifier.bias"].to_vec1::<f32>().unwrap()
    });
    assert_eq!(named, numbered);
    let unlabelled = format!("{fit} --data.file=tables/classes.parquet");
    folder.run_program(TEXTS, &unlabelled, 1, &["row 3", "label"]);
}

#[test]
fn a_classifier_resumes_on_the_shards_of_its_table() {
    let folder = stocked();
    let rows = folder.read("reviews.csv");
    let header = rows.lines().next().unwrap();
    let (whole, more) = (format!("{rows}dull,good\n"), format!("{header}\ndull,good\n"));
    fs::create_dir(folder.path("shards")).unwrap();
    for (name, text) in [("whole.csv", &whole), ("shards/a.csv", &rows), ("shards/b.csv", &more)] {
        fs::write(folder.path(name), text).unwrap();
    }
    let fit =
        "--model.pretrained=distilbert --data.batch_size=2 --scheduler.type=constant --resume=last";
    folder.run_program(
        TEXTS,
        &format!("{fit} --data.file=whole.csv --trainer.max_steps=1"),
        0,
        &[],
    );
    folder.run_program(TEXTS, &format!("{fit} --data.file=shards --trainer.max_steps=2"), 0, &[]);
    assert!(!folder.path("lightning_logs/version_1").exists());
    assert_eq!(folder.checkpoints().len(), 2);
}

#[test]
fn clip_finds_the_pictures_of_each_table_beside_it() {
    let folder = Folder::with_pictures();
    for number in 0..2 {
        let picture = folder.path(&picture_name(number));
        let table = format!("image,caption\n{},a cat\n", picture.file_name().unwrap().display());
        fs::write(picture.with_file_name(format!("captions-{number}.csv")), table).unwrap();
    }
    let arguments = "--model.image.width=8 --model.text.width=8 --data.batch_size=2 --data.val_fraction=0 \
        --data.captions=pictures/*/*.csv --strategy.replicas=1 --trainer.max_steps=1";
    folder.run_program(env!("CARGO_BIN_EXE_clip"), arguments, 0, &[]);
    let trained_on = folder.json("lightning_logs/version_0/trained_on.json");
    assert_eq!(trained_on["inputs"].as_array().unwrap().len(), 2);
}
