use std::path::Path;

use candle_lightning::Result;
use candle_lightning::nn::Init;
use serde::Serialize;
use serde_json::{Value, json};

use super::family::Family;
use super::gpt2::Gpt2Config;
use super::llama_config::LlamaConfig;
use crate::config::{self, Keys, deserialize_from_keys};

/// The keys of a decoder's `config.json` that shape it. Without a `model_type` they are GPT-2's.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "a program has few of them")]
pub enum DecoderConfig {
    /// Llama, or one of the many that differ from it only in details.
    Llama(LlamaConfig),
    /// GPT-2.
    Gpt2(Gpt2Config),
}

deserialize_from_keys!(DecoderConfig);

/// The name of the output layer.
pub(crate) const HEAD: &str = "lm_head";

/// What training may change of the embedding and the output layer.
#[derive(Clone, Copy)]
pub(crate) struct Vocabulary {
    pub size: usize,
    /// The rows of the published weights, if those are more or fewer.
    pub resized_from: Option<usize>,
    pub is_tied: bool,
}

impl DecoderConfig {
    /// What the `config.json` of a folder or a hub id says, for a model that does not start from its weights. A key
    /// that asks for other arithmetic than the model's is refused.
    pub fn read_file(source: impl AsRef<Path>) -> Result<Self> {
        config::read(source.as_ref(), Self::from_keys)
    }

    /// Refuses to export a model of this shape with the `config.json` of `source`, if that describes another
    /// even with the [`Self::vocabulary_keys`].
    pub fn check_described_by(&self, source: &Path) -> Result<()> {
        let found = Self::read_file(source)?.with_vocabulary(self.vocabulary());
        config::check_same(&self.clone().settled(), &found.settled(), source)
    }

    /// With one spelling for a tied head, which GPT-2 has by default.
    fn settled(mut self) -> Self {
        if let Self::Gpt2(config) = &mut self {
            config.tie_word_embeddings.get_or_insert(true);
        }
        self
    }

    /// The keys of a `config.json` that training may have changed.
    pub fn vocabulary_keys(&self) -> Value {
        json!({ "vocab_size": self.vocab_size(), "tie_word_embeddings": self.has_tied_head() })
    }

    fn from_keys(keys: Keys) -> Result<Self> {
        config::refuse_other_than(&keys, json!({ "is_causal": true }))?;
        match keys.get("model_type").and_then(Value::as_str).unwrap_or("gpt2").to_owned().as_str() {
            "gpt2" => Gpt2Config::from_keys(keys).map(Self::Gpt2),
            other => LlamaConfig::from_keys(other, keys).map(Self::Llama),
        }
    }

    /// With `rate` in place of every dropout rate, if it is given.
    pub fn with_dropout(mut self, rate: Option<f32>) -> Self {
        match (&mut self, rate) {
            (_, None) => {}
            (Self::Llama(config), Some(rate)) => config.set_dropout(rate),
            (Self::Gpt2(config), Some(rate)) => config.set_dropout(rate),
        }
        self
    }

    /// The number of token ids.
    pub fn vocab_size(&self) -> usize {
        match self {
            Self::Llama(config) => config.vocab_size,
            Self::Gpt2(config) => config.vocab_size,
        }
    }

    /// The most tokens that a text may have.
    pub fn max_positions(&self) -> usize {
        match self {
            Self::Llama(config) => config.max_positions(),
            Self::Gpt2(config) => config.n_positions,
        }
    }

    /// The ids that end a text.
    pub fn eos_tokens(&self) -> Vec<u32> {
        let ids = match self {
            Self::Llama(config) => &config.eos_token_id,
            Self::Gpt2(config) => &config.eos_token_id,
        };
        config::token_ids(ids)
    }

