//! GPT-2, or another decoder, for a text file, in full or with LoRA.

mod data;
mod sample;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_lightning::console;
use candle_lightning::data::Padded;
use candle_lightning::nn::{LoraConfig, lora};
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Weights};
use candle_lightning_models::Tokens;
use candle_lightning_models::adapters::{train_all, train_only, warm_adamw};
use candle_lightning_models::decoder::{Decoder, DecoderConfig};
use candle_lightning_models::text::ModelFiles;
pub use data::Corpus;
use sample::Sampler;
use serde::{Deserialize, Serialize};

/// The `model` section.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpt2Hparams {
    /// A hub id or a folder.
    pub pretrained: PathBuf,
    /// Replaces every dropout rate.
    pub dropout: Option<f32>,
    /// With a rank above 0, only adapters of attention are trained.
    pub lora: LoraConfig,
    /// Read from `pretrained`.
    pub architecture: Option<DecoderConfig>,
    /// Of the tokenizer, so that a checkpoint is never used with another. It is filled in.
    pub files_hash: Option<String>,
    #[serde(skip)]
    files: Option<Arc<ModelFiles>>,
    #[serde(skip)]
    sampler: Option<Arc<Sampler>>,
}

impl Default for Gpt2Hparams {
    fn default() -> Self {
        Self {
            pretrained: "distilbert/distilgpt2".into(),
            dropout: None,
            lora: LoraConfig::default(),
            architecture: None,
            files_hash: None,
            files: None,
            sampler: None,
        }
    }
}

impl Gpt2Hparams {
    fn architecture(&self) -> Result<DecoderConfig> {
        self.architecture.clone().map_or_else(|| DecoderConfig::read(&self.pretrained), Ok)
    }
}

/// Takes batches of padded texts, and predicts each token but the first.
pub struct Gpt2 {
    net: Decoder,
    hparams: Gpt2Hparams,
    /// The updates that had been made when training began or was resumed.
    first_step: AtomicUsize,
}

impl Gpt2 {
    fn mean_loss(&self, batch: &Padded, train: bool) -> Result<Tensor> {
        let len = batch.ids.dim(1)? - 1;
        // No token sees the padding, which comes after it.
        let inputs = Tokens::new(&batch.ids.narrow(1, 0, len)?);
        let next = batch.ids.narrow(1, 1, len)?;
        // Choosing the positions that count would make the host wait for a GPU.
        if batch.tokens == batch.ids.elem_count() && !next.device().is_cpu() {
            let (hidden, head) = (self.net.hidden(&inputs, train)?, self.net.head());
            return Ok(nn::loss::linear_cross_entropy_by(usize::MAX, &hidden, head, &next)?);
        }
        let ignored = Tensor::full(u32::MAX, next.shape(), next.device())?;
        let counted = batch.mask.narrow(1, 1, len)?.where_cond(&next, &ignored)?;
        self.net.loss(&inputs, &counted, train)
    }

    /// The step is weighted by its tokens, so the loss is their mean however they are batched.
    fn loss(&self, stage: &str, batch: &Padded, step: &mut Step) -> Result<Tensor> {
        let loss = self.mean_loss(batch, stage == "train")?;
        let tokens = batch.tokens - batch.ids.dim(0)?;
        step.set_weight(tokens as f64)?;
        step.set_tokens(tokens);
        step.log(&format!("{stage}_loss"), &loss)?;
        step.log(&format!("{stage}_perplexity"), metrics::perplexity(&loss, tokens)?)?
            .prog_bar(true);
        Ok(loss)
    }

    fn print_sample(&self, run: &mut Run) -> Result<()> {
        let Some(sampler) = self.hparams.sampler.as_ref().filter(|_| run.instances().is_first())
        else {
            return Ok(());
        };
        let Some(sample) = sampler.write(&self.net, run)? else { return Ok(()) };
        console::info(format_args!("Sample: {sample}"));
        // Indented, so that TensorBoard does not read it as Markdown.
        run.log_text("sample", format!("    {}", sample.replace('\n', "\n    ")))
    }
}

