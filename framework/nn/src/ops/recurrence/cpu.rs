//! Arrays are (steps, batch, ...). Samples do not depend on each other, so each task takes some of them through
//! all the steps and never waits.

use std::ops::Range;

use super::steps::{gru_step, gru_step_back, lstm_step, lstm_step_back};
use super::{Cell, Recurrence, STATE, Unrolled, WEIGHT};
use crate::backend::cpu::Packed;
use crate::ops::prelude::cpu::*;

/// The values that a step keeps for each hidden unit: an LSTM's four gates, or a GRU's three and the
/// hidden state's share of the last.
const KEPT: usize = 4;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Unrolled {
    /// The gates of every step.
    type Saved = Vec<T>;

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Vec<T>)> {
        let Self { sizes, projection } = self;
        call.keep_output();
        let ((projected, ()), weight) = (projection.forward(call)?, call.read_wide(WEIGHT)?);
        let (h, bias) = (call.read_wide(STATE)?, call.read_optional(sizes.bias())?);
        let c = (sizes.cell == Cell::Lstm).then(|| call.read_wide(STATE + 1)).transpose()?;
        let initial = State { h: &*h, c: c.as_deref().unwrap_or_default() };
        Ok(sizes.unroll(&projected, &weight, bias.as_deref(), initial))
    }

    fn backward(&self, gates: &Vec<T>, dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let Self { sizes, projection } = self;
        let (weight, h) = (back.read_wide(WEIGHT)?, back.read_wide(STATE)?);
        let c = (sizes.cell == Cell::Lstm).then(|| back.read_wide(STATE + 1)).transpose()?;
        let initial = State { h: &*h, c: c.as_deref().unwrap_or_default() };
        let (states, dy) = (elements(back.output())?, dy.into_vec()?);
        let (states, incoming) = (sizes.parts(&states), sizes.parts(&dy));
        let gradients = sizes.back_through_time(&weight, initial, states, gates, incoming);
        back.write(WEIGHT, |dw, accumulate| {
            sizes.weight_gradient(&gradients, initial.h, states.h, dw, accumulate)
        })?;
        back.give(sizes.bias(), || columns::sums(gradients.of_recurrent_share(), sizes.width()))?;
        let shape = (sizes.steps, sizes.batch, sizes.width());
        projection.backward(&(), Gradient::from_vec(gradients.projected, shape)?, back)?;
        back.give(STATE, || gradients.initial.h)?;
        if sizes.cell == Cell::Lstm { back.give(STATE + 1, || gradients.initial.c) } else { Ok(()) }
    }

    fn footprint(&self, gates: &Vec<T>) -> Footprint {
        let Self { sizes, projection } = self;
        let recurrent =
            product_footprint::<T>([sizes.steps * sizes.batch, sizes.hidden, sizes.width()]);
        Footprint {
            cost: recurrent.cost + Kernel::<Cpu<E>>::footprint(projection, &()).cost,
            scratch_bytes: sizes.hidden * sizes.width() * size_of::<T>(),
            saved_bytes: size_of_val(&gates[..]),
        }
    }
}

impl Recurrence {
    /// The two parts of the result, or of its gradient.
    fn parts<'a, T>(&self, both: &'a [T]) -> State<&'a [T]> {
        let (h, c) = both.split_at(self.steps * self.batch * self.hidden);
        State { h, c }
    }

    fn width(&self) -> usize {
        self.cell.gates() * self.hidden
    }

    fn cell_width(&self) -> usize {
        if self.cell == Cell::Lstm { self.hidden } else { 0 }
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
                let rows = array.split_off_mut(..samples.len() * width);
                part.push(rows.expect("the array is whole"));
            }
        }
        parts.into_iter()
    }

    /// The rows `of` some samples at `step`, in an array that is `width` wide.
    fn rows<'a, T>(&self, array: &'a [T], step: usize, of: &Range<usize>, width: usize) -> &'a [T] {
        &array[(step * self.batch + of.start) * width..][..of.len() * width]
    }

    /// The states after every step, and the gates. `weight` is (gates · hidden, hidden).
    fn unroll<T: Real>(
        &self,
        projected: &[T],
        weight: &[T],
        bias: Option<&[T]>,
        initial: State<&[T]>,
    ) -> (Vec<T>, Vec<T>) {
        let Self { steps, batch, hidden, .. } = *self;
        let width = self.width();
        let cell_width = self.cell_width();
        let weight = Packed::new(Matrix::dense(weight, width, hidden).t());
        let mut all_states = unfilled(steps * batch * (hidden + cell_width));
        let (h, c) = all_states.split_at_mut(steps * batch * hidden);
        let mut gates = unfilled(steps * batch * KEPT * hidden);

        let states = self.split(h, steps, hidden).zip(self.split(c, steps, cell_width));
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
        (all_states, gates)
    }

    /// Takes the gradients of the `states` back through time.
    fn back_through_time<T: Real>(
        &self,
        weight: &[T],
        initial: State<&[T]>,
        states: State<&[T]>,
        gates: &[T],
        incoming: State<&[T]>,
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
        let own_shares = self.split(&mut recurrent, steps, own_width);
        let outputs = self.split(&mut projected, steps, width).zip(own_shares);
        let tasks = self.shares().into_iter().zip(carried.zip(outputs));
        parallel::for_each_part(
            tasks,
            |(samples, (mut carried, (mut projected, mut recurrent)))| {
                let (dh, dc) = (carried.0.remove(0), carried.1.remove(0));
                for turn in (0..steps).rev() {
                    let step = self.step_at(turn);
                    elementwise::add_serial(dh, self.rows(incoming.h, step, &samples, hidden));
                    elementwise::add_serial(dc, self.rows(incoming.c, step, &samples, cell_width));
                    let (before, at) = match turn.checked_sub(1) {
                        Some(earlier) => (states, self.step_at(earlier)),
                        None => (initial, 0),
                    };
                    let h_before = self.rows(before.h, at, &samples, hidden);
                    let c_before = self.rows(before.c, at, &samples, cell_width);
                    let c_after = self.rows(states.c, step, &samples, cell_width);
                    let gates = self.rows(gates, step, &samples, KEPT * hidden);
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
                            let h_before = row_of(h_before, row, hidden);
                            gru_step_back(s, gates, h_before, dh, projected, recurrent);
                        }
                    });
                    let share = if cell == Cell::Gru { recurrent } else { projected };
                    weight.multiply(share, dh, Start::Output);
                }
            },
        );
        let recurrent = (cell == Cell::Gru).then_some(recurrent);
        Gradients { projected, recurrent, initial: State { h: dh, c: dc } }
    }

    /// Adds it to `dw` or, without `accumulate`, overwrites that. All steps make one product.
    fn weight_gradient<T: Real>(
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

/// The hidden state and, for an LSTM, the cell state; a GRU's is empty.
#[derive(Clone, Copy)]
struct State<A> {
    h: A,
    c: A,
}

struct Gradients<T> {
    /// Of the inputs' share of the gates.
    projected: Vec<T>,
    /// Of the hidden state's share, where that differs.
    recurrent: Option<Vec<T>>,
    initial: State<Vec<T>>,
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
