//! Telling a scheduler when the backward pass goes back from one stage to the one before.
//!
//! The graph stays whole, since cutting it would lose the gradients of skip connections. Candle orders a
//! backward pass by a depth-first walk from the loss, which on its own may finish one of two towers
//! before it starts on the later one. So the walk starts at a chain instead, which leads to the end of
//! each stage in turn, and has a marker after each.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::{CpuStorage, CustomOp2, Layout, Result, Shape, Tensor};
use rustc_hash::FxHashSet;

use crate::autograd;

pub(super) type OnReturn = Arc<dyn Fn() + Send + Sync>;

#[derive(Default)]
pub(super) struct Boundaries {
    /// For each, nodes at the end of the stage before it.
    passed: Vec<(Vec<Tensor>, OnReturn)>,
    newest_token: Option<Tensor>,
}

thread_local! {
    /// Set during a scheduled forward pass.
    pub(super) static BOUNDARIES: RefCell<Option<Boundaries>> = const { RefCell::new(None) };
}

pub(crate) fn note_token(token: &Tensor) {
    BOUNDARIES.with_borrow_mut(|boundaries| {
        boundaries.iter_mut().for_each(|own| own.newest_token = Some(token.clone()))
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
            own.passed
                .push((inputs.into_iter().chain(own.newest_token.take()).collect(), on_return));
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
    for (nodes, on_return) in passed {
        for node in nodes.iter().filter(|node| used.contains(&node.id())) {
            chain = chain.apply_op2(node, Link::Visit)?;
        }
        chain = chain.apply_op2(&autograd::signal(), Link::Marker(on_return))?;
    }
    chain.apply_op2(&loss, Link::Loss)
}

/// Joins the chain so far to another node.
enum Link {
    Visit,
    Marker(OnReturn),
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
        if let Self::Marker(on_return) = self {
            on_return();
        }
        Ok((
            Some(autograd::signal()),
            matches!(self, Self::Loss).then(|| node.ones_like()).transpose()?,
        ))
    }
}
