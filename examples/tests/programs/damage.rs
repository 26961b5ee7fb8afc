//! Damaged and oversized files end in an error that names them, in little time and memory.

use std::fs;
use std::process::Output;

use candle_lightning::nn::Rng;
use rand::Rng as _;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use crate::finetuning::TEXTS;
use crate::language::{LANGUAGE, with_models};
use crate::support::*;

const ROUNDS: u64 = 40;
const ONE_STEP: &str = "--model.pretrained=llama --data.file=one.jsonl --data.max_new_tokens=2";
const BERT: &str = "--model.pretrained=bert-masked --data.file=rows.csv --data.val_fraction=0 --trainer.max_steps=0 \
    --export=copy";
const PICKLE: &str = "bert-masked/pytorch_model.bin";

fn stocked() -> Folder {
    let folder = with_models();
    let chats = folder.read("chats.jsonl");
    fs::write(folder.path("one.jsonl"), chats.lines().next().unwrap()).unwrap();
    fs::write(folder.path("rows.csv"), "text,label\ngood,1\nbad,0\n").unwrap();
    fs::write(folder.path("bert-masked/vocab.txt"), "[PAD]\n[UNK]\n[CLS]\n[SEP]\ngood\nbad")
        .unwrap();
    folder
}

/// Runs a program with 2 GiB of addresses, half of which its threads' stacks reserve, and a minute of the
/// processor. Returns its error, unless it succeeds. An abort, a panic or a kill fails the test.
#[track_caller]
fn confined(folder: &Folder, program: &str, arguments: &str) -> Result<(), String> {
    let mut command = folder.command("sh", "-c");
    command.args(["ulimit -v 2097152; ulimit -t 60; exec \"$0\" \"$@\"", program]);
    command.args([
        "--trainer.threads=1",
        "--trainer.enable_checkpointing=false",
        "--trainer.loggers=[]",
    ]);
    let Output { status, stderr, .. } =
        command.args(arguments.split_whitespace()).output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    match status.code() {
        Some(0) => Ok(()),
        Some(1 | 2) => Err(stderr.into()),
        _ => panic!("{status}: {stderr}"),
    }
}

#[track_caller]
fn assert_refused(outcome: Result<(), String>, parts: &[&str]) {
    let error = outcome.expect_err("it should be refused");
    assert!(
        parts.iter().all(|part| error.contains(part)) && !error.contains("panicked"),
        "{error}"
    );
}

/// Overwrites a few bytes, as a bad disk or a slip in an editor does.
fn overwrite(bytes: &mut [u8], rng: &mut Rng) {
    let at = rng.random_range(0..bytes.len());
    let end = bytes.len().min(at + rng.random_range(1..=4));
    let filling = *[rng.random(), 0, 0xff, b'9', b'{', b'"'].choose(rng).unwrap();
    bytes[at..end].fill(filling);
}

/// Also cuts out a piece, repeats one, or cuts off the end.
fn damage(original: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    let at = rng.random_range(0..bytes.len());
    let piece = at..bytes.len().min(at + rng.random_range(1..40));
    match rng.random_range(0..6) {
        0 => bytes.truncate(at),
        1 => drop(bytes.drain(piece)),
        2 => drop(bytes.splice(at..at, original[piece].repeat(rng.random_range(1..1000)))),
        _ => overwrite(&mut bytes, rng),
    }
    bytes
}

/// Puts another value somewhere in a JSON document, which stays well-formed.
fn change_value(mut value: &mut Value, rng: &mut Rng) {
    while rng.random_bool(0.9)
        && (value.as_object().is_some_and(|fields| !fields.is_empty()) || !value[0].is_null())
    {
        let mut children: Vec<_> = match value {
            Value::Object(fields) => fields.values_mut().collect(),
            list => list.as_array_mut().unwrap().iter_mut().collect(),
        };
        value = children.swap_remove(rng.random_range(0..children.len()));
    }
    let others = json!([null, true, 0, u32::MAX, "", "(", "Precompiled", [], {}]);
    *value = others.as_array().unwrap().choose(rng).unwrap().clone();
}

