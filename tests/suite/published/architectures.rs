//! Each architecture against `transformers`, and its `config.json`.

use candle_lightning::prelude::*;
use candle_lightning::weights::Weights;
use candle_lightning_models::Tokens;
use candle_lightning_models::decoder::DecoderConfig;
use candle_lightning_models::encoder::{Encoder, EncoderConfig, Head, Pooling};
use candle_lightning_models::vision::VisionConfig;
use candle_lightning_strategies::Ipu;
use serde_json::{Value, json};

use super::networks::*;
use crate::support::*;

fn all() -> impl Iterator<Item = &'static str> {
    DECODERS.into_iter().chain(ENCODERS).chain(PICTURES)
}

#[test]
fn logits_are_those_of_transformers_wherever_there_is_no_padding() -> Result<()> {
    for name in all() {
        let batch = inputs(name);
        let mut logits = Model::<Network>::new(&name.into(), 0)?.logits(&batch, false)?;
        if logits.rank() == 3 {
            logits = logits.broadcast_mul(&batch.1.ne(0u8)?.to_dtype(DType::F32)?.unsqueeze(2)?)?;
        }
        assert_close(name, &values(&logits), &values(&expected(name)["logits"]), 2e-5);
    }
    Ok(())
}

#[test]
fn losses_and_gradients_are_those_of_transformers_whole_and_in_recomputed_stages() -> Result<()> {
    for name in all() {
        assert_step_matches(name, quiet())?;
        let staged = json!({ "ipus_per_replica": 2, "execution": "sharded", "recompute": true });
        assert_step_matches(
            name,
            quiet().strategy(serde_json::from_value::<Ipu>(staged).unwrap()),
        )?;
    }
    Ok(())
}

struct Embedder(Encoder);

impl LightningModule for Embedder {
    type Config = String;
    type Batch = Tensor;

    fn new(name: &String, vb: VarBuilder) -> Result<Self> {
        Encoder::new(&EncoderConfig::read(folder(name))?, vb).map(Self)
    }

    fn pretrained(name: &String) -> Result<Option<Weights>> {
        Ok(Some(EncoderConfig::read(folder(name))?.weights(folder(name), Head::None)))
    }

    fn training_step(&self, ids: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(self.0.pooled(&Tokens::new(ids), Pooling::Mean, true)?.mean_all()?)
    }

    fn configure_optimizers(_: &String) -> Optimizers {
        Sgd::new(1.).into()
    }
}

#[test]
fn a_bare_encoder_loads_from_under_any_head_and_pools_without_the_padding() -> Result<()> {
    for name in ENCODERS {
        let (ids, segments, _) = inputs(name);
        let tokens = Tokens::new(&ids).with_segments(&segments);
        let pooled =
            Model::<Embedder>::new(&name.into(), 0)?.0.pooled(&tokens, Pooling::Mean, false)?;
        assert_close(name, &values(&pooled), &values(&expected(name)["pooled"]), 2e-5);
    }
    Ok(())
}

#[test]
fn leaving_the_padding_out_of_an_evaluation_keeps_its_results() -> Result<()> {
    let ids = Tensor::new(&[[5u32, 6, 7, 8], [9, 6, 4, 4], [7, 5, 8, 4]], &Device::Cpu)?;
    let after_texts = [[1u8, 1, 1, 1], [1, 1, 0, 0], [1, 1, 1, 0]];
    let with_a_gap = [[1u8, 1, 1, 1], [1, 0, 1, 0], [1, 1, 1, 0]];
    let with_a_pair = [[1u8, 1, 2, 2], [1, 1, 0, 0], [1, 1, 1, 0]];
    for name in ENCODERS {
        let encoder = &Model::<Embedder>::new(&name.into(), 0)?.0;
        for segments in [after_texts, with_a_gap, with_a_pair] {
            let tokens = Tokens::new(&ids).with_segments(&Tensor::new(&segments, &Device::Cpu)?);
            let pooled = encoder.pooled(&tokens, Pooling::First, false)?;
            let padded = encoder.hidden(&tokens, false)?.narrow(1, 0, 1)?;
            assert_close(name, &values(&pooled), &values(&padded), 2e-5);
        }
    }
    Ok(())
}

