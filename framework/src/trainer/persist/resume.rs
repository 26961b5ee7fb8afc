//! What makes a run the run that it is, and how it relates to a saved one.

use std::cell::RefCell;
use std::collections::hash_map::{Entry, HashMap};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::content::{Change, Record, RunData};
use super::finding::find_for;
use super::sections::{DataSection, FILE_HASH};
use super::stand_in::StandIn;
use super::start_weights::ModelDescription;
use crate::checkpoint::search::Suitability;
use crate::checkpoint::{Archive, Header};
use crate::data::loader::Loader;
use crate::distributed::Instances;
use crate::json::Keys;
use crate::module::LightningModule;
use crate::optim::Optimizers;
use crate::resources::Resources;
use crate::trainer::config::{Layout, Plan, TrainerBuilder};
use crate::values::{Resume, Seed};
use crate::{Error, Result, console, ensure_config, json};

const BATCHES_PER_UPDATE: &str = "micro batches per update";
const CONTENT: &str = "content";
const CHANGED_CONTENT: &str = "the content of the training data has changed";

/// What a run's checkpoints say of it. Limits, threads, logging and the layout over replicas are no part of that.
pub struct Description {
    /// With any of this changed, a checkpoint makes no sense.
    pub identity: Value,
    /// With any of this changed, the run goes on from a checkpoint as a new one.
    pub recipe: Value,
    pub data: RunData,
    pub(super) has_resources: bool,
    section: DataSection,
    model: ModelDescription,
}

/// How a run relates to a saved one.
#[derive(Clone)]
enum Relation {
    Same,
    /// It can go on from there, with these other settings.
    Branch(String),
    /// It can go on from there if it is told to, but is not known to be meant to.
    Unrelated(String),
    /// It can go on from there if it is told to, and may be meant to. To guess would lose that run or spoil this one.
    InDoubt(String),
    /// It cannot go on from there, but may be meant to.
    Blocked(String),
    Other(String),
}

/// How a run goes on from its checkpoint.
#[derive(Clone, Serialize, Deserialize)]
pub struct Continuity {
    /// Why it branches off into a new run, if it does.
    pub changes: Option<String>,
    /// Whether it has the recipe of the saved run.
    pub is_same_recipe: bool,
    /// Whether what the strategy and its replicas have left still means the same.
    pub is_same_strategy: bool,
    /// Whether the saved scores can compete with new ones.
    pub is_same_validation: bool,
}

