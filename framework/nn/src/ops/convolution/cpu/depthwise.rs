//! Convolution with one filter per channel, on channels-last images.

use crate::backend::cpu::transpose_each;
use crate::ops::prelude::cpu::*;
use crate::ops::window::Sweep;

/// The lengths of an input and an output image, and how many images a task takes.
fn layout(sweep: &Sweep, channels: usize) -> (usize, usize, usize) {
    let y_image = sweep.output_pixels() * channels;
    let images = parallel::items_per_task(sweep.batch, y_image * sweep.taps());
    (sweep.input_pixels() * channels, y_image, images)
}

pub(super) fn forward<T: Real>(
    sweep: &Sweep,
    x: &[impl Element<Sum = T>],
    weight: &[T],
    bias: Option<&[T]>,
) -> Vec<T> {
    let channels = weight.len() / sweep.taps();
    let by_tap = transpose_each(weight, channels, sweep.taps());
    let table = sweep.tap_table();
    let (x_image, y_image, images) = layout(sweep, channels);
    let mut y = unfilled(sweep.batch * y_image);
    let parts = x.chunks(images * x_image).zip(y.chunks_mut(images * y_image));
    parallel::for_each_part(parts, |(x, y)| {
        for (x, y) in x.chunks(x_image).zip(y.chunks_mut(y_image)) {
            simd!(T, |s| for (pixel, y) in y.chunks_exact_mut(channels).enumerate() {
                spans!(s, T, channels, |at| {
                    let mut sum =
                        if let Some(bias) = bias { at.load(bias) } else { Vector::zero(s) };
                    for &(tap, source) in table.of(pixel) {
                        let weight = at.shift(tap * channels).load(&by_tap);
                        sum = at.shift(source * channels).load(x).mul_add(weight, sum);
                    }
                    at.store(y, sum);
                });
            });
        }
    });
    y
}

pub(super) fn input_gradient<T: Real>(sweep: &Sweep, dy: &[T], weight: &[T]) -> Vec<T> {
    let channels = weight.len() / sweep.taps();
    let by_tap = transpose_each(weight, channels, sweep.taps());
    let table = sweep.tap_table();
    let (x_image, y_image, images) = layout(sweep, channels);
    let mut dx = unfilled(sweep.batch * x_image);
    let parts = dx.chunks_mut(images * x_image).zip(dy.chunks(images * y_image));
    parallel::for_each_part(parts, |(dx, dy)| {
        for (dx, dy) in dx.chunks_mut(x_image).zip(dy.chunks(y_image)) {
            dx.fill(T::zero());
            simd!(T, |s| for (pixel, dy) in dy.chunks_exact(channels).enumerate() {
                for &(tap, source) in table.of(pixel) {
                    spans!(s, T, channels, |at| {
                        let term = at.load(dy) * at.shift(tap * channels).load(&by_tap);
                        at.shift(source * channels).add_to(dx, term);
                    });
                }
            });
        }
    });
    dx
}

pub(super) fn weight_gradient<T: Real>(
    sweep: &Sweep,
    channels: usize,
    x: &[impl Element<Sum = T>],
    dy: &[T],
) -> Vec<T> {
    let table = sweep.tap_table();
    let len = sweep.taps() * channels;
    let (x_image, y_image, images) = layout(sweep, channels);
    let mut by_image = vec![T::zero(); sweep.batch * len];
    parallel::for_each_part(by_image.chunks_mut(images * len).enumerate(), |(task, sums)| {
        for (image, sums) in (task * images..).zip(sums.chunks_mut(len)) {
            let x = &x[image * x_image..];
            let dy = &dy[image * y_image..][..y_image];
            simd!(T, |s| for (pixel, dy) in dy.chunks_exact(channels).enumerate() {
                for &(tap, source) in table.of(pixel) {
                    spans!(s, T, channels, |at| {
                        let term = at.load(dy) * at.shift(source * channels).load(x);
                        at.shift(tap * channels).add_to(sums, term);
                    });
                }
            });
        }
    });
    transpose_each(&columns::sums(&by_image, len), sweep.taps(), channels)
}
