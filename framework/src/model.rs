//! A module together with its weights.

use std::any::TypeId;
use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::ops::Deref;
use std::path::Path;
use std::sync::Arc;

use candle_core::Device;
use serde_json::Value;

use crate::checkpoint::{self, Archive, Header};
use crate::distributed::Instances;
use crate::error::catch;
use crate::json::{self, abridged};
use crate::module::{AnyModule, LightningModule};
use crate::nn::ParamStore;
use crate::nn::internal::{Replicated, lora};
use crate::nn::sharding::Access;
use crate::optim::{check_patterns, matches_name};
use crate::resources::Resources;
use crate::tensors::{constants_of, hash_values, take_group, weights_of};
use crate::values::ExportAs;
use crate::weights::{
    Contents, Export, Places, Pretrained, Weights, classes_of, format_for, frozen_weights,
};
use crate::{Error, Result, ensure_config};

/// A built module and the store of its weights. It dereferences to the module.
pub struct Model<M> {
    pub(crate) module: Arc<M>,
    pub(crate) store: ParamStore,
    pub(crate) hparams: Value,
    /// The weights that it started from.
    pub(crate) origin: Option<Weights>,
    /// The layers whose LoRA adapters cannot be merged into their weights.
    pub(crate) unmergeable: BTreeSet<String>,
    /// Where its constants came from. Only the first instance knows.
    pub(crate) frozen: Contents,
    /// What it was built with, for building it on another device.
    pub(crate) resources: Resources,
    /// The processes that have its shards, or this one alone if it is whole.
    pub(crate) holders: Instances,
}

/// A model's weights, for another run to start from.
#[derive(Clone, Debug)]
pub(crate) struct Handover {
    contents: Contents,
    class_names: Vec<String>,
    /// Tells runs from different weights apart.
    pub hash: u64,
    /// What the model itself started from, if its successor is of the same module.
    pub origin: Option<Weights>,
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

impl<M: LightningModule> Model<M> {
    /// The model that a Trainer starts from under this `seed`, with any [pretrained](LightningModule::pretrained) weights.
    pub fn new(config: &M::Config, seed: u64) -> Result<Self> {
        match M::pretrained(config)? {
            Some(weights) => {
                Self::from_weights(config, &weights, ParamStore::new(seed), &Instances::default())
            }
            None => Self::build(config, ParamStore::new(seed), &Instances::default()),
        }
    }

    /// The model that was [exported](Self::export) there, built from the hyperparameters recorded with it.
    pub fn load(source: impl AsRef<Path>) -> Result<Self> {
        let source = source.as_ref();
        let foreign =
            || Error::checkpoint(source, "it was not exported from this module; use load_weights");
        let config = Pretrained::open(source)?.hparams::<M>()?.ok_or_else(foreign)?;
        let weights = Weights::in_place_of(source, || M::pretrained(&config))?;
        Self::from_weights(&config, &weights, ParamStore::new(0), &Instances::default())
    }

    /// The model in a checkpoint, built from the hyperparameters saved with it.
    pub fn load_from_checkpoint(path: impl AsRef<Path>) -> Result<Self> {
        let checkpoint = Archive::open(path.as_ref())?;
        let config = Self::read_hparams(&checkpoint.path, &checkpoint.header.config["model"])?;
        Self::from_checkpoint(&config, checkpoint, ParamStore::new(0), &Instances::default())
    }

    /// A model with the weights of a [`Pretrained`], in any float type. Names that do not match are
    /// reported; a shape that does not is an error.
    pub fn load_weights(
        config: &M::Config,
        source: impl AsRef<Path>,
    ) -> Result<(Self, LoadReport)> {
        let source = source.as_ref();
        let offered = Pretrained::open(source)?;
        let contents = Self::places_in(config)?.provide(|| offered.contents())?;
        let alone = Instances::default();
        let (model, report) =
            Self::with_weights(config, ParamStore::new(0), contents, source, &alone)?;
        model.check_classes(source, &report.missing, || model.classes_in(&offered))?;
        let origin = Weights::new(source).unused(&report.unexpected);
        Ok((Self { origin: Some(origin), ..model }, report))
    }

