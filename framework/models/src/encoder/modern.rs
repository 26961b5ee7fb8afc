//! What ModernBERT has beyond BERT's keys.

use candle_lightning::nn::Activation;
use candle_lightning::{Result, ensure_config};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::{self, Keys, LayerType};
use crate::rope::{self, OlderKeys, Rope, Scaling};

/// Under which a configuration holds them. This key is our own.
pub(super) const KEY: &str = "modernbert";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Modern {
    global_rope_theta: f64,
    local_rope_theta: f64,
    global_attn_every_n_layers: usize,
    /// A windowed layer sees half as many tokens on either side.
    pub local_attention: usize,
    pub norm_bias: bool,
    pub attention_bias: bool,
    pub mlp_bias: bool,
    pub mlp_dropout: f32,
    pub decoder_bias: bool,
    pub classifier_pooling: ClassifierPooling,
    pub classifier_bias: bool,
    pub classifier_activation: Activation,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum ClassifierPooling {
    Cls,
    Mean,
}

impl Modern {
    pub fn is_windowed(&self, layer: usize) -> bool {
        !layer.is_multiple_of(self.global_attn_every_n_layers)
    }

    pub fn rope(&self, is_windowed: bool) -> Rope {
        let rope_theta = if is_windowed { self.local_rope_theta } else { self.global_rope_theta };
        Rope { rope_theta, partial_rotary_factor: None, scaling: Scaling::Default }
    }
}

/// Gives the `keys` of a published ModernBERT the names of BERT's, and gathers the others under [`KEY`].
pub(super) fn translate(keys: &mut Keys) -> Result<()> {
    let defaults = json!({
        "max_position_embeddings": 8192, "pad_token_id": 50_283, "hidden_activation": "gelu", "norm_eps": 1e-5,
        "embedding_dropout": 0., "attention_dropout": 0., "classifier_dropout": 0., "local_attention": 128, "norm_bias": false,
        "attention_bias": false, "mlp_bias": false, "mlp_dropout": 0., "decoder_bias": true, "classifier_pooling": "cls",
        "classifier_bias": false, "classifier_activation": "gelu",
    });
    config::fill_in(keys, defaults);
    let names = [
        ("hidden_activation", "hidden_act"),
        ("norm_eps", "layer_norm_eps"),
        ("embedding_dropout", "hidden_dropout_prob"),
        ("attention_dropout", "attention_probs_dropout_prob"),
    ];
    config::rename(keys, names);
    keys.insert("type_vocab_size".into(), json!(0));
    gather_interval(keys)?;
    gather_thetas(keys)?;
    let modern: Modern = config::parse(keys.clone(), json!({}))?;
    keys.insert(KEY.into(), json!(modern));
    Ok(())
}

fn gather_interval(keys: &mut Keys) -> Result<()> {
    const INTERVAL: &str = "global_attn_every_n_layers";
    let mut interval = config::interval(keys, INTERVAL, 3)? as usize;
    if let Some(types) = keys.get("layer_types").and_then(|types| types.as_array()) {
        let second_full =
            types.iter().skip(1).position(|kind| *kind == json!(LayerType::FullAttention));
        interval = second_full.map_or(types.len().max(1), |after_first| after_first + 1);
        ensure_config!(
            types
                .iter()
                .enumerate()
                .all(|(layer, kind)| *kind == json!(LayerType::of(layer % interval != 0))),
            "layer_types must have full_attention in the first layer and at even intervals after it"
        );
    }
    keys.insert(INTERVAL.into(), json!(interval));
    Ok(())
}

fn gather_thetas(keys: &mut Keys) -> Result<()> {
    let (global, local) = ("global_rope_theta", "local_rope_theta");
    let older = |theta, usual_theta| OlderKeys { theta, usual_theta, is_scaled: true };
    rope::gather_keys_by_layer(keys, [older(global, 160_000.), older(local, 10_000.)])?;
    for (name, section) in [(global, rope::PARAMETERS), (local, rope::OF_WINDOWED)] {
        let own = keys[section].as_object().cloned().unwrap_or_default();
        config::refuse_other_than(
            &own,
            json!({ "rope_type": "default", "partial_rotary_factor": 1 }),
        )?;
        keys.insert(name.into(), own["rope_theta"].clone());
    }
    Ok(())
}
