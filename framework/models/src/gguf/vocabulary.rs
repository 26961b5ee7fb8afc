//! A tokenizer as llama.cpp describes one. It has its own code for each kind, which is chosen by name.

use std::collections::HashMap;

use candle_lightning::candle::quantized::gguf_file::Value;
use candle_lightning::{Error, Result, ensure_config};
use serde_json::Value as Json;
use tokenizers::Tokenizer;

use super::Metadata;
use crate::text::Formatter;

/// How Llama 3 splits a text into words. Qwen's differs only in taking digits one by one.
const LLAMA3_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// With llama.cpp's numbers.
#[derive(Clone, Copy)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

fn text(text: &str) -> Value {
    Value::String(text.into())
}

/// llama.cpp's name for the way in which a tokenizer of bytes splits words.
fn splitting_name(pre_tokenizer: &Json) -> Option<&'static str> {
    let steps = pre_tokenizer["pretokenizers"].as_array();
    let (bytes, before) =
        steps.map_or(std::slice::from_ref(pre_tokenizer), Vec::as_slice).split_last()?;
    if bytes["type"] != "ByteLevel" || bytes["add_prefix_space"] == true {
        return None;
    }
    let splits_as_gpt2 = bytes["use_regex"] != false;
    match before {
        [] if splits_as_gpt2 => Some("gpt-2"),
        [digits] if splits_as_gpt2 => (digits["individual_digits"] == true).then_some("smollm"),
        [split] if split["pattern"]["Regex"] == LLAMA3_WORDS => Some("llama-bpe"),
        [split] if split["pattern"]["Regex"] == LLAMA3_WORDS.replace("{1,3}", "") => Some("qwen2"),
        _ => None,
    }
}

fn token_type(tokenizer: &Tokenizer, model: &Json, id: u32, token: &str) -> TokenType {
    let is_byte = token.len() == "<0x00>".len() && token.starts_with("<0x") && token.ends_with('>');
    match tokenizer.get_added_vocabulary().get_added_tokens_decoder().get(&id) {
        _ if model["unk_token"] == token => TokenType::Unknown,
        Some(added) if added.special => TokenType::Control,
        Some(_) => TokenType::UserDefined,
        None if is_byte && model["byte_fallback"] == true => TokenType::Byte,
        None => TokenType::Normal,
    }
}

/// Adds the tokenizer's keys for a model with `vocab_size` rows, which may be more than it has tokens.
pub(super) fn describe(
    formatter: &Formatter,
    vocab_size: usize,
    metadata: &mut Metadata,
) -> Result<()> {
    let tokenizer = formatter.tokenizer();
    let settings = serde_json::to_value(tokenizer).map_err(Error::other)?;
    let model = &settings["model"];
    ensure_config!(
        model["type"] == "BPE",
        "GGUF needs a BPE tokenizer, and this is {}",
        model["type"]
    );
    let merges: Vec<[String; 2]> =
        serde_json::from_value(model["merges"].clone()).map_err(Error::other)?;
    let mut set = |key: &str, value| metadata.set(format!("tokenizer.ggml.{key}"), value);

    let mut tokens = Vec::new();
    let mut types = Vec::new();
    for id in 0..vocab_size as u32 {
        let token = tokenizer.id_to_token(id);
        let kind = token.as_ref().map(|token| token_type(tokenizer, model, id, token));
        types.push(Value::I32(kind.unwrap_or(TokenType::Unused) as i32));
        tokens.push(token.unwrap_or_else(|| format!("[PAD{id}]")));
    }
    if model["byte_fallback"] == true {
        // This was SentencePiece, which always makes the token of the best score: that of the first merge.
        let ranks: HashMap<_, _> =
            merges.iter().enumerate().rev().map(|(rank, pair)| (pair.concat(), rank)).collect();
        let score = |token| Value::F32(-(*ranks.get(token).unwrap_or(&merges.len()) as f32));
        let first_word = tokenizer.encode("a", false).map_err(Error::other)?;
        set("model", text("llama"));
        set("scores", Value::Array(tokens.iter().map(score).collect()));
        set("add_space_prefix", Value::Bool(first_word.get_tokens().concat().starts_with('▁')));
    } else {
        let splitting = splitting_name(&settings["pre_tokenizer"]).ok_or_else(|| {
            let known = "GPT-2, SmolLM, Llama 2 and 3, and Qwen";
            Error::Config(format!(
                "GGUF is written for tokenizers that split words as those of {known} do"
            ))
        })?;
        set("model", text("gpt2"));
        set("pre", text(splitting));
        set("merges", Value::Array(merges.iter().map(|pair| text(&pair.join(" "))).collect()));
    }
    set("tokens", Value::Array(tokens.into_iter().map(Value::String).collect()));
    set("token_type", Value::Array(types));

    let start = formatter.prompt("")?.first().copied();
    set("add_bos_token", Value::Bool(start.is_some()));
    let roles = [
        ("bos_token_id", start.or(formatter.start_of_text()).or(formatter.end_of_text())),
        ("eos_token_id", formatter.end_of_text()),
        ("eot_token_id", formatter.end_of_turn()),
    ];
    for (role, id) in roles {
        if let Some(id) = id {
            set(role, Value::U32(id));
        }
    }
    if let Some(template) = formatter.template() {
        metadata.set("tokenizer.chat_template", text(template.text()));
        if let Some(tool_use) = template.tool_use_text() {
            metadata.set("tokenizer.chat_template.tool_use", text(tool_use));
            metadata.set("tokenizer.chat_templates", Value::Array(vec![text("tool_use")]));
        }
    }
    Ok(())
}
