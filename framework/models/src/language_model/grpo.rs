//! Group relative policy optimization, as TRL has it by default: the loss is a mean over the tokens of an update.

use candle_lightning::metrics::{Goal, Metric};
use candle_lightning::nn::{Rng, device};
use candle_lightning::prelude::*;
use candle_lightning::{Tensors, ensure_config};
use rand::RngCore;

use super::LanguageModel;
use crate::Tokens;
use crate::decoder::{Decoder, Generation};
use crate::text::{IGNORED, Sample, TokenBatch};

/// It keeps a group of nearly equal rewards from having huge advantages.
const LEAST_SPREAD: f64 = 1e-4;

/// How much better each of a group's `rewards` is than their mean.
fn advantages(rewards: &[f64], is_scaled: bool) -> Vec<f64> {
    if rewards.iter().all(|&reward| reward == rewards[0]) {
        return vec![0.; rewards.len()];
    }
    let count = rewards.len() as f64;
    let mean = rewards.iter().sum::<f64>() / count;
    let variance = rewards.iter().map(|reward| (reward - mean).powi(2)).sum::<f64>() / (count - 1.);
    let scale = if is_scaled { variance.sqrt() + LEAST_SPREAD } else { 1. };
    rewards.iter().map(|reward| (reward - mean) / scale).collect()
}

fn mean(values: &Tensor) -> Result<Metric> {
    Ok(Metric::mean(values.mean_all()?.to_scalar()?, values.elem_count() as f64))
}

impl LanguageModel {
    /// What [`Self::policy_loss`] needs of some `answers` with their `rewards`, for [`Step::rollout`] to keep. Each
    /// `grpo.num_generations` of them are a group.
    pub fn rollout(&self, answers: Vec<Sample>, rewards: &[f64]) -> Result<Tensors> {
        let (grpo, has_kl) = (&self.hparams.grpo, self.hparams.needs_reference());
        ensure_config!(
            !answers.is_empty()
                && answers.len() == rewards.len()
                && answers.len().is_multiple_of(grpo.num_generations),
            "a rollout needs groups of {} answers with a reward each, got {} answers and {} rewards",
            grpo.num_generations,
            answers.len(),
            rewards.len()
        );
        let host = &Device::Cpu;
        let lengths =
            Tensor::from_iter(answers.iter().map(|answer| answer.counted() as f64), host)?;
        let groups = rewards.chunks(grpo.num_generations);
        let all_advantages =
            Vec::from_iter(groups.flat_map(|group| advantages(group, grpo.scale_rewards)));
        // Without an advantage an answer adds nothing but its length. One stays, so that there is a gradient.
        let has_any = all_advantages.iter().any(|&advantage| advantage != 0.);
        let matters = |&(index, (_, &advantage)): &(usize, (_, &f64))| {
            has_kl || advantage != 0. || (!has_any && index == 0)
        };
        let kept = answers.into_iter().zip(&all_advantages).enumerate().filter(matters);
        let (rows, advantages): (_, Vec<f64>) =
            kept.map(|(_, (answer, &advantage))| (vec![answer], advantage)).unzip();
        let TokenBatch { inputs, next, .. } = TokenBatch::new(rows)?;
        let counts = next.ne(IGNORED)?.to_dtype(DType::F64)?;

        let mut rollout = Tensors::new();
        let mut keep = |name: &str, tensor| rollout.insert(name.into(), tensor);
        if grpo.num_iterations > 1 {
            keep("old", self.tempered(&self.decoder, &inputs, &next, false)?);
        }
        if has_kl {
            let run = |reference: &Decoder| self.tempered(reference, &inputs, &next, false);
            keep("reference", self.hparams.with_reference(&self.decoder, run)?);
        }
        keep("advantages", counts.broadcast_mul(&Tensor::new(advantages, host)?.unsqueeze(1)?)?);
        keep("rewards", Tensor::new(rewards, host)?);
        keep("lengths", lengths);
        keep("segments", inputs.segments.expect("a batch of samples has them"));
        keep("ids", inputs.ids);
        keep("next", next);
        Ok(rollout)
    }

