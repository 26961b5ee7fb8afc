use candle_core::{Device, ModuleT, Result, Tensor, bail};

use crate::cuda::pointwise::drop_out;
use crate::data::Data;
use crate::graph::{CudaCall, Operands, Recording};
use crate::kernels::dropout::DropMask;
use crate::kernels::elementwise;
use crate::kernels::simd::Real;
use crate::op::{self, Op};

/// Zeroes each element with probability `drop_p` and scales the rest up to keep the mean. The mask
/// comes from the thread's [seeded stream](crate::context::with_rng).
pub fn dropout(x: &Tensor, drop_p: f32) -> Result<Tensor> {
    match draw_mask("dropout", drop_p)? {
        Some(mask) => op::run("dropout", &mask, [x]),
        None => Ok(x.clone()),
    }
}

pub(super) fn draw_mask(layer: &str, probability: f32) -> Result<Option<DropMask>> {
    if !(0.0..=1.0).contains(&probability) {
        bail!("{layer}: the probability of dropping must be within 0..=1, got {probability}")
    }
    Ok((probability > 0.).then(|| DropMask::draw(probability.into())))
}

/// [`dropout`] in training, and nothing otherwise.
#[derive(Clone, Debug)]
pub struct Dropout {
    drop_p: f32,
}

impl Dropout {
    /// A layer that drops elements with probability `drop_p`.
    pub fn new(drop_p: f32) -> Self {
        Self { drop_p }
    }

    /// The same as `forward_t`.
    pub fn forward(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        if train { dropout(x, self.drop_p) } else { Ok(x.clone()) }
    }
}

impl ModuleT for Dropout {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.forward(x, train)
    }
}

impl DropMask {
    fn recording<'a>(self, inputs: &'a Operands) -> Recording<'a> {
        Recording::of(inputs)
            .second_order(move |dy, again| again.give(0, |_| op::run("dropout", &self, [dy])))
    }
}

impl Op for DropMask {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let mask = *self;
        let mut y = elementwise::copy(&Data::<T>::of(inputs[0])?.read());
        mask.apply(&mut y);
        mask.recording(inputs).finish(y, inputs[0].shape(), move |mut dy, back| {
            mask.apply(&mut dy);
            back.give(0, || dy);
        })
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let mask = *self;
        let y = drop_out(&call.input(0)?, mask)?;
        mask.recording(call.operands).finish_on_cuda(
            call,
            y,
            call.operands[0].shape(),
            move |dy, back| back.give(0, || drop_out(dy.peek(), mask)),
        )
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        // Made on the host, so that every device drops the same elements.
        let x = inputs[0];
        let mut factors = vec![1f64; inputs[0].elem_count()];
        self.apply(&mut factors);
        x * Tensor::from_vec(factors, x.shape(), &Device::Cpu)?
            .to_dtype(x.dtype())?
            .to_device(x.device())?
    }
}