/// Reads the model's configuration with these `changes`.
fn read_with(name: &str, changes: &Value) -> Result<Value> {
    let text = std::fs::read_to_string(folder(name).join("config.json")).unwrap();
    let mut keys: Value = serde_json::from_str(&text).unwrap();
    keys.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let changed = temp_dir();
    std::fs::write(changed.path().join("config.json"), keys.to_string()).unwrap();
    Ok(match name {
        _ if DECODERS.contains(&name) => json!(DecoderConfig::read(changed.path())?),
        _ if ENCODERS.contains(&name) => json!(EncoderConfig::read(changed.path())?),
        _ => json!(VisionConfig::read(changed.path())?),
    })
}

#[test]
fn keys_that_ask_for_other_arithmetic_are_refused_by_name() {
    let cases = [
        ("llama", json!({ "model_type": "gemma" }), "\"gemma\""),
        ("llama", json!({ "rope_parameters": { "rope_type": "proportional" } }), "proportional"),
        ("llama", json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        ("llama", json!({ "quantization_config": { "bits": 4 } }), "quantization_config"),
        ("llama", json!({ "hidden_act": "xielu" }), "xielu"),
        ("llama", json!({ "num_key_value_heads": 3 }), "3 heads"),
        ("llama", json!({ "num_hidden_layers": 1 << 20 }), "layers"),
        ("qwen2", json!({ "layer_types": ["full_attention"] }), "layer_types"),
        ("gemma3", json!({ "final_logit_softcapping": 30. }), "final_logit_softcapping"),
        ("gemma3", json!({ "use_bidirectional_attention": true }), "use_bidirectional_attention"),
        ("gemma3", json!({ "rope_parameters": { "rope_theta": 9. } }), "rope_parameters"),
        ("phi3", json!({ "head_dim": 16 }), "short_factor"),
        ("smollm3", json!({ "no_rope_layers": [1] }), "no_rope_layers"),
        ("granite4", json!({ "num_local_experts": 4 }), "num_local_experts"),
        ("granite4", json!({ "layer_types": ["mamba", "attention"] }), "mamba"),
        ("qwen3-moe", json!({ "output_router_logits": true }), "output_router_logits"),
        ("qwen3-moe", json!({ "num_experts_per_tok": 17 }), "num_experts_per_tok"),
        ("modernbert-masked", json!({ "rope_scaling": { "rope_type": "linear" } }), "rope_type"),
        ("modernbert-masked", json!({ "layer_types": ["sliding_attention"] }), "layer_types"),
        ("gpt2", json!({ "add_cross_attention": true }), "add_cross_attention"),
        ("bert-masked", json!({ "is_decoder": true }), "is_decoder"),
        ("bert-masked", json!({ "position_embedding_type": "relative_key" }), "relative_key"),
        ("vit", json!({ "model_type": "swin" }), "\"swin\""),
    ];
    for (name, changes, part) in cases {
        assert_fails(read_with(name, &changes), &["config.json", part]);
    }
}

#[test]
fn the_older_keys_for_rope_mean_the_same() -> Result<()> {
    let older = json!({
        "rope_parameters": null,
        "rope_theta": 100.,
        "rope_scaling": { "type": "linear", "factor": 4 },
    });
    assert_eq!(read_with("llama-biased", &older)?, read_with("llama-biased", &json!({}))?);
    Ok(())
}

#[test]
fn the_keys_that_gemma_and_modernbert_were_published_with_mean_the_same() -> Result<()> {
    let gemma = json!({
        "rope_theta": 100., "rope_local_base_freq": 30., "rope_scaling": { "rope_type": "linear", "factor": 4 },
        "sliding_window_pattern": 2,
    });
    let modernbert = json!({ "global_rope_theta": 100., "local_rope_theta": 10., "global_attn_every_n_layers": 2 });
    for (name, mut older) in [("gemma3", gemma), ("modernbert-masked", modernbert)] {
        (older["rope_parameters"], older["layer_types"]) = (Value::Null, Value::Null);
        assert_eq!(read_with(name, &older)?, read_with(name, &json!({}))?);
    }
    Ok(())
}

#[test]
fn a_configuration_is_read_back_as_a_checkpoint_saves_it() -> Result<()> {
    for name in DECODERS {
        let config = DecoderConfig::read(folder(name))?;
        assert_eq!(
            json!(serde_json::from_value::<DecoderConfig>(json!(config)).unwrap()),
            json!(config)
        );
    }
    for name in ENCODERS {
        let config = EncoderConfig::read(folder(name))?.with_dropout(Some(0.3));
        assert_eq!(serde_json::from_value::<EncoderConfig>(json!(config)).unwrap(), config);
    }
    Ok(())
}
