//! What goes with a language model's weights.

use std::collections::HashSet;
use std::path::Path;

use candle_lightning::nn::lora::Adapters;
use candle_lightning::trainer::ExportAs;
use candle_lightning::weights::{Export, Pretrained};
use candle_lightning::{Result, ensure_config};
use serde_json::{Value, json};

use super::LanguageHparams;
use super::writer::stop_tokens;
use crate::decoder::{DecoderConfig, HEAD, Vocabulary};
use crate::folder::{self, GENERATION_FILE};
use crate::gguf::Gguf;
use crate::text::{Formatter, ModelFiles};

impl LanguageHparams {
    /// For [`on_export`](candle_lightning::LightningModule::on_export): makes the `export` one that `transformers`, PEFT or
    /// llama.cpp loads, with the tokenizer and the chat template.
    pub fn describe_export(&self, export: &mut Export) -> Result<()> {
        if let Some(writer) = &self.writer {
            return describe(export, self, &writer.files, &writer.formatter);
        }
        let files = ModelFiles::for_export(self.sources(), self.files_hash.as_deref(), export)?;
        describe(export, self, &files, &files.formatter()?)
    }
}

fn describe(
    export: &mut Export,
    hparams: &LanguageHparams,
    files: &ModelFiles,
    formatter: &Formatter,
) -> Result<()> {
    let source = files.model();
    let architecture = hparams.architecture()?;
    if export.format() == ExportAs::Gguf {
        let gguf = Gguf::new(&architecture, formatter)?;
        export.write_gguf_with(move |path, weights| gguf.write(path, weights));
        return Ok(());
    }
    architecture.check_described_by(source)?;
    // `transformers` loads a model in the type that this names, and the export sets it to that of the weights.
    let mut changes = architecture.vocabulary_keys();
    changes["dtype"] = json!("float32");
    files.add_to(export, architecture.class(), changes)?;
    let mut generation = folder::json_if_any(&Pretrained::open(source)?, GENERATION_FILE)?;
    if !generation.is_object() {
        generation = json!({});
    }
    generation["eos_token_id"] = Value::from_iter(stop_tokens(source, &architecture, formatter)?);
    folder::add_json(export, GENERATION_FILE, &generation);

    // The export has its own tokenizer and template, and a merged one needs no adapters.
    let mut exported = LanguageHparams::new(&hparams.pretrained);
    if export.format() == ExportAs::Adapter {
        exported.lora = hparams.lora.clone();
        exported.base_format = hparams.base_format;
        describe_adapter(export, &architecture, &hparams.lora, source)?;
    }
    exported.architecture = Some(architecture);
    export.record_hparams(&exported)
}

/// Gives PEFT what it needs to make the same embedding and head of the base at `source`.
fn describe_adapter(
    export: &mut Export,
    architecture: &DecoderConfig,
    adapters: &Adapters,
    source: &Path,
) -> Result<()> {
    let mut adapters = architecture.spelled_out(adapters);
    ensure_config!(
        !architecture.has_adapted_experts(&adapters),
        "PEFT holds a layer's experts as one tensor, and would leave out their adapters; use export_as=merged"
    );
    let embedding = architecture.embedding();
    let Vocabulary { size, resized_from, is_tied } = architecture.vocabulary();
    let rows = adapters.trained_rows(embedding);
    let would_be_tied =
        rows.is_some() && adapters.trained_rows(HEAD).is_none_or(|own| Some(own) == rows);
    ensure_config!(
        is_tied || !would_be_tied || !DecoderConfig::read_file(source)?.has_tied_head(),
        "the config.json of {source:?} ties the head, so PEFT would give that the embedding's trained rows, but this \
         model's head is its own; use export_as=merged, or set tie_word_embeddings to false there"
    );

    let has_all_new_rows = |table: &&str| {
        let trained = HashSet::<_>::from_iter(adapters.trained_rows(table).unwrap_or_default());
        resized_from
            .is_none_or(|from| from < size && (from..size).all(|id| trained.contains(&(id as u32))))
    };
    // One of two tables that the base ties would be taken for both.
    if !architecture.tables().iter().all(has_all_new_rows) {
        for table in architecture.tables() {
            export.add_to_adapter(format!("{table}.weight"), format!("{table}.weight"));
        }
    }
    if is_tied && adapters.changes(embedding) {
        let shared: &[_] = if adapters.trains_in_full(&format!("{embedding}.weight")) {
            adapters.modules_to_save.push(HEAD.into());
            &[("weight", "weight")]
        } else {
            &[("lora_A", "lora_B"), ("lora_B", "lora_A"), ("lora_scale", "lora_scale")]
        };
        for (of_head, of_embedding) in shared {
            export
                .add_to_adapter(format!("{HEAD}.{of_head}"), format!("{embedding}.{of_embedding}"));
        }
        export.describe_adapter("ensure_weight_tying", true);
    }
    export.describe_adapter("task_type", "CAUSAL_LM");
    export.follow_adapters(&adapters);
    Ok(())
}
