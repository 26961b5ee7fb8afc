//! What goes with a language model's weights.

use candle_lightning::Result;
use candle_lightning::trainer::ExportAs;
use candle_lightning::weights::{Export, Pretrained};
use serde_json::{Value, json};

use super::LanguageHparams;
use super::writer::stop_tokens;
use crate::folder::{self, GENERATION_FILE};
use crate::gguf::Gguf;
use crate::text::{Formatter, ModelFiles};

pub(super) fn describe(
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
    files.add_to(export, architecture.class(), json!({ "dtype": "float32" }))?;
    let mut generation = folder::json_if_any(&Pretrained::open(source)?, GENERATION_FILE)?;
    if !generation.is_object() {
        generation = json!({});
    }
    generation["eos_token_id"] = Value::from_iter(stop_tokens(source, &architecture, formatter)?);
    folder::add_json(export, GENERATION_FILE, &generation);

    // The export has its own tokenizer and template, and a merged one needs no adapters.
    let mut exported = LanguageHparams::new(&hparams.pretrained);
    exported.architecture = Some(architecture);
    if export.format() == ExportAs::Adapter {
        exported.lora = hparams.lora.clone();
        exported.base_format = hparams.base_format;
        export.describe_adapter("task_type", "CAUSAL_LM");
        export.describe_adapter("lora_dropout", hparams.lora.dropout);
    }
    export.record_hparams(&exported)
}
