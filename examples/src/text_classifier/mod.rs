//! An encoder for a table of texts and labels.

mod data;
mod sample;
mod task;

use std::path::PathBuf;
use std::sync::Arc;

use candle_lightning::data::Padded;
use candle_lightning::nn::frozen::{self, Format};
use candle_lightning::nn::lora::{self, Adapters};
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Pretrained, Weights};
use candle_lightning_models::adapters::{train_all, train_only, warm_adamw};
use candle_lightning_models::encoder::{EncoderConfig, Head, SequenceClassifier};
use candle_lightning_models::folder;
use candle_lightning_models::text::ModelFiles;
pub use data::TextData;
use serde::{Deserialize, Serialize};
pub use task::Task;

/// How the name of a class of `transformers` ends if it has our head.
const HEAD: &str = "ForSequenceClassification";

/// The `model` section.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TextHparams {
    /// A hub id or a folder.
    pub pretrained: PathBuf,
    /// Replaces every dropout rate.
    pub dropout: Option<f32>,
    /// With a rank above 0 and targets, only adapters and the head are trained. A PEFT adapter brings its own.
    pub lora: Adapters,
    /// By default that of a model that has a head, or else `single_label`.
    pub task: Task,
    /// By default the data's labels, in order.
    pub classes: Vec<String>,
    /// Read from `pretrained`.
    pub architecture: Option<EncoderConfig>,
    /// Of the tokenizer, so that a checkpoint is never used with another. It is filled in.
    pub files_hash: Option<String>,
    #[serde(skip)]
    files: Option<Arc<ModelFiles>>,
}

impl Default for TextHparams {
    fn default() -> Self {
        Self {
            pretrained: "distilbert/distilbert-base-uncased".into(),
            dropout: None,
            lora: Adapters::default(),
            task: Task::default(),
            classes: Vec::new(),
            architecture: None,
            files_hash: None,
            files: None,
        }
    }
}

impl TextHparams {
    fn architecture(&self) -> Result<EncoderConfig> {
        self.architecture.map_or_else(|| EncoderConfig::read(&self.pretrained), Ok)
    }

    /// `lora`, beside which the head is trained in full.
    fn adapters(&self, architecture: &EncoderConfig) -> Adapters {
        let mut adapters = self.lora.clone();
        for &layer in architecture.head_layers(Head::Sequence) {
            let is_saved = |saved: &String| saved.split('.').next() == Some(layer);
            if adapters.rank > 0 && !adapters.modules_to_save.iter().any(is_saved) {
                adapters.modules_to_save.push(layer.into());
            }
        }
        adapters
    }
}

/// Takes batches of padded texts and their labels or scores.
pub struct TextClassifier {
    net: SequenceClassifier,
    hparams: TextHparams,
}

impl LightningModule for TextClassifier {
    type Config = TextHparams;
    type Batch = (Padded, Tensor);

    fn new(hparams: &TextHparams, vb: VarBuilder) -> Result<Self> {
        hparams.task.check(&hparams.classes)?;
        let architecture = hparams.architecture()?.with_dropout(hparams.dropout);
        let plain = || SequenceClassifier::new(&architecture, hparams.classes.len(), vb);
        let build = || hparams.adapters(&architecture).add_to(plain);
        let net = if hparams.lora.rank > 0 { frozen::hold(Format::Auto, build) } else { build() }?;
        Ok(Self { net, hparams: hparams.clone() })
    }

    fn pretrained(hparams: &TextHparams) -> Result<Option<Weights>> {
        let source = &hparams.pretrained;
        let architecture = hparams.architecture()?;
        let weights = architecture.weights(source, Head::Sequence);
        if folder::published_labels(source, HEAD)? == hparams.classes {
            return Ok(Some(weights));
        }
        // A model that was saved for another task may lack the layer before the head.
        let names = Pretrained::open(source)?.names()?;
        let is_missing = |layer: &&str| {
            let own = format!("{}.", layer.rsplit('.').next().unwrap_or(layer));
            !names
                .iter()
                .any(|name| name.starts_with(&own) || name.starts_with(&format!("{layer}.")))
        };
        let head = architecture.head_layers(Head::Sequence).iter().copied();
        Ok(Some(
            weights.fresh(head).fresh(architecture.layer_before(Head::Sequence).filter(is_missing)),
        ))
    }

    fn training_step(&self, (texts, targets): &Self::Batch, step: &mut Step) -> Result<Tensor> {
        let loss = self.hparams.task.loss(&self.net.logits(&texts.into(), true)?, targets)?;
        step.log("train_loss", &loss)?;
        Ok(loss)
    }

    fn validation_step(&self, (texts, targets): &Self::Batch, step: &mut Step) -> Result<()> {
        self.hparams.task.log_scores("val", &self.net.logits(&texts.into(), false)?, targets, step)
    }

    fn test_step(&self, (texts, targets): &Self::Batch, step: &mut Step) -> Result<()> {
        self.hparams.task.log_scores("test", &self.net.logits(&texts.into(), false)?, targets, step)
    }

    fn predict_step(&self, (texts, _): &Self::Batch, _: &mut Step) -> Result<Tensor> {
        self.net.logits(&texts.into(), false)
    }

    fn configure_optimizers(hparams: &TextHparams) -> Optimizers {
        if hparams.lora.rank == 0 {
            return train_all(warm_adamw(5e-5));
        }
        let whole = hparams.lora.modules_to_save.iter().map(|layer| format!("*{layer}"));
        let trained = whole.chain([lora::PARAMETERS.into(), "*classifier".into()]);
        train_only(warm_adamw(5e-4), trained)
    }

    /// Predictions would be reported with the one likeliest of these.
    fn class_names(&self) -> &[String] {
        if self.hparams.task == Task::SingleLabel { &self.hparams.classes } else { &[] }
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        let TextHparams { pretrained, task, classes, files_hash, files, .. } = &self.hparams;
        let files = ModelFiles::held_or_for_export(
            files.as_ref(),
            pretrained,
            files_hash.as_deref(),
            export,
        )?;
        let mut changes = folder::label_keys(classes);
        changes["problem_type"] = task.problem_type().into();
        let architecture = self.hparams.architecture()?;
        architecture.check_described_by(files.model())?;
        export.describe_adapter("task_type", "SEQ_CLS");
        export.follow_adapters(&self.hparams.adapters(&architecture));
        files.add_to(export, &architecture.class(Head::Sequence), changes)
    }
}
