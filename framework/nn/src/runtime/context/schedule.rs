//! A strategy's say in how the blocks of a forward pass run.

use std::sync::Arc;

use super::Context;
use super::timeline::Moment;

/// Decides what happens as a forward pass enters each block.
pub trait Scheduler: Send + Sync {
    /// Called on the pass's own thread, which it may keep waiting.
    fn enter(&self, block: &str) -> Entry;

    /// Called before the forward pass.
    fn start(&self) {}

    /// Called at the end of the backward pass, before the last gradients are added to their sums.
    fn end_backward(&self) {}
}

/// A [`Scheduler`]'s decision.
#[derive(Default)]
pub struct Entry {
    /// Keeps only the block's inputs, and runs it again for the backward pass.
    pub recompute: bool,
    /// Called when the backward pass is done with this block and all that follows it, and has yet to
    /// start on what precedes it.
    pub on_return: Option<Arc<dyn Fn() + Send + Sync>>,
}

/// Recomputes every block, which is also called activation checkpointing.
#[derive(Clone, Copy, Debug)]
pub struct RecomputeAll;

impl Scheduler for RecomputeAll {
    fn enter(&self, _: &str) -> Entry {
        Entry { recompute: true, on_return: None }
    }
}

/// Where the forward pass went from one stage to the next. The graph stays whole, since cutting it
/// would lose the gradients of skip connections.
pub(crate) struct Boundary {
    pub moment: Moment,
    pub on_return: Arc<dyn Fn() + Send + Sync>,
}

/// Runs `f` with `scheduler` in charge of its blocks.
pub fn with_scheduler<R>(scheduler: Arc<dyn Scheduler>, f: impl FnOnce() -> R) -> R {
    let scheduled = || {
        scheduler.start();
        Context::with(|context| &mut context.own.scheduler, Some(scheduler), f)
    };
    let from_start = || Context::with(|context| &mut context.own.boundaries, Vec::new(), scheduled);
    let as_main_task =
        || Context::with(|context| &mut context.step.is_side_task, false, from_start);
    Context::with(|context| &mut context.kernels.scratch_limit, None, as_main_task)
}

/// The scheduler in charge here. The parallel tasks of a step have none, or it would matter which
/// of them happen to run on the step's own thread.
pub(crate) fn scheduler() -> Option<Arc<dyn Scheduler>> {
    Context::read(|context| context.own.scheduler.clone().filter(|_| !context.step.is_side_task))
}

/// For a [`Scheduler`]: from now until [`with_scheduler`] returns, matrix products and convolutions
/// split their work so that their scratch memory stays within about this many bytes.
pub fn limit_scratch(bytes: usize) {
    Context::write(|context| context.kernels.scratch_limit = Some(bytes));
}

/// Whether this is a block's second run, in which a layer must leave its buffers alone.
pub fn is_recomputing() -> bool {
    Context::read(|context| context.step.is_recomputing)
}
