//! Adam and the optimizers built on it.

use candle_core::Tensor;

use super::on_device::{self, blend};
use super::{Optimizer, Shard, TensorShard, UpdateStep, check_decay_rate, check_non_negative};
use crate::Result;
use crate::nn::update::{AdamRule, add_scaled, sum_of_squares};
use crate::settings;

/// Defines an optimizer with Adam's settings and state, and the given ones of its own.
macro_rules! adam_family {
    ($(#[$doc:meta])* $name:ident, $tag:literal, $decay:literal, { $($own:tt)* }, { $($methods:tt)* }) => {
        settings! {
            $(#[$doc])*
            pub struct $name {
                /// The learning rate.
                lr: f64 = 1e-3,
                /// The decay rates of the two moments; (0.9, 0.999) by default.
                betas: (f64, f64) = (0.9, 0.999),
                /// What is added to the root of the second moment; 1e-8 by default.
                eps: f64 = 1e-8,
                #[doc = concat!("The weight decay; ", $decay, " by default.")]
                weight_decay: f64 = $decay,
                /// Whether to correct the moments for starting at zero, as by default.
                bias_correction: bool = true,
                $($own)*
            }
        }

        impl $name {
            /// The optimizer at this rate.
            pub fn new(lr: f64) -> Self {
                Self::default().lr(lr)
            }

            fn rule(&self, step: &UpdateStep, [coupled_decay, decoupled_decay]: [f64; 2]) -> AdamRule {
                let correction = |beta: f64| if self.bias_correction { 1. - beta.powf(step.count as f64) } else { 1. };
                let corrections = (correction(self.betas.0), correction(self.betas.1));
                AdamRule { betas: self.betas, corrections, eps: self.eps, coupled_decay, decoupled_decay }
            }
        }

        #[typetag::serde(name = $tag)]
        impl Optimizer for $name {
            fn base_lr(&self) -> f64 {
                self.lr
            }

            fn base_weight_decay(&self) -> f64 {
                self.weight_decay
            }

            fn state_names(&self) -> Vec<&'static str> {
                vec!["exp_avg", "exp_avg_sq"]
            }

            fn momentum_mut(&mut self) -> Option<&mut f64> {
                Some(&mut self.betas.0)
            }

            $($methods)*
        }
    };
}

fn check_moments(betas: (f64, f64), eps: f64) -> Result<()> {
    check_decay_rate("each of optimizer.betas", betas.0)?;
    check_decay_rate("each of optimizer.betas", betas.1)?;
    check_non_negative("optimizer.eps", eps)
}

fn moments<'a>(state: &'a mut [&mut [f32]]) -> [&'a mut [f32]; 2] {
    let [first, second] = state else { unreachable!("Adam names two moments") };
    [first, second]
}

adam_family!(
    /// Adam, as in PyTorch: weight decay is added to the gradient. Its type is `adam`.
    Adam,
    "adam",
    0.0,
    {},
    {
        fn validate(&self) -> Result<()> {
            check_moments(self.betas, self.eps)
        }

        fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
            let rule = self.rule(step, [step.weight_decay, 0.]);
            rule.apply(step.lr, shard.weights, shard.gradient, moments(&mut shard.state));
            None
        }

        fn update_tensors(&self, step: &UpdateStep, shard: &mut TensorShard) -> Result<Option<[f64; 2]>> {
            let direction = direction_of(self.rule(step, [step.weight_decay, 0.]), shard)?;
            shard.descend(&direction, step.lr).map(|()| None)
        }
    }
);

adam_family!(
    /// AdamW, as in PyTorch: weight decay shrinks the weights directly. Its type is `adamw`.
    AdamW,
    "adamw",
    0.01,
    {},
    {
        fn validate(&self) -> Result<()> {
            check_moments(self.betas, self.eps)
        }

        fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
            let rule = self.rule(step, [0., step.weight_decay]);
            rule.apply(step.lr, shard.weights, shard.gradient, moments(&mut shard.state));
            None
        }

        fn update_tensors(&self, step: &UpdateStep, shard: &mut TensorShard) -> Result<Option<[f64; 2]>> {
            let direction = direction_of(self.rule(step, [0., step.weight_decay]), shard)?;
            shard.descend(&direction, step.lr).map(|()| None)
        }
    }
);

adam_family!(
    /// LAMB, as in PopTorch: AdamW's step, scaled for each parameter by the norm of its weights over
    /// the norm of that step. Its type is `lamb`.
    Lamb,
    "lamb",
    0.01,
    {
        /// The most that the norm of the weights counts for; 0 turns the scaling off.
        max_weight_norm: f64 = 65500.,
    },
    {
        fn validate(&self) -> Result<()> {
            check_moments(self.betas, self.eps)?;
            check_non_negative("optimizer.max_weight_norm", self.max_weight_norm)
        }

        fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
            let rule = self.rule(step, [0., step.weight_decay]);
            rule.direction(shard.weights, shard.gradient, moments(&mut shard.state));
            Some([sum_of_squares(shard.weights), sum_of_squares(shard.gradient)])
        }

        fn finish(&self, step: &UpdateStep, squares: [f64; 2], shard: &mut Shard) {
            add_scaled(shard.weights, shard.gradient, -step.lr * self.trust(squares));
        }

        fn update_tensors(&self, step: &UpdateStep, shard: &mut TensorShard) -> Result<Option<[f64; 2]>> {
            shard.gradient = direction_of(self.rule(step, [0., step.weight_decay]), shard)?;
            Ok(Some([on_device::sum_of_squares(&shard.weights)?, on_device::sum_of_squares(&shard.gradient)?]))
        }

        fn finish_tensors(&self, step: &UpdateStep, squares: [f64; 2], shard: &mut TensorShard) -> Result<()> {
            shard.descend(&shard.gradient.clone(), step.lr * self.trust(squares))
        }
    }
);

impl Lamb {
    fn trust(&self, [weights, direction]: [f64; 2]) -> f64 {
        let (weight_norm, step_norm) = (weights.sqrt().min(self.max_weight_norm), direction.sqrt());
        if weight_norm > 0. && step_norm > 0. { weight_norm / step_norm } else { 1. }
    }
}

/// Updates the moments, and returns the step for a rate of 1.
fn direction_of(rule: AdamRule, shard: &mut TensorShard) -> Result<Tensor> {
    let (gradient, (beta1, beta2)) = (shard.decayed_gradient(rule.coupled_decay)?, rule.betas);
    let first = (blend(&mut shard.state[0], beta1, &gradient, 1. - beta1)? / rule.corrections.0)?;
    let second =
        (blend(&mut shard.state[1], beta2, &gradient.sqr()?, 1. - beta2)? / rule.corrections.1)?;
    Ok(((first / (second.sqrt()? + rule.eps)?)? + (&shard.weights * rule.decoupled_decay)?)?)
}
