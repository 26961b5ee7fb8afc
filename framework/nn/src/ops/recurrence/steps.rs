//! One step of one sample on the CPU, forward and back.

use crate::ops::prelude::cpu::*;

/// Advances one sample. The gates are input, forget, cell and output, as in PyTorch.
#[inline(always)]
pub(super) fn lstm_step<T: Real, S: Simd>(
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
pub(super) fn lstm_step_back<T: Real, S: Simd>(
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
pub(super) fn gru_step<T: Real, S: Simd>(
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
pub(super) fn gru_step_back<T: Real, S: Simd>(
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
