//! Thread-scoped settings that layers read, since Candle's signatures carry no context. The
//! tasks that [`parallel`](crate::parallel) runs inherit them; a thread of your own does not.
//!
//! ```
//! use candle_lightning_nn::{candle::*, context, ops};
//!
//! let x = Var::new(&[-1f32, 2.], &Device::Cpu)?;
//! assert!(!context::no_grad(|| ops::relu(&x))?.track_op());
//! # Ok::<(), Error>(())
//! ```

mod backend;
mod observer;
mod returned;
mod scope;
mod statistics;
mod timeline;
mod trace;

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;
use std::thread::LocalKey;

use candle_core::{Tensor, TensorId};
use rustc_hash::FxHashSet;

pub(crate) use backend::{BACKEND, Backend, Isa, is_tuned, with_backend};
pub use observer::{Checks, OpCost, OpCosts};
pub(crate) use observer::{Fingerprint, Observer};
#[doc(hidden)]
pub use returned::recognise_results_of;
pub(crate) use scope::{Frozen, Scope};
#[doc(hidden)]
pub use statistics::{BatchStatistic, StatisticsLog, Tracking, logging_statistics};
pub(crate) use timeline::{Mode, Moment};
#[doc(hidden)]
pub use trace::tracing;

use crate::random::Rng;

thread_local! {
    static RNG: Cell<Option<Rng>> = const { Cell::new(None) };
    /// The ops of the last graph that was too deep for this thread's stack to drop recursively. While
    /// they are listed here, dropping the loss frees nothing; dropping the list frees them one by one.
    pub(crate) static DEEP_GRAPH: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) };
}

/// Runs `f` with `key` set to `value`, and restores it afterwards, on a panic too.
pub(crate) fn scoped<T, R>(key: &'static LocalKey<Cell<T>>, value: T, f: impl FnOnce() -> R) -> R {
    struct Restore<T: 'static> {
        key: &'static LocalKey<Cell<T>>,
        previous: Option<T>,
    }
    impl<T> Drop for Restore<T> {
        fn drop(&mut self) {
            if let Some(previous) = self.previous.take() {
                self.key.set(previous);
            }
        }
    }
    let previous = key.replace(value);
    let _restore = Restore { key, previous: Some(previous) };
    f()
}

/// Lends `f` the value of a thread-local that is not `Copy`.
pub(crate) fn peek<T, R>(
    key: &'static LocalKey<Cell<Option<T>>>,
    f: impl FnOnce(&mut Option<T>) -> R,
) -> R {
    let mut value = key.take();
    let result = f(&mut value);
    key.set(value);
    result
}

/// Runs `f` without gradients: what it computes is a constant to [`autograd`](crate::autograd) and
/// the Trainer. This crate's layers record nothing.
///
/// `Tensor` methods still do, so the result is detached if it is a tensor, two or three, an `Option` or a
/// `Vec` of them, or a recurrent state, in a `Result` or not. `detach` any other that you keep for long,
/// hand to another thread, or use with Candle's `backward()`.
pub fn no_grad<R>(f: impl FnOnce() -> R) -> R {
    let mut result = with_grad_mode(false, f);
    returned::visit_tensors(&mut result, &mut detach_if_constant);
    result
}

/// What was made outside `no_grad`, or inside an `enable_grad` within it, keeps its history.
fn detach_if_constant(x: &mut Tensor) {
    let was_made_without = |scope: &Scope| scope.timeline.mode_at(Moment::of(x)) == Mode::Disabled;
    if x.track_op() && !x.is_variable() && Scope::read(was_made_without) {
        leave_for_checks(x);
        *x = x.detach();
    }
}

/// Runs `f` with gradients, also inside [`no_grad`] or an evaluation step.
pub fn enable_grad<R>(f: impl FnOnce() -> R) -> R {
    with_grad_mode(true, f)
}

fn with_grad_mode<R>(is_grad_enabled: bool, f: impl FnOnce() -> R) -> R {
    let outer = Scope::current();
    if outer.is_grad_enabled == is_grad_enabled {
        return f();
    }
    let inner = Scope { is_grad_enabled, ..outer.clone() };
    outer.step_aside(|| inner.join(f))
}

/// False inside [`no_grad`].
pub fn is_grad_enabled() -> bool {
    Scope::read(|scope| scope.is_grad_enabled)
}

/// Runs `f` as one step among others that may run at the same time, with gradients if it `is_training`.
#[doc(hidden)]
pub fn step<R>(is_training: bool, f: impl FnOnce() -> R) -> R {
    let scope = Scope {
        is_grad_enabled: is_training,
        is_training_step: is_training,
        is_side_task: false,
        ..Scope::current()
    };
    scope.run_apart(f)
}

