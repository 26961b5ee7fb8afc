//! Between (batch, tokens, width) and attention's (batch, heads, tokens, depth).

use candle_core::{Result, Tensor, bail};

use crate::cuda::copy;
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording};
use crate::kernels::elementwise::for_row_runs;
use crate::kernels::simd::{Real, simd, spans};
use crate::kernels::unfilled;
use crate::op::{self, Op};

/// Cuts (batch, tokens, `N` · width) into `N` tensors of (batch, heads, tokens, width / heads):
/// `let [q, k, v] = split_heads(&qkv, heads)?`.
pub fn split_heads<const N: usize>(x: &Tensor, heads: usize) -> Result<[Tensor; N]> {
    let parts = split_into(x, N, heads)?;
    Ok(std::array::from_fn(|part| parts[part].clone()))
}

fn split_into(x: &Tensor, parts: usize, heads: usize) -> Result<Vec<Tensor>> {
    let pieces = parts.saturating_mul(heads);
    let (batch, tokens, depth) = match *x.dims() {
        [batch, tokens, width] if width > 0 && width.is_multiple_of(pieces) => {
            (batch, tokens, width / pieces)
        }
        _ => bail!(
            "split_heads: input {:?} is not (batch, tokens, {parts} × {heads} heads × depth)",
            x.dims()
        ),
    };
    let split = |part| {
        op::run("split_heads", &Split(Heads { batch, heads, tokens, depth, parts, part }), [x])
    };
    (0..parts).map(split).collect()
}

/// Joins (batch, heads, tokens, depth) into (batch, tokens, heads · depth).
pub fn merge_heads(x: &Tensor) -> Result<Tensor> {
    let &[batch, heads, tokens, depth] = x.dims() else {
        bail!("merge_heads: input {:?} is not (batch, heads, tokens, depth)", x.dims())
    };
    op::run("merge_heads", &Merge(Heads { batch, heads, tokens, depth, parts: 1, part: 0 }), [x])
}

/// One of the `parts` of a (batch, tokens, parts, heads, depth) array.
#[derive(Clone, Copy)]
struct Heads {
    batch: usize,
    heads: usize,
    tokens: usize,
    depth: usize,
    parts: usize,
    part: usize,
}

impl Heads {
    /// This part of a contiguous `merged` tensor, as (batch, heads, tokens, depth) and without a copy.
    fn view(self, merged: &Tensor) -> Result<Tensor> {
        let Self { batch, heads, tokens, depth, parts, part } = self;
        let by_head = merged.reshape((batch, tokens, parts * heads, depth))?;
        by_head.narrow(2, part * heads, heads)?.transpose(1, 2)
    }

    fn gather<T: Real>(self, merged: &[T]) -> Vec<T> {
        let Self { batch, heads, tokens, depth, parts, part } = self;
        let mut split = unfilled(batch * heads * tokens * depth);
        for_row_runs(&mut split, (tokens * depth, 1), |first, run| {
            simd!(
                T,
                |s| for (index, head) in (first..).zip(run.chunks_exact_mut(tokens * depth)) {
                    let merged = &merged[((index / heads * tokens * parts + part) * heads
                        + index % heads)
                        * depth..];
                    for (to, from) in
                        head.chunks_exact_mut(depth).zip(merged.chunks(parts * heads * depth))
                    {
                        spans!(s, T, depth, |at| at.store(to, at.load(from)));
                    }
                }
            );
        });
        split
    }

    /// Without `accumulate`, the other parts become zero.
    fn scatter<T: Real>(self, split: &[T], merged: &mut [T], accumulate: bool) {
        let Self { heads, tokens, depth, parts, part, .. } = self;
        let width = heads * depth;
        for_row_runs(merged, (parts * width, 1), |first, run| {
            let mut sample = first / tokens.max(1);
            let mut token = first % tokens.max(1);
            simd!(T, |s| for row in run.chunks_exact_mut(parts * width) {
                if !accumulate && parts > 1 {
                    row.fill(T::zero());
                }
                for head in 0..heads {
                    let to = &mut row[part * width + head * depth..][..depth];
                    let from =
                        &split[((sample * heads + head) * tokens + token) * depth..][..depth];
                    spans!(s, T, depth, |at| at.store(
                        to,
                        if accumulate { at.load(to) + at.load(from) } else { at.load(from) }
                    ));
                }
                token += 1;
                if token == tokens {
                    sample += 1;
                    token = 0;
                }
            });
        });
    }
}

struct Split(Heads);

impl Split {
    fn recording<'a>(&self, inputs: &'a Operands) -> Recording<'a> {
        let Heads { heads, depth, parts, part, .. } = self.0;
        let before = part * heads * depth;
        let after = (parts - part - 1) * heads * depth;
        Recording::of(inputs).second_order(move |dy, again| {
            again.give(0, |_| merge_heads(dy)?.pad_with_zeros(2, before, after))
        })
    }
}

impl Op for Split {
    const ONLY_MOVES: bool = true;

    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let layout @ Heads { batch, heads, tokens, depth, .. } = self.0;
        let y = layout.gather(&Data::<T>::of(inputs[0])?.read());
        self.recording(inputs).finish(y, (batch, heads, tokens, depth), move |dy, back| {
            back.write(0, |dx, accumulate| layout.scatter(&dy, dx, accumulate));
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let layout = self.0;
        let y = copy::scaled(&layout.view(&call.input(0)?)?, 1., call.compute)?;
        let shape = y.shape().clone();
        self.recording(call.operands).finish_on_cuda(call, y, shape, move |dy, back| {
            back.add_to_part(0, dy.peek(), |merged| layout.view(merged))
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let Heads { batch, heads, tokens, depth, part, .. } = self.0;
        let part = inputs[0].narrow(2, part * heads * depth, heads * depth)?;
        part.reshape((batch, tokens, heads, depth))?.transpose(1, 2)?.contiguous()
    }
}

struct Merge(Heads);

impl Merge {
    fn recording<'a>(&self, inputs: &'a Operands) -> Recording<'a> {
        let layout = self.0;
        Recording::of(inputs).second_order(move |dy, again| {
            again.give(0, |_| op::run("merge_heads", &Split(layout), [dy]))
        })
    }
}

impl Op for Merge {
    const ONLY_MOVES: bool = true;

    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let layout @ Heads { batch, heads, tokens, depth, .. } = self.0;
        let mut y = unfilled(inputs[0].elem_count());
        layout.scatter(&Data::<T>::of(inputs[0])?.read(), &mut y, false);
        self.recording(inputs).finish(y, (batch, tokens, heads * depth), move |dy, back| {
            back.give(0, || layout.gather(&dy))
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let layout @ Heads { batch, heads, tokens, depth, .. } = self.0;
        let y = copy::scaled(&call.operands[0].detach().transpose(1, 2)?, 1., call.compute)?;
        let shape = (batch, tokens, heads * depth);
        self.recording(call.operands).finish_on_cuda(call, y, shape, move |dy, back| {
            back.pass_on(0, dy.view(|merged| layout.view(merged))?)
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        inputs[0].transpose(1, 2)?.flatten_from(2)
    }
}