    /// The `hparams` of the checkpoint at `path`.
    pub(crate) fn read_hparams(path: &Path, hparams: &Value) -> Result<M::Config> {
        json::from_value(hparams).map_err(|error| {
            Error::checkpoint(path, format!("its hyperparameters are another module's: {error}"))
        })
    }

    /// Where weights that have moved may be, going by the hyperparameters.
    pub(crate) fn places_in(config: &M::Config) -> Result<Places> {
        Ok(Places::named_in(&json::to_value(config)?))
    }

    /// The constants of a checkpoint, which may now be where the module has its published weights.
    fn constants_in(config: &M::Config, saved: &mut Archive) -> Result<Contents> {
        // It is only one more place to look in, so it need not exist.
        let own = saved.header.frozen.as_ref().and_then(|_| M::pretrained(config).ok()?);
        let places = Self::places_in(config)?.and(own.as_ref().map(Weights::source));
        places.provide(|| frozen_weights(saved))
    }

    pub(crate) fn from_checkpoint(
        config: &M::Config,
        mut saved: Archive,
        store: ParamStore,
        instances: &Instances,
    ) -> Result<Self> {
        let trained = take_group(&mut saved.tensors, checkpoint::WEIGHTS);
        let contents = on_first(instances, || {
            Ok(Self::constants_in(config, &mut saved)?.with_trained(trained))
        })?;
        let (model, report) = Self::with_weights(config, store, contents, &saved.path, instances)?;
        model.fitting(&saved.path, &saved.header, report)
    }

    /// A model with the constants of a checkpoint, and parameters that are yet to be restored from it.
    pub(crate) fn for_resuming(
        config: &M::Config,
        saved: &mut Archive,
        store: ParamStore,
        instances: &Instances,
    ) -> Result<Self> {
        let contents = on_first(instances, || Self::constants_in(config, saved))?;
        let (model, report) = Self::with_weights(config, store, contents, &saved.path, instances)?;
        model.fitting(&saved.path, &saved.header, LoadReport { missing: Vec::new(), ..report })
    }

    /// The model, if it has the names and the classes of the checkpoint at `path`.
    fn fitting(self, path: &Path, saved: &Header, report: LoadReport) -> Result<Self> {
        report.require_exact(path)?;
        self.check_classes(path, &[], || Ok(classes_of(saved)))?;
        Ok(self)
    }

    pub(crate) fn from_weights(
        config: &M::Config,
        weights: &Weights,
        store: ParamStore,
        instances: &Instances,
    ) -> Result<Self> {
        let source = weights.source();
        Self::places_in(config)?.provide(|| {
            let contents = on_first(instances, || weights.contents())?;
            let (mut model, mut report) =
                Self::with_weights(config, store, contents, source, instances)?;
            model.origin = Some(weights.clone());
            let carried = instances.from_first(|| weights.carried_names())?;
            report.unexpected.retain(|name| !carried.contains(name));
            let trained_for =
                || instances.from_first(|| model.classes_in(&Pretrained::open(source)?));
            model.check_fit(weights, report, trained_for)?;
            Ok(model)
        })
    }

    /// `rules` say how the names of the `earlier` model become this one's.
    pub(crate) fn from_handover(
        config: &M::Config,
        earlier: &Handover,
        rules: &Weights,
        store: ParamStore,
        instances: &Instances,
    ) -> Result<Self> {
        let contents = on_first(instances, || rules.select(earlier.contents.clone()))?;
        let (model, report) =
            Self::with_weights(config, store, contents, rules.source(), instances)?;
        let trained_for =
            || Ok(Some(earlier.class_names.clone()).filter(|names| !names.is_empty()));
        model.check_fit(rules, report, trained_for)?;
        Ok(Self { origin: earlier.origin.clone(), ..model })
    }

    /// Its weights, for a module of type `Next` to start from.
    pub(crate) fn hand_over<Next: 'static>(&self) -> Result<Handover> {
        // Constants that have a source go on referring to it, so that checkpoints stay small.
        let constants = if self.frozen.tensors.is_empty() {
            Contents::of(constants_of(&self.store))
        } else {
            self.frozen.clone()
        };
        let weights = weights_of(&self.store);
        Ok(Handover {
            hash: self.store.leased(Access::Read, || hash_values(&weights))??,
            contents: constants.with_trained(weights),
            class_names: self.class_names().to_vec(),
            origin: self.origin.clone().filter(|_| TypeId::of::<M>() == TypeId::of::<Next>()),
        })
    }

