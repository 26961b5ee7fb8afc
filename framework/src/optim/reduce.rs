//! Summing and clipping gradients: in place on all threads, by kernels on CUDA, or else with tensor ops.

use std::ops::Range;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::bounds::{at_least, at_most};
use super::workload::Workload;
use crate::metrics::Number;
use crate::nn::Gradients;
use crate::nn::internal::device::Norm;
use crate::nn::internal::gradients;
use crate::nn::internal::update::{sum_and_scale, sum_of_squares};
use crate::{Result, metrics};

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

/// The Euclidean norm of a gradient.
pub(crate) enum GradientNorm {
    Known(f64),
    OnCuda(Norm),
}

impl GradientNorm {
    /// It waits for the device if it has to.
    pub fn value(&self) -> f64 {
        self.number().value()
    }

    pub fn number(&self) -> Number {
        match self {
            Self::Known(norm) => Number::Known(*norm),
            Self::OnCuda(norm) => Number::Unread(norm.reading.clone()),
        }
    }

    pub fn on_cuda(&self) -> Option<&Norm> {
        match self {
            Self::Known(_) => None,
            Self::OnCuda(norm) => Some(norm),
        }
    }
}

/// A limit on the gradient.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clipping {
    pub algorithm: ClipAlgorithm,
    pub limit: f64,
}

impl Clipping {
    /// Limits `gradients`, whose norm is `norm`, with PyTorch's formulas.
    pub fn apply(self, gradients: &mut Gradients, norm: &GradientNorm) -> Result<()> {
        if let Some(norm) = norm.on_cuda() {
            return Ok(gradients::clip_on_cuda(
                gradients,
                norm,
                self.limit,
                self.algorithm == ClipAlgorithm::Value,
            )?);
        }
        let scale = self.limit / (norm.value() + 1e-6);
        if self.algorithm == ClipAlgorithm::Norm && scale >= 1. {
            return Ok(());
        }
        if gradients.is_on_device() {
            return self.apply_on_device(gradients, scale);
        }
        let limit = self.limit as f32;
        let all = 0..gradients.len();
        split(gradients, &mut [], all).run(|piece| {
            match self.algorithm {
                ClipAlgorithm::Norm => sum_and_scale(piece.sum, &[], scale),
                ClipAlgorithm::Value => {
                    for value in piece.sum.iter_mut() {
                        *value = value.clamp(-limit, limit);
                    }
                }
            }
            None::<()>
        });
        Ok(())
    }

    fn apply_on_device(self, gradients: &mut Gradients, scale: f64) -> Result<()> {
        for position in 0..gradients.len() {
            let parameter = gradients.parameter(position);
            if let Some(gradient) = gradients.tensor(position, parameter.tensor().device())? {
                let clipped = match self.algorithm {
                    ClipAlgorithm::Norm => (gradient * scale)?,
                    ClipAlgorithm::Value => {
                        at_most(&at_least(&gradient, -self.limit)?, self.limit)?
                    }
                };
                gradients.set(position, &clipped)?;
            }
        }
        Ok(())
    }
}

/// Leaves in the first set the sum of all `sets` times their `factors`, for the parameters at these
/// positions. Returns the square of its norm.
pub(crate) fn reduce(
    sets: &mut [Gradients],
    factors: &[f64],
    positions: Range<usize>,
) -> Result<f64> {
    if sets[0].is_on_device() {
        return reduce_on_device(sets, factors, positions);
    }
    // The factors differ only under a running mean whose replicas had different weights.
    let scale = factors.iter().copied().fold(0., f64::max);
    for (set, &factor) in sets.iter_mut().zip(factors) {
        if factor != scale {
            for sum in set.range_mut(positions.clone()).flatten() {
                sum_and_scale(sum, &[], factor / scale);
            }
        }
    }
    let Some((first, others)) = sets.split_first_mut() else { return Ok(0.) };
    for other in others.iter_mut() {
        first.adopt(other, positions.clone());
    }
    let squares = split(first, others, positions).run(|piece| {
        if scale != 1. || !piece.terms.is_empty() {
            sum_and_scale(piece.sum, &piece.terms, scale);
        }
        Some(sum_of_squares(piece.sum))
    });
    Ok(squares.iter().sum())
}

/// Multiplies one set by `factor`, and returns its norm. On CUDA, that is NaN if an `earlier` one is.
pub(crate) fn rescale(
    gradients: &mut Gradients,
    factor: f64,
    earlier: Option<&Norm>,
) -> Result<GradientNorm> {
    let all = 0..gradients.len();
    let sets = std::slice::from_mut(gradients);
    if gradients::is_on_cuda(&sets[0]) {
        return Ok(GradientNorm::OnCuda(gradients::reduce_on_cuda(sets, &[factor], earlier)?));
    }
    Ok(GradientNorm::Known(reduce(sets, &[factor], all)?.sqrt()))
}

/// Some elements of a gradient in the first set, and the other sets' from the same element on.
struct Piece<'a> {
    sum: &'a mut [f32],
    terms: Vec<&'a [f32]>,
}

fn split<'a>(
    first: &'a mut Gradients,
    others: &'a mut [Gradients],
    positions: Range<usize>,
) -> Workload<Piece<'a>> {
    let elements = first.range_mut(positions.clone()).flatten().map(|sum| sum.len()).sum();
    let mut workload = Workload::new(elements);
    let mut others: Vec<_> =
        others.iter_mut().map(|set| set.range_mut(positions.clone())).collect();
    for sum in first.range_mut(positions) {
        let mut terms: Vec<&[f32]> = Vec::new();
        for other in &mut others {
            if let Some(term) = other.next().flatten() {
                terms.push(term);
            }
        }
        let Some(sum) = sum else { continue };
        let piece_len = workload.piece_len(sum.len());
        workload.add(sum.chunks_mut(piece_len).enumerate().map(|(index, sum)| Piece {
            sum,
            terms: terms.iter().map(|term| &term[index * piece_len..]).collect(),
        }));
    }
    workload
}

/// The sums end up on the first replica's device.
fn reduce_on_device(
    sets: &mut [Gradients],
    factors: &[f64],
    positions: Range<usize>,
) -> Result<f64> {
    let mut squares = Vec::new();
    for position in positions {
        let parameter = sets[0].parameter(position);
        let mut sum: Option<Tensor> = None;
        for (set, &factor) in sets.iter().zip(factors) {
            if let Some(gradient) = set.tensor(position, parameter.tensor().device())? {
                let term = (gradient * factor)?;
                sum = Some(match sum {
                    Some(sum) => (sum + term)?,
                    None => term,
                });
            }
        }
        if let Some(sum) = sum {
            squares.push(sum.sqr()?.sum_all()?);
            sets[0].set(position, &sum)?;
        }
    }
    if squares.is_empty() {
        return Ok(0.);
    }
    // Only one number comes back, since each makes the host wait for the device.
    metrics::scalar("a sum", &Tensor::stack(&squares, 0)?.sum_all()?)
}
