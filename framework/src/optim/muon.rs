//! Muon: momentum, made orthogonal.

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use super::{
    AdamW, Optimizer, Shard, TensorShard, UpdateStep, WholeTensor, check_decay_rate,
    check_non_negative, check_patterns, matches_name,
};
use crate::nn::internal::device::FusedRule;
use crate::nn::{Parameter, ops};
use crate::{Result, ensure_config, settings};

const MOMENTUM: &str = "momentum_buffer";

settings! {
    /// `torch.optim.Muon` on matrices, and [`AdamW`] on all other parameters, at one rate and decay. Its type
    /// is `muon`.
    ///
    /// PyTorch orthogonalises in bf16 and this in f32, so that every strategy gives the same weights.
    pub struct Muon {
        /// The learning rate.
        lr: f64 = 1e-3,
        /// The decoupled weight decay; 0.1 by default.
        weight_decay: f64 = 0.1,
        /// The decay rate of the matrices' mean gradient; 0.95 by default.
        momentum: f64 = 0.95,
        /// Whether to use Nesterov's momentum, as by default.
        nesterov: bool = true,
        /// The coefficients of the Newton-Schulz polynomial.
        ns_coefficients: (f64, f64, f64) = (3.4445, -4.775, 2.0315),
        /// The Newton-Schulz iterations; 5 by default.
        ns_steps: usize = 5,
        /// The least norm that a matrix is divided by; 1e-7 by default.
        eps: f64 = 1e-7,
        /// How a matrix's rate depends on its shape.
        adjust_lr_fn: AdjustLr = AdjustLr::Original,
        /// [Patterns](super::ParamGroup::named) of the matrices that AdamW takes too. Embeddings and the
        /// output layer usually learn better so.
        adamw_names: Vec<String> = Vec::new(),
        /// AdamW's `betas`; (0.9, 0.999) by default.
        adamw_betas: (f64, f64) = (0.9, 0.999),
        /// AdamW's `eps`; 1e-8 by default.
        adamw_eps: f64 = 1e-8,
    }
}

/// What [`Muon`] multiplies the rate of a matrix by.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AdjustLr {
    /// √max(1, rows / columns).
    Original,
    /// 0.2 · √max(rows, columns), under which a rate that was tuned for AdamW suits Muon too.
    MatchRmsAdamw,
    /// √(rows / columns).
    SpectralUnclamped,
}

impl AdjustLr {
    fn factor(self, rows: f64, columns: f64) -> f64 {
        match self {
            Self::Original => (rows / columns).max(1.).sqrt(),
            Self::MatchRmsAdamw => 0.2 * rows.max(columns).sqrt(),
            Self::SpectralUnclamped => (rows / columns).sqrt(),
        }
    }
}

impl Muon {
    /// The optimizer at this rate.
    pub fn new(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    /// Leaves the matrices that match these `patterns` to AdamW.
    pub fn adamw_for(self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.adamw_names(patterns.into_iter().map(Into::into).collect())
    }

    /// Its rate and decay come with each step.
    fn adamw(&self) -> AdamW {
        AdamW::default().betas(self.adamw_betas).eps(self.adamw_eps)
    }

    /// A matrix with the same singular vectors, and singular values near 1.
    fn orthogonalised(&self, matrix: &Tensor) -> Result<Tensor> {
        // The Gram matrix of the shorter side is the smaller one.
        let is_tall = matrix.dim(0)? > matrix.dim(1)?;
        let wide = if is_tall { matrix.t()?.contiguous()? } else { matrix.clone() };
        let eps = Tensor::new(self.eps as f32, wide.device())?;
        let norm = ops::norm(&wide.flatten_all()?)?.broadcast_maximum(&eps)?;
        let mut x = wide.broadcast_div(&norm)?;
        let (a, b, c) = self.ns_coefficients;
        for _ in 0..self.ns_steps {
            let gram = ops::matmul(&x, &x.t()?)?;
            let polynomial = ((&gram * b)? + (ops::matmul(&gram, &gram)? * c)?)?;
            x = ((&x * a)? + ops::matmul(&polynomial, &x)?)?;
        }
        Ok(if is_tall { x.t()? } else { x })
    }
}

#[typetag::serde(name = "muon")]
impl Optimizer for Muon {
    fn base_lr(&self) -> f64 {
        self.lr
    }

    fn base_weight_decay(&self) -> f64 {
        self.weight_decay
    }

    fn validate(&self) -> Result<()> {
        let (beta1, beta2) = self.adamw_betas;
        check_decay_rate("optimizer.momentum", self.momentum)?;
        check_decay_rate("each of optimizer.adamw_betas", beta1)?;
        check_decay_rate("each of optimizer.adamw_betas", beta2)?;
        check_non_negative("optimizer.eps", self.eps)?;
        check_non_negative("optimizer.adamw_eps", self.adamw_eps)?;
        ensure_config!(
            self.ns_steps < 100,
            "optimizer.ns_steps must be below 100, got {}",
            self.ns_steps
        );
        Ok(())
    }

    fn validate_for(&self, parameters: &[Parameter]) -> Result<()> {
        check_patterns(&self.adamw_names, parameters)
    }

    fn state_names(&self) -> Vec<&'static str> {
        [vec![MOMENTUM], self.adamw().state_names()].concat()
    }

    fn state_names_for(&self, parameter: &Parameter) -> Vec<&'static str> {
        if self.needs_whole(parameter) { vec![MOMENTUM] } else { self.adamw().state_names() }
    }

    fn needs_whole(&self, parameter: &Parameter) -> bool {
        parameter.shape().rank() == 2 && !matches_name(&self.adamw_names, parameter.name())
    }

    fn update_whole(&self, step: &UpdateStep, matrix: &mut WholeTensor) -> Result<()> {
        let towards_gradient =
            |from: &Tensor| (from * self.momentum)? + (&matrix.gradient * (1. - self.momentum))?;
        let mean = towards_gradient(&matrix.state[MOMENTUM])?;
        let direction = if self.nesterov { towards_gradient(&mean)? } else { mean.clone() };
        matrix.state.insert(MOMENTUM.into(), mean);

        let (rows, columns) = matrix.weights.dims2()?;
        let lr = step.lr * self.adjust_lr_fn.factor(rows as f64, columns as f64);
        let decayed = (&matrix.weights * (1. - step.lr * step.weight_decay))?;
        matrix.weights = (decayed - (self.orthogonalised(&direction)? * lr)?)?;
        Ok(())
    }

    fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
        self.adamw().update(step, shard)
    }

    fn update_tensors(
        &self,
        step: &UpdateStep,
        shard: &mut TensorShard,
    ) -> Result<Option<[f64; 2]>> {
        self.adamw().update_tensors(step, shard)
    }

    fn fused_rule(&self, step: &UpdateStep) -> Option<FusedRule> {
        self.adamw().fused_rule(step)
    }

    fn momentum_mut(&mut self) -> Option<&mut f64> {
        Some(&mut self.momentum)
    }
}
