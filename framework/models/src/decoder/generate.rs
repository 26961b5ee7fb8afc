//! Letting a decoder write.

use candle_lightning::ensure_config;
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;

use super::{Cache, Decoder, Generation};
use crate::Tokens;

/// One prompt's progress.
struct Writer {
    /// The prompt, and what has been written after it.
    text: Vec<u32>,
    /// The most tokens that it may come to have.
    limit: usize,
    has_stopped: bool,
    rng: Rng,
    /// Its row in the cache.
    row: usize,
}

impl Writer {
    fn is_done(&self) -> bool {
        self.has_stopped || self.text.len() == self.limit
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
    /// The tokens that the model writes after each of the `prompts`, with the one that stopped it. Equal prompts that follow
    /// each other are read once.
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
                text: prompt.to_vec(),
                limit: prompt.len().saturating_add(generation.max_new_tokens).min(positions + 1),
                row: 0,
                has_stopped: false,
                rng: Rng::keyed(generation.seed, "generate", [number, 0]),
            });
        }
        let mut cache = Cache::default();
        // Whether the cache is of long texts, if it holds any.
        let mut is_cache_long = None;
        loop {
            let mut active = Vec::from_iter(writers.iter_mut().filter(|writer| !writer.is_done()));
            let Some(longest) = active.iter().map(|writer| writer.text.len()).max() else { break };
            if is_called_off() {
                return Ok(None);
            }
            let is_long = self.config().is_long(longest);
            let logits = match is_cache_long.replace(is_long) == Some(is_long) {
                true => self.read_latest(&mut active, &mut cache)?,
                false => self.read_all(&mut active, &mut cache)?,
            };
            for writer in active {
                let id = generation.choose(&logits[writer.row], &mut writer.rng)?;
                writer.text.push(id);
                writer.has_stopped = stop_tokens.contains(&id);
            }
        }
        let written = writers
            .into_iter()
            .zip(prompts)
            .map(|(mut writer, prompt)| writer.text.split_off(prompt.len()));
        Ok(Some(written.collect()))
    }

    /// Fills the `cache` anew, with one row for writers that have the same text. Returns the logits of each row.
    fn read_all(&self, writers: &mut [&mut Writer], cache: &mut Cache) -> Result<Vec<Vec<f32>>> {
        let mut texts: Vec<&[u32]> = Vec::new();
        for Writer { text, row, .. } in writers.iter_mut().map(|writer| &mut **writer) {
            if texts.last() != Some(&&text[..]) {
                texts.push(text);
            }
            *row = texts.len() - 1;
        }
        *cache = Cache::default();
        self.next_logits(&aligned_right(&texts)?, cache)
    }

    /// Gives each of the `writers` a row of its own, and adds its latest token to that.
    fn read_latest(&self, writers: &mut [&mut Writer], cache: &mut Cache) -> Result<Vec<Vec<f32>>> {
        let rows = writers
            .iter_mut()
            .enumerate()
            .map(|(row, writer)| std::mem::replace(&mut writer.row, row));
        cache.select(&rows.collect::<Vec<_>>())?;
        let latest = writers.iter().map(|writer| &writer.text[writer.text.len() - 1..]);
        self.next_logits(&aligned_right(&latest.collect::<Vec<_>>())?, cache)
    }

    fn next_logits(&self, tokens: &Tokens, cache: &mut Cache) -> Result<Vec<Vec<f32>>> {
        let hidden = self.hidden_after(tokens, cache)?;
        let last = hidden.narrow(1, hidden.dim(1)? - 1, 1)?.squeeze(1)?;
        let logits = nn::context::no_grad(|| last.apply(self.head()))?;
        Ok(logits.to_dtype(DType::F32)?.to_vec2()?)
    }
}
