//! Separable linear resampling of channels-last images: average pooling and upsampling.

use super::simd::{Real, Vector, simd, spans};
use super::unfilled;
use crate::parallel;

/// A sparse linear map along one axis.
#[derive(Clone)]
pub(crate) struct AxisMap {
    pub input_len: usize,
    /// For each output position, its input positions and their weights.
    pub sources: Vec<Vec<(usize, f64)>>,
}

impl AxisMap {
    /// The map that carries gradients back.
    pub fn transposed(&self) -> Self {
        let mut sources = vec![Vec::new(); self.input_len];
        for (output, terms) in self.sources.iter().enumerate() {
            for &(input, weight) in terms {
                sources[input].push((output, weight));
            }
        }
        Self { input_len: self.sources.len(), sources }
    }
}

pub(crate) fn resample<T: Real>(x: &[T], [down, across]: &[AxisMap; 2], channels: usize) -> Vec<T> {
    let x_line = across.input_len * channels;
    let y_line = across.sources.len() * channels;
    let x_image = down.input_len * x_line;
    let height = down.sources.len();
    let mut y = unfilled(x.len() / x_image * height * y_line);
    let lines = parallel::items_per_task(y.len() / y_line, y_line.max(x_image / height));
    parallel::for_each_part(y.chunks_mut(lines * y_line).enumerate(), |(task, y)| {
        simd!(T, |s| for (line, y) in (task * lines..).zip(y.chunks_exact_mut(y_line)) {
            let x = &x[line / height * x_image..];
            let rows = &down.sources[line % height];
            for (y, cols) in y.chunks_exact_mut(channels).zip(&across.sources) {
                spans!(s, T, channels, |at| {
                    let mut sum = Vector::zero(s);
                    for &(row, row_weight) in rows {
                        for &(col, col_weight) in cols {
                            let value = at.shift(row * x_line + col * channels).load(x);
                            sum = value.mul_add(sum.of(row_weight * col_weight), sum);
                        }
                    }
                    at.store(y, sum);
                });
            }
        });
    });
    y
}
