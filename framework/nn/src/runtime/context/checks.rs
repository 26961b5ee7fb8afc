//! What a step that is being checked leaves for the checks.

use std::hash::Hasher;
use std::sync::{Arc, OnceLock, Weak};

use candle_core::{CpuStorage, DType, Device, Storage, Tensor, TensorId};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Context;
use super::observer::Observer;
use super::timeline::Moment;

/// How far a step is searched for results that Candle got wrong.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Checks {
    /// Not at all.
    None,
    /// For operands whose layout Candle misreads and, on the CPU, for hidden NaNs. That costs next to nothing.
    #[default]
    Layouts,
    /// Also for wrong values and changes in place, which costs about a forward pass.
    Values,
}

#[derive(Debug, Default)]
pub(crate) struct CheckLog {
    pub level: Checks,
    /// What our ops have kept for their backward passes, under [`Checks::Values`].
    pub operands: Mutex<Vec<Weak<Fingerprint>>>,
    /// The variables that our ops have used, which the backward pass should reach.
    pub variables: Mutex<FxHashSet<TensorId>>,
    /// When `Tensor::backward` first passed through one of our ops.
    pub candle_backward: OnceLock<Moment>,
    /// Tensors whose histories no backward pass is going to see, and which are yet to be checked.
    pub left: Mutex<Vec<Tensor>>,
    /// The ops of those histories that have been checked, with the bytes that each keeps alive.
    pub checked: Mutex<FxHashMap<Moment, usize>>,
    /// Which op has hidden a NaN from the loss.
    pub hidden_nan: OnceLock<String>,
}

/// A tensor, and a hash of the values that it once had.
#[derive(Debug)]
pub(crate) struct Fingerprint {
    pub tensor: Tensor,
    hash: u64,
}

/// Runs a forward and a backward pass under these `checks`.
pub fn with_checks<R>(checks: Checks, f: impl FnOnce() -> R) -> R {
    let log = Arc::new(CheckLog { level: checks, ..CheckLog::default() });
    Context::with(|context| &mut context.step.observer.checks, Some(log), f)
}

pub(crate) fn checks() -> Checks {
    Observer::read(|observer| {
        observer.checks.as_ref().map_or_else(Checks::default, |log| log.level)
    })
}

/// Has the ops behind `x` checked soon, where it is about to lose its history or to be read as numbers.
pub fn leave_for_checks(x: &Tensor) {
    if !x.track_op() || x.is_variable() {
        return;
    }
    Observer::read(|observer| match &observer.checks {
        Some(log) if log.level != Checks::None && !observer.is_in_rule => {
            log.left.lock().push(x.clone())
        }
        _ => {}
    });
}

impl CheckLog {
    pub fn current() -> Option<Arc<Self>> {
        Observer::read(|observer| observer.checks.clone())
    }

    /// Watches `tensor` for changes in place, for as long as the result is kept.
    pub(super) fn fingerprint(&self, tensor: &Tensor) -> Option<Arc<Fingerprint>> {
        if self.level != Checks::Values {
            return None;
        }
        let fingerprint = Arc::new(Fingerprint { tensor: tensor.clone(), hash: hash(tensor) });
        self.operands.lock().push(Arc::downgrade(&fingerprint));
        Some(fingerprint)
    }

    /// An op that has run on nothing, such as an expert without tokens, has not used its variables.
    pub(super) fn note_variables(&self, inputs: &[&Tensor]) {
        if self.level == Checks::Values && inputs.iter().all(|x| x.elem_count() > 0) {
            let variables = inputs.iter().filter(|x| x.is_variable());
            self.variables.lock().extend(variables.map(|x| x.id()));
        }
    }
}

impl Fingerprint {
    pub fn has_changed(&self) -> bool {
        hash(&self.tensor) != self.hash
    }
}

fn hash(tensor: &Tensor) -> u64 {
    if !tensor.device().is_cpu() {
        // A device that has failed says so at its next use.
        let on_host = tensor.to_device(&Device::Cpu).and_then(|values| values.to_dtype(DType::F32));
        return on_host.map_or(0, |values| hash(&values));
    }
    let (storage, layout) = tensor.storage_and_layout();
    let elements = layout.start_offset()..layout.start_offset() + tensor.elem_count();
    let bytes: Option<&[u8]> = match &*storage {
        Storage::Cpu(CpuStorage::F32(values)) => values.get(elements).map(bytemuck::cast_slice),
        Storage::Cpu(CpuStorage::F64(values)) => values.get(elements).map(bytemuck::cast_slice),
        Storage::Cpu(CpuStorage::BF16(values)) => values.get(elements).map(bytemuck::cast_slice),
        _ => None,
    };
    let mut hasher = rustc_hash::FxHasher::default();
    hasher.write(bytes.unwrap_or_default());
    hasher.finish()
}
