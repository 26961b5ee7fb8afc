//! How a decoder picks each token that it writes.

use candle_lightning::ensure_config;
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;
use rand::seq::IndexedRandom;

/// How to continue prompts. By default the likeliest token is taken.
#[derive(Clone, Debug)]
#[must_use]
pub struct Generation {
    pub(super) max_new_tokens: usize,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    pub(super) seed: u64,
    pub(super) first_prompt: u64,
    pub(super) stop_tokens: Option<Vec<u32>>,
    suppressed_tokens: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Candidate {
    id: u32,
    weight: f32,
}

impl Generation {
    /// Writes at most this many tokens after each prompt, and fewer if the model's positions run out.
    pub fn new(max_new_tokens: usize) -> Self {
        Self {
            max_new_tokens,
            temperature: 0.,
            top_k: usize::MAX,
            top_p: 1.,
            seed: 0,
            first_prompt: 0,
            stop_tokens: None,
            suppressed_tokens: Vec::new(),
        }
    }

    /// Draws each token from the softmax of the logits over this; 0 takes the likeliest.
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Draws only among this many of the likeliest tokens.
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Draws only among the fewest of the likeliest tokens that together have this probability.
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// A prompt's draws depend on this and on its number in the batch.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Numbers the prompts of the batch from this, so that their draws do not depend on how a file is batched.
    pub fn first_prompt(self, first_prompt: u64) -> Self {
        Self { first_prompt, ..self }
    }

    /// Stops after one of these; by default the model's [`eos_tokens`](super::DecoderConfig::eos_tokens).
    pub fn stop_tokens(self, ids: impl IntoIterator<Item = u32>) -> Self {
        Self { stop_tokens: Some(ids.into_iter().collect()), ..self }
    }

    /// Never writes these.
    pub fn suppress_tokens(self, ids: impl IntoIterator<Item = u32>) -> Self {
        Self { suppressed_tokens: ids.into_iter().collect(), ..self }
    }

    /// Whether `id` is among the [`Self::stop_tokens`] that it was given.
    #[cfg(feature = "text")]
    pub(crate) fn stops_at(&self, id: u32) -> bool {
        self.stop_tokens.as_ref().is_some_and(|ids| ids.contains(&id))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let &Self { temperature, top_k, top_p, .. } = self;
        ensure_config!(
            temperature.is_finite() && temperature >= 0. && top_k > 0 && 0. < top_p && top_p <= 1.,
            "generation needs a temperature from 0, a top_k from 1 and a top_p in (0, 1], got {temperature}, \
             {top_k} and {top_p}"
        );
        ensure_config!(
            temperature > 0. || (top_k == usize::MAX && top_p == 1.),
            "top_k and top_p need a temperature above 0"
        );
        Ok(())
    }

    pub(super) fn choose(&self, logits: &[f32], rng: &mut Rng) -> Result<u32> {
        // Without an early exit the loop is vectorised.
        if logits.iter().fold(false, |any, logit| any | logit.is_nan()) {
            return Err(Error::Training("the model's logits are NaN, so it cannot write".into()));
        }
        let allowed = (0..).zip(logits).filter(|(id, _)| !self.suppressed_tokens.contains(id));
        let candidates = allowed.map(|(id, &weight)| Candidate { id, weight });
        let by_rank =
            |a: &Candidate, b: &Candidate| b.weight.total_cmp(&a.weight).then(a.id.cmp(&b.id));
        let best = candidates
            .clone()
            .reduce(|best, next| if next.weight > best.weight { next } else { best });
        let best = best.ok_or_else(|| Error::Config("every token is suppressed".into()))?;
        if self.temperature == 0. {
            return Ok(best.id);
        }
        let mut candidates: Vec<_> = candidates.collect();
        if self.top_k < candidates.len() {
            candidates.select_nth_unstable_by(self.top_k, by_rank);
            candidates.truncate(self.top_k);
        }
        // Sorting a whole vocabulary takes longer than a small model does.
        let is_limited = self.top_k < logits.len() || self.top_p < 1.;
        if is_limited {
            candidates.sort_unstable_by(by_rank);
        }
        for candidate in &mut candidates {
            candidate.weight = ((candidate.weight - best.weight) / self.temperature).exp();
        }
        if self.top_p < 1. {
            let total: f64 = candidates.iter().map(|candidate| f64::from(candidate.weight)).sum();
            let mut missing = f64::from(self.top_p) * total;
            candidates.retain(|candidate| {
                let is_needed = missing > 0.;
                missing -= f64::from(candidate.weight);
                is_needed
            });
        }
        Ok(candidates
            .choose_weighted(rng, |candidate| f64::from(candidate.weight))
            .map_err(Error::other)?
            .id)
    }
}
