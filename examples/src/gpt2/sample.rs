//! Letting the model write.

use candle_lightning::prelude::*;
use candle_lightning_models::decoder::{Decoder, Generation};
use candle_lightning_models::tokenizers::Tokenizer;

const NEW_TOKENS: usize = 40;
const TOP_K: usize = 40;

/// Continues a prompt.
#[derive(Debug)]
pub(super) struct Sampler {
    pub tokenizer: Tokenizer,
    pub prompt: String,
    pub end_of_text: u32,
}

impl Sampler {
    /// The prompt and what follows it, drawn from the likeliest tokens with a fixed seed. A signal calls it off.
    pub fn write(&self, model: &Decoder, run: &Run) -> Result<Option<String>> {
        let encoded = self.tokenizer.encode_fast(self.prompt.as_str(), true);
        let mut ids = encoded.map_err(Error::other)?.get_ids().to_vec();
        if ids.is_empty() {
            ids.push(self.end_of_text);
        }
        let generation = Generation::new(NEW_TOKENS).temperature(1.).top_k(TOP_K);
        let generation = generation.suppress_tokens([self.end_of_text]);
        let room = model.config().max_positions().saturating_sub(NEW_TOKENS).max(1);
        let context = &ids[ids.len().saturating_sub(room)..];
        let Some(written) = model.generate_unless(&[context], &generation, || run.is_stopping())?
        else {
            return Ok(None);
        };
        ids.extend(&written[0]);
        self.tokenizer.decode(&ids, true).map(Some).map_err(Error::other)
    }
}
