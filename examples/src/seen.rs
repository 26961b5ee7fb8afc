//! Keeping what a model has been trained on out of its scores.

use std::path::Path;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::Seen;
use candle_lightning::ensure_config;
use candle_lightning::prelude::*;

/// The data that is to be split.
pub(crate) struct Source<'a> {
    /// Of the `data` section.
    pub key: &'static str,
    pub path: Option<&'a Path>,
    pub val_fraction: f64,
}

/// What the model of this `invocation` has been trained on. Without a checkpoint or weights, it is `pretrained`.
pub(crate) fn recall(
    invocation: Invocation,
    pretrained: Option<&Path>,
    source: Source,
) -> Result<Seen> {
    let seen = invocation.seen(pretrained.filter(|pretrained| pretrained.exists()))?;
    // A checkpoint may have left its run's folder, and then knows only the name of its data.
    if let (true, Some(then), Some(path)) = (seen.is_empty(), invocation.trained_on, source.path) {
        let real = |path: &Path| path.canonicalize().ok();
        let is_same_data = then[source.key]
            .as_str()
            .and_then(|then| real(then.as_ref()))
            .is_some_and(|then| Some(then) == real(path));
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
