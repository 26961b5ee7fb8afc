//! Finding published weights by their hash, wherever they now are.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::contents::Contents;
use crate::checkpoint::FrozenReference;
use crate::resources::{Resources, resource};
use crate::{Error, Result, json};

/// Where the configuration points to, and so where weights that have moved may be.
///
/// It is a resource, since a module's own code opens models and has no argument for it.
#[derive(Clone, Default)]
pub(crate) struct Places(Vec<PathBuf>);

impl Places {
    /// The files and folders that a section of the configuration names.
    pub fn named_in(section: &Value) -> Self {
        let paths = json::texts(section).into_iter().map(|(_, text)| PathBuf::from(text));
        Self(paths.filter(|path| path.exists()).collect())
    }

    pub fn and(mut self, place: Option<impl Into<PathBuf>>) -> Self {
        self.0.extend(place.map(Into::into));
        self
    }

    /// Runs `job` with these at hand, besides those that are already.
    pub fn provide<R>(mut self, job: impl FnOnce() -> R) -> R {
        if self.0.is_empty() {
            return job();
        }
        self.0.extend(Self::current().0);
        Resources::new().with(Arc::new(self)).provide(job)
    }

    fn current() -> Self {
        resource::<Self>().map(Arc::unwrap_or_clone).unwrap_or_default()
    }
}

/// The tensors that the checkpoint or adapter at `referrer` refers to, or else why they are not where
/// they were. `open` gives all the published tensors of a place.
pub(super) fn find(
    reference: &FrozenReference,
    referrer: &Path,
    open: impl Fn(&Path) -> Result<Contents>,
) -> Result<Contents, String> {
    let mut problem = "is gone".to_owned();
    for place in candidates(&reference.source, referrer) {
        match select(reference, open(&place)) {
            Ok(found) => return Ok(found),
            Err(why) if place == reference.source => problem = why,
            Err(_) => {}
        }
    }
    Err(format!(
        "{:?}, which {problem}; put the original back there, or name its new place where the model's configuration named it, as in `--weights=ADAPTER --model.pretrained=BASE`",
        reference.source
    ))
}

/// What is on this machine comes first, so that nothing is downloaded needlessly.
fn candidates(source: &Path, referrer: &Path) -> Vec<PathBuf> {
    let given = Places::current().0;
    // A project may have moved as a whole, or be used from another working directory.
    let referrer = std::path::absolute(referrer).unwrap_or_default();
    let parts: Vec<_> = source.components().collect();
    let tails: Vec<PathBuf> =
        (0..parts.len()).map(|first| parts[first..].iter().collect()).collect();
    let nearby = referrer.ancestors().flat_map(|folder| tails.iter().map(|tail| folder.join(tail)));
    let local = given.iter().cloned().chain([source.to_owned()]).chain(nearby);
    let mut local: Vec<_> = local.filter(|path| path.is_file() || path.is_dir()).collect();
    let mut seen = std::collections::BTreeSet::new();
    local.retain(|path| seen.insert(path.canonicalize().ok()) || path == source);

    // A reference to the hub names its commit. Without one, it is a folder that is gone.
    let on_hub = Some(source.to_owned()).filter(|source| source.to_string_lossy().contains('@'));
    let remote = on_hub.into_iter().chain(given.into_iter().filter(|place| place != source));
    local.into_iter().chain(remote.filter(|place| !place.exists())).collect()
}

fn select(reference: &FrozenReference, all: Result<Contents>) -> Result<Contents, String> {
    let gone = |error: Error| format!("is gone or unreadable ({error})");
    let all = all.map_err(gone)?;
    let mut tensors = BTreeMap::new();
    for (name, in_source) in &reference.names {
        let offer =
            all.tensors.get(in_source).ok_or(format!("has changed, and lacks {in_source}"))?;
        tensors.insert(name.clone(), offer.clone());
    }
    let found = all.with_only(tensors);
    if found.hash().map_err(gone)? == reference.hash {
        Ok(found)
    } else {
        Err("has changed".into())
    }
}
