//! Letting a decoder write.

use candle_lightning::ensure_config;
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;
use rand::seq::IndexedRandom;

use super::{Cache, Decoder};
use crate::Tokens;

/// How to continue prompts. By default the likeliest token is taken.
#[derive(Clone, Debug)]
#[must_use]
pub struct Generation {
    max_new_tokens: usize,
    temperature: f32,
    top_k: usize,
    top_p: f32,
    seed: u64,
    first_prompt: u64,
    stop_tokens: Option<Vec<u32>>,
    suppressed_tokens: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Candidate {
    id: u32,
    weight: f32,
}

/// One prompt's progress.
struct Writer {
    written: Vec<u32>,
    /// How many tokens it may write.
    room: usize,
    has_stopped: bool,
    rng: Rng,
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

    fn choose(&self, logits: &[f32], rng: &mut Rng) -> Result<u32> {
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
        candidates.sort_unstable_by(by_rank);
        candidates.truncate(self.top_k);
        for candidate in &mut candidates {
            candidate.weight = ((candidate.weight - best.weight) / self.temperature).exp();
        }
        let total: f64 = candidates.iter().map(|candidate| f64::from(candidate.weight)).sum();
        let mut missing = f64::from(self.top_p) * total;
        candidates.retain(|candidate| {
            let is_needed = missing > 0.;
            missing -= f64::from(candidate.weight);
            is_needed
        });
        Ok(candidates.choose_weighted(rng, |candidate| candidate.weight).map_err(Error::other)?.id)
    }
}

impl Writer {
    fn is_done(&self) -> bool {
        self.has_stopped || self.written.len() == self.room
    }
}

/// Rows that end together, with padding before the shorter ones.
fn aligned_right(rows: &[&[u32]]) -> Result<Tokens> {
    let longest = rows.iter().map(|row| row.len()).max().unwrap_or(0);
    let mut ids = Vec::new();
    let mut segments = Vec::new();
    for row in rows {
        let padding = vec![0; longest - row.len()];
        ids.push([&padding, *row].concat());
        segments.push([padding, vec![1; row.len()]].concat());
    }
    let tokens = Tokens::new(&Tensor::new(ids, &Device::Cpu)?);
    Ok(tokens.with_segments(&Tensor::new(segments, &Device::Cpu)?))
}

impl Decoder {
    /// The tokens that the model writes after each of the `prompts`, with the one that stopped it.
    pub fn generate(
        &self,
        prompts: &[impl AsRef<[u32]>],
        generation: &Generation,
    ) -> Result<Vec<Vec<u32>>> {
        let written = self.generate_unless(prompts, generation, || false)?;
        Ok(written.expect("nothing calls it off"))
    }

    /// [`Self::generate`] that asks `is_called_off` before each token, and then gives `None`. In a hook, pass
    /// `|| run.is_stopping()`, so that a signal need not wait for a long text.
    pub fn generate_unless(
        &self,
        prompts: &[impl AsRef<[u32]>],
        generation: &Generation,
        is_called_off: impl Fn() -> bool,
    ) -> Result<Option<Vec<Vec<u32>>>> {
        generation.check()?;
        let prompts: Vec<_> = prompts.iter().map(AsRef::as_ref).collect();
        let stop_tokens = generation.stop_tokens.clone().unwrap_or(self.config().eos_tokens());
        let positions = self.config().max_positions();
        let mut writers = Vec::new();
        for (number, prompt) in (generation.first_prompt..).zip(&prompts) {
            ensure_config!(
                (1..=positions).contains(&prompt.len()),
                "prompt {number} has {} tokens, but the model takes from 1 to {positions}",
                prompt.len()
            );
            writers.push(Writer {
                written: Vec::new(),
                room: generation.max_new_tokens.min(positions + 1 - prompt.len()),
                has_stopped: false,
                rng: Rng::keyed(generation.seed, "generate", [number, 0]),
            });
        }
        let mut cache = Cache::default();
        let mut is_first = true;
        while !writers.iter().all(Writer::is_done) {
            if is_called_off() {
                return Ok(None);
            }
            let latest = writers.iter().map(|writer| match writer.written.last() {
                Some(last) if !writer.is_done() => std::slice::from_ref(last),
                _ => &[],
            });
            let rows = if is_first { prompts.clone() } else { latest.collect() };
            let logits = self.next_logits(&aligned_right(&rows)?, &mut cache)?;
            for (writer, logits) in writers.iter_mut().zip(logits) {
                if !writer.is_done() {
                    let id = generation.choose(&logits, &mut writer.rng)?;
                    writer.written.push(id);
                    writer.has_stopped = stop_tokens.contains(&id);
                }
            }
            is_first = false;
        }
        Ok(Some(writers.into_iter().map(|writer| writer.written).collect()))
    }

    fn next_logits(&self, tokens: &Tokens, cache: &mut Cache) -> Result<Vec<Vec<f32>>> {
        let hidden = self.hidden_after(tokens, cache)?;
        let last = hidden.narrow(1, hidden.dim(1)? - 1, 1)?.squeeze(1)?;
        let logits = nn::context::no_grad(|| last.apply(self.head()))?;
        Ok(logits.to_dtype(DType::F32)?.to_vec2()?)
    }
}
