//! The samples that the model writes.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use candle_lightning::Result;
use candle_lightning::weights::Pretrained;

use crate::config;
use crate::decoder::{Decoder, DecoderConfig, Generation};
use crate::folder::{GENERATION_FILE, json_if_any};
use crate::text::{Formatter, ModelFiles};

/// A prompt, and how to continue it.
#[derive(Debug)]
pub(super) struct Writer {
    pub files: Arc<ModelFiles>,
    pub formatter: Formatter,
    /// None means that nothing is to be written.
    pub prompt: Option<Vec<u32>>,
    pub generation: Generation,
}

impl Writer {
    pub fn write(
        &self,
        decoder: &Decoder,
        prompt: &[u32],
        is_called_off: impl Fn() -> bool,
    ) -> Result<Option<Vec<u32>>> {
        let written = decoder.generate_unless(&[prompt], &self.generation, is_called_off)?;
        Ok(written.map(|mut rows| rows.remove(0)))
    }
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
