use std::path::{Path, PathBuf};

use candle_lightning::nn::Activation;
use candle_lightning::weights::Weights;
use candle_lightning::{Result, ensure_config};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{self, Keys, deserialize_from_keys};

/// The keys of an encoder's `config.json` that shape it. Without a `model_type` they are DistilBERT's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct EncoderConfig(pub(super) Settings);

deserialize_from_keys!(EncoderConfig);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Bert,
    Roberta,
    DistilBert,
}

/// Under BERT's names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Settings {
    pub model_type: Kind,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub type_vocab_size: usize,
    pub pad_token_id: Option<u32>,
    pub hidden_act: Activation,
    pub layer_norm_eps: f64,
    pub hidden_dropout_prob: f32,
    pub attention_probs_dropout_prob: f32,
    pub classifier_dropout: Option<f32>,
    pub tie_word_embeddings: bool,
}

/// DistilBERT's names for BERT's keys.
const DISTILBERT_KEYS: [(&str, &str); 8] = [
    ("dim", "hidden_size"),
    ("hidden_dim", "intermediate_size"),
    ("n_layers", "num_hidden_layers"),
    ("n_heads", "num_attention_heads"),
    ("activation", "hidden_act"),
    ("dropout", "hidden_dropout_prob"),
    ("attention_dropout", "attention_probs_dropout_prob"),
    ("seq_classif_dropout", "classifier_dropout"),
];

/// What an encoder's hidden states are turned into.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Head {
    /// [`SequenceClassifier`](super::SequenceClassifier).
    Sequence,
    /// [`TokenClassifier`](super::TokenClassifier).
    Tokens,
    /// [`MaskedWords`](super::MaskedWords).
    MaskedWords,
    /// A bare [`Encoder`](super::Encoder), as for pooled embeddings.
    None,
}

impl EncoderConfig {
    /// That of a folder or a hub id. A key that asks for other arithmetic than the model's is refused.
    pub fn read(source: impl AsRef<Path>) -> Result<Self> {
        config::read(source.as_ref(), Self::from_keys)
    }

    /// Refuses to export a model of this shape with the `config.json` of `source`, if that describes another.
    pub fn check_described_by(&self, source: &Path) -> Result<()> {
        config::check_same(self, &Self::read(source)?, source)
    }

    fn from_keys(mut keys: Keys) -> Result<Self> {
        let kind = match keys.get("model_type").and_then(Value::as_str).unwrap_or("distilbert") {
            "bert" => Kind::Bert,
            "roberta" => Kind::Roberta,
            "distilbert" => Kind::DistilBert,
            other => {
                let known = "bert, roberta and distilbert";
                return Err(config::unknown_type(other, "an encoder's", known));
            }
        };
        let supported = json!({ "is_decoder": false, "position_embedding_type": "absolute" });
        config::refuse_other_than(&keys, supported)?;
        if kind == Kind::DistilBert {
            for (own, berts) in DISTILBERT_KEYS {
                if let Some(value) = keys.remove(own) {
                    keys.insert(berts.into(), value);
                }
            }
            keys.insert("layer_norm_eps".into(), json!(1e-12));
            keys.insert("type_vocab_size".into(), json!(0));
        }
        let defaults = json!({
            "model_type": kind,
            "max_position_embeddings": 512,
            "type_vocab_size": 2,
            "pad_token_id": u32::from(kind == Kind::Roberta),
            "hidden_act": "gelu",
            "layer_norm_eps": 1e-12,
            "hidden_dropout_prob": 0.1,
            "attention_probs_dropout_prob": 0.1,
            "classifier_dropout": (kind == Kind::DistilBert).then_some(0.2),
            "tie_word_embeddings": true,
        });
        let settings: Settings = config::parse(keys, defaults)?;
        let heads = settings.num_attention_heads;
        config::check_sizes(settings.num_hidden_layers, settings.hidden_size, heads)?;
        config::check_divides(heads, settings.hidden_size, "the width")?;
        ensure_config!(Self(settings).max_positions() > 0, "it leaves no position for a token");
        Ok(Self(settings))
    }

