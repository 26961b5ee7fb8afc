//! A linear layer with outputs of zero after its own, which align the rows of its result on a GPU.

use std::convert::Infallible;

use super::{LinearOp, WEIGHT, X};
use crate::backend::cpu::Element;
use crate::backend::cuda::product;
use crate::backend::formats::values_of;
use crate::ops::driver::Cpu;
use crate::ops::matmul::cuda::{multiply, multiply_onto_bias};
use crate::ops::matmul::{Factor, Products};
use crate::ops::prelude::cuda::*;

pub(super) struct Padded {
    /// Its input is a matrix.
    pub layer: LinearOp,
    pub padding: usize,
}

impl Op for Padded {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        self.layer.composed(inputs)?.pad_with_zeros(1, 0, self.padding)
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        (self.layer.rows, self.layer.outputs + self.padding).into()
    }

    fn casting(&self) -> Casting {
        Casting::Product
    }

    fn constant(&self) -> Option<&Tensor> {
        self.layer.constant()
    }

    fn keeps(&self, input: usize, wanted: &Wanted) -> bool {
        self.layer.keeps(input, wanted)
    }
}

impl Padded {
    /// The padded `weight` of (outputs, inputs).
    fn factor<'a>(&self, weight: &'a Tensor) -> Factor<'a> {
        Factor::new(weight, [1, self.layer.outputs + self.padding, self.layer.inputs])
    }

    /// From the layout of the layer's weight to (outputs, inputs), or back.
    fn by_outputs(&self, weight: Tensor) -> Result<Tensor> {
        if self.layer.is_transposed { weight.t() } else { Ok(weight) }
    }
}

impl Kernel<Cuda> for Padded {
    /// The padded weight, which is made by the pass that casts it.
    type Saved = Tensor;

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Tensor)> {
        let (layer, dtype) = (&self.layer, call.dtype());
        let weight = match &layer.narrow_weight {
            Some(weight) => values_of(weight, dtype)?,
            None => call.prepare(WEIGHT, |weight| dense(weight, weight.dtype()))?.clone(),
        };
        let weight = copy::lengthened(&self.by_outputs(weight)?, self.padding, dtype)?;
        let factors = [layer.left(call.tensor(X)?), self.factor(&weight).t()];
        let y = match call.wide_tensor(layer.bias())? {
            Some(bias) => {
                multiply_onto_bias(factors, &copy::lengthened(bias, self.padding, dtype)?, dtype)?
            }
            None => multiply(factors, dtype)?,
        };
        Ok((y, weight))
    }

    fn backward(&self, weight: &Tensor, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let (layer, dy) = (&self.layer, dy.peek());
        let (rows, cols) = dy.dims2()?;
        let unpadded = |gradient: Tensor| gradient.narrow(0, 0, layer.outputs);
        back.give(layer.bias(), || unpadded(bias_gradient(dy, cols)?.flatten_all()?))?;
        if layer.narrow_weight.is_none() && back.wants(WEIGHT) {
            let gradient = product::multiply(&dy.t()?, back.tensor(X), DType::F32)?;
            back.pass_on(WEIGHT, || self.by_outputs(unpadded(gradient)?).map(Gradient::fresh))?;
        }
        if back.wants(X) {
            Cuda::give_product(
                back,
                X,
                [Factor::new(dy, [1, rows, cols]), self.factor(weight)],
                dy,
            )?;
        }
        Ok(())
    }
}

impl<E: Element> Kernel<Cpu<E>> for Padded {
    type Saved = Infallible;

    fn supports(&self, _: &Call<Cpu<E>>) -> bool {
        false
    }

    fn forward(&self, _: &Call<Cpu<E>>) -> Result<(Vec<E::Sum>, Infallible)> {
        unreachable!("it supports no call")
    }

    fn backward(&self, saved: &Infallible, _: Gradient, _: &mut Backward<Cpu<E>>) -> Result<()> {
        match *saved {}
    }
}
