//! One module for all the architectures, which the tests on CUDA use too.

use std::collections::HashMap;
use std::path::PathBuf;

use candle_lightning::TrainerBuilder;
use candle_lightning::prelude::*;
use candle_lightning::weights::Weights;
use candle_lightning_models::Tokens;
use candle_lightning_models::decoder::{Decoder, DecoderConfig};
use candle_lightning_models::encoder::{
    EncoderConfig, Head, MaskedWords, SequenceClassifier, TokenClassifier,
};
use candle_lightning_models::vision::VisionConfig;

use crate::support::{assert_close, fixture, fixture_path, values};

pub const DECODERS: [&str; 13] = [
    "llama",
    "llama-biased",
    "mistral",
    "ministral",
    "qwen2",
    "qwen3",
    "qwen3-moe",
    "gemma3",
    "phi3",
    "smollm3",
    "granite",
    "granite4",
    "gpt2",
];
pub const ENCODERS: [&str; 15] = [
    "bert-sequence",
    "bert-tokens",
    "bert-masked",
    "roberta-sequence",
    "roberta-tokens",
    "roberta-masked",
    "distilbert-sequence",
    "distilbert-tokens",
    "distilbert-masked",
    "xlm-roberta-sequence",
    "xlm-roberta-tokens",
    "xlm-roberta-masked",
    "modernbert-sequence",
    "modernbert-tokens",
    "modernbert-masked",
];
pub const PICTURES: [&str; 3] = ["resnet-basic", "resnet-bottleneck", "vit"];
const CLASSES: usize = 3;

pub fn folder(name: &str) -> PathBuf {
    fixture_path("models").join(name)
}

pub fn expected(name: &str) -> HashMap<String, Tensor> {
    fixture(&format!("models/{name}/expected"))
}

/// The inputs, their segments, and the labels.
pub type Inputs = (Tensor, Tensor, Tensor);

pub fn inputs(name: &str) -> Inputs {
    let all = expected(name);
    let segments = all.get("segments").unwrap_or(&all["labels"]);
    (all["inputs"].clone(), segments.clone(), all["labels"].clone())
}

#[expect(clippy::large_enum_variant, reason = "a test has one at a time")]
pub enum Network {
    Decoder(Decoder),
    Sequence(SequenceClassifier),
    Tokens(TokenClassifier),
    Masked(MaskedWords),
    Pictures(nn::SequentialT),
}

fn head_of(name: &str) -> Option<Head> {
    match name.rsplit('-').next()? {
        "sequence" => Some(Head::Sequence),
        "tokens" => Some(Head::Tokens),
        "masked" => Some(Head::MaskedWords),
        _ => None,
    }
}

impl Network {
    pub fn logits(&self, (inputs, segments, _): &Inputs, train: bool) -> Result<Tensor> {
        let tokens = Tokens::new(inputs).with_segments(segments);
        match self {
            Self::Decoder(decoder) => decoder.logits(&tokens, train),
            Self::Sequence(classifier) => classifier.logits(&tokens, train),
            Self::Tokens(classifier) => classifier.logits(&tokens, train),
            Self::Masked(guesser) => guesser.logits(&tokens, train),
            Self::Pictures(classifier) => Ok(classifier.forward_t(inputs, train)?),
        }
    }
}

impl LightningModule for Network {
    type Config = String;
    type Batch = Inputs;

    fn new(name: &String, vb: VarBuilder) -> Result<Self> {
        let source = folder(name);
        let encoder = || EncoderConfig::read(&source).map(|config| config.with_dropout(Some(0.)));
        Ok(match head_of(name) {
            Some(Head::Sequence) => {
                Self::Sequence(SequenceClassifier::new(&encoder()?, CLASSES, vb)?)
            }
            Some(Head::Tokens) => Self::Tokens(TokenClassifier::new(&encoder()?, CLASSES, vb)?),
            Some(_) => Self::Masked(MaskedWords::new(&encoder()?, vb)?),
            None if PICTURES.contains(&name.as_str()) => {
                Self::Pictures(VisionConfig::read(&source)?.classifier(CLASSES, vb)?)
            }
            None => Self::Decoder(Decoder::new(
                &DecoderConfig::read(&source)?.with_dropout(Some(0.)),
                vb,
            )?),
        })
    }

    fn pretrained(name: &String) -> Result<Option<Weights>> {
        let source = folder(name);
        Ok(Some(match head_of(name) {
            Some(head) => EncoderConfig::read(&source)?.weights(&source, head),
            None if PICTURES.contains(&name.as_str()) => {
                VisionConfig::read(&source)?.weights(&source)
            }
            None => DecoderConfig::read(&source)?.weights(&source),
        }))
    }

    fn training_step(&self, batch: &Inputs, step: &mut Step) -> Result<Tensor> {
        let (inputs, segments, labels) = batch;
        let tokens = Tokens::new(inputs).with_segments(segments);
        let loss = match self {
            Self::Decoder(decoder) => decoder.loss(&tokens, labels, true)?,
            Self::Masked(guesser) => guesser.loss(&tokens, labels, true)?,
            _ => {
                let logits = self.logits(batch, true)?.reshape(((), CLASSES))?;
                nn::loss::cross_entropy(&logits, &labels.flatten_all()?)?
            }
        };
        step.log("train_loss", &loss)?;
        Ok(loss)
    }

    /// An update then subtracts the gradient itself.
    fn configure_optimizers(_: &String) -> Optimizers {
        Sgd::new(1.).into()
    }
}

/// One update by `builder` has the loss and the gradients of `transformers`.
pub fn assert_step_matches(name: &str, builder: TrainerBuilder) -> Result<()> {
    let expected = expected(name);
    let start = Model::<Network>::new(&name.into(), 0)?;
    let fitted =
        builder.build()?.fit::<Network>(&name.into(), &DataLoader::repeating(inputs(name), 1))?;
    assert_close(name, &[fitted.report.metrics["train_loss"]], &values(&expected["loss"]), 1e-5);
    let ends = fitted.model.store().parameters();
    let is_gradient = |key: &&String| key.starts_with("gradient/") && !key.contains("running_");
    let published = expected.keys().filter(is_gradient).filter(|key| !key.ends_with("_tracked"));
    assert_eq!(ends.len(), published.count(), "{name}");
    for (start, end) in start.store().parameters().iter().zip(&ends) {
        let gradient = (start.tensor().as_tensor() - end.tensor().to_device(&Device::Cpu)?)?;
        let key = format!("gradient/{}", end.name());
        let published = expected.get(&key).unwrap_or_else(|| panic!("{name} has no {key}"));
        assert_close(&format!("{key} of {name}"), &values(&gradient), &values(published), 5e-5);
    }
    Ok(())
}
