//! Loading a model's tokenizer, and giving it long texts.

mod settings;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use candle_lightning::weights::Pretrained;
use candle_lightning::{Error, Result, ensure_config, files};
use serde::de::IgnoredAny;
use serde_json::json;
use settings::Settings;
use tokenizers::{AddedToken, Encoding, Tokenizer};

use crate::folder::json_if_any;

const FILE: &str = "tokenizer.json";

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
fn checked(path: &Path, read: impl FnOnce() -> tokenizers::Result<Tokenizer>) -> Result<Tokenizer> {
    let tried = catch_unwind(AssertUnwindSafe(|| {
        let tokenizer = read()?;
        tokenizer.encode_fast("", true)?;
        Ok(tokenizer)
    }));
    tried
        .unwrap_or_else(|_| tokenizers::Result::Err("its parts do not fit together".into()))
        .map_err(|error| Error::Data(format!("cannot read the tokenizer {path:?}: {error}")))
}

/// That of a folder or a hub id: its `tokenizer.json`, with what its `tokenizer_config.json` sets and adds. Many BERT
/// models were published with only a `vocab.txt`, which serves too.
pub fn tokenizer_of(source: impl AsRef<Path>) -> Result<Tokenizer> {
    let source = Pretrained::open(source)?;
    let is_whole = source.find(FILE)?.is_some();
    let settings = Settings::of(&source)?;
    if !is_whole && let Some(vocabulary) = source.find("vocab.txt")? {
        ensure_config!(
            settings.may_be_bert(),
            "{vocabulary:?} is not all of a plain BERT tokenizer; save it with a tokenizer.json"
        );
        return checked(&vocabulary, || settings.word_pieces(&vocabulary));
    }
    let path = source.file(FILE)?;
    let tokenizer = read_tokenizer(&path)?;
    checked(&path, || settings.applied_to(tokenizer))
}

/// The texts of the tokens that have a role, by names such as `eos_token`.
pub(super) fn special_tokens(source: &Pretrained) -> Result<BTreeMap<String, String>> {
    Ok(Settings::of(source)?.roles().into_iter().collect())
}

/// Adds those of the `markers` that it lacks as special tokens, and returns them.
pub(super) fn add_markers(
    tokenizer: &mut Tokenizer,
    markers: &[String],
) -> Result<Vec<AddedToken>> {
    ensure_config!(markers.iter().all(|text| !text.is_empty()), "an added token is empty");
    let known = tokenizer.get_added_vocabulary().get_vocab();
    let new = markers.iter().filter(|text| !known.contains_key(*text));
    let new = Vec::from_iter(new.map(|text| AddedToken::from(text, true)));
    if !new.is_empty() {
        tokenizer.add_tokens(new.clone()).map_err(Error::other)?;
    }
    Ok(new)
}

/// The files of the tokenizer at `source` that change if it gets these `markers`.
pub(super) fn files_with_markers(
    source: &Path,
    markers: &[String],
) -> Result<Vec<(&'static str, Vec<u8>)>> {
    let mut tokenizer = tokenizer_of(source)?;
    let new = add_markers(&mut tokenizer, markers)?;
    if new.is_empty() {
        return Ok(Vec::new());
    }
    let mut files = vec![(FILE, tokenizer.to_string(true).map_err(Error::other)?.into_bytes())];
    // If there is this list, `transformers` reads no other.
    let mut keys = json_if_any(&Pretrained::open(source)?, settings::FILE)?;
    if let Some(listed) = keys.get_mut(settings::ADDED_TOKENS) {
        *listed = json!(BTreeMap::from_iter(tokenizer.get_added_tokens_decoder()));
        files.push((settings::FILE, format!("{keys:#}\n").into_bytes()));
    }
    Ok(files)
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

/// A start of the `text` that has more than `count` tokens, or else all of it. Tokenizing all of a huge one would take gigabytes.
pub fn enough_of<'a>(tokenizer: &Tokenizer, text: &'a str, count: usize) -> Result<&'a str> {
    const SHORT_BYTES: usize = 1 << 16;
    if text.len() <= SHORT_BYTES {
        return Ok(text);
    }
    let start = encode_start(tokenizer, text, false, count)?;
    let end = start
        .get_offsets()
        .last()
        .filter(|_| start.len() > count)
        .map_or(text.len(), |&(_, end)| end);
    Ok(&text[..text.ceil_char_boundary(end)])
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