    /// The name of its class in `transformers`.
    pub fn class(&self) -> &'static str {
        match self {
            Self::Llama(config) => config.family.class(),
            Self::Gpt2(_) => "GPT2LMHeadModel",
        }
    }

    /// The layers that PEFT adapts by default.
    pub fn usual_lora_targets(&self) -> &'static [&'static str] {
        match self {
            Self::Llama(LlamaConfig { family: Family::Phi3 { .. }, .. }) => &["qkv_proj"],
            Self::Llama(_) => &["q_proj", "v_proj"],
            Self::Gpt2(_) => &["c_attn"],
        }
    }

    /// Those that it means by `all-linear`: all but the output layer, and any experts.
    pub fn all_lora_targets(&self) -> &'static [&'static str] {
        match self {
            Self::Llama(config) => match config.family {
                Family::Phi3 { .. } => &["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
                Family::Qwen3Moe(_) => &["q_proj", "k_proj", "v_proj", "o_proj"],
                Family::Granite4 { .. } => {
                    &["q_proj", "k_proj", "v_proj", "o_proj", "input_linear", "output_linear"]
                }
                _ => &["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
            },
            Self::Gpt2(_) => &["c_attn", "c_proj", "c_fc"],
        }
    }

    /// Whether the output layer has the embedding's weight.
    pub fn has_tied_head(&self) -> bool {
        self.vocabulary().is_tied
    }

    /// The dotted name of the tokens' embedding.
    pub(crate) fn embedding(&self) -> &'static str {
        match self {
            Self::Llama(_) => "model.embed_tokens",
            Self::Gpt2(_) => "transformer.wte",
        }
    }

    /// The layers that have a weight with a row for each token.
    pub(crate) fn tables(&self) -> Vec<&'static str> {
        [self.embedding()].into_iter().chain((!self.has_tied_head()).then_some(HEAD)).collect()
    }

    pub(crate) fn vocabulary(&self) -> Vocabulary {
        match self {
            Self::Llama(config) => Vocabulary {
                size: config.vocab_size,
                resized_from: config.resized_from,
                is_tied: config.tie_word_embeddings,
            },
            Self::Gpt2(config) => Vocabulary {
                size: config.vocab_size,
                resized_from: config.resized_from,
                is_tied: config.tie_word_embeddings != Some(false),
            },
        }
    }

    pub(crate) fn with_vocabulary(mut self, vocabulary: Vocabulary) -> Self {
        let Vocabulary { size, resized_from, is_tied } = vocabulary;
        let was_tied = self.has_tied_head();
        match &mut self {
            Self::Llama(config) => {
                (config.vocab_size, config.resized_from) = (size, resized_from);
                config.tie_word_embeddings = is_tied;
            }
            Self::Gpt2(config) => {
                (config.vocab_size, config.resized_from) = (size, resized_from);
                if is_tied != was_tied {
                    config.tie_word_embeddings = Some(is_tied);
                }
            }
        }
        self
    }

    /// With at least this many `tokens`. The rows that the published weights lack start as the mean of the others.
    #[must_use]
    pub fn grown_to(self, tokens: usize) -> Self {
        let Vocabulary { size, resized_from, is_tied } = self.vocabulary();
        if tokens <= size {
            return self;
        }
        let resized_from = resized_from.or(Some(size));
        self.with_vocabulary(Vocabulary { size: tokens, resized_from, is_tied })
    }

    pub(super) fn init(&self) -> Init {
        let stdev = match self {
            Self::Llama(config) => config.initializer_range,
            Self::Gpt2(config) => config.initializer_range,
        };
        Init::Randn { mean: 0., stdev }
    }

    /// Whether texts of so many `tokens` turn at other frequencies than short ones, which a cache of those does not fit.
    pub(super) fn is_long(&self, tokens: usize) -> bool {
        matches!(self, Self::Llama(config) if config.rope_parameters.is_long(tokens))
    }

    /// How far back some of its layers see, if that is limited.
    pub(super) fn window(&self) -> Option<usize> {
        match self {
            Self::Llama(config) => config.window(),
            Self::Gpt2(_) => None,
        }
    }
}
