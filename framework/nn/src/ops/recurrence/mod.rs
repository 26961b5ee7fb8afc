//! The recurrences of an LSTM and a GRU, over whole sequences.

mod cpu;
mod steps;

use super::linear::{Affine, LinearOp};
use super::{add, sigmoid, tanh};
use crate::ops::prelude::*;
use crate::runtime::precision;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cell {
    Lstm,
    Gru,
}

impl Cell {
    pub fn name(self) -> &'static str {
        match self {
            Self::Lstm => "lstm",
            Self::Gru => "gru",
        }
    }

    /// The parts of its state.
    pub fn states(self) -> usize {
        match self {
            Self::Lstm => 2,
            Self::Gru => 1,
        }
    }

    pub fn gates(self) -> usize {
        match self {
            Self::Lstm => 4,
            Self::Gru => 3,
        }
    }
}

/// One layer in one direction. No size is zero.
pub(crate) struct Recurrence {
    pub cell: Cell,
    pub steps: usize,
    pub batch: usize,
    pub hidden: usize,
    pub is_reversed: bool,
    /// From its length on, a sample's state stays as it is.
    pub lengths: Vec<usize>,
}

/// The sequence, the input's weight and the input's bias come first, as the inputs of a linear op.
const WEIGHT: usize = 3;
/// Each part of the initial state, and after those any bias.
const STATE: usize = 4;

/// A layer with its product of the whole sequence `x`, which gives the inputs' share of the gates.
struct Unrolled {
    sizes: Recurrence,
    projection: LinearOp,
}

impl Recurrence {
    /// Each part of the state after every step of `x`, which is (steps, batch, features).
    pub fn run(
        self,
        x: &Tensor,
        input: Affine,
        recurrent: Affine,
        initial: &[Tensor],
    ) -> Result<Vec<Tensor>> {
        let Self { cell, steps, batch, hidden, .. } = self;
        // Other half precision rounds every product and gate, which the ops of a single step do.
        let is_wide = (precision::current().is_none() || driver::is_native(x))
            && [x, input.weight].iter().all(|x| widened(x.dtype()) == x.dtype());
        let states = if is_wide && batch > 0 {
            let no_bias = || Tensor::zeros(cell.gates() * hidden, x.dtype(), x.device());
            let bias = input.bias.cloned().map_or_else(no_bias, Ok)?;
            let op = Unrolled { projection: input.plan(x, None)?, sizes: self };
            let inputs = [x, input.weight, &bias, recurrent.weight].into_iter().chain(initial);
            driver::run(cell.name(), op, inputs.chain(recurrent.bias))?
        } else {
            self.stepwise(&input.apply(x, None)?, recurrent, &initial.iter().collect::<Vec<_>>())?
        };
        (0..cell.states()).map(|part| states.narrow(0, part * steps, steps)).collect()
    }

    fn bias(&self) -> usize {
        STATE + self.cell.states()
    }

    /// The step that comes at this `turn` of the forward pass.
    fn step_at(&self, turn: usize) -> usize {
        if self.is_reversed { self.steps - 1 - turn } else { turn }
    }

    /// The states of all steps, one part after the other.
    fn stepwise(
        &self,
        projected: &Tensor,
        recurrent: Affine,
        initial: &[&Tensor],
    ) -> Result<Tensor> {
        let shortest = self.lengths.iter().copied().min().unwrap_or(self.steps);
        let lengths =
            Tensor::from_iter(self.lengths.iter().map(|&len| len as u32), projected.device())?;
        let mut state: Vec<_> = initial.iter().copied().map(operand).collect();
        let mut history = vec![Vec::with_capacity(self.steps); state.len()];
        for at in (0..self.steps).map(|turn| self.step_at(turn)) {
            let mut next = step(self.cell, &projected.get(at)?, recurrent, &state)?;
            if at >= shortest {
                let goes_on =
                    lengths.gt(at as u32)?.unsqueeze(1)?.broadcast_as(state[0].shape())?;
                for (next, before) in next.iter_mut().zip(&state) {
                    *next = goes_on.where_cond(next, before)?;
                }
            }
            state = next;
            for (all, part) in history.iter_mut().zip(&state) {
                all.push(part.clone());
            }
        }
        if self.is_reversed {
            for all in &mut history {
                all.reverse();
            }
        }
        Tensor::stack(&history.concat(), 0)
    }
}

impl Op for Unrolled {
    fn constant(&self) -> Option<&Tensor> {
        self.projection.constant()
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let affine = |weight: usize, bias| Affine {
            weight: inputs[weight],
            bias: inputs.get(bias).copied(),
            is_transposed: false,
        };
        let bias = self.sizes.bias();
        let projected = affine(1, 2).apply(inputs[0], None)?;
        self.sizes.stepwise(&projected, affine(WEIGHT, bias), &inputs[STATE..bias])
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        let Recurrence { cell, steps, batch, hidden, .. } = self.sizes;
        (cell.states() * steps, batch, hidden).into()
    }
}

impl ComposedOnCuda for Unrolled {}

/// The next state, from the input's share of the gates.
pub(crate) fn step(
    cell: Cell,
    projected: &Tensor,
    recurrent: Affine,
    state: &[Tensor],
) -> Result<Vec<Tensor>> {
    let h = &state[0];
    let hidden = h.dim(1)?;
    let remembered = recurrent.apply(h, None)?;
    let gate = |all: &Tensor, number: usize| all.narrow(1, number * hidden, hidden);
    let sums = add(projected, &remembered)?;
    match cell {
        Cell::Lstm => {
            let input = sigmoid(&gate(&sums, 0)?)?;
            let forget = sigmoid(&gate(&sums, 1)?)?;
            let candidate = tanh(&gate(&sums, 2)?)?;
            let output = sigmoid(&gate(&sums, 3)?)?;
            let c = ((forget * &state[1])? + (input * candidate)?)?;
            Ok(vec![(output * tanh(&c)?)?, c])
        }
        Cell::Gru => {
            let reset = sigmoid(&gate(&sums, 0)?)?;
            let update = sigmoid(&gate(&sums, 1)?)?;
            let new = tanh(&(gate(projected, 2)? + (reset * gate(&remembered, 2)?)?)?)?;
            Ok(vec![((update * (h - &new)?)? + new)?])
        }
    }
}
