//! Adam and the optimizers built on it.

use candle_core::Tensor;

use super::on_device::{self, blend};
use super::{
    Optimizer, Shard, Sparsity, TensorShard, UpdateStep, check_decay_rate, check_non_negative,
};
use crate::nn::internal::device::FusedRule;
use crate::nn::internal::update::{AdamRule, add_scaled, sum_of_squares};
use crate::{Result, settings};

const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];

/// Defines an optimizer with Adam's settings and state. `settings` are those that it has besides, and
/// `methods` are the rest of its [`Optimizer`].
macro_rules! adam_family {
    (
        $(#[$doc:meta])*
        name: $name:ident,
        tag: $tag:literal,
        default_weight_decay: $decay:literal,
        decay_mode: $decay_mode:expr,
        settings: { $($own:tt)* },
        methods: { $($methods:tt)* },
    ) => {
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

            /// What the kernel needs to know for one update of one parameter.
            fn rule(&self, step: &UpdateStep) -> AdamRule {
                let mut rule = AdamRule {
                    betas: self.betas,
                    corrections: (1., 1.),
                    eps: self.eps,
                    coupled_decay: 0.,
                    decoupled_decay: 0.,
                };
                if self.bias_correction {
                    rule.corrections = bias_corrections(self.betas, step.count);
                }
                match $decay_mode {
                    DecayMode::Coupled => rule.coupled_decay = step.weight_decay,
                    DecayMode::Decoupled => rule.decoupled_decay = step.weight_decay,
                }
                rule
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
                MOMENTS.into()
            }

            fn momentum_mut(&mut self) -> Option<&mut f64> {
                Some(&mut self.betas.0)
            }

            $($methods)*
        }
    };
}

/// The methods of an [`Optimizer`] that steps along the direction of its `rule`.
macro_rules! one_pass_methods {
    () => {
        fn validate(&self) -> Result<()> {
            check_settings(self.betas, self.eps)
        }

        fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
            let moments = moments(&mut shard.state);
            self.rule(step).apply(step.lr, shard.weights, shard.gradient, moments);
            None
        }

        fn update_tensors(
            &self,
            step: &UpdateStep,
            shard: &mut TensorShard,
        ) -> Result<Option<[f64; 2]>> {
            let direction = tensor_direction(self.rule(step), shard)?;
            shard.descend(&direction, step.lr)?;
            Ok(None)
        }

        fn fused_rule(&self, step: &UpdateStep) -> Option<FusedRule> {
            Some(FusedRule::Adam { rule: self.rule(step), lr: step.lr })
        }
    };
}

adam_family! {
    /// Adam, as in PyTorch: weight decay is added to the gradient. Its type is `adam`.
    name: Adam,
    tag: "adam",
    default_weight_decay: 0.0,
    decay_mode: DecayMode::Coupled,
    settings: {},
    methods: { one_pass_methods!(); },
}

adam_family! {
    /// AdamW, as in PyTorch: weight decay shrinks the weights directly. Its type is `adamw`.
    name: AdamW,
    tag: "adamw",
    default_weight_decay: 0.01,
    decay_mode: DecayMode::Decoupled,
    settings: {},
    methods: { one_pass_methods!(); },
}

adam_family! {
    /// LAMB, as in PopTorch: AdamW's step, scaled for each parameter by the norm of its weights over
    /// the norm of that step. Its type is `lamb`.
    name: Lamb,
    tag: "lamb",
    default_weight_decay: 0.01,
    decay_mode: DecayMode::Decoupled,
    settings: {
        /// The most that the norm of the weights counts for; 0 turns the scaling off.
        max_weight_norm: f64 = 65500.,
    },
    methods: {
        fn validate(&self) -> Result<()> {
            check_settings(self.betas, self.eps)?;
            check_non_negative("optimizer.max_weight_norm", self.max_weight_norm)
        }

        // The norms are of the whole parameter, so the weights change only in the second pass. Until
        // then, the direction is kept in the gradient's place.
        fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
            let moments = moments(&mut shard.state);
            self.rule(step).direction(shard.weights, shard.gradient, moments);
            Some([sum_of_squares(shard.weights), sum_of_squares(shard.gradient)])
        }

        fn finish(&self, step: &UpdateStep, squares: [f64; 2], shard: &mut Shard) {
            add_scaled(shard.weights, shard.gradient, -step.lr * self.trust_ratio(squares));
        }

        fn update_tensors(
            &self,
            step: &UpdateStep,
            shard: &mut TensorShard,
        ) -> Result<Option<[f64; 2]>> {
            shard.gradient = tensor_direction(self.rule(step), shard)?;
            let weight_squares = on_device::sum_of_squares(&shard.weights)?;
            let direction_squares = on_device::sum_of_squares(&shard.gradient)?;
            Ok(Some([weight_squares, direction_squares]))
        }

        fn finish_tensors(
            &self,
            step: &UpdateStep,
            squares: [f64; 2],
            shard: &mut TensorShard,
        ) -> Result<()> {
            let direction = shard.gradient.clone();
            shard.descend(&direction, step.lr * self.trust_ratio(squares))
        }
    },
}