impl LightningModule for Gpt2 {
    type Config = Gpt2Hparams;
    type Batch = Padded;

    fn new(hparams: &Gpt2Hparams, vb: VarBuilder) -> Result<Self> {
        let architecture = hparams.architecture()?.with_dropout(hparams.dropout);
        let targets = architecture.usual_lora_targets().iter().filter(|_| hparams.lora.rank > 0);
        let net = hparams.lora.on(targets.copied()).add_to(|| Decoder::new(&architecture, vb))?;
        Ok(Self { net, hparams: hparams.clone(), first_step: AtomicUsize::new(0) })
    }

    fn pretrained(hparams: &Gpt2Hparams) -> Result<Option<Weights>> {
        Ok(Some(hparams.architecture()?.weights(&hparams.pretrained)))
    }

    fn training_step(&self, batch: &Padded, step: &mut Step) -> Result<Tensor> {
        self.loss("train", batch, step)
    }

    fn validation_step(&self, batch: &Padded, step: &mut Step) -> Result<()> {
        self.loss("val", batch, step).map(drop)
    }

    fn test_step(&self, batch: &Padded, step: &mut Step) -> Result<()> {
        self.loss("test", batch, step).map(drop)
    }

    /// The logits of the token that would follow each text.
    fn predict_step(&self, Padded { ids, mask, .. }: &Padded, _: &mut Step) -> Result<Tensor> {
        let last = |mask: &Vec<u8>| {
            vec![mask.iter().map(|&is_token| u32::from(is_token)).sum::<u32>() - 1]
        };
        let places =
            Tensor::new(mask.to_vec2()?.iter().map(last).collect::<Vec<_>>(), &Device::Cpu)?;
        let hidden = nn::ops::pick_tokens(&self.net.hidden(&Tokens::new(ids), false)?, &places)?;
        Ok(hidden.squeeze(1)?.apply(self.net.head())?)
    }

    fn configure_optimizers(hparams: &Gpt2Hparams) -> Optimizers {
        match hparams.lora.rank {
            0 => train_all(warm_adamw(5e-5)),
            _ => train_only(warm_adamw(5e-4), [lora::PARAMETERS.into()]),
        }
    }

    fn on_train_start(&self, run: &mut Run) -> Result<()> {
        self.first_step.store(run.global_step(), Ordering::Relaxed);
        Ok(())
    }

    fn on_train_end(&self, run: &mut Run) -> Result<()> {
        let first_step = self.first_step.load(Ordering::Relaxed);
        let had_finished = first_step > 0 && first_step == run.global_step();
        if had_finished { Ok(()) } else { self.print_sample(run) }
    }

    fn on_test_end(&self, run: &mut Run) -> Result<()> {
        self.print_sample(run)
    }

    /// Its hooks change nothing that a step reads.
    fn follow(&self, _: &Self) -> Result<()> {
        Ok(())
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        let Gpt2Hparams { pretrained, files_hash, files, .. } = &self.hparams;
        let files = ModelFiles::held_or_for_export(
            files.as_ref(),
            pretrained,
            files_hash.as_deref(),
            export,
        )?;
        let architecture = self.hparams.architecture()?;
        architecture.check_described_by(files.model())?;
        files.add_to(export, architecture.class(), architecture.vocabulary_keys())
    }
}

/// [`Gpt2`] from random weights, for benchmarks and tests. Its `architecture` must be given.
pub struct UntrainedGpt2(Gpt2);

impl LightningModule for UntrainedGpt2 {
    type Config = Gpt2Hparams;
    type Batch = Padded;

    fn new(hparams: &Gpt2Hparams, vb: VarBuilder) -> Result<Self> {
        Gpt2::new(hparams, vb).map(Self)
    }

    fn training_step(&self, batch: &Padded, step: &mut Step) -> Result<Tensor> {
        self.0.training_step(batch, step)
    }

    fn configure_optimizers(_: &Gpt2Hparams) -> Optimizers {
        AdamW::new(1e-4).into()
    }
}
