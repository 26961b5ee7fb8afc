//! A weight as a direction and a magnitude.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;

use super::{HasWeight, PREFIX, build_renamed};
use crate::ops;
use crate::ops::weight_norm::own_magnitude;
use crate::params::get_starting_from;
use crate::runtime::precision;

/// A layer that learns the magnitude of its weight, `original0`, apart from the direction, `original1`.
#[derive(Clone, Debug)]
pub struct WeightNorm<L> {
    layer: L,
    magnitude: Tensor,
    direction: Tensor,
    dim: usize,
}

impl<L: HasWeight> WeightNorm<L> {
    /// The plain layer with the present weight, whose gradient reaches both parameters.
    pub fn layer(&self) -> Result<L> {
        let weight =
            precision::full(|| ops::weight_norm(&self.direction, &self.magnitude, self.dim));
        self.layer.with_weight(weight?)
    }
}

impl<L: HasWeight> Module for WeightNorm<L> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.layer()?.forward(x)
    }
}

/// The layer that `build` makes, with a magnitude for each position along axis `dim` of its weight. PyTorch's default
/// is 0. The magnitudes start so that the weight is the one that the layer has drawn.
pub fn weight_norm<L: HasWeight>(
    dim: usize,
    vb: VarBuilder,
    build: impl FnOnce(VarBuilder) -> Result<L>,
) -> Result<WeightNorm<L>> {
    let (layer, direction) = build_renamed("weight_norm", "original1", &vb, build)?;
    let start = precision::full(|| own_magnitude(&direction, dim))?;
    let magnitude = get_starting_from(&vb.pp(PREFIX), "original0", start)?;
    Ok(WeightNorm { layer, magnitude, direction, dim })
}
