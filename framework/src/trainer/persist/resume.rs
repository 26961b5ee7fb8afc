//! Which checkpoint a run may carry on from.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::sections::{DataSection, FILE_HASH};
use super::start_weights::ModelDescription;
use crate::checkpoint::{Checkpoint, Header, search};
use crate::data::loader::Loader;
use crate::distributed::Instances;
use crate::json::Keys;
use crate::module::LightningModule;
use crate::optim::Optimizers;
use crate::run::versions;
use crate::tensors::Tensors;
use crate::trainer::config::{Layout, TrainerBuilder};
use crate::values::{Resume, Seed};
use crate::{Error, Result, console, json};

const BATCHES_PER_UPDATE: &str = "micro batches per update";
const CONTENT: &str = "content";

/// What makes a run the run that it is. Limits, threads, logging and the layout over replicas do
/// not.
pub struct Description {
    /// With any of this changed, a checkpoint makes no sense.
    pub identity: Value,
    /// With any of this changed it is another run: `last` passes over it, and a path branches off.
    pub recipe: Value,
    data: DataSection,
    model: ModelDescription,
}

impl Description {
    pub fn new<M: LightningModule>(
        config: &TrainerBuilder,
        layout: &Layout,
        hparams: &M::Config,
        optimizers: &Optimizers,
        train: &Loader,
    ) -> Result<Self> {
        let kinds: Vec<_> = optimizers.0.iter().map(|one| one.optimizer.typetag_name()).collect();
        let mut identity = json!({

            "data": train.identity(),
            "optimizer": { "type": kinds },
        });
        identity["data"]["seed"] = json!(train.seed);
        let content = train.content_hashes();
        let data = DataSection::new(config, !content.is_empty());
        identity[CONTENT] = content.iter().map(|hash| format!("{hash:016x}")).collect();
        if let Seed::Fixed(seed) = config.chosen_seed() {
            identity["trainer"] = json!({ "seed": seed });
        }
        let trainer = &config.trainer;
        let mut recipe = json!({
            "optimizers": json::to_value(optimizers)?,
            BATCHES_PER_UPDATE: layout.batching.batches_per_update(),
            "trainer": {
                "gradient_clip_val": trainer.gradient_clip_val,
                "gradient_clip_algorithm": trainer.gradient_clip_val.map(|_| trainer.gradient_clip_algorithm),
                "precision": trainer.precision,
            },
            "strategy": {
                "reduction": layout.options.reduction,
                "algorithm": config.strategy.algorithm(),
            },

            FILE_HASH: data.file_hash(),
        });
        let model = ModelDescription::new::<M>(config, layout, hparams)?;
        model.record(&mut identity, &mut recipe);
        Ok(Self { identity, recipe, data, model })
    }

    /// Why a run that resumes from this checkpoint is a new one, if it is.
    pub fn changes_since(&self, saved: &Header) -> Option<String> {
        let own_keys = ["data", FILE_HASH, "module", "weights", "rules for the weights"];
        json::differences(
            &without(&saved.recipe, &own_keys),
            &without(&self.recipe, &own_keys),
            Keys::Shared,
        )
        .or_else(|| self.model.other_start(saved))
        .or_else(|| self.data.changes_since(saved))
    }

    /// The `data` section without the keys that may differ between machines.
    pub fn portable_data(&self) -> Value {
        self.data.portable()
    }

    /// Whether what the strategy and its replicas left in a checkpoint still means the same.
    pub fn continues_strategy(&self, saved: &Header) -> bool {
        saved.recipe["strategy"]["algorithm"] == self.recipe["strategy"]["algorithm"]
            && saved.recipe[BATCHES_PER_UPDATE] == self.recipe[BATCHES_PER_UPDATE]
    }

    /// The checkpoint that `resume` names, if this run can carry on from it.
    pub fn checkpoint_to_resume(
        &self,
        config: &TrainerBuilder,
        instances: &Instances,
    ) -> Result<Option<Checkpoint>> {
        let objection = |saved: &Header| {
            let why = self.obstacle(saved).or_else(|| self.changes_since(saved))?;
            Some(format!("it is not this run's: {why}"))
        };
        let found = find_checkpoint(config, instances, objection)?;
        if let Some(Checkpoint { path, header, .. }) = &found
            && let Some(why) = self.obstacle(header)
        {
            return Err(Error::Config(format!("cannot resume from {path:?}: {why}")));
        }
        if found.as_ref().is_some_and(|saved| self.changed_hashes(&saved.header) > 0) {
            console::warn_on_first_rank(
                "a small part of the training data has changed since the checkpoint; carrying on, as after a repair",
            );
        }
        Ok(found)
    }

