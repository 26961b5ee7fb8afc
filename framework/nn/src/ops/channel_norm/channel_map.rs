//! Normalisation per channel, on a matrix with a column for each.

use std::ops::Range;

use crate::backend::cpu::Span;
use crate::backend::cpu::columns::{Terms, block_len, sum_terms};
use crate::ops::prelude::cpu::*;

/// `(x - mean) * scale + shift`, per channel.
pub(crate) struct ChannelMap<T> {
    pub mean: Vec<T>,
    pub scale: Vec<T>,
    pub shift: Vec<T>,
}

/// A [`ChannelMap`] at one span of channels.
#[derive(Clone, Copy)]
struct SpanMap<T: Real, S: Simd> {
    mean: Vector<T, S>,
    scale: Vector<T, S>,
    shift: Vector<T, S>,
}

impl<T: Real, S: Simd> SpanMap<T, S> {
    #[inline(always)]
    fn of(self, x: Vector<T, S>) -> Vector<T, S> {
        (x - self.mean).mul_add(self.scale, self.shift)
    }
}

impl<T: Real> ChannelMap<T> {
    pub fn normalising(mean: &[f64], inverse_std: &[f64], gain: &[f64], shift: &[f64]) -> Self {
        Self {
            mean: per_channel(mean.len(), |c| mean[c]),
            scale: per_channel(mean.len(), |c| gain[c] * inverse_std[c]),
            shift: per_channel(mean.len(), |c| shift[c]),
        }
    }

    #[inline(always)]
    fn at<S: Simd>(&self, channels: Span<T, S>) -> SpanMap<T, S> {
        SpanMap {
            mean: channels.load(&self.mean),
            scale: channels.load(&self.scale),
            shift: channels.load(&self.shift),
        }
    }

    /// Maps every row of `x`, then applies ReLU if asked to.
    pub fn apply(&self, x: &[impl Element<Sum = T>], relu: bool) -> Vec<T> {
        let mut y = unfilled(x.len());
        let chunk = self.task_len(x);
        parallel::for_each_part(x.chunks(chunk).zip(y.chunks_mut(chunk)), |(x, y)| {
            self.apply_serial(x, y, relu);
        });
        y
    }

    pub fn apply_serial(&self, x: &[impl Element<Sum = T>], y: &mut [T], relu: bool) {
        let channels = self.mean.len();
        let block = block_len(channels);
        simd!(T, |s| for (x, y) in x.chunks(block).zip(y.chunks_mut(block)) {
            spans!(s, T, channels, |at| {
                let map = self.at(at);
                for (x, y) in x.chunks_exact(channels).zip(y.chunks_exact_mut(channels)) {
                    at.prefetch(x, block);
                    at.prefetch(y, block);
                    let value = map.of(at.load(x));
                    at.store(y, if relu { value.where_positive(value) } else { value });
                }
            });
        });
    }

    /// The sums of `g` and of `g * (x - mean)` per channel, where `g` is `dy` behind the ReLU.
    pub fn gradient_sums(
        &self,
        x: &[impl Element<Sum = T>],
        dy: &[T],
        relu: bool,
    ) -> [Vec<f64>; 2] {
        let channels = self.mean.len();
        sum_terms(&GradientTerms { map: self, x, dy, relu }, x.len() / channels, channels)
    }

    /// Turns `dy` into the gradient of `x` through this map, plus `through_statistics` of `x`.
    pub fn backward(
        &self,
        x: &[impl Element<Sum = T>],
        dy: &mut [T],
        relu: bool,
        through_statistics: Option<&Self>,
    ) {
        let channels = self.mean.len();
        let chunk = self.task_len(x);
        let block = block_len(channels);
        parallel::for_each_part(x.chunks(chunk).zip(dy.chunks_mut(chunk)), |(x, dy)| {
            simd!(T, |s| for (x, dy) in x.chunks(block).zip(dy.chunks_mut(block)) {
                spans!(s, T, channels, |at| {
                    let map = self.at(at);
                    let statistics = through_statistics.unwrap_or(self).at(at);
                    for (x, dy) in x.chunks_exact(channels).zip(dy.chunks_exact_mut(channels)) {
                        at.prefetch(x, block);
                        at.prefetch(dy, block);
                        let x = at.load(x);
                        let mut dx = at.load(dy) * map.scale;
                        if relu {
                            dx = dx.where_positive(map.of(x));
                        }
                        if through_statistics.is_some() {
                            dx = dx + statistics.of(x);
                        }
                        at.store(dy, dx);
                    }
                });
            });
        });
    }

