//! Drawing each text towards the one that belongs to it, and away from all others of the update.

use candle_lightning::data::Batch;
use candle_lightning::ensure_config;
use candle_lightning::nn::frozen::{self, Format};
use candle_lightning::nn::{device, lora, ops};
use candle_lightning::prelude::*;
use candle_lightning::trainer::ExportAs;
use candle_lightning::weights::{Export, Weights};
use serde_json::json;

use super::retrieval::{Retrieval, Score};
use super::{EmbedderHparams, Recipe, Texts};
use crate::adapters::{train_all, train_only, warm_adamw};
use crate::encoder::{Encoder, Head};
use crate::text::ModelFiles;

/// An encoder that is trained with the `MultipleNegativesRankingLoss` of `sentence-transformers`.
pub struct TextEmbedder {
    encoder: Encoder,
    recipe: Recipe,
    hparams: EmbedderHparams,
}

/// Each row with a length of 1.
fn normalized(rows: &Tensor) -> Result<Tensor> {
    const LEAST_SQUARE: f64 = 1e-24;
    Ok(rows.broadcast_div(&rows.sqr()?.sum_keepdim(1)?.maximum(LEAST_SQUARE)?.sqrt()?)?)
}

impl TextEmbedder {
    /// An embedding of each of these tokenized `texts`, of (texts, width).
    pub fn embed(&self, texts: &[impl AsRef<[u32]>], train: bool) -> Result<Tensor> {
        let mut pooled = self.encoder.embed(texts, self.recipe.pooling, train)?;
        if pooled.dtype() != DType::F64 {
            pooled = pooled.to_dtype(DType::F32)?;
        }
        if self.recipe.normalize { normalized(&pooled) } else { Ok(pooled) }
    }

    /// The embeddings of each column, with a length of 1.
    fn columns(&self, batch: &Texts, train: bool) -> Result<Vec<Tensor>> {
        let columns = batch.by_column().len() / batch.size();
        ensure_config!(columns > 1, "each row needs an anchor and a text that belongs to it");
        Ok(normalized(&self.embed(batch.by_column(), train)?)?.chunk(columns, 0)?)
    }

    /// Each anchor must pick its own text out of those of all other `columns`.
    fn loss(&self, columns: &[Tensor]) -> Result<Tensor> {
        let (anchors, candidates) = (&columns[0], Tensor::cat(&columns[1..], 0)?);
        let own = device::moved(
            &Tensor::arange(0, anchors.dim(0)? as u32, &Device::Cpu)?,
            anchors.device(),
        )?;
        let scores = (ops::matmul(anchors, &candidates.t()?)? * self.hparams.scale)?;
        Ok(nn::loss::cross_entropy(&scores, &own)?)
    }

    fn evaluate(&self, stage: &str, batch: &Texts, step: &mut Step) -> Result<()> {
        let columns = self.columns(batch, false)?;
        step.log(&format!("{stage}_loss"), nn::precision::full(|| self.loss(&columns))?)?;
        let retrieval = Retrieval::of(batch, &Tensor::cat(&columns, 0)?)?;
        step.log(&format!("{stage}_accuracy_at_1"), retrieval.scored_by(Score::Accuracy))?;
        step.log(&format!("{stage}_ndcg_at_10"), retrieval.scored_by(Score::Ndcg))?.prog_bar(true);
        Ok(())
    }
}

impl LightningModule for TextEmbedder {
    type Config = EmbedderHparams;
    type Batch = Texts;

    fn new(hparams: &EmbedderHparams, vb: VarBuilder) -> Result<Self> {
        ensure_config!(
            hparams.scale > 0. && hparams.scale.is_finite(),
            "model.scale must be above 0, got {}",
            hparams.scale
        );
        let architecture = hparams.architecture()?.with_dropout(hparams.dropout);
        let build = || hparams.lora.add_to(|| Encoder::bare(&architecture, vb));
        let encoder =
            if hparams.lora.rank > 0 { frozen::hold(Format::Auto, build) } else { build() }?;
        Ok(Self { encoder, recipe: hparams.recipe()?, hparams: hparams.clone() })
    }

    fn pretrained(hparams: &EmbedderHparams) -> Result<Option<Weights>> {
        Ok(Some(hparams.architecture()?.bare_weights(&hparams.pretrained)))
    }

    fn has_global_loss(&self) -> bool {
        true
    }

    fn training_step(&self, batch: &Texts, step: &mut Step) -> Result<Tensor> {
        step.set_tokens(batch.by_column().iter().map(Vec::len).sum());
        step.features(&self.columns(batch, true)?)
    }

    fn global_loss(&self, columns: &[Tensor], step: &mut Step) -> Result<Tensor> {
        let loss = self.loss(columns)?;
        step.log("train_loss", &loss)?.prog_bar(true);
        Ok(loss)
    }

    fn validation_step(&self, batch: &Texts, step: &mut Step) -> Result<()> {
        self.evaluate("val", batch, step)
    }

    fn test_step(&self, batch: &Texts, step: &mut Step) -> Result<()> {
        self.evaluate("test", batch, step)
    }

    /// The embedding of each row's first text.
    fn predict_step(&self, batch: &Texts, _: &mut Step) -> Result<Tensor> {
        self.embed(&batch.by_column()[..batch.size()], false)
    }

    fn configure_optimizers(hparams: &EmbedderHparams) -> Optimizers {
        if hparams.lora.rank == 0 {
            return train_all(warm_adamw(2e-5));
        }
        let whole = hparams.lora.modules_to_save.iter().map(|layer| format!("*{layer}"));
        train_only(warm_adamw(2e-4), whole.chain([lora::PARAMETERS.into()]))
    }

    /// It has no hooks.
    fn follow(&self, _: &Self) -> Result<()> {
        Ok(())
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        let EmbedderHparams { pretrained, files, files_hash, lora, .. } = &self.hparams;
        let files = ModelFiles::held_or_for_export(
            files.as_ref(),
            pretrained,
            files_hash.as_deref(),
            export,
        )?;
        let architecture = self.hparams.architecture()?;
        architecture.check_described_by(files.model())?;
        files.add_to(export, &architecture.class(Head::None), json!({}))?;
        self.recipe.add_to(export, architecture.width());
        export.describe_adapter("task_type", "FEATURE_EXTRACTION");
        export.follow_adapters(lora);
        let mut exported = EmbedderHparams::new(pretrained);
        (exported.architecture, exported.published) =
            (Some(architecture), Some(self.recipe.clone()));
        if export.format() == ExportAs::Adapter {
            exported.lora = lora.clone();
        }
        export.record_hparams(&exported)
    }
}
