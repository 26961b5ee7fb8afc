//! From a layer's config and the shapes that it meets to a convolution.

use super::{Conv, Convolution};
use crate::ops::image::Image;
use crate::ops::prelude::*;
use crate::ops::window::{Sweep, Window};
use crate::runtime::memory;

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
    /// For one or two spatial `axes`.
    pub fn new(name: &'static str, axes: usize, [padding, stride, dilation]: [usize; 3]) -> Self {
        let window = Window { size: 1, stride, padding, dilation };
        Self { name, axes, window, groups: 1, output_padding: None }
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
        driver::check_vector(self.name, "bias", bias, convolution.channels(), &dims)?;
        x.run(self.name, convolution, std::iter::once(weight).chain(bias))
    }

    /// The convolution of an input and a weight of these dimensions, if they fit.
    pub fn check(&self, dims: &[usize], weight: &[usize]) -> Result<Convolution> {
        let name = self.name;
        let convolution = match self.plan(dims, weight) {
            Ok(convolution) => convolution,
            Err(why) => bail!("{name}: cannot apply weight {weight:?} to input {dims:?}: {why}"),
        };
        memory::check_size(name, &convolution.shape)?;
        let Sweep { batch, input, windows, .. } = convolution.conv.sweep;
        let [height, width] =
            [0, 1].map(|i| windows[i].padding.saturating_mul(2).saturating_add(input[i]));
        memory::check_size(name, &[batch, convolution.conv.in_channels, height, width])?;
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
        let is_transposed = output_padding.is_some();
        let (takes, gives) =
            if is_transposed { (out_channels, in_channels) } else { (in_channels, out_channels) };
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
            (sweep.input[axis], sweep.output[axis]) =
                if is_transposed { (result, len) } else { (len, result) };
            shape.push(result);
        }
        shape.push(gives);
        let conv = Conv { sweep, in_channels, out_channels, groups };
        Ok(Convolution { conv, is_transposed, shape })
    }
}

fn transposed_len(window: Window, len: usize, extra: usize) -> std::result::Result<usize, String> {
    if extra >= window.stride.max(window.dilation) {
        return Err("the output padding must be smaller than the stride or the dilation".into());
    }
    let spread =
        || (len - 1).checked_mul(window.stride)?.checked_add(window.extent()?)?.checked_add(extra);
    let cropped = || spread()?.checked_sub(window.padding.checked_mul(2)?);
    cropped().filter(|&len| len > 0).ok_or_else(|| "the padding leaves no output".into())
}
