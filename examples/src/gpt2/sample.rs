//! Letting the model write.

use candle_lightning::prelude::*;
use rand::seq::IndexedRandom;
use tokenizers::Tokenizer;

use super::model::{Gpt2Config, Transformer};

const NEW_TOKENS: usize = 40;
const TOP_K: usize = 40;

/// Continues a prompt.
#[derive(Debug)]
pub(super) struct Sampler {
    pub tokenizer: Tokenizer,
    pub prompt: String,
    pub config: Gpt2Config,
}

impl Sampler {
    /// The prompt and what follows it, drawn from the likeliest tokens with a fixed seed.
    pub fn write(&self, model: &Transformer) -> Result<String> {
        let (end, mut rng) = (self.config.eos_token_id, nn::Rng::new(0));
        let mut ids = self
            .tokenizer
            .encode_fast(self.prompt.as_str(), false)
            .map_err(Error::other)?
            .get_ids()
            .to_vec();
        if ids.is_empty() {
            ids.push(end);
        }
        for _ in 0..NEW_TOKENS {
            let context = &ids[ids.len().saturating_sub(self.config.n_positions)..];
            let input = Tensor::new(context, &Device::Cpu)?.unsqueeze(0)?;
            let logits = nn::context::no_grad(|| {
                model.logits(&input, Some(&[context.len() as u32 - 1]), false)
            })?;
            let mut ranked: Vec<(f32, u32)> = logits
                .flatten_all()?
                .to_vec1()?
                .into_iter()
                .zip(0..)
                .filter(|&(_, id)| id != end)
                .collect();
            ranked.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
            ranked.truncate(TOP_K);
            ids.push(
                ranked
                    .choose_weighted(&mut rng, |(logit, _)| (logit - ranked[0].0).exp())
                    .map_err(Error::other)?
                    .1,
            );
        }
        self.tokenizer.decode(&ids, true).map_err(Error::other)
    }
}
