//! Classifiers of pictures: ResNet and ViT.

mod preprocessing;
mod resnet;
mod vit;

use std::path::{Path, PathBuf};

use candle_lightning::nn::{SequentialT, VarBuilder};
use candle_lightning::weights::Weights;
use candle_lightning::{Error, Result};
pub use preprocessing::{Preprocessing, Resample};
pub use resnet::ResNetConfig;
use serde::Serialize;
use serde_json::Value;
pub use vit::VitConfig;

use crate::config::{self, Keys, deserialize_from_keys};

/// The keys of a `config.json` that shape a model of pictures.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum VisionConfig {
    /// A ResNet of `transformers`, timm or torchvision.
    ResNet(ResNetConfig),
    /// A vision transformer of `transformers`.
    Vit(VitConfig),
}

deserialize_from_keys!(VisionConfig);

impl VisionConfig {
    /// That of a folder or a hub id. A key that asks for other arithmetic than the model's is refused.
    pub fn read(source: impl AsRef<Path>) -> Result<Self> {
        config::read(source.as_ref(), Self::from_keys)
    }

    /// A ResNet of 18, 34, 50, 101 or 152 `layers` under the tensor names of timm and torchvision. Its
    /// `width` is 64 as published.
    pub fn resnet(layers: usize, width: usize) -> Result<Self> {
        ResNetConfig::torchvision(layers, width).map(Self::ResNet)
    }

    fn from_keys(keys: Keys) -> Result<Self> {
        if let Some(name) = keys.get("architecture").and_then(Value::as_str) {
            config::refuse_other_than(&keys, serde_json::json!({ "model_args": {} }))?;
            let layers = name.strip_prefix("resnet").and_then(|layers| layers.parse().ok());
            let unknown =
                || Error::Config(format!("of timm's models only ResNets are read, not {name:?}"));
            return Self::resnet(layers.ok_or_else(unknown)?, 64);
        }
        match keys.get("model_type").and_then(Value::as_str).unwrap_or_default() {
            "resnet" => ResNetConfig::from_keys(keys).map(Self::ResNet),
            "vit" => VitConfig::from_keys(keys).map(Self::Vit),
            other => {
                Err(config::unknown_type(other, "that of a model of pictures", "resnet and vit"))
            }
        }
    }

    /// From normalised pictures of (batch, channels, height, width) to the logits of so many `classes`.
    pub fn classifier(&self, classes: usize, vb: VarBuilder) -> Result<SequentialT> {
        match self {
            Self::ResNet(config) => resnet::classifier(config, classes, &vb),
            Self::Vit(config) => vit::classifier(config, classes, &vb),
        }
    }

    /// The weights of `source`. For other classes than its own, name the [`head`](Self::head) as `fresh`.
    pub fn weights(&self, source: impl Into<PathBuf>) -> Weights {
        // A model that was saved without a head has no prefix.
        let (prefix, layers) = match self {
            Self::ResNet(_) => ("resnet", &["embedder.", "encoder."][..]),
            Self::Vit(_) => ("vit", &["embeddings.", "encoder.", "layernorm."][..]),
        };
        let mut weights = Weights::new(source);
        for layer in layers {
            weights = weights.rename(*layer, format!("{prefix}.{layer}"));
        }
        weights.unused(matches!(self, Self::Vit(_)).then_some("*pooler"))
    }

    /// The name of the last layer.
    pub fn head(&self) -> &'static str {
        match self {
            Self::ResNet(config) if config.has_torchvision_names => "fc",
            Self::ResNet(_) => "classifier.1",
            Self::Vit(_) => "classifier",
        }
    }

    /// The name of its class in `transformers`, unless it is timm's or torchvision's.
    pub fn class(&self) -> Option<&'static str> {
        match self {
            Self::ResNet(config) if config.has_torchvision_names => None,
            Self::ResNet(_) => Some("ResNetForImageClassification"),
            Self::Vit(_) => Some("ViTForImageClassification"),
        }
    }

    /// The height and width that its pictures must have, if they must.
    pub fn image_size(&self) -> Option<usize> {
        match self {
            Self::ResNet(_) => None,
            Self::Vit(config) => Some(config.image_size),
        }
    }
}
