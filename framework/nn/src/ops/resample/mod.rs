//! Separable linear resampling of images, which is both average pooling and upsampling.

mod average;
mod cpu;
mod cuda;
#[cfg(test)]
mod tests;
mod upsample;

use super::image::{Image, with_channels_first};
use crate::ops::prelude::*;

pub use average::*;
pub use upsample::{
    Interpolation, Upsample2d, upsample_bilinear2d, upsample_nearest1d, upsample_nearest2d,
};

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

    /// The map along this axis and the `inner` one after it, flattened into one.
    fn merged_with(&self, inner: &Self) -> Self {
        let mut sources = Vec::with_capacity(self.sources.len() * inner.sources.len());
        for outer_terms in &self.sources {
            for inner_terms in &inner.sources {
                let mut terms = Vec::with_capacity(outer_terms.len() * inner_terms.len());
                for &(outer, factor) in outer_terms {
                    let start = outer * inner.input_len;
                    terms.extend(
                        inner_terms.iter().map(|&(at, weight)| (start + at, factor * weight)),
                    );
                }
                sources.push(terms);
            }
        }
        Self { input_len: self.input_len * inner.input_len, sources }
    }
}

/// Maps for the height and the width.
pub(crate) struct Resample(pub [AxisMap; 2]);

impl Resample {
    fn transposed(&self) -> Self {
        Self(self.0.each_ref().map(AxisMap::transposed))
    }

    pub fn input_gradient(&self, dy: Image) -> Result<Image> {
        dy.run("resampling", self.transposed(), [])
    }
}

impl Op for Resample {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        with_channels_first(inputs[0], |x| {
            let mut x = x.clone();
            for (axis, map) in (2..).zip(&self.0) {
                let size = map.sources.iter().map(Vec::len).max().unwrap_or(1);
                let term = |terms: &[(usize, f64)], i: usize| {
                    terms.get(i).copied().unwrap_or((terms.first().map_or(0, |first| first.0), 0.))
                };
                let terms = map.sources.iter().flat_map(|terms| (0..size).map(|i| term(terms, i)));
                let (positions, weights): (Vec<_>, Vec<_>) =
                    terms.map(|(at, weight)| (at as u32, weight)).unzip();
                let weights =
                    Tensor::from_vec(weights, &[positions.len(), 1][..4 - axis], &Device::Cpu)?;
                let taps =
                    x.contiguous()?.index_select(&Tensor::new(positions, x.device())?, axis)?;
                let weighted =
                    taps.broadcast_mul(&weights.to_dtype(x.dtype())?.to_device(x.device())?)?;
                let mut dims = x.dims().to_vec();
                dims.splice(axis..=axis, [map.sources.len(), size]);
                x = weighted.reshape(dims)?.sum(axis + 1)?;
            }
            Ok(x)
        })
    }

    fn shape(&self, inputs: &[&Tensor]) -> Shape {
        let dims = inputs[0].dims();
        (dims[0], self.0[0].sources.len(), self.0[1].sources.len(), dims[3]).into()
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }

    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        back.give(0, |_| driver::run("resampling", self.transposed(), [dy]))
    }
}