/// The errors from `ROUNDS` versions of the file called `name`.
fn errors_from(name: &str, change: impl Fn(&[u8], &mut Rng) -> Vec<u8>) -> Vec<String> {
    let folder = stocked();
    let original = fs::read(folder.path(name)).unwrap();
    let attempt = |round| {
        fs::write(folder.path(name), change(&original, &mut Rng::keyed(0, name, [round, 0])))
            .unwrap();
        confined(&folder, LANGUAGE, ONE_STEP).err()
    };
    let errors: Vec<_> = (0..ROUNDS).filter_map(attempt).collect();
    assert!(errors.len() as u64 > ROUNDS / 4, "only {} were refused", errors.len());
    errors
}

#[test]
fn a_damaged_tokenizer_is_named() {
    let changed = |json: &[u8], rng: &mut Rng| {
        let mut tokenizer = serde_json::from_slice(json).unwrap();
        change_value(&mut tokenizer, rng);
        tokenizer.to_string().into_bytes()
    };
    let name = "llama/tokenizer.json";
    for error in [errors_from(name, damage), errors_from(name, changed)].concat() {
        assert!(error.contains("tokenizer") && error.contains("llama"), "{error}");
    }
}

#[test]
fn a_damaged_template_is_named() {
    for error in errors_from("llama/chat_template.jinja", damage) {
        assert!(error.contains("llama/chat_template.jinja"), "{error}");
    }
}

#[test]
fn a_damaged_pytorch_file_is_named_or_gives_the_same_weights() {
    let folder = stocked();
    let weights = || fs::read(folder.path("copy/model.safetensors")).unwrap();
    let tensors = |file: &[u8]| {
        file[8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize..].to_vec()
    };
    confined(&folder, TEXTS, BERT).unwrap();
    let expected = tensors(&weights());
    let original = fs::read(folder.path(PICKLE)).unwrap();
    let mut refused = 0;
    for round in 0..ROUNDS {
        fs::write(
            folder.path(PICKLE),
            damage(&original, &mut Rng::keyed(0, "archive", [round, 0])),
        )
        .unwrap();
        match confined(&folder, TEXTS, BERT) {
            Ok(()) => assert!(tensors(&weights()) == expected, "round {round}"),
            Err(error) => {
                assert_refused(Err(error), &["bert-masked"]);
                refused += 1;
            }
        }
    }
    assert!(refused > ROUNDS / 4);
}

/// The archive with its first file, the pickle, changed in place. That then has no checksum, as PyTorch allows.
fn with_pickle(archive: &[u8], change: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let number = |at: usize| usize::from(u16::from_le_bytes([archive[at], archive[at + 1]]));
    let entry = archive.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    let start = 30 + number(26) + number(28);
    let mut changed = archive.to_vec();
    changed[entry + 16..entry + 20].fill(0);
    change(&mut changed[start..start + number(entry + 24)]);
    changed
}

