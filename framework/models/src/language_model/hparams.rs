//! The `model` section, and what it takes from the model's own files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::nn::frozen::Format;
use candle_lightning::nn::lora::Adapters;
use candle_lightning::weights::Pretrained;
use candle_lightning::{Result, ensure_config};
use serde::{Deserialize, Serialize};

use super::writer::Writer;
use crate::decoder::DecoderConfig;
use crate::text::{Formatter, ModelFiles, Sources};

/// The `model` section.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LanguageHparams {
    /// A hub id or a folder, of a whole model or of a PEFT adapter.
    pub pretrained: PathBuf,
    /// With a rank above 0, only adapters are trained. Without targets they are where PEFT puts them, and
    /// `all-linear` puts them on every linear layer but the last.
    pub lora: Adapters,
    /// How frozen weights are held.
    pub base_format: Format,
    /// Replaces every dropout rate of the model.
    pub dropout: Option<f32>,
    /// Whether to start from random weights. Then `pretrained` needs none.
    pub from_scratch: bool,
    /// A hub id or a folder with another tokenizer than that of `pretrained`.
    pub tokenizer: Option<PathBuf>,
    /// A Jinja file, or a model whose chat template to use.
    pub chat_template: Option<PathBuf>,
    /// Read from `pretrained`.
    pub architecture: Option<DecoderConfig>,
    /// Of the tokenizer and the chat template, so that a checkpoint is never used with others. It is filled in.
    pub files_hash: Option<String>,
    #[serde(skip)]
    pub(super) writer: Option<Arc<Writer>>,
}

impl Default for LanguageHparams {
    fn default() -> Self {
        Self::new("HuggingFaceTB/SmolLM2-135M-Instruct")
    }
}

impl LanguageHparams {
    /// For training all of the model at `pretrained`.
    pub fn new(pretrained: impl Into<PathBuf>) -> Self {
        Self {
            pretrained: pretrained.into(),
            lora: Adapters::default(),
            base_format: Format::Auto,
            dropout: None,
            from_scratch: false,
            tokenizer: None,
            chat_template: None,
            architecture: None,
            files_hash: None,
            writer: None,
        }
    }

    /// The tokenizer and the chat template that these name.
    pub fn formatter(&self) -> Result<Formatter> {
        Formatter::with_template(self.tokenizer_source(), self.chat_template.as_deref())
    }

    pub(super) fn tokenizer_source(&self) -> &Path {
        self.tokenizer.as_ref().unwrap_or(&self.pretrained)
    }

    pub(super) fn sources(&self) -> Sources {
        Sources {
            model: self.pretrained.clone(),
            tokenizer: self.tokenizer.clone(),
            chat_template: self.chat_template.clone(),
        }
    }

    pub(super) fn architecture(&self) -> Result<DecoderConfig> {
        self.architecture.clone().map_or_else(|| DecoderConfig::read(&self.pretrained), Ok)
    }

    /// `lora`, with the layers spelled out.
    pub(super) fn adapters(&self, architecture: &DecoderConfig) -> Adapters {
        let mut adapters = self.lora.clone();
        let targets = match adapters.targets.as_slice() {
            [] if adapters.rank > 0 => architecture.usual_lora_targets(),
            [only] if only == "all-linear" => architecture.all_lora_targets(),
            _ => return adapters,
        };
        adapters.targets = targets.iter().map(|&target| target.into()).collect();
        adapters
    }

    /// Without adapters, a narrow format is for a model that is only evaluated.
    pub(super) fn has_frozen_base(&self) -> bool {
        self.lora.rank > 0 || !matches!(self.base_format, Format::Auto | Format::F32)
    }

    /// Finds the model's files, and fills in what they say.
    pub(super) fn resolve(&mut self, invocation: Invocation) -> Result<ModelFiles> {
        let mut sources = self.sources();
        let files = ModelFiles::for_run(&mut sources, &mut self.files_hash, invocation)?;
        Sources {
            model: self.pretrained,
            tokenizer: self.tokenizer,
            chat_template: self.chat_template,
        } = sources;
        // A checkpoint has all that was filled in, and may outlive the published model.
        if !invocation.is_from_checkpoint {
            self.follow_published(invocation)?;
        }
        Ok(files)
    }

    /// Refuses a tokenizer that has more tokens than the model.
    pub(super) fn fit_to(&mut self, formatter: &Formatter, _: Invocation) -> Result<()> {
        let last = formatter.tokenizer().get_vocab(true).into_values().max();
        let tokens = last.map_or(0, |last| last as usize + 1);
        let rows = self.architecture()?.vocab_size();
        ensure_config!(
            tokens <= rows,
            "the tokenizer of {:?} has {tokens} tokens, but the model's vocab_size is {rows}",
            self.tokenizer_source()
        );
        Ok(())
    }

    /// Takes the shape and the adapters of `pretrained`, and refuses keys that cannot go together.
    fn follow_published(&mut self, invocation: Invocation) -> Result<()> {
        let is_fit = invocation.command == Command::Fit;
        if is_fit || self.architecture.is_none() {
            self.architecture = Some(DecoderConfig::read(&self.pretrained)?);
        }
        let source = Pretrained::open(&self.pretrained)?;
        if let Some(published) = source.adapters()? {
            self.continue_adapters(published, invocation)?;
            // Adapters that were trained on quantized weights have learnt to make up for them.
            if let Some(exported) = source.recorded::<Self>("hparams")?
                && !invocation.is_given("base_format")
            {
                self.base_format = exported.base_format;
            }
        }
        ensure_config!(
            !self.from_scratch || !self.has_frozen_base(),
            "a model that starts from random weights takes neither model.lora nor model.base_format"
        );
        ensure_config!(
            !is_fit || self.lora.rank > 0 || !self.has_frozen_base(),
            "model.base_format is for frozen weights, and without a model.lora.rank none are frozen"
        );
        Ok(())
    }

    fn continue_adapters(&mut self, published: Adapters, invocation: Invocation) -> Result<()> {
        let is_given = |key: &str| invocation.is_given(&format!("lora.{key}"));
        let Adapters { rank, alpha, .. } = published;
        ensure_config!(
            (!is_given("rank") || self.lora.rank == rank)
                && (!is_given("alpha") || self.lora.alpha as f32 == alpha as f32),
            "{:?} is an adapter of rank {rank} and alpha {alpha}; leave out model.lora, or start from a merged export",
            self.pretrained
        );
        self.lora.rank = rank;
        if !is_given("alpha") {
            self.lora.alpha = alpha;
        }
        if !is_given("dropout") {
            self.lora.dropout = published.dropout;
        }
        if !is_given("targets") {
            self.lora.targets = published.targets;
        }
        Ok(())
    }
}
