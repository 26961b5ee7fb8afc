//! Convolution of channels-last images, as products with the matrix of their patches.

use std::ops::Range;

use super::{BIAS, Conv, Convolution, WEIGHT, WeightGradient, X};
use crate::backend::cuda::copy::Write;
use crate::backend::cuda::product::multiply_into;
use crate::ops::activation::cuda::add_bias;
use crate::ops::prelude::cuda::*;
use crate::ops::window::{AXES, Window};

static KERNELS: Source = source!("convolution");

impl Kernel<Cuda> for Convolution {
    /// The weight as [`filters`] gives it.
    type Saved = Tensor;

    fn supports(&self, _: &Call<Cuda>) -> bool {
        has_slices(self.conv)
    }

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

    fn supports(&self, _: &Call<Cuda>) -> bool {
        has_slices(self.conv)
    }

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

/// The patches of as many samples as fit into this are unfolded at a time, or else of as many planes.
const MAX_PATCH_BYTES: usize = 128 << 20;

/// Some consecutive planes of a convolution's output: whole samples, or a part of one.
struct Slice {
    conv: Conv,
    samples: Range<usize>,
    /// Of each of those.
    planes: Range<usize>,
}

/// Cuts `0..len` into as few ranges of about equal length as leaves none with more than `most`, or than one.
fn even_parts(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let count = len.div_ceil(most.max(1));
    (0..count).map(move |index| index * len / count..(index + 1) * len / count)
}

/// The elements in the patches of one plane of the output.
fn plane_len(conv: Conv) -> usize {
    let [_, height, width] = conv.sweep.output;
    height * width * conv.sweep.taps() * conv.in_channels
}

/// The kernels index with an `int`, and a slice has at least one plane.
fn has_slices(conv: Conv) -> bool {
    i32::try_from(plane_len(conv)).is_ok()
}

fn slices(conv: Conv, dtype: DType) -> impl Iterator<Item = Slice> {
    let depth = conv.sweep.output[0];
    let most = match is_pointwise(conv) {
        true => usize::MAX,
        false => MAX_PATCH_BYTES / (plane_len(conv) * dtype.size_in_bytes()),
    };
    even_parts(conv.sweep.batch, most / depth).flat_map(move |samples| {
        even_parts(depth, most).map(move |planes| Slice { conv, samples: samples.clone(), planes })
    })
}

/// Whether the input is its own matrix of patches.
fn is_pointwise(conv: Conv) -> bool {
    conv.sweep.windows == [Window::IDENTITY; AXES]
}

/// The weights of one filter.
fn filter_len(conv: Conv) -> usize {
    conv.sweep.taps() * conv.in_channels / conv.groups
}

impl Slice {
    /// Its samples among the inputs `x`.
    fn of(&self, x: &Tensor) -> Result<Tensor> {
        x.narrow(0, self.samples.start, self.samples.len())
    }

    fn is_part_of_sample(&self) -> bool {
        self.planes.len() < self.conv.sweep.output[0]
    }

    /// Its pixels among those of the whole output.
    fn pixels(&self) -> Range<usize> {
        let [depth, height, width] = self.conv.sweep.output;
        let first = self.samples.start * depth + self.planes.start;
        first * height * width..(first + self.samples.len() * self.planes.len()) * height * width
    }

    /// A view of its patches or of its outputs as (groups, output pixels, values).
    fn by_group(&self, values: &Tensor) -> Result<Tensor> {
        values.reshape((self.pixels().len(), self.conv.groups, ()))?.transpose(0, 1)
    }

    /// Its part of the whole output `y`, [by group](Self::by_group).
    fn outputs(&self, y: &Tensor) -> Result<Tensor> {
        let pixels = self.pixels();
        self.by_group(&y.flatten_to(D::Minus2)?.narrow(0, pixels.start, pixels.len())?)
    }

    /// Room for the patches of its images among `x`, which is those images if they need no unfolding.
    fn room_for_patches(&self, x: &Tensor) -> Result<Tensor> {
        if is_pointwise(self.conv) {
            return self.of(x);
        }
        let shape = (self.pixels().len(), self.conv.groups * filter_len(self.conv));
        empty(shape, x.dtype(), x.device())
    }

    /// Runs `unfold` or `fold`.
    fn launch(&self, kernel: &'static str, from: &Tensor, to: &Tensor) -> Result<()> {
        let Conv { sweep, in_channels, groups, .. } = self.conv;
        if is_pointwise(self.conv) {
            return Ok(());
        }
        let [deep, down, across] = [0, 1, 2].map(|axis| {
            let Window { size, stride, padding, dilation } = sweep.windows[axis];
            let places = if axis == 0 { self.planes.clone() } else { 0..sweep.output[axis] };
            [sweep.input[axis], places.start, places.len(), size, stride, padding, dilation]
        });
        let channels = in_channels / groups;
        let grid = Grid::of_cells(to, to.elem_count() / channels, channels);
        let sizes = [self.samples.len(), groups, channels, self.is_part_of_sample().into()];
        let arguments: Arguments =
            &[from, to, &Struct(&[&&deep[..], &&down[..], &&across[..], &&sizes[..]])];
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
    let y = empty(
        (conv.sweep.batch, conv.sweep.output_pixels(), conv.out_channels),
        x.dtype(),
        x.device(),
    )?;
    for slice in slices(conv, x.dtype()) {
        let outputs = slice.outputs(&y)?;
        multiply_into(&outputs, &slice.patches(x)?, &filters.t()?, Write::Replace)?;
    }
    Ok(y)
}

fn input_gradient(conv: Conv, dy: &Tensor, filters: &Tensor) -> Result<Tensor> {
    let dx = empty(
        (conv.sweep.batch, conv.sweep.input_pixels(), conv.in_channels),
        dy.dtype(),
        dy.device(),
    )?;
    if slices(conv, dy.dtype()).any(|slice| slice.is_part_of_sample()) {
        dx.zero_set()?;
    }
    for slice in slices(conv, dy.dtype()) {
        let patches = slice.room_for_patches(&dx)?;
        let outputs = slice.outputs(dy)?;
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
        let mode = if slice.pixels().start == 0 { Write::Replace } else { Write::Add };
        multiply_into(&sums, &slice.outputs(dy)?.t()?, &slice.patches(x)?, mode)?;
    }
    copy::dense(&sums.reshape((conv.out_channels, conv.sweep.taps(), ()))?.t()?, DType::F32)
}
