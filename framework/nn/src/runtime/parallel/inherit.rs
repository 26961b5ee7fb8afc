//! Handing a step's context to the tasks that it starts.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::runtime::context::{self, Context, StepSettings};
use crate::runtime::precision;
use crate::runtime::random::Rng;
use crate::runtime::rounding::Precision;

/// The context of the thread that starts some tasks. It must be dropped on that thread.
pub(super) struct Inheritance {
    step: StepSettings,
    /// The generator that the thread would fork next. Each task draws from its own stream of it.
    rng: Rng,
    /// Each task has its own stream for stochastic rounding too.
    precision: Option<Precision>,
    /// Whether any task has used its generator.
    has_drawn: AtomicBool,
}

impl Inheritance {
    pub fn capture() -> Self {
        let step = Context::read(|context| context.step.clone());
        Self {
            step: StepSettings { is_side_task: true, lease: None, ..step },
            rng: context::current_rng().fork(),
            precision: precision::current(),
            has_drawn: AtomicBool::new(false),
        }
    }

    /// Runs the task at this `position`, which has yet to take the mode lock.
    pub fn run<R>(&self, position: usize, task: impl FnOnce() -> R) -> R {
        let noting_draws = || {
            let result = task();
            if context::current_rng().has_been_drawn_from() {
                self.has_drawn.store(true, Ordering::Relaxed);
            }
            result
        };
        let own_precision = self.precision.map(|precision| precision.for_task(position));
        let in_precision = || precision::set(own_precision, noting_draws);
        let seeded = || context::with_rng(self.rng.stream(position as u64), in_precision);
        Context::with(|context| &mut context.step, self.step.clone(), seeded)
    }
}

impl Drop for Inheritance {
    /// Tasks that draw nothing leave the thread's generator as it was, so that spreading work over
    /// threads does not change the dropout masks that follow.
    fn drop(&mut self) {
        if *self.has_drawn.get_mut() {
            context::fork_rng();
        }
        // The next tasks must not round with the same streams as these.
        precision::draw();
    }
}
