use candle_core::{Result, Shape, Tensor, bail};

use crate::cuda::product::{multiply, stacked};
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording, operand};
use crate::kernels::gemm::Stack;
use crate::kernels::simd::Real;
use crate::kernels::unfilled;
use crate::op::{self, Casting, Op};

/// The product of (..., m, k) and (..., k, n), whatever their strides. Leading axes broadcast.
pub fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let refuse = || bail!("matmul: cannot multiply {:?} by {:?}", a.dims(), b.dims());
    let ([a_batch @ .., m, k], [b_batch @ .., b_rows, n]) = (a.dims(), b.dims()) else {
        return refuse();
    };
    let batch = Shape::from(a_batch).broadcast_shape_binary_op(&Shape::from(b_batch), "matmul");
    let (Ok(batch), true) = (batch, k == b_rows) else { return refuse() };
    let shape = [batch.dims(), &[*m, *n]].concat();
    op::check_size("matmul", &shape)?;
    crate::memory::check_result("matmul", &shape, a)?;
    if b_batch.is_empty() {
        return op::run(
            "matmul",
            &Product { sizes: [1, batch.elem_count() * m, *k, *n], shape },
            [a, b],
        );
    }
    let expand = |x: &Tensor, matrix: [usize; 2]| match [batch.dims(), &matrix].concat() {
        dims if dims == x.dims() => Ok(x.clone()),
        dims => operand(x).broadcast_as(dims),
    };
    let product = Product { sizes: [batch.elem_count(), *m, *k, *n], shape };
    op::run("matmul", &product, [&expand(a, [*m, *k])?, &expand(b, [*k, *n])?])
}

#[derive(Clone)]
struct Product {
    /// Batch, m, k and n.
    sizes: [usize; 4],
    shape: Vec<usize>,
}

impl Op for Product {
    const CASTING: Casting = Casting::Product;

    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let [batch, m, k, n] = self.sizes;
        // The usual `x · wᵀ` needs no copy.
        let flipped = inputs[1].detach().t()?;
        let is_flipped = flipped.is_contiguous();
        let a = Data::<T>::of(inputs[0])?;
        let b = Data::<T>::of(if is_flipped { &flipped } else { inputs[1] })?;
        fn right<T: Real>(b: &[T], [batch, _, k, n]: [usize; 4], is_flipped: bool) -> Stack<'_, T> {
            if is_flipped { Stack::dense(b, batch, n, k).t() } else { Stack::dense(b, batch, k, n) }
        }
        let sizes = self.sizes;
        let mut y = unfilled(batch * m * n);
        Stack::dense(&a.read(), batch, m, k).multiply(
            &right(&b.read(), sizes, is_flipped),
            &mut y,
            false,
        );

        let kept =
            vec![a.tensor().clone(), if is_flipped { b.tensor().t()? } else { b.tensor().clone() }];
        let product = self.clone();
        let recording =
            Recording::of(inputs).second_order_through(kept, move |x| product.composed(x));
        recording.finish(y, &self.shape[..], move |dy, back| {
            let dy = Stack::dense(&dy, batch, m, n);
            back.write(0, |da, accumulate| {
                dy.multiply(&right(&b.read(), sizes, is_flipped).t(), da, accumulate)
            });
            back.write(1, |db, accumulate| {
                Stack::dense(&a.read(), batch, m, k).t().multiply(&dy, db, accumulate)
            });
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let [batch, m, k, n] = self.sizes;
        let a = stacked(call.operands[0], [batch, m, k], call.compute)?;
        let b = stacked(call.operands[1], [batch, k, n], call.compute)?;
        let y = multiply(&a, &b, call.compute)?;
        let factors = [a.clone(), b.clone()];
        let shapes = [0, 1].map(|input| call.operands[input].shape().clone());
        let product = self.clone();
        let recording = Recording::of(call.operands).second_order(move |dy, again| {
            let kept = [factors[0].reshape(&shapes[0])?, factors[1].reshape(&shapes[1])?];
            again.through(&kept, dy, |x| product.composed(x))
        });
        recording.finish_on_cuda(call, y, &self.shape[..], move |dy, back| {
            let dy = dy.peek().reshape((batch, m, n))?;
            let [a_dtype, b_dtype] = [0, 1].map(|input| back.product_dtype(input));
            back.give(0, || multiply(&dy, &b.t()?, a_dtype))?;
            back.give(1, || multiply(&a.t()?, &dy, b_dtype))
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        // Reshaping copies strided operands, some of which Candle's matmul misreads.
        let [batch, m, k, n] = self.sizes;
        inputs[0]
            .reshape((batch, m, k))?
            .matmul(&inputs[1].reshape((batch, k, n))?)?
            .reshape(&self.shape[..])
    }
}
