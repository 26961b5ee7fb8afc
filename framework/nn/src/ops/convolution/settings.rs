//! From a layer's config and the shapes that it meets to a convolution.

use super::{Conv, Convolution};
use crate::ops::image::Image;
use crate::ops::prelude::*;
use crate::ops::window::{AXES, Sweep, Window};
use crate::runtime::memory;

/// What all configs have in common. The arrays end with the `axes` that the convolution has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    axes: usize,
    /// Their sizes come from the weight.
    windows: [Window; AXES],
    groups: usize,
    /// Set for a transposed convolution.
    output_padding: Option<[usize; AXES]>,
}

impl Settings {
    /// With one of the `windows` for each spatial axis.
    pub fn new(windows: &[Window], groups: usize) -> Self {
        let axes = windows.len();
        let mut all = [Window::IDENTITY; AXES];
        all[AXES - axes..].copy_from_slice(windows);
        Self { axes, windows: all, groups, output_padding: None }
    }

    /// The same along all `axes`, as Candle has them.
    pub fn uniform(axes: usize, [padding, stride, dilation]: [usize; 3], groups: usize) -> Self {
        Self::new(&[Window { size: 1, stride, padding, dilation }; AXES][..axes], groups)
    }

    /// `output_padding` has a value for each axis, or one for all.
    pub fn transposed(self, output_padding: &[usize]) -> Self {
        let mut all = [output_padding[0]; AXES];
        all[AXES - output_padding.len()..].copy_from_slice(output_padding);
        Self { output_padding: Some(all), ..self }
    }

    pub fn is_transposed(&self) -> bool {
        self.output_padding.is_some()
    }

    fn name(&self) -> &'static str {
        let names = match self.is_transposed() {
            false => ["conv1d", "conv2d", "conv3d"],
            true => ["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"],
        };
        names[self.axes - 1]
    }

    pub fn weight_dims(&self, inputs: usize, outputs: usize, size: &[usize]) -> Result<Vec<usize>> {
        let (name, groups) = (self.name(), self.groups);
        if groups == 0 || !inputs.is_multiple_of(groups) || !outputs.is_multiple_of(groups) {
            bail!(
                "{name}: {inputs} input and {outputs} output channels do not divide into {groups} groups"
            )
        }
        let channels = match self.output_padding {
            None => [outputs, inputs / groups],
            Some(_) => [inputs, outputs / groups],
        };
        Ok([&channels, size].concat())
    }

    pub fn apply(&self, x: Image, weight: &Tensor, bias: Option<&Tensor>) -> Result<Image> {
        let dims = x.dims();
        let convolution = self.check(&dims, weight.dims())?;
        driver::check_vector(self.name(), "bias", bias, convolution.channels(), &dims)?;
        x.run(self.name(), convolution, std::iter::once(weight).chain(bias))
    }

    /// The convolution of an input and a weight of these dimensions, if they fit.
    pub fn check(&self, dims: &[usize], weight: &[usize]) -> Result<Convolution> {
        let name = self.name();
        let convolution = match self.plan(dims, weight) {
            Ok(convolution) => convolution,
            Err(why) => bail!("{name}: cannot apply weight {weight:?} to input {dims:?}: {why}"),
        };
        memory::check_size(name, &convolution.shape)?;
        let Conv { sweep, in_channels, .. } = convolution.conv;
        let padded = &sweep.padded()[AXES - self.axes..];
        memory::check_size(name, &[&[sweep.batch, in_channels], padded].concat())?;
        Ok(convolution)
    }

    fn plan(&self, x: &[usize], weight: &[usize]) -> std::result::Result<Convolution, String> {
        let Self { axes, groups, windows, output_padding } = *self;
        if x.len() != axes + 2 || weight.len() != axes + 2 {
            return Err(format!("both must have {} dimensions", axes + 2));
        }
        let stands_still = windows.iter().any(|window| window.stride == 0 || window.dilation == 0);
        if x[1..].contains(&0) || weight.contains(&0) || stands_still {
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
        let mut sweep = Sweep { batch: x[0], input: [1; AXES], output: [1; AXES], windows };
        let mut shape = vec![x[0]];
        for (axis, (&len, &size)) in (AXES - axes..).zip(x[2..].iter().zip(&weight[2..])) {
            let window = Window { size, ..windows[axis] };
            let result = match output_padding {
                None => window.places(len).ok_or("the kernel is larger than the padded input")?,
                Some(extra) => transposed_len(window, len, extra[axis])?,
            };
            (sweep.input[axis], sweep.output[axis]) =
                if is_transposed { (result, len) } else { (len, result) };
            // A longer step is never taken, and could overflow an offset.
            let padded = sweep.padded()[axis];
            let [stride, dilation] = [window.stride, window.dilation].map(|step| step.min(padded));
            sweep.windows[axis] = Window { stride, dilation, ..window };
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