impl Description {
    pub fn new<M: LightningModule>(
        config: &TrainerBuilder,
        layout: &Layout,
        hparams: &M::Config,
        optimizers: &Optimizers,
        train: &Loader,
        val: &[Loader],
    ) -> Result<Self> {
        let has_resources = !Resources::current().is_empty();
        let stand_in = StandIn::new::<M>(hparams, optimizers.0.len())?;
        let mut data = RunData::new(train, val, stand_in, has_resources);
        let section = DataSection::new(config, !data.hashes().is_empty());
        data.set_file_hash(section.wide_file_hash());

        let kinds: Vec<_> = optimizers.0.iter().map(|one| one.optimizer.typetag_name()).collect();
        let mut identity = json!({ "data": train.identity(), "optimizer": { "type": kinds }, CONTENT: data.hashes() });
        identity["data"]["seed"] = json!(train.seed);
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
            FILE_HASH: section.file_hash(),
        });
        let model = ModelDescription::new::<M>(config, layout, hparams)?;
        model.record(&mut identity, &mut recipe);
        Ok(Self { identity, recipe, data, has_resources, section, model })
    }

    /// The `data` section without the keys that may differ between machines.
    pub fn portable_data(&self) -> Value {
        self.section.portable()
    }

    /// The checkpoint that `resume` names, if this run can carry on from it.
    pub fn checkpoint_to_resume(
        &self,
        config: &TrainerBuilder,
        plan: &Plan,
        instances: &Instances,
    ) -> Result<Option<(Archive, Continuity)>> {
        let is_last = config.resume == Some(Resume::Last);
        // The search has as a rule judged the checkpoint that it finds.
        let judged = RefCell::new(HashMap::new());
        let relation = |saved: &Header| -> Result<Relation> {
            Ok(match judged.borrow_mut().entry((saved.run.id.clone(), saved.sequence)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(self.relation(saved, plan)?),
            }
            .clone())
        };
        let suitability = |saved: &Header| {
            if saved.training.is_none() {
                return Ok(Suitability::NotThisFile("it holds only weights".into()));
            }
            Ok(match relation(saved)? {
                Relation::Same => Suitability::Best,
                // Its model would come back as it is, in the name of settings that it has never had.
                Relation::Branch(why) if is_last && plan.has_ended_at(&saved.progress) => {
                    Suitability::NotThisRun(format!("it has finished, and {why}"))
                }
                Relation::Branch(_) => Suitability::Fallback,
                Relation::Unrelated(why) | Relation::Other(why) => {
                    Suitability::NotThisRun(format!("it is not this run's: {why}"))
                }
                Relation::InDoubt(why) => Suitability::Refused(format!(
                    "{why}. To go on from it, give its path as `resume`; to start anew, leave `resume` out"
                )),
                Relation::Blocked(why) => Suitability::Refused(why),
            })
        };
        let Some(checkpoint) = find_for(config, instances, suitability)? else {
            ensure_config!(
                config.resume != Some(Resume::Best)
                    || config.checkpoints().any(|saver| saver.monitor.is_some()),
                "resume=best needs a checkpoint.monitor to say which is best"
            );
            return Ok(None);
        };
        let continuity =
            instances.from_first(|| self.continuity(&checkpoint, relation(&checkpoint.header)?))?;
        Ok(Some((checkpoint, continuity)))
    }

    /// The seed of the run that is `resumed`, or else a new one. It becomes part of the identity.
    pub fn settle_seed(&mut self, layout: &Layout, resumed: Option<&Archive>) -> Result<u64> {
        let saved = resumed.and_then(|saved| saved.header.identity["trainer"]["seed"].as_u64());
        let seed = match saved {
            Some(seed) => seed,
            None => layout.draw_seed()?,
        };
        self.identity["trainer"]["seed"] = seed.into();
        Ok(seed)
    }

    fn continuity(
        &self,
        Archive { path, header: saved, .. }: &Archive,
        relation: Relation,
    ) -> Result<Continuity> {
        let refuse = |why: &str| Err(Error::Config(format!("cannot resume from {path:?}: {why}")));
        if saved.training.is_none() {
            return refuse("it holds only weights; pass it as `weights`");
        }
        let changes = match relation {
            Relation::Same => None,
            Relation::Branch(why) | Relation::Unrelated(why) | Relation::InDoubt(why) => Some(why),
            Relation::Blocked(why) | Relation::Other(why) => return refuse(&why),
        };
        if self.data.change_of_hashes(hashes_in(saved)) == Change::OneFile {
            console::info(
                "One file of the training data has changed since the run stopped, as after a repair.",
            );
        }
        let is_same_validation = !self.data.has_other_validation(saved)?;
        let is_same = |pointer: &str| saved.recipe.pointer(pointer) == self.recipe.pointer(pointer);
        Ok(Continuity {
            is_same_recipe: changes.is_none(),
            changes: changes
                .or((!is_same_validation).then(|| "the validation data has changed".into())),
            is_same_strategy: is_same("/strategy/algorithm")
                && is_same(&format!("/{BATCHES_PER_UPDATE}")),
            is_same_validation,
        })
    }

    fn relation(&self, saved: &Header, plan: &Plan) -> Result<Relation> {
        if let Some(why) = changes_in(&saved.recipe, &self.recipe, &["module"])
            .filter(|_| self.model.misfit(saved).is_some())
        {
            return Ok(Relation::Other(why));
        }
        let other_start = self.model.other_start(saved);
        let other_section = self.section.changes_since(saved);
        let is_same_command = other_start.is_none() && other_section.is_none();
        // A file without a record of its data is of a release that may have read the same files otherwise.
        let may_read_otherwise = saved.data.is_null() && self.section.is_given() && is_same_command;
        let cannot_go_on = |why: String, may_be_meant| match may_be_meant {
            true => Relation::Blocked(format!(
                "{why}, perhaps because this release reads or splits its data differently. To go on from its weights in a \
             new run, give it as `weights`"
            )),
            false => Relation::Other(why),
        };

        let other_data = changes_in(&saved.identity, &self.identity, &["data"]);
        let other_rules = changes_in(&saved.identity, &self.identity, &["optimizer", "trainer"]);
        let may_be_meant =
            may_read_otherwise && other_rules.is_none() && self.model.fits_but_for_new_keys(saved);
        let misfits = [self.model.misfit(saved), other_rules];
        if misfits.iter().any(Option::is_some) {
            let all: Vec<_> = misfits.into_iter().chain([other_data]).flatten().collect();
            return Ok(cannot_go_on(all.join("; "), may_be_meant));
        }
        if let Some(why) = self.model.doubt(saved).filter(|_| other_start.is_none()) {
            return Ok(if other_data.is_some() {
                Relation::Blocked(why)
            } else {
                Relation::InDoubt(why)
            });
        }
        if let Some(why) = other_data {
            return Ok(cannot_go_on(why, may_read_otherwise));
        }

        let was_cut_short =
            !saved.progress.is_at_planned_end() && !plan.has_ended_at(&saved.progress);
        let record = Record::of(saved)?;
        match (self.content_change(saved, record.as_ref())?, &other_section) {
            (Change::None, _) => {}
            (Change::Losses, _) => {
                let why = "the training data or the module's code has changed, going by the losses of some batches";
                let may_be_meant = is_same_command && !plan.has_ended_at(&saved.progress);
                let relation = if may_be_meant { Relation::InDoubt } else { Relation::Unrelated };
                return Ok(relation(why.into()));
            }
            (Change::OneFile, _) if was_cut_short => {}
            (Change::Slight, _) if was_cut_short && is_same_command => {
                return Ok(Relation::InDoubt(
                    "a small part of the training data has changed".into(),
                ));
            }
            // The user has asked for that, as by a key for augmentation.
            (Change::Batches, Some(why)) => return Ok(Relation::Unrelated(why.clone())),
            _ => return Ok(cannot_go_on(CHANGED_CONTENT.into(), may_read_otherwise)),
        }

        Ok(match (other_start, other_section) {
            (Some(why), _) => Relation::Unrelated(why),
            (_, Some(why)) if !record.is_some_and(|record| record.can_tell()) => {
                Relation::Unrelated(why)
            }
            (_, why) => {
                why.or_else(|| self.other_recipe(saved)).map_or(Relation::Same, Relation::Branch)
            }
        })
    }

    fn other_recipe(&self, saved: &Header) -> Option<String> {
        // Stored runs spell out a plateau's `mode` as min where they were given none.
        let comparable = |recipe: &Value| {
            let mut recipe = recipe.clone();
            let optimizers = recipe["optimizers"].as_array_mut().into_iter().flatten();
            for schedule in
                optimizers.filter_map(Value::as_object_mut).flat_map(|keys| keys.values_mut())
            {
                if schedule["type"] == "plateau" && schedule["mode"] == "min" {
                    schedule["mode"] = Value::Null;
                }
            }
            recipe
        };
        let keys = ["optimizers", BATCHES_PER_UPDATE, "trainer", "strategy"];
        changes_in(&comparable(&saved.recipe), &comparable(&self.recipe), &keys)
    }

    fn content_change(&self, saved: &Header, record: Option<&Record>) -> Result<Change> {
        let change = self.data.change_since(record, hashes_in(saved))?;
        Ok(if self.section.has_other_file(saved) { change.max(Change::Slight) } else { change })
    }
}

/// The training set's own hashes, as the `saved` run had them.
fn hashes_in(saved: &Header) -> &[Value] {
    saved.identity[CONTENT].as_array().map_or(&[], Vec::as_slice)
}

/// How two parts of a header differ under these `keys`.
fn changes_in(saved: &Value, current: &Value, keys: &[&str]) -> Option<String> {
    let only =
        |part: &Value| keys.iter().filter_map(|&key| Some((key, part.get(key)?.clone()))).collect();
    json::differences(&only(saved), &only(current), Keys::Shared)
}
