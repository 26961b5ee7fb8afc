//! Convolutions in one to three dimensions, and their transposes.
//!
//! The two gradients of a convolution are ops too. The three are closed under differentiation, since each is
//! linear in both of its operands.

mod composed;
pub(super) mod config;
mod cpu;
mod cuda;
mod settings;
#[cfg(test)]
mod tests;

use super::image::{Image, with_channels_first};
use super::sum::sum_to;
use super::window::{AXES, Sweep};
use crate::ops::prelude::*;

pub(crate) use settings::Settings;

const NAME: &str = "convolution";
const X: usize = 0;
const WEIGHT: usize = 1;
const BIAS: usize = 2;

/// The sizes of one convolution.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Conv {
    pub sweep: Sweep,
    pub in_channels: usize,
    pub out_channels: usize,
    pub groups: usize,
}

/// A transposed convolution is `conv` run backwards: from its output to its input.
pub(crate) struct Convolution {
    conv: Conv,
    is_transposed: bool,
    /// Of the result, with channels last.
    shape: Vec<usize>,
}

impl Convolution {
    fn channels(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// `conv` in either direction, over this many spatial `axes`.
    fn along(conv: Conv, axes: usize, is_transposed: bool) -> Self {
        let (size, channels) = match is_transposed {
            true => (conv.sweep.input, conv.in_channels),
            false => (conv.sweep.output, conv.out_channels),
        };
        let shape = [&[conv.sweep.batch], &size[AXES - axes..], &[channels]].concat();
        Self { conv, is_transposed, shape }
    }

    pub fn input_gradient(&self, dy: Image, weight: &Tensor) -> Result<Image> {
        dy.run(NAME, Self::along(self.conv, weight.rank() - 2, !self.is_transposed), [weight])
    }

    pub fn weight_gradient(&self, x: Image, dy: Image, weight: &Shape) -> Result<Tensor> {
        let mut images = [x.operand(NAME)?, dy.operand(NAME)?];
        if self.is_transposed {
            images.reverse();
        }
        let op = WeightGradient { conv: self.conv, shape: weight.clone() };
        driver::run(NAME, op, &images)
    }
}

impl Op for Convolution {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        with_channels_first(inputs[X], |x| {
            composed::convolve(self, x, inputs[WEIGHT], inputs.get(BIAS).copied())
        })
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        self.shape.clone().into()
    }

    fn casting(&self) -> Casting {
        Casting::Product
    }

    fn reads_bf16(&self) -> bool {
        !self.is_transposed && self.conv.gains_by_bf16()
    }

    fn keeps(&self, input: usize, wanted: &Wanted) -> bool {
        input == WEIGHT || (input == X && wanted.has(WEIGHT))
    }

    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        let gradient = || Image::ChannelsLast(dy.clone());
        back.give(X, |back| {
            self.input_gradient(gradient(), &back.input(WEIGHT)?)?.into_channels_last(NAME)
        })?;
        back.give(WEIGHT, |back| {
            let x = Image::ChannelsLast(back.input(X)?);
            self.weight_gradient(x, gradient(), back.shape(WEIGHT))
        })?;
        back.give(BIAS, |back| sum_to(dy, back.shape(BIAS)))
    }
}

/// From the input of `conv` and the gradient of its output.
struct WeightGradient {
    conv: Conv,
    shape: Shape,
}

impl Op for WeightGradient {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        composed::weight_gradient(self.conv, inputs[0], inputs[1])?.reshape(&self.shape)
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        self.shape.clone()
    }

    fn casting(&self) -> Casting {
        Casting::Product
    }

    fn second_order(&self, as_weight: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        for (input, other) in [(0, 1), (1, 0)] {
            let convolution = Convolution::along(self.conv, as_weight.rank() - 2, input == 0);
            back.give(input, |back| {
                driver::run(NAME, convolution, [&back.input(other)?, as_weight])
            })?;
        }
        Ok(())
    }
}
