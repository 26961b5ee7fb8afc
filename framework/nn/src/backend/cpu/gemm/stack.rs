//! Products of batches of matrices.

use super::matrix::{Axis, Matrix};
use super::tiny::Tiny;
use super::{FMAS_PER_OPERATION, Start, gemm};
use crate::backend::cpu::element::{Element, Values, with_values};
use crate::backend::cpu::elementwise::for_row_runs;
use crate::backend::cpu::simd::{Real, simd};
use crate::backend::cpu::strided::Strided;

/// Equally sized matrices, anywhere in one slice.
#[derive(Clone)]
pub(crate) struct Stack<'a, T: Real> {
    values: Values<'a, T>,
    starts: Vec<usize>,
    rows: Axis<'a>,
    cols: Axis<'a>,
}

impl<'a, T: Real> Stack<'a, T> {
    /// The matrices in the last two axes of an array.
    pub fn of(array: Strided<'a, impl Element<Sum = T>>) -> Self {
        let leading = array.dims.len() - 2;
        let mut starts = vec![0];
        for (&len, &stride) in array.dims[..leading].iter().zip(array.strides) {
            let along = |start: usize| (0..len).map(move |index| start + index * stride);
            starts = starts.into_iter().flat_map(along).collect();
        }
        let axis = |axis| Axis::Strided { len: array.dims[axis], stride: array.strides[axis] };
        Self {
            values: Element::values(array.data),
            starts,
            rows: axis(leading),
            cols: axis(leading + 1),
        }
    }

    pub fn t(self) -> Self {
        Self { rows: self.cols, cols: self.rows, ..self }
    }

    pub fn get(&self, index: usize) -> Matrix<'a, T> {
        with_values!(self.values, |data| {
            Matrix::new(data.get(self.starts[index]..).unwrap_or_default(), self.rows, self.cols)
        })
    }

    /// Writes `start + self · other` to the row-major matrices of `out`.
    pub fn multiply(&self, other: &Stack<T>, out: &mut [T], start: Start<T>) {
        if out.is_empty() {
            return;
        }
        let cols = other.cols.len();
        let size = self.rows.len() * cols;
        let cost = self.cols.len().div_ceil(FMAS_PER_OPERATION);
        let tiny = Tiny::choose(self.get(0), other.get(0));
        for_row_runs(out, (size, cost), |first, run| {
            if let Some(tiny) = tiny {
                return simd!(
                    T,
                    |s| for (index, out) in (first..).zip(run.chunks_exact_mut(size)) {
                        tiny.multiply(s, [self.get(index), other.get(index)], out, start);
                    }
                );
            }
            for (index, out) in (first..).zip(run.chunks_exact_mut(size)) {
                gemm(self.get(index), other.get(index), (out, cols), start);
            }
        });
    }
}
