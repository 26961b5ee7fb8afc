//! The product with a frozen weight that is in 16 bits or quantized.

use candle_core::{DType, Result, Tensor};

use super::affine::Affine;
use crate::cuda::{channels, pointwise, product};
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording};
use crate::kernels::columns;
use crate::kernels::gemm::Start;
use crate::kernels::simd::Real;
use crate::kernels::unfilled;
use crate::narrow::{values_of, with_matrix};
use crate::op::{self, Casting, Op};
use crate::ops;

/// Its operands are the input and any bias. No wide copy of the weight outlives a product.
#[derive(Clone)]
pub(super) struct NarrowAffine {
    pub affine: Affine,
    pub weight: Tensor,
}

impl NarrowAffine {
    fn recording<'a>(&self, operands: &'a Operands) -> Recording<'a> {
        let Affine { rows, outputs, .. } = self.affine;
        let backward =
            Self { affine: self.affine.backward(operands[0]), weight: self.weight.clone() };
        Recording::of(operands).second_order(move |dy, again| {
            again.give(0, |_| op::run("linear", &backward, [dy]))?;
            again.give(1, |_| ops::sum(&dy.reshape((rows, outputs))?, 0))
        })
    }
}

impl Op for NarrowAffine {
    const CASTING: Casting = Casting::Product;

    fn tuned<T: Real>(&self, operands: &Operands) -> Result<Tensor> {
        if T::DTYPE != DType::F32 {
            return op::composed(self, operands);
        }
        let Affine { rows, outputs, is_transposed, .. } = self.affine;
        let x = Data::<f32>::of(operands[0])?;
        let bias = Data::<f32>::optional(operands.get(1))?;
        let bias = bias.as_ref().map(Data::read);
        let mut y = unfilled::<f32>(rows * outputs);
        with_matrix(&self.weight, |weight| {
            weight.multiply(&x.read(), !is_transposed, &mut y, Start::bias(bias.as_deref()));
        })?;
        let weight = self.weight.clone();
        let recording = self.recording(operands);
        recording.finish_in_any_layout(y, &self.affine.shape[..], move |dy, back| {
            let dy = dy.into_vec::<f32>()?;
            back.give(1, || columns::sums(&dy, outputs));
            with_matrix(&weight, |weight| {
                back.write(0, |dx, accumulate| {
                    weight.multiply(&dy, is_transposed, dx, Start::accumulating(accumulate));
                });
            })
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let Self { affine, weight } = self.clone();
        let y = affine.product_on_cuda(&call.input(0)?, &values_of(&weight, call.compute)?)?;
        let y = pointwise::with_bias(y, call.parameter(1)?.as_ref())?;
        let recording = self.recording(call.operands);
        recording.finish_on_cuda(call, y, &self.affine.shape[..], move |dy, back| {
            let dy = dy.peek().reshape((affine.rows, affine.outputs))?;
            back.give(1, || channels::bias_gradient(&dy, affine.outputs))?;
            let dtype = back.product_dtype(0);
            back.give(0, || {
                let factor = affine.right_factor(&values_of(&weight, dy.dtype())?)?.t()?;
                product::multiply(&dy, &factor, dtype)
            })
        })
    }

    fn composed(&self, operands: &[&Tensor]) -> Result<Tensor> {
        let weight = values_of(&self.weight, operands[0].dtype())?;
        self.affine.composed(&[&[operands[0], &weight], &operands[1..]].concat())
    }
}
