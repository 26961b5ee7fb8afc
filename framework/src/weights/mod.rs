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

use std::path::PathBuf;

pub use export::Export;
pub use pretrained::Pretrained;

use crate::checkpoint::Tensors;
use crate::nn::{ParamStore, lora};
use crate::optim::{check_patterns, matches_name};
use crate::strategy::Instances;
use crate::{LightningModule, Model, Result, console, ensure_config};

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

    pub(crate) fn has_fresh_layers(&self) -> bool {
        !self.fresh.is_empty()
    }

    fn read(&self) -> Result<Tensors> {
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

    /// Only the first of the `instances` reads them.
    pub(crate) fn load<M: LightningModule>(
        &self,
        hparams: &M::Config,
        store: ParamStore,
        instances: &Instances,
    ) -> Result<Model<M>> {
        let tensors = if instances.is_first() { self.read()? } else { Tensors::new() };
        let (model, mut report) = Model::<M>::with_weights(
            hparams,
            store,
            instances.tensors_from_first(tensors)?,
            &self.source,
        )?;
        check_patterns(&self.fresh, &model.store.parameters())?;
        report.missing.retain(|name| !matches_name(&self.fresh, name) && !lora::is_adapter(name));
        report.require_exact(&self.source)?;
        if instances.is_first()
            && !self.has_fresh_layers()
            && !model.class_names().is_empty()
            && Pretrained::open(&self.source)?
                .class_names()?
                .is_some_and(|names| names != model.class_names())
        {
            console::warn(format_args!(
                "{:?} was trained for other classes; to start its head anew, name that in fresh_layers",
                self.source
            ));
        }
        Ok(model)
    }
}
