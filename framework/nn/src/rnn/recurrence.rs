//! The recurrence as one fused op, and step by step from other ops.

use candle_core::{DType, Module, Result, Shape, Tensor};

use crate::context::{self, is_tuned};
use crate::data::Data;
use crate::graph::{Operands, Recording, operand, traced};
use crate::kernels::recurrent::{Cell, Recurrence, State};
use crate::kernels::simd::Real;
use crate::linear::Linear;
use crate::op::timed;
use crate::survey;
use crate::{ops, precision};

/// Each part of the state after every step, from the inputs' share of the gates.
pub(super) fn run(
    sizes: Recurrence,
    projected: &Tensor,
    recurrent: &Linear,
    initial: &[Tensor],
) -> Result<Vec<Tensor>> {
    // In half precision every product and gate is rounded, which the ops of a single step do.
    let has_kernel =
        is_tuned(projected.device()) && precision::current().is_none() && sizes.batch > 0;
    let fused = match projected.dtype() {
        DType::F32 if has_kernel => fused::<f32>,
        DType::F64 if has_kernel => fused::<f64>,
        _ => return stepwise(&sizes, projected, recurrent, initial),
    };
    let name = sizes.cell.name();
    let tensors =
        [projected, recurrent.weight()].into_iter().chain(initial).chain(recurrent.bias());
    let tensors: Vec<_> = tensors.collect();
    let states = timed(name, || fused(sizes, &Operands { name, tensors: &tensors }))?;
    survey::note_op(&tensors, &states[0]);
    context::note_variables(&tensors);
    states.into_iter().map(traced).collect()
}

/// The inputs are the projected sequence, the weight, each part of the initial state, and any bias.
fn fused<T: Real>(sizes: Recurrence, inputs: &Operands) -> Result<Vec<Tensor>> {
    const PROJECTED: usize = 0;
    const WEIGHT: usize = 1;
    const STATE: usize = 2;
    let parts = sizes.cell.states();
    let bias_input = STATE + parts;

    let projected = Data::<T>::of(inputs[PROJECTED])?;
    let weight = Data::<T>::of(inputs[WEIGHT])?;
    let initial = inputs[STATE..bias_input].iter().map(|part| Data::of(part));
    let initial = initial.collect::<Result<Vec<_>>>()?;
    let bias = Data::optional(inputs.get(bias_input))?;
    let bias = bias.as_ref().map(Data::read);
    let (states, gates) = with_state(&initial, |initial| {
        sizes.forward(&projected.read(), &weight.read(), bias.as_deref(), initial)
    });
    let outputs = [states.h, states.c].into_iter().take(parts).collect();
    let shape = Shape::from((sizes.steps, sizes.batch, sizes.hidden));

    Recording::of(inputs).keep_output().finish_several(outputs, &shape, move |incoming, back| {
        let incoming =
            State { h: incoming[0].as_deref(), c: incoming.get(1).and_then(Option::as_deref) };
        let gradients = with_state(&initial, |initial| {
            with_state(back.outputs(), |states| {
                let gradients = sizes.backward(&weight.read(), initial, states, &gates, incoming);
                back.write(WEIGHT, |dw, accumulate| {
                    sizes.weight_gradient(&gradients, initial.h, states.h, dw, accumulate);
                });
                gradients
            })
        });
        back.give(bias_input, || sizes.bias_gradient(&gradients));
        back.give(PROJECTED, || gradients.projected);
        back.give(STATE, || gradients.initial.h);
        if sizes.cell == Cell::Lstm {
            back.give(STATE + 1, || gradients.initial.c);
        }
    })
}

fn with_state<T: Real, R>(parts: &[Data<T>], f: impl FnOnce(State<&[T]>) -> R) -> R {
    let c = parts.get(1).map(Data::read);
    f(State { h: &parts[0].read(), c: c.as_deref().unwrap_or_default() })
}

fn stepwise(
    sizes: &Recurrence,
    projected: &Tensor,
    recurrent: &Linear,
    initial: &[Tensor],
) -> Result<Vec<Tensor>> {
    let shortest = sizes.lengths.iter().copied().min().unwrap_or(sizes.steps);
    let lengths =
        Tensor::from_iter(sizes.lengths.iter().map(|&len| len as u32), projected.device())?;
    let mut state: Vec<_> = initial.iter().map(operand).collect();
    let mut history = vec![Vec::with_capacity(sizes.steps); state.len()];
    for at in (0..sizes.steps).map(|turn| sizes.step_at(turn)) {
        let mut next = step(sizes.cell, &projected.get(at)?, recurrent, &state)?;
        if at >= shortest {
            let goes_on = lengths.gt(at as u32)?.unsqueeze(1)?.broadcast_as(state[0].shape())?;
            for (next, before) in next.iter_mut().zip(&state) {
                *next = goes_on.where_cond(next, before)?;
            }
        }
        state = next;
        for (all, part) in history.iter_mut().zip(&state) {
            all.push(part.clone());
        }
    }
    if sizes.is_reversed {
        for all in &mut history {
            all.reverse();
        }
    }
    history.iter().map(|all| Tensor::stack(all, 0)).collect()
}

/// The next state, from the input's share of the gates.
pub(super) fn step(
    cell: Cell,
    projected: &Tensor,
    recurrent: &Linear,
    state: &[Tensor],
) -> Result<Vec<Tensor>> {
    let h = &state[0];
    let hidden = h.dim(1)?;
    let remembered = recurrent.forward(h)?;
    let gate = |all: &Tensor, number: usize| all.narrow(1, number * hidden, hidden);
    let sums = ops::add(projected, &remembered)?;
    match cell {
        Cell::Lstm => {
            let input = ops::sigmoid(&gate(&sums, 0)?)?;
            let forget = ops::sigmoid(&gate(&sums, 1)?)?;
            let candidate = ops::tanh(&gate(&sums, 2)?)?;
            let output = ops::sigmoid(&gate(&sums, 3)?)?;
            let c = ((forget * &state[1])? + (input * candidate)?)?;
            Ok(vec![(output * ops::tanh(&c)?)?, c])
        }
        Cell::Gru => {
            let reset = ops::sigmoid(&gate(&sums, 0)?)?;
            let update = ops::sigmoid(&gate(&sums, 1)?)?;
            let new = ops::tanh(&(gate(projected, 2)? + (reset * gate(&remembered, 2)?)?)?)?;
            Ok(vec![((update * (h - &new)?)? + new)?])
        }
    }
}
