//! Encoders with the heads that `transformers` gives them.

use candle_lightning::ensure_config;
use candle_lightning::nn::{Activation, Dropout, Linear, SequentialT, init, ops};
use candle_lightning::prelude::*;

use super::body::{Encoder, Pooling};
use super::config::{EncoderConfig, Kind, Settings};
use super::modern::ClassifierPooling;
use crate::Tokens;

/// What ModernBERT has before each of its heads. It is empty for the others.
fn modern_transform(settings: &Settings, vb: &VarBuilder) -> Result<nn::Sequential> {
    let (Some(modern), width) = (settings.modern, settings.hidden_size) else {
        return Ok(nn::seq());
    };
    let dense = nn::linear_b(width, width, modern.classifier_bias, vb.pp("head.dense"))?;
    Ok(nn::seq()
        .add(dense)
        .add(modern.classifier_activation)
        .add(settings.norm(vb.pp("head.norm"))?))
}

/// Logits or scores for a whole text or a pair: `AutoModelForSequenceClassification`.
pub struct SequenceClassifier {
    encoder: Encoder,
    pooling: Pooling,
    head: SequentialT,
}

impl SequenceClassifier {
    /// With this many `outputs`.
    pub fn new(config: &EncoderConfig, outputs: usize, vb: VarBuilder) -> Result<Self> {
        let settings = &config.0;
        let width = settings.hidden_size;
        let encoder = Encoder::new(config, vb.clone())?;
        let dropout =
            Dropout::new(settings.classifier_dropout.unwrap_or(settings.hidden_dropout_prob));
        let square = |name| nn::linear(width, width, vb.pp(name));
        let (pooler, last) = match settings.model_type {
            Kind::Bert => {
                (nn::seq_t().add(square("bert.pooler.dense")?).add_fn(ops::tanh), "classifier")
            }
            Kind::ModernBert => (nn::seq_t().add(modern_transform(settings, &vb)?), "classifier"),
            Kind::Roberta | Kind::XlmRoberta => {
                let pooler = nn::seq_t().add(dropout.clone()).add(square("classifier.dense")?);
                (pooler.add_fn(ops::tanh), "classifier.out_proj")
            }
            Kind::DistilBert => {
                (nn::seq_t().add(square("pre_classifier")?).add(Activation::Relu), "classifier")
            }
        };
        let head = pooler.add(dropout).add(nn::linear(width, outputs, vb.pp(last))?);
        let is_mean = settings
            .modern
            .is_some_and(|modern| modern.classifier_pooling == ClassifierPooling::Mean);
        Ok(Self { encoder, pooling: if is_mean { Pooling::Mean } else { Pooling::First }, head })
    }

    /// Of (rows, outputs).
    pub fn logits(&self, tokens: &Tokens, train: bool) -> Result<Tensor> {
        Ok(self.encoder.pooled(tokens, self.pooling, train)?.apply_t(&self.head, train)?)
    }
}

/// Logits for each token, as for named entities: `AutoModelForTokenClassification`.
pub struct TokenClassifier {
    encoder: Encoder,
    head: SequentialT,
}

impl TokenClassifier {
    /// With this many `classes`.
    pub fn new(config: &EncoderConfig, classes: usize, vb: VarBuilder) -> Result<Self> {
        let settings = &config.0;
        let own_rate =
            settings.classifier_dropout.filter(|_| settings.model_type != Kind::DistilBert);
        Ok(Self {
            encoder: Encoder::new(config, vb.clone())?,
            head: nn::seq_t()
                .add(modern_transform(settings, &vb)?)
                .add(Dropout::new(own_rate.unwrap_or(settings.hidden_dropout_prob)))
                .add(nn::linear(settings.hidden_size, classes, vb.pp("classifier"))?),
        })
    }

    /// Of (rows, tokens, classes).
    pub fn logits(&self, tokens: &Tokens, train: bool) -> Result<Tensor> {
        Ok(self.encoder.hidden(tokens, train)?.apply_t(&self.head, train)?)
    }
}

/// Guesses the words that are masked: `AutoModelForMaskedLM`.
pub struct MaskedWords {
    encoder: Encoder,
    transform: nn::Sequential,
    output: Linear,
}

impl MaskedWords {
    /// Its output layer is tied to the embedding.
    pub fn new(config: &EncoderConfig, vb: VarBuilder) -> Result<Self> {
        let settings = &config.0;
        ensure_config!(settings.tie_word_embeddings, "masked words need tie_word_embeddings");
        let width = settings.hidden_size;
        let encoder = Encoder::new(config, vb.clone())?;
        let transform = |dense, activation, norm| -> Result<_> {
            Ok(nn::seq()
                .add(nn::linear(width, width, vb.pp(dense))?)
                .add(activation)
                .add(settings.norm(vb.pp(norm))?))
        };
        let (transform, bias) = match settings.model_type {
            Kind::Bert => (
                transform(
                    "cls.predictions.transform.dense",
                    settings.hidden_act,
                    "cls.predictions.transform.LayerNorm",
                )?,
                "cls.predictions.bias",
            ),
            Kind::Roberta | Kind::XlmRoberta => (
                transform("lm_head.dense", Activation::Gelu, "lm_head.layer_norm")?,
                "lm_head.bias",
            ),
            Kind::DistilBert => (
                transform("vocab_transform", settings.hidden_act, "vocab_layer_norm")?,
                "vocab_projector.bias",
            ),
            Kind::ModernBert => (modern_transform(settings, &vb)?, "decoder.bias"),
        };
        let has_bias = settings.modern.is_none_or(|modern| modern.decoder_bias);
        let bias = has_bias
            .then(|| vb.get_with_hints(settings.vocab_size, bias, init::ZERO))
            .transpose()?;
        let output = encoder.words.tied_head(bias);
        Ok(Self { encoder, transform, output })
    }

    /// Of (rows, tokens, vocabulary).
    pub fn logits(&self, tokens: &Tokens, train: bool) -> Result<Tensor> {
        Ok(self.encoder.hidden(tokens, train)?.apply(&self.transform)?.apply(&self.output)?)
    }

    /// The mean cross-entropy against `labels`, which are -100 but at the masked words. Only those get logits.
    pub fn loss(&self, tokens: &Tokens, labels: &Tensor, train: bool) -> Result<Tensor> {
        let hidden = self.encoder.hidden(tokens, train)?.apply(&self.transform)?;
        Ok(nn::loss::linear_cross_entropy(&hidden, &self.output, labels)?)
    }
}
