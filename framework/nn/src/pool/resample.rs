//! The op behind average pooling and upsampling.

use std::sync::Arc;

use candle_core::{Result, Tensor};

use crate::cuda::pooling;
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording};
use crate::image::Image;
use crate::kernels::resample::{AxisMap, resample};
use crate::kernels::simd::Real;
use crate::op::Op;

/// Maps for the height and the width.
#[derive(Clone)]
pub(crate) struct Resample(pub [AxisMap; 2]);

impl Resample {
    fn transposed(&self) -> Self {
        Self(self.0.each_ref().map(AxisMap::transposed))
    }

    fn recording<'a>(self: Arc<Self>, inputs: &'a Operands) -> Recording<'a> {
        Recording::of(inputs).second_order(move |dy, again| {
            let dy = Image::ChannelsLast(dy.clone());
            again.give(0, |_| self.input_gradient(dy)?.into_channels_last("resampling"))
        })
    }

    pub fn input_gradient(&self, dy: Image) -> Result<Image> {
        dy.run("resampling", &self.transposed(), [])
    }
}

impl Op for Resample {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let (batch, _, _, channels) = inputs[0].dims4()?;
        let y = resample(&Data::<T>::of(inputs[0])?.read(), &self.0, channels);
        let shape = (batch, self.0[0].sources.len(), self.0[1].sources.len(), channels);
        let maps = Arc::new(self.clone());
        maps.clone().recording(inputs).finish(y, shape, move |dy, back| {
            back.give(0, || resample(&dy, &maps.transposed().0, channels));
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let y = pooling::resample(&call.input(0)?, &self.0)?;
        let shape = y.shape().clone();
        let maps = Arc::new(self.clone());
        maps.clone().recording(call.operands).finish_on_cuda(call, y, shape, move |dy, back| {
            back.give(0, || pooling::resample(dy.peek(), &maps.transposed().0))
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let mut x = inputs[0].clone();
        for (axis, map) in (2..).zip(&self.0) {
            let size = map.sources.iter().map(Vec::len).max().unwrap_or(1);
            let term = |terms: &[(usize, f64)], i: usize| {
                terms.get(i).copied().unwrap_or((terms.first().map_or(0, |first| first.0), 0.))
            };
            let terms = map.sources.iter().flat_map(|terms| (0..size).map(|i| term(terms, i)));
            let (positions, weights): (Vec<_>, Vec<_>) =
                terms.map(|(at, weight)| (at as u32, weight)).unzip();
            let weights = Tensor::from_vec(
                weights,
                &[positions.len(), 1][..4 - axis],
                &candle_core::Device::Cpu,
            )?;
            let taps = x.contiguous()?.index_select(&Tensor::new(positions, x.device())?, axis)?;
            let weighted =
                taps.broadcast_mul(&weights.to_dtype(x.dtype())?.to_device(x.device())?)?;
            let mut dims = x.dims().to_vec();
            dims.splice(axis..=axis, [map.sources.len(), size]);
            x = weighted.reshape(dims)?.sum(axis + 1)?;
        }
        Ok(x)
    }
}
