//! One module for all the replicas on a device.
//!
//! The module's fields thus have one meaning, whichever hook or replica changes them. A replica may still have
//! tensors of its own: a copy of the parameters, or buffers that are declared per replica. It trades them with the
//! module's while its steps run, so such replicas take turns.

use std::cell::RefCell;
use std::collections::BTreeMap;

use candle_core::{CpuStorage, CudaStorage, InplaceOp1, Layout, MetalStorage, Var};

use super::{Outcome, Task};
use crate::Result;

/// An executor's `run`.
pub(crate) type RunTasks<'a> =
    &'a mut dyn FnMut(&mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>>;

/// A replica's own tensor, and the module's for which it stands in.
#[derive(Clone)]
pub(crate) struct OwnTensor {
    pub own: Var,
    pub in_module: Var,
}

/// Replica r of this process runs on module r % `modules`.
#[derive(Clone)]
pub(crate) struct Seating {
    pub modules: usize,
    /// By replica.
    pub own_tensors: Vec<Vec<OwnTensor>>,
}

impl Seating {
    /// Has `run` run the `tasks`, each while its module holds the tensors of its replica.
    pub fn run(
        &self,
        tasks: &mut dyn Iterator<Item = Task>,
        run: RunTasks,
    ) -> Result<Vec<Outcome>> {
        if self.own_tensors.iter().all(Vec::is_empty) {
            return run(tasks);
        }
        // A sitting has one replica of each module.
        let mut sittings = BTreeMap::<usize, Vec<Task>>::new();
        for task in tasks {
            sittings.entry(task.replica() / self.modules).or_default().push(task);
        }
        let mut outcomes = Vec::new();
        for (sitting, tasks) in sittings {
            outcomes.extend(self.seated(sitting * self.modules, || run(&mut tasks.into_iter()))?);
        }
        outcomes.sort_by_key(|outcome| outcome.batch_idx);
        Ok(outcomes)
    }

    /// Runs `work` while the modules hold the tensors of this `replica`, and of those that sit with it.
    pub fn seated<T>(&self, replica: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let sitting = self.own_tensors.chunks(self.modules).nth(replica / self.modules);
        let trade = || sitting.into_iter().flatten().flatten().try_for_each(OwnTensor::trade);
        trade()?;
        let result = work();
        trade()?;
        result
    }
}

impl OwnTensor {
    fn trade(&self) -> candle_core::Result<()> {
        self.in_module.inplace_op1(&TradeWith(&self.own))
    }
}

/// Trades a variable's storage for another's of its shape, type and device. Nothing is copied.
struct TradeWith<'a>(&'a Var);

/// Candle lends storage only to an op, so [`TradeWith`] hands the first one to this, which gets the second.
#[derive(Default)]
struct Lent<'a> {
    cpu: Option<RefCell<&'a mut CpuStorage>>,
    cuda: Option<RefCell<&'a mut CudaStorage>>,
    metal: Option<RefCell<&'a mut MetalStorage>>,
}

impl InplaceOp1 for TradeWith<'_> {
    fn name(&self) -> &'static str {
        "trade"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        self.0.inplace_op1(&Lent { cpu: Some(storage.into()), ..Lent::default() })
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> candle_core::Result<()> {
        self.0.inplace_op1(&Lent { cuda: Some(storage.into()), ..Lent::default() })
    }

    fn metal_fwd(&self, storage: &mut MetalStorage, _: &Layout) -> candle_core::Result<()> {
        self.0.inplace_op1(&Lent { metal: Some(storage.into()), ..Lent::default() })
    }
}

impl InplaceOp1 for Lent<'_> {
    fn name(&self) -> &'static str {
        "trade"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        swap(&self.cpu, storage)
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> candle_core::Result<()> {
        swap(&self.cuda, storage)
    }

    fn metal_fwd(&self, storage: &mut MetalStorage, _: &Layout) -> candle_core::Result<()> {
        swap(&self.metal, storage)
    }
}

fn swap<S>(lent: &Option<RefCell<&mut S>>, storage: &mut S) -> candle_core::Result<()> {
    let lent = lent.as_ref().expect("a replica's tensors are on the device of its module");
    std::mem::swap(*lent.borrow_mut(), storage);
    Ok(())
}
