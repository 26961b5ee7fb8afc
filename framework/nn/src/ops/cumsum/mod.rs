//! Running sums.

mod cpu;
#[cfg(test)]
mod tests;

use candle_core::shape::Dim;

use crate::ops::prelude::*;

/// The running sums along `dim`. An infinite term changes none of the sums before it.
pub fn cumsum(x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    run(x, Cumsum { dim: dim.to_index(x.shape(), "cumsum")? })
}

fn run(x: &Tensor, op: Cumsum) -> Result<Tensor> {
    if x.dtype().is_int() {
        // As in PyTorch, a mask's counts do not overflow its type.
        let dtype = if x.dtype() == DType::U8 { DType::I64 } else { x.dtype() };
        return op.composed(&[&x.to_dtype(dtype)?]);
    }
    driver::run("cumsum", op, [x])
}

struct Cumsum {
    dim: usize,
}

impl Op for Cumsum {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (x, dims) = (inputs[0].contiguous()?, inputs[0].dims());
        if x.elem_count() == 0 {
            return Ok(x);
        }
        let outer: usize = dims[..self.dim].iter().product();
        by_pairs(&x.reshape((outer, dims[self.dim], ()))?)?.reshape(dims)
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }
}

impl ComposedOnCuda for Cumsum {}

/// The running sums along the middle of three axes. Those of the pairs of neighbours give every second one, so each level has half
/// the work of the one before.
fn by_pairs(x: &Tensor) -> Result<Tensor> {
    let (outer, len, inner) = x.dims3()?;
    if len == 1 {
        return Ok(x.clone());
    }
    let half = len.div_ceil(2);
    let pairs = x.pad_with_zeros(1, 0, len % 2)?.reshape((outer, half, 2, inner))?;
    let (firsts, seconds) = (pairs.get_on_dim(2, 0)?, pairs.get_on_dim(2, 1)?);
    let up_to_seconds = by_pairs(&(&firsts + seconds)?)?;
    let up_to_firsts = (firsts + up_to_seconds.pad_with_zeros(1, 1, 0)?.narrow(1, 0, half)?)?;
    Tensor::stack(&[up_to_firsts, up_to_seconds], 2)?.flatten(1, 2)?.narrow(1, 0, len)
}
