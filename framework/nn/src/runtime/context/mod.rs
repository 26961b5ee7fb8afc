//! What a thread knows of the step that it is running, since Candle's signatures carry no context.

mod checks;
pub(crate) mod lease;
mod mode;
mod observer;
mod returned;
pub(crate) mod schedule;
mod statistics;
mod survey;
mod timeline;
mod trace;

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use candle_core::{Tensor, TensorId};

use self::schedule::{Boundary, Scheduler};
use self::timeline::Timeline;
use super::isa::Isa;
use super::local::with_field;
use super::random::Rng;
use super::rounding::{GradientSizes, Precision};

pub(crate) use checks::{CheckLog, checks};
pub use checks::{Checks, leave_for_checks, with_checks};
pub use mode::{enable_grad, is_grad_enabled, no_grad, step};
pub(crate) use mode::{is_training_step, with_mode_lock, with_own_timeline, without_mode_lock};
pub(crate) use observer::{Observer, Watch};
pub use observer::{OpCost, OpCosts, profiled};
pub use returned::recognise_results_of;
pub(crate) use statistics::StatisticsLogger;
pub use statistics::{BatchStatistic, StatisticsLog, Tracking, logging_statistics};
pub use survey::Visit;
pub(crate) use survey::{Footprint, Survey};
pub(crate) use timeline::{Mode, Moment};
pub use trace::tracing;

thread_local! {
    static CONTEXT: RefCell<Context> = RefCell::default();
}

/// A thread's settings, in three parts that differ in who inherits them.
#[derive(Default)]
pub(crate) struct Context {
    /// Inherited by the parts of a kernel, and by tasks.
    pub kernels: KernelSettings,
    /// Inherited by the tasks of [`parallel::map`](crate::parallel::map).
    pub step: StepSettings,
    /// Inherited by no one.
    pub own: ThreadState,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct KernelSettings {
    /// `None` is the best that this processor has.
    pub isa: Option<Isa>,
    /// How many threads a kernel may use. `None` is one for each core.
    pub threads: Option<usize>,
    /// Whether ops take their composed form on every device.
    pub is_composed: bool,
    /// `None` is full precision.
    pub precision: Option<Precision>,
    /// Whether, in that precision, layers on CUDA hand each other 16 bits instead of f32.
    pub has_half_activations: bool,
    /// Whether someone will ask a GPU for the bad labels and ids that it has found, so that layers need not.
    pub defers_faults: bool,
    /// In bytes, for one matrix product or convolution.
    pub scratch_limit: Option<usize>,
}

#[derive(Clone)]
pub(crate) struct StepSettings {
    pub is_grad_enabled: bool,
    pub timeline: Arc<Timeline>,
    /// For layers that drop out although their callers know nothing of it.
    pub is_training_step: bool,
    pub frozen: Option<Arc<dyn Frozen>>,
    /// If set, what adapters and trained rows are, by the names of their parameters. Those that it lacks are off.
    pub adapters: OtherAdapters,
    /// Overrides the momentum of every batch norm.
    pub norm_momentum: Option<f64>,
    /// Set in the steps that a strategy runs, which decides when norms change their buffers.
    pub statistics: Option<Arc<StatisticsLogger>>,
    /// Whether this is a block's second run.
    pub is_recomputing: bool,
    /// Whether this is one of several tasks of a step, where blocks are plain calls.
    pub is_side_task: bool,
    /// Set where sharded weights can be used. A task of a step has none, since only one thread may ask for them.
    pub lease: Option<Arc<dyn lease::Lease>>,
    pub observer: Observer,
}

#[derive(Default)]
pub(crate) struct ThreadState {
    /// `None` until the first draw, which then starts from seed 0.
    pub rng: Option<Rng>,
    pub scheduler: Option<Arc<dyn Scheduler>>,
    /// Those that the scheduled forward pass has crossed.
    pub boundaries: Vec<Boundary>,
    pub gradient_sizes: GradientSizes,
    /// The ops of the last graph that was too deep for this thread's stack to drop recursively. While
    /// they are listed here, dropping the loss frees nothing; dropping the list frees them one by one.
    pub deep_graph: Option<Box<dyn Any>>,
    #[cfg(test)]
    pub pretends_unreadable_graph: bool,
}

/// Says what of a model is not being trained.
pub(crate) trait Frozen: Send + Sync {
    /// Whether a variable is a frozen parameter.
    fn is_frozen(&self, variable: TensorId) -> bool;

