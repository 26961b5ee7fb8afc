//! GPT-2 for a text file, in full or with LoRA.

mod data;
mod model;
mod sample;

use std::path::PathBuf;
use std::sync::Arc;

use candle_lightning::console;
use candle_lightning::data::Padded;
use candle_lightning::nn::{LoraConfig, lora};
use candle_lightning::optim::Linear;
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Weights};
pub use data::Corpus;
pub use model::Gpt2Config;
use model::Transformer;
use sample::Sampler;
use serde::{Deserialize, Serialize};

use crate::text;

/// The `model` section.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpt2Hparams {
    /// A hub id or a folder.
    pub pretrained: PathBuf,
    /// Replaces every dropout rate.
    pub dropout: Option<f32>,
    /// With a rank above 0, only adapters of the queries, keys and values are trained.
    pub lora: LoraConfig,
    /// Read from `pretrained`.
    pub architecture: Option<Gpt2Config>,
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
            sampler: None,
        }
    }
}

impl Gpt2Hparams {
    fn architecture(&self) -> Result<Gpt2Config> {
        self.architecture.map_or_else(|| text::config_of(&self.pretrained, "gpt2"), Ok)
    }
}

/// Takes batches of padded texts, and predicts each token but the first.
pub struct Gpt2 {
    net: Transformer,
    hparams: Gpt2Hparams,
}

impl Gpt2 {
    /// The logits of every token that follows another, and those tokens. Padding costs no logits.
    fn predict_tokens(&self, batch: &Padded, train: bool) -> Result<(Tensor, Tensor)> {
        let len = batch.ids.dim(1)? - 1;
        let inputs = batch.ids.narrow(1, 0, len)?;
        let next = batch.ids.narrow(1, 1, len)?.flatten_all()?;
        // Reading the mask would make the host wait for a GPU.
        if batch.tokens == batch.ids.elem_count() {
            return Ok((self.net.logits(&inputs, None, train)?, next));
        }
        let is_token = batch.mask.narrow(1, 1, len)?.flatten_all()?.to_vec1::<u8>()?;
        let (places, targets): (Vec<u32>, Vec<u32>) = (0..)
            .zip(next.to_vec1::<u32>()?)
            .filter(|&(place, _)| is_token[place as usize] != 0)
            .unzip();
        Ok((
            self.net.logits(&inputs, Some(&places), train)?,
            Tensor::new(targets, inputs.device())?,
        ))
    }

    /// The step is weighted by its tokens, so the loss is their mean however they are batched.
    fn loss(&self, stage: &str, batch: &Padded, step: &mut Step) -> Result<Tensor> {
        let (logits, targets) = self.predict_tokens(batch, stage == "train")?;
        let (loss, tokens) = (nn::loss::cross_entropy(&logits, &targets)?, targets.elem_count());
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
        let sample = sampler.write(&self.net)?;
        console::info(format_args!("Sample: {sample}"));
        // Indented, so that TensorBoard does not read it as Markdown.
        run.log_text("sample", format!("    {}", sample.replace('\n', "\n    ")))
    }
}

impl LightningModule for Gpt2 {
    type Config = Gpt2Hparams;
    type Batch = Padded;

    fn new(hparams: &Gpt2Hparams, vb: VarBuilder) -> Result<Self> {
        let net = Transformer::new(
            hparams.architecture()?.with_dropout(hparams.dropout),
            hparams.lora,
            &vb.pp("transformer"),
        )?;
        Ok(Self { net, hparams: hparams.clone() })
    }

    fn pretrained(hparams: &Gpt2Hparams) -> Result<Option<Weights>> {
        // The first GPT-2 was published without the prefix. `attn.bias` is a stored causal mask.
        let prefixed =
            |weights: Weights, layer| weights.rename(layer, format!("transformer.{layer}"));
        let weights = ["wte.", "wpe.", "h.", "ln_f."]
            .into_iter()
            .fold(Weights::new(&hparams.pretrained), prefixed);
        Ok(Some(weights.unused(["*.attn.bias", "*.attn.masked_bias", "lm_head"])))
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
        let last = |(row, mask): (usize, Vec<u8>)| {
            (row * mask.len() + mask.iter().filter(|&&is_token| is_token != 0).count() - 1) as u32
        };
        self.net.logits(
            ids,
            Some(&mask.to_vec2()?.into_iter().enumerate().map(last).collect::<Vec<_>>()),
            false,
        )
    }

    fn configure_optimizers(hparams: &Gpt2Hparams) -> Optimizers {
        let adamw =
            |lr| OptimizerConfig::new(AdamW::new(lr)).scheduler(Linear::new().warmup_epochs(0.1));
        match hparams.lora.rank {
            0 => adamw(5e-5).group(ParamGroup::max_rank(1).weight_decay(0.)),
            _ => adamw(5e-4)
                .group(ParamGroup::named(["*"]).frozen(true))
                .group(ParamGroup::named([lora::PARAMETERS]).frozen(false)),
        }
        .into()
    }

    fn on_train_end(&self, run: &mut Run) -> Result<()> {
        self.print_sample(run)
    }

    fn on_test_end(&self, run: &mut Run) -> Result<()> {
        self.print_sample(run)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        text::export_folder(
            export,
            &self.hparams.pretrained,
            "GPT2LMHeadModel",
            serde_json::Value::Null,
        )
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
