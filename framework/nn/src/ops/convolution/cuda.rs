//! Convolution of channels-last images, as products with the matrix of their patches.

use super::{BIAS, Conv, Convolution, WEIGHT, WeightGradient, X};
use crate::backend::cuda::copy::Write;
use crate::backend::cuda::product::multiply_into;
use crate::ops::activation::cuda::add_bias;
use crate::ops::prelude::cuda::*;
use crate::ops::window::Window;

static KERNELS: Source = source!("convolution");

impl Kernel<Cuda> for Convolution {
    /// The weight as [`filters`] gives it.
    type Saved = Tensor;

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Tensor)> {
        let filters = filters(self.conv, call.inputs[WEIGHT], call.dtype())?;
        let convolve = if self.is_transposed { input_gradient } else { forward };
        let y = convolve(self.conv, call.tensor(X)?, &filters)?;
        if let Some(bias) = call.wide_tensor(BIAS)? {
            add_bias(&y, bias, None)?;
        }
        Ok((y, filters))
    }

    fn backward(&self, filters: &Tensor, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let dy = dy.peek();
        back.give(BIAS, || bias_gradient(dy, self.channels()))?;
        if back.wants(WEIGHT) {
            let x = back.tensor(X);
            let (input, output) = if self.is_transposed { (dy, x) } else { (x, dy) };
            back.give(WEIGHT, || weight_gradient(self.conv, input, output))?;
        }
        let convolve_back = if self.is_transposed { forward } else { input_gradient };
        back.give(X, || convolve_back(self.conv, dy, filters))
    }
}

impl Kernel<Cuda> for WeightGradient {
    type Saved = ();

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, ())> {
        Ok((weight_gradient(self.conv, call.tensor(0)?, call.tensor(1)?)?, ()))
    }

    fn backward(&self, _: &(), as_weight: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let (x, dy) = (back.tensor(0), back.tensor(1));
        let filters = filters(self.conv, as_weight.peek(), x.dtype())?;
        back.give(0, || input_gradient(self.conv, dy, &filters))?;
        back.give(1, || forward(self.conv, x, &filters))
    }
}

/// The patches of as many samples as fit into this are unfolded at a time.
const MAX_PATCH_BYTES: usize = 128 << 20;

/// Some consecutive samples of a convolution.
struct Slice {
    conv: Conv,
    first: usize,
    samples: usize,
}

fn slices(conv: Conv, dtype: DType) -> impl Iterator<Item = Slice> {
    let batch = conv.sweep.batch;
    let sample_bytes =
        conv.sweep.output_pixels() * conv.sweep.taps() * conv.in_channels * dtype.size_in_bytes();
    let most = if is_pointwise(conv) { batch } else { MAX_PATCH_BYTES / sample_bytes };
    let count = batch.div_ceil(most.max(1));
    (0..count).map(move |index| {
        let first = index * batch / count;
        Slice { conv, first, samples: (index + 1) * batch / count - first }
    })
}

/// Whether the input is its own matrix of patches.
fn is_pointwise(conv: Conv) -> bool {
    conv.sweep.windows == [Window::IDENTITY; 2]
}

/// The weights of one filter.
fn filter_len(conv: Conv) -> usize {
    conv.sweep.taps() * conv.in_channels / conv.groups
}

impl Slice {
    fn of(&self, images: &Tensor) -> Result<Tensor> {
        images.narrow(0, self.first, self.samples)
    }

    /// A view of patches or of outputs as (groups, output pixels, values).
    fn by_group(&self, values: &Tensor) -> Result<Tensor> {
        let pixels = self.samples * self.conv.sweep.output_pixels();
        values.reshape((pixels, self.conv.groups, ()))?.transpose(0, 1)
    }

    /// Room for the patches of its images among `x`, which is those images if they need no unfolding.
    fn room_for_patches(&self, x: &Tensor) -> Result<Tensor> {
        if is_pointwise(self.conv) {
            return self.of(x);
        }
        let pixels = self.samples * self.conv.sweep.output_pixels();
        empty((pixels, self.conv.groups * filter_len(self.conv)), x.dtype(), x.device())
    }

    /// Runs `unfold` or `fold`.
    fn launch(&self, kernel: &'static str, from: &Tensor, to: &Tensor) -> Result<()> {
        let Conv { sweep, in_channels, groups, .. } = self.conv;
        if is_pointwise(self.conv) {
            return Ok(());
        }
        let [down, across] = [0, 1].map(|axis| {
            let Window { size, stride, padding, dilation } = sweep.windows[axis];
            [sweep.input[axis], sweep.output[axis], size, stride, padding, dilation]
        });
        let channels = in_channels / groups;
        let grid = Grid::of_cells(to, to.elem_count() / channels, channels);
        let arguments: Arguments =
            &[from, to, &Struct(&[&&down[..], &&across[..], &self.samples, &groups, &channels])];
        KERNELS.launch(kernel, to, grid, arguments)
    }

    fn patches(&self, x: &Tensor) -> Result<Tensor> {
        let patches = self.room_for_patches(x)?;
        self.launch("unfold", &self.of(x)?, &patches)?;
        self.by_group(&patches)
    }
}

/// A weight of (outputs, inputs of a group, taps...) as (groups, outputs of a group, taps · inputs).
fn filters(conv: Conv, weight: &Tensor, dtype: DType) -> Result<Tensor> {
    let taps_first = weight.detach().flatten_from(2)?.t()?;
    copy::dense(&taps_first, dtype)?.reshape((conv.groups, (), filter_len(conv)))
}

fn forward(conv: Conv, x: &Tensor, filters: &Tensor) -> Result<Tensor> {
    let [height, width] = conv.sweep.output;
    let y = empty((conv.sweep.batch, height, width, conv.out_channels), x.dtype(), x.device())?;
    for slice in slices(conv, x.dtype()) {
        let outputs = slice.by_group(&slice.of(&y)?)?;
        multiply_into(&outputs, &slice.patches(x)?, &filters.t()?, Write::Replace)?;
    }
    Ok(y)
}

fn input_gradient(conv: Conv, dy: &Tensor, filters: &Tensor) -> Result<Tensor> {
    let [height, width] = conv.sweep.input;
    let dx = empty((conv.sweep.batch, height, width, conv.in_channels), dy.dtype(), dy.device())?;
    for slice in slices(conv, dy.dtype()) {
        let patches = slice.room_for_patches(&dx)?;
        let outputs = slice.by_group(&slice.of(dy)?)?;
        multiply_into(&slice.by_group(&patches)?, &outputs, filters, Write::Replace)?;
        slice.launch("fold", &patches, &slice.of(&dx)?)?;
    }
    Ok(dx)
}

/// In f32, as (outputs, inputs of a group, taps).
fn weight_gradient(conv: Conv, x: &Tensor, dy: &Tensor) -> Result<Tensor> {
    let shape = (conv.groups, conv.out_channels / conv.groups, filter_len(conv));
    let sums = empty(shape, DType::F32, x.device())?;
    if conv.sweep.batch == 0 {
        sums.zero_set()?;
    }
    for slice in slices(conv, x.dtype()) {
        let mode = if slice.first == 0 { Write::Replace } else { Write::Add };
        multiply_into(&sums, &slice.by_group(&slice.of(dy)?)?.t()?, &slice.patches(x)?, mode)?;
    }
    copy::dense(&sums.reshape((conv.out_channels, conv.sweep.taps(), ()))?.t()?, DType::F32)
}
