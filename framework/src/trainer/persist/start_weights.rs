//! Which model a run trains: its hyperparameters, and the weights that it started from.
//!
//! Weights are known by their hash. So a hyperparameter that only says where they are may change, and
//! other weights under the same name are another start.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use super::paths::is_tuned_in_place;
use super::sections::section_changes;
use crate::checkpoint::{Archive, Header};
use crate::json::{self, Keys};
use crate::model::Model;
use crate::module::LightningModule;
use crate::trainer::config::{Layout, TrainerBuilder};
use crate::weights::{Provenance, Weights};
use crate::{Result, console, ensure_config};

/// The key of the recipe that holds the [`Provenance`] of the first weights.
const PROVENANCE: &str = "weights found";
const RULES: &str = "rules for the weights";

/// A hyperparameter with the hash of the files that give a model's tokens their meaning, and those that
/// say where these files are.
const FILES_HASH: &str = "files_hash";
const FILE_KEYS: [&str; 2] = ["tokenizer", "chat_template"];

/// Whether what a run had at one path is now at another.
type IsSame<'a> = &'a dyn Fn(&Path, &Path) -> bool;

/// The keys of the configuration that choose a run's first weights.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice {
    weights: Option<PathBuf>,
    rename_weights: Vec<(String, String)>,
    fresh_layers: Vec<String>,
    unused_weights: Vec<String>,
}

impl Choice {
    fn of(config: &TrainerBuilder) -> Self {
        Self {
            weights: config.weights.clone(),
            rename_weights: config.rename_weights.clone(),
            fresh_layers: config.fresh_layers.clone(),
            unused_weights: config.unused_weights.clone(),
        }
    }

    /// That of the `saved` run. Its `weights` may now be given in another place: by that key, or by one
    /// of the `hparams` that named them too.
    fn of_saved(saved: &Header, config: &TrainerBuilder, hparams: &Value) -> Self {
        let choice = Self::deserialize(&saved.config).unwrap_or_default();
        let then = BTreeMap::from_iter(json::texts(&saved.config["model"]));
        let moved = json::texts(hparams).into_iter().find_map(|(key, now)| {
            let then = then.get(&key).filter(|then| **then != now)?;
            (choice.weights.as_deref()? == Path::new(then)).then(|| now.into())
        });
        Self { weights: config.weights.clone().or(moved).or(choice.weights), ..choice }
    }

    fn rules(&self) -> Value {
        let Self { rename_weights, fresh_layers, unused_weights, .. } = self;
        let has_rules = rename_weights.len() + fresh_layers.len() + unused_weights.len() > 0;
        json!(has_rules.then_some((rename_weights, fresh_layers, unused_weights)))
    }

    /// The configured `weights` or else the module's own choice of them, with the configured rules.
    fn weights<M: LightningModule>(&self, hparams: &M::Config) -> Result<Option<Weights>> {
        let chosen = match &self.weights {
            Some(source) => Some(Weights::in_place_of(source, || M::pretrained(hparams))?),
            None => M::pretrained(hparams)?,
        };
        Ok(chosen.map(|weights| self.with_rules(weights)))
    }

    fn with_rules(&self, mut weights: Weights) -> Weights {
        for (prefix, replacement) in &self.rename_weights {
            weights = weights.rename(prefix, replacement);
        }
        weights.fresh(&self.fresh_layers).unused(&self.unused_weights)
    }

    fn provenance<M: LightningModule>(&self, hparams: &M::Config) -> Result<Option<Provenance>> {
        Model::<M>::places_in(hparams)?
            .provide(|| self.weights::<M>(hparams)?.map(|weights| weights.provenance()).transpose())
    }
}

