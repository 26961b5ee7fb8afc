use super::{AxisMap, Resample};
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Resample {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        Ok((resample(&call.read(0)?, &self.0, call.inputs[0].dim(D::Minus1)?), ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let channels = dy.peek().dim(D::Minus1)?;
        with_slice(dy.peek(), |dy: &[T]| {
            back.give(0, || resample(dy, &self.transposed().0, channels))
        })?
    }
}

fn resample<T: Real>(
    x: &[impl Element<Sum = T>],
    [down, across]: &[AxisMap; 2],
    channels: usize,
) -> Vec<T> {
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
