//! Which samples a command trains on, and which it scores.

use std::path::Path;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::console;
use candle_lightning::data::{FileSet, Seen};
use candle_lightning::prelude::*;
use serde_json::Value;

use crate::text::{Corpus, Division, Inputs, Sample};

/// The tokens of a plain text that a sample starts from.
const OPENING: usize = 16;

#[derive(Debug)]
pub(super) struct Samples {
    pub train: Corpus,
    /// Those to validate or to test on; maybe none.
    pub scored: Corpus,
}

/// The keys of the `data` section that divide the samples.
pub(super) struct Split<'a> {
    pub file: Option<&'a FileSet>,
    pub val_file: Option<&'a FileSet>,
    pub val_fraction: f64,
    /// As [`Division`] takes them.
    pub settings: Value,
}

impl Split<'_> {
    /// The samples that `read` finds in the files, and what the model will have been trained on.
    pub fn samples(
        &self,
        read: impl Fn(&FileSet) -> Result<(Corpus, Inputs)>,
        pretrained: Option<&Path>,
        invocation: Invocation,
    ) -> Result<(Samples, Seen)> {
        let val_file = self.val_file.filter(|_| invocation.command != Command::Test);
        let is_needed = val_file.is_none() || invocation.command == Command::Fit;
        let (mut samples, seen) = match self.file.filter(|_| is_needed) {
            Some(file) => self.divide(file, read(file)?, pretrained, invocation)?,
            None => {
                let none = Corpus::new([])?;
                (Samples { train: none.clone(), scored: none }, invocation.seen(pretrained)?)
            }
        };
        if let Some(file) = val_file {
            let (corpus, inputs) = read(file)?;
            warn_of_overlap(file, &inputs, &seen);
            samples.scored = corpus;
        }
        Ok((samples, seen))
    }

    fn divide(
        &self,
        file: &FileSet,
        (corpus, inputs): (Corpus, Inputs),
        pretrained: Option<&Path>,
        invocation: Invocation,
    ) -> Result<(Samples, Seen)> {
        let held_out = &self.held_out(&corpus)?;
        let division =
            Division { files: file, inputs: &inputs, held_out, settings: &self.settings };
        let roles = division.roles(pretrained, invocation)?;
        let scored = if invocation.command == Command::Test { &roles.test } else { &roles.val };
        Ok((
            Samples { train: corpus.select(&roles.train), scored: corpus.select(scored) },
            roles.seen,
        ))
    }

    /// Equal samples stay together, so a single one is all for training however often it occurs.
    fn held_out(&self, corpus: &Corpus) -> Result<Vec<usize>> {
        let hashes = corpus.sample_hashes()?.unwrap_or_default();
        if self.val_file.is_some()
            || self.val_fraction == 0.
            || hashes.iter().all(|&hash| hash == hashes[0])
        {
            return Ok(Vec::new());
        }
        let (_, val) = corpus.clone().split(self.val_fraction, 0)?;
        Ok(val.indices().into())
    }
}

/// The user has chosen these rows, and may want the loss on training data.
fn warn_of_overlap(file: &FileSet, inputs: &Inputs, seen: &Seen) {
    let trained = seen.among(inputs.hashes());
    let count = inputs.hashes().iter().filter(|hash| trained.contains(hash)).count();
    if count > 0 {
        console::warn_on_first_rank(format_args!(
            "the model is trained on {count} of the {} samples of {:?}; as data.val_file, they count all the same",
            inputs.hashes().len(),
            file.name()
        ));
    }
}

impl Samples {
    /// The question or the first tokens of a sample, if possible of one that is not trained on.
    pub fn opening(&self) -> Result<Vec<u32>> {
        let corpus = if self.scored.is_empty() { &self.train } else { &self.scored };
        let Sample { ids, counts } = corpus.row(0)?.remove(0);
        // A start token does not count either, but is no question.
        let question = counts.iter().take_while(|&&counts| !counts).count();
        let len = if question > 1 { question } else { OPENING.min(ids.len() / 2) };
        Ok(ids[..len].to_vec())
    }
}
