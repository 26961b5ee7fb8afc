//! What is noted about a step that is being checked or profiled.

use std::collections::BTreeMap;
use std::hash::Hasher;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use candle_core::{CpuStorage, DType, Device, Storage, Tensor, TensorId};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Moment;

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

/// The time that all calls of one op took.
#[derive(Clone, Copy, Debug, Default)]
#[doc(hidden)]
pub struct OpCost {
    pub calls: usize,
    pub forward: Duration,
    pub backward: Duration,
    /// Whether `forward` was measured by running the op again.
    pub is_replayed: bool,
    /// The call of this crate that does the same in less time.
    pub faster: Option<&'static str>,
}

/// Costs by the names of the ops.
#[doc(hidden)]
pub type OpCosts = BTreeMap<&'static str, OpCost>;

#[derive(Debug, Default)]
pub(crate) struct Observer {
    pub checks: Checks,
    /// Set while profiling.
    pub costs: Option<Mutex<OpCosts>>,
    /// What our ops have read, under [`Checks::Values`].
    pub operands: Mutex<Vec<Weak<Fingerprint>>>,
    /// The variables among those, which the backward pass should reach.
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

impl Observer {
    /// Watches a contiguous tensor for as long as the result is kept.
    pub fn watch(&self, tensor: &Tensor) -> Option<Arc<Fingerprint>> {
        if self.checks != Checks::Values {
            return None;
        }
        let fingerprint = Arc::new(Fingerprint { tensor: tensor.clone(), hash: hash(tensor) });
        self.operands.lock().push(Arc::downgrade(&fingerprint));
        Some(fingerprint)
    }

    /// Has `add` add to the cost of `op`, if the step is being profiled.
    pub fn charge(&self, op: &'static str, add: impl FnOnce(&mut OpCost)) {
        if let Some(costs) = &self.costs {
            add(costs.lock().entry(op).or_default());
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
        _ => None,
    };
    let mut hasher = rustc_hash::FxHasher::default();
    hasher.write(bytes.unwrap_or_default());
    hasher.finish()
}
