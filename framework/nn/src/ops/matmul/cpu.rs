use candle_core::WithDType;

use super::{Factor, Product, Products};
use crate::backend::cpu::Stack;
use crate::backend::formats;
use crate::backend::host::with_strided;
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Product {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let mut y = unfilled(self.shape.iter().product());
        multiply(self.factors(call)?, &mut y, Start::Zero)?;
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        self.derivative(dy.contiguous()?.peek(), back)
    }

    fn footprint(&self, _: &()) -> Footprint {
        let [batch, m, k, n] = self.sizes;
        product_footprint::<T>([batch * m, k, n])
    }
}

impl<T: Real, E: Element<Sum = T>> Products for Cpu<E> {
    fn give_product(
        back: &mut Backward<Self>,
        input: usize,
        factors: [Factor; 2],
        _: &Tensor,
    ) -> Result<()> {
        let mut result = Ok(());
        back.write(input, |sum, accumulate| {
            result = multiply(factors, sum, Start::accumulating(accumulate))
        })?;
        result
    }

    fn give_row_sum(back: &mut Backward<Self>, input: usize, dy: &Tensor) -> Result<()> {
        let (len, dy) = (back.shape(input).elem_count(), elements::<T>(dy)?);
        back.give(input, || columns::sums(&dy, len))
    }
}

/// Writes `start + left · right` to `out`.
pub(in crate::ops) fn multiply<T: Real>(
    [left, right]: [Factor; 2],
    out: &mut [T],
    start: Start<T>,
) -> Result<()> {
    let is_encoded = formats::is_quantized(right.tensor) || right.tensor.dtype() == DType::F16;
    let is_one_matrix =
        right.dims[0] == 1 && formats::shape_of(right.tensor).dims() == &right.dims[1..];
    let is_dense = [left, right].iter().all(|factor| factor.tensor.is_contiguous())
        && !left.is_transposed
        && left.tensor.elem_count() > 0;
    if T::DTYPE == DType::F32 && is_encoded && is_one_matrix && is_dense {
        // No wide copy is made of such a weight.
        let out = bytemuck::cast_slice_mut(out);
        return with_stack(left, |left| {
            formats::with_matrix(right.tensor, |matrix| {
                matrix.multiply(left.get(0), right.is_transposed, out, start.cast())
            })
        })?;
    }
    with_stack(left, |left| with_stack(right, |right| left.multiply(&right, out, start)))?
}

/// Lends `f` the matrices of a `factor`, which stay in bf16 if they are.
fn with_stack<T: Real, R>(factor: Factor, f: impl FnOnce(Stack<T>) -> R) -> Result<R> {
    if factor.tensor.dtype() == T::Narrow::DTYPE {
        with_strided::<T::Narrow, _>(&factor.view(T::Narrow::DTYPE)?, |array| f(Stack::of(array)))
    } else {
        with_strided::<T, _>(&factor.view(T::DTYPE)?, |array| f(Stack::of(array)))
    }
}
