//! The frequencies of rotary position embeddings, and the ways to stretch them over longer texts.

use std::f64::consts::TAU;

use candle_lightning::candle::{self, Shape};
use candle_lightning::ensure_config;
use candle_lightning::nn::{device, ops, rotary_emb};
use candle_lightning::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{self, Keys};

/// The `rope_parameters` of a `config.json`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rope {
    pub rope_theta: f64,
    /// The share of a head that turns, if that is not all of it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub partial_rotary_factor: Option<f64>,
    #[serde(flatten)]
    pub scaling: Scaling,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    /// Slows each frequency by a factor of its own, and by another once a batch is longer than the original context.
    Longrope(Longrope),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Longrope {
    short_factor: Vec<f64>,
    long_factor: Vec<f64>,
    original_max_position_embeddings: usize,
    factor: f64,
    attention_factor: Option<f64>,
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

pub(crate) const PARAMETERS: &str = "rope_parameters";
const PARTIAL: &str = "partial_rotary_factor";
/// Those of windowed layers, where they differ. This key is our own.
pub(crate) const OF_WINDOWED: &str = "sliding_rope_parameters";

fn section(keys: &Keys, name: &str) -> Option<Keys> {
    keys.get(name).and_then(Value::as_object).filter(|found| !found.is_empty()).cloned()
}

/// Gathers under `rope_parameters` what older files have under `rope_theta` and `rope_scaling`. The `keys` have the
/// model's positions.
pub(crate) fn gather_keys(keys: &mut Keys, usual_theta: f64) -> Result<()> {
    let rope = section(keys, "rope_scaling").or(section(keys, PARAMETERS)).unwrap_or_default();
    let theta = keys.get("rope_theta").cloned().unwrap_or(json!(usual_theta));
    keys.insert(PARAMETERS.into(), completed(rope, theta, keys)?);
    Ok(())
}

/// How older files describe the rotation of one kind of layer.
pub(crate) struct OlderKeys {
    pub theta: &'static str,
    pub usual_theta: f64,
    /// Whether `rope_scaling` applies.
    pub is_scaled: bool,
}

/// [`gather_keys`] for a model whose full and whose windowed layers turn differently.
pub(crate) fn gather_keys_by_layer(
    keys: &mut Keys,
    [full, windowed]: [OlderKeys; 2],
) -> Result<()> {
    if keys.contains_key(OF_WINDOWED) {
        return Ok(());
    }
    let mut by_layer = section(keys, PARAMETERS).unwrap_or_default();
    for (name, layer_type, older) in
        [(PARAMETERS, "full_attention", full), (OF_WINDOWED, "sliding_attention", windowed)]
    {
        let mut rope = section(&by_layer, layer_type).unwrap_or_default();
        by_layer.remove(layer_type);
        rope.extend(section(keys, "rope_scaling").filter(|_| older.is_scaled).unwrap_or_default());
        let theta = keys.get(older.theta).cloned().unwrap_or(json!(older.usual_theta));
        keys.insert(name.into(), completed(rope, theta, keys)?);
    }
    ensure_config!(
        by_layer.is_empty(),
        "rope_parameters must be given under full_attention and sliding_attention"
    );
    Ok(())
}

/// With what it takes from the model's other `keys`.
fn completed(mut rope: Keys, theta: Value, keys: &Keys) -> Result<Value> {
    for keys in [keys, &rope] {
        config::refuse_other_than(keys, json!({ "rope_interleaved": false }))?;
    }
    ensure_config!(
        !rope.values().any(Value::is_object),
        "rope_parameters differ between layers, which this model_type does not support"
    );
    let kind = rope.get("type").cloned().unwrap_or(json!("default"));
    let kind = rope.entry("rope_type").or_insert(kind);
    // Phi-3's first files have other names for it.
    if keys.get("model_type").is_some_and(|name| name == "phi3") && (kind == "su" || kind == "yarn")
    {
        *kind = json!("longrope");
    }
    let is_longrope = kind == "longrope";
    rope.entry("rope_theta").or_insert(theta);
    let share = rope.remove(PARTIAL).or(keys.get(PARTIAL).cloned());
    rope.extend(
        share.filter(|share| share.as_f64() != Some(1.)).map(|share| (PARTIAL.into(), share)),
    );
    let (original, positions) =
        ("original_max_position_embeddings", &keys["max_position_embeddings"]);
    let context = keys.get(original).or(rope.get(original)).unwrap_or(positions).clone();
    if is_longrope && rope.get("factor").is_none_or(Value::is_null) {
        let stretch = positions.as_f64().zip(context.as_f64()).map(|(now, before)| now / before);
        rope.insert("factor".into(), json!(stretch));
    }
    rope.insert(original.into(), context);
    Ok(rope.into())
}

impl Longrope {
    fn amplitude(&self) -> f64 {
        let context = self.original_max_position_embeddings as f64;
        self.attention_factor.unwrap_or((1. + self.factor.max(1.).log(context)).sqrt())
    }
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

/// How long the texts of a batch are, which some scalings depend on.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reach {
    /// The tokens of the longest.
    pub longest: usize,
    /// The model's `max_position_embeddings`.
    pub positions: usize,
}

impl Rope {
    pub fn factor(&self) -> f64 {
        match self.scaling {
            Scaling::Default => 1.,
            Scaling::Linear { factor }
            | Scaling::Dynamic { factor }
            | Scaling::Llama3 { factor, .. }
            | Scaling::Yarn(Yarn { factor, .. })
            | Scaling::Longrope(Longrope { factor, .. }) => factor,
        }
    }

    /// For heads of `depth`. Only a model that `may_be_partial` leaves a part of them as it is.
    pub fn check(&self, depth: usize, may_be_partial: bool) -> Result<()> {
        let (theta, factor) = (self.rope_theta, self.factor());
        ensure_config!(
            theta > 1. && factor > 0.,
            "rope_theta must be above 1 and its factor above 0, got {theta} and {factor}"
        );
        if let Some(share) = self.partial_rotary_factor {
            ensure_config!(may_be_partial, "{PARTIAL} is {share}, but only 1 is supported");
        }
        let turning = self.turning(depth);
        ensure_config!(
            (1..=depth).contains(&turning) && turning.is_multiple_of(2),
            "the rotated part of head_dim must be even, got {turning} of {depth}"
        );
        if let Scaling::Longrope(Longrope { short_factor, long_factor, .. }) = &self.scaling {
            ensure_config!(
                [short_factor, long_factor]
                    .iter()
                    .all(|all| 2 * all.len() == turning && all.iter().all(|&one| one > 0.)),
                "longrope needs {} numbers above 0 in short_factor and in long_factor",
                turning / 2
            );
        }
        Ok(())
    }

    /// How many elements of a head turn.
    fn turning(&self, depth: usize) -> usize {
        (depth as f64 * self.partial_rotary_factor.unwrap_or(1.)) as usize
    }

    /// Whether a batch whose longest text has so many `tokens` takes longrope's second set of frequencies.
    pub fn is_long(&self, tokens: usize) -> bool {
        matches!(&self.scaling, Scaling::Longrope(long) if tokens > long.original_max_position_embeddings)
    }

    /// The radians that each pair of a head of `depth` turns from token to token.
    pub fn frequencies(&self, depth: usize, reach: Reach) -> Vec<f64> {
        let depth = self.turning(depth);
        let mut base = self.rope_theta;
        if let Scaling::Dynamic { factor } = self.scaling {
            let overlength = (reach.longest as f64 / reach.positions as f64).max(1.);
            base *= (1. + factor * (overlength - 1.)).powf(depth as f64 / (depth as f64 - 2.));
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
                Scaling::Longrope(ref own) => {
                    let is_long = self.is_long(reach.longest);
                    return plain
                        / if is_long { own.long_factor[pair] } else { own.short_factor[pair] };
                }
            };
            plain * (1. - share + share / self.factor())
        };
        (0..depth / 2).map(frequency).collect()
    }

    /// For heads of `depth`, at `positions` on the host, of any shape.
    pub fn angles(
        &self,
        positions: &Tensor,
        depth: usize,
        reach: Reach,
        device: &Device,
    ) -> candle::Result<Angles> {
        let amplitude = match &self.scaling {
            Scaling::Yarn(yarn) => yarn.amplitude() as f32,
            Scaling::Longrope(longrope) => longrope.amplitude() as f32,
            _ => 1.,
        };
        let frequencies = self.frequencies(depth, reach);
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
        Ok(Angles { cos: table(f32::cos)?, sin: table(f32::sin)?, depth })
    }
}

#[derive(Clone)]
pub(crate) struct Angles {
    cos: Tensor,
    sin: Tensor,
    /// Of a whole head.
    depth: usize,
}

impl Angles {
    /// The `heads` of each token are side by side.
    pub fn rotate(&self, heads: &Tensor) -> candle::Result<Tensor> {
        // Gradient checks run in f64.
        let dtype = if heads.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let (cos, sin) = (self.cos.to_dtype(dtype)?, self.sin.to_dtype(dtype)?);
        let turning = 2 * cos.dim(candle::D::Minus1)?;
        if turning == self.depth {
            return rotary_emb::rope_thd(heads, &cos, &sin);
        }
        let split = ops::reshape(heads, (heads.dim(0)?, heads.dim(1)?, (), self.depth))?;
        let turned = rotary_emb::rope_thd(&split.narrow(3, 0, turning)?, &cos, &sin)?;
        let rest = split.narrow(3, turning, self.depth - turning)?;
        ops::reshape(&Tensor::cat(&[turned, rest], 3)?, heads.shape())
    }
}
