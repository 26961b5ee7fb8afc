//! A right operand that is packed once for many products, as a recurrence and attention need.

use super::arithmetic::{Arithmetic, Terms, arithmetic};
use super::band::{BAND_ROWS, Bands};
use super::matrix::Matrix;
use super::tile::{Output, Panels, multiply_band, panel_width};
use super::{Start, pack};
use crate::backend::cpu::buffer::Aligned;
use crate::backend::cpu::simd::Real;

pub(crate) struct Packed<T> {
    panels: Aligned<T>,
    terms: Terms,
    /// The words of a column, and the columns of a panel. Both depend on the instruction set.
    layout: [usize; 2],
    depth: usize,
    cols: usize,
}

impl<T: Real> Packed<T> {
    /// No dimension of `b` may be zero.
    pub fn new(b: Matrix<T>) -> Self {
        let (depth, cols, terms) = (b.rows().len(), b.cols().len(), Terms::current::<T>());
        assert!(depth > 0 && cols > 0);
        arithmetic!(T, terms, |unit| {
            let layout @ [words, width] = Self::layout(unit, depth, cols);
            let mut panels = Aligned::new(words * cols.next_multiple_of(width));
            pack::panels(unit, b, width, panels.as_mut_slice());
            Self { panels, terms, layout, depth, cols }
        })
    }

    #[inline(always)]
    fn layout<A: Arithmetic>(unit: A, depth: usize, cols: usize) -> [usize; 2] {
        [depth.div_ceil(A::TERMS), panel_width::<T, _>(unit.simd(), cols)]
    }

    /// Writes `start + a · self` to `out`, on this thread. Both are dense, with equally many rows.
    pub fn multiply(&self, a: &[T], out: &mut [T], start: Start<T>) {
        let a = Matrix::dense(a, out.len() / self.cols, self.depth);
        self.multiply_corner(a, self.cols, (out, self.cols), start);
    }

    /// [`Self::multiply`] with only the first `cols` columns, and as many rows as the contiguous rows of `a` are
    /// long. The rows of `out` lie `stride` apart.
    pub fn multiply_corner(
        &self,
        a: Matrix<T>,
        cols: usize,
        (out, stride): (&mut [T], usize),
        start: Start<T>,
    ) {
        let (m, k) = (a.rows().len(), a.cols().len());
        assert!((1..=self.depth).contains(&k) && cols <= self.cols && cols <= stride);
        assert!(m == 0 || (m - 1) * stride + cols <= out.len());
        assert!(!matches!(start, Start::Bias(bias) if bias.len() < cols));
        let out = Output { first: out.as_mut_ptr(), stride };
        arithmetic!(T, self.terms, |unit| {
            let [words, width] = Self::layout(unit, self.depth, self.cols);
            assert_eq!(self.layout, [words, width]);
            let mut bands = Bands::new(unit, a, words, false);
            bands.start(unit, a.cols());
            for top in (0..m).step_by(BAND_ROWS) {
                let band = bands.of(unit, a.row_range(top..m.min(top + BAND_ROWS)));
                // Each panel meets all rows of the band while it is in L1.
                for col in (0..cols).step_by(width) {
                    let first = self.panels.as_slice()[col * words..][..width * words].as_ptr();
                    let cols = width.min(cols - col);
                    let panel = Panels { first, panel_step: 0, row_step: width, cols };
                    let (out, start) = (out.at(top, col), start.skip_columns(col));
                    // SAFETY: the sizes, the bias and the layout of the panels were just checked.
                    unsafe { multiply_band(unit, band, &panel, out, start) }
                }
            }
        });
    }
}
