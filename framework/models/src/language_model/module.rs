//! Training a decoder to predict the tokens that count.

use std::sync::atomic::{AtomicUsize, Ordering};

use candle_lightning::console;
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Weights};

use super::showing::abridged;
use super::{LanguageHparams, export, network};
use crate::decoder::Decoder;
use crate::text::{ModelFiles, TokenBatch};

/// Any [`Decoder`], trained in full or through adapters.
pub struct LanguageModel {
    decoder: Decoder,
    hparams: LanguageHparams,
    /// The update after which the latest sample was written, or the run was resumed.
    sampled_at: AtomicUsize,
}

impl LanguageModel {
    /// The network, to [`generate`](Decoder::generate) with.
    pub fn decoder(&self) -> &Decoder {
        &self.decoder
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
        let decoder = network::build(hparams, vb)?;
        Ok(Self { decoder, hparams: hparams.clone(), sampled_at: AtomicUsize::new(usize::MAX) })
    }

    fn pretrained(hparams: &LanguageHparams) -> Result<Option<Weights>> {
        network::published_weights(hparams)
    }

    fn training_step(&self, batch: &TokenBatch, step: &mut Step) -> Result<Tensor> {
        self.loss("train", batch, step)
    }

    fn validation_step(&self, batch: &TokenBatch, step: &mut Step) -> Result<()> {
        self.loss("val", batch, step).map(drop)
    }

    fn test_step(&self, batch: &TokenBatch, step: &mut Step) -> Result<()> {
        self.loss("test", batch, step).map(drop)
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
        network::optimizers(hparams)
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
        let hparams = &self.hparams;
        if let Some(writer) = &hparams.writer {
            return export::describe(export, hparams, &writer.files, &writer.formatter);
        }
        let files =
            ModelFiles::for_export(hparams.sources(), hparams.files_hash.as_deref(), export)?;
        export::describe(export, hparams, &files, &files.formatter()?)
    }
}
