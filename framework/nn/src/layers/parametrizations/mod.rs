//! Layers whose weight is computed from their parameters, which have the names of PyTorch's
//! `torch.nn.utils.parametrizations`.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let store = nn::ParamStore::new(0);
//! let layer = store.build(|vb| nn::spectral_norm(Default::default(), vb.pp("fc"), |vb| nn::linear(4, 2, vb)))?;
//! assert_eq!(store.parameters()[0].name(), "fc.parametrizations.weight.original");
//! let x = Tensor::ones((3, 4), DType::F32, &Device::Cpu)?;
//! assert_eq!(x.apply_t(&layer, true)?.dims(), [3, 2]);
//! # Ok::<(), Error>(())
//! ```

mod spectral_norm;
#[cfg(test)]
mod tests;
mod weight_norm;

use std::sync::OnceLock;

use candle_core::{DType, Device, Module, Result, Shape, Tensor, bail};
use candle_nn::var_builder::SimpleBackend;
use candle_nn::{Init, VarBuilder};

use crate::params::Request;

pub use spectral_norm::{SpectralNorm, SpectralNormConfig, spectral_norm};
pub use weight_norm::{WeightNorm, weight_norm};

/// What the names of the tensors that make a weight start with, after the layer's own.
const PREFIX: &str = "parametrizations.weight";

/// A layer that can run with another weight: a linear layer or a convolution.
pub trait HasWeight: Module + Sized {
    /// This layer with `weight` in place of its own.
    fn with_weight(&self, weight: Tensor) -> Result<Self>;

    /// The axis of the weight that has the outputs.
    fn output_axis(&self) -> usize;
}

/// Has `build` make a layer from `vb`, but with its `weight` stored as `original`. Returns both.
fn build_renamed<L: HasWeight>(
    name: &str,
    original: &str,
    vb: &VarBuilder,
    build: impl FnOnce(VarBuilder) -> Result<L>,
) -> Result<(L, Tensor)> {
    let prefix = vb.prefix();
    let found = OnceLock::new();
    let backend = Renaming {
        root: vb.root(),
        asked_as: if prefix.is_empty() { "weight".into() } else { format!("{prefix}.weight") },
        stored_as: vb.pp(PREFIX).pp(original).prefix(),
        found: &found,
    };
    let renamed = VarBuilder::from_backend(Box::new(backend), vb.dtype(), vb.device().clone());
    let layer = build(if prefix.is_empty() { renamed } else { renamed.pp(&prefix) })?;
    let Some(weight) = found.get() else {
        bail!(
            "{name}: the layer at {prefix:?} did not get a tensor called weight; build it from the VarBuilder that \
             the closure is given, without a further prefix"
        )
    };
    Ok((layer.with_weight(weight.clone())?, weight.clone()))
}

/// Passes requests on, and one of them under another name.
struct Renaming<'a> {
    root: VarBuilder<'a>,
    asked_as: String,
    stored_as: String,
    found: &'a OnceLock<Tensor>,
}

impl Renaming<'_> {
    fn pass_on(&self, name: &str, get: impl FnOnce(&str) -> Result<Tensor>) -> Result<Tensor> {
        if name != self.asked_as {
            return get(name);
        }
        // As a linear layer's weight it could be quantized, which only that layer can read.
        let weight = Request::Other.make(|| get(&self.stored_as))?;
        Ok(self.found.get_or_init(|| weight).clone())
    }
}

impl SimpleBackend for Renaming<'_> {
    fn get(
        &self,
        shape: Shape,
        name: &str,
        init: Init,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        let root = self.root.clone().set_device(device.clone());
        self.pass_on(name, |name| root.get_with_hints_dtype(shape, name, init, dtype))
    }

    fn get_unchecked(&self, name: &str, dtype: DType, device: &Device) -> Result<Tensor> {
        let root = self.root.clone().set_device(device.clone());
        self.pass_on(name, |name| root.get_unchecked_dtype(name, dtype))
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.root.contains_tensor(if name == self.asked_as { &self.stored_as } else { name })
    }
}
