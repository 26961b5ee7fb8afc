//! Which model a run trains: its hyperparameters, and the weights that it started from.

use serde_json::{Value, json};

use super::sections::section_changes;
use crate::Result;
use crate::checkpoint::Header;
use crate::json::{self, Keys};
use crate::module::LightningModule;
use crate::trainer::config::{Layout, TrainerBuilder};

/// The model's part of a run's description.
pub(super) struct ModelDescription {
    module: &'static str,
    hparams: Value,
    weights: Option<String>,
    rules: Value,
    /// Brings saved hyperparameters up to date.
    modernise: fn(&Value) -> Option<Value>,
}

impl ModelDescription {
    pub fn new<M: LightningModule>(
        config: &TrainerBuilder,
        layout: &Layout,
        hparams: &M::Config,
    ) -> Result<Self> {
        let TrainerBuilder { rename_weights, fresh_layers, unused_weights, .. } = config;
        let has_rules = rename_weights.len() + fresh_layers.len() + unused_weights.len() > 0;
        let weights = match &config.handover {
            // Each process may have buffers of its own, and the run starts from the first one's.
            Some(earlier) => Some(layout.instances.from_first(|| {
                Ok(format!("a model in memory with the hash {:016x}", earlier.hash))
            })?),
            None => config.weights.as_ref().map(|path| path.to_string_lossy().into_owned()),
        };
        Ok(Self {
            module: M::name(),
            hparams: json::to_value(hparams)?,
            weights,
            rules: json!(has_rules.then_some((rename_weights, fresh_layers, unused_weights))),
            modernise: json::modernise::<M::Config>,
        })
    }

    /// Adds it to these parts of a checkpoint's header.
    pub fn record(&self, identity: &mut Value, recipe: &mut Value) {
        identity["model"] = self.hparams.clone();
        json::merge(recipe, &self.origin());
    }

    /// Why the weights of the `saved` run do not fit this model, if they do not.
    pub fn misfit(&self, saved: &Header) -> Option<String> {
        section_changes("model", &saved.identity["model"], &self.hparams, self.modernise)
    }

    /// How the `saved` run started otherwise, if it did. Then `resume=last` passes over it.
    pub fn other_start(&self, saved: &Header) -> Option<String> {
        json::differences(&saved.recipe, &self.origin(), Keys::Shared)
    }

    fn origin(&self) -> Value {
        json!({ "module": self.module, "weights": self.weights, "rules for the weights": self.rules })
    }
}
