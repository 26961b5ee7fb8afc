//! Losses. Each is the mean over its batch, as a scalar.
//!
//! ```
//! use candle_lightning_nn::{candle::*, loss};
//!
//! let logits = Tensor::zeros((2, 4), DType::F32, &Device::Cpu)?;
//! let labels = Tensor::new(&[3i64, -100], &Device::Cpu)?;
//! assert_eq!(loss::cross_entropy(&logits, &labels)?.to_scalar::<f32>()?, 4f32.ln());
//! # Ok::<(), Error>(())
//! ```

mod head;
mod parts;

use candle_core::{Result, Tensor, bail};

use crate::backend::{widen, widened};
use crate::graph::operand;
use crate::ops::activation::Pointwise;
use crate::ops::binary_cross_entropy::BinaryCrossEntropy;
use crate::ops::divergence::Divergence;
use crate::ops::{self, driver};
use crate::runtime::precision;

pub use crate::ops::cross_entropy::{CrossEntropy, Reduction, cross_entropy, nll};
pub use crate::ops::ctc::Ctc;
pub use head::{
    linear_cross_entropy, linear_cross_entropy_by, linear_cross_entropy_with,
    linear_log_probabilities, linear_log_probabilities_by,
};

/// The mean squared error.
pub fn mse(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    mean_of("mse", input, target, |input, target| (input - target)?.sqr())
}

/// The mean absolute error.
pub fn l1(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    mean_of("l1", input, target, |input, target| ops::abs(&(input - target)?))
}

/// Half the squared error up to `delta`, and linear beyond.
pub fn huber(input: &Tensor, target: &Tensor, delta: f64) -> Result<Tensor> {
    if delta.is_nan() || delta <= 0. {
        bail!("huber: delta must be positive, got {delta}")
    }
    mean_of("huber", input, target, |input, target| {
        ops::activation::apply("huber", Pointwise::Huber(delta), &(input - target)?)
    })
}

/// Binary cross-entropy of logits against probabilities; finite for every finite logit.
pub fn binary_cross_entropy_with_logit(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    mean_of("binary_cross_entropy_with_logit", input, target, |logit, target| {
        driver::run("binary_cross_entropy_with_logit", BinaryCrossEntropy, [logit, target])
    })
}

/// [`binary_cross_entropy_with_logit`] in which a positive label counts `pos_weight` times, as a rare one may
/// need to. That is one number, or one for each label along the last axis.
pub fn binary_cross_entropy_with_pos_weight(
    input: &Tensor,
    target: &Tensor,
    pos_weight: &Tensor,
) -> Result<Tensor> {
    mean_of("binary_cross_entropy_with_pos_weight", input, target, |logit, target| {
        let pos_weight = pos_weight.to_dtype(logit.dtype())?.broadcast_as(logit.shape())?;
        let as_positive = ((ops::softplus(&logit.neg()?)? * target)? * pos_weight)?;
        let as_negative = (ops::softplus(logit)? * target.affine(-1., 1.)?)?;
        as_positive + as_negative
    })
}

/// The Kullback-Leibler divergence of `log_probabilities` from `target` probabilities: a sum over all axes but the first, which is
/// PyTorch's `batchmean`. A target of 0 adds nothing.
pub fn kl_div(log_probabilities: &Tensor, target: &Tensor) -> Result<Tensor> {
    divergence("kl_div", log_probabilities, target, false)
}

/// [`kl_div`] for a target of log-probabilities, as a teacher's `log_softmax` gives.
pub fn kl_div_with_log_target(log_probabilities: &Tensor, target: &Tensor) -> Result<Tensor> {
    divergence("kl_div_with_log_target", log_probabilities, target, true)
}

fn divergence(
    name: &'static str,
    input: &Tensor,
    target: &Tensor,
    has_log_target: bool,
) -> Result<Tensor> {
    if input.rank() < 2 {
        bail!("{name}: input {:?} needs an axis of samples before its classes", input.dims())
    }
    mean_of(name, input, target, |input, target| {
        let terms = driver::run(name, Divergence { has_log_target }, [input, target])?;
        ops::sum(&ops::flatten_from(&terms, 1)?, 1)
    })
}

fn mean_of(
    name: &str,
    input: &Tensor,
    target: &Tensor,
    loss: impl Fn(&Tensor, &Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let wide = widened(input.dtype());
    if input.dims() != target.dims() || !wide.is_float() || widened(target.dtype()) != wide {
        bail!(
            "{name}: input {:?} of {:?} and target {:?} of {:?} must have one shape and one float type",
            input.dims(),
            input.dtype(),
            target.dims(),
            target.dtype()
        )
    }
    let mean = || ops::mean_all(&loss(&widen(&operand(input))?, &widen(&operand(target))?)?);
    precision::full(mean)?.to_dtype(precision::scalar_dtype(input))
}
