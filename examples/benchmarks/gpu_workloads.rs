//! The models and the batches of the GPU benchmark.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use candle_lightning::TrainerBuilder;
use candle_lightning::candle::safetensors;
use candle_lightning::data::{Collate, Normalize, Sequence};
use candle_lightning::nn::{LoraConfig, Rng, lora};
use candle_lightning::prelude::*;
use candle_lightning_examples::gpt2::UntrainedGpt2;
use candle_lightning_examples::image_classifier::{ImageClassifier, ImageHparams};
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use candle_lightning_models::adapters::train_only;
use candle_lightning_models::language_model::{LanguageHparams, LanguageModel};
use candle_lightning_models::text::{Sample, TokenBatch};
use clap::ValueEnum;
use rand::Rng as _;
use serde::Deserialize;
use serde_json::json;

const CPU: &Device = &Device::Cpu;
const FOREVER: usize = 1 << 30;
const LORA_RANK: usize = 8;
const SAMPLES_IN_ROW: usize = 4;

#[derive(Clone, Copy, ValueEnum)]
pub enum Workload {
    Mlp,
    Cnn,
    Vit,
    Resnet18,
    Gpt2,
    /// Adapters on every linear layer of a Llama, with packed rows.
    Lora,
}

/// A workload has those that gpu_cases.py gives it.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sizes {
    side: usize,
    vocabulary: u32,
    context: usize,
    width: usize,
    inner: usize,
    layers: usize,
    heads: usize,
    kv_heads: usize,
}

impl Workload {
    /// Random inputs and labels, which are uploaded anew for each update.
    pub fn batch(self, size: usize, sizes: Sizes) -> Result<[Tensor; 2]> {
        let mut rng = Rng::new(0);
        let mut draw = |dims: &[usize], limit: u32| {
            let values =
                (0..dims.iter().product()).map(|_: usize| i64::from(rng.random_range(0..limit)));
            Tensor::from_iter(values, CPU)?.reshape(dims)
        };
        let (picture, classes) = match self {
            Self::Mlp | Self::Cnn | Self::Vit => ([size, 1, 28, 28], 10),
            Self::Resnet18 => ([size, 3, sizes.side, sizes.side], 1000),
            Self::Gpt2 | Self::Lora => {
                let ids = draw(&[size, sizes.context + 1], sizes.vocabulary)?;
                let from = |first| ids.narrow(1, first, sizes.context)?.force_contiguous();
                return Ok([from(0)?, from(1)?]);
            }
        };
        Ok([draw(&picture, 256)?.to_dtype(DType::U8)?, draw(&[size], classes)?])
    }