    /// The clipped objective and any KL term, for a training step. It logs them with the rewards, and weights the step by its tokens.
    pub fn policy_loss(&self, rollout: &Tensors, step: &mut Step) -> Result<Tensor> {
        let part = |name: &str| {
            rollout.get(name).ok_or_else(|| Error::Data(format!("the rollout has no {name}")))
        };
        let (grpo, tokens) = (&self.hparams.grpo, part("lengths")?.sum_all()?.to_scalar::<f64>()?);
        let inputs = Tokens::new(part("ids")?).with_segments(part("segments")?);
        let own =
            self.tempered(&self.decoder, &inputs, part("next")?, self.hparams.has_dropout())?;
        let beside = |tensor: &Tensor| device::moved(&tensor.to_dtype(own.dtype())?, own.device());
        let per_token = |terms: Tensor| terms.sum_all()? / tokens;

        let old = rollout.get("old").map_or_else(|| Ok(own.detach()), beside)?;
        let (ratios, advantages) = ((&own - old)?.exp()?, beside(part("advantages")?)?);
        let bounded =
            ratios.clamp(1. - grpo.epsilon, 1. + grpo.epsilon_high.unwrap_or(grpo.epsilon))?;
        let (gains, bounded_gains) = ((&ratios * &advantages)?, (bounded * &advantages)?);
        let mut loss = per_token(gains.minimum(&bounded_gains)?.neg()?)?;
        if let Some(reference) = rollout.get("reference") {
            let gap = (beside(reference)? - &own)?;
            // The ratio makes up for the tokens being drawn from the old policy.
            let kl = per_token((((gap.exp()? - gap)? - 1.)? * &ratios)?)?;
            step.log("train_kl", &kl)?;
            loss = (loss + (kl * self.hparams.beta.unwrap_or(0.))?)?;
        }

        step.set_weight(tokens)?;
        step.set_tokens(tokens as usize);
        step.log("train_loss", &loss)?;
        step.log("train_clip_ratio", per_token(bounded_gains.lt(&gains)?.to_dtype(DType::F32)?)?)?;
        step.log("train_reward", mean(part("rewards")?)?)?.goal(Goal::Max).prog_bar(true);
        step.log("train_completion_length", mean(part("lengths")?)?)?;
        Ok(loss)
    }

    /// The log-probabilities of the `next` tokens at the temperature that they were drawn with.
    fn tempered(
        &self,
        decoder: &Decoder,
        inputs: &Tokens,
        next: &Tensor,
        train: bool,
    ) -> Result<Tensor> {
        let hidden =
            (decoder.hidden_shared(inputs, train)? / f64::from(self.hparams.grpo.temperature))?;
        Ok(nn::loss::linear_log_probabilities(&hidden, decoder.head(), next)?)
    }

    /// Has the model answer each prompt `times` times, and returns the answers with their rewards.
    fn answers(
        &self,
        batch: &TokenBatch,
        times: usize,
        generation: Generation,
    ) -> Result<(Vec<Sample>, Vec<f64>)> {
        let judge = self.judge.as_ref().ok_or_else(|| {
            Error::Config("grpo needs a reward; add one to the model's `rewards`".into())
        })?;
        let prompts = batch.prompts()?;
        let repeated = Vec::from_iter(prompts.iter().flat_map(|prompt| vec![&prompt[..]; times]));
        let written =
            self.decoder.generate(&repeated, &generation.stop_tokens(judge.stop_tokens.clone()))?;
        let rewards = judge.rewards(&prompts, &batch.records, &written)?;
        let answers =
            repeated.iter().zip(&written).map(|(prompt, answer)| Sample::answering(prompt, answer));
        Ok((answers.collect(), rewards))
    }

    /// The costliest that [`Self::answers`] may give: all of full length, all different, and all with an advantage.
    fn longest_answers(&self, batch: &TokenBatch) -> Result<(Vec<Sample>, Vec<f64>)> {
        let (grpo, config) = (&self.hparams.grpo, self.decoder.config());
        let prompts = batch.prompts()?;
        let repeated = prompts.iter().flat_map(|prompt| vec![prompt; grpo.num_generations]);
        let answer = |(index, prompt): (usize, &Vec<u32>)| {
            let room = (config.max_positions() + 1).saturating_sub(prompt.len());
            let ids =
                vec![(index % config.vocab_size()) as u32; grpo.max_completion_length.min(room)];
            (Sample::answering(prompt, &ids), (index % 2) as f64)
        };
        Ok(repeated.enumerate().map(answer).unzip())
    }

    pub(super) fn train_on_own_answers(
        &self,
        batch: &TokenBatch,
        step: &mut Step,
    ) -> Result<Tensor> {
        let (grpo, is_trial) = (&self.hparams.grpo, step.is_compiling());
        let rollout = step.rollout(|mut rng: Rng| {
            let (answers, rewards) = if is_trial {
                self.longest_answers(batch)?
            } else {
                self.answers(batch, grpo.num_generations, grpo.generation().seed(rng.next_u64()))?
            };
            self.rollout(answers, &rewards)
        })?;
        self.policy_loss(&rollout, step)
    }

    /// The reward of the likeliest answer to each prompt.
    pub(super) fn log_reward(
        &self,
        stage: &str,
        batch: &TokenBatch,
        step: &mut Step,
    ) -> Result<()> {
        let (answers, rewards) =
            self.answers(batch, 1, Generation::new(self.hparams.grpo.max_completion_length))?;
        let count = answers.len() as f64;
        step.log(&format!("{stage}_reward"), rewards.iter().sum::<f64>() / count)?
            .goal(Goal::Max)
            .prog_bar(true);
        let tokens: usize = answers.iter().map(Sample::counted).sum();
        step.log(&format!("{stage}_completion_length"), tokens as f64 / count)?;
        Ok(())
    }
}
