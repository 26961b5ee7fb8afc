//! The samples and the answers that the model writes.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use candle_lightning::data::Completion;
use candle_lightning::prelude::*;
use candle_lightning::weights::Pretrained;

use crate::config;
use crate::decoder::{Decoder, DecoderConfig, Generation};
use crate::folder::{GENERATION_FILE, json_if_any};
use crate::text::{Formatter, ModelFiles, TokenBatch};

/// Fills a row of predictions after its last token.
const PADDING: u32 = u32::MAX;

/// How the model is to write.
#[derive(Debug)]
pub(super) struct Writer {
    pub files: Arc<ModelFiles>,
    pub formatter: Formatter,
    /// What a sample answers during training, if there is to be one.
    pub sample_prompt: Option<Vec<u32>>,
    pub generation: Generation,
    /// Of `predict`.
    pub batch_size: usize,
    /// The tokens in a row of predictions. A single prompt needs no padding.
    pub width: Option<usize>,
}

impl Writer {
    /// A row of tokens for each prompt of the `batch`. The draws for a prompt depend on the seed and on its place in
    /// the file, and so not on the batch size.
    pub fn answer(&self, decoder: &Decoder, batch: &TokenBatch, step: &Step) -> Result<Tensor> {
        let first = step.batch_idx() * self.batch_size;
        let generation = self.generation.clone().seed(step.seed()).first_prompt(first as u64);
        let mut rows = decoder.generate(&batch.prompts()?, &generation)?;
        if let Some(width) = self.width {
            rows.iter_mut().for_each(|row| row.resize(width, PADDING));
        }
        Ok(Tensor::new(rows, &Device::Cpu)?)
    }

    /// The texts of the rows that [`Self::answer`] gave.
    pub fn completions(&self, rows: &Tensor) -> Result<Vec<Completion>> {
        let without_padding =
            |row: Vec<u32>| Vec::from_iter(row.into_iter().filter(|&id| id != PADDING));
        rows.to_vec2()?.into_iter().map(|row| self.completion(&without_padding(row))).collect()
    }

    pub fn completion(&self, written: &[u32]) -> Result<Completion> {
        completion(&self.formatter, written, |id| self.generation.stops_at(id))
    }
}

/// Special tokens stay in the text, since they may mark reasoning or a call, but the one that ends it does not.
pub(super) fn completion(
    formatter: &Formatter,
    written: &[u32],
    is_stop: impl Fn(u32) -> bool,
) -> Result<Completion> {
    let has_stopped = written.last().is_some_and(|&last| is_stop(last));
    let text = formatter.decode_all(&written[..written.len() - usize::from(has_stopped)])?;
    Ok(Completion { text, has_stopped })
}

/// The tokens that the model was published to stop at, and those that it is trained to.
pub(super) fn stop_tokens(
    source: &Path,
    architecture: &DecoderConfig,
    formatter: &Formatter,
) -> Result<BTreeSet<u32>> {
    let settings = json_if_any(&Pretrained::open(source)?, GENERATION_FILE)?;
    let mut tokens = BTreeSet::from_iter(config::token_ids(&settings["eos_token_id"]));
    if tokens.is_empty() && formatter.end_of_text().is_none() {
        tokens.extend(architecture.eos_tokens());
    }
    tokens.extend(formatter.end_of_text());
    tokens.extend(formatter.end_of_turn());
    Ok(tokens)
}
