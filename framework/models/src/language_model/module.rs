//! The module, which trains a decoder for any of the objectives.

use std::sync::atomic::{AtomicUsize, Ordering};

use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Weights};
use candle_lightning::{console, ensure_config};

use super::judge::Judge;
use super::showing::abridged;
use super::{LanguageHparams, Objective};
use crate::decoder::Decoder;
use crate::text::TokenBatch;

/// Any [`Decoder`], trained in full or through adapters.
pub struct LanguageModel {
    pub(super) decoder: Decoder,
    pub(super) hparams: LanguageHparams,
    pub(super) judge: Option<Judge>,
    /// The update after which the latest sample was written, or the run was resumed.
    sampled_at: AtomicUsize,
}

impl LanguageModel {
    /// The network, to [`generate`](Decoder::generate) with.
    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    fn evaluate(&self, stage: &str, batch: &TokenBatch, step: &mut Step) -> Result<()> {
        match self.hparams.objective {
            Objective::Sft => self.loss(stage, batch, step).map(drop),
            Objective::Dpo => self.preference_loss(stage, batch, step).map(drop),
            Objective::Grpo => self.log_reward(stage, batch, step),
        }
    }

    /// The step is weighted by the tokens that count, so the loss is their mean however they are batched.
    fn loss(&self, stage: &str, batch: &TokenBatch, step: &mut Step) -> Result<Tensor> {
        let is_training = stage == "train";
        let (loss, accuracies) =
            self.decoder.loss_and_accuracy(&batch.inputs, &batch.next, is_training)?;
        step.set_weight(batch.counted as f64)?;
        step.set_tokens(batch.tokens);
        step.log(&format!("{stage}_loss"), &loss)?.prog_bar(true);
        for accuracy in accuracies {
            step.log(&format!("{stage}_token_accuracy"), accuracy)?;
        }
        if !is_training {
            step.log(&format!("{stage}_perplexity"), metrics::perplexity(&loss, batch.counted)?)?;
        }
        Ok(loss)
    }

    /// A signal calls the sample off, so that the run is saved at once.
    fn log_sample(&self, run: &mut Run) -> Result<()> {
        let Some(writer) = &self.hparams.writer else { return Ok(()) };
        let Some(prompt) = &writer.sample_prompt else { return Ok(()) };
        if run.is_sanity_checking() || !run.instances().is_first() {
            return Ok(());
        }
        self.sampled_at.store(run.global_step(), Ordering::Relaxed);
        let generation = writer.generation.clone().seed(run.seed());
        let written = self.decoder.generate_unless(&[prompt], &generation, || run.is_stopping())?;
        let Some(written) = written else { return Ok(()) };
        let (question, answer) =
            (writer.formatter.decode_all(prompt)?, writer.completion(&written[0])?.text);
        console::info(format_args!("Prompt: {}\nSample: {answer}", abridged(question.trim_end())));
        let whole = question + &answer;
        // Indented, so that TensorBoard does not read it as Markdown.
        run.log_text("sample", format!("    {}", whole.replace('\n', "\n    ")))
    }
}

impl LightningModule for LanguageModel {
    type Config = LanguageHparams;
    type Batch = TokenBatch;

    fn new(hparams: &LanguageHparams, vb: VarBuilder) -> Result<Self> {
        hparams.check_objective()?;
        Ok(Self {
            decoder: hparams.build(vb)?,
            judge: Judge::of(hparams)?,
            hparams: hparams.clone(),
            sampled_at: AtomicUsize::new(usize::MAX),
        })
    }

    fn pretrained(hparams: &LanguageHparams) -> Result<Option<Weights>> {
        hparams.weights()
    }

    fn updates_per_rollout(hparams: &LanguageHparams) -> usize {
        hparams.grpo.num_iterations
    }

    fn training_step(&self, batch: &TokenBatch, step: &mut Step) -> Result<Tensor> {
        match self.hparams.objective {
            Objective::Sft => self.loss("train", batch, step),
            Objective::Dpo => self.preference_loss("train", batch, step),
            Objective::Grpo => self.train_on_own_answers(batch, step),
        }
    }

    fn validation_step(&self, batch: &TokenBatch, step: &mut Step) -> Result<()> {
        self.evaluate("val", batch, step)
    }

    fn test_step(&self, batch: &TokenBatch, step: &mut Step) -> Result<()> {
        self.evaluate("test", batch, step)
    }

    /// The tokens that the model writes after each prompt.
    fn predict_step(&self, batch: &TokenBatch, step: &mut Step) -> Result<Tensor> {
        let writer = self.hparams.writer.as_ref().ok_or_else(|| {
            Error::Config(
                "outside the command line, call `generate` on the model's `decoder()`".into(),
            )
        })?;
        writer.answer(&self.decoder, batch, step)
    }

    fn configure_optimizers(hparams: &LanguageHparams) -> Optimizers {
        hparams.optimizers()
    }

    fn on_fit_start(&self, run: &mut Run) -> Result<()> {
        ensure_config!(
            !(self.hparams.needs_reference() && run.has_given_weights())
                || self.hparams.reference.is_some()
                || self.hparams.first_weights.is_some(),
            "the run starts from other weights than model.pretrained, so name the model to compare with as model.reference"
        );
        Ok(())
    }

    fn on_validation_epoch_end(&self, run: &mut Run) -> Result<()> {
        self.log_sample(run)
    }

    fn on_train_start(&self, run: &mut Run) -> Result<()> {
        if run.global_step() > 0 {
            self.sampled_at.store(run.global_step(), Ordering::Relaxed);
        }
        Ok(())
    }

    fn on_train_end(&self, run: &mut Run) -> Result<()> {
        if self.sampled_at.load(Ordering::Relaxed) == run.global_step() {
            return Ok(());
        }
        self.log_sample(run)
    }

    /// Its hooks change nothing that a step reads.
    fn follow(&self, _: &Self) -> Result<()> {
        Ok(())
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        self.hparams.describe_export(export)
    }
}
