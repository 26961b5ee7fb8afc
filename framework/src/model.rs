//! A module together with its weights.

use std::collections::HashSet;
use std::fmt;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use crate::checkpoint::{self, Checkpoint, Tensors};
use crate::error::catch;
use crate::json::{self, abridged};
use crate::nn::ParamStore;
use crate::{Error, LightningModule, Result};

/// A built module and the store of its weights. It dereferences to the module.
pub struct Model<M> {
    pub(crate) module: Arc<M>,
    pub(crate) store: ParamStore,
    pub(crate) hparams: Value,
}

/// The names that a model and a file of weights do not share.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct LoadReport {
    /// In the model but not in the file: these keep their initial values.
    pub missing: Vec<String>,
    /// In the file but not in the model. PyTorch's `num_batches_tracked` is not counted.
    pub unexpected: Vec<String>,
}

impl LoadReport {
    /// Whether the names are the same.
    pub fn is_exact(&self) -> bool {
        self.missing.is_empty() && self.unexpected.is_empty()
    }

    pub(crate) fn require_exact(&self, path: &Path) -> Result<()> {
        if self.is_exact() {
            Ok(())
        } else {
            Err(Error::checkpoint(path, format!("it does not fit the model: {self}")))
        }
    }
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "missing [{}], unexpected [{}]",
            abridged(&self.missing, ", "),
            abridged(&self.unexpected, ", ")
        )
    }
}

/// The weights in a safetensors file or a checkpoint.
pub(crate) fn read_weights(path: &Path) -> Result<Tensors> {
    let (header, mut tensors) = checkpoint::file::read(path)?;
    Ok(if header.is_some() {
        checkpoint::take_group(&mut tensors, checkpoint::WEIGHTS)
    } else {
        tensors
    })
}

impl<M: LightningModule> Model<M> {
    /// An untrained model, with the weights that a Trainer starts from under this `seed`.
    pub fn new(config: &M::Config, seed: u64) -> Result<Self> {
        Self::build(config, ParamStore::new(seed))
    }

    /// The model in a checkpoint, built from the hyperparameters saved with it.
    pub fn load_from_checkpoint(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_checkpoint(Checkpoint::read(path)?, ParamStore::new(0))
    }

    /// A model with the weights in a safetensors file or a checkpoint, in any float type. Names
    /// that do not match are reported; a shape that does not is an error.
    pub fn load_weights(config: &M::Config, path: impl AsRef<Path>) -> Result<(Self, LoadReport)> {
        Self::with_weights(config, ParamStore::new(0), read_weights(path.as_ref())?, path.as_ref())
    }

    pub(crate) fn from_checkpoint(
        Checkpoint { path, header, mut tensors }: Checkpoint,
        store: ParamStore,
    ) -> Result<Self> {
        let config = json::from_value(&header.config["model"]).map_err(|error| {
            Error::checkpoint(&path, format!("its hyperparameters are another module's: {error}"))
        })?;
        let (model, report) = Self::with_weights(
            &config,
            store,
            checkpoint::take_group(&mut tensors, checkpoint::WEIGHTS),
            &path,
        )?;
        report.require_exact(&path).map(|()| model)
    }

    pub(crate) fn with_weights(
        config: &M::Config,
        store: ParamStore,
        weights: Tensors,
        path: &Path,
    ) -> Result<(Self, LoadReport)> {
        let offered: Vec<_> = weights.keys().cloned().collect();
        let model = Self::build(config, store.with_pretrained(weights.into_iter().collect()))
            .map_err(|error| {
                if matches!(error, Error::Candle(_)) {
                    Error::checkpoint(path, error)
                } else {
                    error
                }
            })?;
        let wanted: Vec<_> =
            model.store.named_tensors().into_iter().map(|(name, _)| name).collect();
        let only_in = |these: &[String], those: &[String]| {
            let those: HashSet<_> = those.iter().collect();
            these
                .iter()
                .filter(|name| !those.contains(name) && !name.ends_with("num_batches_tracked"))
                .cloned()
                .collect()
        };
        let report = LoadReport {
            missing: only_in(&wanted, &offered),
            unexpected: only_in(&offered, &wanted),
        };
        Ok((model, report))
    }

    pub(crate) fn build(config: &M::Config, store: ParamStore) -> Result<Self> {
        let module = Arc::new(store.build(|vb| catch(|| M::new(config, vb)))?);
        Ok(Self { module, store, hparams: json::to_value(config)? })
    }

    /// The parameters and buffers.
    pub fn store(&self) -> &ParamStore {
        &self.store
    }

    /// Writes the parameters and buffers to a safetensors file, under PyTorch's names.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        checkpoint::file::write(path.as_ref(), None, &weights_of(&self.store))
    }
}

/// The parameters and the first replica's buffers, not copied.
pub(crate) fn weights_of(store: &ParamStore) -> Tensors {
    store.named_tensors().into_iter().map(|(name, var)| (name, var.detach())).collect()
}

impl<M> Deref for Model<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.module
    }
}

impl<M> fmt::Debug for Model<M> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", crate::module::name_of::<M>(), self.hparams)
    }
}
