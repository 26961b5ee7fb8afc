//! Matrix products, and what the derivative of any product is written in.

pub(super) mod cpu;
pub(super) mod cuda;
#[cfg(test)]
mod tests;

use super::sum::sum_to;
use crate::backend::formats::values_of;
use crate::ops::prelude::*;
use crate::runtime::memory;

/// The product of (..., m, k) and (..., k, n), whatever their strides. Leading axes broadcast.
pub fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let refuse = || bail!("matmul: cannot multiply {:?} by {:?}", a.dims(), b.dims());
    let ([a_batch @ .., m, k], [b_batch @ .., b_rows, n]) = (a.dims(), b.dims()) else {
        return refuse();
    };
    let batch = Shape::from(a_batch).broadcast_shape_binary_op(&Shape::from(b_batch), "matmul");
    let (Ok(batch), true) = (batch, k == b_rows) else { return refuse() };
    let shape = [batch.dims(), &[*m, *n]].concat();
    memory::check_size("matmul", &shape)?;

    if b_batch.is_empty() {
        let sizes = [1, batch.elem_count() * m, *k, *n];
        return driver::run("matmul", Product { sizes, shape }, [a, b]);
    }
    let expand = |x: &Tensor, matrix: [usize; 2]| match [batch.dims(), &matrix].concat() {
        dims if dims == x.dims() => Ok(x.clone()),
        dims => operand(x).broadcast_as(dims),
    };
    let product = Product { sizes: [batch.elem_count(), *m, *k, *n], shape };
    driver::run("matmul", product, [&expand(a, [*m, *k])?, &expand(b, [*k, *n])?])
}

/// A stack of matrices in a tensor, or their transposes.
#[derive(Clone, Copy)]
pub(super) struct Factor<'a> {
    /// It may be a frozen weight in 16 bits, or a quantized one.
    tensor: &'a Tensor,
    /// The tensor's values as (matrices, rows, columns).
    dims: [usize; 3],
    is_transposed: bool,
}

impl<'a> Factor<'a> {
    pub fn new(tensor: &'a Tensor, dims: [usize; 3]) -> Self {
        Self { tensor, dims, is_transposed: false }
    }

    pub fn t(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// As a tensor of three axes. Matrices that lie column by column stay as they are.
    fn view(self, dtype: DType) -> Result<Tensor> {
        let [matrices, rows, cols] = self.dims;
        let has_dtype = self.tensor.dtype() == dtype;
        let values = if has_dtype { self.tensor } else { &values_of(self.tensor, dtype)? };
        let view = if lies_by_columns(values, self.dims)? {
            values.t()?.reshape((matrices, cols, rows))?.t()?
        } else {
            values.reshape(&self.dims)?
        };
        if self.is_transposed { view.t() } else { Ok(view) }
    }
}

fn lies_by_columns(x: &Tensor, [_, rows, cols]: [usize; 3]) -> Result<bool> {
    Ok(!x.is_contiguous() && x.dims().ends_with(&[rows, cols]) && x.t()?.is_contiguous())
}

/// A backend, or [`Composed`], on which the derivatives of products can be taken.
pub(super) trait Products: Sized {
    /// An input that the op keeps.
    fn operand(back: &Backward<Self>, input: usize) -> Result<Tensor> {
        Ok(back.tensor(input).clone())
    }

    /// Gives a wanted `input` the gradient `left · right`, of which `dy` is one.
    fn give_product(
        back: &mut Backward<Self>,
        input: usize,
        factors: [Factor; 2],
        dy: &Tensor,
    ) -> Result<()>;

    /// Gives a wanted `input`, which is a bias, the sum of the rows of `dy`.
    fn give_row_sum(back: &mut Backward<Self>, input: usize, dy: &Tensor) -> Result<()>;
}

impl Products for Composed {
    fn operand(back: &Backward<Self>, input: usize) -> Result<Tensor> {
        back.input(input)
    }

    fn give_product(
        back: &mut Backward<Self>,
        input: usize,
        [left, right]: [Factor; 2],
        dy: &Tensor,
    ) -> Result<()> {
        let product = matmul(&left.view(dy.dtype())?, &right.view(dy.dtype())?)?;
        back.give(input, |back| product.reshape(back.shape(input)))
    }

    fn give_row_sum(back: &mut Backward<Self>, input: usize, dy: &Tensor) -> Result<()> {
        back.give(input, |back| sum_to(dy, back.shape(input)))
    }
}

struct Product {
    /// Batch, m, k and n.
    sizes: [usize; 4],
    shape: Vec<usize>,
}

impl Product {
    /// The two inputs for a kernel. The usual `x · wᵀ` needs no copy.
    fn factors<'a, B>(&self, call: &'a Call<B>) -> Result<[Factor<'a>; 2]> {
        let [batch, m, k, n] = self.sizes;
        let factor = |input, dims| {
            let prepare = |x: &Tensor| match lies_by_columns(x, dims)? {
                true => dense(&x.t()?, call.dtype())?.t(),
                false => dense(x, call.dtype()),
            };
            call.prepare(input, prepare).map(|tensor| Factor::new(tensor, dims))
        };
        Ok([factor(0, [batch, m, k])?, factor(1, [batch, k, n])?])
    }

    /// The backward pass of any order, on any device.
    fn derivative<B: Products>(&self, dy: &Tensor, back: &mut Backward<B>) -> Result<()> {
        let [batch, m, k, n] = self.sizes;
        let gradient = Factor::new(dy, [batch, m, n]);
        if back.wants(0) {
            let b = B::operand(back, 1)?;
            B::give_product(back, 0, [gradient, Factor::new(&b, [batch, k, n]).t()], dy)?;
        }
        if back.wants(1) {
            let a = B::operand(back, 0)?;
            B::give_product(back, 1, [Factor::new(&a, [batch, m, k]).t(), gradient], dy)?;
        }
        Ok(())
    }
}

impl Op for Product {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        // Reshaping copies strided operands, some of which Candle's matmul misreads.
        let [batch, m, k, n] = self.sizes;
        let (a, b) = (inputs[0].reshape((batch, m, k))?, inputs[1].reshape((batch, k, n))?);
        a.matmul(&b)?.reshape(&self.shape[..])
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        self.shape.clone().into()
    }

    fn casting(&self) -> Casting {
        Casting::Product
    }

    fn keeps(&self, input: usize, wanted: &Wanted) -> bool {
        wanted.has(1 - input)
    }

    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        self.derivative(dy, back)
    }
}
