//! One of an encoder's layers.

use candle_lightning::candle::{D, Result, Tensor};
use candle_lightning::nn::{self, Dropout, LayerNorm, SequentialT, VarBuilder, ops};

use super::config::{Kind, Settings};
use crate::self_attention::{AttentionConfig, SelfAttention, Sight};

pub(super) struct Layer {
    attention: SelfAttention,
    attention_dropout: Dropout,
    /// ModernBERT's first layer has none, since the embedding ends in one.
    attention_norm: Option<LayerNorm>,
    mlp: SequentialT,
    mlp_norm: LayerNorm,
    /// Whether each norm comes before its part, and not after the residual.
    is_pre_norm: bool,
    pub is_windowed: bool,
}

/// The names of a layer's parts.
struct Names {
    layers: &'static str,
    attention: (&'static str, &'static [&'static str]),
    attention_norm: &'static str,
    up: &'static str,
    down: &'static str,
    mlp_norm: &'static str,
}

const BERT: Names = Names {
    layers: "encoder.layer",
    attention: ("attention", &["self.query", "self.key", "self.value", "output.dense"]),
    attention_norm: "attention.output.LayerNorm",
    up: "intermediate.dense",
    down: "output.dense",
    mlp_norm: "output.LayerNorm",
};

const DISTILBERT: Names = Names {
    layers: "transformer.layer",
    attention: ("attention", &["q_lin", "k_lin", "v_lin", "out_lin"]),
    attention_norm: "sa_layer_norm",
    up: "ffn.lin1",
    down: "ffn.lin2",
    mlp_norm: "output_layer_norm",
};

const MODERNBERT: Names = Names {
    layers: "layers",
    attention: ("attn", &["Wqkv", "Wo"]),
    attention_norm: "attn_norm",
    up: "mlp.Wi",
    down: "mlp.Wo",
    mlp_norm: "mlp_norm",
};

impl Layer {
    /// `vb` is the encoder's. It returns the layer with the end of its name.
    pub fn new(settings: &Settings, index: usize, vb: &VarBuilder) -> Result<(String, Self)> {
        let &Settings { hidden_size: width, intermediate_size: inner, hidden_act, modern, .. } =
            settings;
        let (names, attention_dropout) = match settings.model_type {
            Kind::DistilBert => (&DISTILBERT, 0.),
            Kind::ModernBert => (&MODERNBERT, settings.attention_probs_dropout_prob),
            _ => (&BERT, settings.hidden_dropout_prob),
        };
        let vb = vb.pp(names.layers).pp(index);
        let has_bias = modern.is_none_or(|modern| modern.attention_bias);
        let attention = AttentionConfig {
            width,
            heads: settings.num_attention_heads,
            dropout: settings.attention_probs_dropout_prob,
            qkv_bias: has_bias,
            output_bias: has_bias,
            names: names.attention.1,
        };
        let attention = SelfAttention::new(attention, &vb.pp(names.attention.0))?;
        let has_first_norm = modern.is_none() || index > 0;
        let attention_norm =
            has_first_norm.then(|| settings.norm(vb.pp(names.attention_norm))).transpose()?;
        let mlp = match modern {
            None => nn::seq_t()
                .add(nn::linear(width, inner, vb.pp(names.up))?)
                .add(hidden_act)
                .add(nn::linear(inner, width, vb.pp(names.down))?)
                .add(Dropout::new(settings.hidden_dropout_prob)),
            Some(modern) => nn::seq_t()
                .add(nn::linear_b(width, 2 * inner, modern.mlp_bias, vb.pp(names.up))?)
                .add_fn(move |x| {
                    hidden_act
                        .gated(&x.narrow(D::Minus1, 0, inner)?, &x.narrow(D::Minus1, inner, inner)?)
                })
                .add(Dropout::new(modern.mlp_dropout))
                .add(nn::linear_b(inner, width, modern.mlp_bias, vb.pp(names.down))?),
        };
        let layer = Self {
            attention,
            attention_dropout: Dropout::new(attention_dropout),
            attention_norm,
            mlp,
            mlp_norm: settings.norm(vb.pp(names.mlp_norm))?,
            is_pre_norm: modern.is_some(),
            is_windowed: modern.is_some_and(|modern| modern.is_windowed(index)),
        };
        let stem = names.layers.rsplit('.').next().unwrap_or_default();
        Ok((format!("{stem}.{index}"), layer))
    }

    pub fn forward(&self, x: &Tensor, sight: &Sight, train: bool) -> Result<Tensor> {
        let attend = |x: &Tensor| {
            self.attention_dropout.forward(&self.attention.forward(x, sight, train)?, train)
        };
        let attention_norm = &self.attention_norm.as_ref();
        if self.is_pre_norm {
            let x = ops::add(x, &attend(&x.apply(attention_norm)?)?)?;
            return self.mlp.forward_residual(&x.apply(&self.mlp_norm)?, &x, train);
        }
        let x = ops::add(x, &attend(x)?)?.apply(attention_norm)?;
        self.mlp.forward_residual(&x, &x, train)?.apply(&self.mlp_norm)
    }
}
