//! Loading a model's tokenizer, and giving it long texts.

use std::collections::BTreeMap;
use std::panic::{UnwindSafe, catch_unwind};
use std::path::Path;

use candle_lightning::weights::Pretrained;
use candle_lightning::{Error, Result, ensure_config, files};
use serde::de::IgnoredAny;
use serde_json::Value;
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::processors::bert::BertProcessing;
use tokenizers::{AddedToken, Encoding, Tokenizer};

use crate::folder::json_if_any;

/// A tokenizer takes a hundred times the memory of its text, so it gets about this much at a time.
const PIECE_BYTES: usize = 1 << 16;
/// It also sees this much on either side of a piece, so that no token at the edges changes.
const CONTEXT_BYTES: usize = 1 << 10;
/// Most tokens are shorter.
const USUAL_TOKEN_BYTES: usize = 8;

/// Reads a `tokenizer.json`, and turns its padding and truncation off.
pub fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let json = files::read_text(path)?;
    checked(path, || {
        // The library panics at some faults of syntax.
        serde_json::from_str::<IgnoredAny>(&json)?;
        let mut tokenizer: Tokenizer = json.parse()?;
        tokenizer.with_padding(None).with_truncation(None)?;
        Ok(tokenizer)
    })
}

/// The tokenizer that `read` makes of the file at `path`. The library checks little of a file, and panics at a
/// special token without an id only when it is used, so it is tried once.
fn checked(
    path: &Path,
    read: impl FnOnce() -> tokenizers::Result<Tokenizer> + UnwindSafe,
) -> Result<Tokenizer> {
    let tried = catch_unwind(|| {
        let tokenizer = read()?;
        tokenizer.encode_fast("", true)?;
        Ok(tokenizer)
    });
    tried
        .unwrap_or_else(|_| tokenizers::Result::Err("its parts do not fit together".into()))
        .map_err(|error| Error::Data(format!("cannot read the tokenizer {path:?}: {error}")))
}

/// That of a folder or a hub id, from its `tokenizer.json`. Many BERT models were published with only a
/// `vocab.txt`, which serves too.
pub fn tokenizer_of(source: impl AsRef<Path>) -> Result<Tokenizer> {
    let source = Pretrained::open(source)?;
    if source.find("tokenizer.json")?.is_none()
        && let Some(vocabulary) = source.find("vocab.txt")?
    {
        let settings = json_if_any(&source, "tokenizer_config.json")?;
        check_is_plain_bert(&source, &settings, &vocabulary)?;
        return checked(&vocabulary, || word_pieces(&vocabulary, &settings));
    }
    read_tokenizer(&source.file("tokenizer.json")?)
}

/// Other tokenizers have a `vocab.txt` too, such as that of Japanese BERT.
fn check_is_plain_bert(source: &Pretrained, settings: &Value, vocabulary: &Path) -> Result<()> {
    let config = json_if_any(source, "config.json")?;
    let class = settings["tokenizer_class"].as_str().or(config["tokenizer_class"].as_str());
    // The last two are generic, and so say nothing against it.
    let known =
        ["BertTokenizer", "DistilBertTokenizer", "PreTrainedTokenizer", "TokenizersBackend"];
    let is_bert = |class: &str| known.contains(&class.trim_end_matches("Fast"));
    ensure_config!(
        class.is_none_or(is_bert) && source.find("added_tokens.json")?.is_none(),
        "{vocabulary:?} is not all of a plain BERT tokenizer; save it with a tokenizer.json"
    );
    Ok(())
}

