//! Products with a frozen matrix that is stored in 16 bits or quantized.
//!
//! With many rows on the left, it is widened a slab of rows at a time, just before the product packs that slab.
//! bf16 needs none of this, since every product reads it as it is.

use std::ops::Range;

use half::{bf16, f16};

use super::buffer::unfilled;
use super::element::Element;
use super::elementwise::for_row_runs;
use super::gemm::dots::{FEW_ROWS, Format, Rows, dots};
use super::gemm::{Matrix, Start, gemm};
use super::simd::simd;

pub(crate) use super::gemm::dots::BLOCK_LEN;

/// A block of GGML's `Q8_0` is a scale in f16, and a signed byte for each number.
pub(crate) const Q8_BYTES: usize = 2 + BLOCK_LEN;

/// One of `Q4_0` has the first half of its numbers in the low bits of its bytes, each plus 8.
pub(crate) const Q4_BYTES: usize = 2 + BLOCK_LEN / 2;

/// The numbers that are widened at a time.
const SLAB_LEN: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) enum FrozenValues<'a> {
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
    Q8(&'a [u8]),
    Q4(&'a [u8]),
}

/// A dense matrix.
#[derive(Clone, Copy)]
pub(crate) struct FrozenMatrix<'a> {
    pub values: FrozenValues<'a>,
    pub rows: usize,
    pub cols: usize,
}

/// `to_f32` has branches, which would keep a loop from being vectorised.
#[inline(always)]
fn widen_f16(value: f16) -> f32 {
    const BIAS_DIFFERENCE: u32 = (127 - 15) << 23;
    const SMALLEST_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();
    let bits = u32::from(value.to_bits());
    let (sign, size) = ((bits & 0x8000) << 16, (bits & 0x7fff) << 13);
    let wide = match bits & 0x7c00 {
        0 => (f32::from_bits(size + SMALLEST_NORMAL.to_bits()) - SMALLEST_NORMAL).to_bits(),
        0x7c00 => size + 2 * BIAS_DIFFERENCE,
        _ => size + BIAS_DIFFERENCE,
    };
    f32::from_bits(sign | wide)
}

#[inline(always)]
fn scale_of(block: &[u8]) -> f32 {
    widen_f16(f16::from_le_bytes([block[0], block[1]]))
}

#[derive(Clone, Copy)]
struct F16;

#[derive(Clone, Copy)]
struct Q8;

#[derive(Clone, Copy)]
struct Q4;

impl Format for F16 {
    type Stored = f16;
    type Decoded = f32;

    const ITEMS: usize = BLOCK_LEN;

    #[inline(always)]
    fn decode(block: &[f16]) -> [f32; BLOCK_LEN] {
        let mut numbers = [0.; BLOCK_LEN];
        for (to, &value) in numbers.iter_mut().zip(block) {
            *to = widen_f16(value);
        }
        numbers
    }
}

impl Format for Q8 {
    type Stored = u8;
    type Decoded = f32;

    const ITEMS: usize = Q8_BYTES;

    #[inline(always)]
    fn decode(block: &[u8]) -> [f32; BLOCK_LEN] {
        let (scale, mut numbers) = (scale_of(block), [0.; BLOCK_LEN]);
        for (to, &level) in numbers.iter_mut().zip(&block[2..Q8_BYTES]) {
            *to = scale * f32::from(level as i8);
        }
        numbers
    }
}

impl Format for Q4 {
    type Stored = u8;
    type Decoded = f32;

    const ITEMS: usize = Q4_BYTES;

    #[inline(always)]
    fn decode(block: &[u8]) -> [f32; BLOCK_LEN] {
        let (scale, mut numbers) = (scale_of(block), [0.; BLOCK_LEN]);
        let (front, back) = numbers.split_at_mut(BLOCK_LEN / 2);
        for ((low, high), &pair) in front.iter_mut().zip(back).zip(&block[2..Q4_BYTES]) {
            let pair = i32::from(pair);
            *low = scale * ((pair & 15) - 8) as f32;
            *high = scale * ((pair >> 4) - 8) as f32;
        }
        numbers
    }
}