    fn task_len(&self, x: &[impl Element<Sum = T>]) -> usize {
        let channels = self.mean.len();
        parallel::items_per_task(x.len() / channels, channels) * channels
    }
}

struct GradientTerms<'a, T, E> {
    map: &'a ChannelMap<T>,
    x: &'a [E],
    dy: &'a [T],
    relu: bool,
}

impl<T: Real, E: Element<Sum = T>> Terms<T, 2> for GradientTerms<'_, T, E> {
    #[inline(always)]
    fn sum<S: Simd>(&self, at: Span<T, S>, block: Range<usize>, cols: usize) -> [Vector<T, S>; 2] {
        let map = self.map.at(at);
        let mut sum = at.zero();
        let mut moment = at.zero();
        let inputs = self.x[block.clone()].chunks_exact(cols);
        for (x, dy) in inputs.zip(self.dy[block.clone()].chunks_exact(cols)) {
            at.prefetch(x, block.len());
            at.prefetch(dy, block.len());
            let x = at.load(x);
            let dy = at.load(dy);
            let g = if self.relu { dy.where_positive(map.of(x)) } else { dy };
            sum = sum + g;
            moment = moment + g * (x - map.mean);
        }
        [sum, moment]
    }
}

/// The mean and the biased variance of each channel, in one pass.
pub(super) fn statistics<T: Real>(x: &[impl Element<Sum = T>], channels: usize) -> [Vec<f64>; 2] {
    // Deviations from a rough mean do not cancel, as the squares of large values would.
    const SAMPLES: usize = 16;
    let rows = x.len() / channels;
    let mut pivot = vec![T::zero(); channels];
    for sample in 0..SAMPLES {
        let row = &x[(2 * sample + 1) * rows / (2 * SAMPLES) * channels..];
        for (sum, &x) in pivot.iter_mut().zip(row) {
            *sum += x.widen() * T::from_f64(1. / SAMPLES as f64);
        }
    }
    let [mut mean, mut variance] = sum_terms(&Deviations { x, pivot: &pivot }, rows, channels);
    for ((mean, variance), pivot) in mean.iter_mut().zip(&mut variance).zip(pivot) {
        let offset = *mean / rows as f64;
        *mean = pivot.to_f64() + offset;
        *variance = (*variance / rows as f64 - offset * offset).abs();
    }
    [mean, variance]
}

struct Deviations<'a, T, E> {
    x: &'a [E],
    pivot: &'a [T],
}

impl<T: Real, E: Element<Sum = T>> Terms<T, 2> for Deviations<'_, T, E> {
    #[inline(always)]
    fn sum<S: Simd>(&self, at: Span<T, S>, block: Range<usize>, cols: usize) -> [Vector<T, S>; 2] {
        let pivot = at.load(self.pivot);
        let mut sum = at.zero();
        let mut squares = at.zero();
        for row in self.x[block.clone()].chunks_exact(cols) {
            at.prefetch(row, block.len());
            let deviation = at.load(row) - pivot;
            sum = sum + deviation;
            squares = squares + deviation * deviation;
        }
        [sum, squares]
    }
}

pub(super) fn per_channel<T: Real>(channels: usize, value: impl Fn(usize) -> f64) -> Vec<T> {
    (0..channels).map(|channel| T::from_f64(value(channel))).collect()
}