/// A new model, with the chosen weights if there are any.
pub(crate) fn initial_model<M: LightningModule>(
    config: &TrainerBuilder,
    layout: &Layout,
    hparams: &M::Config,
    seed: u64,
) -> Result<Model<M>> {
    let store = layout.new_store(seed)?;
    let choice = Choice::of(config);
    if let Some(earlier) = &config.handover {
        let rules = choice.with_rules(Weights::new("the earlier model"));
        return Model::from_handover(hparams, earlier, &rules, store, &layout.instances);
    }
    if let Some(weights) = choice.weights::<M>(hparams)? {
        return Model::from_weights(hparams, &weights, store, &layout.instances);
    }
    ensure_config!(config.rename_weights.is_empty(), "rename_weights is given, but no weights are");
    for (key, patterns) in
        [("fresh_layers", &config.fresh_layers), ("unused_weights", &config.unused_weights)]
    {
        if !patterns.is_empty() {
            console::warn_on_first_rank(format_args!(
                "{key} has no effect without weights to start from"
            ));
        }
    }
    Model::build(hparams, store, &layout.instances)
}

/// What a model from a checkpoint once started from. Only an export needs it, and it may be gone.
pub(crate) fn origin_for_export<M: LightningModule>(
    config: &TrainerBuilder,
    hparams: &M::Config,
    saved: &Archive,
) -> Option<Weights> {
    config.export.as_ref()?;
    match &config.handover {
        Some(earlier) => earlier.origin.clone(),
        None => Choice::of_saved(&saved.header, config, &json::to_value(hparams).ok()?)
            .weights::<M>(hparams)
            .ok()?,
    }
}

/// The hyperparameters to evaluate the `saved` model with, or else how those that are `given` contradict it.
pub(crate) fn hparams_to_evaluate<M: LightningModule>(
    config: &TrainerBuilder,
    saved: &Header,
    given: &Value,
) -> Result<Value, String> {
    let (then, keys) = match json::modernise::<M::Config>(&saved.config["model"]) {
        Some(modern) => (modern, Keys::OfSecond),
        None => (saved.config["model"].clone(), Keys::Shared),
    };
    // The model's files are held against the hash that was saved.
    let mut given = given.clone();
    given.as_object_mut().map(|keys| keys.shift_remove(FILES_HASH));
    let mut now = saved.config["model"].clone();
    json::merge(&mut now, &given);
    let changes = |is_same: IsSame| {
        let then = json!({ "model": relocated(&then, &json::redacted(&now), is_same) });
        json::differences(&then, &json!({ "model": json::redacted(&given) }), keys)
    };
    let Some(plain_changes) = changes(&is_same_file) else { return Ok(now) };
    // Weights are hashed only if nothing but places has changed.
    if changes(&|_, _| true).is_some() {
        return Err(plain_changes);
    }
    let choice = Choice::of_saved(saved, config, &now);
    let found = json::from_value(&now).and_then(|hparams| choice.provenance::<M>(&hparams));
    let found = found.map_err(|error| format!("{plain_changes}, and {error}"))?;
    let moves = Moves::since(saved, found.as_ref());
    changes(&|then, now| moves.may_lead(then, now)).map_or(Ok(now), Err)
}

/// The model's part of a run's description.
pub(super) struct ModelDescription {
    module: &'static str,
    hparams: Value,
    /// The `weights` key, or the model that was handed over.
    weights: Option<String>,
    rules: Value,
    provenance: Option<Provenance>,
    /// Whether the run's export takes the place of the weights that it starts from.
    is_in_place: bool,
    /// Brings saved hyperparameters up to date.
    modernise: fn(&Value) -> Option<Value>,
}

