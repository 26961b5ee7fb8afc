//! Dropout, with a mask that is a hash of each element's index and so takes no memory.

mod cpu;
mod cuda;
#[cfg(test)]
mod tests;

use candle_core::ModuleT;
use rand::RngCore;

use crate::ops::prelude::*;
use crate::runtime::context;

/// Zeroes each element with probability `drop_p` and scales the rest up to keep the mean. The mask
/// comes from the thread's [seeded stream](crate::context::with_rng).
pub fn dropout(x: &Tensor, drop_p: f32) -> Result<Tensor> {
    match DropMask::draw("dropout", drop_p)? {
        Some(mask) => driver::run("dropout", mask, [x]),
        None => Ok(x.clone()),
    }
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

    /// Whether it changes its input in this mode.
    pub(crate) fn drops(&self, train: bool) -> bool {
        train && self.drop_p != 0.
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

#[derive(Clone, Copy, Default)]
pub(super) struct DropMask {
    key: [u32; 2],
    /// Elements whose hash is below this are dropped.
    threshold: u32,
    scale: f64,
}

impl DropMask {
    /// The next mask of this thread's random stream, unless nothing is to be dropped.
    pub fn draw(layer: &str, probability: f32) -> Result<Option<Self>> {
        if !(0.0..=1.0).contains(&probability) {
            bail!("{layer}: the probability of dropping must be within 0..=1, got {probability}")
        }
        let probability = f64::from(probability);
        Ok((probability > 0.).then(context::fork_rng).map(|mut rng| Self {
            key: [rng.next_u32(), rng.next_u32()],
            threshold: (probability * 2f64.powi(32)) as u32,
            scale: if probability < 1. { 1. / (1. - probability) } else { 0. },
        }))
    }
}

impl Op for DropMask {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        // Made on the host, so that every device drops the same elements.
        let x = inputs[0];
        let mut factors = vec![1f64; inputs[0].elem_count()];
        self.apply(&mut factors);
        x * Tensor::from_vec(factors, x.shape(), &Device::Cpu)?
            .to_dtype(x.dtype())?
            .to_device(x.device())?
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        false
    }
}
