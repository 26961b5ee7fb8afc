//! The `model` section.

use std::path::PathBuf;
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::nn::lora::Adapters;
use candle_lightning::{Result, ensure_config};
use serde::{Deserialize, Serialize};

use super::Recipe;
use crate::adapters::continue_adapter;
use crate::encoder::{EncoderConfig, Pooling};
use crate::text::{ModelFiles, Sources};

/// A text needs room beside its special tokens.
const LEAST_LENGTH: usize = 3;

/// The `model` section.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EmbedderHparams {
    /// A hub id or a folder: a model of `sentence-transformers`, a plain encoder, or a PEFT adapter of either.
    pub pretrained: PathBuf,
    /// What the loss multiplies cosines by.
    pub scale: f64,
    /// `mean` or `cls`; by default as published.
    pub pooling: Option<Pooling>,
    /// Whether embeddings have a length of 1; by default as published.
    pub normalize: Option<bool>,
    /// The most tokens that are read of a text; by default as published.
    pub max_length: Option<usize>,
    /// Replaces every dropout rate.
    pub dropout: Option<f32>,
    /// With a rank above 0 and targets, only adapters are trained.
    pub lora: Adapters,
    /// Read from `pretrained`.
    pub architecture: Option<EncoderConfig>,
    /// Read from `pretrained`.
    pub published: Option<Recipe>,
    /// Of the tokenizer, so that a checkpoint is never used with another. It is filled in.
    pub files_hash: Option<String>,
    #[serde(skip)]
    pub(super) files: Option<Arc<ModelFiles>>,
}

impl Default for EmbedderHparams {
    fn default() -> Self {
        Self::new("sentence-transformers/all-MiniLM-L6-v2")
    }
}

impl EmbedderHparams {
    /// For training all of the model at `pretrained`.
    pub fn new(pretrained: impl Into<PathBuf>) -> Self {
        Self {
            pretrained: pretrained.into(),
            scale: 20.,
            pooling: None,
            normalize: None,
            max_length: None,
            dropout: None,
            lora: Adapters::default(),
            architecture: None,
            published: None,
            files_hash: None,
            files: None,
        }
    }

    pub(super) fn architecture(&self) -> Result<EncoderConfig> {
        self.architecture.map_or_else(|| EncoderConfig::read(&self.pretrained), Ok)
    }

    /// The published one, with what these change of it.
    pub fn recipe(&self) -> Result<Recipe> {
        let architecture = self.architecture()?;
        let published = self
            .published
            .clone()
            .map_or_else(|| Recipe::read(&self.pretrained, &architecture), Ok)?;
        let (max_length, most) =
            (self.max_length.unwrap_or(published.max_length), architecture.max_positions());
        ensure_config!(
            (LEAST_LENGTH..=most).contains(&max_length),
            "model.max_length must be between {LEAST_LENGTH} and the model's {most} positions, got {max_length}"
        );
        Ok(Recipe {
            max_length,
            pooling: self.pooling.unwrap_or(published.pooling),
            normalize: self.normalize.unwrap_or(published.normalize),
            ..published
        })
    }

    /// Finds the model's files, and fills in what they say.
    pub(super) fn resolve(&mut self, invocation: Invocation) -> Result<Arc<ModelFiles>> {
        let mut sources = Sources::new(&self.pretrained);
        let files = Arc::new(ModelFiles::for_run(&mut sources, &mut self.files_hash, invocation)?);
        self.pretrained = sources.model;
        if invocation.command == Command::Fit || self.architecture.is_none() {
            let architecture = EncoderConfig::read(&self.pretrained)?;
            self.published = Some(Recipe::read(&self.pretrained, &architecture)?);
            self.architecture = Some(architecture);
            continue_adapter(&mut self.lora, &self.pretrained, invocation)?;
        }
        Ok(self.files.insert(files).clone())
    }
}
