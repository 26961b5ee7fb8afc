//! Training a decoder to predict the tokens that count.

use std::sync::atomic::{AtomicUsize, Ordering};

use candle_lightning::nn::{frozen, lora};
use candle_lightning::optim::Linear;
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Pretrained, Weights};
use candle_lightning::{console, ensure_config};

use super::{LanguageHparams, export};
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
        let loss = self.decoder.loss(&batch.inputs, &batch.next, is_training)?;
        step.set_weight(batch.counted as f64)?;
        step.set_tokens(batch.tokens);
        step.log(&format!("{stage}_loss"), &loss)?.prog_bar(true);
        if !is_training {
            step.log(&format!("{stage}_perplexity"), metrics::perplexity(&loss, batch.counted)?)?;
        }
        Ok(loss)
    }

    /// A signal calls the sample off, so that the run is saved at once.
    fn log_sample(&self, run: &mut Run) -> Result<()> {
        let Some(writer) = &self.hparams.writer else { return Ok(()) };
        let Some(prompt) = &writer.prompt else { return Ok(()) };
        if run.is_sanity_checking() || !run.instances().is_first() {
            return Ok(());
        }
        self.sampled_at.store(run.global_step(), Ordering::Relaxed);
        let Some(written) = writer.write(&self.decoder, prompt, || run.is_stopping())? else {
            return Ok(());
        };
        console::info(format_args!("Sample: {}", writer.formatter.decode(&written)?));
        let whole = writer.formatter.decode(&[prompt.as_slice(), &written].concat())?;
        // Indented, so that TensorBoard does not read it as Markdown.
        run.log_text("sample", format!("    {}", whole.replace('\n', "\n    ")))
    }
}

impl LightningModule for LanguageModel {
    type Config = LanguageHparams;
    type Batch = TokenBatch;

    fn new(hparams: &LanguageHparams, vb: VarBuilder) -> Result<Self> {
        let architecture = hparams.architecture()?.with_dropout(hparams.dropout);
        let build = || hparams.adapters(&architecture).add_to(|| Decoder::new(&architecture, vb));
        let decoder = if hparams.has_frozen_base() {
            frozen::hold(hparams.base_format, build)
        } else {
            build()
        }?;
        Ok(Self { decoder, hparams: hparams.clone(), sampled_at: AtomicUsize::new(usize::MAX) })
    }

    fn pretrained(hparams: &LanguageHparams) -> Result<Option<Weights>> {
        if hparams.from_scratch {
            return Ok(None);
        }
        let source = &hparams.pretrained;
        ensure_config!(
            hparams.has_frozen_base()
                || !source.is_dir()
                || Pretrained::open(source)?.has_weights()?,
            "{source:?} has neither safetensors nor pytorch_model.bin; to start from random weights, give \
             model.from_scratch"
        );
        Ok(Some(hparams.architecture()?.weights(source)))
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

    /// Prints the answer to `data.prompt`, and returns its tokens.
    fn predict_step(&self, batch: &TokenBatch, step: &mut Step) -> Result<Tensor> {
        let writer = self.hparams.writer.as_ref().ok_or_else(|| {
            Error::Config(
                "outside the command line, call `generate` on the model's `decoder()`".into(),
            )
        })?;
        let prompt = batch.inputs.ids.get(0)?.to_vec1()?;
        let written = self.decoder.generate(&[prompt], &writer.generation)?.remove(0);
        if !step.is_compiling() {
            console::info(writer.formatter.decode(&written)?);
        }
        Ok(Tensor::new(vec![written], &Device::Cpu)?)
    }

    fn configure_optimizers(hparams: &LanguageHparams) -> Optimizers {
        let adamw =
            |lr| OptimizerConfig::new(AdamW::new(lr)).scheduler(Linear::new().warmup_epochs(0.1));
        if hparams.lora.rank > 0 {
            // Weights that come from a checkpoint are parameters, and not constants as published ones are.
            let frozen = adamw(2e-4).group(ParamGroup::named(["*"]).frozen(true));
            return frozen.group(ParamGroup::named([lora::PARAMETERS]).frozen(false)).into();
        }
        let lr = if hparams.from_scratch { 1e-3 } else { 2e-5 };
        adamw(lr).group(ParamGroup::max_rank(1).weight_decay(0.)).into()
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
