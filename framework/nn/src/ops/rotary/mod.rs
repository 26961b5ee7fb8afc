//! Rotary position embeddings.

mod cpu;
mod cuda;
#[cfg(test)]
mod tests;

use crate::ops::prelude::*;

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

const COS: usize = 1;
const SIN: usize = 2;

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
            let [cos, sin, x] = [cos, sin, x].map(Tensor::dims);
            bail!("{name}: cos {cos:?} and sin {sin:?} do not fit input {x:?}")
        };
        driver::run(name, self, [x, &trim(cos)?, &trim(sin)?])
    }
}

/// The kernels have no gradient for learned angles.
fn has_fixed_angles(wanted: &Wanted) -> bool {
    !wanted.has(COS) && !wanted.has(SIN)
}

impl Op for Rotation {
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
        let (a, b) = (member(0)?, member(1)?);
        let (cos, sin) = (for_all_heads(inputs[COS])?, for_all_heads(inputs[SIN])?);
        let first = (a.broadcast_mul(&cos)? - b.broadcast_mul(&sin)?)?;
        let second = (b.broadcast_mul(&cos)? + a.broadcast_mul(&sin)?)?;
        Tensor::stack(&[first, second], pair_axis)?.reshape(x.shape())
    }

    fn keeps(&self, input: usize, _: &Wanted) -> bool {
        input >= COS
    }
}
