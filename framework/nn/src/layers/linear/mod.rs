//! The linear layer.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let layer = nn::ParamStore::new(0).build(|vb| nn::linear(4, 2, vb))?;
//! let x = Tensor::ones((3, 5, 4), DType::F32, &Device::Cpu)?;
//! assert_eq!(x.apply(&layer)?.dims(), [3, 5, 2]);
//! # Ok::<(), Error>(())
//! ```

pub(crate) mod adapter;
pub(crate) mod rows;

use std::sync::Arc;

use candle_core::{D, Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};

use self::adapter::Adapter;
use self::rows::TrainedRows;
use super::parametrizations::HasWeight;
use crate::backend::cuda;
use crate::ops;
use crate::ops::activation::{self, Pointwise};
use crate::ops::linear::Affine;
use crate::params::adapters::{self, Additions};
use crate::params::ties::{self, UseFlag};
use crate::params::{Request, init};
use crate::runtime::{context, precision};

/// `y = x · weightᵀ + bias` over the last axis of an input of any rank.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    is_transposed: bool,
    adapter: Option<Arc<Adapter>>,
    trained_rows: Option<Arc<TrainedRows>>,
    /// Whether it or a clone has run, which would pass over an adapter that only another clone has.
    applied: UseFlag,
    /// Whether the model has had the weight in hand, and so may use it elsewhere.
    exposed: UseFlag,
}

impl Linear {
    /// A layer with a weight of (outputs, inputs) and a bias of (outputs). The caller may have kept a clone of
    /// the weight, so an adapter of this layer is never merged.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        let layer = Self::owning(weight, bias);
        layer.exposed.note();
        layer
    }

    /// A layer of a weight that nothing else has.
    fn owning(weight: Tensor, bias: Option<Tensor>) -> Self {
        let (applied, exposed) = Default::default();
        Self {
            weight,
            bias,
            is_transposed: false,
            adapter: None,
            trained_rows: None,
            applied,
            exposed,
        }
    }

    /// The output layer that has an embedding's `table`, and what is trained of that.
    pub(crate) fn tied(
        table: Tensor,
        bias: Option<Tensor>,
        adapter: Option<&Adapter>,
        trained_rows: Option<Arc<TrainedRows>>,
    ) -> Self {
        let adapter = adapter.map(|adapter| Arc::new(adapter.reversed()));
        Self { adapter, trained_rows, ..Self::new(table, bias) }
    }

    /// A layer with a weight of (inputs, outputs), as GPT-2 stores them.
    pub fn transposed(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self { is_transposed: true, ..Self::new(weight, bias) }
    }

    pub(crate) fn affine(&self) -> Affine<'_> {
        Affine { weight: &self.weight, bias: self.bias(), is_transposed: self.is_transposed }
    }

    /// The weight, as it is stored and without any adapter. Asking for it while the model is built or in a training
    /// step counts as tying it to something else, so an adapter of this layer is then never merged.
    pub fn weight(&self) -> &Tensor {
        ties::note_handle(&self.weight);
        self.note_exposure();
        &self.weight
    }

    /// Hooks may look at a weight, and `no_grad` at a teacher, without making it part of the trained model.
    pub(crate) fn note_exposure(&self) {
        if context::is_training_step() {
            self.exposed.note();
        }
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// This layer as the base of an adapter, which its clones do not have.
    pub(crate) fn apart_from_clones(mut self) -> Self {
        std::mem::take(&mut self.applied).would_tie(&self.weight);
        self
    }

    /// All that its result depends on besides the input.
    pub(crate) fn tensors(&self) -> Vec<&Tensor> {
        let factors = self.adapter.iter().flat_map(|one| [&one.down.weight, &one.up.weight]);
        let rows = self.trained_rows.iter().map(|rows| &rows.values);
        [&self.weight].into_iter().chain(self.bias()).chain(factors).chain(rows).collect()
    }

    /// Whether its result is that of its weight and its bias alone.
    pub(crate) fn is_plain(&self) -> bool {
        self.adapter.is_none() && self.trained_rows.is_none()
    }

    /// Its result for a matrix, with `padding` columns of zeros after it. Only a [plain](Self::is_plain) layer can have any.
    pub(crate) fn padded(&self, x: &Tensor, padding: usize) -> Result<Tensor> {
        if padding == 0 {
            return self.forward(x);
        }
        self.applied.note();
        self.affine().apply_padded(x, padding)
    }

    /// `residual + self.forward(x)`. A GPU adds the residual in the pass that adds the bias.
    pub fn forward_residual(&self, x: &Tensor, residual: &Tensor) -> Result<Tensor> {
        let (_, outputs) = self.affine().features()?;
        let leading = x.dims().split_last().map(|(_, leading)| (&outputs, leading));
        // That pass is in the type of the product, which must not have fewer bits than the residual.
        let keeps_its_bits = residual.dtype() == x.dtype()
            && (precision::current().is_none() || precision::half_activations() == Some(x.dtype()));
        let is_fused = cuda::takes(x)
            && self.is_plain()
            && self.bias.is_some()
            && keeps_its_bits
            && residual.dims().split_last() == leading;
        if !is_fused {
            return ops::add(residual, &self.forward(x)?);
        }
        self.applied.note();
        self.affine().apply_with_residual(x, residual)
    }

    /// This layer and then `function`, as one op where nothing comes between them.
    pub(crate) fn activated(&self, x: &Tensor, function: Pointwise) -> Result<Tensor> {
        // The one op keeps `x`, which a frozen layer otherwise frees.
        if !self.is_plain() || self.affine().is_narrow_for(x) {
            return activation::apply("linear", function, &self.forward(x)?);
        }
        self.applied.note();
        self.affine().apply(x, Some(function))
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.applied.note();
        let adapter = self.adapter.as_deref().map_or(Ok(None), Adapter::in_effect)?;
        let trained_rows = self.trained_rows.as_deref().map_or(Ok(None), TrainedRows::in_effect)?;
        if let Some(adapter) = adapter.as_ref().filter(|_| cuda::takes(x) && trained_rows.is_none())
        {
            return adapter.beside(self.affine(), x, context::is_training_step());
        }
        let mut y = self.affine().apply(x, None)?;
        if let Some(rows) = trained_rows {
            let change = x.apply(&Self::owning(rows.difference(&self.weight)?, None))?;
            y = y.index_add(&rows.ids, &change.to_dtype(y.dtype())?, D::Minus1)?;
        }
        match adapter {
            Some(adapter) => adapter.correct(&y, x, context::is_training_step()),
            None => Ok(y),
        }
    }
}