/// What `transformers` makes of a vocabulary and the `settings` of its `tokenizer_config.json`.
fn word_pieces(vocabulary: &Path, settings: &Value) -> tokenizers::Result<Tokenizer> {
    let special =
        |key: &str, default: &str| token_text(&settings[key]).unwrap_or(default).to_owned();
    let unknown = special("unk_token", "[UNK]");
    let start = special("cls_token", "[CLS]");
    let end = special("sep_token", "[SEP]");
    let model = WordPiece::from_file(&vocabulary.to_string_lossy()).unk_token(unknown.clone());
    let mut tokenizer = Tokenizer::new(model.build()?);
    let with_id = |token: &String| {
        Ok::<_, String>((
            token.clone(),
            tokenizer.token_to_id(token).ok_or(format!("it has no {token}"))?,
        ))
    };
    let processing = BertProcessing::new(with_id(&end)?, with_id(&start)?);
    tokenizer.with_pre_tokenizer(Some(BertPreTokenizer)).with_post_processor(Some(processing));
    let is_on = |key: &str| settings[key] != false;
    let strips_accents = settings["strip_accents"].as_bool();
    let normalizer = BertNormalizer::new(
        true,
        is_on("tokenize_chinese_chars"),
        strips_accents,
        is_on("do_lower_case"),
    );
    tokenizer.with_normalizer(Some(normalizer))?;

    let specials =
        [unknown, start, end, special("pad_token", "[PAD]"), special("mask_token", "[MASK]")];
    let known = specials.into_iter().filter(|token| tokenizer.token_to_id(token).is_some());
    let tokens: Vec<_> = known.map(|token| AddedToken::from(token, true)).collect();
    tokenizer.add_special_tokens(tokens)?;
    Ok(tokenizer)
}

/// Older files have a special token as an object.
fn token_text(setting: &Value) -> Option<&str> {
    setting.as_str().or(setting["content"].as_str())
}

/// The texts of the tokens that have a role, by names such as `eos_token`.
pub(super) fn special_tokens(source: &Pretrained) -> Result<BTreeMap<String, String>> {
    let mut tokens = BTreeMap::new();
    for file in ["special_tokens_map.json", "tokenizer_config.json"] {
        let settings = json_if_any(source, file)?;
        for (key, value) in settings.as_object().into_iter().flatten() {
            if let Some(text) = token_text(value).filter(|_| key.ends_with("_token")) {
                tokens.insert(key.clone(), text.to_owned());
            }
        }
    }
    Ok(tokens)
}

/// The tokens of a `text`, or of a start of it in which more than `count` are the same as in the whole. So the
/// memory is in proportion to `count`, however long the text is.
pub fn encode_start(
    tokenizer: &Tokenizer,
    text: &str,
    add_special_tokens: bool,
    count: usize,
) -> Result<Encoding> {
    let mut len = count.saturating_mul(USUAL_TOKEN_BYTES).saturating_add(CONTEXT_BYTES);
    loop {
        let start = &text[..text.ceil_char_boundary(len)];
        let encoded = tokenizer.encode(start, add_special_tokens).map_err(Error::other)?;
        // A token that closes the text has no place in it.
        let is_settled = |&(_, end): &(usize, usize)| end > 0 && end + CONTEXT_BYTES <= len;
        if start.len() == text.len() || encoded.get_offsets().get(count).is_some_and(is_settled) {
            return Ok(encoded);
        }
        len *= 2;
    }
}

/// The ids of a `text` of any length, in little memory. No special tokens are added.
pub fn encode_long(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    let mut from = 0;
    while from < text.len() {
        let cut = from + PIECE_BYTES;
        let end = text.ceil_char_boundary(cut + CONTEXT_BYTES);
        let with_context = text.floor_char_boundary(from.saturating_sub(CONTEXT_BYTES));
        let mut tokens = placed_tokens(tokenizer, text, with_context..end)?;
        // In a run of one character, where tokens start depends on where the run does.
        if from > 0 && !tokens.iter().any(|token| token.start == from) {
            tokens = placed_tokens(tokenizer, text, from..end)?;
        }
        tokens.retain(|token| token.start >= from);
        let rest = tokens.iter().position(|token| token.start >= cut && end < text.len());
        ids.extend(tokens[..rest.unwrap_or(tokens.len())].iter().map(|token| token.id));
        from = rest.map_or(end, |rest| tokens[rest].start);
    }
    Ok(ids)
}

struct PlacedToken {
    id: u32,
    /// In bytes of the whole text.
    start: usize,
}

fn placed_tokens(
    tokenizer: &Tokenizer,
    text: &str,
    part: std::ops::Range<usize>,
) -> Result<Vec<PlacedToken>> {
    let encoded = tokenizer.encode(&text[part.clone()], false).map_err(Error::other)?;
    let tokens = encoded.get_ids().iter().zip(encoded.get_offsets());
    Ok(tokens.map(|(&id, &(start, _))| PlacedToken { id, start: part.start + start }).collect())
}
