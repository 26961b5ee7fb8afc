//! What `configure_optimizers` returns.

use std::num::NonZero;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use super::{Constant, Optimizer, Schedule};
use crate::json::abridged;
use crate::nn::Parameter;
use crate::{Result, ensure_config, settings};

/// The optimizers of a module, usually one; any [`Optimizer`] or [`OptimizerConfig`] converts.
///
/// Several take turns within each update, as a GAN's do: `training_step` runs on the same batches
/// for each, sees which in [`Step::optimizer_idx`](crate::Step::optimizer_idx), and trains only
/// that one's parameters.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Optimizers(pub(crate) Vec<OptimizerConfig>);

impl<O: Optimizer + 'static> From<O> for Optimizers {
    fn from(optimizer: O) -> Self {
        OptimizerConfig::new(optimizer).into()
    }
}

impl From<OptimizerConfig> for Optimizers {
    fn from(config: OptimizerConfig) -> Self {
        Self(vec![config])
    }
}

impl<const N: usize> From<[OptimizerConfig; N]> for Optimizers {
    fn from(configs: [OptimizerConfig; N]) -> Self {
        Self(configs.into())
    }
}

/// An optimizer with its schedules and parameter groups.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OptimizerConfig {
    pub(crate) optimizer: Box<dyn Optimizer>,
    #[serde(default = "constant_schedule")]
    pub(crate) scheduler: Box<dyn Schedule>,
    #[serde(default = "constant_schedule")]
    pub(crate) weight_decay_scheduler: Box<dyn Schedule>,
    #[serde(default)]
    pub(crate) param_groups: Vec<ParamGroup>,
    /// Patterns for the parameters that it trains; none means all.
    #[serde(default)]
    pub(crate) parameters: Vec<String>,
    /// The global batch size that the rates are meant for, if they scale with it.
    #[serde(default)]
    pub(crate) lr_batch_size: Option<NonZero<usize>>,
}

fn constant_schedule() -> Box<dyn Schedule> {
    Box::new(Constant::new())
}

impl OptimizerConfig {
    /// Its keys, which stand at the top level of a configuration with one optimizer.
    pub(crate) const KEYS: [&str; 6] = [
        "lr_batch_size",
        "optimizer",
        "scheduler",
        "weight_decay_scheduler",
        "param_groups",
        "parameters",
    ];

    /// `optimizer` on all parameters, at a constant rate.
    pub fn new(optimizer: impl Optimizer + 'static) -> Self {
        Self {
            optimizer: Box::new(optimizer),
            scheduler: constant_schedule(),
            weight_decay_scheduler: constant_schedule(),
            param_groups: Vec::new(),
            parameters: Vec::new(),
            lr_batch_size: None,
        }
    }

    /// Multiplies the learning rate by a schedule.
    pub fn scheduler(self, schedule: impl Schedule + 'static) -> Self {
        Self { scheduler: Box::new(schedule), ..self }
    }

    /// Multiplies the weight decay by a schedule.
    pub fn weight_decay_scheduler(self, schedule: impl Schedule + 'static) -> Self {
        Self { weight_decay_scheduler: Box::new(schedule), ..self }
    }

    /// Says that the rates are meant for updates of this many samples, and grow in proportion to the
    /// run's global batch. 0 means that they do not.
    pub fn lr_batch_size(self, samples: usize) -> Self {
        Self { lr_batch_size: NonZero::new(samples), ..self }
    }

    /// Adds a group. Every group that a parameter is in applies to it, in order.
    pub fn group(mut self, group: ParamGroup) -> Self {
        self.param_groups.push(group);
        self
    }

    /// Trains only the parameters that match these [patterns](ParamGroup::named).
    pub fn parameters(self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { parameters: patterns.into_iter().map(Into::into).collect(), ..self }
    }
}

settings! {
    /// Settings for the parameters that have certain names, or a certain rank.
    pub struct ParamGroup {
        /// Patterns as for [`Self::named`]; none means every name.
        names: Vec<String> = Vec::new(),
        /// Leaves out parameters with more dimensions than this.
        up_to_rank: Option<usize> => usize = None,
        /// Replaces the learning rate.
        lr: Option<f64> => f64 = None,
        /// Multiplies the learning rate.
        lr_scale: f64 = 1.,
        /// Replaces the weight decay.
        weight_decay: Option<f64> => f64 = None,
        /// Freezes the parameters, or thaws what an earlier group froze.
        frozen: Option<bool> => bool = None,
        /// With false, the batch norms among the parameters keep their running statistics, and normalise by
        /// those in training too. Freezing alone leaves the statistics moving, as in PyTorch.
        train_bn: Option<bool> => bool = None,
        /// Replaces the optimizer, with its rate and decay: for other betas, say.
        optimizer: Option<Box<dyn Optimizer>> => Box<dyn Optimizer> = None,
    }
}

impl ParamGroup {
    /// The parameters that match any of `patterns`. A pattern is a name (`fc.bias`) or the name of
    /// a layer (`encoder`), in which `*` stands for any text and `?` for one character.
    pub fn named(patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        Self::default().names(patterns.into_iter().map(Into::into).collect())
    }

    /// The parameters with at most `rank` dimensions; 1 means gains and biases.
    pub fn max_rank(rank: usize) -> Self {
        Self::default().up_to_rank(rank)
    }

    pub(super) fn contains(&self, parameter: &Parameter) -> bool {
        let has_name = self.names.is_empty() || matches_name(&self.names, parameter.name());
        let has_rank = self.up_to_rank.is_none_or(|rank| parameter.shape().rank() <= rank);
        has_name && has_rank
    }
}

/// Whether any of the [patterns](ParamGroup::named) matches the parameter called `name`.
pub(crate) fn matches_name(patterns: &[String], name: &str) -> bool {
    patterns.iter().any(|pattern| matches_pattern(pattern, name))
}

/// A pattern matches `a.b.weight` if it matches that, or one of the layers `a.b` and `a`.
fn matches_pattern(pattern: &str, name: &str) -> bool {
    // Most have no wildcard, and a model may have a thousand groups.
    if !pattern.contains(['*', '?']) {
        return name
            .strip_prefix(pattern)
            .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    }
    let pattern = WildMatch::new(pattern);
    let mut layers = name.match_indices('.').map(|(dot, _)| &name[..dot]);
    layers.any(|layer| pattern.matches(layer)) || pattern.matches(name)
}

/// Refuses a pattern that matches no parameter, since it is most likely a typing mistake.
pub(crate) fn check_patterns(patterns: &[String], parameters: &[Parameter]) -> Result<()> {
    let names = || parameters.iter().map(Parameter::name);
    for pattern in patterns {
        ensure_config!(
            names().any(|name| matches_pattern(pattern, name)),
            "{pattern:?} matches none of the parameters: {}",
            abridged(&names().collect::<Vec<_>>(), ", ")
        );
    }
    Ok(())
}