    /// Refuses names that do not match, unless the `weights` declare them fresh.
    fn check_fit(
        &self,
        weights: &Weights,
        mut report: LoadReport,
        trained_for: impl FnOnce() -> Result<Option<Vec<String>>>,
    ) -> Result<()> {
        let source = weights.source();
        let fresh = weights.fresh_layers();
        check_patterns(fresh, &self.store.parameters())?;
        report.missing.retain(|name| !matches_name(fresh, name) && !lora::is_adapter(name));
        report.require_exact(source)?;
        self.check_classes(source, fresh, trained_for)
    }

    /// Refuses a head that `source` has `trained_for` other classes, or for another order of them.
    ///
    /// A module does not say which layer its head is. It is taken to be one with an output for each class.
    fn check_classes(
        &self,
        source: &Path,
        fresh: &[String],
        trained_for: impl FnOnce() -> Result<Option<Vec<String>>>,
    ) -> Result<()> {
        let own = self.class_names();
        if own.is_empty() {
            return Ok(());
        }
        let mut tensors = weights_of(&self.store);
        tensors.extend(constants_of(&self.store));
        let has_head = |is_fresh: bool, classes: usize| {
            let mut layers =
                tensors.iter().filter(|(name, _)| matches_name(fresh, name) == is_fresh);
            layers.any(|(_, tensor)| tensor.shape.dims().first() == Some(&classes))
        };
        if has_head(true, own.len()) {
            return Ok(());
        }
        let Some(theirs) = trained_for()?.filter(|theirs| theirs != own) else { return Ok(()) };
        let keeps_all = fresh.is_empty() && theirs.len() == own.len();
        ensure_config!(
            !keeps_all && !has_head(false, theirs.len()),
            "{source:?} was trained for the classes [{}], and this model has [{}]; give it those, in that order, \
             or train a new head by naming that in fresh_layers",
            abridged(&theirs, ", "),
            abridged(own, ", ")
        );
        Ok(())
    }

    /// The classes that `source` was trained for, if that is known.
    fn classes_in(&self, source: &Pretrained) -> Result<Option<Vec<String>>> {
        if let Some(recorded) = source.class_names()? {
            return Ok(Some(recorded));
        }
        // A checkpoint without that record has them in its hyperparameters, if this model does.
        let own = self.class_names();
        let list = Value::from(own);
        let key = json::leaves(&self.hparams).into_iter().find(|(_, value)| **value == list);
        if let Some((key, _)) = key
            && let Some(mut saved) = source.hparams_of(M::name())?
        {
            return Ok(json::at_key(&mut saved, &key).and_then(|list| json::from_value(list).ok()));
        }
        // A module may well have its own words for published labels, but not theirs in another order.
        let labels = source.published_labels()?;
        let known: HashSet<_> = labels.iter().collect();
        let has_moved =
            own.iter().zip(&labels).any(|(ours, theirs)| ours != theirs && known.contains(ours));
        Ok(has_moved.then_some(labels))
    }

