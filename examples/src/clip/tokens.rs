//! From captions to token ids.

use std::collections::BTreeMap;

use candle_lightning::{Error, Result, ensure_config};
use tokenizers::Tokenizer;
use tokenizers::models::wordlevel::WordLevel;
use tokenizers::normalizers::Lowercase;
use tokenizers::pre_tokenizers::whitespace::Whitespace;

const UNKNOWN: &str = "[UNK]";

pub(super) struct Tokens {
    pub tokenizer: Tokenizer,
    context_length: usize,
    truncates: bool,
}

impl Tokens {
    /// Takes the `given` tokenizer, or else makes one of the commonest words in `captions`.
    pub fn new(
        given: Option<Tokenizer>,
        captions: &[String],
        [vocab_size, context_length]: [usize; 2],
        truncates: bool,
    ) -> Result<Self> {
        let tokenizer = match given {
            Some(tokenizer) => tokenizer,
            None => commonest_words(captions, vocab_size.saturating_sub(2))?,
        };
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

fn word_tokenizer(words: impl Iterator<Item = String>) -> Result<Tokenizer> {
    let vocabulary = std::iter::once(UNKNOWN.to_owned()).chain(words).zip(0..).collect();
    let mut tokenizer = Tokenizer::new(
        WordLevel::builder()
            .vocab(vocabulary)
            .unk_token(UNKNOWN.into())
            .build()
            .map_err(Error::other)?,
    );
    tokenizer
        .with_pre_tokenizer(Some(Whitespace))
        .with_normalizer(Some(Lowercase))
        .map_err(Error::other)?;
    Ok(tokenizer)
}

fn commonest_words(captions: &[String], most: usize) -> Result<Tokenizer> {
    let (splitter, mut counts) =
        (word_tokenizer(std::iter::empty())?, BTreeMap::<String, usize>::new());
    for caption in captions {
        for &(start, end) in
            splitter.encode(caption.as_str(), false).map_err(Error::other)?.get_offsets()
        {
            *counts
                .entry(caption[start..end].chars().flat_map(char::to_lowercase).collect())
                .or_default() += 1;
        }
    }
    let mut words: Vec<_> = counts.into_iter().collect();
    words.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    word_tokenizer(words.into_iter().take(most).map(|(word, _)| word))
}
