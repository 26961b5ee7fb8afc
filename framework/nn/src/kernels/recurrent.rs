//! The recurrences of an LSTM and a GRU, over whole sequences.
//!
//! Arrays are (steps, batch, ...). The inputs' share of the gates is one large product that the caller
//! makes. Samples do not depend on each other, so each task takes some of them through all the steps
//! and never waits.

use std::ops::Range;

use super::gemm::{FMAS_PER_OPERATION, Matrix, Packed, Start, gemm};
use super::simd::{Real, Simd, simd, spans};
use super::{columns, elementwise, unfilled};
use crate::parallel;
use crate::survey::{self, Claim};

/// The values that a step keeps for each hidden unit: an LSTM's four gates, or a GRU's three and the
/// hidden state's share of the last.
const KEPT: usize = 4;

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
#[derive(Clone)]
pub(crate) struct Recurrence {
    pub cell: Cell,
    pub steps: usize,
    pub batch: usize,
    pub hidden: usize,
    pub is_reversed: bool,
    /// From its length on, a sample's state stays as it is.
    pub lengths: Vec<usize>,
}

/// The hidden state and, for an LSTM, the cell state; a GRU's is empty.
#[derive(Clone, Copy)]
pub(crate) struct State<A> {
    pub h: A,
    pub c: A,
}

/// What the forward pass keeps beside the states.
pub(crate) struct Gates<T> {
    values: Vec<T>,
    _claim: Claim,
}

pub(crate) struct Gradients<T> {
    /// Of the inputs' share of the gates.
    pub projected: Vec<T>,
    /// Of the hidden state's share, where that differs.
    recurrent: Option<Vec<T>>,
    pub initial: State<Vec<T>>,
}

impl Recurrence {
    fn width(&self) -> usize {
        self.cell.gates() * self.hidden
    }

    fn cell_width(&self) -> usize {
        if self.cell == Cell::Lstm { self.hidden } else { 0 }
    }

    /// The step that comes at this `turn` of the forward pass.
    pub fn step_at(&self, turn: usize) -> usize {
        if self.is_reversed { self.steps - 1 - turn } else { turn }
    }

    /// The samples of each task. Each streams all of the weights, so there are no more than threads.
    fn shares(&self) -> Vec<Range<usize>> {
        let cost = self.steps * self.batch * self.hidden * self.width() / FMAS_PER_OPERATION;
        let each = self.batch.div_ceil(parallel::task_count(cost));
        (0..self.batch).step_by(each).map(|first| first..self.batch.min(first + each)).collect()
    }

