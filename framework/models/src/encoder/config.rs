use std::path::{Path, PathBuf};

use candle_lightning::candle;
use candle_lightning::nn::{self, Activation, LayerNorm, LayerNormConfig, VarBuilder};
use candle_lightning::weights::Weights;
use candle_lightning::{Result, ensure_config};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::modern::{self, Modern};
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
    #[serde(rename = "xlm-roberta")]
    XlmRoberta,
    DistilBert,
    ModernBert,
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
    #[serde(rename = "modernbert", default, skip_serializing_if = "Option::is_none")]
    pub modern: Option<Modern>,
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
            "xlm-roberta" => Kind::XlmRoberta,
            "distilbert" => Kind::DistilBert,
            "modernbert" => Kind::ModernBert,
            other => {
                let known = "bert, roberta, xlm-roberta, distilbert and modernbert";
                return Err(config::unknown_type(other, "an encoder's", known));
            }
        };
        if kind != Kind::ModernBert {
            keys.remove(modern::KEY);
            let supported = json!({ "is_decoder": false, "position_embedding_type": "absolute" });
            config::refuse_other_than(&keys, supported)?;
        } else if keys.get(modern::KEY).is_none_or(Value::is_null) {
            modern::translate(&mut keys)?;
        }
        if kind == Kind::DistilBert {
            config::rename(&mut keys, DISTILBERT_KEYS);
            keys.insert("layer_norm_eps".into(), json!(1e-12));
            keys.insert("type_vocab_size".into(), json!(0));
        }
        let defaults = json!({
            "model_type": kind,
            "max_position_embeddings": 512,
            "type_vocab_size": 2,
            "pad_token_id": u32::from(kind.is_roberta()),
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
        for (modern, is_windowed) in
            settings.modern.iter().flat_map(|modern| [(modern, false), (modern, true)])
        {
            modern.rope(is_windowed).check(settings.hidden_size / heads, false)?;
        }
        ensure_config!(Self(settings).max_positions() > 0, "it leaves no position for a token");
        Ok(Self(settings))
    }

    /// The weights of `source` for a model with this `head`. Other heads are left out. If the source
    /// lacks this one, name its [layers](Self::head_layers) as `fresh`.
    pub fn weights(&self, source: impl Into<PathBuf>, head: Head) -> Weights {
        let prefix = self.0.prefix();
        // A model that was saved without a head has no prefix.
        let layers =
            ["embeddings.", "encoder.", "transformer.", "pooler.", "layers.", "final_norm."];
        let rename = |weights: Weights, layer| weights.rename(layer, format!("{prefix}.{layer}"));
        self.without_other_heads(layers.into_iter().fold(Weights::new(source), rename), head)
    }

    /// The weights of `source` for [`Encoder::bare`](super::Encoder::bare).
    pub fn bare_weights(&self, source: impl Into<PathBuf>) -> Weights {
        let weights = Weights::new(source).rename(format!("{}.", self.0.prefix()), "");
        self.without_other_heads(weights, Head::None).unused(["pooler"])
    }

    fn without_other_heads(&self, weights: Weights, head: Head) -> Weights {
        let weights = weights
            .rename_suffix("LayerNorm.gamma", "LayerNorm.weight")
            .rename_suffix("LayerNorm.beta", "LayerNorm.bias");
        // The output layer for masked words is the embedding again.
        let copies = [
            "cls.predictions.decoder",
            "lm_head.decoder",
            "vocab_projector.weight",
            "decoder.weight",
        ];
        let others = ["cls.seq_relationship", "qa_outputs", "*.position_ids", "*.token_type_ids"];
        let layers_of =
            |head| self.head_layers(head).iter().copied().chain(self.layer_before(head));
        let own = Vec::from_iter(layers_of(head));
        let heads = [Head::Sequence, Head::MaskedWords].into_iter().flat_map(layers_of);
        let pooler = Some(format!("{}.pooler", self.0.prefix()))
            .filter(|name| !own.contains(&name.as_str()));
        weights
            .unused(copies)
            .unused(others)
            .unused(heads.filter(|layer| !own.contains(layer)))
            .unused(pooler)
    }

    /// The layer between the encoder and this `head` that is as a rule published with the encoder, if there is one.
    pub fn layer_before(&self, head: Head) -> Option<&'static str> {
        match (head, self.0.model_type) {
            (Head::Sequence, Kind::Bert) => Some("bert.pooler"),
            (Head::Sequence | Head::Tokens | Head::MaskedWords, Kind::ModernBert) => Some("head"),
            _ => None,
        }
    }

    /// The layers of `head`, without [any before it](Self::layer_before).
    pub fn head_layers(&self, head: Head) -> &'static [&'static str] {
        match (head, self.0.model_type) {
            (Head::None, _) => &[],
            (Head::Sequence, Kind::DistilBert) => &["pre_classifier", "classifier"],
            (Head::Sequence | Head::Tokens, _) => &["classifier"],
            (Head::MaskedWords, Kind::Bert) => &["cls.predictions"],
            (Head::MaskedWords, Kind::Roberta | Kind::XlmRoberta) => &["lm_head"],
            (Head::MaskedWords, Kind::ModernBert) => &["decoder"],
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
            Kind::XlmRoberta => "XLMRoberta",
            Kind::DistilBert => "DistilBert",
            Kind::ModernBert => "ModernBert",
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
        let mut modern = self.0.modern;
        modern.iter_mut().for_each(|modern| modern.mlp_dropout = rate);
        Self(Settings {
            modern,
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
        let reserved = if self.0.model_type.is_roberta() { 1 + self.pad_token() } else { 0 };
        self.0.max_position_embeddings.saturating_sub(reserved as usize)
    }

    /// The id to pad with.
    pub fn pad_token(&self) -> u32 {
        self.0.pad_token_id.unwrap_or(0)
    }
}

impl Kind {
    pub fn is_roberta(self) -> bool {
        matches!(self, Self::Roberta | Self::XlmRoberta)
    }
}

impl Settings {
    /// Of the encoder's tensors in a model with a head.
    pub fn prefix(&self) -> &'static str {
        match self.model_type {
            Kind::Bert => "bert",
            Kind::Roberta | Kind::XlmRoberta => "roberta",
            Kind::DistilBert => "distilbert",
            Kind::ModernBert => "model",
        }
    }

    pub fn norm(&self, vb: VarBuilder) -> candle::Result<LayerNorm> {
        let affine = self.modern.is_none_or(|modern| modern.norm_bias);
        nn::layer_norm(
            self.hidden_size,
            LayerNormConfig { eps: self.layer_norm_eps, remove_mean: true, affine },
            vb,
        )
    }
}