#[test]
fn a_damaged_pickle_without_a_checksum_is_read_with_care() {
    let folder = stocked();
    let original = fs::read(folder.path(PICKLE)).unwrap();
    let attempt = |change: &dyn Fn(&mut [u8])| {
        fs::write(folder.path(PICKLE), with_pickle(&original, change)).unwrap();
        confined(&folder, TEXTS, BERT)
    };
    attempt(&|_| ()).unwrap();
    let long_text = b"X\x26\xff\xff\xff".to_vec();
    let doubling = [b"N".to_vec(), b"q\x00h\x00\x86".repeat(50)].concat();
    let nested = [b"N".to_vec(), b"\x85".repeat(1000)].concat();
    for start in [long_text, doubling, nested] {
        assert_refused(
            attempt(&|pickle| pickle[..start.len()].copy_from_slice(&start)),
            &[PICKLE, "damaged"],
        );
    }
    for round in 0..ROUNDS {
        let outcome =
            attempt(&|pickle| overwrite(pickle, &mut Rng::keyed(0, "pickle", [round, 0])));
        assert!(
            outcome.as_ref().err().is_none_or(|error| error.contains("bert-masked")),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_tokenizer_with_a_fault_in_its_decoder_or_its_special_tokens_is_named() {
    let folder = stocked();
    let original = folder.read("llama/tokenizer.json");
    let attempt = |json: String| {
        fs::write(folder.path("llama/tokenizer.json"), json).unwrap();
        confined(&folder, LANGUAGE, ONE_STEP)
    };
    let (start, decoder) = original.split_at(original.find("\"decoder\"").unwrap());
    assert_refused(
        attempt(start.to_owned() + &decoder.replacen("true,", "truel", 1)),
        &["tokenizer.json", "line 69"],
    );

    let mut tokenizer: Value = serde_json::from_str(&original).unwrap();
    tokenizer["post_processor"]["single"][0] =
        json!({ "SpecialToken": { "id": "<s>", "type_id": 0 } });
    assert!(
        attempt(tokenizer.to_string())
            .unwrap_err()
            .contains("cannot read the tokenizer \"llama/tokenizer.json\"")
    );
}

#[test]
fn a_template_that_would_exhaust_the_memory_or_the_stack_is_named() {
    let cases = [
        "{{ 'a' * 90000000 }}".to_owned(),
        "{{ 'a' * 9000000 }}".to_owned(),
        format!("{{{{ 1{} }}}}", "+1".repeat(300_000)),
        format!("{{{{ messages{} }}}}", "+1".repeat(60_000)),
        "{{ (['a' * 1000000] * 100000) | tojson }}".to_owned(),
        "{% set ns = namespace() %}{% set ns.a = ns %}{{ ns | tojson }}".to_owned(),
        format!("{{{{ {}'a' }}}}", "-".repeat(4000)),
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}".to_owned(),
        "{% set ns = namespace(a='a') %}{% for _ in range(64) %}{% set ns.a = ns.a ~ ns.a %}{% endfor %}".to_owned(),
    ];
    let folder = stocked();
    let usual = folder.read("llama/chat_template.jinja");
    for case in cases {
        fs::write(folder.path("own.jinja"), case + &usual).unwrap();
        assert_refused(
            confined(&folder, LANGUAGE, &format!("{ONE_STEP} --model.chat_template=own.jinja")),
            &["own.jinja"],
        );
    }
}

#[test]
fn a_key_with_50_000_dots_is_named() {
    let folder = stocked();
    let key = format!("model{}", ".a".repeat(50_000));
    fs::write(folder.path("dots.yaml"), format!("? {key}\n: 1")).unwrap();
    assert_refused(
        confined(&folder, LANGUAGE, "--config dots.yaml"),
        &["dots.yaml", "50001 parts"],
    );
    assert_refused(
        confined(&folder, LANGUAGE, &format!("--{key}=1")),
        &["command line", "50001 parts"],
    );
}

#[test]
fn a_huge_row_takes_the_memory_of_what_is_kept() {
    let folder = stocked();
    let huge = "the film was good ".repeat(33_000_000 / 18);
    let chat =
        json!([{ "role": "user", "content": "a" }, { "role": "assistant", "content": huge }]);
    for (row, flag) in
        [(json!({ "text": huge }), ""), (json!({ "messages": chat }), "--data.overlong=truncate")]
    {
        fs::write(folder.path("one.jsonl"), row.to_string()).unwrap();
        confined(&folder, LANGUAGE, &format!("{ONE_STEP} {flag}")).unwrap();
    }
}

/// A mask of their pairs of tokens would take 4 GB.
#[test]
fn long_rows_that_are_packed_or_have_a_window_train_in_little_memory() {
    let folder = stocked();
    let line = json!({ "text": "the film was good ".repeat(100) }).to_string() + "\n";
    fs::write(folder.path("texts.jsonl"), line.repeat(90)).unwrap();
    fs::write(folder.path("text.txt"), "the film was good ".repeat(9000)).unwrap();
    let mut mistral = folder.json("mistral/config.json");
    mistral["vocab_size"] = json!(304);
    mistral["max_position_embeddings"] = json!(32_768);
    fs::write(folder.path("mistral/config.json"), mistral.to_string()).unwrap();
    let long = "--model.pretrained=mistral --model.tokenizer=llama --model.from_scratch --data.max_length=32768 \
        --data.val_fraction=0 --data.batch_size=1 --data.shuffle=false --trainer.max_steps=1";
    for data in ["--data.file=texts.jsonl --data.pack", "--data.file=text.txt"] {
        assert_eq!(confined(&folder, LANGUAGE, &format!("{long} {data}")), Ok(()));
    }
}
