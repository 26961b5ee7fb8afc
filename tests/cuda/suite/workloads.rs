//! The models that the tests train, with made-up data.

use candle_lightning::TrainerBuilder;
use candle_lightning::data::{Normalize, Padded, Sequence, TensorDataset};
use candle_lightning::nn::{ParamStore, Rng};
use candle_lightning::prelude::*;
use candle_lightning::trainer::{Accelerator, Report};
use candle_lightning_examples::gpt2::{Gpt2Hparams, UntrainedGpt2};
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use rand::Rng as _;

use crate::ordinary;
use crate::support::{CPU, tiny};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Workload {
    Classifier(Arch),
    /// One of the benchmark's models that are written with Candle's own methods.
    Ordinary(&'static str),
    Gpt2,
}

pub const MLP: Workload = Workload::Classifier(Arch::Mlp);
pub const CNN: Workload = Workload::Classifier(Arch::Cnn);
pub const VIT: Workload = Workload::Classifier(Arch::Vit);

pub const ALL: [Workload; 10] = [
    MLP,
    CNN,
    VIT,
    Workload::Gpt2,
    Workload::Ordinary("unet"),
    Workload::Ordinary("vae"),
    Workload::Ordinary("gpt"),
    Workload::Ordinary("gpt-ops"),
    Workload::Ordinary("lstm"),
    Workload::Ordinary("gru"),
];

pub struct Trained {
    pub store: ParamStore,
    pub report: Report,
}

impl Trained {
    pub fn weights(&self) -> Vec<f64> {
        flat(self.store.parameters().iter().map(|parameter| parameter.tensor().as_tensor()))
    }

    pub fn weights_and_buffers(&self) -> Vec<f64> {
        flat(self.store.named_tensors().iter().map(|(_, tensor)| tensor.as_tensor()))
    }
}

pub fn flat<'a>(tensors: impl Iterator<Item = &'a Tensor>) -> Vec<f64> {
    tensors.flat_map(|tensor| crate::support::values(&tensor.to_device(CPU).unwrap())).collect()
}

/// SGD with momentum, since Adam magnifies rounding.
pub fn with_sgd(builder: TrainerBuilder) -> TrainerBuilder {
    builder.optimizers(Sgd::new(0.01).momentum(0.9)).max_epochs(100).num_sanity_val_steps(0)
}

pub fn on_cuda(builder: TrainerBuilder) -> TrainerBuilder {
    builder.accelerator(Accelerator::Cuda)
}

pub fn on_cpu(builder: TrainerBuilder) -> TrainerBuilder {
    builder.accelerator(Accelerator::Cpu)
}

fn whole_numbers(dims: &[usize], limit: u8, seed: u64) -> Tensor {
    let mut rng = Rng::new(seed);
    let numbers = (0..dims.iter().product()).map(|_| rng.random_range(0..limit)).collect();
    Tensor::from_vec::<_, u8>(numbers, dims, CPU).unwrap()
}

/// Pictures of noise, which travel in eight bits.
pub fn pictures(count: usize, batch_size: usize) -> DataLoader<(Tensor, Tensor)> {
    let labels = whole_numbers(&[count], 10, 1).to_dtype(DType::U32).unwrap();
    let samples = TensorDataset::new(whole_numbers(&[count, 1, 28, 28], 255, 2), labels).unwrap();
    DataLoader::new(samples, batch_size)
        .map_on_device(|(images, labels)| Ok((Normalize::unit().forward(&images)?, labels)))
}

/// Texts of these `lengths`, with ids below 50.
pub fn texts(lengths: impl Iterator<Item = usize>, batch_size: usize) -> DataLoader<Padded> {
    let mut rng = Rng::new(3);
    let text = |len| Sequence::new((0..len).map(|_| rng.random_range(0..50)).collect(), 0);
    DataLoader::new(lengths.map(text).collect::<InMemory<_>>(), batch_size)
}

pub fn gpt2(width: usize, layers: usize, positions: usize) -> Gpt2Hparams {
    let architecture = serde_json::json!({
        "vocab_size": 50, "n_positions": positions, "eos_token_id": 0, "n_embd": width,
        "n_layer": layers, "n_head": 2, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
        "embd_pdrop": 0.1, "attn_pdrop": 0.1, "resid_pdrop": 0.1,
    });
    serde_json::from_value(serde_json::json!({ "architecture": architecture })).unwrap()
}

struct Ordinary(ordinary::Loss);

impl LightningModule for Ordinary {
    type Config = String;
    type Batch = (Tensor, Tensor);

    fn new(name: &String, vb: VarBuilder) -> Result<Self> {
        Ok(Self(ordinary::build(name, vb)?))
    }

    fn training_step(&self, (x, y): &Self::Batch, step: &mut Step) -> Result<Tensor> {
        // These models have no dropout of their own.
        let x = if x.dtype().is_float() { &nn::ops::dropout(x, 0.1)? } else { x };
        let loss = self.0(x, y)?;
        step.log("train_loss", &loss)?;
        Ok(loss)
    }

    fn configure_optimizers(_: &String) -> Optimizers {
        Adam::new(1e-3).into()
    }
}

/// A corner of the benchmark's batch.
fn ordinary_data(name: &str) -> Result<DataLoader<(Tensor, Tensor)>> {
    let (x, y) = ordinary::batch(name)?;
    let corner = |all: Tensor| {
        let last = all.rank() - 1;
        match name {
            "unet" => all.narrow(last, 0, 8)?.narrow(last - 1, 0, 8),
            "lstm" | "gru" => all.narrow(last, 0, 3),
            _ => Ok(all),
        }?
        .narrow(0, 0, 8)?
        .contiguous()
    };
    let batch_size = if name.starts_with("gpt") { 1 } else { 2 };
    Ok(DataLoader::new(TensorDataset::new(corner(x)?, corner(y)?)?, batch_size))
}

impl Workload {
    /// Trains with dropout on, on shuffled data whose last batch may be short.
    pub fn fit(self, builder: TrainerBuilder) -> Result<Trained> {
        fn fit<M: LightningModule>(
            builder: TrainerBuilder,
            hparams: &M::Config,
            data: DataLoader<M::Batch>,
        ) -> Result<Trained> {
            let fitted = builder.build()?.fit::<M>(hparams, &data.shuffle(true))?;
            let mut store = fitted.model.store().clone();
            if store.sharder().is_some() {
                store = fitted.model.to_device(hparams, store.device())?.store().clone();
            }
            Ok(Trained { store, report: fitted.report })
        }
        match self {
            Self::Classifier(arch) => {
                fit::<Classifier>(builder, &Hparams { dropout: 0.2, ..tiny(arch) }, pictures(11, 2))
            }
            Self::Ordinary(name) => fit::<Ordinary>(builder, &name.into(), ordinary_data(name)?),
            Self::Gpt2 => fit::<UntrainedGpt2>(
                builder,
                &gpt2(16, 2, 16),
                texts((0..11).map(|n| 9 + n % 3), 2),
            ),
        }
    }

    /// The weights that it starts from.
    pub fn first_weights(self) -> Vec<f64> {
        let builder = on_cpu(crate::support::quiet()).optimizers(Sgd::new(0.)).max_steps(1);
        self.fit(builder).unwrap().weights()
    }
}