impl ModelDescription {
    pub fn new<M: LightningModule>(
        config: &TrainerBuilder,
        layout: &Layout,
        hparams: &M::Config,
    ) -> Result<Self> {
        let choice = Choice::of(config);
        let weights = match &config.handover {
            // Each process may have buffers of its own, and the run starts from the first one's.
            Some(earlier) => Some(layout.instances.from_first(|| {
                Ok(format!("a model in memory with the hash {:016x}", earlier.hash))
            })?),
            None => config.weights.as_ref().map(|path| path.to_string_lossy().into_owned()),
        };
        let saves = config.trainer.enable_checkpointing && !config.trainer.is_trial();
        let (provenance, is_in_place) = layout.instances.from_first(|| {
            let provenance = match config.resume {
                _ if config.handover.is_some() => None,
                // A checkpoint may have all that it takes. If there is none, loading reports the error.
                Some(_) => choice.provenance::<M>(hparams).unwrap_or(None),
                None if saves => choice.provenance::<M>(hparams)?,
                None => None,
            };
            let is_in_place =
                provenance.as_ref().is_some_and(|found| is_tuned_in_place(config, &found.source));
            Ok((provenance, is_in_place))
        })?;
        Ok(Self {
            module: M::name(),
            hparams: json::redacted(&json::to_value(hparams)?),
            weights,
            rules: choice.rules(),
            provenance,
            is_in_place,
            modernise: json::modernise::<M::Config>,
        })
    }

    /// Adds it to these parts of a checkpoint's header.
    pub fn record(&self, identity: &mut Value, recipe: &mut Value) {
        identity["model"] = self.hparams.clone();
        recipe["module"] = self.module.into();
        recipe[RULES] = self.rules.clone();
        recipe["weights"] = json!(self.weights);
        recipe[PROVENANCE] = json::to_value(&self.provenance).unwrap_or_default();
    }

    /// Why the weights of the `saved` run do not fit this model, if they do not.
    pub fn misfit(&self, saved: &Header) -> Option<String> {
        let moves = Moves::since(saved, self.provenance.as_ref());
        self.misfit_but_for(saved, &|then, now| moves.may_lead(then, now))
    }

    /// Whether the `saved` run differs only in sections of the hyperparameters that have since gained keys.
    pub fn fits_but_for_new_keys(&self, saved: &Header) -> bool {
        let mut then = relocated(&saved.identity["model"], &self.hparams, &is_same_file);
        for (key, section) in then.as_object_mut().into_iter().flatten() {
            if let (Some(old_keys), Some(keys)) =
                (section.as_object(), self.hparams[key].as_object())
                && keys.keys().any(|key| !old_keys.contains_key(key))
            {
                *section = self.hparams[key].clone();
            }
        }
        section_changes("model", &then, &self.hparams, self.modernise).is_none()
    }

    fn misfit_but_for(&self, saved: &Header, is_same: IsSame) -> Option<String> {
        let then = relocated(&saved.identity["model"], &self.hparams, is_same);
        section_changes("model", &then, &self.hparams, self.modernise)
    }

    /// How the `saved` run started otherwise, if it did. Then `resume=last` passes over it.
    pub fn other_start(&self, saved: &Header) -> Option<String> {
        change_in_recipe(saved, "module", self.module.into(), &|_, _| false)
            .or_else(|| change_in_recipe(saved, RULES, self.rules.clone(), &|_, _| false))
            .or_else(|| self.other_weights(saved))
    }

    /// Why a `saved` run that fits may yet be another: its tokens have another meaning, or it has no hash
    /// to show that its weights have only moved.
    pub fn doubt(&self, saved: &Header) -> Option<String> {
        let hashes =
            [&saved.identity["model"], &self.hparams].map(|keys| keys[FILES_HASH].as_str());
        if let [Some(then), Some(now)] = hashes
            && then != now
        {
            return Some(format!(
                "its tokenizer or chat template has changed: model.{FILES_HASH} was {then} and is {now}; the run's \
                 folder has copies in model_files to put back"
            ));
        }
        let moves = Moves::since(saved, self.provenance.as_ref());
        moves.presumed_end.as_ref()?;
        let is_known: IsSame = &|then, now| moves.leads(then, now);
        let change = self.misfit_but_for(saved, is_known);
        let change =
            change.or_else(|| change_in_recipe(saved, "weights", json!(self.weights), is_known))?;
        Some(format!("{change}, and it has no hash to show that those are the same weights"))
    }

