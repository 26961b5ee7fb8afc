//! Rotary position embeddings. `cos` and `sin` are (positions, depth / 2), or have a batch axis in
//! front, and may hold more positions than the input.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let x = Tensor::new(&[[[[1f32, 2.]]]], &Device::Cpu)?;
//! let cos = Tensor::new(&[[0f32]], &Device::Cpu)?;
//! let sin = Tensor::new(&[[1f32]], &Device::Cpu)?;
//! assert_eq!(nn::rotary_emb::rope(&x, &cos, &sin)?.flatten_all()?.to_vec1::<f32>()?, [-2., 1.]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{D, Result, Tensor, bail};

use crate::cuda::pointwise::Angles;
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording, needs_gradient, record};
use crate::kernels::elementwise::{copy, for_row_runs};
use crate::kernels::simd::{Real, simd};
use crate::op::{self, Op};

/// Rotates (batch, heads, tokens, depth), pairing element i with i + depth / 2.
pub fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation { token_axis: 2, interleaved: false }.run("rope", x, cos, sin)
}

/// Rotates (batch, heads, tokens, depth), pairing neighbouring elements.
pub fn rope_i(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation { token_axis: 2, interleaved: true }.run("rope_i", x, cos, sin)
}

/// [`rope`] for (batch, tokens, heads, depth).
pub fn rope_thd(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    Rotation { token_axis: 1, interleaved: false }.run("rope_thd", x, cos, sin)
}

pub use {rope as rope_slow, rope_i as rope_i_slow};

#[derive(Clone, Copy)]
struct Rotation {
    token_axis: usize,
    interleaved: bool,
}

impl Rotation {
    fn run(self, name: &'static str, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let trim = |table: &Tensor| {
            if let (&[batch, _, _, depth], [table_batch @ .., positions, pairs]) =
                (x.dims(), table.dims())
                && (table_batch.is_empty() || table_batch == [batch])
                && *positions >= x.dims()[self.token_axis]
                && 2 * pairs == depth
                && cos.rank() == sin.rank()
            {
                return table.narrow(D::Minus2, 0, x.dims()[self.token_axis]);
            }
            bail!(
                "{name}: cos {:?} and sin {:?} do not fit input {:?}",
                cos.dims(),
                sin.dims(),
                x.dims()
            )
        };
        op::run(name, &self, [x, &trim(cos)?, &trim(sin)?])
    }

    /// In place; a `direction` of -1 undoes one of 1.
    fn rotate<T: Real>(self, x: &mut [T], dims: [usize; 4], [cos, sin]: [&[T]; 2], direction: T) {
        let depth = dims[3];
        let half = dims[3] / 2;
        let tokens = dims[self.token_axis];
        let rows_per_token = if self.token_axis == 1 { dims[2] } else { 1 };
        for_row_runs(x, (depth, 2), |first, run| {
            simd!(T, |_s| for (index, row) in (first..).zip(run.chunks_exact_mut(depth)) {
                let sample = index / (dims[1] * dims[2]);
                let token = index / rows_per_token % tokens;
                // A table without a batch axis wraps round.
                let start = (sample * tokens + token) * half % cos.len();
                let angles = cos[start..][..half].iter().zip(&sin[start..][..half]);
                let turn = |a: &mut T, b: &mut T, (&cos, &sin): (&T, &T)| {
                    let turned_a = *a * cos - *b * sin * direction;
                    let turned_b = *b * cos + *a * sin * direction;
                    *a = turned_a;
                    *b = turned_b;
                };
                if self.interleaved {
                    for ([a, b], angle) in row.as_chunks_mut().0.iter_mut().zip(angles) {
                        turn(a, b, angle);
                    }
                } else {
                    let (front, back) = row.split_at_mut(half);
                    for ((a, b), angle) in front.iter_mut().zip(back).zip(angles) {
                        turn(a, b, angle);
                    }
                }
            });
        });
    }
}

impl Op for Rotation {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        // The kernel has no gradient for learned angles.
        if needs_gradient(inputs[1]) || needs_gradient(inputs[2]) {
            return op::composed(self, inputs);
        }
        let rotation = *self;
        let dims = <[usize; 4]>::from(inputs[0].dims4()?);
        let cos = Data::<T>::of(inputs[1])?;
        let sin = Data::<T>::of(inputs[2])?;
        let mut y = copy(&Data::<T>::of(inputs[0])?.read());
        rotation.rotate(&mut y, dims, [&cos.read(), &sin.read()], T::one());
        record(inputs, y, inputs[0].shape(), move |mut dy, back| {
            rotation.rotate(&mut dy, dims, [&cos.read(), &sin.read()], -T::one());
            back.give(0, || dy);
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        if call.needs_gradient(1) || call.needs_gradient(2) {
            return Ok(None);
        }
        let table = |input| call.parameter(input).map(|table| table.expect("there are two tables"));
        let angles = Angles {
            cos: table(1)?,
            sin: table(2)?,
            token_axis: self.token_axis,
            is_interleaved: self.interleaved,
        };
        let y = angles.rotate(&call.input(0)?, 1)?;
        Recording::of(call.operands).finish_on_cuda(
            call,
            y,
            call.operands[0].shape(),
            move |dy, back| back.give(0, || angles.rotate(dy.peek(), -1)),
        )
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let x = inputs[0];
        let (batch, outer, inner, depth) = inputs[0].dims4()?;
        let pair_axis = if self.interleaved { 4 } else { 3 };
        let mut paired = vec![batch, outer, inner, depth / 2];
        paired.insert(pair_axis, 2);
        let paired = x.reshape(paired)?;
        let member = |index| paired.narrow(pair_axis, index, 1)?.squeeze(pair_axis);
        let for_all_heads = |table: &Tensor| {
            let table = if table.rank() == 2 { table.unsqueeze(0)? } else { table.clone() };
            table.unsqueeze(3 - self.token_axis)
        };
        let a = member(0)?;
        let b = member(1)?;
        let cos = for_all_heads(inputs[1])?;
        let sin = for_all_heads(inputs[2])?;
        let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
        let second = (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?;
        Tensor::stack(&[first, second], pair_axis)?.reshape(x.shape())
    }
}
