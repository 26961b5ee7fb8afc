//! Low-rank adaptation: training a small correction to a frozen linear layer.
//!
//! [`Adapters`] adapts the layers of any model by their names, and [`lora`] adapts one layer by hand.
//!
//! ```
//! use candle_lightning_nn::{self as nn, LoraConfig};
//!
//! let model = |vb: nn::VarBuilder| -> nn::candle::Result<_> {
//!     Ok(nn::seq().add(nn::linear(16, 16, vb.pp("query"))?).add(nn::linear(16, 2, vb.pp("head"))?))
//! };
//! let store = nn::ParamStore::new(0);
//! store.build(|vb| LoraConfig::new(4).on(["query"]).add_to(|| model(vb)))?;
//! assert_eq!(store.parameters()[2].name(), "query.lora_A");
//! # Ok::<(), nn::candle::Error>(())
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use candle_core::{DType, Module, ModuleT, Result, Tensor, bail};
use candle_nn::VarBuilder;

pub use crate::linear::targets::{Adapters, LoraConfig};
use crate::linear::{Adapter, LORA_DOWN as DOWN, LORA_SCALE as SCALE, LORA_UP as UP, Linear};
use crate::params::ParamStore;
use crate::{context, narrow, ops, precision};

/// The pattern of the adapters' parameters, for an optimizer that trains only those.
pub const PARAMETERS: &str = "*lora_?";

/// `base(x) + alpha / rank · B(A(dropout(x)))`. Freezing `base` is up to the optimizer.
#[derive(Clone, Debug)]
pub struct Lora {
    base: Linear,
    adapter: Option<Arc<Adapter>>,
}

/// Adapts `base`. `vb` must be the one that `base` was made from, so that [`merge`] finds its weight.
pub fn lora(base: Linear, config: LoraConfig, vb: VarBuilder) -> Result<Lora> {
    let adapter = config.is_on()?.then(|| Adapter::new(&base, config, &vb)).transpose()?;
    Ok(Lora { base: base.apart_from_clones(), adapter: adapter.map(Arc::new) })
}

impl Lora {
    /// The layer without its correction. Asking for it in a training step, outside `no_grad`, counts as a tie.
    pub fn base(&self) -> &Linear {
        self.base.note_exposure();
        &self.base
    }
}

impl ModuleT for Lora {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let y = self.base.forward(x)?;
        match &self.adapter {
            Some(adapter) => adapter.correct(&y, x, train),
            None => Ok(y),
        }
    }
}

/// Whether this is the name of one of an adapter's tensors, which published weights do not have.
pub fn is_adapter(name: &str) -> bool {
    matches!(name.rsplit('.').next(), Some(DOWN | UP | SCALE))
}

/// The prefixes of the adapted layers whose weight is not theirs alone, as with a head that is tied to
/// the embedding. Merging would change its other uses too. Running the model may show further ones.
#[doc(hidden)]
pub fn unmergeable_layers(store: &ParamStore) -> BTreeSet<String> {
    let names = store.named_tensors().into_iter().map(|(name, _)| name);
    let layers = names
        .filter(|name| is_adapter(name))
        .filter_map(|name| name.strip_suffix(DOWN).map(String::from));
    layers.filter(|layer| !store.has_sole_use(&format!("{layer}weight"))).collect()
}

/// Adds each adapter among `tensors` to its layer's weight, and removes it.
pub fn merge(tensors: &mut BTreeMap<String, Tensor>) -> Result<()> {
    for layer in adapted_layers(tensors) {
        merge_layer(tensors, &layer)?;
    }
    Ok(())
}

/// The prefixes of the layers that have an adapter among `tensors`.
#[doc(hidden)]
pub fn adapted_layers(tensors: &BTreeMap<String, Tensor>) -> Vec<String> {
    let adapted = tensors.keys().filter(|name| is_adapter(name));
    adapted.filter_map(|name| name.strip_suffix(SCALE).map(String::from)).collect()
}

/// [`merge`] for the layer with this prefix.
#[doc(hidden)]
pub fn merge_layer(tensors: &mut BTreeMap<String, Tensor>, layer: &str) -> Result<()> {
    let mut take = |name| match tensors.remove(&format!("{layer}{name}")) {
        Some(tensor) => Ok(tensor),
        None => bail!(
            "lora: there is {layer}{SCALE} but no {layer}{name}; give `lora` the VarBuilder of its layer"
        ),
    };
    let weight = take("weight")?;
    let down = take(DOWN)?;
    let up = take(UP)?;
    let scale = take(SCALE)?;
    let wide = if down.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let weight = narrow::values_of(&weight, wide)?.to_device(down.device())?;
    // The rank is below both of the weight's sizes, so only one order fits.
    let (left, right) = if up.dim(0)? == weight.dim(0)? { (up, down) } else { (down, up) };
    let dtype = left.dtype();
    let correction =
        context::no_grad(|| precision::full(|| ops::matmul(&left.broadcast_mul(&scale)?, &right)))?;
    let merged = (weight + correction.to_dtype(wide)?)?.to_dtype(dtype)?;
    tensors.insert(format!("{layer}weight"), merged);
    Ok(())
}
