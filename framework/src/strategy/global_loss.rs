//! One loss over the features of several micro batches, by gradient caching (Gao et al., 2021).
//!
//! A first pass gives only the features. The loss of all of them is differentiated down to the features.
//! A second pass, with the same random numbers, takes each micro batch's rows of that gradient on to the
//! parameters.

use std::sync::Arc;

use candle_core::{DType, Tensor};

use crate::nn::{device, ops, precision};
use crate::{Error, Result, metrics};

/// How far a second pass's features may lie from the first's, as a share of the largest.
const REPEAT_TOLERANCE: f64 = 1e-2;

/// What a task does if its step gives features.
#[derive(Clone, Default)]
pub(crate) enum Pass {
    /// They are all that there are, so it takes their loss.
    #[default]
    Only,
    /// It returns them.
    First,
    /// It takes on its share of the gradient, unless it is left out.
    Second(Option<Arc<Share>>),
}

/// What a first pass returns.
#[derive(Debug)]
pub(crate) struct Features {
    pub tensors: Vec<Tensor>,
    pub weight: f64,
}

/// A tensor, and the gradient of the loss with respect to it.
pub(crate) struct Term {
    pub tensor: Tensor,
    pub gradient: Tensor,
}

/// One micro batch's part in the gradient of the loss.
pub(crate) struct Share {
    pub loss: Tensor,
    /// The weight of all micro batches over this one's, which undoes the mean that the update takes.
    pub scale: f64,
    /// As the first pass gave them.
    pub features: Vec<Tensor>,
    /// For each of those, unless the loss has none for it.
    pub gradients: Vec<Option<Tensor>>,
    /// The parameters that the loss itself uses. Only one micro batch has them.
    pub parameters: Vec<Term>,
}

/// The loss is computed in at least f32.
pub(super) fn widened(feature: &Tensor) -> Result<Tensor> {
    let is_half = matches!(feature.dtype(), DType::F16 | DType::BF16);
    Ok(if is_half { feature.to_dtype(DType::F32)? } else { feature.clone() })
}

impl Share {
    /// A number with the value of the whole loss, and with this micro batch's share of its gradient.
    pub(super) fn surrogate(&self, features: &[Tensor]) -> Result<Tensor> {
        let device = features[0].device();
        let mut sum = Tensor::zeros((), DType::F32, device)?;
        let of_features = features.iter().zip(&self.gradients);
        let of_features = of_features.filter_map(|(one, gradient)| Some((one, gradient.as_ref()?)));
        let of_parameters = self.parameters.iter().map(|term| (&term.tensor, &term.gradient));
        for (tensor, gradient) in of_features.chain(of_parameters) {
            let product = (widened(tensor)? * device::moved(gradient, tensor.device())?)?;
            let term = precision::full(|| ops::sum_all(&product))?;
            sum = (sum + term.to_dtype(DType::F32)?.to_device(device)?)?;
        }
        let sum = (sum * self.scale)?;
        Ok(((&sum - sum.detach())? + device::moved(&self.loss, device)?)?)
    }

    /// The gradient holds only for the features that it was taken at.
    pub(super) fn check_repeated(&self, features: &[Tensor]) -> Result<()> {
        let largest = |tensor: &Tensor| metrics::scalar("a feature", &tensor.abs()?.max_all()?);
        for (position, (first, second)) in self.features.iter().zip(features).enumerate() {
            if first.elem_count() == 0 {
                continue;
            }
            let first = first.to_dtype(DType::F32)?;
            let second = second.detach().to_dtype(DType::F32)?;
            if first.dims() != second.dims()
                || largest(&(&first - second)?)? > REPEAT_TOLERANCE * largest(&first)?
            {
                return Err(Error::Training(format!(
                    "feature {position} differs between the two passes of a global loss, so the step draws unseeded \
                     random numbers or keeps state outside nn::buffer; use step.rng() and nn::Dropout"
                )));
            }
        }
        Ok(())
    }
}
