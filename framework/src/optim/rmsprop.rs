use super::on_device::blend;
use super::{Optimizer, Shard, TensorShard, UpdateStep, check_decay_rate, check_non_negative};
use crate::Result;
use crate::nn::update::RmsPropRule;
use crate::settings;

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
        let names = [
            ("square_avg", true),
            ("grad_avg", self.centered),
            ("momentum_buffer", self.momentum > 0.),
        ];
        names.into_iter().filter_map(|(name, is_kept)| is_kept.then_some(name)).collect()
    }

    fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
        let (&UpdateStep { lr, weight_decay, .. }, &Self { alpha, eps, momentum, .. }) =
            (step, self);
        let mut state = shard.state.iter_mut().map(|state| &mut **state);
        let mean_square = state.next()?;
        let mean = if self.centered { state.next() } else { None };
        let rule = RmsPropRule { lr, weight_decay, alpha, eps, momentum };
        rule.apply(shard.weights, shard.gradient, mean_square, [mean, state.next()]);
        None
    }

    fn update_tensors(
        &self,
        step: &UpdateStep,
        shard: &mut TensorShard,
    ) -> Result<Option<[f64; 2]>> {
        let (gradient, alpha) = (shard.decayed_gradient(step.weight_decay)?, self.alpha);
        let mut spread = blend(&mut shard.state[0], alpha, &gradient.sqr()?, 1. - alpha)?;
        if self.centered {
            spread = (spread - blend(&mut shard.state[1], alpha, &gradient, 1. - alpha)?.sqr()?)?
                .relu()?;
        }
        let mut direction = (gradient / (spread.sqrt()? + self.eps)?)?;
        if let Some(velocity) = shard.state.last_mut().filter(|_| self.momentum > 0.) {
            direction = blend(velocity, self.momentum, &direction, 1.)?;
        }
        shard.descend(&direction, step.lr).map(|()| None)
    }

    fn momentum_mut(&mut self) -> Option<&mut f64> {
        Some(&mut self.momentum)
    }
}
