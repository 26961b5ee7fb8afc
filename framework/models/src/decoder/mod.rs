//! Models that predict the next token: Llama, Mistral, Qwen2, Qwen3 and GPT-2.

mod attention;
mod config;
mod generate;
mod gpt2;
mod llama;
mod llama_config;
mod published;
mod rope;

use std::sync::Arc;

pub use attention::Cache;
use attention::{Layout, Pass};
use candle_lightning::metrics::Metric;
use candle_lightning::nn::{Linear, LinearConfig};
use candle_lightning::prelude::*;
pub use config::DecoderConfig;
pub(crate) use config::{HEAD, Vocabulary};
pub use generate::Generation;
use gpt2::Gpt2;
pub use gpt2::Gpt2Config;
use llama::Llama;
pub use llama_config::LlamaConfig;
#[cfg(feature = "text")]
pub(crate) use {llama_config::Family, rope::Scaling};

use crate::Tokens;

/// A language model with its output layer: `AutoModelForCausalLM` in `transformers`.
pub struct Decoder {
    config: DecoderConfig,
    body: Body,
    head: Linear,
    device: Device,
}

enum Body {
    Llama(Llama),
    Gpt2(Gpt2),
}

impl Decoder {
    /// Without published weights, it starts as `transformers` would start it.
    pub fn new(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        match config.vocabulary() {
            Vocabulary { size, resized_from: Some(published), .. } => {
                nn::resizing_vocabulary(published, size, || Self::build(config, vb))
            }
            _ => Self::build(config, vb),
        }
    }

    fn build(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        let body = match config {
            DecoderConfig::Llama(config) => Body::Llama(Llama::new(config, &vb.pp("model"))?),
            DecoderConfig::Gpt2(config) => Body::Gpt2(Gpt2::new(config, &vb.pp("transformer"))?),
        };
        let words = match &body {
            Body::Llama(llama) => &llama.words,
            Body::Gpt2(gpt2) => &gpt2.words,
        };
        let head = if config.has_tied_head() {
            words.tied_head(None)
        } else {
            let head =
                LinearConfig { bias: false, init: Some(config.init()), ..Default::default() };
            nn::linear_with(words.hidden_size(), config.vocab_size(), head, vb.pp(HEAD))?
        };
        Ok(Self { config: config.clone(), body, head, device: vb.device().clone() })
    }

    /// What it was built from.
    pub fn config(&self) -> &DecoderConfig {
        &self.config
    }

    /// The output layer, from a hidden state to logits.
    pub fn head(&self) -> &Linear {
        &self.head
    }

    /// The last hidden states, of (rows, tokens, width).
    pub fn hidden(&self, tokens: &Tokens, train: bool) -> Result<Tensor> {
        self.run(tokens, train, None)
    }

    /// [`Self::hidden`] for tokens that follow those in the `cache`, to which they are added.
    pub fn hidden_after(&self, tokens: &Tokens, cache: &mut Cache) -> Result<Tensor> {
        nn::context::no_grad(|| self.run(tokens, false, Some(cache)))
    }

    /// The logits of the token after each, of (rows, tokens, vocabulary).
    pub fn logits(&self, tokens: &Tokens, train: bool) -> Result<Tensor> {
        Ok(self.hidden(tokens, train)?.apply(&self.head)?)
    }

    /// The mean cross-entropy against the `next` token after each, or -100 where that does not count.
    /// Unlike the `labels` of `transformers`, they are shifted already. It never holds all the logits.
    pub fn loss(&self, tokens: &Tokens, next: &Tensor, train: bool) -> Result<Tensor> {
        Ok(nn::loss::linear_cross_entropy(&self.hidden(tokens, train)?, &self.head, next)?)
    }

    /// [`Self::loss`], and the share of the tokens that count which the model finds likeliest. That comes in parts,
    /// which are merged if they are logged under one name.
    pub fn loss_and_accuracy(
        &self,
        tokens: &Tokens,
        next: &Tensor,
        train: bool,
    ) -> Result<(Tensor, Vec<Metric>)> {
        let mut parts = Vec::new();
        let note = |logits: &Tensor, labels: &Tensor| {
            parts.push(metrics::accuracy(logits, labels));
            Ok(())
        };
        let hidden = self.hidden(tokens, train)?;
        let loss = nn::loss::linear_cross_entropy_with(&hidden, &self.head, next, note)?;
        Ok((loss, parts.into_iter().collect::<Result<_>>()?))
    }

    fn run(&self, tokens: &Tokens, train: bool, mut cache: Option<&mut Cache>) -> Result<Tensor> {
        let layout = Layout::new(tokens, cache.as_deref_mut())?;
        let mut pass = Pass::new(&layout, self.config.window(), train, &self.device)?;
        Ok(match &self.body {
            Body::Llama(llama) => {
                pass.angles = Some(llama.angles(&layout)?);
                llama.forward(&tokens.ids, &Arc::new(pass), cache)?
            }
            Body::Gpt2(gpt2) => gpt2.forward(&tokens.ids, &layout, &Arc::new(pass), cache)?,
        })
    }
}
