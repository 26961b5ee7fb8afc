//! The arithmetic of optimizers: vectorised, in place, on the calling thread.
//!
//! Each rule takes equally long slices of a parameter, its gradient and its state, and panics if
//! one is shorter than the parameter's.

use super::simd::{Vector, simd};
use super::{Simd, spans};

/// State that decays for long enough becomes denormal, which some processors handle very slowly.
#[inline(always)]
fn flushed<S: Simd>(state: Vector<f32, S>) -> Vector<f32, S> {
    state.abs().lt(state.of(1e-36)).select(state.of(0.), state)
}

/// `values = (values + Σ others) * scale`, summed in the order given.
pub fn sum_and_scale(values: &mut [f32], others: &[&[f32]], scale: f64) {
    simd!(|s| spans!(s, f32, values.len(), |at| {
        let mut sum = at.stream(values);
        for other in others {
            sum = sum + at.stream(other);
        }
        at.store(values, sum * scale);
    }));
}

/// `values += factor * other`.
pub fn add_scaled(values: &mut [f32], other: &[f32], factor: f64) {
    simd!(|s| spans!(s, f32, values.len(), |at| at.add_to(values, at.stream(other) * factor)));
}

/// Σ values².
pub fn sum_of_squares(values: &[f32]) -> f64 {
    const RUN: usize = 512;
    let run_sum = |first: usize, run: &[f32]| {
        simd!(|s| {
            let mut sum = Vector::zero(s);
            spans!(s, f32, run.len(), |at| {
                let value = at.shift(first).stream(values);
                sum = value.mul_add(value, sum);
            });
            f64::from(sum.sum())
        })
    };
    // Squares that overflow f32 are rare enough to sum again slowly.
    let exactly = |run: &[f32]| run.iter().map(|&value| f64::from(value).powi(2)).sum();
    let sum = |(first, run)| {
        Some(run_sum(first, run)).filter(|sum| sum.is_finite()).unwrap_or_else(|| exactly(run))
    };
    (0..).step_by(RUN).zip(values.chunks(RUN)).map(sum).sum()
}

/// One step of stochastic gradient descent.
#[derive(Clone, Copy, Debug)]
pub struct SgdRule {
    /// The learning rate.
    pub lr: f64,
    /// The multiple of the weight that is added to the gradient.
    pub weight_decay: f64,
    /// The share of the velocity that is kept.
    pub momentum: f64,
    /// The share of the gradient that does not enter the velocity.
    pub dampening: f64,
    /// Whether to step along the gradient plus the next velocity.
    pub nesterov: bool,
}

impl SgdRule {
    /// Updates the weights, and the velocity if there is one.
    pub fn apply(self, weights: &mut [f32], gradient: &[f32], mut velocity: Option<&mut [f32]>) {
        simd!(|s| spans!(s, f32, weights.len(), |at| {
            let weight = at.stream(weights);
            let mut step = at.stream(gradient) + weight * self.weight_decay;
            if let Some(velocity) = &mut velocity {
                let next =
                    flushed(at.stream(velocity) * self.momentum + step * (1. - self.dampening));
                at.store(velocity, next);
                step = if self.nesterov { step + next * self.momentum } else { next };
            }
            at.store(weights, weight - step * self.lr);
        }));
    }
}

/// One step of Adam, or of an optimizer built on it.
#[derive(Clone, Copy, Debug)]
pub struct AdamRule {
    /// The decay rates of the two moments.
    pub betas: (f64, f64),
    /// What the moments are divided by: 1 - βᵗ, or 1 without bias correction.
    pub corrections: (f64, f64),
    /// What is added to the root of the second moment.
    pub eps: f64,
    /// The multiple of the weight that is added to the gradient, as in Adam.
    pub coupled_decay: f64,
    /// The multiple of the weight that is added to the step, as in AdamW.
    pub decoupled_decay: f64,
}

impl AdamRule {
    /// Updates the moments and the weights.
    pub fn apply(
        self,
        lr: f64,
        weights: &mut [f32],
        gradient: &[f32],
        [first, second]: [&mut [f32]; 2],
    ) {
        simd!(|s| {
            let rule = self.splat(s);
            spans!(s, f32, weights.len(), |at| {
                let weight = at.stream(weights);
                let [step, m, v] =
                    rule.step([weight, at.stream(gradient), at.stream(first), at.stream(second)]);
                at.store(first, m);
                at.store(second, v);
                at.store(weights, step.mul_add(step.of(-lr), weight));
            });
        });
    }

