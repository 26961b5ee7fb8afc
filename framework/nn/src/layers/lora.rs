//! A layer with an adapter, and merging adapters into their weights.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use candle_core::{DType, Module, ModuleT, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::linear::Linear;
use super::linear::adapter::{Adapter, DOWN, SCALE, UP};
use super::linear::rows::{IDS, ROWS, ids_in};
use crate::backend::formats;
use crate::ops;
use crate::params::adapters::LoraConfig;
use crate::params::{Layout, ParamStore};
use crate::runtime::{context, precision};

/// The pattern of the adapters' parameters and of any trained rows, for an optimizer that trains only those.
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
        match self.adapter.as_deref().map_or(Ok(None), Adapter::in_effect)? {
            Some(adapter) => adapter.correct(&y, x, train),
            None => Ok(y),
        }
    }
}

/// Runs `f` as if no layer had an adapter or trained rows: PEFT's `disable_adapter`. Layers that train in full stay as they are.
pub fn without_adapters<R>(f: impl FnOnce() -> R) -> R {
    with_adapters(Arc::default(), f)
}

/// Runs `f` with other values for the adapters and the trained rows, such as those that a run started from. The `tensors`
/// are on the model's device, under the names of the parameters. A layer that they lack runs without its own.
pub fn with_adapters<R>(tensors: Arc<BTreeMap<String, Tensor>>, f: impl FnOnce() -> R) -> R {
    context::with_other_adapters(Some(tensors), f)
}

/// Whether this is the name of one of an adapter's tensors, which published weights do not have.
pub fn is_adapter(name: &str) -> bool {
    matches!(name.rsplit('.').next(), Some(DOWN | UP | SCALE | ROWS | IDS))
}

/// The prefix of the layer, if `name` is that of the one tensor by which an adapter or trained rows are known.
fn layer_of(name: &str) -> Option<&str> {
    name.strip_suffix(SCALE).or(name.strip_suffix(IDS)).filter(|_| is_adapter(name))
}

/// The layouts of the layers that have an adapter, by their prefixes.
pub fn layouts(store: &ParamStore) -> BTreeMap<String, Layout> {
    let parameters = store.parameters().into_iter();
    parameters
        .filter_map(|one| Some((one.name().strip_suffix(DOWN)?.into(), one.layout()?)))
        .collect()
}

/// The prefixes of the adapted layers whose weight is not theirs alone, as with a head that is tied to
/// the embedding. Merging would change its other uses too. Running the model may show further ones.
pub fn unmergeable_layers(store: &ParamStore) -> BTreeSet<String> {
    let names = store.named_tensors().into_iter().map(|(name, _)| name);
    let layers = names.filter_map(|name| layer_of(&name).map(String::from));
    layers.filter(|layer| !store.has_sole_use(&format!("{layer}weight"))).collect()
}

/// Adds each adapter among `tensors` to its layer's weight, puts any trained rows in their places, and removes them.
///
/// It fails for a square weight whose side is the rank, since the tensors do not show which way round that is. An
/// export knows it from the model.
pub fn merge(tensors: &mut BTreeMap<String, Tensor>) -> Result<()> {
    for layer in adapted_layers(tensors) {
        merge_layer(tensors, &layer, None)?;
    }
    Ok(())
}

/// The prefixes of the layers that have an adapter or trained rows among `tensors`.
pub fn adapted_layers<T>(tensors: &BTreeMap<String, T>) -> Vec<String> {
    tensors.keys().filter_map(|name| layer_of(name).map(String::from)).collect()
}

/// [`merge`] for the layer with this prefix.
pub fn merge_layer(
    tensors: &mut BTreeMap<String, Tensor>,
    layer: &str,
    layout: Option<Layout>,
) -> Result<()> {
    let has_rows = tensors.contains_key(&format!("{layer}{IDS}"));
    let mut take = |name| match tensors.remove(&format!("{layer}{name}")) {
        Some(tensor) => Ok(tensor),
        None => bail!(
            "lora: there is an adapter but no {layer}{name}; give `lora` the VarBuilder of its layer"
        ),
    };
    let weight = take("weight")?;
    let merged = if has_rows {
        with_rows(&weight, &ids_in(&take(IDS)?)?, &take(ROWS)?)?
    } else {
        let (down, up) = (take(DOWN)?, take(UP)?);
        let dims = formats::shape_of(&weight).dims2()?;
        let fits = |left: (usize, usize), right: (usize, usize)| {
            (left.0, right.1) == dims && left.1 == right.0
        };
        let (down_dims, up_dims) = (down.dims2()?, up.dims2()?);
        let is_transposed = match (layout, fits(up_dims, down_dims), fits(down_dims, up_dims)) {
            (Some(layout), ..) => layout.is_transposed(),
            (None, true, true) => {
                bail!(
                    "lora: {layer}weight and its factors are all square; export the model to merge them"
                )
            }
            (None, _, is_transposed) => is_transposed,
        };
        let (left, right) = if is_transposed { (down, up) } else { (up, down) };
        with_product(&weight, &left.broadcast_mul(&take(SCALE)?)?, &right)?
    };
    tensors.insert(format!("{layer}weight"), merged);
    Ok(())
}

fn with_product(weight: &Tensor, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    let wide = if left.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
    let weight = formats::values_of(weight, wide)?.to_device(left.device())?;
    let correction = context::no_grad(|| precision::full(|| ops::matmul(left, right)))?;
    (weight + correction.to_dtype(wide)?)?.to_dtype(left.dtype())
}

fn with_rows(weight: &Tensor, ids: &[u32], rows: &Tensor) -> Result<Tensor> {
    // The model may still be using `weight`.
    let merged =
        formats::values_of(&weight.detach(), rows.dtype())?.to_device(rows.device())?.copy()?;
    for (row, &id) in ids.iter().enumerate() {
        merged.slice_set(&rows.detach().narrow(0, row, 1)?, 0, id as usize)?;
    }
    Ok(merged)
}