/// Whether this is a training step, outside `no_grad`.
pub(crate) fn is_training_step() -> bool {
    Scope::read(|scope| scope.is_training_step && scope.is_grad_enabled)
}

/// Runs a forward and a backward pass under these `checks`.
pub fn with_checks<R>(checks: Checks, f: impl FnOnce() -> R) -> R {
    let (result, _) = observed(checks, false, f);
    result
}

/// [`with_checks`], which also times each op if `is_profiled`.
#[doc(hidden)]
pub fn observed<R>(checks: Checks, is_profiled: bool, f: impl FnOnce() -> R) -> (R, OpCosts) {
    let costs = is_profiled.then(Default::default);
    let observer = Arc::new(Observer { checks, costs, ..Observer::default() });
    let result = Scope { observer: Some(observer.clone()), ..Scope::current() }.run(f);
    let costs = match &observer.costs {
        Some(costs) => std::mem::take(&mut *costs.lock()),
        None => OpCosts::new(),
    };
    (result, costs)
}

pub(crate) fn checks() -> Checks {
    Scope::read(|scope| match &scope.observer {
        Some(observer) => observer.checks,
        None => Checks::default(),
    })
}

/// Has the ops behind `x` checked soon, where it is about to lose its history or to be read as numbers.
#[doc(hidden)]
pub fn leave_for_checks(x: &Tensor) {
    if !x.track_op() || x.is_variable() {
        return;
    }
    Scope::read(|scope| match &scope.observer {
        Some(observer) if observer.checks != Checks::None && !scope.is_in_rule => {
            observer.left.lock().push(x.clone());
        }
        _ => {}
    });
}

/// Under [`Checks::Values`], notes the variables among the `inputs` of one of our ops. One that has run on
/// nothing, such as an expert without tokens, has not used them.
pub(crate) fn note_variables(inputs: &[&Tensor]) {
    Scope::read(|scope| {
        if let Some(observer) = &scope.observer
            && observer.checks == Checks::Values
            && inputs.iter().all(|x| x.elem_count() > 0)
        {
            let variables = inputs.iter().filter(|x| x.is_variable());
            observer.variables.lock().extend(variables.map(|x| x.id()));
        }
    });
}

/// Takes what [`note_variables`] has noted.
pub(crate) fn take_used_variables() -> FxHashSet<TensorId> {
    Scope::read(|scope| match &scope.observer {
        Some(observer) => std::mem::take(&mut *observer.variables.lock()),
        None => FxHashSet::default(),
    })
}

/// The observer, if ops are being timed.
pub(crate) fn profiler() -> Option<Arc<Observer>> {
    Scope::read(|scope| {
        let observer = scope.observer.as_ref()?;
        let is_timing = observer.costs.is_some() && !scope.is_in_rule;
        is_timing.then(|| observer.clone())
    })
}

/// Runs `f` with `rng` as the source of dropout masks and of [`fork_rng`].
pub fn with_rng<R>(rng: Rng, f: impl FnOnce() -> R) -> R {
    scoped(&RNG, Some(rng), f)
}

/// Splits an independent generator off this thread's stream, which starts from seed 0 unless
/// [`with_rng`] says otherwise.
pub fn fork_rng() -> Rng {
    peek(&RNG, |rng| rng.get_or_insert_with(|| Rng::new(0)).fork())
}

/// A copy of this thread's generator, which draws what that would draw next.
pub(crate) fn current_rng() -> Rng {
    peek(&RNG, |rng| rng.get_or_insert_with(|| Rng::new(0)).clone())
}

/// Runs `f` with every batch norm using `momentum`. Passing 1/n for the nth batch makes the running
/// statistics plain averages.
pub fn with_batch_norm_momentum<R>(momentum: f64, f: impl FnOnce() -> R) -> R {
    Scope { norm_momentum: Some(momentum), ..Scope::current() }.run(f)
}

/// Runs `f` with layers composed of Candle's own ops, as they are on Metal.
pub fn composed<R>(f: impl FnOnce() -> R) -> R {
    with_backend(|backend| &mut backend.composed, true, f)
}

/// Runs `f` on the kernels that processors without vector instructions use.
pub fn portable<R>(f: impl FnOnce() -> R) -> R {
    with_isa(Isa::Portable, f)
}

pub(crate) fn with_isa<R>(isa: Isa, f: impl FnOnce() -> R) -> R {
    with_backend(|backend| &mut backend.isa, Some(isa), f)
}
