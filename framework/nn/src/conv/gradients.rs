//! A convolution's gradients as ops of their own. With the convolution they are closed under
//! differentiation, since each is linear in both of its operands.

use candle_core::{Result, Shape, Tensor};

use super::op::Convolution;
use crate::cuda;
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording};
use crate::image::Image;
use crate::kernels::conv::Conv;
use crate::kernels::simd::Real;
use crate::kernels::unfilled;
use crate::op::{self, Casting, Op};

const NAME: &str = "convolution";

impl Convolution {
    /// `conv` in either direction, over one or two spatial `axes`.
    fn along(conv: Conv, axes: usize, is_transposed: bool) -> Self {
        let (size, channels) = match is_transposed {
            true => (conv.sweep.input, conv.in_channels),
            false => (conv.sweep.output, conv.out_channels),
        };
        let shape = [&[conv.sweep.batch], &size[2 - axes..], &[channels]].concat();
        Self { conv, is_transposed, shape }
    }

    pub fn input_gradient(&self, dy: Image, weight: &Tensor) -> Result<Image> {
        dy.run(NAME, &Self::along(self.conv, weight.rank() - 2, !self.is_transposed), [weight])
    }

    pub fn weight_gradient(&self, x: Image, dy: Image, weight: &Shape) -> Result<Tensor> {
        let mut images = [x.into_working_order(NAME)?, dy.into_working_order(NAME)?];
        if self.is_transposed {
            images.reverse();
        }
        let op = WeightGradient { conv: self.conv, shape: weight.clone() };
        op::run(NAME, &op, images.iter().map(Image::tensor))
    }
}

/// From the input of `conv` and the gradient of its output.
struct WeightGradient {
    conv: Conv,
    shape: Shape,
}

impl WeightGradient {
    fn recording<'a>(&self, inputs: &'a Operands, kept: [Tensor; 2]) -> Recording<'a> {
        let conv = self.conv;
        Recording::of(inputs).second_order(move |as_weight, again| {
            for (input, other) in [(0, 1), (1, 0)] {
                let convolution = Convolution::along(conv, as_weight.rank() - 2, input == 0);
                again.give(input, |again| {
                    let image = Image::ChannelsLast(again.input(other, &kept[other])?);
                    image.run(NAME, &convolution, [as_weight])?.into_channels_last(NAME)
                })?;
            }
            Ok(())
        })
    }
}

impl Op for WeightGradient {
    const CASTING: Casting = Casting::Product;

    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let conv = self.conv;
        let x = Data::<T>::of(inputs[0])?;
        let dy = Data::<T>::of(inputs[1])?;
        let mut dw = unfilled(self.shape.elem_count());
        conv.weight_gradient(&x.read(), &dy.read(), &mut dw, false);

        let recording = self.recording(inputs, [x.tensor().clone(), dy.tensor().clone()]);
        recording.finish(dw, &self.shape, move |as_weight, back| {
            back.give(0, || conv.input_gradient(&dy.read(), &as_weight));
            back.give(1, || conv.forward(&x.read(), &as_weight, None));
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        use cuda::conv::{filters, forward, input_gradient, weight_gradient};
        let conv = self.conv;
        let x = call.kept(0)?;
        let dy = call.kept(1)?;
        let dw = weight_gradient(conv, &x, &dy)?;
        let recording = self.recording(call.operands, [x.clone(), dy.clone()]);
        recording.finish_on_cuda(call, dw, &self.shape, move |as_weight, back| {
            let filters = filters(conv, as_weight.peek(), x.dtype())?;
            back.give(0, || input_gradient(conv, &dy, &filters))?;
            back.give(1, || forward(conv, &x, &filters))
        })
    }

    /// A convolution over the samples, with the gradient as its kernel.
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let [down, across] = self.conv.sweep.windows;
        let by_channel = |t: &Tensor| {
            let image = if t.rank() == 3 { t.unsqueeze(2)? } else { t.clone() };
            image.transpose(0, 1)
        };
        let x = by_channel(inputs[0])?
            .pad_with_zeros(2, down.padding, down.padding)?
            .pad_with_zeros(3, across.padding, across.padding)?;
        let dy = by_channel(inputs[1])?;
        let of_group = |(x, dy): (&Tensor, &Tensor)| {
            let dw =
                x.contiguous()?.conv2d(&dy.contiguous()?, 0, across.dilation, across.stride, 1)?;
            dw.narrow(2, 0, down.size)?.narrow(3, 0, across.size)?.transpose(0, 1)
        };
        let inputs = x.chunk(self.conv.groups, 0)?;
        let gradients = dy.chunk(self.conv.groups, 0)?;
        let groups = inputs.iter().zip(&gradients).map(of_group).collect::<Result<Vec<_>>>()?;
        Tensor::cat(&groups, 0)?.reshape(&self.shape)
    }
}