    /// For each task, its rows at each of the `steps` of an array that is `width` wide.
    fn split<'a, T>(
        &self,
        mut array: &'a mut [T],
        steps: usize,
        width: usize,
    ) -> std::vec::IntoIter<Vec<&'a mut [T]>> {
        let shares = self.shares();
        let mut parts: Vec<_> = shares.iter().map(|_| Vec::with_capacity(steps)).collect();
        for _ in 0..steps {
            for (part, samples) in parts.iter_mut().zip(&shares) {
                part.push(
                    array.split_off_mut(..samples.len() * width).expect("the array is whole"),
                );
            }
        }
        parts.into_iter()
    }

    /// The rows of `samples` at `step`, in an array that is `width` wide.
    fn rows<'a, T>(
        &self,
        array: &'a [T],
        step: usize,
        samples: &Range<usize>,
        width: usize,
    ) -> &'a [T] {
        &array[(step * self.batch + samples.start) * width..][..samples.len() * width]
    }

    /// The states after every step. `weight` is (gates · hidden, hidden).
    pub fn forward<T: Real>(
        &self,
        projected: &[T],
        weight: &[T],
        bias: Option<&[T]>,
        initial: State<&[T]>,
    ) -> (State<Vec<T>>, Gates<T>) {
        let Self { steps, batch, hidden, .. } = *self;
        let width = self.width();
        let cell_width = self.cell_width();
        let weight = Packed::new(Matrix::dense(weight, width, hidden).t());
        let mut h = unfilled(steps * batch * hidden);
        let mut c = unfilled(steps * batch * cell_width);
        let mut gates = unfilled(steps * batch * KEPT * hidden);
        survey::note_kernel(h.len() * width / FMAS_PER_OPERATION, hidden * width * size_of::<T>());

        let states = self.split(&mut h, steps, hidden).zip(self.split(&mut c, steps, cell_width));
        let outputs = states.zip(self.split(&mut gates, steps, KEPT * hidden));
        let tasks = self.shares().into_iter().zip(outputs);
        parallel::for_each_part(tasks, |(samples, ((all_h, all_c), all_gates))| {
            let mut state = State {
                h: self.rows(initial.h, 0, &samples, hidden).to_vec(),
                c: self.rows(initial.c, 0, &samples, cell_width).to_vec(),
            };
            let mut recurrent = unfilled(samples.len() * width);
            let mut outputs: Vec<_> = all_h.into_iter().zip(all_c).zip(all_gates).collect();
            for step in (0..steps).map(|turn| self.step_at(turn)) {
                let ((h, c), gates) = &mut outputs[step];
                let projected = self.rows(projected, step, &samples, width);
                weight.multiply(&state.h, &mut recurrent, Start::bias(bias));
                simd!(T, |s| for (row, sample) in samples.clone().enumerate() {
                    if step >= self.lengths[sample] {
                        continue;
                    }
                    let shares = [row_of(projected, row, width), row_of(&recurrent, row, width)];
                    let gates = row_mut(gates, row, KEPT * hidden);
                    let h = row_mut(&mut state.h, row, hidden);
                    match self.cell {
                        Cell::Lstm => {
                            lstm_step(s, shares, gates, h, row_mut(&mut state.c, row, hidden))
                        }
                        Cell::Gru => gru_step(s, shares, gates, h),
                    }
                });
                h.copy_from_slice(&state.h);
                c.copy_from_slice(&state.c);
            }
        });
        let _claim = survey::claim_bytes(size_of_val(&gates[..]));
        (State { h, c }, Gates { values: gates, _claim })
    }

    /// Takes the gradients of the `states` back through time.
    pub fn backward<T: Real>(
        &self,
        weight: &[T],
        initial: State<&[T]>,
        states: State<&[T]>,
        gates: &Gates<T>,
        incoming: State<Option<&[T]>>,
    ) -> Gradients<T> {
        let Self { steps, batch, hidden, cell, .. } = *self;
        let width = self.width();
        let cell_width = self.cell_width();
        let own_width = if cell == Cell::Gru { width } else { 0 };
        let weight = Packed::new(Matrix::dense(weight, width, hidden));
        let mut projected = unfilled(steps * batch * width);
        let mut recurrent = unfilled(steps * batch * own_width);
        let mut dh = vec![T::zero(); batch * hidden];
        let mut dc = vec![T::zero(); batch * cell_width];

        let carried = self.split(&mut dh, 1, hidden).zip(self.split(&mut dc, 1, cell_width));
        let outputs = self.split(&mut projected, steps, width).zip(self.split(
            &mut recurrent,
            steps,
            own_width,
        ));
        let tasks = self.shares().into_iter().zip(carried.zip(outputs));
        parallel::for_each_part(
            tasks,
            |(samples, ((mut dh, mut dc), (mut projected, mut recurrent)))| {
                let dh = dh.remove(0);
                let dc = dc.remove(0);
                for turn in (0..steps).rev() {
                    let step = self.step_at(turn);
                    if let Some(incoming) = incoming.h {
                        elementwise::add_serial(dh, self.rows(incoming, step, &samples, hidden));
                    }
                    if let Some(incoming) = incoming.c {
                        elementwise::add_serial(dc, self.rows(incoming, step, &samples, hidden));
                    }
                    let (before, at) = match turn.checked_sub(1) {
                        Some(earlier) => (states, self.step_at(earlier)),
                        None => (initial, 0),
                    };
                    let h_before = self.rows(before.h, at, &samples, hidden);
                    let c_before = self.rows(before.c, at, &samples, cell_width);
                    let c_after = self.rows(states.c, step, &samples, cell_width);
                    let gates = self.rows(&gates.values, step, &samples, KEPT * hidden);
                    let projected = &mut *projected[step];
                    let recurrent = &mut *recurrent[step];
                    simd!(T, |s| for (row, sample) in samples.clone().enumerate() {
                        let projected = row_mut(projected, row, width);
                        let recurrent = row_mut(recurrent, row, own_width);
                        let gates = row_of(gates, row, KEPT * hidden);
                        let dh = row_mut(dh, row, hidden);
                        if step >= self.lengths[sample] {
                            projected.fill(T::zero());
                            recurrent.fill(T::zero());
                        } else if cell == Cell::Lstm {
                            let cells =
                                [row_of(c_before, row, hidden), row_of(c_after, row, hidden)];
                            lstm_step_back(
                                s,
                                gates,
                                cells,
                                dh,
                                row_mut(dc, row, hidden),
                                projected,
                            );
                        } else {
                            gru_step_back(
                                s,
                                gates,
                                row_of(h_before, row, hidden),
                                dh,
                                projected,
                                recurrent,
                            );
                        }
                    });
                    weight.multiply(
                        if cell == Cell::Gru { recurrent } else { projected },
                        dh,
                        Start::Output,
                    );
                }
            },
        );
        let recurrent = (cell == Cell::Gru).then_some(recurrent);
        Gradients { projected, recurrent, initial: State { h: dh, c: dc } }
    }

    pub fn bias_gradient<T: Real>(&self, gradients: &Gradients<T>) -> Vec<T> {
        columns::sums(gradients.of_recurrent_share(), self.width())
    }

    /// Adds it to `dw` or, without `accumulate`, overwrites that. All steps make one product.
    pub fn weight_gradient<T: Real>(
        &self,
        gradients: &Gradients<T>,
        initial_h: &[T],
        all_h: &[T],
        dw: &mut [T],
        accumulate: bool,
    ) {
        let Self { steps, batch, hidden, .. } = *self;
        let width = self.width();
        let mut add = |first_step: usize, count: usize, h_before: &[T], start| {
            let share = &gradients.of_recurrent_share()[first_step * batch * width..];
            let share = Matrix::dense(share, count * batch, width);
            gemm(share.t(), Matrix::dense(h_before, count * batch, hidden), (dw, hidden), start);
        };
        add(self.step_at(0), 1, initial_h, Start::accumulating(accumulate));
        match self.is_reversed {
            true => add(0, steps - 1, &all_h[batch * hidden..], Start::Output),
            false => add(1, steps - 1, all_h, Start::Output),
        }
    }
}

