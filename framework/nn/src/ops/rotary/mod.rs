//! Rotary position embeddings.

mod cpu;
mod cuda;
#[cfg(test)]
mod tests;

use crate::ops::prelude::*;

/// Rotates (batch, heads, tokens, depth), pairing element i with i + depth / 2.
pub fn rope(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    run("rope", [x, cos, sin], 2, false)
}

/// Rotates (batch, heads, tokens, depth), pairing neighbouring elements.
pub fn rope_i(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    run("rope_i", [x, cos, sin], 2, true)
}

/// [`rope`] for (batch, tokens, heads, depth), or for (batch, tokens, heads · depth).
pub fn rope_thd(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    run("rope_thd", [x, cos, sin], 1, false)
}

const COS: usize = 1;
const SIN: usize = 2;

#[derive(Clone, Copy)]
struct Rotation {
    /// Of the input, with an axis for its heads.
    dims: [usize; 4],
    token_axis: usize,
    interleaved: bool,
}

fn run(
    name: &'static str,
    [x, cos, sin]: [&Tensor; 3],
    token_axis: usize,
    interleaved: bool,
) -> Result<Tensor> {
    let refuse = || {
        bail!(
            "{name}: cos {:?} and sin {:?} do not fit input {:?}",
            cos.dims(),
            sin.dims(),
            x.dims()
        )
    };
    let dims = match (x.dims(), cos.dims().last().map(|pairs| 2 * pairs)) {
        (&[batch, outer, inner, depth], _) => [batch, outer, inner, depth],
        (&[batch, tokens, width], Some(depth @ 1..))
            if token_axis == 1 && width.is_multiple_of(depth) =>
        {
            [batch, tokens, width / depth, depth]
        }
        _ => return refuse(),
    };
    let trim = |table: &Tensor| match table.dims() {
        [table_batch @ .., positions, pairs]
            if (table_batch.is_empty() || table_batch == [dims[0]])
                && *positions >= dims[token_axis]
                && 2 * pairs == dims[3]
                && cos.rank() == sin.rank() =>
        {
            table.narrow(D::Minus2, 0, dims[token_axis])
        }
        _ => refuse(),
    };
    driver::run(name, Rotation { dims, token_axis, interleaved }, [x, &trim(cos)?, &trim(sin)?])
}

/// The kernels have no gradient for learned angles.
fn has_fixed_angles(wanted: &Wanted) -> bool {
    !wanted.has(COS) && !wanted.has(SIN)
}

impl Op for Rotation {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let x = inputs[0];
        let [batch, outer, inner, depth] = self.dims;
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
