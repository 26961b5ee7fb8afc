//! Adagrad, which divides each gradient by the root of the sum of all its squares so far.

use super::on_device::blend;
use super::{Optimizer, Shard, Sparsity, TensorShard, UpdateStep, check_non_negative};
use crate::nn::internal::update::AdagradRule;
use crate::{Result, settings};

settings! {
    /// Adagrad, as in PyTorch. Without weight decay it visits only the rows of an embedding that were looked up. Its type is
    /// `adagrad`.
    pub struct Adagrad {
        /// The learning rate.
        lr: f64 = 1e-2,
        /// The rate is divided by 1 plus this times the updates so far; 0 by default.
        lr_decay: f64 = 0.,
        /// The multiple of the weight that is added to its gradient; 0 by default.
        weight_decay: f64 = 0.,
        /// What the sum of squares starts at; 0 by default.
        initial_accumulator_value: f64 = 0.,
        /// What is added to the root of that sum; 1e-10 by default.
        eps: f64 = 1e-10,
    }
}

impl Adagrad {
    /// Adagrad at this rate.
    pub fn new(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    fn rule(&self, step: &UpdateStep) -> AdagradRule {
        AdagradRule {
            lr: step.lr / (1. + step.count.saturating_sub(1) as f64 * self.lr_decay),
            weight_decay: step.weight_decay,
            initial_sum: self.initial_accumulator_value,
            eps: self.eps,
        }
    }
}

#[typetag::serde(name = "adagrad")]
impl Optimizer for Adagrad {
    fn base_lr(&self) -> f64 {
        self.lr
    }

    fn base_weight_decay(&self) -> f64 {
        self.weight_decay
    }

    fn validate(&self) -> Result<()> {
        check_non_negative("optimizer.lr_decay", self.lr_decay)?;
        check_non_negative("optimizer.initial_accumulator_value", self.initial_accumulator_value)?;
        check_non_negative("optimizer.eps", self.eps)
    }

    fn state_names(&self) -> Vec<&'static str> {
        vec!["sum"]
    }

    fn sparsity(&self, step: &UpdateStep) -> Sparsity {
        if step.weight_decay == 0. { Sparsity::Exact } else { Sparsity::Dense }
    }

    fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
        self.rule(step).apply(shard.weights, shard.gradient, shard.state[0]);
        None
    }

    fn update_tensors(
        &self,
        step: &UpdateStep,
        shard: &mut TensorShard,
    ) -> Result<Option<[f64; 2]>> {
        let rule = self.rule(step);
        let gradient = shard.decayed_gradient(rule.weight_decay)?;
        let squares = blend(&mut shard.state[0], 1., &gradient.sqr()?, 1.)?;
        let root = ((squares + rule.initial_sum)?.sqrt()? + rule.eps)?;
        shard.descend(&(gradient / root)?, rule.lr)?;
        Ok(None)
    }
}