impl<T> Gradients<T> {
    fn of_recurrent_share(&self) -> &[T] {
        self.recurrent.as_ref().unwrap_or(&self.projected)
    }
}

#[inline(always)]
fn row_of<T>(matrix: &[T], row: usize, width: usize) -> &[T] {
    &matrix[row * width..][..width]
}

#[inline(always)]
fn row_mut<T>(matrix: &mut [T], row: usize, width: usize) -> &mut [T] {
    &mut matrix[row * width..][..width]
}

/// Advances one sample. The gates are input, forget, cell and output, as in PyTorch.
#[inline(always)]
fn lstm_step<T: Real, S: Simd>(
    s: S,
    [projected, recurrent]: [&[T]; 2],
    gates: &mut [T],
    h: &mut [T],
    c: &mut [T],
) {
    let hidden = h.len();
    for gate in 0..4 {
        spans!(s, T, hidden, |at| {
            let at = at.shift(gate * hidden);
            let sum = at.stream(projected) + at.load(recurrent);
            at.store(gates, if gate == 2 { sum.tanh() } else { sum.sigmoids().0 });
        });
    }
    spans!(s, T, hidden, |at| {
        let written = at.load(gates) * at.shift(2 * hidden).load(gates);
        let cell = at.shift(hidden).load(gates).mul_add(at.load(c), written);
        at.store(c, cell);
        at.store(h, at.shift(3 * hidden).load(gates) * cell.tanh());
    });
}

