//! Which checkpoint a run may carry on from.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::builder::TrainerBuilder;
use super::values::{Resume, Seed};
use super::{folder, plan};
use crate::callbacks::ModelCheckpoint;
use crate::checkpoint::{Checkpoint, Header, search};
use crate::data::loader::Loader;
use crate::optim::Optimizers;
use crate::{Error, Result, json};

/// Keys of the `data` section that say where data is and how it is loaded, but not what it is.
const LOCAL_DATA_KEYS: [&str; 6] = ["dir", "file", "download", "mirror", "workers", "mode"];

/// What makes a run the run that it is. Limits, threads, logging and the layout over replicas do
/// not.
pub(super) struct Description {
    /// With any of this changed, a checkpoint makes no sense.
    pub identity: Value,
    /// With any of this changed it is another run: `last` passes over it, and a path branches off.
    pub recipe: Value,
}

impl TrainerBuilder {
    pub(super) fn describe(
        &self,
        (module, hparams): (&str, &Value),
        optimizers: &Optimizers,
        train: &Loader,
    ) -> Result<Description> {
        let kinds: Vec<_> =
            optimizers.0.iter().map(|config| config.optimizer.typetag_name()).collect();
        let mut identity =
            json!({ "model": hparams, "data": train.identity(), "optimizer": { "type": kinds } });
        identity["data"]["seed"] = json!(train.seed);
        if let Seed::Fixed(seed) = self.chosen_seed() {
            identity["trainer"] = json!({ "seed": seed });
        }
        let has_rules =
            self.rename_weights.len() + self.fresh_layers.len() + self.unused_weights.len() > 0;
        let recipe = json!({
            "module": module,
            "optimizers": json::to_value(optimizers)?,
            "micro batches per update": self.batching()?.batches_per_update(),
            "trainer": { "gradient_clip_val": self.trainer.gradient_clip_val, "precision": self.trainer.precision },
            "strategy": { "reduction": self.strategy.options().reduction },
            "weights": self.weights.as_ref().map(|path| path.to_string_lossy()),
            "rules for the weights": has_rules.then_some((&self.rename_weights, &self.fresh_layers, &self.unused_weights)),
            "data": self.data_recipe(),
        });
        Ok(Description { identity, recipe })
    }

    /// The `data` section without its local keys.
    pub(super) fn data_recipe(&self) -> Value {
        let mut data = self.data.clone().unwrap_or_default();
        if let Some(data) = data.as_object_mut() {
            data.retain(|key, _| {
                !LOCAL_DATA_KEYS.iter().chain(self.local_data_keys).any(|local| local == key)
            });
        }
        data
    }

    /// Everywhere that runs under this root keep checkpoints.
    pub(crate) fn checkpoint_folders(&self) -> Vec<PathBuf> {
        let own = folder::versions(&self.trainer.root_dir)
            .into_iter()
            .map(|(_, dir)| dir.join("checkpoints"));
        let callbacks =
            plan::any_of::<ModelCheckpoint>(&self.trainer.callbacks).chain([&self.checkpoint]);
        own.chain(callbacks.filter_map(|checkpoint| checkpoint.dirpath.clone())).collect()
    }

    /// The checkpoint that `resume` names. A search considers only those without an `objection`.
    pub(crate) fn find_checkpoint(
        &self,
        objection: impl Fn(&Header) -> Option<String>,
    ) -> Result<Option<Checkpoint>> {
        let (newest, instances) =
            (|| search::newest(&self.checkpoint_folders(), objection), self.instances()?);
        let found = match &self.resume {
            None => return Ok(None),
            _ if !instances.is_first() => None,
            Some(Resume::Path(path)) => Some(Checkpoint::read(path)?),
            Some(Resume::Last) => newest()?,
            Some(Resume::Best) => newest()?.map(best_of_run).transpose()?,
        };
        if instances.count() == 1 {
            return Ok(found);
        }
        // Only the first rank reads it, so the others need no shared disk.
        let (about, tensors) =
            found.map(|Checkpoint { path, header, tensors }| ((path, header), tensors)).unzip();
        let Some((path, header)) = instances.from_first(|| Ok(about))? else { return Ok(None) };
        Ok(Some(Checkpoint {
            path,
            header,
            tensors: instances.tensors_from_first(tensors.unwrap_or_default())?,
        }))
    }

    pub(super) fn checkpoint_to_resume(&self, run: &Description) -> Result<Option<Checkpoint>> {
        let obstacle = |header: &Header| match header.training {
            None => Some("it holds only weights; pass it as `weights`".to_owned()),
            Some(_) => json::differences(&header.identity, &run.identity),
        };
        let other_run = |header: &Header| json::differences(&header.recipe, &run.recipe);
        let objection = |header: &Header| {
            Some(format!(
                "it is not this run's: {}",
                obstacle(header).or_else(|| other_run(header))?
            ))
        };
        let found = self.find_checkpoint(objection)?;
        match found
            .as_ref()
            .and_then(|checkpoint| Some((&checkpoint.path, obstacle(&checkpoint.header)?)))
        {
            Some((path, why)) => Err(Error::Config(format!("cannot resume from {path:?}: {why}"))),
            None => Ok(found),
        }
    }
}

fn best_of_run(newest: Checkpoint) -> Result<Checkpoint> {
    let Some(best) = newest.header.best.as_deref().map(Path::new) else { return Ok(newest) };
    let beside = newest.path.with_file_name(best.file_name().unwrap_or_default());
    Checkpoint::read(if beside.exists() { &beside } else { best })
}
