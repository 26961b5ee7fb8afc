//! Summing and clipping gradients, on all threads.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::on_device;
use crate::Result;
use crate::nn::update::{sum_and_scale, sum_of_squares};
use crate::nn::{Gradients, parallel};

/// How `gradient_clip_val` limits the gradient.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ClipAlgorithm {
    /// Scales it down so that one Euclidean norm over all parameters is at most the value.
    #[default]
    Norm,
    /// Clamps each element.
    Value,
}

/// Deals pieces of tensors out to tasks. A large tensor is cut evenly, as the kernels that wrote
/// its gradient cut it, so that each core finds its piece in its cache.
pub(super) struct Hands<T> {
    hands: Vec<Vec<T>>,
    next: usize,
}

impl<T: Send> Hands<T> {
    const SMALLEST_CUT: usize = 4096;

    pub fn for_elements(elements: usize) -> Self {
        Self { hands: (0..parallel::task_count(elements)).map(|_| Vec::new()).collect(), next: 0 }
    }

    pub fn piece_len(&self, len: usize) -> usize {
        len.div_ceil(self.hands.len()).next_multiple_of(16).max(Self::SMALLEST_CUT)
    }

    pub fn deal(&mut self, pieces: impl ExactSizeIterator<Item = T>) {
        let first = if pieces.len() == self.hands.len() { 0 } else { self.next };
        self.next += pieces.len();
        let tasks = self.hands.len();
        (first..).zip(pieces).for_each(|(hand, piece)| self.hands[hand % tasks].push(piece));
    }

    pub fn run<R: Send>(&mut self, f: impl Fn(&mut T) -> R + Sync) -> impl Iterator<Item = R> {
        parallel::map_parts(&mut self.hands, |hand| hand.iter_mut().map(&f).collect::<Vec<_>>())
            .into_iter()
            .flatten()
    }
}

/// Applies `f` to pieces of the gradients in `first`, with the same pieces of the `others`.
fn sum_over_pieces(
    first: &mut Gradients,
    others: &mut [Gradients],
    parameters: Range<usize>,
    f: impl Fn(&mut [f32], &[&[f32]]) -> f64 + Sync,
) -> f64 {
    let mut hands = Hands::for_elements(
        first.range_mut(parameters.clone()).flatten().map(|sum| sum.len()).sum(),
    );
    let mut others: Vec<_> =
        others.iter_mut().map(|other| other.range_mut(parameters.clone())).collect();
    for sum in first.range_mut(parameters) {
        let terms: Vec<&[f32]> = others
            .iter_mut()
            .filter_map(|other| other.next().flatten().map(|term| &*term))
            .collect();
        let Some(sum) = sum else { continue };
        let len = hands.piece_len(sum.len());
        let terms_from =
            |piece: usize| terms.iter().map(|&term| &term[piece * len..]).collect::<Vec<_>>();
        hands.deal(sum.chunks_mut(len).enumerate().map(|(piece, sum)| (sum, terms_from(piece))));
    }
    hands.run(|(sum, terms)| f(sum, terms)).sum()
}

/// Leaves in the first set the sum of all sets times their `factors`, for these `parameters`. Returns
/// the square of its norm.
pub(crate) fn reduce(
    gradients: &mut [Gradients],
    factors: &[f64],
    parameters: Range<usize>,
) -> Result<f64> {
    if gradients[0].is_on_device() {
        return on_device::reduce(gradients, factors, parameters);
    }
    // They differ only under a running mean whose replicas had different weights.
    let scale = factors.iter().copied().fold(0., f64::max);
    for (set, factor) in
        gradients.iter_mut().zip(factors).filter(|(_, factor)| **factor != scale && scale > 0.)
    {
        set.range_mut(parameters.clone())
            .flatten()
            .for_each(|sum| sum_and_scale(sum, &[], factor / scale));
    }
    let Some((first, others)) = gradients.split_first_mut() else { return Ok(0.) };
    others.iter_mut().for_each(|other| first.adopt(other, parameters.clone()));
    Ok(sum_over_pieces(first, others, parameters, |sum, terms| {
        if scale != 1. || !terms.is_empty() {
            sum_and_scale(sum, terms, scale);
        }
        sum_of_squares(sum)
    }))
}

/// Limits a gradient whose norm is `norm`, with PyTorch's formulas.
pub(crate) fn clip(
    gradients: &mut Gradients,
    algorithm: ClipAlgorithm,
    limit: f64,
    norm: f64,
) -> Result<()> {
    let scale = limit / (norm + 1e-6);
    if algorithm == ClipAlgorithm::Norm && scale >= 1. {
        return Ok(());
    }
    if gradients.is_on_device() {
        return on_device::clip(gradients, algorithm, limit, scale);
    }
    let all = 0..gradients.len();
    sum_over_pieces(gradients, &mut [], all, |gradient, _| {
        match algorithm {
            ClipAlgorithm::Norm => sum_and_scale(gradient, &[], scale),
            ClipAlgorithm::Value => gradient
                .iter_mut()
                .for_each(|value| *value = value.clamp(-limit as f32, limit as f32)),
        }
        0.
    });
    Ok(())
}
