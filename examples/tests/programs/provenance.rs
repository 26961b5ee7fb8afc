//! Where weights come from, and what a run may write over.

use std::fs;

use crate::finetuning::{IMAGES, SMALL_IMAGES, SMALL_TEXTS, TEXTS, stocked};
use crate::language::{LANGUAGE, with_models};
use crate::support::*;

const CHATS: &str = "--data.file=chats.jsonl --data.max_new_tokens=0";
const LORA: &str = "--model.lora.rank=2 --optimizer.lr=0.02";

impl Folder {
    #[track_caller]
    fn tune(&self, arguments: &str, steps: usize, parts: &[&str]) {
        let limits = format!("--scheduler.type=constant --trainer.max_steps={steps}");
        self.run_program(LANGUAGE, &format!("{CHATS} {arguments} {limits}"), 0, parts);
    }

    #[track_caller]
    fn val_loss(&self, model: &str) -> f64 {
        self.run_program(
            LANGUAGE,
            &format!("validate {model} {CHATS} --summary=summary.json"),
            0,
            &[],
        );
        self.json("summary.json")["metrics"]["val_loss"].as_f64().unwrap()
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    /// Changes one bit of one weight.
    fn alter(&self, name: &str) {
        let mut bytes = fs::read(self.path(name)).unwrap();
        let index = bytes.len() - 400;
        bytes[index] ^= 1;
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Checks that the command is refused, and that it leaves every file as it is.
    #[track_caller]
    fn refuses(&self, program: &str, arguments: &str, status: i32, parts: &[&str]) {
        let files = || -> Vec<_> {
            self.names().iter().flat_map(|name| fs::read(self.path(name))).collect()
        };
        let before = files();
        self.run_program(program, arguments, status, parts);
        assert!(files() == before, "{arguments}");
    }
}

#[test]
fn a_run_goes_on_wherever_its_base_now_is() {
    for (key, own) in [("model.pretrained", LORA), ("model.pretrained", ""), ("weights", LORA)] {
        let (unbroken, folder) = (with_models(), with_models());
        unbroken.tune(&format!("--{key}=llama {own}"), 4, &[]);
        folder.tune(&format!("--{key}=./llama {own}"), 1, &[]);
        folder.tune(&format!("--{key}=llama/ {own} --resume=last"), 2, &["at step 1"]);
        folder.rename("llama", "moved");
        folder.tune(&format!("--{key}=moved {own} --resume=last"), 3, &["at step 2"]);
        folder.rename("moved", "again");
        let checkpoint = folder.checkpoints().pop().unwrap();
        folder.tune(
            &format!("--{key}=again {own} --resume={}", checkpoint.display()),
            4,
            &["at step 3"],
        );
        let weights = |folder: &Folder| {
            let mut state = folder.state();
            state.retain(|name, _| name.starts_with("state_dict/"));
            state
        };
        assert!(weights(&folder) == weights(&unbroken), "{key} {own}");

        folder.rename("again", "last");
        let expected = unbroken.val_loss("--resume=last");
        assert_eq!(folder.val_loss("--resume=last --model.pretrained=last"), expected);
        let checkpoint = folder.checkpoints().pop().unwrap();
        let as_weights = format!("--weights={} --model.pretrained=last", checkpoint.display());
        assert_eq!(folder.val_loss(&as_weights), expected);
    }
}

#[test]
fn other_weights_under_the_same_name_are_another_start() {
    for own in [LORA, ""] {
        let folder = with_models();
        let arguments = format!("--model.pretrained=llama {own} --resume=last");
        folder.tune(&arguments, 1, &[]);
        copy(&folder.path("llama"), &folder.path("other"));
        folder.alter("other/model.safetensors");
        let validate = format!("validate {CHATS} --resume=last --model.pretrained=other");
        folder.refuses(LANGUAGE, &validate, 2, &["model.pretrained was \"llama\""]);
        folder.alter("llama/model.safetensors");
        folder.tune(&arguments, 1, &["weights with the hash", "version_1"]);
    }
}

#[test]
fn an_adapter_finds_its_base_by_its_hash() {
    let folder = with_models();
    folder.tune(
        &format!("--model.pretrained=llama {LORA} --export=peft --export_as=adapter"),
        2,
        &[],
    );
    let expected = folder.val_loss("--weights=peft");
    let on_another_machine = folder.copy();
    drop(folder);
    let folder = on_another_machine;
    assert_eq!(folder.val_loss("--weights=peft"), expected);
    folder.rename("llama", "moved");
    let validate = format!("validate {CHATS} --weights=peft");
    folder.refuses(LANGUAGE, &validate, 1, &["llama", "is gone"]);
    assert_eq!(folder.val_loss("--weights=peft --model.pretrained=moved"), expected);
    folder.rename("moved", "llama");
    folder.alter("llama/model.safetensors");
    folder.refuses(LANGUAGE, &validate, 1, &["its base model"]);
}

#[test]
fn a_run_that_tunes_an_export_in_place_is_not_started_again() {
    let folder = with_models();
    folder.tune("--model.pretrained=llama --export=tuned --trainer.root_dir=first", 1, &[]);
    let in_place = "--model.pretrained=tuned --export=tuned --resume=last";
    folder.tune(in_place, 1, &[]);
    let weights = fs::read(folder.path("tuned/model.safetensors")).unwrap();
    folder.tune(in_place, 1, &["already finished"]);
    assert!(fs::read(folder.path("tuned/model.safetensors")).unwrap() == weights);
}

#[test]
fn no_answer_comes_from_an_untrained_model() {
    let folder = stocked();
    folder.run(&format!("{SMALL} --trainer.max_steps=1 --export=weights"), 0, &[]);
    folder.run("predict --data.sample --weights=weights --trainer.limit_predict_batches=2", 0, &[]);
    for command in ["predict", "validate", "test"] {
        folder.refuses(FASHION_MNIST, &format!("{command} {SMALL}"), 2, &["untrained", "--resume"]);
    }
    let trial = "predict --data.sample --weights=weights --trainer.fast_dev_run=1";
    folder.refuses(FASHION_MNIST, trial, 0, &["A trial leaves"]);
    let fresh_head = format!("predict {SMALL_TEXTS} --model.classes=[a,b,c]");
    folder.refuses(TEXTS, &fresh_head, 2, &["classifier", "untrained"]);
    folder.run_program(TEXTS, &format!("predict {SMALL_TEXTS}"), 0, &[]);
}

#[test]
fn weights_under_another_name_are_not_passed_over() {
    let folder = with_models();
    folder.rename("llama/model.safetensors", "llama/consolidated.safetensors");
    let arguments = format!("--model.pretrained=llama {CHATS} --export=tuned");
    folder.refuses(LANGUAGE, &arguments, 1, &["no other name is read", "consolidated.safetensors"]);
}

#[test]
fn a_head_is_never_used_under_other_names() {
    let folder = stocked();
    folder.run_program(
        IMAGES,
        &format!("{SMALL_IMAGES} --trainer.max_steps=1 --export=tuned"),
        0,
        &[],
    );
    let checkpoint = folder.checkpoints()[0].display().to_string();
    for weights in ["tuned", &checkpoint] {
        for command in ["predict --data.dir=pictures", SMALL_IMAGES] {
            let arguments = format!("{command} --weights={weights} --model.classes=[light,dark]");
            folder.refuses(IMAGES, &arguments, 2, &["[dark, light]", "[light, dark]"]);
        }
    }
    let swapped = format!(
        "{SMALL_IMAGES} --weights=tuned --model.classes=[light,dark] --trainer.max_steps=1"
    );
    folder.refuses(IMAGES, &format!("{swapped} --fresh_layers=[layer4]"), 2, &["[dark, light]"]);
    folder.run_program(IMAGES, &format!("{swapped} --fresh_layers=[fc]"), 0, &[]);
    let published =
        "predict --weights=distilbert --data.file=reviews.csv --model.classes=[good,bad]";
    folder.refuses(TEXTS, published, 2, &["bad", "good"]);
}

#[test]
fn an_output_replaces_only_an_earlier_one_of_its_kind() {
    let folder = with_models();
    folder.tune("--model.pretrained=llama --export=tuned --summary=summary.json", 1, &[]);
    folder.tune("--model.pretrained=llama --export=tuned.gguf --export_as=gguf", 1, &[]);
    fs::write(folder.path("config.json"), "{}").unwrap();
    fs::write(folder.path("llama/README.md"), "A model.").unwrap();
    fs::write(folder.path("llama/q4.gguf"), b"GGUF\x03 general.architecture general.name").unwrap();
    fs::copy(folder.path("llama/chat_template.jinja"), folder.path("own.jinja")).unwrap();
    let cases = [
        ("--export=.", "config.json"),
        ("--export=llama", "llama/model.safetensors"),
        ("--export=mistral", "mistral/model.safetensors"),
        ("--summary=llama/README.md", "README.md"),
        ("--summary=llama/chat_template.jinja", "chat_template.jinja"),
        ("--summary=lightning_logs/version_0/config.yaml", "config.yaml"),
        ("--summary=own.jinja --model.chat_template=own.jinja", "is model.chat_template"),
        (
            "--export_as=gguf --export=own.jinja --model.chat_template=own.jinja",
            "is model.chat_template",
        ),
        ("--export_as=gguf --export=llama/q4.gguf", "q4.gguf"),
        ("--export_as=gguf --export=llama/model.safetensors", "model.safetensors"),
        ("--export=tuned --model.tokenizer=tuned", "is model.tokenizer"),
        ("--export=new --summary=new", "would both write"),
    ];
    for (flags, part) in cases {
        folder.refuses(LANGUAGE, &format!("--model.pretrained=llama {CHATS} {flags}"), 2, &[part]);
    }
    folder.tune("--model.pretrained=llama --export=tuned --summary=summary.json", 1, &[]);
    folder.tune("--model.pretrained=llama --export=tuned.gguf --export_as=gguf", 1, &[]);
    folder.tune("--model.pretrained=llama --export=tuned --summary=tuned/summary.json", 1, &[]);
}

#[test]
fn an_export_may_be_named_as_a_choice_is_and_predictions_spare_a_table() {
    let folder = Folder::new();
    for _ in 0..2 {
        folder.run("--data.sample --model.arch=mlp --trainer.max_steps=0 --export=mlp", 0, &[]);
    }
    fs::write(folder.path("predictions.csv"), "index,guess\n0,mine\n").unwrap();
    folder.refuses(FASHION_MNIST, "predict --data.sample --weights=mlp", 2, &["predictions.csv"]);
}

#[test]
fn without_a_hash_a_moved_base_is_taken_on_the_users_word() {
    let folder = with_models();
    copy(&folder.path("llama"), &folder.path("start"));
    let from =
        |weights: &str| format!("--model.pretrained=llama --weights={weights}/model.safetensors");
    folder.tune(&from("./start"), 1, &[]);
    folder.rename("start", "moved");
    // The weights cannot be hashed, so the checkpoints from here on have only their name.
    folder.tune(&format!("{} --resume=last", from("./start")), 2, &["at step 1"]);
    let again = format!("{CHATS} {} --scheduler.type=constant --resume=last", from("moved"));
    folder.refuses(LANGUAGE, &again, 2, &["no hash", "give its path"]);
    let checkpoint = folder.checkpoints().pop().unwrap();
    folder.tune(&format!("{} --resume={}", from("moved"), checkpoint.display()), 3, &["at step 2"]);
}

#[test]
fn a_changed_template_neither_continues_a_run_nor_starts_it_over() {
    let folder = with_models();
    let template = folder.read("llama/chat_template.jinja");
    fs::write(folder.path("own.jinja"), &template).unwrap();
    let with =
        |file: &str| format!("--model.pretrained=llama --model.chat_template={file} --resume=last");
    folder.tune(&with("own.jinja"), 1, &[]);
    folder.rename("own.jinja", "moved.jinja");
    folder.tune(&with("moved.jinja"), 2, &["at step 1"]);
    fs::write(folder.path("moved.jinja"), format!("the {template}")).unwrap();
    let again = format!("{CHATS} {} --scheduler.type=constant", with("moved.jinja"));
    folder.refuses(LANGUAGE, &again, 2, &["tokenizer or chat template has changed"]);
}
