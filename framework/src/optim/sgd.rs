//! Stochastic gradient descent, with or without momentum.

use super::on_device::blend;
use super::{Optimizer, Shard, Sparsity, TensorShard, UpdateStep, check_non_negative};
use crate::nn::internal::device::FusedRule;
use crate::nn::internal::update::SgdRule;
use crate::{Result, ensure_config, settings};

settings! {
    /// Stochastic gradient descent, as in PyTorch. Its type is `sgd`.
    pub struct Sgd {
        /// The learning rate.
        lr: f64 = 1e-3,
        /// The share of the velocity that is kept; 0 by default.
        momentum: f64 = 0.,
        /// The share of each gradient after the first that stays out of the velocity; 0 by default.
        dampening: f64 = 0.,
        /// The multiple of the weight that is added to its gradient; 0 by default.
        weight_decay: f64 = 0.,
        /// Whether to use Nesterov's momentum.
        nesterov: bool = false,
    }
}

impl Sgd {
    /// Plain gradient descent at this rate.
    pub fn new(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    fn rule(&self, step: &UpdateStep) -> SgdRule {
        SgdRule {
            lr: step.lr,
            weight_decay: step.weight_decay,
            momentum: self.momentum,
            dampening: self.dampening_at(step),
            nesterov: self.nesterov,
        }
    }

    /// As in PyTorch, the velocity starts as the whole first gradient.
    fn dampening_at(&self, step: &UpdateStep) -> f64 {
        if step.count == 1 { 0. } else { self.dampening }
    }
}

#[typetag::serde(name = "sgd")]
impl Optimizer for Sgd {
    fn base_lr(&self) -> f64 {
        self.lr
    }

    fn base_weight_decay(&self) -> f64 {
        self.weight_decay
    }

    fn validate(&self) -> Result<()> {
        check_non_negative("optimizer.momentum", self.momentum)?;
        check_non_negative("optimizer.dampening", self.dampening)?;
        ensure_config!(
            self.momentum > 0. || self.dampening == 0.,
            "optimizer.dampening needs a momentum"
        );
        ensure_config!(
            !self.nesterov || (self.momentum > 0. && self.dampening == 0.),
            "optimizer.nesterov needs a momentum and no dampening"
        );
        Ok(())
    }

    fn state_names(&self) -> Vec<&'static str> {
        if self.momentum > 0. { vec!["momentum_buffer"] } else { Vec::new() }
    }

    fn sparsity(&self, step: &UpdateStep) -> Sparsity {
        let is_plain = self.momentum == 0. && step.weight_decay == 0.;
        if is_plain { Sparsity::Exact } else { Sparsity::Dense }
    }

    fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
        let velocity = shard.state.first_mut().map(|velocity| &mut **velocity);
        self.rule(step).apply(shard.weights, shard.gradient, velocity);
        None
    }

    fn update_tensors(
        &self,
        step: &UpdateStep,
        shard: &mut TensorShard,
    ) -> Result<Option<[f64; 2]>> {
        let gradient = shard.decayed_gradient(step.weight_decay)?;
        let direction = if let Some(velocity) = shard.state.first_mut() {
            let share = 1. - self.dampening_at(step);
            let velocity = blend(velocity, self.momentum, &gradient, share)?;
            if self.nesterov { (gradient + (velocity * self.momentum)?)? } else { velocity }
        } else {
            gradient
        };
        shard.descend(&direction, step.lr)?;
        Ok(None)
    }

    fn fused_rule(&self, step: &UpdateStep) -> Option<FusedRule> {
        Some(FusedRule::Sgd(self.rule(step)))
    }

    fn momentum_mut(&mut self) -> Option<&mut f64> {
        Some(&mut self.momentum)
    }
}