/// Leaves in `dh` and `dc` what reaches the earlier state other than through the weights.
#[inline(always)]
fn lstm_step_back<T: Real, S: Simd>(
    s: S,
    gates: &[T],
    [c_before, c_after]: [&[T]; 2],
    dh: &mut [T],
    dc: &mut [T],
    d_gates: &mut [T],
) {
    let hidden = dh.len();
    spans!(s, T, hidden, |at| {
        let input = at.load(gates);
        let forget = at.shift(hidden).load(gates);
        let candidate = at.shift(2 * hidden).load(gates);
        let output = at.shift(3 * hidden).load(gates);
        let one = input.of(1.);
        let squashed = at.load(c_after).tanh();
        let d_hidden = at.load(dh);
        let d_cell = (d_hidden * output).mul_add(one - squashed * squashed, at.load(dc));
        at.store(d_gates, d_cell * candidate * input * (one - input));
        at.shift(hidden).store(d_gates, d_cell * at.load(c_before) * forget * (one - forget));
        at.shift(2 * hidden).store(d_gates, d_cell * input * (one - candidate * candidate));
        at.shift(3 * hidden).store(d_gates, d_hidden * squashed * output * (one - output));
        at.store(dc, d_cell * forget);
        at.store(dh, one.of(0.));
    });
}

/// Advances one sample. The gates are reset, update and new, as in PyTorch.
#[inline(always)]
fn gru_step<T: Real, S: Simd>(
    s: S,
    [projected, recurrent]: [&[T]; 2],
    gates: &mut [T],
    h: &mut [T],
) {
    let hidden = h.len();
    spans!(s, T, 2 * hidden, |at| at
        .store(gates, (at.stream(projected) + at.load(recurrent)).sigmoids().0));
    spans!(s, T, hidden, |at| {
        let third = at.shift(2 * hidden);
        let remembered = third.load(recurrent);
        let new = at.load(gates).mul_add(remembered, third.stream(projected)).tanh();
        third.store(gates, new);
        at.shift(3 * hidden).store(gates, remembered);
        at.store(h, at.shift(hidden).load(gates).mul_add(at.load(h) - new, new));
    });
}

/// Leaves in `dh` what reaches the earlier state other than through the weights.
#[inline(always)]
fn gru_step_back<T: Real, S: Simd>(
    s: S,
    gates: &[T],
    h_before: &[T],
    dh: &mut [T],
    d_projected: &mut [T],
    d_recurrent: &mut [T],
) {
    let hidden = dh.len();
    spans!(s, T, hidden, |at| {
        let second = at.shift(hidden);
        let third = at.shift(2 * hidden);
        let reset = at.load(gates);
        let update = second.load(gates);
        let new = third.load(gates);
        let remembered = at.shift(3 * hidden).load(gates);
        let one = reset.of(1.);
        let d_hidden = at.load(dh);
        let d_new = d_hidden * (one - update) * (one - new * new);
        let d_reset = d_new * remembered * reset * (one - reset);
        let d_update = d_hidden * (at.load(h_before) - new) * update * (one - update);
        at.store(d_projected, d_reset);
        at.store(d_recurrent, d_reset);
        second.store(d_projected, d_update);
        second.store(d_recurrent, d_update);
        third.store(d_projected, d_new);
        third.store(d_recurrent, d_new * reset);
        at.store(dh, d_hidden * update);
    });
}
