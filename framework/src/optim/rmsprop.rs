//! RMSprop, which divides each gradient by the root of its running mean square.

use super::on_device::blend;
use super::{Optimizer, Shard, TensorShard, UpdateStep, check_decay_rate, check_non_negative};
use crate::nn::internal::device::FusedRule;
use crate::nn::internal::update::RmsPropRule;
use crate::{Result, settings};

settings! {
    /// RMSprop, as in PyTorch. Its type is `rmsprop`.
    pub struct RmsProp {
        /// The learning rate.
        lr: f64 = 1e-2,
        /// The decay rate of the running means; 0.99 by default.
        alpha: f64 = 0.99,
        /// What is added to the root of the mean square; 1e-8 by default.
        eps: f64 = 1e-8,
        /// The multiple of the weight that is added to its gradient; 0 by default.
        weight_decay: f64 = 0.,
        /// The share of the velocity that is kept; 0 by default.
        momentum: f64 = 0.,
        /// Whether to divide by the gradient's deviation instead of its root mean square.
        centered: bool = false,
    }
}

impl RmsProp {
    /// RMSprop at this rate.
    pub fn new(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    fn rule(&self, step: &UpdateStep) -> RmsPropRule {
        RmsPropRule {
            lr: step.lr,
            weight_decay: step.weight_decay,
            alpha: self.alpha,
            eps: self.eps,
            momentum: self.momentum,
        }
    }
}

#[typetag::serde(name = "rmsprop")]
impl Optimizer for RmsProp {
    fn base_lr(&self) -> f64 {
        self.lr
    }

    fn base_weight_decay(&self) -> f64 {
        self.weight_decay
    }

    fn validate(&self) -> Result<()> {
        check_decay_rate("optimizer.alpha", self.alpha)?;
        check_non_negative("optimizer.eps", self.eps)?;
        check_non_negative("optimizer.momentum", self.momentum)
    }

    fn state_names(&self) -> Vec<&'static str> {
        let mut names = vec!["square_avg"];
        if self.centered {
            names.push("grad_avg");
        }
        if self.momentum > 0. {
            names.push("momentum_buffer");
        }
        names
    }

    fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
        // In the order of `state_names`.
        let mut state = shard.state.iter_mut().map(|state| &mut **state);
        let mean_square = state.next()?;
        let mean = if self.centered { state.next() } else { None };
        let velocity = state.next();
        self.rule(step).apply(shard.weights, shard.gradient, mean_square, [mean, velocity]);
        None
    }

    fn update_tensors(
        &self,
        step: &UpdateStep,
        shard: &mut TensorShard,
    ) -> Result<Option<[f64; 2]>> {
        let alpha = self.alpha;
        let gradient = shard.decayed_gradient(step.weight_decay)?;
        let mut mean_square = blend(&mut shard.state[0], alpha, &gradient.sqr()?, 1. - alpha)?;
        if self.centered {
            let mean = blend(&mut shard.state[1], alpha, &gradient, 1. - alpha)?;
            // This is the variance, which rounding can take below zero.
            mean_square = (mean_square - mean.sqr()?)?.relu()?;
        }
        let mut direction = (gradient / (mean_square.sqrt()? + self.eps)?)?;
        if self.momentum > 0.
            && let Some(velocity) = shard.state.last_mut()
        {
            direction = blend(velocity, self.momentum, &direction, 1.)?;
        }
        shard.descend(&direction, step.lr)?;
        Ok(None)
    }

    fn fused_rule(&self, step: &UpdateStep) -> Option<FusedRule> {
        Some(FusedRule::RmsProp { rule: self.rule(step), is_centred: self.centered })
    }

    fn momentum_mut(&mut self) -> Option<&mut f64> {
        Some(&mut self.momentum)
    }
}
