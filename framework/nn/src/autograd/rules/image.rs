//! Pooling and upsampling.

use candle_core::{Module, Result, Tensor, bail};

use super::Flow;
use crate::graph::Seed;
use crate::inspect::traps::values::differ;
use crate::ops::image::Image;
use crate::ops::max_pool::MaxPool2d;
use crate::ops::resample::{AvgPool2d, AxisMap, Interpolation, Resample, Upsample2d};
use crate::runtime::context;

type Pair = (usize, usize);

/// Candle does not keep the winners, so our own layer finds them again.
pub fn max_pool(x: &Tensor, size: Pair, stride: Pair, Flow { dy, inputs }: Flow) -> Result<()> {
    let tensor = context::enable_grad(|| MaxPool2d::new(size).stride(stride).forward(x))?;
    inputs.pull_back(vec![Seed { tensor, gradient: dy }])
}

pub fn average_pool(x: &Tensor, size: Pair, stride: Pair, Flow { dy, inputs }: Flow) -> Result<()> {
    let resample = AvgPool2d::new(size).stride(stride).plan(x.dims())?;
    inputs.give_tensor(0, || undo(&resample, &dy.into_tensor()))
}

/// In one or two dimensions.
pub fn nearest(x: &Tensor, Flow { dy, inputs }: Flow) -> Result<()> {
    let as_image = |t: &Tensor| if t.rank() == 3 { t.unsqueeze(2) } else { Ok(t.clone()) };
    let image = as_image(&x.detach())?;
    let dy = as_image(&dy.into_tensor())?;
    let maps = [2, 3].map(|axis| {
        let input_len = image.dims()[axis];
        let output_len = dy.dims()[axis];
        // Candle's own arithmetic, which rounding makes differ from the exact quotient.
        let scale = input_len as f64 / output_len as f64;
        let source = |at: usize| vec![(((at as f64 * scale) as usize).min(input_len - 1), 1.)];
        AxisMap { input_len, sources: (0..output_len).map(source).collect() }
    });
    let dx = undo(&Resample(maps), &dy)?;
    inputs.give_tensor(0, || if x.rank() == 3 { dx.squeeze(2) } else { Ok(dx) })
}

pub fn bilinear(x: &Tensor, y: &Tensor, align_corners: bool, flow: Flow) -> Result<()> {
    let (_, _, height, width) = y.dims4()?;
    let layer = Upsample2d::to_size((height, width), Interpolation::Bilinear { align_corners });
    if !align_corners && differ(&layer.forward(&x.detach())?, y)? {
        bail!(
            "Tensor::upsample_bilinear2d_with_scale from {:?} to {:?} has a scale that is not the ratio of the \
             sizes, and that Candle does not record; call upsample_bilinear2d with the size",
            x.dims(),
            y.dims()
        )
    }
    flow.inputs.give_tensor(0, || undo(&layer.plan(x.dims())?, &flow.dy.into_tensor()))
}

fn undo(resample: &Resample, dy: &Tensor) -> Result<Tensor> {
    resample.input_gradient(Image::from(dy))?.channels_first_view()
}