    /// The weights of `source` for a model with this `head`. Other heads are left out. If the source
    /// lacks this one, name its [layers](Self::head_layers) as `fresh`.
    pub fn weights(&self, source: impl Into<PathBuf>, head: Head) -> Weights {
        let prefix = self.0.prefix();
        let mut weights = Weights::new(source)
            .rename_suffix("LayerNorm.gamma", "LayerNorm.weight")
            .rename_suffix("LayerNorm.beta", "LayerNorm.bias");
        // A model that was saved without a head has no prefix.
        for layer in ["embeddings.", "encoder.", "transformer.", "pooler."] {
            weights = weights.rename(layer, format!("{prefix}.{layer}"));
        }
        // The output layer for masked words is the embedding again.
        let copies = ["cls.predictions.decoder", "lm_head.decoder", "vocab_projector.weight"];
        let others = ["cls.seq_relationship", "qa_outputs", "*.position_ids", "*.token_type_ids"];
        let own = self.head_layers(head);
        let heads = [Head::Sequence, Head::MaskedWords].map(|head| self.head_layers(head)).concat();
        let other_heads = heads.into_iter().filter(|layer| !own.contains(layer));
        let needs_pooler = head == Head::Sequence && self.0.model_type == Kind::Bert;
        let pooler = (!needs_pooler).then(|| format!("{prefix}.pooler"));
        weights.unused(copies).unused(others).unused(other_heads).unused(pooler)
    }

    /// The layers of `head`. BERT's pooler is not among them, since it is published with the encoder.
    pub fn head_layers(&self, head: Head) -> &'static [&'static str] {
        match (head, self.0.model_type) {
            (Head::None, _) => &[],
            (Head::Sequence, Kind::DistilBert) => &["pre_classifier", "classifier"],
            (Head::Sequence | Head::Tokens, _) => &["classifier"],
            (Head::MaskedWords, Kind::Bert) => &["cls.predictions"],
            (Head::MaskedWords, Kind::Roberta) => &["lm_head"],
            (Head::MaskedWords, Kind::DistilBert) => {
                &["vocab_transform", "vocab_layer_norm", "vocab_projector"]
            }
        }
    }

    /// The name of the class in `transformers` that has this `head`.
    pub fn class(&self, head: Head) -> String {
        let model = match self.0.model_type {
            Kind::Bert => "Bert",
            Kind::Roberta => "Roberta",
            Kind::DistilBert => "DistilBert",
        };
        let task = match head {
            Head::Sequence => "ForSequenceClassification",
            Head::Tokens => "ForTokenClassification",
            Head::MaskedWords => "ForMaskedLM",
            Head::None => "Model",
        };
        format!("{model}{task}")
    }

    /// With `rate` in place of every dropout rate, if it is given.
    pub fn with_dropout(self, rate: Option<f32>) -> Self {
        let Some(rate) = rate else { return self };
        Self(Settings {
            hidden_dropout_prob: rate,
            attention_probs_dropout_prob: rate,
            classifier_dropout: Some(rate),
            ..self.0
        })
    }

    /// The length of a hidden state.
    pub fn width(&self) -> usize {
        self.0.hidden_size
    }

    /// The most tokens that a text may have.
    pub fn max_positions(&self) -> usize {
        // RoBERTa's positions start after the padding's id.
        let reserved = if self.0.model_type == Kind::Roberta { 1 + self.pad_token() } else { 0 };
        self.0.max_position_embeddings.saturating_sub(reserved as usize)
    }

    /// The id to pad with.
    pub fn pad_token(&self) -> u32 {
        self.0.pad_token_id.unwrap_or(0)
    }
}

impl Settings {
    /// Of the encoder's tensors in a model with a head.
    pub fn prefix(&self) -> &'static str {
        match self.model_type {
            Kind::Bert => "bert",
            Kind::Roberta => "roberta",
            Kind::DistilBert => "distilbert",
        }
    }
}
