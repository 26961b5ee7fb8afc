//! Matrix products and convolutions.

use candle_core::{Result, Tensor};

use super::{saved, try_kernel};
use crate::conv::Settings;
use crate::data::with_strided;
use crate::graph::{Gradient, Inputs};
use crate::image::Image;
use crate::kernels::gemm::Stack;
use crate::kernels::simd::Real;
use crate::kernels::unfilled;
use crate::ops;

pub(super) fn matmul(
    a: &Tensor,
    b: &Tensor,
    gradient: Gradient,
    inputs: &mut dyn Inputs,
) -> Result<()> {
    try_kernel!(inputs, a, |T| {
        let has_unit_stride = gradient.peek().stride()[a.rank() - 2..].contains(&1);
        let gradient = if has_unit_stride { gradient } else { gradient.contiguous()? };
        give_product::<T>(0, a, [gradient.peek(), &b.detach().t()?], inputs)?;
        give_product::<T>(1, b, [&a.detach().t()?, gradient.peek()], inputs)
    });
    // Candle asks of the leading axes only that they count as many matrices.
    let batch = a.dims()[..a.rank() - 2].iter().product::<usize>();
    let stacked = |x: &Tensor| x.reshape([&[batch], &x.dims()[x.rank() - 2..]].concat());
    let dy = stacked(&gradient.into_tensor())?;
    let left = saved(inputs, a);
    let right = saved(inputs, b);
    inputs.give_tensor(0, || ops::matmul(&dy, &stacked(&right)?.t()?)?.reshape(a.shape()))?;
    inputs.give_tensor(1, || ops::matmul(&stacked(&left)?.t()?, &dy)?.reshape(b.shape()))
}

/// Gives `operand` the product of `factors`, in its own layout: a weight that was transposed for the
/// product then gets a contiguous gradient.
fn give_product<T: Real>(
    input: usize,
    operand: &Tensor,
    factors: [&Tensor; 2],
    inputs: &mut dyn Inputs,
) -> Result<()> {
    if !inputs.wants(input) {
        return Ok(());
    }
    let last = operand.rank() - 1;
    let is_transposed = operand.stride()[last - 1] == 1 && operand.stride()[last] > 1;
    with_strided(factors[0], |left| {
        with_strided(factors[1], |right| {
            let left = Stack::<T>::of(left);
            let right = Stack::of(right);
            if !is_transposed {
                return inputs.write(input, |dx, accumulate| left.multiply(&right, dx, accumulate));
            }
            let mut values = unfilled(operand.elem_count());
            right.t().multiply(&left.t(), &mut values, false);
            let mut dims = operand.dims().to_vec();
            dims.swap(last - 1, last);
            let dx = Gradient::from_vec(values, dims)?.view(Tensor::t)?;
            inputs.add(input, dx)
        })
    })??
}

pub(super) fn convolution(
    x: &Tensor,
    weight: &Tensor,
    settings: Settings,
    gradient: Gradient,
    inputs: &mut dyn Inputs,
) -> Result<()> {
    let convolution =
        Settings { name: "convolution", ..settings }.check(x.dims(), weight.dims())?;
    let x = saved(inputs, x);
    let weight = saved(inputs, weight);
    let dy = Image::from(&gradient.into_tensor()).into_working_order("convolution")?;
    inputs.give(1, || {
        convolution
            .weight_gradient(Image::from(&x), dy.clone(), weight.shape())
            .map(Gradient::fresh)
    })?;
    inputs.give(0, || {
        convolution.input_gradient(dy, &weight)?.channels_first_view().map(Gradient::fresh)
    })
}
