//! Matrix products and convolutions.

use candle_core::{Result, Tensor};

use super::{Flow, saved, try_kernel};
use crate::backend::cpu::{Real, Stack, Start, unfilled};
use crate::backend::host::with_strided;
use crate::graph::{Gradient, Inputs};
use crate::ops;
use crate::ops::convolution::Settings;
use crate::ops::image::Image;

pub fn matmul(a: &Tensor, b: &Tensor, Flow { dy, inputs }: Flow) -> Result<()> {
    try_kernel!(inputs, a, |T| {
        let has_unit_stride = dy.peek().stride()[a.rank() - 2..].contains(&1);
        let dy = if has_unit_stride { dy } else { dy.contiguous()? };
        give_product::<T>(0, a, [dy.peek(), &b.detach().t()?], inputs)?;
        give_product::<T>(1, b, [&a.detach().t()?, dy.peek()], inputs)
    });
    // Candle asks of the leading axes only that they count as many matrices.
    let batch = a.dims()[..a.rank() - 2].iter().product::<usize>();
    let stacked = |x: &Tensor| x.reshape([&[batch], &x.dims()[x.rank() - 2..]].concat());
    let dy = stacked(&dy.into_tensor())?;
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
    with_strided::<T, _>(factors[0], |left| {
        with_strided::<T, _>(factors[1], |right| {
            let left = Stack::of(left);
            let right = Stack::of(right);
            if !is_transposed {
                return inputs.write(input, |dx, accumulate| {
                    left.multiply(&right, dx, Start::accumulating(accumulate))
                });
            }
            let mut values = unfilled(operand.elem_count());
            right.t().multiply(&left.t(), &mut values, Start::Zero);
            let mut dims = operand.dims().to_vec();
            dims.swap(last - 1, last);
            let dx = Gradient::from_vec(values, dims)?.view(Tensor::t)?;
            inputs.add(input, dx)
        })
    })??
}

pub fn convolution(x: &Tensor, weight: &Tensor, settings: Settings, flow: Flow) -> Result<()> {
    let Flow { dy, inputs } = flow;
    let convolution = settings.check(x.dims(), weight.dims())?;
    let x = saved(inputs, x);
    let weight = saved(inputs, weight);
    let dy = Image::from(&dy.into_tensor()).for_kernels("convolution")?;
    let dw = || convolution.weight_gradient(Image::from(&x), dy.clone(), weight.shape());
    inputs.give(1, || dw().map(Gradient::fresh))?;
    let dx = || convolution.input_gradient(dy, &weight)?.channels_first_view();
    inputs.give(0, || dx().map(Gradient::fresh))
}
