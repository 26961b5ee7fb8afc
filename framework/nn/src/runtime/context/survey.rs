//! Measuring what each block of a forward pass costs and keeps.

use std::sync::{Arc, Weak};

use candle_core::{Tensor, TensorId};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::Context;
use crate::runtime::storage::{storage_address, stored_bytes};

/// A block and what follows it up to the next one. Sizes are in bytes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Visit {
    /// Empty for what precedes the first block.
    pub block: String,
    /// The operations of this crate's layers, and the elements that Candle's ops wrote. Unlike a
    /// time, it is the same in every run.
    pub cost: usize,
    /// The variables that it uses.
    pub variables: Vec<TensorId>,
    /// The block's inputs.
    pub inputs: usize,
    /// What the block keeps for the backward pass.
    pub kept_inside: usize,
    /// What is kept after the block.
    pub kept_after: usize,
    /// The most that one op's operands and result take: the size of the gradients in flight.
    pub largest_op: usize,
    /// The most that one matrix product or convolution takes for itself.
    pub scratch: usize,
}

/// What one call of a kernel takes besides its inputs and its result.
#[derive(Clone, Copy, Default)]
pub(crate) struct Footprint {
    /// In the time of one elementwise operation.
    pub cost: usize,
    /// The memory that it uses while it runs.
    pub scratch_bytes: usize,
    /// The memory that it saves for its backward pass.
    pub saved_bytes: usize,
}

/// Memory that was claimed during a visit.
struct Memory {
    /// Of the storage, if others may share it.
    address: Option<usize>,
    bytes: usize,
    /// Dead once the memory has been freed.
    claim: Weak<()>,
    /// The position of that visit.
    visit: usize,
    /// Whether it was claimed inside the visit's block, or else after it.
    is_inside: bool,
}

/// Keeps the result of one of Candle's ops claimed, and its address from being used again.
struct CandleNode {
    _tensor: Tensor,
    _claim: Arc<()>,
}

#[derive(Default)]
pub(crate) struct Survey {
    visits: Vec<Visit>,
    /// Whether the forward pass is inside a block.
    is_inside: bool,
    memory: Vec<Memory>,
    /// Candle's nodes so far, which keep their tensors for as long as the graph lives.
    nodes: Vec<CandleNode>,
    seen: FxHashSet<TensorId>,
    /// The addresses of variables, whose views are no activations.
    weights: FxHashSet<usize>,
}

impl Survey {
    /// Runs `forward`, which returns its loss if it has one, and gathers what its blocks and ops report.
    pub fn record<E>(forward: impl FnOnce() -> Result<Option<Tensor>, E>) -> Result<Vec<Visit>, E> {
        let survey =
            Arc::new(Mutex::new(Self { visits: vec![Visit::default()], ..Self::default() }));
        let loss = Context::with(
            |context| &mut context.step.observer.survey,
            Some(survey.clone()),
            forward,
        )?;
        let mut survey = std::mem::take(&mut *survey.lock());
        if let Some(loss) = &loss {
            survey.note_graph(loss);
        }
        // The loss is still alive here, and with it all that the backward pass would need.
        Ok(survey.finish())
    }

    pub fn enter_block(&mut self, block: &str, inputs: &[&Tensor]) {
        for input in inputs {
            self.note_graph(input);
        }
        let inputs = inputs.iter().map(|input| stored_bytes(input)).sum();
        self.visits.push(Visit { block: block.to_owned(), inputs, ..Visit::default() });
        self.is_inside = true;
    }

    pub fn leave_block(&mut self, outputs: &[Tensor]) {
        for output in outputs {
            self.note_graph(output);
        }
        self.is_inside = false;
    }

    pub(super) fn note_op(&mut self, inputs: &[&Tensor], output: &Tensor) {
        let mut activation_bytes = stored_bytes(output);
        for input in inputs {
            if input.is_variable() {
                self.seen.insert(input.id());
                self.note_variable(input);
            } else {
                activation_bytes += stored_bytes(input);
            }
        }
        let visit = self.visit();
        visit.cost += output.elem_count();
        visit.largest_op = visit.largest_op.max(activation_bytes);
    }

    /// Returns the claim to what the kernel has saved.
    pub(super) fn note_kernel(&mut self, footprint: Footprint) -> Arc<()> {
        let visit = self.visit();
        visit.cost += footprint.cost;
        visit.scratch = visit.scratch.max(footprint.scratch_bytes);
        self.claim(None, footprint.saved_bytes)
    }

    pub(super) fn claim_tensor(&mut self, tensor: &Tensor) -> Arc<()> {
        self.claim(Some(storage_address(tensor)), stored_bytes(tensor))
    }

    fn visit(&mut self) -> &mut Visit {
        self.visits.last_mut().expect("a survey starts with a visit")
    }

    /// The memory counts as kept for as long as the result lives.
    fn claim(&mut self, address: Option<usize>, bytes: usize) -> Arc<()> {
        let claim = Arc::new(());
        self.memory.push(Memory {
            address,
            bytes,
            claim: Arc::downgrade(&claim),
            visit: self.visits.len() - 1,
            is_inside: self.is_inside,
        });
        claim
    }

    fn note_variable(&mut self, variable: &Tensor) {
        self.weights.insert(storage_address(variable));
        if !self.visit().variables.contains(&variable.id()) {
            self.visit().variables.push(variable.id());
        }
    }

    /// Charges the current visit with the new part of the graph behind `tensor`.
    fn note_graph(&mut self, tensor: &Tensor) {
        for node in tensor.sorted_nodes() {
            if !self.seen.insert(node.id()) {
                continue;
            }
            if node.is_variable() {
                self.note_variable(node);
            } else {
                self.visit().cost += node.elem_count();
                let claim = self.claim_tensor(node);
                self.nodes.push(CandleNode { _tensor: node.detach(), _claim: claim });
            }
        }
    }

    /// Charges each visit with the memory that it claimed and that is still in use.
    fn finish(mut self) -> Vec<Visit> {
        // Each storage counts once, and those of variables not at all.
        let mut counted = self.weights;
        for memory in &self.memory {
            let is_kept = memory.claim.strong_count() > 0;
            if !is_kept || memory.address.is_some_and(|address| !counted.insert(address)) {
                continue;
            }
            let visit = &mut self.visits[memory.visit];
            if memory.is_inside {
                visit.kept_inside += memory.bytes;
            } else {
                visit.kept_after += memory.bytes;
            }
        }
        self.visits
    }
}