    fn other_weights(&self, saved: &Header) -> Option<String> {
        if let (Some(then), Some(now)) = (saved_provenance(saved), &self.provenance) {
            // A branch of the hub moves on without the user's doing.
            let is_same_id = !then.is_local && !now.is_local && then.source == now.source;
            let is_own_export = self.is_in_place && is_same_file(&then.source, &now.source);
            return (then.hash != now.hash && !is_same_id && !is_own_export).then(|| {
                format!(
                    "it started from weights with the hash {}, at {:?}, and those at {:?} have the hash {}",
                    then.hash, then.source, now.source, now.hash
                )
            });
        }
        // Without both hashes, the name has to do.
        let moves = Moves::since(saved, self.provenance.as_ref());
        change_in_recipe(saved, "weights", json!(self.weights), &|then, now| {
            moves.may_lead(then, now)
        })
    }
}

/// A key that the `saved` recipe lacks has not changed.
fn change_in_recipe(saved: &Header, key: &str, now: Value, is_same: IsSame) -> Option<String> {
    let then = relocated(saved.recipe.get(key)?, &now, is_same);
    json::differences(&json!({ key: then }), &json!({ key: now }), Keys::All)
}

fn saved_provenance(saved: &Header) -> Option<Provenance> {
    Provenance::deserialize(&saved.recipe[PROVENANCE]).ok()
}

/// Where a run had its weights, and where the same ones are now.
#[derive(Default)]
struct Moves {
    known: Vec<(PathBuf, PathBuf)>,
    /// Where the weights are, if the run has recorded no hash to hold them against.
    presumed_end: Option<PathBuf>,
}

impl Moves {
    fn since(saved: &Header, now: Option<&Provenance>) -> Self {
        let Some(now) = now else { return Self::default() };
        let then = saved_provenance(saved);
        let has_hash = then.is_some() || saved.frozen.is_some();
        let mut known = Vec::new();
        if let Some(then) = then.filter(|then| then.hash == now.hash) {
            known.push((then.source, now.source.clone()));
            known.extend(then.base.zip(now.base.clone()));
        }
        if let Some(frozen) = saved.frozen.as_ref().filter(|frozen| frozen.hash == now.hash) {
            known.push((frozen.source.clone(), now.source.clone()));
        }
        Self { known, presumed_end: (!has_hash && now.is_local).then(|| now.source.clone()) }
    }

    /// [`Self::leads`], or nothing is left at `then` that would speak against it.
    fn may_lead(&self, then: &Path, now: &Path) -> bool {
        self.leads(then, now) || (self.presumed_end.as_deref() == Some(now) && !then.exists())
    }

    /// Whether what was at `then` is at `now`: the weights, a file in their folder, or a folder around them.
    fn leads(&self, then: &Path, now: &Path) -> bool {
        let are_alike = |paths: [&Path; 2], folders: [&Path; 2]| {
            let rest = paths[0].strip_prefix(folders[0]);
            rest.is_ok() && rest == paths[1].strip_prefix(folders[1])
        };
        is_same_file(then, now)
            || self.known.iter().any(|(from, to)| {
                are_alike([then, now], [from, to]) || are_alike([from, to], [then, now])
            })
    }
}

/// Whether these are two spellings of one file or folder.
fn is_same_file(first: &Path, second: &Path) -> bool {
    first
        .canonicalize()
        .is_ok_and(|first| second.canonicalize().is_ok_and(|second| first == second))
}

/// The `saved` section as it would be written `now`: with today's name for each place that `is_same`.
fn relocated(saved: &Value, now: &Value, is_same: IsSame) -> Value {
    let mut section = json::redacted(saved);
    for (key, text) in json::texts(now) {
        if let Some(Value::String(then)) = json::at_key(&mut section, &key)
            && then != text
            && is_same(Path::new(then), Path::new(text))
        {
            *then = text.into();
        }
    }
    if let (Some(hash), Some(keys)) = (now.get(FILES_HASH), section.as_object_mut()) {
        let has_same_files = keys.insert(FILES_HASH.into(), hash.clone()).as_ref() == Some(hash);
        for key in FILE_KEYS.into_iter().filter(|_| has_same_files && !hash.is_null()) {
            keys.extend(now.get(key).map(|place| (key.into(), place.clone())));
        }
    }
    section
}