    fn with_weights(
        config: &M::Config,
        store: ParamStore,
        mut contents: Contents,
        path: &Path,
        instances: &Instances,
    ) -> Result<(Self, LoadReport)> {
        let stored = contents.shared_among(instances)?;
        let offered: Vec<_> = stored.keys().cloned().collect();
        // Nothing refers to tensors without a source, which are in memory and can be freed as they are used.
        if contents.source.is_none() {
            contents.tensors.clear();
        }
        Replicated(&store).load(stored);
        let mut model = Self::build(config, store, instances).map_err(|error| {
            if matches!(error, Error::Candle(_)) { Error::checkpoint(path, error) } else { error }
        })?;
        let constants = constants_of(&model.store);
        contents.tensors.retain(|name, _| constants.contains_key(name));
        model.frozen = contents;
        let variables = model.store.named_tensors().into_iter().map(|(name, _)| name);
        let wanted: Vec<_> = variables.chain(constants.into_keys()).collect();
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

    pub(crate) fn build(
        config: &M::Config,
        store: ParamStore,
        instances: &Instances,
    ) -> Result<Self> {
        let module = Arc::new(
            store.leased(Access::Change, || store.build(|vb| catch(|| M::new(config, vb))))??,
        );
        let unmergeable = lora::unmergeable_layers(&store);
        let hparams = json::to_value(config)?;
        Ok(Self {
            module,
            holders: store.sharder().map_or_else(Instances::default, |_| instances.clone()),
            store,
            hparams,
            origin: None,
            unmergeable,
            frozen: Contents::default(),
            resources: Resources::current(),
        })
    }

    /// A copy on `device`, built from `config` and given these weights. A Trainer makes one by itself to
    /// evaluate a model from another device, but from the hyperparameters as they are saved.
    ///
    /// The copy of a sharded model is whole. All processes must then call this.
    pub fn to_device(&self, config: &M::Config, device: &Device) -> Result<Self> {
        let store = ParamStore::new(0).with_device(device.clone());
        let source = Path::new("the model's weights");
        let constants = Contents::of(constants_of(&self.store));
        let contents = constants.with_trained(weights_of(&self.store));
        let build = || Self::with_weights(config, store, contents, source, &Instances::default());
        let (copy, report) = self.resources.provide(build)?;
        report.require_exact(source)?;
        copy.module.follow_first(&*self.module)?;
        Ok(Self {
            origin: self.origin.clone(),
            unmergeable: self.unmergeable.clone(),
            frozen: self.frozen.clone(),
            ..copy
        })
    }

    pub(crate) fn rebuilt_on(&self, device: &Device) -> Result<Self> {
        let config = json::from_value(&self.hparams).map_err(|error| {
            Error::Config(format!(
                "the model is on another device, and its hyperparameters cannot be read back to build it here \
                 ({error}); move it with Model::to_device"
            ))
        })?;
        self.to_device(&config, device)
    }

    /// The parameters and buffers.
    pub fn store(&self) -> &ParamStore {
        &self.store
    }

    /// Writes the parameters and buffers to a safetensors file under PyTorch's names, as an [`Export`]. A
    /// name that ends in `.gguf` gets that format. If the model is sharded, all processes must call this, and the first writes.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        self.export_as(path, ExportAs::Merged)
    }

    /// [`Self::export`] in any format.
    pub fn export_as(&self, path: impl AsRef<Path>, format: ExportAs) -> Result<()> {
        let path = path.as_ref();
        self.holders.from_first(|| {
            let mut export = self.resources.provide(|| self.start_export(path, format))?;
            self.resources.provide(|| self.prepare_export(&mut export, path))?;
            let (trained, constants) = (weights_of(&self.store), constants_of(&self.store));
            self.store.leased(Access::Read, || export.write(path, trained, constants, |_| None))?
        })
    }

    pub(crate) fn prepare_export(&self, export: &mut Export, path: &Path) -> Result<()> {
        let (trained, constants) = (weights_of(&self.store), constants_of(&self.store));
        self.store
            .leased(Access::Read, || export.prepare(path, &trained, &constants, &self.frozen))?
    }

    /// All of an export but the weights.
    pub(crate) fn start_export(&self, path: &Path, format: ExportAs) -> Result<Export> {
        let mut export = Export::describing(
            M::name(),
            &self.hparams,
            self.class_names(),
            self.origin.clone(),
            &self.unmergeable | &lora::unmergeable_layers(&self.store),
            lora::layouts(&self.store),
            format_for(path, format),
        )?;
        self.on_export(&mut export)?;
        Ok(export)
    }
}

/// Only the first of the `instances` reads weights.
fn on_first(instances: &Instances, read: impl FnOnce() -> Result<Contents>) -> Result<Contents> {
    if instances.is_first() { read() } else { Ok(Contents::default()) }
}

impl<M> Deref for Model<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.module
    }
}

impl<M: LightningModule> fmt::Debug for Model<M> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", M::name(), json::redacted(&self.hparams))
    }
}
