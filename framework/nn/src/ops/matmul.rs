use candle_core::{Result, Shape, Tensor, bail};

use crate::autograd::record;
use crate::data::Data;
use crate::kernels::elementwise::for_row_runs;
use crate::kernels::gemm::{FMAS_PER_OPERATION, Matrix, Start, gemm};
use crate::kernels::simd::Real;
use crate::kernels::unfilled;
use crate::op::{self, Op};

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
    if b_batch.is_empty() {
        return op::run(
            "matmul",
            &Product { sizes: [1, batch.elem_count() * m, *k, *n], shape },
            [a, b],
        );
    }
    let expand = |x: &Tensor, matrix: [usize; 2]| match [batch.dims(), &matrix].concat() {
        dims if dims == x.dims() => Ok(x.clone()),
        dims => x.broadcast_as(dims),
    };
    let product = Product { sizes: [batch.elem_count(), *m, *k, *n], shape };
    op::run("matmul", &product, [&expand(a, [*m, *k])?, &expand(b, [*k, *n])?])
}

struct Product {
    /// Batch, m, k and n.
    sizes: [usize; 4],
    shape: Vec<usize>,
}

/// Equally sized matrices, one after another.
#[derive(Clone, Copy)]
struct Stack<'a, T> {
    data: &'a [T],
    stored: (usize, usize),
    is_transposed: bool,
}

impl<'a, T: Real> Stack<'a, T> {
    fn new(data: &'a [T], rows: usize, cols: usize) -> Self {
        Self { data, stored: (rows, cols), is_transposed: false }
    }

    fn t(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    fn get(self, index: usize) -> Matrix<'a, T> {
        let (rows, cols) = self.stored;
        let matrix = Matrix::dense(&self.data[index * rows * cols..], rows, cols);
        if self.is_transposed { matrix.t() } else { matrix }
    }
}

fn multiply<T: Real>(a: Stack<T>, b: Stack<T>, out: &mut [T], accumulate: bool) {
    if out.is_empty() {
        return;
    }
    let (m, k, n) = (a.get(0).rows().len(), a.get(0).cols().len(), b.get(0).cols().len());
    for_row_runs(out, (m * n, k.div_ceil(FMAS_PER_OPERATION)), |first, run| {
        for (index, out) in (first..).zip(run.chunks_exact_mut(m * n)) {
            gemm(a.get(index), b.get(index), (out, n), Start::accumulating(accumulate));
        }
    });
}

impl Op for Product {
    fn tuned<T: Real>(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let [batch, m, k, n] = self.sizes;
        // The usual `x · wᵀ` needs no copy.
        let flipped = inputs[1].detach().t()?;
        let is_flipped = flipped.is_contiguous();
        let (a, b) = (
            Data::<T>::of(inputs[0])?,
            Data::<T>::of(if is_flipped { &flipped } else { inputs[1] })?,
        );
        fn right<T: Real>(b: &[T], k: usize, n: usize, is_flipped: bool) -> Stack<'_, T> {
            if is_flipped { Stack::new(b, n, k).t() } else { Stack::new(b, k, n) }
        }
        let mut y = unfilled(batch * m * n);
        multiply(Stack::new(&a.read(), m, k), right(&b.read(), k, n, is_flipped), &mut y, false);
        record(inputs, y, &self.shape[..], move |dy, back| {
            let dy = Stack::new(&dy, m, n);
            back.write(0, |da, accumulate| {
                multiply(dy, right(&b.read(), k, n, is_flipped).t(), da, accumulate)
            });
            back.write(1, |db, accumulate| {
                multiply(Stack::new(&a.read(), m, k).t(), dy, db, accumulate)
            });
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