    /// Updates the moments, and replaces the gradient with the step for a rate of 1.
    pub fn direction(
        self,
        weights: &[f32],
        gradient: &mut [f32],
        [first, second]: [&mut [f32]; 2],
    ) {
        simd!(|s| {
            let rule = self.splat(s);
            spans!(s, f32, weights.len(), |at| {
                let weight = at.stream(weights);
                let [step, m, v] =
                    rule.step([weight, at.stream(gradient), at.stream(first), at.stream(second)]);
                at.store(first, m);
                at.store(second, v);
                at.store(gradient, step);
            });
        });
    }

    #[inline(always)]
    fn splat<S: Simd>(self, s: S) -> AdamLanes<S> {
        let zero = Vector::zero(s);
        AdamLanes {
            first_share: zero.of(1. - self.betas.0),
            second_kept: zero.of(self.betas.1),
            second_share: zero.of(1. - self.betas.1),
            gain: zero.of(self.corrections.1.sqrt() / self.corrections.0),
            eps: zero.of(self.eps * self.corrections.1.sqrt()),
            coupled_decay: zero.of(self.coupled_decay),
            decoupled_decay: zero.of(self.decoupled_decay),
        }
    }
}

/// [`AdamRule`]'s constants, with the bias corrections folded into `gain` and `eps`.
struct AdamLanes<S: Simd> {
    first_share: Vector<f32, S>,
    second_kept: Vector<f32, S>,
    second_share: Vector<f32, S>,
    gain: Vector<f32, S>,
    eps: Vector<f32, S>,
    coupled_decay: Vector<f32, S>,
    decoupled_decay: Vector<f32, S>,
}

impl<S: Simd> AdamLanes<S> {
    #[inline(always)]
    fn step(&self, [weight, gradient, m, v]: [Vector<f32, S>; 4]) -> [Vector<f32, S>; 3] {
        let gradient = weight.mul_add(self.coupled_decay, gradient);
        let m = flushed((gradient - m).mul_add(self.first_share, m));
        let v = flushed((gradient * self.second_share).mul_add(gradient, v * self.second_kept));
        [weight.mul_add(self.decoupled_decay, m * self.gain / (v.sqrt() + self.eps)), m, v]
    }
}

/// One step of RMSprop.
#[derive(Clone, Copy, Debug)]
pub struct RmsPropRule {
    /// The learning rate.
    pub lr: f64,
    /// The multiple of the weight that is added to the gradient.
    pub weight_decay: f64,
    /// The decay rate of the running means.
    pub alpha: f64,
    /// What is added to the root of the mean square.
    pub eps: f64,
    /// The share of the velocity that is kept.
    pub momentum: f64,
}

impl RmsPropRule {
    /// Updates the weights and the state. With a `mean`, the square is centred on it.
    pub fn apply(
        self,
        weights: &mut [f32],
        gradient: &[f32],
        mean_square: &mut [f32],
        [mut mean, mut velocity]: [Option<&mut [f32]>; 2],
    ) {
        simd!(|s| spans!(s, f32, weights.len(), |at| {
            let weight = at.stream(weights);
            let gradient = at.stream(gradient) + weight * self.weight_decay;
            let mut spread = flushed(
                at.stream(mean_square) * self.alpha + gradient * gradient * (1. - self.alpha),
            );
            at.store(mean_square, spread);
            if let Some(mean) = &mut mean {
                let next =
                    flushed(at.stream(mean) + (gradient - at.stream(mean)) * (1. - self.alpha));
                at.store(mean, next);
                // Rounding can take a steady gradient's variance below zero.
                spread = (spread - next * next).where_positive(spread - next * next);
            }
            let mut step = gradient / (spread.sqrt() + self.eps);
            if let Some(velocity) = &mut velocity {
                step = flushed(at.stream(velocity) * self.momentum + step);
                at.store(velocity, step);
            }
            at.store(weights, weight - step * self.lr);
        }));
    }
}

/// One step of Adagrad.
#[derive(Clone, Copy, Debug)]
pub struct AdagradRule {
    /// The learning rate.
    pub lr: f64,
    /// The multiple of the weight that is added to the gradient.
    pub weight_decay: f64,
    /// What the sum of squares counts as having started at. The state itself starts at zero, as all state does.
    pub initial_sum: f64,
    /// What is added to the root of that sum.
    pub eps: f64,
}

impl AdagradRule {
    /// Updates the weights, and the sum of the `squares` of their gradients.
    pub fn apply(self, weights: &mut [f32], gradient: &[f32], squares: &mut [f32]) {
        simd!(|s| spans!(s, f32, weights.len(), |at| {
            let weight = at.stream(weights);
            let gradient = at.stream(gradient) + weight * self.weight_decay;
            let sum = gradient.mul_add(gradient, at.stream(squares));
            at.store(squares, sum);
            let root = (sum + self.initial_sum).sqrt() + self.eps;
            at.store(weights, weight - gradient / root * self.lr);
        }));
    }
}
