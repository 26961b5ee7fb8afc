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

mod affine;
mod narrow;
pub(crate) mod rows;

use std::sync::Arc;

use affine::{Activated, Affine};
use candle_core::{D, DType, Module, Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use narrow::NarrowAffine;
use rows::TrainedRows;

use crate::kernels::pointwise::Function;
use crate::narrow::{is_quantized, shape_of};
use crate::params::{Layout, Request, buffer};
use crate::targets::{self, Additions, LoraConfig};
use crate::ties::{self, UseFlag};
use crate::{context, frozen, init, op, ops};

pub(crate) const LORA_DOWN: &str = "lora_A";
pub(crate) const LORA_UP: &str = "lora_B";
pub(crate) const LORA_SCALE: &str = "lora_scale";

/// `y = x · weightᵀ + bias` over the last axis of an input of any rank.
#[derive(Clone, Debug)]
pub struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
    is_transposed: bool,
    adapter: Option<Arc<Adapter>>,
    trained_rows: Option<Arc<TrainedRows>>,
    applied: UseFlag,
    /// Whether the model has had the weight in hand, and so may use it elsewhere.
    exposed: UseFlag,
}

/// A low-rank correction: `scale · up(down(dropout(x)))`.
#[derive(Debug)]
pub(crate) struct Adapter {
    dropout: f32,
    down: Linear,
    up: Linear,
    scale: f64,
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

    /// The numbers of inputs and of outputs.
    pub(crate) fn features(&self) -> Result<(usize, usize)> {
        let (rows, cols) = shape_of(&self.weight).dims2()?;
        Ok(if self.is_transposed { (rows, cols) } else { (cols, rows) })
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

    /// Whether the weight is a constant that must be widened for the input `x`.
    fn is_narrow_for(&self, x: &Tensor) -> bool {
        let dtype = self.weight.dtype();
        let is_half = matches!(dtype, DType::BF16 | DType::F16);
        is_quantized(&self.weight) || (is_half && dtype != x.dtype() && !self.weight.track_op())
    }

    /// This layer and then `function`, which on CUDA adds the bias in the same pass.
    pub(crate) fn activated(&self, x: &Tensor, function: Function) -> Result<Tensor> {
        if self.adapter.is_some() || self.trained_rows.is_some() || self.is_narrow_for(x) {
            return op::run("linear", &function, [&self.forward(x)?]);
        }
        let activated = Activated { affine: self.plan(x)?, function };
        op::run("linear", &activated, [x, &self.weight].into_iter().chain(self.bias()))
    }

    fn plan(&self, x: &Tensor) -> Result<Affine> {
        self.applied.note();
        let (Some((&inputs, leading)), Ok((weight_inputs, outputs))) =
            (x.dims().split_last(), self.features())
        else {
            bail!("linear: cannot apply weight {:?} to input {:?}", self.weight.dims(), x.dims())
        };
        if inputs != weight_inputs {
            bail!(
                "linear: input {:?} has {inputs} features but weight {:?} takes {weight_inputs}",
                x.dims(),
                self.weight.dims()
            )
        }
        op::check_vector("linear", "bias", self.bias(), outputs, x.dims())?;
        let shape = [leading, &[outputs]].concat();
        crate::memory::check_result("linear", &shape, x)?;
        Ok(Affine {
            rows: leading.iter().product(),
            inputs,
            outputs,
            is_transposed: self.is_transposed,
            shape,
        })
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let affine = self.plan(x)?;
        let mut y = if !self.is_narrow_for(x) {
            op::run("linear", &affine, [x, &self.weight].into_iter().chain(self.bias()))?
        } else if self.weight.device().same_device(x.device()) {
            let affine = NarrowAffine { affine, weight: self.weight.contiguous()? };
            op::run("linear", &affine, [x].into_iter().chain(self.bias()))?
        } else {
            bail!("linear: input {:?} and its weight are on different devices", x.dims())
        };
        if let Some(rows) = &self.trained_rows {
            let change = x.apply(&Self::owning(rows.difference(&self.weight)?, None))?;
            y = y.index_add(&rows.ids, &change.to_dtype(y.dtype())?, D::Minus1)?;
        }
        match &self.adapter {
            Some(adapter) => adapter.correct(&y, x, context::is_training_step()),
            None => Ok(y),
        }
    }
}

impl Adapter {
    /// One for `base`, which was made from `vb`.
    pub fn new(base: &Linear, config: LoraConfig, vb: &VarBuilder) -> Result<Self> {
        base.exposed.clone().would_tie(&base.weight);
        let layout = if base.is_transposed { Layout::Transposed } else { Layout::Linear };
        Self::with_layout(layout, base.features()?, config, vb)
    }

    /// One for a layer with these numbers of inputs and outputs.
    pub fn with_layout(
        layout: Layout,
        (inputs, outputs): (usize, usize),
        config: LoraConfig,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let LoraConfig { rank, alpha, dropout } = config;
        if !(alpha.is_finite() && alpha > 0.) {
            bail!("lora: alpha must be positive, got {alpha}")
        }
        let factor = |inputs, outputs, name, init| {
            let is_transposed = layout.is_transposed();
            let shape = if is_transposed { (inputs, outputs) } else { (outputs, inputs) };
            let weight = frozen::except(|| {
                Request::Factor(layout).make(|| vb.get_with_hints(shape, name, init))
            });
            weight.map(|weight| Linear { is_transposed, ..Linear::new(weight, None) })
        };
        // As in PEFT.
        let (down_init, up_init) = match layout {
            Layout::Embedding => (init::ZERO, Init::Randn { mean: 0., stdev: 1. }),
            _ => (init::fan_in_uniform(inputs), init::ZERO),
        };
        let down = factor(inputs, rank, LORA_DOWN, down_init)?;
        let up = factor(rank, outputs, LORA_UP, up_init)?;
        let scale = alpha / rank as f64;
        let saved = buffer(vb, 1, LORA_SCALE, Init::Const(scale))?;
        let saved = crate::data::to_f64(&saved.detach())?[0];
        if (saved / scale - 1.).abs() > 1e-2 {
            bail!(
                "lora: the adapter of {} was trained with an alpha of {}, not {alpha}",
                vb.prefix(),
                saved * rank as f64
            )
        }
        Ok(Self { dropout, down, up, scale })
    }

    /// Adds the correction for the input `x` to the base's result `y`.
    pub fn correct(&self, y: &Tensor, x: &Tensor, train: bool) -> Result<Tensor> {
        let x = ops::dropout(x, if train { self.dropout } else { 0. })?;
        self.add_lifted(y, x.apply(&self.down)?)
    }

    /// The first factor, which for an embedding is a table too.
    pub fn down_weight(&self) -> &Tensor {
        &self.down.weight
    }

    /// [`Self::correct`] for an input that the first factor has been applied to.
    pub fn add_lifted(&self, y: &Tensor, low: Tensor) -> Result<Tensor> {
        ops::add(y, &(low * self.scale)?.apply(&self.up)?)
    }

    /// An embedding's, for the head that uses its table the other way round.
    fn reversed(&self) -> Self {
        let plain = |factor: &Linear| Linear::new(factor.weight.clone(), None);
        Self { down: plain(&self.up), up: plain(&self.down), ..*self }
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
    let Additions { adapter, trained_rows, .. } = targets::additions_for(vb.prefix());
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
