//! From chats and texts to batches.

use std::collections::BTreeMap;

use candle_lightning::nn::autograd::Grad;
use candle_lightning::prelude::*;
use candle_lightning_models::Tokens;
use candle_lightning_models::text::{
    ChatTemplate, Corpus, Formatter, Overlong, Reading, Sample, TokenBatch, encode_long,
};
use serde_json::{Value, json};

use super::networks::*;
use crate::support::*;

fn formatter() -> Formatter {
    Formatter::of(folder("llama")).unwrap()
}

fn samples_of(corpus: &Corpus) -> Vec<Sample> {
    (0..corpus.len()).flat_map(|row| corpus.row(row).unwrap()).collect()
}

fn read(content: &str, max_length: usize) -> Result<Vec<Sample>> {
    let root = temp_dir();
    std::fs::write(root.path().join("data"), content).unwrap();
    Ok(samples_of(&Corpus::read(root.path().join("data"), &formatter(), max_length)?))
}

/// The text of the tokens that count.
pub fn learnt(formatter: &Formatter, sample: &Sample) -> String {
    let ids = sample.ids.iter().zip(&sample.counts).filter(|(_, counts)| **counts);
    formatter.tokenizer().decode(&ids.map(|(&id, _)| id).collect::<Vec<_>>(), false).unwrap()
}

#[test]
fn chats_have_the_tokens_and_the_masks_of_transformers() -> Result<()> {
    let expected: Value =
        serde_json::from_slice(&std::fs::read(folder("chats.json")).unwrap()).unwrap();
    for file in ["chats.jsonl", "chats.parquet"] {
        let samples = samples_of(&Corpus::read(folder(file), &formatter(), 256)?);
        assert_eq!(samples.len(), 22);
        for (index, Sample { ids, counts }) in samples.into_iter().enumerate() {
            assert_eq!(json!(ids), expected["ids"][index], "chat {index} of {file}");
            let counts: Vec<_> = counts.into_iter().map(u8::from).collect();
            assert_eq!(json!(counts), expected["counts"][index], "chat {index} of {file}");
        }
    }
    Ok(())
}

#[test]
fn each_kind_of_row_counts_its_answer_and_the_token_that_ends_it() -> Result<()> {
    let say = |role: &str, content: Value| json!({ "role": role, "content": content });
    let earlier =
        [say("user", json!("a")), say("assistant", json!("book")), say("user", json!("and"))];
    let in_parts = say(
        "assistant",
        json!([{ "type": "text", "text": "du" }, { "type": "text", "text": "ll" }]),
    );
    let rows = [
        json!({ "text": "a film" }),
        json!({ "prompt": "the film was", "completion": " good" }),
        json!({ "prompt": earlier, "completion": [in_parts] }),
    ];
    let samples = read(&rows.map(|row| format!("{row}\n")).concat(), 256)?;
    let found: Vec<_> = samples.iter().map(|sample| learnt(&formatter(), sample)).collect();
    assert_eq!(found, ["a film<|endoftext|>", " good<|endoftext|>", "dull<|im_end|>"]);
    Ok(())
}

#[test]
fn an_answer_is_found_under_templates_of_other_kinds() -> Result<()> {
    let chat = ["user", "assistant"].map(|role| json!({ "role": role, "content": "fine" }));
    let cases = [
        (
            "{% for m in messages %}[{{ m.role }}] {{ m.content }} {{ eos_token }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}",
            " fine <|endoftext|>",
        ),
        (
            "{% for m in messages %}{{ m.role }}:\n{{ m.content | upper }}\n\n{% endfor %}",
            "assistant:\nFINE",
        ),
    ];
    let root = temp_dir();
    for (template, answer) in cases {
        let path = root.path().join("template");
        std::fs::write(&path, template).unwrap();
        let formatter = Formatter::with_template(folder("llama"), Some(&path))?;
        assert_eq!(learnt(&formatter, &formatter.chat(&chat, &Value::Null)?), answer);
    }
    let plain = Formatter::with_template(folder("llama"), Some(&root.path().join("template")))?;
    assert_fails(plain.chat(&chat, &json!([{ "name": "now" }])), &["tools", "leaves out"]);
    let strict =
        ChatTemplate::new("{{ raise_exception('roles must alternate') }}".into(), BTreeMap::new())?;
    assert_fails(strict.render(&chat, &Value::Null, false), &["roles must alternate"]);
    Ok(())
}

