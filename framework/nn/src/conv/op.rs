//! Shape checks and the forms with kernels, for all four convolutions.

use candle_core::{Result, Tensor, bail};

use super::composed;
use crate::axes;
use crate::cuda::{self, channels, pointwise};
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording};
use crate::image::Image;
use crate::kernels::conv::Conv;
use crate::kernels::simd::Real;
use crate::kernels::window::{Sweep, Window};
use crate::kernels::{columns, elementwise};
use crate::op::{self, Casting, Op};

/// What the four configs have in common.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    pub name: &'static str,
    pub axes: usize,
    /// Its size comes from the weight.
    pub window: Window,
    pub groups: usize,
    /// Set for a transposed convolution.
    pub output_padding: Option<usize>,
}

impl Settings {
    pub fn new(
        axes: usize,
        [padding, stride, dilation]: [usize; 3],
        groups: usize,
        output_padding: Option<usize>,
    ) -> Self {
        Self {
            name: "",
            axes,
            window: Window { size: 1, stride, padding, dilation },
            groups,
            output_padding,
        }
    }

    pub fn weight_dims(&self, inputs: usize, outputs: usize, size: usize) -> Result<Vec<usize>> {
        let Self { name, groups, .. } = *self;
        if groups == 0 || !inputs.is_multiple_of(groups) || !outputs.is_multiple_of(groups) {
            bail!(
                "{name}: {inputs} input and {outputs} output channels do not divide into {groups} groups"
            )
        }
        let channels = match self.output_padding {
            None => [outputs, inputs / groups],
            Some(_) => [inputs, outputs / groups],
        };
        Ok([&channels[..], &[size; 2][..self.axes]].concat())
    }

    pub fn apply(&self, x: Image, weight: &Tensor, bias: Option<&Tensor>) -> Result<Image> {
        let dims = x.dims();
        let convolution = self.check(&dims, weight.dims())?;
        op::check_vector(self.name, "bias", bias, convolution.channels(), &dims)?;
        x.run(self.name, &convolution, std::iter::once(weight).chain(bias))
    }

    /// The convolution of an input and a weight of these dimensions, if they fit.
    pub fn check(&self, dims: &[usize], weight: &[usize]) -> Result<Convolution> {
        let name = self.name;
        let convolution = match self.plan(dims, weight) {
            Ok(convolution) => convolution,
            Err(why) => bail!("{name}: cannot apply weight {weight:?} to input {dims:?}: {why}"),
        };
        op::check_size(name, &convolution.shape)?;
        let Sweep { batch, input, windows, .. } = convolution.conv.sweep;
        let [height, width] =
            [0, 1].map(|i| windows[i].padding.saturating_mul(2).saturating_add(input[i]));
        op::check_size(name, &[batch, convolution.conv.in_channels, height, width])?;
        Ok(convolution)
    }

    fn plan(&self, x: &[usize], weight: &[usize]) -> std::result::Result<Convolution, String> {
        let Self { axes, groups, window, output_padding, .. } = *self;
        if x.len() != axes + 2 || weight.len() != axes + 2 {
            return Err(format!("both must have {} dimensions", axes + 2));
        }
        if x[1..].contains(&0) || weight.contains(&0) || window.stride == 0 || window.dilation == 0
        {
            return Err("channels, sizes, stride and dilation must be at least 1".into());
        }
        if groups == 0 || !weight[0].is_multiple_of(groups) {
            return Err(format!("{} channels do not divide into {groups} groups", weight[0]));
        }
        let in_channels = weight[1] * groups;
        let out_channels = weight[0];
        let (takes, gives) = if output_padding.is_some() {
            (out_channels, in_channels)
        } else {
            (in_channels, out_channels)
        };
        if x[1] != takes {
            return Err(format!("it takes {takes} channels, not {}", x[1]));
        }
        let mut sweep =
            Sweep { batch: x[0], input: [1; 2], output: [1; 2], windows: [Window::IDENTITY; 2] };
        let mut shape = vec![x[0]];
        for (axis, (&len, &size)) in (2 - axes..).zip(x[2..].iter().zip(&weight[2..])) {
            let window = Window { size, ..window };
            sweep.windows[axis] = window;
            let result = match output_padding {
                None => window.places(len).ok_or("the kernel is larger than the padded input")?,
                Some(extra) => transposed_len(window, len, extra)?,
            };
            if output_padding.is_some() {
                sweep.input[axis] = result;
                sweep.output[axis] = len;
            } else {
                sweep.input[axis] = len;
                sweep.output[axis] = result;
            }
            shape.push(result);
        }
        shape.push(gives);
        let conv = Conv { sweep, in_channels, out_channels, groups };
        Ok(Convolution { conv, is_transposed: output_padding.is_some(), shape })
    }
}