impl Lamb {
    /// The norm of the weights over that of the direction, or 1 if either is zero.
    fn trust_ratio(&self, squares: [f64; 2]) -> f64 {
        let [weight_squares, direction_squares] = squares;
        let weight_norm = weight_squares.sqrt().min(self.max_weight_norm);
        let direction_norm = direction_squares.sqrt();
        if weight_norm > 0. && direction_norm > 0. { weight_norm / direction_norm } else { 1. }
    }
}

settings! {
    /// PyTorch's `SparseAdam`: only those rows of an embedding that were looked up have their moments and weights changed.
    /// Other parameters change as a whole, so one optimizer serves a model. Its type is `sparse_adam`.
    pub struct SparseAdam {
        /// The learning rate.
        lr: f64 = 1e-3,
        /// The decay rates of the two moments; (0.9, 0.999) by default.
        betas: (f64, f64) = (0.9, 0.999),
        /// What is added to the root of the second moment, before its bias is corrected; 1e-8 by default.
        eps: f64 = 1e-8,
    }
}

impl SparseAdam {
    /// The optimizer at this rate.
    pub fn new(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    /// Only a [group](super::ParamGroup) can give it a weight decay, which is then AdamW's.
    fn rule(&self, step: &UpdateStep) -> AdamRule {
        let corrections = bias_corrections(self.betas, step.count);
        AdamRule {
            betas: self.betas,
            corrections,
            eps: self.eps / corrections.1.sqrt(),
            coupled_decay: 0.,
            decoupled_decay: step.weight_decay,
        }
    }
}

#[typetag::serde(name = "sparse_adam")]
impl Optimizer for SparseAdam {
    fn base_lr(&self) -> f64 {
        self.lr
    }

    fn state_names(&self) -> Vec<&'static str> {
        MOMENTS.into()
    }

    fn momentum_mut(&mut self) -> Option<&mut f64> {
        Some(&mut self.betas.0)
    }

    fn sparsity(&self, _: &UpdateStep) -> Sparsity {
        Sparsity::Lazy
    }

    one_pass_methods!();
}

/// Where weight decay enters an update.
enum DecayMode {
    /// It is added to the gradient, and so to the moments.
    Coupled,
    /// It is added to the direction, and leaves the moments alone.
    Decoupled,
}

fn check_settings(betas: (f64, f64), eps: f64) -> Result<()> {
    let (beta1, beta2) = betas;
    check_decay_rate("each of optimizer.betas", beta1)?;
    check_decay_rate("each of optimizer.betas", beta2)?;
    check_non_negative("optimizer.eps", eps)
}

/// 1 - βᵗ for each moment: how far it has come from zero after `count` updates.
fn bias_corrections(betas: (f64, f64), count: u64) -> (f64, f64) {
    let (beta1, beta2) = betas;
    (1. - beta1.powf(count as f64), 1. - beta2.powf(count as f64))
}

/// A shard's `exp_avg` and `exp_avg_sq`.
fn moments<'a>(state: &'a mut [&mut [f32]]) -> [&'a mut [f32]; 2] {
    let [exp_avg, exp_avg_sq] = state else { unreachable!("Adam names two moments") };
    [exp_avg, exp_avg_sq]
}

/// [`AdamRule::direction`] in tensor ops: updates the moments, and returns what a rate of 1 would
/// subtract from the weights.
fn tensor_direction(rule: AdamRule, shard: &mut TensorShard) -> Result<Tensor> {
    let (beta1, beta2) = rule.betas;
    let (correction1, correction2) = rule.corrections;
    let gradient = shard.decayed_gradient(rule.coupled_decay)?;

    let exp_avg = blend(&mut shard.state[0], beta1, &gradient, 1. - beta1)?;
    let exp_avg_sq = blend(&mut shard.state[1], beta2, &gradient.sqr()?, 1. - beta2)?;

    let mean = (exp_avg / correction1)?;
    let mean_square = (exp_avg_sq / correction2)?;
    let normalized = (mean / (mean_square.sqrt()? + rule.eps)?)?;
    let decay = (&shard.weights * rule.decoupled_decay)?;
    Ok((normalized + decay)?)
}
