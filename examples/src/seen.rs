//! Keeping what a model has been trained on out of its scores.

use std::path::Path;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{FileSet, Seen};
use candle_lightning::ensure_config;
use candle_lightning::prelude::*;
use serde::Deserialize;
use serde_json::Value;

/// The data that is to be split.
pub(crate) struct Source<'a> {
    /// Of the `data` section.
    pub key: &'static str,
    pub place: Option<Place<'a>>,
    pub val_fraction: f64,
}

#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    Folder(&'a Path),
    Files(&'a FileSet),
}

impl Place<'_> {
    fn name(&self) -> &Path {
        match self {
            Self::Folder(path) => path,
            Self::Files(files) => files.name(),
        }
    }

    /// Whether it has data of the place that a checkpoint has `saved`.
    fn overlaps(self, saved: &Value) -> bool {
        let Ok(saved) = FileSet::deserialize(saved) else { return false };
        match self {
            Self::Folder(path) => {
                path.canonicalize().is_ok_and(|real| saved.name().canonicalize().ok() == Some(real))
            }
            Self::Files(files) => saved.may_overlap(files),
        }
    }
}

/// What the model of this `invocation` has been trained on. Without a checkpoint or weights, it is `pretrained`.
pub(crate) fn recall(
    invocation: Invocation,
    pretrained: Option<&Path>,
    source: Source,
) -> Result<Seen> {
    let seen = invocation.seen(pretrained.filter(|pretrained| pretrained.exists()))?;
    // A checkpoint may have left its run's folder, and then knows only the name of its data.
    if let (true, Some(then), Some(place)) = (seen.is_empty(), invocation.trained_on, source.place)
    {
        let (is_same_data, path) = (place.overlaps(&then[source.key]), place.name());
        let scores_more = invocation.command == Command::Test
            || (invocation.command == Command::Validate
                && then["val_fraction"] != source.val_fraction);
        ensure_config!(
            !(is_same_data && scores_more),
            "the model is trained on {path:?}, and its run's record of which samples those were is not there; \
             give other data, or `validate` with the run's data.val_fraction of {}",
            then["val_fraction"]
        );
    }
    Ok(seen)
}

/// The hashes of a dataset that is made from an image folder.
pub(crate) fn file_hashes(pictures: &impl Dataset) -> Result<Vec<u64>> {
    Ok(pictures.sample_hashes()?.expect("an image folder knows its files"))
}