fn transposed_len(
    window: Window,
    len: usize,
    extra: usize,
) -> std::result::Result<usize, &'static str> {
    if extra >= window.stride.max(window.dilation) {
        return Err("the output padding must be smaller than the stride or the dilation");
    }
    let spread =
        || (len - 1).checked_mul(window.stride)?.checked_add(window.extent()?)?.checked_add(extra);
    let cropped = || spread()?.checked_sub(window.padding.checked_mul(2)?);
    cropped().filter(|&len| len > 0).ok_or("the padding leaves no output")
}

/// A transposed convolution is `conv` run backwards: from its output to its input.
#[derive(Clone)]
pub(crate) struct Convolution {
    pub conv: Conv,
    pub is_transposed: bool,
    /// Of the result, with channels last.
    pub shape: Vec<usize>,
}

impl Convolution {
    pub fn channels(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    fn recording<'a>(
        &self,
        inputs: &'a Operands,
        kept_x: Tensor,
        kept_weight: Tensor,
    ) -> Recording<'a> {
        let convolution = self.clone();
        let channels = self.channels();
        Recording::of(inputs).second_order(move |dy, again| {
            let image = || Image::ChannelsLast(dy.clone());
            again.give(0, |again| {
                let weight = again.input(1, &kept_weight)?;
                convolution.input_gradient(image(), &weight)?.into_channels_last("convolution")
            })?;
            again.give(1, |again| {
                let x = Image::ChannelsLast(again.input(0, &kept_x)?);
                convolution.weight_gradient(x, image(), kept_weight.shape())
            })?;
            again.give(2, |_| axes::sum_to(dy, &channels.into()))
        })
    }
}

impl Op for Convolution {
    const CASTING: Casting = Casting::Product;

    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        crate::memory::check_result(inputs.name, &self.shape, inputs[0])?;
        let conv = self.conv;
        let is_transposed = self.is_transposed;
        let channels = self.channels();
        let x = Data::<T>::of(inputs[0])?;
        let weight = Data::<T>::of(inputs[1])?;
        let bias = Data::<T>::optional(inputs.get(2))?;
        let bias = bias.as_ref().map(Data::read);
        let y = if is_transposed {
            let mut y = conv.input_gradient(&x.read(), &weight.read());
            if let Some(bias) = &bias {
                elementwise::add_to_rows(&mut y, bias);
            }
            y
        } else {
            conv.forward(&x.read(), &weight.read(), bias.as_deref())
        };
        let recording = self.recording(inputs, x.tensor().clone(), weight.tensor().clone());
        recording.finish(y, &self.shape[..], move |dy, back| {
            back.give(2, || columns::sums(&dy, channels));
            if is_transposed {
                back.write(1, |dw, accumulate| {
                    conv.weight_gradient(&dy, &x.read(), dw, accumulate)
                });
                back.give(0, || conv.forward(&dy, &weight.read(), None));
            } else {
                back.write(1, |dw, accumulate| {
                    conv.weight_gradient(&x.read(), &dy, dw, accumulate)
                });
                back.give(0, || conv.input_gradient(&dy, &weight.read()));
            }
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        use cuda::conv::{filters, forward, input_gradient, weight_gradient};
        let Self { conv, is_transposed, .. } = *self;
        let channels = self.channels();
        let x = call.kept(0)?;
        let weight = call.operands[1].detach();
        let filters = filters(conv, &weight, call.compute)?;
        let y = if is_transposed {
            input_gradient(conv, &x, &filters)?
        } else {
            forward(conv, &x, &filters)?
        };
        let y = pointwise::with_bias(y, call.parameter(2)?.as_ref())?;
        let recording = self.recording(call.operands, x.clone(), weight);
        recording.finish_on_cuda(call, y, &self.shape[..], move |dy, back| {
            let dy = dy.peek();
            back.give(2, || channels::bias_gradient(dy, channels))?;
            if is_transposed {
                back.give(1, || weight_gradient(conv, dy, &x))?;
                back.give(0, || forward(conv, dy, &filters))
            } else {
                back.give(1, || weight_gradient(conv, &x, dy))?;
                back.give(0, || input_gradient(conv, dy, &filters))
            }
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        composed::convolve(self, inputs[0], inputs[1], inputs.get(2).copied())
    }
}
