//! Weights that come from elsewhere, and weights that go elsewhere.
//!
//! ```
//! use candle_lightning::weights::Weights;
//!
//! // What a module's `pretrained` returns: a backbone under a new name, and a new head.
//! let weights = Weights::new("timm/resnet18.a1_in1k").rename("", "backbone.").unused(["backbone.fc"]).fresh(["head"]);
//! ```

mod export;
#[cfg(feature = "hub")]
mod hub;
mod pretrained;

use std::path::{Path, PathBuf};

pub use export::Export;
pub use pretrained::Pretrained;

use crate::optim::matches_name;
use crate::tensors::Tensors;
use crate::{Result, ensure_config};

/// The weights to start from, and how their names become the model's. All names must then match,
/// but for those declared [fresh](Self::fresh) or [unused](Self::unused).
#[derive(Clone, Debug)]
#[must_use]
pub struct Weights {
    source: PathBuf,
    renames: Vec<(String, String)>,
    fresh: Vec<String>,
    unused: Vec<String>,
}

impl Weights {
    /// Those of a [`Pretrained`]: a file, a folder or a hub id.
    pub fn new(source: impl Into<PathBuf>) -> Self {
        Self { source: source.into(), renames: Vec::new(), fresh: Vec::new(), unused: Vec::new() }
    }

    /// Replaces this `prefix` of names. The first rule that fits a name is the one applied to it.
    pub fn rename(mut self, prefix: impl Into<String>, replacement: impl Into<String>) -> Self {
        self.renames.push((prefix.into(), replacement.into()));
        self
    }

    /// The [layers](crate::optim::ParamGroup::named) that keep their initial values, such as a new head.
    pub fn fresh(mut self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.fresh.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// The layers of the source, after renaming, that the model does not have.
    pub fn unused(mut self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.unused.extend(patterns.into_iter().map(Into::into));
        self
    }

    pub(crate) fn source(&self) -> &Path {
        &self.source
    }

    pub(crate) fn fresh_layers(&self) -> &[String] {
        &self.fresh
    }

    /// The tensors that the model is to take, under its names.
    pub(crate) fn read(&self) -> Result<Tensors> {
        let mut tensors = Tensors::new();
        for (name, tensor) in Pretrained::open(&self.source)?.tensors()? {
            let rename = |(prefix, replacement): &(String, String)| {
                Some(format!("{replacement}{}", name.strip_prefix(prefix)?))
            };
            let name = self.renames.iter().find_map(rename).unwrap_or(name);
            ensure_config!(
                !tensors.contains_key(&name),
                "after renaming, two tensors of {:?} are called {name:?}",
                self.source
            );
            if !matches_name(&self.fresh, &name) && !matches_name(&self.unused, &name) {
                tensors.insert(name, tensor);
            }
        }
        Ok(tensors)
    }
}
