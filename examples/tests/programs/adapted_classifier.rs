//! `text-classifier` with a PEFT adapter, from `tests/fixtures/adapted.py`.

use std::fs;

use crate::finetuning::{TEXTS, assert_close, fixtures, logits, stocked};
use crate::support::*;

const DATA: &str = "--data.file=reviews.csv";

#[test]
fn an_adapter_for_sequences_has_the_logits_of_peft_and_trains_on() {
    let folder = stocked();
    copy(&fixtures().join("../adapters"), &folder.path(""));
    let expected: Vec<f32> =
        serde_json::from_value(folder.json("losses.json")["classifier"].take()).unwrap();
    assert_close(
        &logits(&folder, TEXTS, &format!("--model.pretrained=classifier {DATA}")),
        &expected,
    );

    let numbered = folder.read("reviews.csv").replace(",bad", ",0").replace(",good", ",2");
    fs::write(folder.path("numbered.csv"), numbered).unwrap();
    let tune = "--model.pretrained=classifier --data.file=numbered.csv --optimizer.lr=0.02";
    folder.run_program(
        TEXTS,
        &format!("{tune} --trainer.max_steps=0 --trainer.root_dir=other --export=same"),
        0,
        &[],
    );
    assert_close(&logits(&folder, TEXTS, &format!("--model.pretrained=same {DATA}")), &expected);

    folder.run_program(TEXTS, &format!("{tune} --export=peft --export_as=adapter"), 0, &[]);
    let trained = logits(&folder, TEXTS, &format!("--resume=last {DATA} --export=merged"));
    assert_ne!(trained, expected);
    for model in ["--model.pretrained=peft", "--weights=peft", "--model.pretrained=merged"] {
        assert_close(&logits(&folder, TEXTS, &format!("{model} {DATA}")), &trained);
    }
    assert_eq!(folder.json("peft/adapter_config.json")["task_type"], "SEQ_CLS");
}
