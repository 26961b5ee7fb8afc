//! Those who watch the ops of a step: the checks, the profiler and the survey.
//!
//! The driver reports each op here, and the backward pass each rule. Kernels know nothing of it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::Tensor;
use parking_lot::Mutex;

use super::Context;
use super::checks::{CheckLog, Fingerprint};
use super::survey::{Footprint, Survey};
use super::trace::Trace;

/// Each part is set while someone wants it.
#[derive(Clone, Default)]
pub(crate) struct Observer {
    pub checks: Option<Arc<CheckLog>>,
    /// Set while constants get a history, for the checks.
    pub trace: Option<Arc<Trace>>,
    pub costs: Option<Arc<Mutex<OpCosts>>>,
    pub survey: Option<Arc<Mutex<Survey>>>,
    /// Whether a backward rule is running, which is charged for any ops that it calls.
    pub is_in_rule: bool,
}

/// The time that all calls of one op took.
#[derive(Clone, Copy, Debug, Default)]
pub struct OpCost {
    /// In forward passes.
    pub calls: usize,
    /// Of its forward passes.
    pub forward: Duration,
    /// Of its backward rule.
    pub backward: Duration,
    /// Whether `forward` was measured by running the op again.
    pub is_replayed: bool,
    /// The call of this crate that does the same in less time.
    pub faster: Option<&'static str>,
}

/// Costs by the names of the ops.
pub type OpCosts = BTreeMap<&'static str, OpCost>;

/// Lives as long as an op keeps some memory for its backward pass.
pub(crate) struct Watch {
    /// Lets a survey see whether the memory is still in use.
    _claim: Option<Arc<()>>,
    /// Lets the checks notice a change in place.
    _fingerprint: Option<Arc<Fingerprint>>,
}

impl Observer {
    pub fn read<R>(f: impl FnOnce(&Self) -> R) -> R {
        Context::read(|context| f(&context.step.observer))
    }

    /// Calls `note` if a survey is running.
    pub fn surveying<R>(note: impl FnOnce(&mut Survey) -> R) -> Option<R> {
        Self::read(|observer| observer.survey.as_ref().map(|survey| note(&mut survey.lock())))
    }

    pub fn is_profiling() -> bool {
        Self::read(|observer| observer.costs.is_some() && !observer.is_in_rule)
    }

    /// Has `add` add to the cost of the op called `name`, if the step is being profiled.
    pub fn charge(name: &'static str, add: impl FnOnce(&mut OpCost)) {
        if let Some(costs) = Self::read(|observer| observer.costs.clone()) {
            add(costs.lock().entry(name).or_default());
        }
    }

    /// Runs the `forward` pass of the op called `name`, and charges the op with its time.
    pub fn timed<R>(name: &'static str, forward: impl FnOnce() -> R) -> R {
        let started = Self::is_profiling().then(Instant::now);
        let result = forward();
        if let Some(started) = started {
            Self::charge(name, |cost| {
                cost.calls += 1;
                cost.forward += started.elapsed();
            });
        }
        result
    }

    /// One of our ops has made `output` of `inputs`.
    pub fn note_op(inputs: &[&Tensor], output: &Tensor) {
        Self::surveying(|survey| survey.note_op(inputs, output));
        Self::read(|observer| observer.checks.iter().for_each(|log| log.note_variables(inputs)));
    }

    /// A kernel has run. The result stands for what it has saved.
    pub fn note_kernel(footprint: impl FnOnce() -> Footprint) -> Option<Watch> {
        let claim = Self::surveying(|survey| survey.note_kernel(footprint()))?;
        Some(Watch { _claim: Some(claim), _fingerprint: None })
    }

    /// An op keeps `tensor`. If it `must_not_change`, it has no gaps in memory.
    pub fn watch(tensor: &Tensor, must_not_change: bool) -> Watch {
        let fingerprint = |observer: &Self| observer.checks.as_ref()?.fingerprint(tensor);
        Watch {
            _claim: Self::surveying(|survey| survey.claim_tensor(tensor)),
            _fingerprint: must_not_change.then(|| Self::read(fingerprint)).flatten(),
        }
    }
}

/// Runs `f`, and returns the times of its ops if they are wanted.
pub fn profiled<R>(is_wanted: bool, f: impl FnOnce() -> R) -> (R, OpCosts) {
    let costs = is_wanted.then(Arc::<Mutex<OpCosts>>::default);
    let result = Context::with(|context| &mut context.step.observer.costs, costs.clone(), f);
    (result, costs.map(|costs| std::mem::take(&mut *costs.lock())).unwrap_or_default())
}
