//! Optimizers, schedules and parameter groups. All are plain data, so they can be set from YAML.
//!
//! ```
//! use candle_lightning::optim::{AdamW, Cosine, OptimizerConfig, Optimizers, ParamGroup};
//!
//! let optimizers: Optimizers = OptimizerConfig::new(AdamW::new(3e-4).weight_decay(0.1))
//!     .scheduler(Cosine::new().warmup_steps(100))
//!     .group(ParamGroup::max_rank(1).weight_decay(0.))
//!     .group(ParamGroup::named(["encoder"]).lr_scale(0.1))
//!     .into();
//! ```

mod adagrad;
mod adam;
mod config;
mod muon;
mod on_device;
mod plateau;
pub(crate) mod reduce;
mod rmsprop;
mod schedule;
mod scheduled;
mod sgd;
pub(crate) mod state;
mod whole;
mod workload;

use std::fmt::Debug;

pub use adagrad::Adagrad;
pub use adam::{Adam, AdamW, Lamb, SparseAdam};
use candle_core::Tensor;
pub use config::{OptimizerConfig, Optimizers, ParamGroup};
pub(crate) use config::{check_patterns, matches_name};
use dyn_clone::DynClone;
pub use muon::{AdjustLr, Muon};
pub use on_device::TensorShard;
pub use plateau::ReduceOnPlateau;
pub use reduce::ClipAlgorithm;
pub use rmsprop::RmsProp;
pub use schedule::{
    Constant, Cosine, Exponential, Interval, Linear, OneCycle, Schedule, StepDecay, Timeline,
};
pub(crate) use scheduled::{SavedSchedule, ScheduledOptimizer};
pub use sgd::Sgd;
pub use whole::WholeTensor;

use crate::nn::Parameter;
use crate::nn::flat::{self, Blend};
use crate::nn::internal::device;
use crate::nn::internal::device::FusedRule;
use crate::{Error, Result, ensure_config, nn};

/// A rule that changes weights. It holds only settings: the Trainer keeps its state, by parameter
/// name.
///
/// An elementwise rule implements [`Self::update`], which is called on several threads with a [`Shard`] of a
/// parameter at a time. Any other implements [`Self::needs_whole`] and [`Self::update_whole`].
#[typetag::serde(tag = "type")]
pub trait Optimizer: Debug + DynClone + Send + Sync {
    /// The learning rate before any schedule or group changes it.
    fn base_lr(&self) -> f64;

    /// The weight decay before any schedule or group changes it.
    fn base_weight_decay(&self) -> f64 {
        0.
    }

    /// Refuses senseless settings.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    /// Refuses settings that do not fit the model's `parameters`, such as a name that none has.
    fn validate_for(&self, _parameters: &[Parameter]) -> Result<()> {
        Ok(())
    }

    /// What it keeps for every weight. Each starts at zero.
    fn state_names(&self) -> Vec<&'static str> {
        Vec::new()
    }

    /// Those of [`Self::state_names`] that it keeps for this parameter; by default all.
    fn state_names_for(&self, _parameter: &Parameter) -> Vec<&'static str> {
        self.state_names()
    }

    /// Whether this parameter goes to [`Self::update_whole`]. It is asked when a run starts, and should go
    /// by the name and the shape.
    fn needs_whole(&self, _parameter: &Parameter) -> bool {
        false
    }

    /// Updates a parameter with tensor ops. With sharded state, each is updated by one replica.
    fn update_whole(&self, _step: &UpdateStep, _tensor: &mut WholeTensor) -> Result<()> {
        Err(Error::other("it needs the whole tensor, but has no update_whole"))
    }

    /// What this `step` does to the rows of an embedding that were not looked up. Unless that is [`Sparsity::Dense`], the
    /// [`Shard`] of such a table may hold only the other rows.
    fn sparsity(&self, _step: &UpdateStep) -> Sparsity {
        Sparsity::Dense
    }

    /// Updates a shard. A rule that needs sums over the whole parameter, such as norms, returns
    /// this shard's share of them instead, and changes the weights in [`Self::finish`].
    ///
    /// # Panics
    ///
    /// By default: only a rule that needs every parameter whole can do without it.
    fn update(&self, _step: &UpdateStep, _shard: &mut Shard) -> Option<[f64; 2]> {
        panic!(
            "{} has no `update` for the parameters that it does not need whole",
            self.typetag_name()
        )
    }

    /// The second pass, with the totals of what [`Self::update`] returned.
    fn finish(&self, _step: &UpdateStep, _totals: [f64; 2], _shard: &mut Shard) {}

    /// [`Self::update`] on a device other than the CPU. By default the tensors go through the CPU.
    fn update_tensors(
        &self,
        step: &UpdateStep,
        shard: &mut TensorShard,
    ) -> Result<Option<[f64; 2]>> {
        shard.through_host(|shard| self.update(step, shard))
    }

    /// [`Self::finish`] on such a device.
    fn finish_tensors(
        &self,
        step: &UpdateStep,
        totals: [f64; 2],
        shard: &mut TensorShard,
    ) -> Result<()> {
        shard.through_host(|shard| self.finish(step, totals, shard))
    }

    /// The same update as a CUDA kernel, which takes the place of [`Self::update_tensors`].
    #[doc(hidden)]
    fn fused_rule(&self, _step: &UpdateStep) -> Option<FusedRule> {
        None
    }

    /// The setting that a schedule of the momentum changes, if there is one.
    fn momentum_mut(&mut self) -> Option<&mut f64> {
        None
    }
}

