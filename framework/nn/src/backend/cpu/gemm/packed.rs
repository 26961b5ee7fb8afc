//! A right operand that is packed once for many products, as a recurrence needs.

use super::matrix::Matrix;
use super::tile::{Output, panel_width};
use super::{Start, block};
use crate::backend::cpu::buffer::Aligned;
use crate::backend::cpu::simd::{Real, simd};

pub(crate) struct Packed<T> {
    panels: Aligned<T>,
    /// The columns of a panel, which depend on the instruction set.
    width: usize,
    depth: usize,
    cols: usize,
}

impl<T: Real> Packed<T> {
    /// No dimension of `b` may be zero.
    pub fn new(b: Matrix<T>) -> Self {
        let depth = b.rows().len();
        let cols = b.cols().len();
        assert!(depth > 0 && cols > 0);
        simd!(|s| {
            let width = panel_width::<T, _>(s, cols);
            let mut panels = Aligned::new(depth * cols.next_multiple_of(width));
            super::pack::panels(s, b, width, panels.as_mut_slice());
            Self { panels, width, depth, cols }
        })
    }

    /// Writes `start + a · self` to `out`, on this thread. Both are dense, with equally many rows.
    pub fn multiply(&self, a: &[T], out: &mut [T], start: Start<T>) {
        let rows = out.len() / self.cols;
        assert!(a.len() == rows * self.depth && out.len() == rows * self.cols);
        assert!(!matches!(start, Start::Bias(bias) if bias.len() < self.cols));
        let out = Output { first: out.as_mut_ptr(), stride: self.cols };
        simd!(|s| {
            assert_eq!(self.width, panel_width::<T, _>(s, self.cols));
            let a = Matrix::dense(a, rows, self.depth);
            // SAFETY: the sizes, the bias and the width of the panels were just checked.
            unsafe { block::multiply_packed(s, a, self.panels.as_slice(), self.cols, out, start) }
        });
    }
}
