//! The `model` section, and what it takes from the model's own files.

mod objective;
mod reference;
mod vocabulary;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::nn::frozen::Format;
use candle_lightning::nn::lora::Adapters;
use candle_lightning::weights::Pretrained;
use candle_lightning::{Result, ensure_config};
use serde::{Deserialize, Serialize};

pub use self::objective::{Grpo, Objective};
use self::reference::References;
use super::reward::Reward;
use super::writer::Writer;
use crate::adapters::continue_adapter;
use crate::decoder::DecoderConfig;
use crate::text::{Formatter, ModelFiles, Sources};

/// The `model` section.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LanguageHparams {
    /// A hub id or a folder, of a whole model or of a PEFT adapter.
    pub pretrained: PathBuf,
    /// `sft`, `dpo` or `grpo`.
    pub objective: Objective,
    /// DPO's β, by default 0.1; or the weight of GRPO's KL term, by default 0.
    pub beta: Option<f64>,
    /// The model that those compare with; by default the one that the run started from.
    pub reference: Option<PathBuf>,
    /// For `grpo`.
    pub grpo: Grpo,
    /// For `grpo`, which takes their sum. They are not saved, so give them again to resume.
    #[serde(skip)]
    pub rewards: Vec<Reward>,
    /// With a rank above 0, only adapters are trained. Without targets they are where PEFT puts them, and
    /// `all-linear` puts them on every linear layer but the last. Without `trainable_token_indices`, the rows of new
    /// tokens and of the template's untrained ones are trained too.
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
    /// Special tokens to add to the tokenizer, such as a template's markers. The embeddings grow to hold them.
    pub added_tokens: Vec<String>,
    /// Read from `pretrained`.
    pub architecture: Option<DecoderConfig>,
    /// Of the tokenizer and the chat template, so that a checkpoint is never used with others. It is filled in.
    pub files_hash: Option<String>,
    /// The `weights` that the run started from, if it needs them as its reference. It is filled in.
    pub first_weights: Option<PathBuf>,
    /// Of the reference's weights, so that a run is never compared with others. It is filled in.
    pub reference_hash: Option<String>,
    #[serde(skip)]
    pub(super) writer: Option<Arc<Writer>>,
    #[serde(skip)]
    references: References,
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
            objective: Objective::Sft,
            beta: None,
            reference: None,
            grpo: Grpo::default(),
            rewards: Vec::new(),
            lora: Adapters::default(),
            base_format: Format::Auto,
            dropout: None,
            from_scratch: false,
            tokenizer: None,
            chat_template: None,
            added_tokens: Vec::new(),
            architecture: None,
            files_hash: None,
            first_weights: None,
            reference_hash: None,
            writer: None,
            references: References::default(),
        }
    }

    /// The tokenizer and the chat template that these name.
    pub fn formatter(&self) -> Result<Formatter> {
        self.sources().formatter()
    }

    /// That of the run's own files, if a command line has read them.
    pub(super) fn formatter_in_use(&self) -> Result<Formatter> {
        self.writer.as_ref().map_or_else(|| self.formatter(), |writer| Ok(writer.formatter.clone()))
    }

    fn tokenizer_source(&self) -> &Path {
        self.tokenizer.as_ref().unwrap_or(&self.pretrained)
    }

    pub(super) fn sources(&self) -> Sources {
        Sources {
            model: self.pretrained.clone(),
            tokenizer: self.tokenizer.clone(),
            chat_template: self.chat_template.clone(),
            added_tokens: self.added_tokens.clone(),
        }
    }

    /// Of the model that is trained.
    pub(super) fn architecture(&self) -> Result<DecoderConfig> {
        let published = self.architecture.clone().map_or_else(|| self.read_architecture(), Ok)?;
        Ok(published.adapted_by(&self.lora))
    }

    fn read_architecture(&self) -> Result<DecoderConfig> {
        let read = if self.from_scratch { DecoderConfig::read_file } else { DecoderConfig::read };
        read(&self.pretrained)
    }

    /// Without adapters, a narrow format is for a model that is only evaluated.
    pub(super) fn has_frozen_base(&self) -> bool {
        self.lora.rank > 0 || !matches!(self.base_format, Format::Auto | Format::F32)
    }

    /// Finds the model's files, and fills in what they say.
    pub(super) fn resolve(&mut self, invocation: Invocation) -> Result<ModelFiles> {
        self.check_objective()?;
        let mut sources = self.sources();
        let files = ModelFiles::for_run(&mut sources, &mut self.files_hash, invocation)?;
        Sources {
            model: self.pretrained,
            tokenizer: self.tokenizer,
            chat_template: self.chat_template,
            added_tokens: self.added_tokens,
        } = sources;
        // A checkpoint has all that was filled in, and may outlive the published model.
        if !invocation.is_from_checkpoint {
            self.follow_published(invocation)?;
        }
        self.settle_reference(invocation)?;
        Ok(files)
    }

    /// Takes the shape and the adapters of `pretrained`, and refuses keys that cannot go together.
    fn follow_published(&mut self, invocation: Invocation) -> Result<()> {
        let is_fit = invocation.command == Command::Fit;
        if is_fit || self.architecture.is_none() {
            self.architecture = Some(self.read_architecture()?);
        }
        if continue_adapter(&mut self.lora, &self.pretrained, invocation)? {
            // Adapters that were trained on quantized weights have learnt to make up for them.
            if let Some(exported) =
                Pretrained::open(&self.pretrained)?.recorded::<Self>("hparams")?
                && !invocation.is_given("base_format")
            {
                self.base_format = exported.base_format;
            }
        }
        let is_inherited =
            !invocation.is_given("lora.dropout") || invocation.is_recorded("lora.dropout");
        if is_fit && self.objective != Objective::Sft && is_inherited {
            self.lora.dropout = 0.;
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
}
