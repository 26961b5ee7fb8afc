//! Models that predict the next token: the Llama family and GPT-2.

mod attention;
mod cache;
mod config;
mod family;
mod feed_forward;
mod generate;
mod gpt2;
mod layout;
mod llama;
mod llama_config;
mod published;
mod sampling;
mod sharing;

use std::sync::Arc;

use attention::Pass;
pub use cache::Cache;
use candle_lightning::metrics::Metric;
use candle_lightning::nn::{Linear, LinearConfig};
use candle_lightning::prelude::*;
pub use config::DecoderConfig;
pub(crate) use config::{HEAD, Vocabulary};
#[cfg(feature = "text")]
pub(crate) use family::Family;
use gpt2::Gpt2;
pub use gpt2::Gpt2Config;
use layout::Layout;
use llama::Llama;
pub use llama_config::LlamaConfig;
pub use sampling::Generation;
use sharing::Sharing;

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

    /// Where its weights are.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The output layer, from a hidden state to logits.
    pub fn head(&self) -> &Linear {
        &self.head
    }

    /// The last hidden states as the head takes them, of (rows, tokens, width).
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

    /// [`Self::hidden`] for documents that begin alike, such as several answers to one prompt. What they have in common is
    /// computed once, and padding not at all. So they also have the same dropout there.
    pub fn hidden_shared(&self, tokens: &Tokens, train: bool) -> Result<Tensor> {
        let layout = Layout::new(tokens, None)?;
        if layout.longest() == 0 {
            return self.hidden(tokens, train);
        }
        let sharing = Sharing::new(&tokens.ids, &layout, &self.device)?;
        let (ids, positions) = (sharing.ids.clone(), sharing.positions.clone());
        let mut pass = self.pass(&layout, &positions, train)?;
        pass.sharing = Some(sharing);
        let pass = Arc::new(pass);
        let distinct = self.body.forward(&ids, &positions, &pass, None)?;
        Ok(pass.sharing.as_ref().expect("it has just been set").spread(&distinct)?)
    }

    /// The log-probability of the `next` token after each, of (rows, tokens), and 0 where that is -100. It runs
    /// [`Self::hidden_shared`], and never holds all the logits.
    pub fn log_probabilities(&self, tokens: &Tokens, next: &Tensor, train: bool) -> Result<Tensor> {
        Ok(nn::loss::linear_log_probabilities(
            &self.hidden_shared(tokens, train)?,
            &self.head,
            next,
        )?)
    }

    /// The sums of [`Self::log_probabilities`] over each of the documents in a row, of (rows, documents).
    pub fn document_log_probabilities(
        &self,
        tokens: &Tokens,
        next: &Tensor,
        train: bool,
    ) -> Result<Tensor> {
        tokens.sums_by_document(&self.log_probabilities(tokens, next, train)?)
    }

    fn run(&self, tokens: &Tokens, train: bool, mut cache: Option<&mut Cache>) -> Result<Tensor> {
        let layout = Layout::new(tokens, cache.as_deref_mut())?;
        let positions = layout.positions()?;
        let pass = Arc::new(self.pass(&layout, &positions, train)?);
        self.body.forward(&tokens.ids, &positions, &pass, cache)
    }

    fn pass(&self, layout: &Layout, positions: &Tensor, train: bool) -> Result<Pass> {
        let mut pass = Pass::new(layout, self.config.window(), train, &self.device)?;
        if let Body::Llama(llama) = &self.body {
            pass.angles = Some(llama.angles(positions, layout.longest())?);
        }
        Ok(pass)
    }
}

impl Body {
    fn forward(
        &self,
        ids: &Tensor,
        positions: &Tensor,
        pass: &Arc<Pass>,
        cache: Option<&mut Cache>,
    ) -> Result<Tensor> {
        Ok(match self {
            Self::Llama(llama) => llama.forward(ids, pass, cache)?,
            Self::Gpt2(gpt2) => gpt2.forward(ids, positions, pass, cache)?,
        })
    }
}