/// Evaluates the body with `$rows` bound to the [`Rows`] of a [`FrozenMatrix`].
macro_rules! with_rows {
    ($matrix:expr, |$rows:ident| $body:expr) => {
        match $matrix.values {
            FrozenValues::Bf16(items) => with_rows!(@ $matrix.rows_of::<bf16>(items), $rows, $body),
            FrozenValues::F16(items) => with_rows!(@ $matrix.rows_of::<F16>(items), $rows, $body),
            FrozenValues::Q8(items) => with_rows!(@ $matrix.rows_of::<Q8>(items), $rows, $body),
            FrozenValues::Q4(items) => with_rows!(@ $matrix.rows_of::<Q4>(items), $rows, $body),
        }
    };
    (@ $value:expr, $rows:ident, $body:expr) => {{
        let $rows = $value;
        $body
    }};
}

/// Fills `out` with the numbers of dense `rows`, from the row `first` on.
fn decode_rows<F: Format<Decoded: Element<Sum = f32>>>(
    rows: Rows<F>,
    first: usize,
    out: &mut [f32],
) {
    let items = &rows.items[first * rows.stride..];
    let (blocks, rest) = out.as_chunks_mut::<BLOCK_LEN>();
    simd!(|_s| for (to, block) in blocks.iter_mut().zip(items.chunks_exact(F::ITEMS)) {
        for (to, number) in to.iter_mut().zip(F::decode(block)) {
            *to = number.widen();
        }
    });
    if !rest.is_empty() {
        let numbers = F::decode(&items[blocks.len() * F::ITEMS..][..rest.len()]);
        rest.iter_mut().zip(numbers).for_each(|(to, number)| *to = number.widen());
    }
}

impl FrozenMatrix<'_> {
    fn rows_of<'a, F: Format>(&self, items: &'a [F::Stored]) -> Rows<'a, F> {
        let len = self.cols * F::ITEMS / BLOCK_LEN;
        Rows { items, count: self.rows, len, stride: len }
    }

    /// Fills `out` with whole rows from `first_row` on, on this thread.
    pub fn widen_serial(&self, first_row: usize, out: &mut [f32]) {
        with_rows!(self, |rows| decode_rows(rows, first_row, out));
    }

    pub fn widen(&self, rows: Range<usize>) -> Vec<f32> {
        let mut wide = unfilled(rows.len() * self.cols);
        for_row_runs(&mut wide, (self.cols, 1), |first, run| {
            self.widen_serial(rows.start + first, run);
        });
        wide
    }

    fn slabs(&self) -> impl Iterator<Item = Range<usize>> {
        let rows = self.rows;
        let count = (rows * self.cols).div_ceil(SLAB_LEN).max(1);
        let step = rows.div_ceil(count).next_multiple_of(16).max(1);
        (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
    }

    /// Writes `start + left · self` to the dense `out`, or with `is_transposed` the product with the transpose.
    /// The rows of `left` are contiguous, and it is not empty.
    pub fn multiply(
        &self,
        left: Matrix<f32>,
        is_transposed: bool,
        out: &mut [f32],
        start: Start<f32>,
    ) {
        let outputs = if is_transposed { self.rows } else { self.cols };
        if is_transposed && left.rows().len() <= FEW_ROWS {
            return with_rows!(self, |rows| dots(left, rows, (out, outputs), start));
        }
        for rows in self.slabs() {
            let wide = self.widen(rows.clone());
            let slab = Matrix::dense(&wide, rows.len(), self.cols);
            if is_transposed {
                let start = start.skip_columns(rows.start);
                gemm(left, slab.t(), (&mut out[rows.start..], outputs), start);
            } else {
                let start = if rows.start == 0 { start } else { Start::Output };
                gemm(left.col_range(rows), slab, (out, outputs), start);
            }
        }
    }
}
