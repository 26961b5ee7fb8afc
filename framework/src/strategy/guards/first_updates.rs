//! Finding the parts of a model that are meant to learn and never will.

use candle_core::{Device, Tensor};

use crate::distributed::Instances;
use crate::json::abridged;
use crate::nn::internal::{Replicated, Usage};
use crate::nn::{self, Gradients, ParamStore, Parameter};
use crate::{Error, Result};

/// How many updates a parameter gets to show that it can learn.
const PATIENCE: usize = 100;

/// What is checked in each optimizer's first updates. Most models are through after one.
pub(in crate::strategy) struct FirstUpdateChecks {
    store: ParamStore,
    allows_unused: bool,
    total_steps: Option<usize>,
    /// By optimizer, and `None` once it has passed.
    watches: Vec<Option<Watch>>,
}

/// The parameters of one optimizer, by their positions, that one update could not clear.
#[derive(Clone, Default)]
struct Watch {
    updates: usize,
    /// Without a gradient so far, like an expert that has had no token.
    unreached: Vec<usize>,
    /// Zeros from a bare `vb.get`, whose gradients have all been zero.
    dormant: Vec<usize>,
}

/// One optimizer's turn, with its gradients reduced.
pub(in crate::strategy) struct Update<'a> {
    pub optimizer_idx: usize,
    pub global_step: usize,
    /// False if this process has had no micro batch that counts.
    pub has_stepped_here: bool,
    pub trained: &'a [Trained<'a>],
    /// The gradient, or this process's shares of it.
    pub sets: &'a [Gradients],
    /// The processes that have shares.
    pub sharers: Option<&'a Instances>,
}

impl Update<'_> {
    /// Whether a parameter is all zeros, and whether its gradient is.
    fn are_zeros(&self, one: &Trained) -> Result<[bool; 2]> {
        let has_any = |tensors: &[Tensor]| -> Result<bool> {
            tensors.iter().try_fold(false, |any, tensor| Ok(any || !is_all(tensor, 0.)?))
        };
        let weights = match one.parameter.shards() {
            [] => vec![one.parameter.variable().detach()],
            shards => shards.iter().map(|shard| shard.values.detach()).collect(),
        };
        let sums =
            self.sets.iter().filter_map(|set| set.tensor(one.position, &Device::Cpu).transpose());
        let own = [has_any(&weights)?, has_any(&sums.collect::<Result<Vec<_>, _>>()?)?];
        Ok(self.sharers.map_or(Ok(own), |all| all.any(own))?.map(|has_any| !has_any))
    }
}

/// A parameter that an optimizer trains.
pub(in crate::strategy) struct Trained<'a> {
    pub position: usize,
    pub parameter: &'a Parameter,
    /// On any replica.
    pub has_gradient: bool,
}

impl FirstUpdateChecks {
    pub fn new(
        store: &ParamStore,
        is_due: Vec<bool>,
        allows_unused: bool,
        total_steps: Option<usize>,
    ) -> Self {
        let watches = is_due.into_iter().map(|is_due| is_due.then(Watch::default)).collect();
        Self { store: store.clone(), allows_unused, total_steps, watches }
    }

    pub fn is_due(&self, optimizer_idx: usize) -> bool {
        self.watches[optimizer_idx].is_some()
    }

    /// Looks at the gradients of one update, before they are applied.
    pub fn run(&mut self, update: &Update) -> Result<()> {
        let &Update { optimizer_idx, global_step, has_stepped_here, trained, .. } = update;
        let Some(mut watch) = self.watches[optimizer_idx].take() else { return Ok(()) };
        let is_first = watch.updates == 0;
        if is_first {
            if has_stepped_here {
                refuse_idle_norms(&self.store, trained)?;
            }
            if self.allows_unused {
                return Ok(());
            }
            refuse_cut(trained)?;
        }
        let mut unreached = Vec::new();
        let mut dormant = Vec::new();
        for one in trained {
            let is_watched = |watched: &[usize]| is_first || watched.contains(&one.position);
            if is_watched(&watch.unreached) && !one.has_gradient && !one.is_idle_layer() {
                unreached.push(one);
            }
            if is_watched(&watch.dormant) && one.is_dormant(update)? {
                dormant.push(one);
            }
        }
        watch.updates += 1;
        if watch.updates >= PATIENCE || self.total_steps == Some(global_step + 1) {
            refuse_unreached(&unreached, watch.updates)?;
            refuse_dormant(&dormant, update)?;
        }
        if !unreached.is_empty() || !dormant.is_empty() {
            watch.unreached = unreached.iter().map(|one| one.position).collect();
            watch.dormant = dormant.iter().map(|one| one.position).collect();
            self.watches[optimizer_idx] = Some(watch);
        }
        Ok(())
    }
}

