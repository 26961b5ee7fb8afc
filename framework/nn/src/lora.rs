//! Low-rank adaptation: training a small correction to a frozen linear layer.
//!
//! ```
//! use candle_lightning_nn::{self as nn, LoraConfig, Module, ModuleT, candle::*};
//!
//! let layer = nn::ParamStore::new(0).build(|vb| nn::lora(nn::linear(16, 16, vb.clone())?, LoraConfig::new(4), vb))?;
//! let x = nn::Rng::new(0).randn((2, 16), &Device::Cpu)?;
//! // The correction starts at zero.
//! assert_eq!(layer.forward_t(&x, true)?.to_vec2::<f32>()?, layer.base().forward(&x)?.to_vec2::<f32>()?);
//! # Ok::<(), Error>(())
//! ```

use std::collections::{BTreeMap, BTreeSet};

use candle_core::{Module, ModuleT, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use serde::{Deserialize, Serialize};

use crate::linear::Linear;
use crate::ops::{self, Dropout};
use crate::params::{ParamStore, buffer};
use crate::{context, graph, init, precision};

const DOWN: &str = "lora_A";
const UP: &str = "lora_B";
const SCALE: &str = "lora_scale";

/// The pattern of the adapters' parameters, for an optimizer that trains only those.
pub const PARAMETERS: &str = "*lora_?";

/// The size and strength of an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LoraConfig {
    /// Of the correction; 0 leaves the layer as it is.
    pub rank: usize,
    /// The correction is multiplied by `alpha / rank`.
    pub alpha: f64,
    /// Of the correction's input.
    pub dropout: f32,
}

impl Default for LoraConfig {
    fn default() -> Self {
        Self::new(0)
    }
}

impl LoraConfig {
    /// With an alpha of 16 and no dropout.
    pub fn new(rank: usize) -> Self {
        Self { rank, alpha: 16., dropout: 0. }
    }
}

/// `base(x) + alpha / rank · B(A(dropout(x)))`. Freezing `base` is up to the optimizer.
#[derive(Clone, Debug)]
pub struct Lora {
    base: Linear,
    adapter: Option<Adapter>,
}

#[derive(Clone, Debug)]
struct Adapter {
    dropout: Dropout,
    down: Linear,
    up: Linear,
    scale: f64,
}

/// Adapts `base`. `vb` must be the one that `base` was made from, so that [`merge`] finds its weight.
pub fn lora(base: Linear, config: LoraConfig, vb: VarBuilder) -> Result<Lora> {
    let LoraConfig { rank, alpha, dropout } = config;
    let (inputs, outputs) = base.features()?;
    if rank == 0 {
        if config != LoraConfig::default() {
            bail!("lora: an alpha or a dropout needs a rank above 0")
        }
        return Ok(Lora { base, adapter: None });
    }
    if rank >= inputs.min(outputs) || !(alpha.is_finite() && alpha > 0.) {
        bail!(
            "lora: {} has {inputs} inputs and {outputs} outputs; the rank must be below both and alpha positive, got {rank} and {alpha}",
            vb.prefix()
        )
    }
    // The factors are stored the way round that the weight is.
    let factor = |inputs, outputs, name, init| match base.is_transposed() {
        true => vb
            .get_with_hints((inputs, outputs), name, init)
            .map(|weight| Linear::transposed(weight, None)),
        false => {
            vb.get_with_hints((outputs, inputs), name, init).map(|weight| Linear::new(weight, None))
        }
    };
    let down = factor(inputs, rank, DOWN, init::fan_in_uniform(inputs))?;
    let up = factor(rank, outputs, UP, init::ZERO)?;
    let scale = alpha / rank as f64;
    let saved = crate::data::to_f64(&buffer(&vb, 1, SCALE, Init::Const(scale))?.detach())?[0];
    if (saved / scale - 1.).abs() > 1e-2 {
        bail!(
            "lora: the adapter of {} was trained with an alpha of {}, not {alpha}",
            vb.prefix(),
            saved * rank as f64
        )
    }
    Ok(Lora { base, adapter: Some(Adapter { dropout: Dropout::new(dropout), down, up, scale }) })
}

impl Lora {
    /// The layer without its correction.
    pub fn base(&self) -> &Linear {
        &self.base
    }
}

impl ModuleT for Lora {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let y = self.base.forward(x)?;
        let Some(Adapter { dropout, down, up, scale }) = &self.adapter else { return Ok(y) };
        ops::add(&y, &(dropout.forward(x, train)?.apply(down)? * *scale)?.apply(up)?)
    }
}

/// Whether this is the name of one of an adapter's tensors, which published weights do not have.
pub fn is_adapter(name: &str) -> bool {
    matches!(name.rsplit('.').next(), Some(DOWN | UP | SCALE))
}

/// The prefixes of the adapted layers whose weight is not theirs alone, as with a head that is tied to
/// the embedding. Merging would change its other uses too. Call it right after building one replica.
#[doc(hidden)]
pub fn unmergeable_layers(store: &ParamStore) -> BTreeSet<String> {
    // The store and the adapted layer.
    const SOLE_USE: usize = 2;
    let parameters = store.parameters();
    let by_name: BTreeMap<_, _> = parameters.iter().map(|one| (one.name(), one.tensor())).collect();
    let is_unmergeable = |layer: &&str| match by_name.get(format!("{layer}weight").as_str()) {
        Some(weight) => graph::holders(weight) > SOLE_USE,
        None => true,
    };
    let layers =
        by_name.keys().filter(|name| is_adapter(name)).filter_map(|name| name.strip_suffix(DOWN));
    layers.filter(is_unmergeable).map(String::from).collect()
}

/// Adds each adapter among `tensors` to its layer's weight, and removes it.
pub fn merge(tensors: &mut BTreeMap<String, Tensor>) -> Result<()> {
    merge_except(tensors, &BTreeSet::new())
}

/// [`merge`] that leaves the adapters of these [layers](unmergeable_layers) as they are.
#[doc(hidden)]
pub fn merge_except(
    tensors: &mut BTreeMap<String, Tensor>,
    unmerged: &BTreeSet<String>,
) -> Result<()> {
    let adapted = tensors.keys().filter(|name| is_adapter(name));
    let layers: Vec<_> =
        adapted.filter_map(|name| name.strip_suffix(SCALE).map(String::from)).collect();
    for layer in layers.into_iter().filter(|layer| !unmerged.contains(layer)) {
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
        // The rank is below both of the weight's sizes, so only one order fits.
        let (left, right) = if up.dim(0)? == weight.dim(0)? { (up, down) } else { (down, up) };
        let correction = context::no_grad(|| {
            precision::full(|| ops::matmul(&left.broadcast_mul(&scale)?, &right))
        })?;
        tensors.insert(format!("{layer}weight"), (weight + correction)?);
    }
    Ok(())
}
