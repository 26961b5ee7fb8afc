//! Turning gradients off and on.
//!
//! A [`Timeline`] tells by its number whether a tensor was made without gradients, so all threads of one step
//! must be in the same mode. The *mode lock* ensures that: a thread holds it while it may make tensors, any number
//! may hold it in one mode, and a thread that wants the other mode waits until they have released it. Steps that
//! run at the same time have a timeline each, and so never wait for each other.

use std::sync::Arc;

use candle_core::Tensor;

use super::checks::leave_for_checks;
use super::timeline::{Mode, Moment, Timeline};
use super::{Context, StepSettings, returned};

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
    let mode = || Context::read(|context| context.step.timeline.mode_at(Moment::of(x)));
    if x.track_op() && !x.is_variable() && mode() == Mode::Disabled {
        leave_for_checks(x);
        *x = x.detach();
    }
}

/// Runs `f` with gradients, also inside [`no_grad`] or an evaluation step.
pub fn enable_grad<R>(f: impl FnOnce() -> R) -> R {
    with_grad_mode(true, f)
}

fn with_grad_mode<R>(is_enabled: bool, f: impl FnOnce() -> R) -> R {
    if is_grad_enabled() == is_enabled {
        return f();
    }
    without_mode_lock(|| {
        Context::with(|context| &mut context.step.is_grad_enabled, is_enabled, || with_mode_lock(f))
    })
}

/// False inside [`no_grad`].
pub fn is_grad_enabled() -> bool {
    Context::read(|context| context.step.is_grad_enabled)
}

/// Runs `f` as one step among others that may run at the same time, with gradients if it `is_training`.
pub fn step<R>(is_training: bool, f: impl FnOnce() -> R) -> R {
    let step = StepSettings {
        is_grad_enabled: is_training,
        is_training_step: is_training,
        is_side_task: false,
        ..Context::read(|context| context.step.clone())
    };
    Context::with(|context| &mut context.step, step, || with_own_timeline(f))
}

/// Whether this is a training step, outside `no_grad`.
pub(crate) fn is_training_step() -> bool {
    Context::read(|context| context.step.is_training_step && context.step.is_grad_enabled)
}

fn timeline() -> Arc<Timeline> {
    Context::read(|context| context.step.timeline.clone())
}

/// Holds the mode lock, in this thread's mode, while `f` runs.
pub(crate) fn with_mode_lock<R>(f: impl FnOnce() -> R) -> R {
    let timeline = timeline();
    timeline.lock_mode(is_grad_enabled());
    scopeguard::defer!(timeline.unlock_mode());
    f()
}

/// Releases the mode lock while `f` runs, which may make tensors only inside [`with_mode_lock`].
pub(crate) fn without_mode_lock<R>(f: impl FnOnce() -> R) -> R {
    let timeline = timeline();
    timeline.unlock_mode();
    scopeguard::defer!(timeline.lock_mode(is_grad_enabled()));
    f()
}

/// Runs `f` on a new timeline, whose mode lock it holds.
pub(crate) fn with_own_timeline<R>(f: impl FnOnce() -> R) -> R {
    timeline().with_child(is_grad_enabled(), |child| {
        Context::with(|context| &mut context.step.timeline, child, f)
    })
}
