//! What follows attention in a layer of the Llama family: a gated network, or a mixture of them.

use candle_lightning::candle::{D, DType, Device, Module, Result, Tensor};
use candle_lightning::nn::{self, Activation, Linear, VarBuilder, device, ops};

use super::family::{Experts, Family};
use super::llama_config::LlamaConfig;
use crate::projections::Projections;
use crate::tokens::rows_at;

pub(super) enum FeedForward {
    Dense(Mlp),
    Mixture(Mixture),
}

pub(super) struct Mlp {
    gate_and_up: Projections<2>,
    down: Linear,
    activation: Activation,
}

/// Each token goes to the few experts that the router ranks highest.
pub(super) struct Mixture {
    router: Linear,
    experts: Vec<Mlp>,
    chosen: usize,
    /// Whether the weights of the chosen ones are made to sum to one.
    normalises: bool,
}

impl FeedForward {
    /// `vb` is that of the `layer`.
    pub fn new(config: &LlamaConfig, layer: usize, vb: &VarBuilder) -> Result<Self> {
        if let Some(experts) = config.experts(layer) {
            return Mixture::new(config, experts, &vb.pp("mlp")).map(Self::Mixture);
        }
        let mlp = match config.family {
            Family::Granite4 { shared_intermediate_size: inner, .. } => {
                Mlp::new(config, inner, &["input_linear", "output_linear"], &vb.pp("shared_mlp"))
            }
            Family::Phi3 { .. } => Mlp::new(
                config,
                config.intermediate_size,
                &["gate_up_proj", "down_proj"],
                &vb.pp("mlp"),
            ),
            _ => Mlp::new(config, config.intermediate_size, Mlp::USUAL_NAMES, &vb.pp("mlp")),
        };
        mlp.map(Self::Dense)
    }
}

impl Module for FeedForward {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Dense(mlp) => mlp.forward(x),
            Self::Mixture(mixture) => mixture.forward(x),
        }
    }
}

impl Mlp {
    pub const USUAL_NAMES: &[&str] = &["gate_proj", "up_proj", "down_proj"];

    /// The last of the `names` is that of the way down.
    fn new(config: &LlamaConfig, inner: usize, names: &[&str], vb: &VarBuilder) -> Result<Self> {
        let (width, options) = (config.hidden_size, config.linear(config.has_mlp_bias()));
        let (down, up) = names.split_last().expect("it has names");
        Ok(Self {
            gate_and_up: Projections::new(width, [inner; 2], up, options, vb)?,
            down: nn::linear_with(inner, width, options, vb.pp(down))?,
            activation: config.hidden_act,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [gate, up] = self.gate_and_up.forward(x)?;
        self.activation.gated(&gate, &up)?.apply(&self.down)
    }
}

impl Mixture {
    fn new(config: &LlamaConfig, experts: &Experts, vb: &VarBuilder) -> Result<Self> {
        let expert = |index| {
            Mlp::new(
                config,
                experts.moe_intermediate_size,
                Mlp::USUAL_NAMES,
                &vb.pp("experts").pp(index),
            )
        };
        // As a plain tensor it is never quantized, which would change the choices.
        let router = vb.get_with_hints(
            (experts.num_experts, config.hidden_size),
            "gate.weight",
            config.init(),
        )?;
        Ok(Self {
            router: Linear::new(router, None),
            experts: (0..experts.num_experts).map(expert).collect::<Result<_>>()?,
            chosen: experts.num_experts_per_tok,
            normalises: experts.norm_topk_prob,
        })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let rows = ops::reshape(x, ((), x.dim(D::Minus1)?))?;
        let tokens = rows.dim(0)?;
        let logits = rows.apply(&self.router)?;
        let wide = if logits.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let probabilities = ops::softmax_last_dim(&logits.to_dtype(wide)?)?;
        let on_host =
            ops::topk(&device::moved(&probabilities, &Device::Cpu)?, self.chosen, 1)?.indices;
        let choices = on_host.flatten_all()?.to_vec1::<u32>()?;
        let mut weights = probabilities.gather(&device::moved(&on_host, x.device())?, 1)?;
        if self.normalises {
            weights = ops::div(&weights, &ops::sum_keepdim(&weights, 1)?)?;
        }

        let mut by_expert = Vec::from_iter(0..choices.len() as u32);
        by_expert.sort_by_key(|&choice| choices[choice as usize]);
        let tokens_by_expert = by_expert.iter().map(|&choice| choice / self.chosen as u32);
        let sorted = rows_at(&rows, &Tensor::from_iter(tokens_by_expert, &Device::Cpu)?)?;
        let mut results = Vec::new();
        let mut first = 0;
        for (number, expert) in (0..).zip(&self.experts) {
            let end = by_expert.partition_point(|&choice| choices[choice as usize] <= number);
            // An idle expert gets a gradient of zero, as in `transformers`, and so its momentum and its decay go on.
            if end > first || nn::context::is_grad_enabled() {
                results.push(expert.forward(&sorted.narrow(0, first, end - first)?)?);
            }
            first = end;
        }

        let mut places = vec![0; choices.len()];
        (0u32..).zip(&by_expert).for_each(|(place, &choice)| places[choice as usize] = place);
        let places = Tensor::from_vec(places, (tokens, self.chosen), &Device::Cpu)?;
        let results = rows_at(&Tensor::cat(&results, 0)?, &places)?;
        let weights = ops::reshape(&weights.to_dtype(results.dtype())?, (tokens, self.chosen, 1))?;
        ops::reshape(&ops::sum(&ops::mul(&results, &weights)?, 1)?, x.shape())
    }
}
