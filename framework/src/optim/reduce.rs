//! Summing and clipping gradients: on the host in place on all threads, and else on their devices.

use std::ops::Range;

use candle_core::Device;
use serde::{Deserialize, Serialize};

use super::workload::Workload;
use crate::Result;
use crate::metrics::Number;
use crate::nn::Gradients;
use crate::nn::internal::flat::{Limit, Norm};
use crate::nn::internal::gradients::{self, stored};
use crate::nn::internal::update::{sum_and_scale, sum_of_squares};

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

impl ClipAlgorithm {
    pub(crate) fn at(self, limit: f64) -> Limit {
        match self {
            Self::Norm => Limit::Norm(limit),
            Self::Value => Limit::Value(limit),
        }
    }
}

/// A `norm` for the host, which waits for the device only when it is asked for the value.
pub(crate) fn number_of(norm: &Norm) -> Number {
    match norm {
        Norm::Known(norm) => Number::Known(*norm),
        Norm::OnCuda(norm) => Number::Unread(norm.reading.clone()),
    }
}

/// Limits the `gradients` on `device`, which are all or part of a gradient of this `norm`.
pub(crate) fn clip(
    gradients: &mut Gradients,
    device: &Device,
    limit: Limit,
    norm: &Norm,
) -> Result<()> {
    if gradients.is_on_device() {
        return Ok(gradients::clip_on_device(gradients, limit, norm, device)?);
    }
    let scale = limit.scale(number_of(norm).value());
    if matches!(limit, Limit::Norm(_)) && scale == 1. {
        return Ok(());
    }
    let all = 0..gradients.len();
    split(gradients, &mut [], all).run(|piece| {
        match limit {
            Limit::Norm(_) => sum_and_scale(piece.sum, &[], scale),
            Limit::Value(limit) => {
                for value in piece.sum.iter_mut() {
                    *value = value.clamp(-limit as f32, limit as f32);
                }
            }
        }
        None::<()>
    });
    Ok(())
}

/// Set i is of device i modulo their number. This leaves in the first set of each device the sum of that device's `sets`
/// times their `factors`, and returns the norms of those. They are NaN if an `earlier` one is.
pub(crate) fn reduce_on_devices(
    sets: &mut [Gradients],
    factors: &[f64],
    devices: &[Device],
    earlier: Option<&Norm>,
) -> Result<Vec<Norm>> {
    let (firsts, others) = sets.split_at_mut(devices.len());
    let mut norms = Vec::new();
    for (local, (first, device)) in firsts.iter_mut().zip(devices).enumerate() {
        let mut factor = factors[local];
        let others = others.iter_mut().zip(factors[devices.len()..].iter().copied());
        for other in others.skip(local).step_by(devices.len()) {
            gradients::add_on_device((first, std::mem::replace(&mut factor, 1.)), other, device)?;
        }
        norms.push(gradients::rescale_on_device(first, factor, earlier, device)?);
    }
    Ok(norms)
}

/// Leaves in the first set the sum of all `sets` times their `factors`, for the parameters at these
/// positions. Returns the square of its norm.
pub(crate) fn reduce_on_host(
    sets: &mut [Gradients],
    factors: &[f64],
    positions: Range<usize>,
) -> f64 {
    // The factors differ only under a running mean whose replicas had different weights.
    let scale = factors.iter().copied().fold(0., f64::max);
    for (set, &factor) in sets.iter_mut().zip(factors) {
        if factor != scale {
            for sum in stored(set, positions.clone()).flatten() {
                sum_and_scale(sum, &[], factor / scale);
            }
        }
    }
    let Some((first, others)) = sets.split_first_mut() else { return 0. };
    for other in others.iter_mut() {
        first.adopt(other, positions.clone());
    }
    let squares = split(first, others, positions).run(|piece| {
        if scale != 1. || !piece.terms.is_empty() {
            sum_and_scale(piece.sum, &piece.terms, scale);
        }
        Some(sum_of_squares(piece.sum))
    });
    squares.iter().sum()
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
    let elements = stored(first, positions.clone()).flatten().map(|sum| sum.len()).sum();
    let mut workload = Workload::new(elements);
    let mut others: Vec<_> = others.iter_mut().map(|set| stored(set, positions.clone())).collect();
    for sum in stored(first, positions) {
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
