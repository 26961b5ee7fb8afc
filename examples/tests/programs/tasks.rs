//! `text-classifier` and `image-classifier` on other models and tasks than their usual ones.

use std::fs;

use serde_json::json;

use crate::finetuning::{IMAGES, TEXTS, assert_close, fixtures, logits};
use crate::support::*;

fn with_models() -> Folder {
    let folder = Folder::with_pictures();
    copy(&fixtures().join("../models"), &folder.path(""));
    let words =
        "[PAD] [UNK] [CLS] [SEP] the a film book was is very not good bad dull fine and but";
    fs::write(folder.path("bert-masked/vocab.txt"), words.replace(' ', "\n")).unwrap();
    folder
}

/// Trains a BERT on these rows until it knows them, and returns what its export predicts for them.
fn learn(folder: &Folder, rows: &str, model: &str, data: &str) -> Vec<f32> {
    fs::write(folder.path("rows"), rows).unwrap();
    let long = "--model.dropout=0 --optimizer.lr=0.02 --trainer.max_epochs=80 --trainer.enable_checkpointing=false";
    let data = format!("--data.file=rows --data.val_fraction=0 {data}");
    folder.run_program(
        TEXTS,
        &format!("--model.pretrained=bert-masked {long} {model} {data} --export=tuned"),
        0,
        &[],
    );
    logits(folder, TEXTS, &format!("--model.pretrained=tuned {data}"))
}

#[test]
fn scores_of_pairs_are_learnt_from_json_lines() {
    let row = |first: &str, second: &str, score: f32| {
        format!("{}\n", json!({ "text": first, "other": second, "label": score }))
    };
    let rows = row("good", "good film", 1.5)
        + &row("good", "dull film", -0.5)
        + &row("bad", "good film", 0.);
    let folder = with_models();
    let scores = learn(&folder, &rows, "--model.task=regression", "--data.pair_column=other");
    let errors = scores.iter().zip([1.5, -0.5, 0.]).map(|(found, score)| (found - score).abs());
    assert!(scores.len() == 3 && errors.fold(0., f32::max) < 0.1, "{scores:?}");
    assert_eq!(folder.json("tuned/config.json")["problem_type"], "regression");
    assert_eq!(
        folder.json("tuned/config.json")["architectures"],
        json!(["BertForSequenceClassification"])
    );
}

#[test]
fn several_labels_are_learnt_however_a_cell_lists_them() {
    let rows =
        "text,labels\ngood film,film|good\ndull film,film\ngood book,\"['book', 'good']\"\nthe,\n";
    let folder = with_models();
    let applies: Vec<_> = learn(&folder, rows, "--model.task=multi_label", "")
        .iter()
        .map(|&logit| u8::from(logit > 0.))
        .collect();
    assert_eq!(applies, [[0, 1, 1], [0, 1, 0], [1, 0, 1], [0, 0, 0]].concat());
    assert_eq!(
        folder.json("tuned/config.json")["label2id"],
        json!({ "book": 0, "film": 1, "good": 2 })
    );

    fs::write(folder.path("rows"), "{\"text\": \"a\", \"labels\": [0, 1, 0]}\n").unwrap();
    let arguments = "--model.pretrained=bert-masked --data.file=rows";
    folder.run_program(
        TEXTS,
        &format!("{arguments} --model.task=multi_label"),
        1,
        &["line 1", "twice"],
    );
    folder.run_program(TEXTS, arguments, 1, &["line 1", "model.task=multi_label"]);
}

#[test]
fn the_vocabulary_of_another_kind_of_tokenizer_is_refused() {
    let folder = with_models();
    fs::write(folder.path("rows"), "text,label\ngood,1\nbad,0\n").unwrap();
    let settings = json!({ "tokenizer_class": "BertJapaneseTokenizer" });
    fs::write(folder.path("bert-masked/tokenizer_config.json"), settings.to_string()).unwrap();
    folder.run_program(
        TEXTS,
        "--model.pretrained=bert-masked --data.file=rows",
        2,
        &["plain BERT"],
    );
}

#[test]
fn the_picture_models_of_transformers_resume_and_are_exported_as_its_folders() {
    for (model, size) in [("vit", ""), ("resnet-bottleneck", "--model.preprocessing.size=16")] {
        let arguments = format!(
            "--model.pretrained={model} {size} --data.dir=pictures --data.batch_size=2 --export=tuned"
        );
        let folder = assert_resumes(with_models, IMAGES, &arguments, &["val_acc"]);
        assert_eq!(
            folder.json("tuned/config.json")["id2label"],
            json!({ "0": "dark", "1": "light" })
        );
        assert_eq!(folder.json("tuned/preprocessor_config.json")["crop_size"]["width"], 16);
        let trained = logits(&folder, IMAGES, "--resume=last --data.dir=pictures");
        for source in ["--weights=tuned", "--model.pretrained=tuned"] {
            assert_close(
                &logits(&folder, IMAGES, &format!("{source} --data.dir=pictures")),
                &trained,
            );
        }
    }
}
