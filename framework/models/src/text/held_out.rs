//! Which samples of a file may score a model.

use std::collections::HashSet;
use std::path::Path;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{FileSet, Seen};
use candle_lightning::weights::Pretrained;
use candle_lightning::{Result, console, ensure_config};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A block of a text is also known by some of its passages of this many tokens, since an edit shifts all later blocks.
const PASSAGE_TOKENS: usize = 16;
/// One passage in this many is kept. They are chosen by their hashes, and so wherever they stand.
const PASSAGE_SPACING: u64 = 32;
/// A block has been trained on if more than this share of its passages has.
const TRAINED_SHARE: f64 = 0.25;

/// What a file's samples are known by, from one run to the next.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inputs {
    hashes: Vec<u64>,
    /// Of the plain text that they are parts of, if they are.
    text_hash: Option<u64>,
    /// Those of each block, if they are blocks.
    passages: Vec<Vec<u64>>,
}

impl Inputs {
    /// Rows with these [hashes](Seen::hash_of).
    pub fn rows(hashes: Vec<u64>) -> Self {
        Self { hashes, text_hash: None, passages: Vec::new() }
    }

    /// Lines of a `text`, which another run may cut up in another way.
    pub fn lines(text: &str, hashes: Vec<u64>) -> Self {
        Self { text_hash: Some(Seen::hash_of(text)), ..Self::rows(hashes) }
    }

    /// Blocks of the tokens of a `text`.
    pub fn blocks<'a>(text: &str, blocks: impl Iterator<Item = &'a [u32]> + Clone) -> Self {
        let passages_of = |block: &[u32]| {
            let all = block.windows(PASSAGE_TOKENS).map(Seen::hash_of);
            all.filter(|hash| hash % PASSAGE_SPACING == 0).collect()
        };
        Self {
            passages: blocks.clone().map(passages_of).collect(),
            ..Self::lines(text, blocks.map(Seen::hash_of).collect())
        }
    }

    /// One for each sample.
    pub fn hashes(&self) -> &[u64] {
        &self.hashes
    }
}

/// How a run divides a file's samples.
#[derive(Clone, Copy, Debug)]
pub struct Division<'a> {
    /// The file, or several.
    pub files: &'a FileSet,
    /// Its samples.
    pub inputs: &'a Inputs,
    /// The indices of those that are not for training, in rising order.
    pub held_out: &'a [usize],
    /// The keys of the `data` section that decide this, with their values.
    pub settings: &'a Value,
}

/// The indices of the samples to train on, and of those that the model has not been trained on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Roles {
    /// For training.
    pub train: Vec<usize>,
    /// For validation; maybe none.
    pub val: Vec<usize>,
    /// For `test`.
    pub test: Vec<usize>,
    /// What the model has been trained on, for the run's folder and the export.
    pub seen: Seen,
}

impl Roles {
    /// For a command that reads no file. Its export still says what the model has been trained on.
    pub fn without_data(pretrained: Option<&Path>, invocation: Invocation) -> Result<Self> {
        Ok(Self { seen: invocation.seen(pretrained)?, ..Self::default() })
    }
}

