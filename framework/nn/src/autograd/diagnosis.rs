//! Looking through a whole graph, for `check_gradients` and for the trial of 16-bit activations.

use candle_core::op::{Op, ReduceOp};
use candle_core::{D, DType, Result, Tensor};

use super::grad::{Grad, requires_grad};
use super::reach;
use crate::backend::{host, widened};
use crate::graph::{Edge, Graph, op_of, operands_of};
use crate::inspect::names::method_name;
use crate::inspect::replay::{is_custom, replay_on};
use crate::inspect::traps;
use crate::runtime::Rng;

/// What may explain why gradients disagree with finite differences.
#[derive(Debug)]
pub struct Diagnosis {
    /// The least precise type on the way to the loss.
    pub narrowest: DType,
    /// The users' ops whose backward rules disagree with their own forward passes.
    pub wrong_ops: Vec<&'static str>,
    /// Whether attention weights have no history, as after candle-nn's fused softmax or rope.
    pub has_constant_attention: bool,
}

/// Looks through the graph of `loss`.
pub fn diagnose(loss: &Tensor) -> Result<Diagnosis> {
    let mut diagnosis =
        Diagnosis { narrowest: DType::F64, wrong_ops: Vec::new(), has_constant_attention: false };
    let graph = reach::explore(&[loss], &|_| false)?;
    for vertex in graph.vertices.iter().filter(|vertex| !vertex.inputs.is_empty()) {
        let dtype = vertex.edge.dtype();
        if dtype.is_float() && dtype.size_in_bytes() < diagnosis.narrowest.size_in_bytes() {
            diagnosis.narrowest = dtype;
        }
        if let Some(name) = wrong_user_op(&vertex.edge)
            && !diagnosis.wrong_ops.contains(&name)
        {
            diagnosis.wrong_ops.push(name);
        }
        if let Some((_, Op::Matmul(weights, _))) = vertex.candle_op() {
            diagnosis.has_constant_attention |= is_constant_distribution(weights)?;
        }
    }
    Ok(diagnosis)
}

/// Whether `x` has no history, and is a batch of rows that a softmax could have made.
fn is_constant_distribution(x: &Tensor) -> Result<bool> {
    if x.track_op() || x.rank() < 3 || x.elem_count() == 0 {
        return Ok(false);
    }
    let is_off = (x.sum(D::Minus1)? - 1.)?.abs()?.gt(1e-3)?;
    let is_fraction = (x.gt(0.)? * x.lt(1.)?)?;
    Ok(!traps::any(&is_off)? && !traps::any(&x.lt(0.)?)? && traps::any(&is_fraction)?)
}

/// An op whose rule fails is not reported: the backward pass has done without that rule.
fn wrong_user_op(edge: &Edge) -> Option<&'static str> {
    match edge {
        Edge::Ours(origin) => {
            let op = origin.node.rule.as_user_op()?;
            let operands: Vec<_> = op.operands().iter().collect();
            disagrees(&operands, |operands| op.run_on(operands)).ok()?.then_some(origin.node.name)
        }
        Edge::Candle(result) => {
            let op = op_of(result).filter(|op| is_custom(op))?;
            let run = |operands: &[Tensor]| {
                Ok(replay_on(result, op, operands)?.expect("a custom op is no view"))
            };
            disagrees(&operands_of(op), run).ok()?.then(|| method_name(op))
        }
    }
}

/// Compares one op's rule with finite differences, along a random direction for each operand that
/// has a history.
fn disagrees(operands: &[&Tensor], run: impl Fn(&[Tensor]) -> Result<Tensor>) -> Result<bool> {
    let mut rng = Rng::new(0);
    let mut noise = |like: &Tensor| rng.randn(like.shape(), like.device())?.to_dtype(like.dtype());
    let dot = |a: &Tensor, b: &Tensor| -> Result<f64> {
        let product = (a.detach() * b)?.flatten_all()?.to_device(&candle_core::Device::Cpu)?;
        Ok(host::to_f64(&product)?.iter().sum())
    };
    let constants: Vec<_> = operands.iter().map(|operand| operand.detach()).collect();
    for (position, operand) in operands.iter().enumerate() {
        if !(operand.track_op() && matches!(operand.dtype(), DType::F32 | DType::F64)) {
            continue;
        }
        let run_at = |value: &Tensor| {
            let mut moved = constants.clone();
            moved[position] = value.clone();
            run(&moved)
        };
        let variable = requires_grad(&constants[position])?;
        let output = run_at(&variable)?;
        let weights = noise(&output)?;
        let direction = noise(operand)?;
        let [gradient] = Grad::of(&output).weights(&weights).allow_unused(true).wrt([&variable])?;
        let claimed = dot(&gradient, &direction)?;
        let value_at =
            |step: f64| dot(&run_at(&(&constants[position] + (&direction * step)?)?)?, &weights);
        let mut is_confirmed = false;
        for step in [1e-2, 1e-3, 1e-4, 1e-6] {
            let measured = (value_at(step)? - value_at(-step)?) / (2. * step);
            is_confirmed |= (measured - claimed).abs() <= 0.05 * measured.abs().max(claimed.abs());
        }
        if !is_confirmed {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a loss is in 16 bits, or comes from a long sum that Candle has made in 16 bits.
pub fn sums_in_half(loss: &Tensor) -> bool {
    const SAFE_TERMS: usize = 16;
    let is_half = |x: &Tensor| widened(x.dtype()) != x.dtype();
    let is_long_sum = |(sum, op): (&Tensor, &Op)| {
        let Op::Reduce(x, ReduceOp::Sum, _) = op else { return false };
        is_half(x) && x.elem_count() > SAFE_TERMS * sum.elem_count()
    };
    let graph = Graph::explore(&[loss], |_| true);
    is_half(loss) || graph.vertices.iter().filter_map(|vertex| vertex.candle_op()).any(is_long_sum)
}
