//! Telling a scheduler when the backward pass goes back from one stage to the one before.
//!
//! The graph stays whole, since cutting it would lose the gradients of skip connections. Candle orders a
//! backward pass by a depth-first walk from the loss, which on its own may finish one of two towers
//! before it starts on the later one. So the walk starts at a chain instead, which leads to the end of
//! each stage in turn, and has a marker after each. A marker also frees what the later stage has kept.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use candle_core::{CpuStorage, CustomOp2, Layout, Result, Shape, Tensor};
use rustc_hash::FxHashSet;

use crate::autograd;

pub(super) type OnReturn = Arc<dyn Fn() + Send + Sync>;

/// What an op keeps for its backward pass. Candle would hold it until the whole pass ends.
pub(crate) trait Stash: Send + Sync + 'static {
    fn release(&self);
}

struct Boundary {
    /// Nodes at the end of the stage before it.
    before: Vec<Tensor>,
    /// Those of the stage after it.
    stashes: Vec<Weak<dyn Stash>>,
    on_return: OnReturn,
}

#[derive(Default)]
pub(super) struct Boundaries {
    passed: Vec<Boundary>,
    newest_token: Option<Tensor>,
}

thread_local! {
    /// Set during a scheduled forward pass.
    pub(super) static BOUNDARIES: RefCell<Option<Boundaries>> = const { RefCell::new(None) };
}

pub(crate) fn note_op(token: &Tensor, stash: &Arc<impl Stash>) {
    BOUNDARIES.with_borrow_mut(|boundaries| {
        let Some(own) = boundaries else { return };
        own.newest_token = Some(token.clone());
        if let Some(boundary) = own.passed.last_mut() {
            let stash = Arc::downgrade(stash);
            boundary.stashes.push(stash);
        }
    });
}

pub(super) fn pass(inputs: &[&Tensor], on_return: OnReturn) {
    let inputs = inputs
        .iter()
        .filter(|input| input.track_op())
        .map(|input| autograd::node_of(input))
        .collect::<Vec<_>>();
    BOUNDARIES.with_borrow_mut(|boundaries| {
        if let Some(own) = boundaries {
            let before = inputs.into_iter().chain(own.newest_token.take()).collect();
            own.passed.push(Boundary { before, stashes: Vec::new(), on_return });
        }
    });
}

/// Where the backward pass of `loss` starts.
pub(crate) fn root(loss: Tensor) -> Result<Tensor> {
    let passed = BOUNDARIES.take().map(|boundaries| boundaries.passed).unwrap_or_default();
    if passed.is_empty() {
        return Ok(loss);
    }
    // A node that the loss does not use must stay out of the pass.
    let used: FxHashSet<_> = loss.sorted_nodes().iter().map(|node| node.id()).collect();
    let mut chain = autograd::signal();
    for Boundary { before, stashes, on_return } in passed {
        for node in before.iter().filter(|node| used.contains(&node.id())) {
            chain = chain.apply_op2(node, Link::Visit)?;
        }
        chain = chain.apply_op2(&autograd::signal(), Link::Marker(stashes, on_return))?;
    }
    chain.apply_op2(&loss, Link::Loss)
}

/// Joins the chain so far to another node.
enum Link {
    Visit,
    Marker(Vec<Weak<dyn Stash>>, OnReturn),
    Loss,
}

impl CustomOp2 for Link {
    fn name(&self) -> &'static str {
        "boundary"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.]), Shape::from(())))
    }

    fn bwd(
        &self,
        _: &Tensor,
        node: &Tensor,
        _: &Tensor,
        _: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        if let Self::Marker(stashes, on_return) = self {
            stashes.iter().filter_map(Weak::upgrade).for_each(|stash| stash.release());
            on_return();
        }
        Ok((
            Some(autograd::signal()),
            matches!(self, Self::Loss).then(|| node.ones_like()).transpose()?,
        ))
    }
}