impl Division<'_> {
    /// For a [`Link`](candle_lightning::cli::Link) whose model starts from the weights of `pretrained`. Samples
    /// that this run or an earlier one trains on never score the model, and it is an error if none is left.
    pub fn roles(&self, pretrained: Option<&Path>, invocation: Invocation) -> Result<Roles> {
        let hashes = &self.inputs.hashes;
        let all = 0..hashes.len();
        let train: Vec<_> =
            all.clone().filter(|index| self.held_out.binary_search(index).is_err()).collect();
        let mut seen = invocation.seen(pretrained)?;
        let is_scored = match invocation.command {
            Command::Test | Command::Validate => true,
            Command::Predict => false,
            _ => !self.held_out.is_empty(),
        };
        if seen.is_empty()
            && is_scored
            && let Some(saved) = invocation.trained_on
        {
            self.assume_trained(saved, &train, &mut seen)?;
        }
        if is_scored {
            self.check_same_parts(&seen)?;
            self.recognise_shifted_blocks(&mut seen);
        }
        if invocation.command == Command::Fit {
            self.add_to(&mut seen, &train);
        }
        let mut roles = Roles { train, val: self.held_out.into(), test: all.collect(), seen };
        if invocation.command == Command::Validate {
            if roles.seen.is_empty() && is_tuned_on_unknown_data(pretrained, invocation)? {
                console::info(format_args!(
                    "The export does not say what it is trained on, so only the held-out share of {:?} is scored.",
                    self.files.name()
                ));
            } else {
                roles.val = roles.test.clone();
            }
        }
        if is_scored {
            let scored =
                if invocation.command == Command::Test { &mut roles.test } else { &mut roles.val };
            *scored = roles.seen.unseen(hashes, std::mem::take(scored), self.files.name())?;
        }
        Ok(roles)
    }

    /// The hashes of a plain text, and of the way in which it is cut up.
    fn text_hashes(&self) -> Option<[u64; 2]> {
        self.inputs.text_hash.map(|text| [text, Seen::hash_of(&self.inputs.hashes)])
    }

    fn add_to(&self, seen: &mut Seen, train: &[usize]) {
        seen.add(&self.inputs.hashes, train);
        let passages = train.iter().filter_map(|&index| self.inputs.passages.get(index));
        seen.extend(passages.flatten().copied());
        for hash in self.text_hashes().into_iter().flatten() {
            seen.add(&[hash], &[0]);
        }
    }

    /// In a text that is not the one that was trained on, but has parts of it.
    fn recognise_shifted_blocks(&self, seen: &mut Seen) {
        if self.inputs.text_hash.is_some_and(|text| seen.contains(text)) {
            return;
        }
        let is_trained = |passages: &[u64]| {
            let known = passages.iter().filter(|&&passage| seen.contains(passage)).count();
            known as f64 > TRAINED_SHARE * passages.len() as f64
        };
        let blocks = self.inputs.hashes.iter().zip(&self.inputs.passages);
        let trained = blocks.filter(|(_, passages)| is_trained(passages)).map(|(&hash, _)| hash);
        seen.extend(Vec::from_iter(trained));
    }

    /// Blocks of another size have other hashes, and so would all pass for new.
    fn check_same_parts(&self, seen: &Seen) -> Result<()> {
        ensure_config!(
            self.text_hashes()
                .is_none_or(|[text, parts]| !seen.contains(text) || seen.contains(parts)),
            "the model is trained on {:?}, cut into other samples, so a score on it would mean nothing; give that \
             run's `data` keys, or another file",
            self.files.name()
        );
        Ok(())
    }

    /// A checkpoint may have no record of its samples, but it has the `saved` section that chose them.
    fn assume_trained(&self, saved: &Value, train: &[usize], seen: &mut Seen) -> Result<()> {
        let trained = FileSet::deserialize(&saved["file"]).ok();
        let Some(trained) = trained.filter(|trained| trained.may_overlap(self.files)) else {
            return Ok(());
        };
        let mut settings = self.settings.as_object().into_iter().flatten();
        // A set of several may have been another when it was split.
        let is_alike = settings.all(|(key, value)| saved[key] == *value)
            && saved["val_file"].is_null()
            && saved["file"].is_string()
            && (trained.name().is_file()
                || trained.name().file_name() == self.files.name().file_name())
            && self.files.paths()? == [self.files.name()];
        // Equal samples have not always been kept on one side.
        let hashes = &self.inputs.hashes;
        let has_repeats = HashSet::<_>::from_iter(hashes).len() < hashes.len();
        ensure_config!(
            !has_repeats,
            "the checkpoint is trained on {:?}, which has equal samples, and has no record of which; give \
             another file, or train on without a score with data.val_fraction=0",
            self.files.name()
        );
        ensure_config!(
            is_alike,
            "the checkpoint is trained on {:?}, and has no record of which samples; keep it in its run's folder, \
             give that run's `data` keys, or give another file",
            self.files.name()
        );
        self.add_to(seen, train);
        Ok(())
    }
}

/// Whether the model is one of our exports, and not a checkpoint or a published model.
fn is_tuned_on_unknown_data(pretrained: Option<&Path>, invocation: Invocation) -> Result<bool> {
    let Some(weights) = invocation.weights.or(pretrained).filter(|path| path.exists()) else {
        return Ok(false);
    };
    let is_export = || Pretrained::open(weights)?.recorded::<Value>("hparams");
    Ok(invocation.trained_on.is_none() && is_export()?.is_some())
}
