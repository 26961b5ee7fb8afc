//! The settings of a step, which the tasks that it starts inherit.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::TensorId;

use super::observer::Observer;
use super::statistics::StatisticsLogger;
use super::timeline::Timeline;
use super::trace::Trace;

/// Says what of a model is not being trained.
pub(crate) trait Frozen: Send + Sync {
    /// Whether a variable is a frozen parameter.
    fn is_frozen(&self, variable: TensorId) -> bool;

    /// Whether the batch norm with this weight stays in evaluation mode.
    fn keeps_statistics(&self, weight: TensorId) -> bool;

    /// The batch norm with this weight runs in training mode.
    fn note_tracking(&self, weight: TensorId);
}

/// The settings that concern tensors and their graph. Those of kernels are the backend's.
#[derive(Clone)]
pub(crate) struct Scope {
    pub is_grad_enabled: bool,
    pub timeline: Arc<Timeline>,
    /// For layers that drop out although their callers know nothing of it.
    pub is_training_step: bool,
    pub frozen: Option<Arc<dyn Frozen>>,
    /// Overrides the momentum of every batch norm.
    pub norm_momentum: Option<f64>,
    /// Set while replicas share the running statistics of batch norms.
    pub statistics: Option<Arc<StatisticsLogger>>,
    /// Whether this is a block's second run.
    pub is_recomputing: bool,
    /// Whether this is one of several tasks of a step, where blocks are plain calls.
    pub is_side_task: bool,
    /// Set while a step is checked or profiled.
    pub observer: Option<Arc<Observer>>,
    /// Set while constants get a history, for the checks.
    pub trace: Option<Arc<Trace>>,
    /// Whether a backward rule is running, which is charged for any ops that it calls.
    pub is_in_rule: bool,
}

thread_local! {
    static SCOPE: RefCell<Scope> = RefCell::new(Scope {
        is_grad_enabled: true,
        timeline: Arc::new(Timeline::new(None, true)),
        is_training_step: false,
        frozen: None,
        norm_momentum: None,
statistics: None,
        is_recomputing: false,
        is_side_task: false,
        observer: None,
        trace: None,
        is_in_rule: false,
    });
}

impl Scope {
    /// Reads from this thread's scope.
    pub fn read<R>(read: impl FnOnce(&Self) -> R) -> R {
        SCOPE.with_borrow(read)
    }

    pub fn current() -> Self {
        Self::read(Self::clone)
    }

    /// Runs `f` in this scope, and restores the thread's afterwards, on a panic too.
    pub fn run<R>(self, f: impl FnOnce() -> R) -> R {
        struct Restore {
            previous: Scope,
        }
        impl Drop for Restore {
            fn drop(&mut self) {
                SCOPE.with_borrow_mut(|scope| std::mem::swap(scope, &mut self.previous));
            }
        }
        let _restore = Restore { previous: SCOPE.replace(self) };
        f()
    }

    /// Runs `f` in this scope, on a thread that its timeline does not count yet.
    pub fn join<R>(self, f: impl FnOnce() -> R) -> R {
        struct Leave {
            timeline: Arc<Timeline>,
        }
        impl Drop for Leave {
            fn drop(&mut self) {
                self.timeline.leave();
            }
        }
        self.timeline.enter(self.is_grad_enabled);
        let _leave = Leave { timeline: self.timeline.clone() };
        self.run(f)
    }

    /// Runs `f` while the timeline does not count this thread, so that the gradient mode can change.
    /// `f` may make tensors only inside [`Self::join`], and `self` must be the thread's scope.
    pub fn step_aside<R>(&self, f: impl FnOnce() -> R) -> R {
        struct Reenter<'a> {
            scope: &'a Scope,
        }
        impl Drop for Reenter<'_> {
            fn drop(&mut self) {
                self.scope.timeline.enter(self.scope.is_grad_enabled);
            }
        }
        self.timeline.leave();
        let _reenter = Reenter { scope: self };
        f()
    }

    /// Runs `f` in this scope with a timeline of its own, so that it never waits for other threads.
    pub fn run_apart<R>(self, f: impl FnOnce() -> R) -> R {
        let parent = self.timeline.clone();
        parent.with_child(self.is_grad_enabled, |timeline| Self { timeline, ..self }.run(f))
    }
}
