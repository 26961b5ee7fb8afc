//! A ResNet or a ViT for a folder of pictures.

mod data;
mod published;

use std::path::PathBuf;

use candle_lightning::check_count;
use candle_lightning::cli::Invocation;
use candle_lightning::data::Normalize;
use candle_lightning::optim::Cosine;
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Weights};
use candle_lightning_models::vision::{Preprocessing, VisionConfig};
pub use data::ImageData;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::classes;

/// The `model` section.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageHparams {
    /// A hub id such as `timm/resnet18.a1_in1k`, a folder or a file; without one a ResNet-18 trains from scratch.
    pub pretrained: Option<PathBuf>,
    /// The channels of a ResNet-18's first stage.
    pub width: usize,
    /// By default that of `pretrained`, or else ImageNet's.
    pub preprocessing: Preprocessing,
    /// By default the names of the data's folders.
    pub classes: Vec<String>,
    /// Read from `pretrained`, unless that is a ResNet-18 under the names of timm and torchvision.
    pub architecture: Option<VisionConfig>,
}

impl Default for ImageHparams {
    fn default() -> Self {
        let preprocessing = Preprocessing::default();
        Self { pretrained: None, width: 64, preprocessing, classes: Vec::new(), architecture: None }
    }
}

impl ImageHparams {
    fn architecture(&self) -> Result<VisionConfig> {
        self.architecture.clone().map_or_else(|| VisionConfig::resnet(18, self.width), Ok)
    }

    /// Takes from an earlier export what has not been given here.
    fn inherit(&mut self, earlier: Self, invocation: Invocation) -> Result<()> {
        if !invocation.is_given("width") {
            self.width = earlier.width;
        }
        if !invocation.is_given("architecture") {
            self.architecture = earlier.architecture;
        }
        if self.classes.is_empty() {
            self.classes = earlier.classes;
        }
        self.adopt_preprocessing(earlier.preprocessing, invocation)
    }

    /// Takes the keys that have not been given here.
    fn adopt_preprocessing(&mut self, other: Preprocessing, invocation: Invocation) -> Result<()> {
        let (own, mut adopted) = (json!(self.preprocessing), json!(other));
        for (key, value) in adopted.as_object_mut().into_iter().flatten() {
            if invocation.is_given(&format!("preprocessing.{key}")) {
                *value = own[key].clone();
            }
        }
        self.preprocessing = serde_json::from_value(adopted)
            .map_err(|error| Error::Config(format!("model.preprocessing: {error}")))?;
        Ok(())
    }
}

/// Takes batches of eight-bit pictures and their labels.
pub struct ImageClassifier {
    net: nn::SequentialT,
    hparams: ImageHparams,
}

impl LightningModule for ImageClassifier {
    type Config = ImageHparams;
    type Batch = (Tensor, Tensor);

    fn new(hparams: &ImageHparams, vb: VarBuilder) -> Result<Self> {
        check_count("model.width", hparams.width, 512)?;
        classes::check(&hparams.classes)?;
        let normalize = Normalize::new(&hparams.preprocessing.mean, &hparams.preprocessing.std);
        let classifier = hparams.architecture()?.classifier(hparams.classes.len(), vb)?;
        let net = nn::seq_t().add(normalize).add(classifier);
        Ok(Self { net, hparams: hparams.clone() })
    }

    fn pretrained(hparams: &ImageHparams) -> Result<Option<Weights>> {
        let Some(source) = &hparams.pretrained else { return Ok(None) };
        let architecture = hparams.architecture()?;
        let keeps_head = published::classes(source)? == hparams.classes;
        Ok(Some(architecture.weights(source).fresh((!keeps_head).then_some(architecture.head()))))
    }

    fn training_step(&self, (images, labels): &Self::Batch, step: &mut Step) -> Result<Tensor> {
        classes::train_loss(&self.net.forward_t(images, true)?, labels, step)
    }

    fn validation_step(&self, (images, labels): &Self::Batch, step: &mut Step) -> Result<()> {
        classes::log_scores("val", &self.net.forward_t(images, false)?, labels, step)
    }

    fn test_step(&self, (images, labels): &Self::Batch, step: &mut Step) -> Result<()> {
        classes::log_scores("test", &self.net.forward_t(images, false)?, labels, step)
    }

    fn predict_step(&self, (images, _): &Self::Batch, _: &mut Step) -> Result<Tensor> {
        Ok(self.net.forward_t(images, false)?)
    }

    fn configure_optimizers(_: &ImageHparams) -> Optimizers {
        let adamw = OptimizerConfig::new(AdamW::new(1e-3).weight_decay(0.05));
        adamw
            .scheduler(Cosine::new().warmup_epochs(0.5))
            .group(ParamGroup::max_rank(1).weight_decay(0.))
            .into()
    }

    fn class_names(&self) -> &[String] {
        &self.hparams.classes
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        published::describe(export, &self.hparams)?;
        export.record("preprocessing", &self.hparams.preprocessing)
    }
}
