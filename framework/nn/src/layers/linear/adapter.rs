//! The adapter of one linear layer or embedding.

use std::borrow::Cow;

use candle_core::{Result, Tensor, bail};
use candle_nn::{Init, VarBuilder};

use super::Linear;
use crate::backend::host;
use crate::ops;
use crate::ops::linear::Affine;
use crate::params::adapters::LoraConfig;
use crate::params::{Layout, Request, buffer, frozen, init};
use crate::runtime::context;

pub(crate) const DOWN: &str = "lora_A";
pub(crate) const UP: &str = "lora_B";
pub(crate) const SCALE: &str = "lora_scale";

/// A low-rank correction: `scale · up(down(dropout(x)))`.
#[derive(Clone, Debug)]
pub(crate) struct Adapter {
    /// Of the parameters that are `down` and `up`.
    names: [String; 2],
    dropout: f32,
    pub(super) down: Linear,
    pub(super) up: Linear,
    scale: f64,
}

impl Adapter {
    /// One for `base`, which was made from `vb`.
    pub fn new(base: &Linear, config: LoraConfig, vb: &VarBuilder) -> Result<Self> {
        base.exposed.clone().would_tie(&base.weight);
        let layout = if base.is_transposed { Layout::Transposed } else { Layout::Linear };
        Self::with_layout(layout, base.affine().features()?, config, vb)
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
        let down = factor(inputs, rank, DOWN, down_init)?;
        let up = factor(rank, outputs, UP, up_init)?;
        let scale = alpha / rank as f64;
        let saved = buffer(vb, 1, SCALE, Init::Const(scale))?;
        let saved = host::to_f64(&saved.detach())?[0];
        if (saved / scale - 1.).abs() > 1e-2 {
            bail!(
                "lora: the adapter of {} was trained with an alpha of {}, not {alpha}",
                vb.prefix(),
                saved * rank as f64
            )
        }
        Ok(Self { names: [DOWN, UP].map(|name| vb.pp(name).prefix()), dropout, down, up, scale })
    }

    /// Itself, unless the model [runs with others](crate::lora::with_adapters) or with none.
    pub fn in_effect(&self) -> Result<Option<Cow<'_, Self>>> {
        let Some(others) = context::other_adapters() else { return Ok(Some(Cow::Borrowed(self))) };
        let [Some(down), Some(up)] = self.names.each_ref().map(|name| others.get(name)) else {
            return Ok(None);
        };
        let replaced = |own: &Linear, other: &Tensor| -> Result<_> {
            let weight =
                if other.dims() == own.weight.dims() { other.clone() } else { other.t()? };
            let weight = weight.to_dtype(own.weight.dtype())?;
            Ok(Linear { is_transposed: own.is_transposed, ..Linear::new(weight, None) })
        };
        let (down, up) = (replaced(&self.down, down)?, replaced(&self.up, up)?);
        Ok(Some(Cow::Owned(Self { down, up, ..self.clone() })))
    }

    /// Adds the correction for the input `x` to the base's result `y`.
    pub fn correct(&self, y: &Tensor, x: &Tensor, train: bool) -> Result<Tensor> {
        self.add_lifted(y, self.lowered(x, train)?)
    }

    /// The corrected result of the `base`, to which the second factor's product adds in place.
    pub fn beside(&self, base: Affine, x: &Tensor, train: bool) -> Result<Tensor> {
        let low = (self.lowered(x, train)? * self.scale)?;
        self.up.applied.note();
        base.apply_with_low_rank(x, &low, self.up.affine())
    }

    fn lowered(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        ops::dropout(x, if train { self.dropout } else { 0. })?.apply(&self.down)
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
    pub(super) fn reversed(&self) -> Self {
        let plain = |factor: &Linear| Linear::new(factor.weight.clone(), None);
        let [down, up] = self.names.clone();
        Self { names: [up, down], down: plain(&self.up), up: plain(&self.down), ..*self }
    }
}
