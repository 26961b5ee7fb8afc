use candle_core::{D, Result, Tensor, ToUsize2};

use super::{Geometry, adaptive_windows, resizing};
use crate::axes;
use crate::cuda::pooling::max_pool;
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording, record};
use crate::image::Image;
use crate::kernels::max_pool::MaxPooling;
use crate::kernels::simd::Real;
use crate::op::Op;

/// The maximum of each window of (batch, channels, height, width). The first of equals gets the
/// gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MaxPool2d(Geometry);

impl MaxPool2d {
    /// Windows of `size` that do not overlap. Sizes are one number or (height, width).
    pub fn new(size: impl ToUsize2) -> Self {
        Self(Geometry::new(size.to_usize2()))
    }

    /// Sets the distance between windows.
    pub fn stride(self, stride: impl ToUsize2) -> Self {
        Self(Geometry { stride: stride.to_usize2(), ..self.0 })
    }

    /// Lets windows reach past the edges, by at most half their size.
    pub fn padding(self, padding: impl ToUsize2) -> Self {
        Self(Geometry { padding: padding.to_usize2(), ..self.0 })
    }

    pub(crate) fn plan(&self, dims: &[usize]) -> Result<MaxPooling> {
        let sweep = self.0.plan("max_pool2d", dims)?;
        Ok(MaxPooling { batch: sweep.batch, input: sweep.input, windows: sweep.coverage() })
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let pooling = self.plan(&x.dims())?;
        x.run("max_pool2d", &pooling, [])
    }
}

/// Max pooling to a given output size, with PyTorch's windows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdaptiveMaxPool2d((usize, usize));

impl AdaptiveMaxPool2d {
    /// `output` is one number or (height, width).
    pub fn new(output: impl ToUsize2) -> Self {
        Self(output.to_usize2())
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let name = "adaptive_max_pool2d";
        let dims = x.dims();
        let axes = resizing(name, &dims, self.0)?;
        let input = axes.map(|axis| axis.0);
        let windows = axes.map(adaptive_windows);
        x.run(name, &MaxPooling { batch: dims[0], input, windows }, [])
    }
}

impl Op for MaxPooling {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let channels = inputs[0].dim(D::Minus1)?;
        let (y, winners) =
            self.forward(&Data::<T>::of(inputs[0])?.read(), &vec![T::one(); channels]);
        record(inputs, y, self.shape(channels), move |dy, back| {
            back.give(0, || winners.backward(&dy, |dx, _| dx.fill(T::zero())));
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let (y, winners) = max_pool(self, &call.input(0)?)?;
        let shape = y.shape().clone();
        Recording::of(call.operands).finish_on_cuda(call, y, shape, move |dy, back| {
            back.give(0, || winners.backward(dy.peek()))
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        // Along the rows first, so that the first of equals is the one that PyTorch finds.
        let mut x = inputs[0].clone();
        for (axis, windows) in [(3, &self.windows[1]), (2, &self.windows[0])] {
            let size = windows.iter().map(|window| window.len()).max().unwrap_or(1);
            let positions =
                windows.iter().flat_map(|w| (0..size).map(|i| (w.start + i).min(w.end - 1) as u32));
            let taps =
                x.contiguous()?.index_select(&Tensor::from_iter(positions, x.device())?, axis)?;
            let mut dims = x.dims().to_vec();
            dims.splice(axis..=axis, [windows.len(), size]);
            x = axes::max(&taps.reshape(dims)?, axis + 1)?;
        }
        Ok(x)
    }
}
