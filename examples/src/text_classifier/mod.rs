//! DistilBERT for a table of texts and labels.

mod data;
mod distilbert;

use std::path::PathBuf;

use candle_lightning::data::Padded;
use candle_lightning::optim::Linear;
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Weights};
pub use data::TextData;
use distilbert::DistilBert;
pub use distilbert::DistilBertConfig;
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};

use crate::{classes, text};

/// The `model` section.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TextHparams {
    /// A hub id or a folder.
    pub pretrained: PathBuf,
    /// Replaces every dropout rate.
    pub dropout: Option<f32>,
    /// By default the data's labels, in order.
    pub classes: Vec<String>,
    /// Read from `pretrained`.
    pub architecture: Option<DistilBertConfig>,
}

impl Default for TextHparams {
    fn default() -> Self {
        Self {
            pretrained: "distilbert/distilbert-base-uncased".into(),
            dropout: None,
            classes: Vec::new(),
            architecture: None,
        }
    }
}

impl TextHparams {
    fn architecture(&self) -> Result<DistilBertConfig> {
        self.architecture.map_or_else(|| text::config_of(&self.pretrained, "distilbert"), Ok)
    }
}

/// Takes batches of padded texts and their labels.
pub struct TextClassifier {
    net: DistilBert,
    hparams: TextHparams,
}

impl LightningModule for TextClassifier {
    type Config = TextHparams;
    type Batch = (Padded, Tensor);

    fn new(hparams: &TextHparams, vb: VarBuilder) -> Result<Self> {
        classes::check(&hparams.classes)?;
        let net = DistilBert::new(
            hparams.architecture()?.with_dropout(hparams.dropout),
            hparams.classes.len(),
            &vb,
        )?;
        Ok(Self { net, hparams: hparams.clone() })
    }

    fn pretrained(hparams: &TextHparams) -> Result<Option<Weights>> {
        // A model saved without a head has no prefix.
        let weights = Weights::new(&hparams.pretrained)
            .rename("embeddings.", "distilbert.embeddings.")
            .rename("transformer.", "distilbert.transformer.");
        let keeps_head = data::published_classes(&hparams.pretrained)? == hparams.classes;
        let head = ["pre_classifier", "classifier"].into_iter().filter(|_| !keeps_head);
        Ok(Some(weights.unused(["vocab_*", "qa_outputs", "*.position_ids"]).fresh(head)))
    }

    fn training_step(&self, (texts, labels): &Self::Batch, step: &mut Step) -> Result<Tensor> {
        classes::train_loss(&self.net.logits(texts, true)?, labels, step)
    }

    fn validation_step(&self, (texts, labels): &Self::Batch, step: &mut Step) -> Result<()> {
        classes::log_scores("val", &self.net.logits(texts, false)?, labels, step)
    }

    fn test_step(&self, (texts, labels): &Self::Batch, step: &mut Step) -> Result<()> {
        classes::log_scores("test", &self.net.logits(texts, false)?, labels, step)
    }

    fn predict_step(&self, (texts, _): &Self::Batch, _: &mut Step) -> Result<Tensor> {
        self.net.logits(texts, false)
    }

    fn configure_optimizers(_: &TextHparams) -> Optimizers {
        let adamw = OptimizerConfig::new(AdamW::new(5e-5));
        adamw
            .scheduler(Linear::new().warmup_epochs(0.1))
            .group(ParamGroup::max_rank(1).weight_decay(0.))
            .into()
    }

    fn class_names(&self) -> &[String] {
        &self.hparams.classes
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        let labels = || self.hparams.classes.iter().enumerate();
        let id2label: Map<_, _> =
            labels().map(|(id, name)| (id.to_string(), json!(name))).collect();
        let label2id: Map<_, _> = labels().map(|(id, name)| (name.clone(), json!(id))).collect();
        let changes = json!({ "id2label": id2label, "label2id": label2id, "problem_type": "single_label_classification" });
        text::export_folder(
            export,
            &self.hparams.pretrained,
            "DistilBertForSequenceClassification",
            changes,
        )
    }
}