impl Trained<'_> {
    /// Whether it belongs to a linear layer that the step did not call.
    fn is_idle_layer(&self) -> bool {
        Usage::of(self.parameter).is_of_linear_layer && !Usage::of(self.parameter).was_cut_off
    }

    /// Whether the two could be the same part of two experts.
    fn resembles(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|one| {
            let last = one.parameter.name().rsplit('.').next().unwrap_or_default();
            (last.replace(|letter: char| letter.is_ascii_digit(), ""), one.parameter.shape().dims())
        });
        own == others
    }

    fn is_dormant(&self, update: &Update) -> Result<bool> {
        Ok(Usage::of(self.parameter).started_as_bare_zeros
            && self.parameter.shape().rank() > 1
            && update.are_zeros(self)? == [true, true])
    }
}

/// Refuses the parameters without a gradient that cannot be waiting for their turn: a layer did use them,
/// or nothing like them has a gradient.
fn refuse_cut(trained: &[Trained]) -> Result<()> {
    let has_twin =
        |one: &Trained| trained.iter().any(|other| other.has_gradient && one.resembles(other));
    let is_cut = |one: &&Trained| {
        !one.has_gradient && (Usage::of(one.parameter).was_cut_off || !has_twin(one))
    };
    refuse_unreached(&trained.iter().filter(is_cut).collect::<Vec<_>>(), 1)
}

fn refuse_unreached(unreached: &[&Trained], updates: usize) -> Result<()> {
    if unreached.is_empty() {
        return Ok(());
    }
    let when = if updates == 1 { "the first update".into() } else { format!("{updates} updates") };
    Err(Error::Training(format!(
        "in {when} no gradient reached these trainable parameters: {}. Either the loss does not use them, or \
         something between them and the loss stops gradients: a `detach`, or candle-nn's LayerNorm, RmsNorm, \
         softmax_last_dim or rope, which candle_lightning::nn replaces. If that is intended, or only some batches \
         use them, freeze them or set trainer.allow_unused_parameters",
        names(unreached)
    )))
}

/// Models written for inference get their tensors without an `Init`, since they expect a file to have them.
fn refuse_dormant(dormant: &[&Trained], update: &Update) -> Result<()> {
    if dormant.is_empty() {
        return Ok(());
    }
    for one in update.trained {
        // An output layer or a gate that is about to leave zero may let a gradient through to them.
        if update.are_zeros(one)? == [true, false] {
            return Ok(());
        }
    }
    Err(Error::Training(format!(
        "these parameters do not learn, since they are all zeros and so was their gradient in every update: {}. \
         `vb.get` makes zeros where there are no weights, so give an `Init` to `get_with_hints`, or compute a \
         constant without `vb`. If that is intended, freeze them or set trainer.allow_unused_parameters",
        names(dormant)
    )))
}

/// Refuses the batch norms that have been part of a step, but still have the statistics of a new one.
fn refuse_idle_norms(store: &ParamStore, trained: &[Trained]) -> Result<()> {
    let buffers = store.buffers(0);
    let is_still = |name: String, start| match buffers.iter().find(|(known, _)| *known == name) {
        Some((_, buffer)) if !Replicated(store).is_loaded(&name) => is_all(buffer, start),
        _ => Ok(false),
    };
    let mut idle = Vec::new();
    for one in trained.iter().filter(|one| one.has_gradient && one.parameter.train_bn()) {
        if let Some(prefix) = one.parameter.name().strip_suffix("weight")
            && !Usage::of(one.parameter).has_tracked_statistics
            && is_still(format!("{prefix}running_var"), 1.)?
            && is_still(format!("{prefix}running_mean"), 0.)?
        {
            idle.push(prefix.trim_end_matches('.'));
        }
    }
    if idle.is_empty() {
        return Ok(());
    }
    Err(Error::Training(format!(
        "these batch norms are trained from scratch but did not run in training mode, so they would never \
         normalise: {}. Call forward_t(x, true) in training_step. If that is intended, give their ParamGroup \
         train_bn(false)",
        abridged(&idle, ", ")
    )))
}

fn names(parameters: &[&Trained]) -> String {
    abridged(&parameters.iter().map(|one| one.parameter.name()).collect::<Vec<_>>(), ", ")
}

fn is_all(tensor: &Tensor, wanted: f32) -> Result<bool> {
    let on_cpu = tensor.detach().to_device(&Device::Cpu)?;
    Ok(nn::with_slice(&on_cpu, |values: &[f32]| values.iter().all(|&value| value == wanted))?)
}
