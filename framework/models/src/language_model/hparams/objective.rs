//! What a language model is trained for.

use candle_lightning::{Result, check_count, ensure_config};
use serde::{Deserialize, Serialize};

use super::LanguageHparams;
use crate::decoder::Generation;

const MAX_GENERATIONS: usize = 4096;

/// What the data holds, and the loss on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Objective {
    /// Supervised fine-tuning on texts or chats.
    #[default]
    Sft,
    /// Direct preference optimization, on a chosen and a rejected answer to each prompt.
    Dpo,
    /// Group relative policy optimization, on the model's own answers to prompts and their rewards.
    Grpo,
}

/// The settings of [`Objective::Grpo`], under TRL's names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Grpo {
    /// The answers to each prompt, which are compared with each other.
    pub num_generations: usize,
    /// The most tokens in one.
    pub max_completion_length: usize,
    /// That at which they are drawn.
    pub temperature: f32,
    /// Draws only among the fewest of the likeliest tokens that together have this probability.
    pub top_p: f32,
    /// Draws only among this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// The updates that train on the same answers.
    pub num_iterations: usize,
    /// How far a token's probability may move in those, as a share of what it was, and still count.
    pub epsilon: f64,
    /// Another bound for rising.
    pub epsilon_high: Option<f64>,
    /// Whether advantages are divided by the standard deviation of their group's rewards.
    pub scale_rewards: bool,
}

impl Default for Grpo {
    fn default() -> Self {
        Self {
            num_generations: 8,
            max_completion_length: 256,
            temperature: 1.,
            top_p: 1.,
            top_k: None,
            num_iterations: 1,
            epsilon: 0.2,
            epsilon_high: None,
            scale_rewards: true,
        }
    }
}

impl Grpo {
    pub(in crate::language_model) fn generation(&self) -> Generation {
        let generation = Generation::new(self.max_completion_length).temperature(self.temperature);
        generation.top_p(self.top_p).top_k(self.top_k.unwrap_or(usize::MAX))
    }

    fn check(&self) -> Result<()> {
        let &Self { num_generations, temperature, epsilon, .. } = self;
        ensure_config!(
            (2..=MAX_GENERATIONS).contains(&num_generations),
            "model.grpo.num_generations must be from 2 to {MAX_GENERATIONS}, got {num_generations}"
        );
        check_count("model.grpo.max_completion_length", self.max_completion_length, 1 << 24)?;
        ensure_config!(
            temperature > 0.,
            "model.grpo.temperature must be above 0, got {temperature}"
        );
        ensure_config!(
            epsilon > 0. && self.epsilon_high.is_none_or(|high| high > 0.),
            "model.grpo.epsilon and epsilon_high must be above 0"
        );
        self.generation().check()
    }
}

impl LanguageHparams {
    /// Refuses the keys that the objective would pass over.
    pub(in crate::language_model) fn check_objective(&self) -> Result<()> {
        let is_grpo = self.objective == Objective::Grpo;
        ensure_config!(
            is_grpo || (self.grpo == Grpo::default() && self.rewards.is_empty()),
            "model.grpo and rewards are for model.objective=grpo"
        );
        if let Some(beta) = self.beta {
            ensure_config!(
                self.objective != Objective::Sft,
                "model.beta is for model.objective=dpo or grpo"
            );
            ensure_config!(
                beta.is_finite() && (beta > 0. || (is_grpo && beta == 0.)),
                "model.beta must be above 0, or for grpo 0, got {beta}"
            );
        }
        ensure_config!(
            self.reference.is_none() || self.needs_reference(),
            "model.reference is for model.objective=dpo, or for grpo with a model.beta"
        );
        self.grpo.check()
    }

    pub(in crate::language_model) fn needs_reference(&self) -> bool {
        self.objective == Objective::Dpo || self.beta.is_some_and(|beta| beta > 0.)
    }

    /// The objectives that compare probabilities leave out the published dropout, whose noise would pass for a change.
    pub(in crate::language_model) fn has_dropout(&self) -> bool {
        self.objective == Objective::Sft || self.dropout.is_some()
    }
}