    /// Whether the batch norm with this weight stays in evaluation mode.
    fn keeps_statistics(&self, weight: TensorId) -> bool;

    /// The batch norm with this weight runs in training mode.
    fn note_tracking(&self, weight: TensorId);
}

impl Default for StepSettings {
    fn default() -> Self {
        Self {
            is_grad_enabled: true,
            timeline: Arc::new(Timeline::new(None, true)),
            is_training_step: false,
            frozen: None,
            adapters: None,
            norm_momentum: None,
            statistics: None,
            is_recomputing: false,
            is_side_task: false,
            lease: None,
            observer: Observer::default(),
        }
    }
}

impl Context {
    /// Reads this thread's context, which `f` must not change.
    pub fn read<R>(f: impl FnOnce(&Self) -> R) -> R {
        CONTEXT.with_borrow(f)
    }

    /// Changes this thread's context, until a [`Self::with`] around the call restores that field.
    pub fn write<R>(f: impl FnOnce(&mut Self) -> R) -> R {
        CONTEXT.with_borrow_mut(f)
    }

    /// Runs `f` with one `field` set to `value`.
    pub fn with<T, R>(field: fn(&mut Self) -> &mut T, value: T, f: impl FnOnce() -> R) -> R {
        with_field(&CONTEXT, field, value, f)
    }

    #[inline]
    pub fn kernels() -> KernelSettings {
        Self::read(|context| context.kernels)
    }

    /// The instruction set that this thread's kernels use.
    #[inline]
    pub fn isa() -> Isa {
        Self::kernels().isa.unwrap_or_else(Isa::best)
    }
}

/// Runs `f` with `rng` as the source of dropout masks and of [`fork_rng`].
pub fn with_rng<R>(rng: Rng, f: impl FnOnce() -> R) -> R {
    Context::with(|context| &mut context.own.rng, Some(rng), f)
}

/// Splits an independent generator off this thread's stream, which starts from seed 0 unless
/// [`with_rng`] says otherwise.
pub fn fork_rng() -> Rng {
    Context::write(|context| context.own.rng.get_or_insert_with(|| Rng::new(0)).fork())
}

/// A copy of this thread's generator, which draws what that would draw next.
pub(crate) fn current_rng() -> Rng {
    Context::read(|context| context.own.rng.clone()).unwrap_or_else(|| Rng::new(0))
}

/// Runs `f` with every batch norm using `momentum`. Passing 1/n for the nth batch makes the running
/// statistics plain averages.
pub fn with_batch_norm_momentum<R>(momentum: f64, f: impl FnOnce() -> R) -> R {
    Context::with(|context| &mut context.step.norm_momentum, Some(momentum), f)
}

/// What takes the place of a model's adapters, if anything.
pub(crate) type OtherAdapters = Option<Arc<BTreeMap<String, Tensor>>>;

pub(crate) fn other_adapters() -> OtherAdapters {
    Context::read(|context| context.step.adapters.clone())
}

pub(crate) fn with_other_adapters<R>(adapters: OtherAdapters, f: impl FnOnce() -> R) -> R {
    Context::with(|context| &mut context.step.adapters, adapters, f)
}

/// Runs `f` with layers composed of Candle's own ops, as they are on Metal.
pub fn composed<R>(f: impl FnOnce() -> R) -> R {
    Context::with(|context| &mut context.kernels.is_composed, true, f)
}

/// Runs `f` on the kernels that processors without vector instructions use.
pub fn portable<R>(f: impl FnOnce() -> R) -> R {
    with_isa(Isa::Portable, f)
}

pub(crate) fn with_isa<R>(isa: Isa, f: impl FnOnce() -> R) -> R {
    Context::with(|context| &mut context.kernels.isa, Some(isa), f)
}
