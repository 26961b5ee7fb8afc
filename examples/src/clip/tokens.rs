//! From captions to token ids.

use std::collections::BTreeMap;

use candle_lightning::{Error, Result, ensure_config};
use tokenizers::models::wordlevel::WordLevel;
use tokenizers::normalizers::{Lowercase, NFC, NormalizerWrapper, Sequence};
use tokenizers::pre_tokenizers::whitespace::Whitespace;
use tokenizers::{
    Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Tokenizer,
};

const UNKNOWN: &str = "[UNK]";

pub(super) struct Tokens {
    pub tokenizer: Tokenizer,
    context_length: usize,
    truncates: bool,
}

impl Tokens {
    pub fn new(
        tokenizer: Tokenizer,
        vocab_size: usize,
        context_length: usize,
        truncates: bool,
    ) -> Result<Self> {
        let needed = tokenizer.get_vocab_size(true) + 1;
        ensure_config!(
            needed <= vocab_size,
            "the tokenizer needs a model.vocab_size of {needed}, with padding; it is {vocab_size}"
        );
        Ok(Self { tokenizer, context_length, truncates })
    }

    /// The ids plus one, since 0 is padding; or else what is wrong with the caption.
    pub fn encode(&self, caption: &str) -> Result<Vec<u32>, String> {
        let encoded =
            self.tokenizer.encode_fast(caption, true).map_err(|error| error.to_string())?;
        match encoded.len() {
            len if len == 0 || caption.is_empty() => Err("the caption is empty".into()),
            len if len > self.context_length && !self.truncates => Err(format!(
                "the caption has {len} tokens, but model.context_length is {}; raise that, or set data.truncate",
                self.context_length
            )),
            _ => Ok(encoded.get_ids().iter().take(self.context_length).map(|id| id + 1).collect()),
        }
    }
}

/// Some editors on macOS store a letter's accent as a character of its own.
fn normalizer() -> NormalizerWrapper {
    Sequence::new(vec![NFC.into(), Lowercase.into()]).into()
}

fn word_tokenizer(words: impl Iterator<Item = String>) -> Result<Tokenizer> {
    let vocabulary = std::iter::once(UNKNOWN.to_owned()).chain(words).zip(0..).collect();
    let model = WordLevel::builder().vocab(vocabulary).unk_token(UNKNOWN.into()).build();
    let mut tokenizer = Tokenizer::new(model.map_err(Error::other)?);
    tokenizer.with_pre_tokenizer(Some(Whitespace));
    tokenizer.with_normalizer(Some(normalizer())).map_err(Error::other)?;
    Ok(tokenizer)
}

/// A tokenizer for the commonest words of `captions`, which leaves two ids for padding and for other words.
pub(super) fn commonest_words(captions: &[String], vocab_size: usize) -> Result<Tokenizer> {
    let normalizer = normalizer();
    let mut counts = BTreeMap::<String, usize>::new();
    for caption in captions {
        let mut text = PreTokenizedString::from(caption.as_str());
        text.normalize(|text| normalizer.normalize(text)).map_err(Error::other)?;
        Whitespace.pre_tokenize(&mut text).map_err(Error::other)?;
        for (word, ..) in text.get_splits(OffsetReferential::Normalized, OffsetType::None) {
            *counts.entry(word.to_owned()).or_default() += 1;
        }
    }
    let mut words: Vec<_> = counts.into_iter().collect();
    words.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    let commonest = words.into_iter().take(vocab_size.saturating_sub(2));
    word_tokenizer(commonest.map(|(word, _)| word))
}