#[test]
fn a_bad_row_is_named_by_its_line() {
    let chat = |roles: &[&str], content: Value| {
        let messages: Vec<_> =
            roles.iter().map(|role| json!({ "role": role, "content": content })).collect();
        json!({ "messages": messages }).to_string()
    };
    let cases = [
        (chat(&["user", "gpt"], json!("a")), "message 2 has the unknown role \"gpt\""),
        (chat(&["user"], json!("a")), "no message of the assistant"),
        (chat(&[], json!("a")), "no messages"),
        (chat(&["user", "assistant"], json!(null)), "message 1 has no content"),
        (chat(&["user", "assistant"], json!(4)), "not text"),
        (chat(&["user", "assistant"], json!("film ".repeat(40))), "leaves none of it"),
        (chat(&["developer", "assistant"], json!("a")), "chat_template.jinja\" leaves out"),
        (r#"{"question": "a"}"#.into(), "but has [\"question\"]"),
        (r#"{"completion": "a"}"#.into(), "no \"prompt\""),
        (r#"{"text": "a"#.into(), "not one whole JSON object"),
    ];
    for (row, part) in cases {
        assert_fails(read(&format!("{{\"text\": \"a film\"}}\n\n{row}\n"), 32), &["line 3", part]);
    }
}

#[test]
fn a_long_text_has_the_tokens_that_it_has_in_one_piece() -> Result<()> {
    let formatter = formatter();
    let text = "the café  was 42\n\nvery 日本日本 good ".repeat(4000);
    let whole = formatter.tokenizer().encode_fast(text.as_str(), false).unwrap();
    assert!(encode_long(formatter.tokenizer(), &text)? == whole.get_ids());
    let blocks = read(&text, 100)?;
    assert!(
        blocks.iter().all(|block| block.ids.len() <= 100 && block.counted() == block.ids.len() - 1)
    );
    assert!(blocks.into_iter().flat_map(|block| block.ids).eq(whole.get_ids().iter().copied()));
    Ok(())
}

#[test]
fn a_long_row_starts_with_the_tokens_of_the_whole() -> Result<()> {
    let formatter = formatter();
    for text in ["the café  was 42\n\nvery 日本日本 good ".repeat(400), " ".repeat(9000) + "film"]
    {
        let whole = formatter.tokenizer().encode_fast(text.as_str(), false).unwrap();
        for max_length in [2, 100, 1500] {
            let expected = Sample::whole(whole.get_ids()[..max_length].into());
            assert_eq!(read(&json!({ "text": text }).to_string(), max_length)?, [expected]);
        }
    }
    Ok(())
}

#[test]
fn an_answer_is_cut_or_dropped_only_if_that_is_asked_for() -> Result<()> {
    let say = |role: &str, content: &str| json!({ "role": role, "content": content });
    let short = [say("user", "a"), say("assistant", "good")];
    let long = "film ".repeat(2000);
    // The second loses only a question, and the third an answer that comes long after the cut.
    let rows = [
        json!({ "messages": short }),
        json!({ "messages": [short[0], short[1], say("user", &long)] }),
        json!({ "messages": [short[0], short[1], say("user", &long), short[1]] }),
        json!({ "prompt": "a", "completion": long }),
    ];
    let root = temp_dir();
    let path = root.path().join("data");
    std::fs::write(&path, rows.map(|row| format!("{row}\n")).concat()).unwrap();
    let samples = |overlong| {
        let mut reading = Reading::new(40);
        reading.overlong = overlong;
        reading.read(&(&path).into(), &formatter()).map(|(corpus, _)| corpus.len())
    };
    for overlong in [None, Some(Overlong::Error)] {
        assert_fails(samples(overlong), &["line 3", "40 tokens", "data.overlong"]);
    }
    assert_eq!([samples(Some(Overlong::Truncate))?, samples(Some(Overlong::Drop))?], [4, 2]);
    Ok(())
}

/// Looking for each answer on its own would render this chat 4,000 times, which takes many minutes.
#[test]
fn every_answer_of_a_long_chat_counts() -> Result<()> {
    let call = json!([{ "function": { "name": "now" } }]);
    let exchange = |number: usize| {
        [
            json!({ "role": "user", "content": format!("{number} ") }),
            json!({ "role": "assistant", "content": "", "tool_calls": call }),
            json!({ "role": "tool", "content": "4" }),
            json!({ "role": "assistant", "content": format!(" {number}") }),
            json!({ "role": "assistant", "content": "and" }),
        ]
    };
    let messages: Vec<_> = (0..800).flat_map(exchange).collect();
    let said = |number| format!("{{\"name\": \"now\"}}<|im_end|>{number}<|im_end|>and<|im_end|>");
    let formatter = formatter();
    assert!(
        learnt(&formatter, &formatter.chat(&messages, &Value::Null)?)
            == (0..800).map(said).collect::<String>()
    );
    Ok(())
}

#[test]
fn answers_are_found_under_a_template_that_notices_any_change_of_a_question() -> Result<()> {
    let root = temp_dir();
    let path = root.path().join("template");
    let template = "{% for m in messages %}{{ m.content }}{{ m.content | length if m.role == 'user' }}<|im_end|>{% endfor %}";
    std::fs::write(&path, template).unwrap();
    let formatter = Formatter::with_template(folder("llama"), Some(&path))?;
    let chat = [("user", "a"), ("assistant", "a"), ("user", "and"), ("assistant", "film")];
    let mut chat = chat.map(|(role, content)| json!({ "role": role, "content": content }));
    assert_eq!(
        learnt(&formatter, &formatter.chat(&chat, &Value::Null)?),
        "a<|im_end|>film<|im_end|>"
    );
    chat[3]["tool_calls"] = json!([{ "function": { "name": "film" } }]);
    assert_fails(formatter.chat(&chat, &Value::Null), &["message 4", "tool_calls", "leaves out"]);
    Ok(())
}

#[test]
fn packing_fills_the_fullest_row_that_has_room() -> Result<()> {
    let corpus = Corpus::new([6, 7, 3, 4, 2, 10].map(|len| Ok(Sample::whole(vec![1; len]))))?;
    assert_eq!(corpus.packed(10).lengths(), [6 + 4, 7 + 3, 2, 10]);
    assert_ne!(corpus.packed(10).fingerprint(), corpus.fingerprint());
    Ok(())
}

/// Some of these decoders have a window, which counts tokens and not places.
#[test]
fn padding_within_a_text_changes_nothing() -> Result<()> {
    let segments = [0u32, 1, 1, 0, 0, 1, 1, 1, 0, 1, 1, 1, 0];
    let places = Tensor::from_iter((0..13u32).filter(|&at| segments[at as usize] == 1), CPU)?;
    let ids = Tensor::arange(3u32, 16, CPU)?.unsqueeze(0)?;
    let padded = Tokens::new(&ids).with_segments(&Tensor::new(&[segments], CPU)?);
    let plain = Tokens::new(&ids.index_select(&places, 1)?);
    for name in DECODERS {
        let model = Model::<Network>::new(&name.into(), 0)?;
        let Network::Decoder(decoder) = &*model else { unreachable!("{name} is a decoder") };
        let found = decoder.logits(&padded, false)?.index_select(&places, 1)?;
        assert_close(name, &values(&found), &values(&decoder.logits(&plain, false)?), 1e-5);
    }
    Ok(())
}

#[test]
fn a_packed_batch_has_the_loss_and_the_gradients_of_its_samples_one_by_one() -> Result<()> {
    let sample = |len: u32| Sample {
        ids: (0..len).map(|place| (7 * place + len) % 24).collect(),
        counts: (0..len).map(|place| place % 3 != 2).collect(),
    };
    // Under longrope, as in `transformers`, the longest sample of a batch decides how all of them turn.
    for name in DECODERS.into_iter().filter(|&name| name != "phi3") {
        let model = Model::<Network>::new(&name.into(), 0)?;
        let Network::Decoder(decoder) = &*model else { unreachable!("{name} is a decoder") };
        let parameters = model.store().parameters();
        let parameters: Vec<_> = parameters.iter().map(|one| one.tensor().as_tensor()).collect();
        let summed = |rows: Vec<Vec<Sample>>| -> Result<Vec<f64>> {
            let batch = TokenBatch::new(rows)?;
            let sum = (decoder.loss(&batch.inputs, &batch.next, true)? * batch.counted as f64)?;
            let loss = values(&sum);
            Ok(Grad::of(&sum).wrt_all(&parameters)?.iter().flat_map(values).chain(loss).collect())
        };
        let packed =
            summed(vec![vec![sample(5), sample(2), sample(8)], vec![sample(7), sample(3)]])?;
        let mut expected = vec![0.; packed.len()];
        for len in [5, 2, 8, 7, 3] {
            let alone = summed(vec![vec![sample(len)]])?;
            expected.iter_mut().zip(alone).for_each(|(sum, value)| *sum += value);
        }
        assert_close(name, &packed, &expected, 1e-4);
    }
    Ok(())
}
