//! The frequencies of rotary position embeddings, and the ways to stretch them over longer texts.

use std::f64::consts::TAU;

use candle_lightning::candle::{self, Shape};
use candle_lightning::ensure_config;
use candle_lightning::nn::{device, rotary_emb};
use candle_lightning::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{self, Keys};

/// The `rope_parameters` of a `config.json`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rope {
    pub rope_theta: f64,
    #[serde(flatten)]
    pub scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "rope_type", rename_all = "snake_case")]
pub(crate) enum Scaling {
    Default,
    /// Slows all frequencies alike.
    Linear {
        factor: f64,
    },
    /// Raises the base once a batch is longer than the model's positions.
    Dynamic {
        factor: f64,
    },
    /// Slows the waves that are long beside the original context, and leaves the short ones.
    Llama3 {
        factor: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
        original_max_position_embeddings: usize,
    },
    /// Much the same, and also sharpens attention.
    Yarn(Yarn),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Yarn {
    pub factor: f64,
    pub original_max_position_embeddings: usize,
    attention_factor: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
}

/// Gathers under `rope_parameters` what older files have under `rope_theta` and `rope_scaling`.
pub(super) fn gather_keys(keys: &mut Keys, max_positions: &Value) -> Result<()> {
    let section = |key| keys.get(key).and_then(Value::as_object).filter(|found| !found.is_empty());
    let mut rope =
        section("rope_scaling").or(section("rope_parameters")).cloned().unwrap_or_default();
    for keys in [&*keys, &rope] {
        config::refuse_other_than(
            keys,
            json!({ "partial_rotary_factor": 1, "rope_interleaved": false }),
        )?;
    }
    ensure_config!(
        !rope.values().any(Value::is_object),
        "rope_parameters differ between layers, which is not supported"
    );
    let kind = rope.get("type").cloned().unwrap_or(json!("default"));
    rope.entry("rope_type").or_insert(kind);
    rope.entry("rope_theta").or_insert(keys.get("rope_theta").cloned().unwrap_or(json!(10_000.)));
    let original = "original_max_position_embeddings";
    let original_positions = keys.get(original).or(rope.get(original)).unwrap_or(max_positions);
    rope.insert(original.into(), original_positions.clone());
    keys.insert("rope_parameters".into(), rope.into());
    Ok(())
}

impl Yarn {
    /// Whether all but the factor and the original context is as in the paper.
    #[cfg(feature = "text")]
    pub fn is_usual(&self) -> bool {
        self.amplitude() == self.usual_amplitude(1.)
            && self.beta_fast.is_none_or(|turns| turns == 32.)
            && self.beta_slow.is_none_or(|turns| turns == 1.)
            && self.truncate != Some(false)
    }

    fn usual_amplitude(&self, weight: f64) -> f64 {
        1. + 0.1 * weight * self.factor.max(1.).ln()
    }

    fn amplitude(&self) -> f64 {
        let is_set = |weight: &f64| *weight != 0.;
        let weights = self.mscale.filter(is_set).zip(self.mscale_all_dim.filter(is_set));
        self.attention_factor.unwrap_or(match weights {
            Some((own, of_all)) => self.usual_amplitude(own) / self.usual_amplitude(of_all),
            None => self.usual_amplitude(1.),
        })
    }

    /// How much of the slowing applies to a `pair`: none if it turns often within the original context.
    fn share(&self, pair: usize, depth: usize, base: f64) -> f64 {
        let context = self.original_max_position_embeddings as f64;
        let pair_with = |turns: f64| depth as f64 / 2. * (context / (turns * TAU)).log(base);
        let mut first = pair_with(self.beta_fast.unwrap_or(32.));
        let mut last = pair_with(self.beta_slow.unwrap_or(1.));
        if self.truncate != Some(false) {
            first = first.floor();
            last = last.ceil();
        }
        let first = first.max(0.);
        let last = last.min(depth as f64 - 1.);
        let span = if first == last { 0.001 } else { last - first };
        ((pair as f64 - first) / span).clamp(0., 1.)
    }
}

impl Rope {
    pub fn factor(&self) -> f64 {
        match self.scaling {
            Scaling::Default => 1.,
            Scaling::Linear { factor }
            | Scaling::Dynamic { factor }
            | Scaling::Llama3 { factor, .. }
            | Scaling::Yarn(Yarn { factor, .. }) => factor,
        }
    }

    /// The radians that each pair of a head of `depth` turns from token to token. `overlength` is the
    /// longest text over the model's positions.
    pub fn frequencies(&self, depth: usize, overlength: f64) -> Vec<f64> {
        let mut base = self.rope_theta;
        if let Scaling::Dynamic { factor } = self.scaling {
            let stretch = 1. + factor * (overlength.max(1.) - 1.);
            base *= stretch.powf(depth as f64 / (depth as f64 - 2.));
        }
        let frequency = |pair: usize| {
            let plain = base.powf(-2. * pair as f64 / depth as f64);
            let share = match self.scaling {
                Scaling::Default | Scaling::Dynamic { .. } => 0.,
                Scaling::Linear { .. } => 1.,
                Scaling::Yarn(yarn) => yarn.share(pair, depth, base),
                Scaling::Llama3 {
                    low_freq_factor: few,
                    high_freq_factor: many,
                    original_max_position_embeddings: context,
                    ..
                } => {
                    let turns = context as f64 * plain / TAU;
                    ((many - turns) / (many - few)).clamp(0., 1.)
                }
            };
            plain * (1. - share + share / self.factor())
        };
        (0..depth / 2).map(frequency).collect()
    }

    /// For `positions` on the host, of any shape.
    pub(super) fn angles(
        &self,
        positions: &Tensor,
        frequencies: &[f64],
        device: &Device,
    ) -> candle::Result<Angles> {
        let amplitude = match self.scaling {
            Scaling::Yarn(yarn) => yarn.amplitude() as f32,
            _ => 1.,
        };
        let shape = Shape::from([positions.dims(), &[frequencies.len()]].concat());
        // In f32, whose rounding of large angles is part of what published models have learnt.
        let mut angles = Vec::with_capacity(shape.elem_count());
        for position in positions.flatten_all()?.to_vec1::<u32>()? {
            angles.extend(frequencies.iter().map(|&frequency| position as f32 * frequency as f32));
        }
        let table = |function: fn(f32) -> f32| {
            let values = angles.iter().map(|&angle| amplitude * function(angle));
            device::moved(&Tensor::from_iter(values, &Device::Cpu)?.reshape(&shape)?, device)
        };
        Ok(Angles { cos: table(f32::cos)?, sin: table(f32::sin)? })
    }
}

pub(super) struct Angles {
    cos: Tensor,
    sin: Tensor,
}

impl Angles {
    /// The `heads` of each token are side by side.
    pub fn rotate(&self, heads: &Tensor) -> candle::Result<Tensor> {
        // Gradient checks run in f64.
        let dtype = if heads.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        rotary_emb::rope_thd(heads, &self.cos.to_dtype(dtype)?, &self.sin.to_dtype(dtype)?)
    }
}
