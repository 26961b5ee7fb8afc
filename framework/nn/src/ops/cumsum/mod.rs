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
        let (mut sums, dim) = (inputs[0].contiguous()?, self.dim);
        let len = sums.dims()[dim];
        // Each round doubles the number of terms that a sum covers.
        let mut covered = 1;
        while covered < len {
            let rest = len - covered;
            let longer = (sums.narrow(dim, covered, rest)? + sums.narrow(dim, 0, rest)?)?;
            sums = Tensor::cat(&[sums.narrow(dim, 0, covered)?, longer], dim)?;
            covered *= 2;
        }
        sums.contiguous()
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }
}

impl ComposedOnCuda for Cumsum {}