dyn_clone::clone_trait_object!(Optimizer);

/// What an update does to those rows of a table that have no gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Sparsity {
    /// It changes them or their state, as momentum and weight decay do.
    Dense,
    /// A gradient of zero would change nothing, so they may be left out.
    Exact,
    /// They must be left out, since a gradient of zero would change them.
    Lazy,
}

/// Whether `rule` updates on CUDA by a kernel.
pub(crate) fn has_kernel(rule: &dyn Optimizer) -> bool {
    rule.fused_rule(&UpdateStep { lr: 0., weight_decay: 0., count: 1 }).is_some()
}

/// The values for one update of one parameter, after schedules and groups.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct UpdateStep {
    /// The learning rate.
    pub lr: f64,
    /// The weight decay.
    pub weight_decay: f64,
    /// How many updates this parameter has had, counting this one.
    pub count: u64,
}

/// Matching slices of a parameter, its gradient and its state.
#[derive(Debug)]
#[non_exhaustive]
pub struct Shard<'a> {
    /// The weights.
    pub weights: &'a mut [f32],
    /// The reduced and clipped gradient, which the optimizer may overwrite.
    pub gradient: &'a mut [f32],
    /// In the order of [`Optimizer::state_names`].
    pub state: Vec<&'a mut [f32]>,
}

/// Sets `follower` to `momentum · follower + (1 - momentum) · leader`, in place: the step of a
/// moving average, or of a teacher that follows its student. They must not share storage.
pub fn follow(follower: &Tensor, leader: &Tensor, momentum: f64) -> Result<()> {
    Ok(flat::blend_all(follow_or_plan(follower, leader, momentum)?.as_slice())?)
}

/// [`follow`]. On CUDA it only returns what to do, so that many tensors can follow in one launch.
pub(crate) fn follow_or_plan(
    follower: &Tensor,
    leader: &Tensor,
    momentum: f64,
) -> Result<Option<Blend>> {
    ensure_config!(
        follower.dims() == leader.dims(),
        "a tensor of {:?} cannot follow one of {:?}",
        follower.dims(),
        leader.dims()
    );
    let are_apart = flat::storage_address(follower) != flat::storage_address(leader);
    ensure_config!(are_apart, "a tensor cannot follow itself");
    nn::internal::context::need([follower, leader])?;
    let leader = &device::moved(leader, follower.device())?;
    if device::can_blend(follower) && device::can_blend(leader) {
        return Ok(Some(Blend {
            sum: follower.clone(),
            kept: momentum,
            term: Some(leader.clone()),
            share: 1. - momentum,
        }));
    }
    if !follower.device().is_cpu() || follower.dtype() != candle_core::DType::F32 {
        let moved = ((follower.detach() * momentum)? + (leader.detach() * (1. - momentum))?)?;
        follower.flatten_all()?.slice_set(&moved.flatten_all()?, 0, 0)?;
        return Ok(None);
    }
    let share = (1. - momentum) as f32;
    nn::with_slice(leader, |leader| {
        nn::with_slices_mut(&[follower], |mut slices| move_towards(slices[0], leader, share))
    })??;
    Ok(None)
}

fn move_towards(values: &mut [f32], targets: &[f32], share: f32) {
    let chunk = nn::internal::parallel::items_per_task(targets.len(), 1);
    let parts = values.chunks_mut(chunk).zip(targets.chunks(chunk));
    nn::internal::parallel::for_each_part(parts, |(values, targets)| {
        for (value, target) in values.iter_mut().zip(targets) {
            *value += share * (target - *value);
        }
    });
}

fn check_non_negative(key: &str, value: f64) -> Result<()> {
    ensure_config!(
        value.is_finite() && value >= 0.,
        "{key} must be a number from 0 up, got {value}"
    );
    Ok(())
}

fn check_decay_rate(key: &str, value: f64) -> Result<()> {
    ensure_config!(
        (0.0..1.0).contains(&value),
        "{key} must be at least 0 and below 1, got {value}"
    );
    Ok(())
}
