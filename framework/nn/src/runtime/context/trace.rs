//! Having Candle record the ops of a step that no gradient needs, so that they can be checked.
//!
//! Candle records an op only if an operand has a history. So in a traced step the batch and the constant
//! results of our layers get one, which leads to no variable. Like any history it keeps tensors alive.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::{Result, bail};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Context;
use super::timeline::Moment;

/// The most that a chain of ops may keep alive for the sake of the checks.
const MAX_CHAIN_BYTES: usize = 256 << 20;

#[derive(Debug, Default)]
pub(crate) struct Trace {
    can_start_over: bool,
    is_full: AtomicBool,
    /// For the ops so far, whether a variable lies behind them.
    pub leads_to_variable: Mutex<FxHashMap<Moment, bool>>,
}

impl Trace {
    pub fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Relaxed)
    }

    /// A chain that has a history cannot lose it again, and a sampler's would grow with every iteration.
    /// So this ends a step that has one of too many `bytes`.
    pub fn bound(&self, bytes: usize) -> Result<()> {
        if bytes > MAX_CHAIN_BYTES {
            self.is_full.store(true, Ordering::Relaxed);
            if self.can_start_over {
                bail!("the step is too large to trace, and starts over")
            }
        }
        Ok(())
    }
}

/// Runs a traced step. Returns `None` if it has outgrown its memory, and must be run again without this.
/// Unless it `can_start_over`, it then goes on, and no further results are traced.
pub fn tracing<R>(can_start_over: bool, step: impl FnOnce() -> R) -> Option<R> {
    let trace = Arc::new(Trace { can_start_over, ..Trace::default() });
    let result =
        Context::with(|context| &mut context.step.observer.trace, Some(trace.clone()), step);
    (!(can_start_over && trace.is_full())).then_some(result)
}
