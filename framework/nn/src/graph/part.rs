//! The gradient of a tensor of which an op has used only a part.

use candle_core::{DType, Result, Tensor};

use super::{Edge, Gradient, Inputs};
use crate::backend;
use crate::backend::cpu::{Real, elementwise, strided};
use crate::backend::cuda::copy;
use crate::backend::host::with_strided;

/// A range along one axis of a tensor that is taken to have these `dims`.
pub(crate) struct Part {
    pub dims: Vec<usize>,
    pub axis: usize,
    pub start: usize,
    pub len: usize,
}

impl Part {
    pub fn whole(x: &Tensor) -> Self {
        Self { dims: x.dims().to_vec(), axis: 0, start: 0, len: x.dims()[0] }
    }

    pub fn size(&self, axis: usize) -> usize {
        if axis == self.axis { self.len } else { self.dims[axis] }
    }

    /// A view, unless `x` is strided and has other dimensions.
    pub fn of(&self, x: &Tensor) -> Result<Tensor> {
        let x = if x.dims() == self.dims { x } else { &x.reshape(&self.dims[..])? };
        x.narrow(self.axis, self.start, self.len)
    }

    /// Adds this part's gradient to that of the `input`, which is the tensor at the `whole` edge. Kernels do so in
    /// place, so that cutting a tensor into n parts costs one gradient and not n.
    pub fn add(
        &self,
        dy: Gradient,
        input: usize,
        whole: &Edge,
        inputs: &mut dyn Inputs,
    ) -> Result<()> {
        let (shape, dtype, values) = (whole.shape(), whole.dtype(), dy.peek());
        let after = self.dims[self.axis] - self.start - self.len;
        let has_kernels = !inputs.creates_graph() && backend::has_kernels(values);
        match dtype {
            _ if self.start == 0 && after == 0 => inputs.add(input, dy.reshape(shape)?),
            _ if has_kernels && values.device().is_cuda() => {
                let zeros = || Tensor::zeros(shape, dtype, values.device()).map(Gradient::fresh);
                let sum = inputs.take_sum(input).map_or_else(zeros, Gradient::into_writable)?;
                copy::write(values, &self.of(sum.peek())?, 1., copy::Write::Add)?;
                inputs.add(input, sum)
            }
            DType::F32 if has_kernels => self.write::<f32>(values, input, inputs),
            DType::F64 if has_kernels => self.write::<f64>(values, input, inputs),
            _ => {
                let padded = dy.into_tensor().pad_with_zeros(self.axis, self.start, after)?;
                inputs.add(input, Gradient::shared(padded).reshape(shape)?)
            }
        }
    }

    fn write<T: Real>(&self, dy: &Tensor, input: usize, inputs: &mut dyn Inputs) -> Result<()> {
        let strides = strided::dense_strides(&self.dims);
        let first = self.start * strides[self.axis];
        with_strided(dy, |dy| {
            inputs.write(input, |dx: &mut [T], accumulate| {
                if !accumulate {
                    elementwise::transform(dx, |_| T::zero());
                }
                strided::write(dx.get_mut(first..).unwrap_or_default(), &strides, dy, accumulate);
            })
        })?
    }
}
