//! What goes with a language model's weights.

use candle_lightning::Result;
use candle_lightning::trainer::ExportAs;
use candle_lightning::weights::{Export, Pretrained};
use serde_json::{Value, json};

use super::LanguageHparams;
use super::writer::{GENERATION_FILE, stop_tokens};
use crate::folder;
use crate::gguf::Gguf;
use crate::text::{ChatTemplate, Formatter};

pub(super) fn describe(
    export: &mut Export,
    hparams: &LanguageHparams,
    formatter: &Formatter,
) -> Result<()> {
    let source = &hparams.pretrained;
    let architecture = hparams.architecture()?;
    if export.format() == ExportAs::Gguf {
        let gguf = Gguf::new(&architecture, formatter)?;
        export.write_gguf_with(move |path, weights| gguf.write(path, weights));
        return Ok(());
    }
    // `transformers` loads a model in the type that this names, and the export sets it to that of the weights.
    folder::add_config(export, source, architecture.class(), json!({ "dtype": "float32" }))?;
    folder::add_tokenizer(export, hparams.tokenizer_source())?;
    if let Some(template) = formatter.template().filter(|_| hparams.chat_template.is_some()) {
        export.add_file(ChatTemplate::FILE, template.text());
    }
    let mut generation = folder::json_if_any(&Pretrained::open(source)?, GENERATION_FILE)?;
    if !generation.is_object() {
        generation = json!({});
    }
    generation["eos_token_id"] = Value::from_iter(stop_tokens(source, &architecture, formatter)?);
    folder::add_json(export, GENERATION_FILE, &generation);

    // The export has its own tokenizer and template, and a merged one needs no adapters.
    let mut exported = LanguageHparams::new(source);
    exported.architecture = Some(architecture);
    if export.format() == ExportAs::Adapter {
        exported.lora = hparams.lora.clone();
        exported.base_format = hparams.base_format;
        export.describe_adapter("task_type", "CAUSAL_LM");
        export.describe_adapter("lora_dropout", hparams.lora.dropout);
    }
    export.record_hparams(&exported)
}
