//! What the Trainer asks about a step's forward pass.

use candle_core::op::{BinaryOp, Op, UnaryOp};
use candle_core::{DType, Result, Tensor, bail};

use super::traps::values::CHANGED_IN_PLACE;
use super::traps::{self, OPT_OUT};
use crate::graph::{self, CANDLE_GRADIENT, Edge, Graph, op_of, operands_of, takes_gradient};
use crate::runtime::context::{CheckLog, Checks, Context, Moment};
use crate::runtime::storage::share_storage;

/// How many ops a rule of Candle's puts between the incoming gradient and its own term, at most.
const RULE_DEPTH: usize = 3;

/// A tensor of a batch, for a [traced](crate::runtime::context::tracing) step.
pub fn traced_input(x: &Tensor) -> Result<Tensor> {
    // Ids would draw a whole frozen model into the graph, and only its first op reads them.
    let holds_values = x.dtype().is_float() || x.dtype() == DType::U8;
    if x.track_op() || !x.is_contiguous() || !holds_values {
        return Ok(x.clone());
    }
    // It may be a view of a whole dataset, which must not be copied with it.
    graph::traced(x.force_contiguous()?)
}

/// Refuses what went wrong on the way to the tensors that the step has
/// [left for the checks](crate::runtime::context::leave_for_checks).
pub fn check_forward() -> Result<()> {
    traps::check_what_was_left()
}

/// Which of Candle's ops made `loss` NaN, and what to do about it.
pub fn nan_origin(loss: &Tensor) -> Result<Option<String>> {
    traps::nan::origin(loss)
}

/// Which op of this training step has hidden a NaN from the loss. It is known after the backward pass.
pub fn hidden_nan() -> Option<String> {
    CheckLog::current()?.hidden_nan.get().cloned()
}

/// Under `Checks::Values`, refuses a `loss` whose backward pass would not give its gradient.
pub fn audit(loss: &Tensor) -> Result<()> {
    let Some(log) = CheckLog::current().filter(|log| log.level == Checks::Values) else {
        return Ok(());
    };
    let step_start = Context::read(|context| context.step.timeline.start());
    for operand in log.operands.lock().iter().filter_map(|operand| operand.upgrade()) {
        if operand.has_changed() {
            bail!(
                "a tensor of {:?} was changed in place after a layer used it; {CHANGED_IN_PLACE}. {OPT_OUT}",
                operand.tensor.dims()
            )
        }
    }

    // A gradient that goes through the model again, as an adversarial example does, is meant as data.
    let tail = Graph::explore(&[loss], |edge| !applies_weights(edge));
    let is_candles_gradient = |edge: &Edge| match edge {
        Edge::Ours(origin) => origin.node.name == CANDLE_GRADIENT,
        Edge::Candle(tensor) => is_candles_sum(tensor, step_start),
    };
    if tail.vertices.iter().any(|vertex| is_candles_gradient(&vertex.edge))
        || log.candle_backward.get().is_some_and(|&since| has_constant_term(loss, since))
    {
        bail!(
            "the loss uses a gradient from Tensor::backward, which lacks all or part of its history, so a penalty \
             on it would get a wrong gradient; call nn::autograd::Grad::of(&output).create_graph(true)\
             .wrt([&input]), or autograd::grad if it is meant as a constant. {OPT_OUT}"
        )
    }
    Ok(())
}

/// Whether the op is a layer, or drops the gradient anyway.
fn applies_weights(edge: &Edge) -> bool {
    match edge {
        Edge::Ours(origin) => {
            origin.node.inputs.iter().flatten().any(|input| input.in_candle().is_variable())
        }
        Edge::Candle(tensor) => {
            let is_layer = |op: &Op| {
                matches!(op, Op::Matmul(..) | Op::Conv1D { .. } | Op::Conv2D { .. })
                    || matches!(op, Op::Unary(_, UnaryOp::Sign))
            };
            !tensor.dtype().is_float() || op_of(tensor).is_some_and(is_layer)
        }
    }
}

/// Candle's pass leaves no mark on `Tensor` methods, so its gradients are known by their form: new zeros,
/// plus a term with a detached factor. A sum that a user starts from zeros makes those before the term, and
/// leads to a parameter.
fn is_candles_sum(sum: &Tensor, step_start: Moment) -> bool {
    let Some(Op::Binary(zeros, term, BinaryOp::Add | BinaryOp::Sub)) = op_of(sum) else {
        return false;
    };
    let is_new_constant = |x: &Tensor| !x.track_op() && Moment::of(x) > step_start;
    let leads_to_parameter = || {
        let behind = Graph::explore(&[term], |_| true);
        let is_parameter =
            |edge: &Edge| edge.in_candle().is_variable() && edge.moment() < step_start;
        behind.vertices.iter().any(|vertex| is_parameter(&vertex.edge))
    };
    is_new_constant(zeros)
        && zeros.is_contiguous()
        && takes_gradient(term)
        && has_factor(term, RULE_DEPTH, &is_new_constant)
        && zeros.ne(0.).and_then(|is_nonzero| traps::any(&is_nonzero)).is_ok_and(|any| !any)
        && (Moment::of(term) < Moment::of(zeros) || !leads_to_parameter())
}

/// Whether `x` is a product of at most `depth` ops, with a factor that `is_wanted`.
fn has_factor(x: &Tensor, depth: usize, is_wanted: &dyn Fn(&Tensor) -> bool) -> bool {
    let is_product = |op: &&Op| {
        matches!(op, Op::Binary(_, _, BinaryOp::Mul | BinaryOp::Div) | Op::Affine { .. })
            || matches!(op, Op::ConvTranspose1D { .. } | Op::ConvTranspose2D { .. })
            || matches!(op, Op::Matmul(..))
    };
    let factors = op_of(x).filter(is_product).map(operands_of).unwrap_or_default();
    depth > 0 && factors.iter().any(|x| is_wanted(x) || has_factor(x, depth - 1, is_wanted))
}

/// Whether the sum that `loss` is has a term without a history that was made `since` then.
fn has_constant_term(loss: &Tensor, since: Moment) -> bool {
    let is_linear = |op: &Op| {
        matches!(op, Op::Binary(_, _, BinaryOp::Add | BinaryOp::Sub) | Op::Affine { .. })
            || matches!(op, Op::Reshape(_) | Op::ToDType(_))
            || matches!(op, Op::Reduce(x, ..) if x.elem_count() == 1)
    };
    let sum = Graph::explore(&[loss], |edge| op_of(edge.in_candle()).is_some_and(is_linear));
    let is_constant = |term: &Tensor| !takes_gradient(term) && Moment::of(term) > since;
    sum.vertices.iter().filter_map(|vertex| vertex.candle_op()).any(|(_, op)| match op {
        // `x - x.detach()` is a way to give a number another's gradient.
        Op::Binary(a, b, BinaryOp::Add | BinaryOp::Sub) => {
            !share_storage(a, b) && (is_constant(a) || is_constant(b))
        }
        _ => false,
    })
}