impl HasWeight for Linear {
    fn with_weight(&self, weight: Tensor) -> Result<Self> {
        if !self.is_plain() {
            bail!(
                "lora: the layer with a weight of {:?} computes that weight, so no adapter could be merged into it; \
                 leave it out of the adapters",
                weight.dims()
            )
        }
        Ok(Self { weight, ..self.clone() })
    }

    fn output_axis(&self) -> usize {
        self.is_transposed.into()
    }
}

/// The options of [`linear_with`].
#[derive(Clone, Copy, Debug)]
pub struct LinearConfig {
    /// Whether there is a bias.
    pub bias: bool,
    /// Whether the weight is stored as (inputs, outputs).
    pub is_transposed: bool,
    /// Of the weight; a bias then starts at zero. By default both start as in PyTorch.
    pub init: Option<Init>,
}

impl Default for LinearConfig {
    fn default() -> Self {
        Self { bias: true, is_transposed: false, init: None }
    }
}

/// A linear layer with options.
pub fn linear_with(
    in_dim: usize,
    out_dim: usize,
    config: LinearConfig,
    vb: VarBuilder,
) -> Result<Linear> {
    let LinearConfig { bias, is_transposed, init } = config;
    let shape = if is_transposed { (in_dim, out_dim) } else { (out_dim, in_dim) };
    let weight_init = init.unwrap_or(init::fan_in_uniform(in_dim));
    let bias_init = if init.is_some() { init::ZERO } else { weight_init };
    let weight = Request::LinearWeight.make(|| vb.get_with_hints(shape, "weight", weight_init))?;
    let get_bias = || Request::LinearPart.make(|| vb.get_with_hints(out_dim, "bias", bias_init));
    let bias = bias.then(get_bias).transpose()?;
    let mut layer = Linear { is_transposed, ..Linear::owning(weight, bias) };
    let Additions { adapter, trained_rows, .. } = adapters::additions_for(vb.prefix());
    if let Some(config) = adapter {
        layer.adapter = Some(Arc::new(Adapter::new(&layer, config, &vb)?));
    }
    if let Some(ids) = trained_rows {
        if is_transposed {
            bail!("lora: {} is transposed, and so has no row for each token", vb.prefix())
        }
        layer.exposed.clone().would_tie(&layer.weight);
        layer.trained_rows = Some(Arc::new(TrainedRows::new(&layer.weight, &ids, &vb)?));
    }
    Ok(layer)
}

/// A linear layer with a bias.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// A linear layer without a bias.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// A linear layer, with a bias if `bias` is set.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder) -> Result<Linear> {
    linear_with(in_dim, out_dim, LinearConfig { bias, ..Default::default() }, vb)
}

/// A linear layer with a bias and a weight of (inputs, outputs): `Conv1D` in `transformers`.
pub fn linear_transposed(in_dim: usize, out_dim: usize, vb: VarBuilder) -> Result<Linear> {
    linear_with(in_dim, out_dim, LinearConfig { is_transposed: true, ..Default::default() }, vb)
}