    /// It may write to `folder`.
    pub fn train(
        self,
        builder: TrainerBuilder,
        sizes: Sizes,
        [inputs, labels]: [Tensor; 2],
        folder: &Path,
    ) -> Result<()> {
        let adamw = AdamW::new(1e-4);
        let optimizers = match self {
            Self::Lora => train_only(OptimizerConfig::new(adamw), [lora::PARAMETERS.into()]),
            _ => adamw.into(),
        };
        let trainer = builder.optimizers(optimizers).build()?;
        let pictures =
            DataLoader::repeating((inputs.clone(), labels.to_dtype(DType::U32)?), FOREVER);
        let classify = |arch| {
            let scaled = |(images, labels)| Ok((Normalize::unit().forward(&images)?, labels));
            let data = pictures.clone().map_on_device(scaled);
            trainer.fit::<Classifier>(&Hparams { arch, ..Hparams::default() }, &data).map(drop)
        };
        let texts = || -> Result<Vec<Vec<u32>>> {
            Ok(Tensor::cat(&[&inputs.narrow(1, 0, 1)?, &labels], 1)?
                .to_dtype(DType::U32)?
                .to_vec2()?)
        };
        match self {
            Self::Mlp => classify(Arch::Mlp),
            Self::Cnn => classify(Arch::Cnn),
            Self::Vit => classify(Arch::Vit),
            Self::Resnet18 => {
                let classes = (0..1000).map(|class| class.to_string()).collect();
                let mut hparams =
                    ImageHparams { classes, width: sizes.width, ..ImageHparams::default() };
                (hparams.preprocessing.mean, hparams.preprocessing.std) = ([0.; 3], [1.; 3]);
                trainer.fit::<ImageClassifier>(&hparams, &pictures).map(drop)
            }
            Self::Gpt2 => {
                let architecture = json!({
                    "vocab_size": sizes.vocabulary, "n_positions": sizes.context, "eos_token_id": 0, "n_embd": sizes.width,
                    "n_layer": sizes.layers, "n_head": sizes.heads, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
                    "embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0,
                });
                let hparams = serde_json::from_value(json!({ "architecture": architecture }))
                    .map_err(Error::other)?;
                let batch = Sequence::collate(
                    texts()?.into_iter().map(|ids| Sequence::new(ids, 0)).collect(),
                )?;
                trainer
                    .fit::<UntrainedGpt2>(&hparams, &DataLoader::repeating(batch, FOREVER))
                    .map(drop)
            }
            Self::Lora => {
                write_llama(sizes, folder)?;
                let mut hparams = LanguageHparams::new(folder);
                let targets =
                    ["q", "k", "v", "o", "gate", "up", "down"].map(|name| format!("{name}_proj"));
                hparams.lora = LoraConfig::new(LORA_RANK).on(targets);
                hparams.lora.alpha = LORA_RANK as f64;
                let len = sizes.context / SAMPLES_IN_ROW;
                let packed = |ids: Vec<u32>| {
                    ids.windows(len + 1).step_by(len).map(|one| Sample::whole(one.into())).collect()
                };
                let batch = TokenBatch::new(texts()?.into_iter().map(packed).collect())?;
                trainer
                    .fit::<LanguageModel>(&hparams, &DataLoader::repeating(batch, FOREVER))
                    .map(drop)
            }
        }
    }
}

/// Makes `folder` a published model in bf16. Its matrices all repeat one run of random numbers, which is quick to draw.
fn write_llama(sizes: Sizes, folder: &Path) -> Result<()> {
    const RUN: usize = 100_003;
    let Sizes { vocabulary, context, width, inner, layers, heads, kv_heads, .. } = sizes;
    let config = json!({
        "model_type": "llama", "vocab_size": vocabulary, "max_position_embeddings": context, "hidden_size": width,
        "intermediate_size": inner, "num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "rms_norm_eps": 1e-5, "rope_theta": 10_000, "tie_word_embeddings": true,
    });
    fs::write(folder.join("config.json"), config.to_string()).map_err(Error::other)?;

    let mut rng = Rng::new(0);
    let mut matrix = |[rows, cols]: [usize; 2]| {
        let run = (rng.randn(RUN, CPU)? * 0.02)?.to_dtype(DType::BF16)?;
        Tensor::cat(&vec![run; (rows * cols).div_ceil(RUN)], 0)?
            .narrow(0, 0, rows * cols)?
            .reshape((rows, cols))
    };
    let ones = Tensor::ones(width, DType::BF16, CPU)?;
    let mut weights = HashMap::from([
        ("model.embed_tokens.weight".to_owned(), matrix([vocabulary as usize, width])?),
        ("model.norm.weight".to_owned(), ones.clone()),
    ]);
    let kv_width = width / heads * kv_heads;
    for layer in 0..layers {
        for (name, dims) in [
            ("self_attn.q", [width, width]),
            ("self_attn.k", [kv_width, width]),
            ("self_attn.v", [kv_width, width]),
            ("self_attn.o", [width, width]),
            ("mlp.gate", [inner, width]),
            ("mlp.up", [inner, width]),
            ("mlp.down", [width, inner]),
        ] {
            weights.insert(format!("model.layers.{layer}.{name}_proj.weight"), matrix(dims)?);
        }
        for name in ["input", "post_attention"] {
            weights.insert(format!("model.layers.{layer}.{name}_layernorm.weight"), ones.clone());
        }
    }
    Ok(safetensors::save(&weights, folder.join("model.safetensors"))?)
}
