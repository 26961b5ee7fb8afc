//! Measuring what each block of a forward pass costs and keeps.
//!
//! Blocks, ops and kernels report here. Unless [`record`] is running on their thread, nothing is noted.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use candle_core::{Tensor, TensorId};
use rustc_hash::FxHashSet;

use crate::storage::{storage_address, stored_bytes};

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

/// Kept beside some memory, so that a survey can tell whether that is still in use. `None` outside
/// a survey.
pub(crate) type Claim = Option<Arc<()>>;

/// Memory that was claimed during a visit.
struct Memory {
    /// Of the storage, if others may share it.
    address: Option<usize>,
    bytes: usize,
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
struct Survey {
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

thread_local! {
    static SURVEY: RefCell<Option<Survey>> = const { RefCell::new(None) };
}

fn if_surveying<R>(f: impl FnOnce(&mut Survey) -> R) -> Option<R> {
    SURVEY.with_borrow_mut(|survey| survey.as_mut().map(f))
}

impl Survey {
    fn visit(&mut self) -> &mut Visit {
        self.visits.last_mut().expect("a survey starts with a visit")
    }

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
                let claim = self.claim(Some(storage_address(node)), stored_bytes(node));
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

pub(crate) fn enter(block: &str, inputs: &[&Tensor]) {
    if_surveying(|survey| {
        for input in inputs {
            survey.note_graph(input);
        }
        let inputs = inputs.iter().map(|input| stored_bytes(input)).sum();
        survey.visits.push(Visit { block: block.to_owned(), inputs, ..Visit::default() });
        survey.is_inside = true;
    });
}

pub(crate) fn leave(outputs: &[Tensor]) {
    if_surveying(|survey| {
        for output in outputs {
            survey.note_graph(output);
        }
        survey.is_inside = false;
    });
}

pub(crate) fn note_op(inputs: &[&Tensor], output: &Tensor) {
    if_surveying(|survey| {
        let mut activation_bytes = stored_bytes(output);
        for input in inputs {
            if input.is_variable() {
                survey.seen.insert(input.id());
                survey.note_variable(input);
            } else {
                activation_bytes += stored_bytes(input);
            }
        }
        let visit = survey.visit();
        visit.cost += output.elem_count();
        visit.largest_op = visit.largest_op.max(activation_bytes);
    });
}

pub(crate) fn note_kernel(cost: usize, scratch: usize) {
    if_surveying(|survey| {
        let visit = survey.visit();
        visit.cost += cost;
        visit.scratch = visit.scratch.max(scratch);
    });
}

pub(crate) fn claim_tensor(tensor: &Tensor) -> Claim {
    if_surveying(|survey| survey.claim(Some(storage_address(tensor)), stored_bytes(tensor)))
}

pub(crate) fn claim_bytes(bytes: usize) -> Claim {
    if_surveying(|survey| survey.claim(None, bytes))
}

/// Runs `forward`, which returns its loss if it has one, and gathers what blocks, ops and kernels
/// report on this thread meanwhile.
pub(crate) fn record<E>(
    forward: impl FnOnce() -> Result<Option<Tensor>, E>,
) -> Result<Vec<Visit>, E> {
    struct EndSurvey;
    impl Drop for EndSurvey {
        fn drop(&mut self) {
            SURVEY.take();
        }
    }
    let _end_survey = EndSurvey;
    SURVEY.set(Some(Survey { visits: vec![Visit::default()], ..Survey::default() }));
    let loss = forward()?;
    let mut survey = SURVEY.take().expect("surveys do not nest");
    if let Some(loss) = &loss {
        survey.note_graph(loss);
    }
    // The loss is still alive here, and with it all that the backward pass would need.
    Ok(survey.finish())
}
