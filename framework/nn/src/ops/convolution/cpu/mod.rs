//! Convolution of channels-last images, with weights in PyTorch's layout, by the quickest of several methods.

mod depthwise;
mod direct;
mod division;
mod patches;
#[cfg(test)]
mod tests;
mod turned;
mod winograd;

use self::turned::Turned;
use self::winograd::Winograd;
use super::{BIAS, Conv, Convolution, WEIGHT, WeightGradient, X};
use crate::backend::cpu::elementwise::add_or_assign;
use crate::backend::cpu::{MAX_LANES, has_ipu_rules, multiplies_pairs};
use crate::ops::prelude::cpu::*;
use crate::runtime::{Precision, precision};

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Convolution {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let (weight, bias) = (call.read_wide(WEIGHT)?, call.read_optional(BIAS)?);
        if !self.is_transposed {
            return Ok((self.conv.forward(&call.read(X)?, &weight, bias.as_deref()), ()));
        }
        let mut y = self.conv.input_gradient(&call.read_wide(X)?, &weight);
        if let Some(bias) = &bias {
            elementwise::add_to_rows(&mut y, bias);
        }
        Ok((y, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let conv = self.conv;
        let dy = dy.contiguous()?;
        let (dy, weight) = (&*elements::<T>(dy.peek())?, back.read_wide(WEIGHT)?);
        back.give(BIAS, || columns::sums(dy, self.channels()))?;
        if back.wants(WEIGHT) && self.is_transposed {
            let x = back.read_wide(X)?;
            back.write(WEIGHT, |dw, accumulate| conv.weight_gradient(dy, &x, dw, accumulate))?;
        } else if back.wants(WEIGHT) {
            let x = back.read(X)?;
            back.write(WEIGHT, |dw, accumulate| conv.weight_gradient(&x, dy, dw, accumulate))?;
        }
        back.give(X, || match self.is_transposed {
            true => conv.forward(dy, &weight, None),
            false => conv.input_gradient(dy, &weight),
        })
    }

    fn footprint(&self, _: &()) -> Footprint {
        let Conv { sweep, out_channels, .. } = self.conv;
        let pixels = sweep.batch * sweep.output_pixels();
        let product = product_footprint::<T>([pixels, self.conv.filter_len(), out_channels]);
        let scratch_bytes = match self.conv.winograd() {
            _ if self.conv.is_depthwise() => 0,
            Some(winograd) => winograd.scratch_bytes::<T>(),
            None => product.scratch_bytes.max(sweep.batch * self.conv.scratch_per_image::<T>()),
        };
        Footprint { scratch_bytes, ..product }
    }
}

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for WeightGradient {
    type Saved = ();

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, ())> {
        let mut dw = unfilled(self.shape.elem_count());
        self.conv.weight_gradient(&call.read(0)?, &call.read_wide(1)?, &mut dw, false);
        Ok((dw, ()))
    }

    fn backward(&self, _: &(), as_weight: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let (x, dy, as_weight) = (back.read(0)?, back.read_wide(1)?, as_weight.into_vec()?);
        back.give(0, || self.conv.input_gradient(&dy, &as_weight))?;
        back.give(1, || self.conv.forward(&x, &as_weight, None))
    }
}

impl Conv {
    fn group_inputs(&self) -> usize {
        self.in_channels / self.groups
    }

    fn group_outputs(&self) -> usize {
        self.out_channels / self.groups
    }

    fn filter_len(&self) -> usize {
        self.group_inputs() * self.sweep.taps()
    }

    /// One filter per channel leaves a matrix product nothing to vectorise over.
    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.groups == self.in_channels && self.groups == self.out_channels
    }

    /// Whether mixed precision rounds its operands. Few channels, depthwise filters and Winograd's method are all
    /// quicker in f32, and the last would magnify the errors of bf16.
    fn is_mixed(&self) -> bool {
        self.group_inputs().is_multiple_of(MAX_LANES) && self.winograd().is_none()
    }

    /// Whether products take its patches as pairs of channels in bf16, and so tap by tap.
    fn pairs_channels<T: Real>(&self) -> bool {
        multiplies_pairs::<T>() && self.group_inputs().is_multiple_of(MAX_LANES)
    }

    pub(super) fn gains_by_bf16(&self) -> bool {
        multiplies_pairs::<f32>() && self.is_mixed()
    }

    fn in_precision<R>(&self, kernel: impl FnOnce() -> R) -> R {
        let is_native = precision::current().is_some_and(Precision::is_native_on_cpu);
        if is_native && !self.is_mixed() { precision::full(kernel) } else { kernel() }
    }

    /// Winograd's method, where it is quicker.
    fn winograd(&self) -> Option<Winograd> {
        if self.groups > 1 || has_ipu_rules() {
            return None;
        }
        Winograd::new(self.sweep, self.in_channels, self.out_channels)
            .filter(|winograd| winograd.is_quicker())
    }

    /// Turned filters for the input's gradient, where they are quicker.
    fn turned<T: Real>(&self) -> Option<Turned> {
        Turned::suits::<T>(self).then(|| Turned::new(*self)).flatten()
    }

    fn forward<T: Real>(
        &self,
        x: &[impl Element<Sum = T>],
        weight: &[T],
        bias: Option<&[T]>,
    ) -> Vec<T> {
        self.in_precision(|| match self.winograd() {
            _ if self.is_depthwise() => depthwise::forward(&self.sweep, x, weight, bias),
            Some(winograd) => winograd.forward(x, weight, bias),
            None => self.direct_forward(x, weight, bias),
        })
    }

    /// Adds it to `dw` or, without `accumulate`, overwrites that.
    fn weight_gradient<T: Real>(
        &self,
        x: &[impl Element<Sum = T>],
        dy: &[T],
        dw: &mut [T],
        accumulate: bool,
    ) {
        self.in_precision(|| match self.winograd() {
            _ if self.is_depthwise() => {
                let gradient = depthwise::weight_gradient(&self.sweep, self.groups, x, dy);
                add_or_assign(dw, &gradient, accumulate)
            }
            Some(winograd) => winograd.weight_gradient(x, dy, dw, accumulate),
            None => self.direct_weight_gradient(x, dy, dw, accumulate),
        })
    }

    /// Also the forward pass of a transposed convolution.
    fn input_gradient<T: Real>(&self, dy: &[T], weight: &[T]) -> Vec<T> {
        self.in_precision(|| match self.winograd() {
            _ if self.is_depthwise() => depthwise::input_gradient(&self.sweep, dy, weight),
            Some(winograd) => winograd.input_gradient(dy, weight),
            None => match self.turned::<T>() {
                Some(turned) => turned.input_gradient(dy, weight),
                None => self.direct_input_gradient(dy, weight),
            },
        })
    }
}