    /// The seed of the run that is `resumed`, or else a new one. It becomes part of the identity.
    pub fn settle_seed(&mut self, layout: &Layout, resumed: Option<&Checkpoint>) -> Result<u64> {
        let saved = resumed.and_then(|saved| saved.header.identity["trainer"]["seed"].as_u64());
        let seed = match saved {
            Some(seed) => seed,
            None => layout.draw_seed()?,
        };
        self.identity["trainer"]["seed"] = seed.into();
        Ok(seed)
    }

    fn obstacle(&self, saved: &Header) -> Option<String> {
        if saved.training.is_none() {
            return Some("it holds only weights; pass it as `weights`".into());
        }
        let own_keys = ["model", CONTENT];
        let then = without(&saved.identity, &own_keys);
        let now = without(&self.identity, &own_keys);
        let changes = [self.model.misfit(saved), json::differences(&then, &now, Keys::Shared)];
        let changes: Vec<_> = changes.into_iter().flatten().collect();
        if !changes.is_empty() {
            return Some(changes.join("; "));
        }
        // One file in many may be a damaged one that has been replaced.
        let tolerated = usize::from(hashes(&self.identity).len() > 2);
        (self.changed_hashes(saved) > tolerated)
            .then(|| "the content of the training data has changed".into())
    }

    fn changed_hashes(&self, saved: &Header) -> usize {
        let pairs = hashes(&saved.identity).iter().zip(hashes(&self.identity));
        pairs.filter(|(then, now)| then != now).count()
    }
}

/// There are none in checkpoints of format 1.
fn hashes(identity: &Value) -> &[Value] {
    identity[CONTENT].as_array().map_or(&[], Vec::as_slice)
}

fn without(section: &Value, keys: &[&str]) -> Value {
    let mut section = section.clone();
    if let Value::Object(entries) = &mut section {
        entries.retain(|key, _| !keys.contains(&key.as_str()));
    }
    section
}

/// Everywhere that runs under this root keep checkpoints.
pub(super) fn checkpoint_folders(config: &TrainerBuilder) -> Vec<PathBuf> {
    let runs = versions(&config.trainer.root_dir).into_iter();
    let configured = config.checkpoints().filter_map(|checkpoint| checkpoint.dirpath.clone());
    runs.map(|run| run.dir.join("checkpoints")).chain(configured).collect()
}

/// The checkpoint that `resume` names. A search considers only those without an `objection`.
pub(crate) fn find_checkpoint(
    config: &TrainerBuilder,
    instances: &Instances,
    objection: impl Fn(&Header) -> Option<String>,
) -> Result<Option<Checkpoint>> {
    let Some(resume) = &config.resume else { return Ok(None) };
    let newest = || search::newest(&checkpoint_folders(config), objection);
    // Only the first rank reads it, so the others need no shared disk.
    let found = match resume {
        _ if !instances.is_first() => None,
        Resume::Path(path) => Some(Checkpoint::read(path)?),
        Resume::Last => newest()?,
        Resume::Best => newest()?.map(best_of_run).transpose()?,
    };
    if instances.count() == 1 { Ok(found) } else { send_from_first(found, instances) }
}

fn send_from_first(found: Option<Checkpoint>, instances: &Instances) -> Result<Option<Checkpoint>> {
    let mut tensors = Tensors::new();
    let path_and_header = found.map(|checkpoint| {
        tensors = checkpoint.tensors;
        (checkpoint.path, checkpoint.header)
    });
    let Some((path, header)) = instances.from_first(|| Ok(path_and_header))? else {
        return Ok(None);
    };
    Ok(Some(Checkpoint { path, header, tensors: instances.tensors_from_first(tensors)? }))
}

fn best_of_run(newest: Checkpoint) -> Result<Checkpoint> {
    let Some(best) = newest.header.best.as_deref().map(Path::new) else { return Ok(newest) };
    let config = &newest.header.config;
    let callbacks = config["trainer"]["callbacks"].as_array().into_iter().flatten();
    let mut savers = callbacks
        .filter(|callback| callback["type"] == "model_checkpoint")
        .chain([&config["checkpoint"]]);
    if savers.all(|saver| saver["monitor"].is_null()) {
        console::warn(
            "resume=best takes the newest checkpoint, since that run had no checkpoint.monitor",
        );
    }
    let beside = newest.path.with_file_name(best.file_name().unwrap_or_default());
    Checkpoint::read(if beside.exists() { &beside } else { best })
}
