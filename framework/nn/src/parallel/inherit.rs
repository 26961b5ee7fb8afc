//! Handing a step's context to the tasks that it starts.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::context::{self, Scope};
use crate::precision::{self, Precision};
use crate::random::Rng;

/// The context of the thread that starts some tasks. It must be dropped on that thread.
pub(super) struct Inheritance {
    scope: Scope,
    /// The generator that the thread would fork next. Each task draws from its own stream of it.
    rng: Rng,
    /// Each task has its own stream for stochastic rounding too.
    precision: Option<Precision>,
    /// Whether any task has used its generator.
    has_drawn: AtomicBool,
}

impl Inheritance {
    pub fn capture() -> Self {
        Self {
            scope: Scope { is_side_task: true, ..Scope::current() },
            rng: context::current_rng().fork(),
            precision: precision::current(),
            has_drawn: AtomicBool::new(false),
        }
    }

    /// Runs `f`, in which the tasks [join](Self::join) the step in place of this thread.
    pub fn step_aside<R>(&self, f: impl FnOnce() -> R) -> R {
        self.scope.step_aside(f)
    }

    /// Runs a task that may wait for the others in order to change its gradient mode.
    pub fn join<R>(&self, position: usize, task: impl FnOnce() -> R) -> R {
        self.scope.clone().join(|| self.with_stream(position, task))
    }

    /// Runs a task that must never wait for the others.
    pub fn run_apart<R>(&self, position: usize, task: impl FnOnce() -> R) -> R {
        self.scope.clone().run_apart(|| self.with_stream(position, task))
    }

    fn with_stream<R>(&self, position: usize, task: impl FnOnce() -> R) -> R {
        let own_precision = self.precision.map(|precision| precision.for_task(position));
        let noting_draws = || {
            let result = task();
            if context::current_rng().has_been_drawn_from() {
                self.has_drawn.store(true, Ordering::Relaxed);
            }
            result
        };
        context::with_rng(self.rng.stream(position as u64), || {
            precision::set(own_precision, noting_draws)
        })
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
        precision::draw::<f32>();
    }
}
