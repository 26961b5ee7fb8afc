//! The cases of `growth.py` that no example program has. Each command trains in `root`.

use std::path::PathBuf;

use candle_lightning::callbacks::Ema;
use candle_lightning::prelude::*;
use clap::{Parser, ValueEnum};

const UPDATES: usize = 20;
const ADAPTED_WIDTH: usize = 100;

#[derive(Parser)]
struct Arguments {
    case: Case,
    size: usize,
    root: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    /// Each step logs `size` metrics.
    Metrics,
    /// Each of `size` parameters has a group of its own.
    Groups,
    /// A moving average of one adapter, beside `size` frozen layers.
    Average,
}

struct ManyMetrics {
    weight: Tensor,
    names: Vec<String>,
}

impl LightningModule for ManyMetrics {
    type Config = usize;
    type Batch = Tensor;

    fn new(&count: &usize, vb: VarBuilder) -> Result<Self> {
        let names = (0..count).map(|index| format!("metric_{index}")).collect();
        Ok(Self { weight: vb.get((), "weight")?, names })
    }

    fn training_step(&self, _: &Tensor, step: &mut Step) -> Result<Tensor> {
        for name in &self.names {
            step.log(name, 1.)?.on_epoch(true);
        }
        Ok(self.weight.clone())
    }

    fn configure_optimizers(_: &usize) -> Optimizers {
        Sgd::new(1e-3).into()
    }
}

struct ManyGroups {
    weights: Vec<Tensor>,
}

impl LightningModule for ManyGroups {
    type Config = usize;
    type Batch = Tensor;

    fn new(&count: &usize, vb: VarBuilder) -> Result<Self> {
        let weights = (0..count).map(|index| vb.get(1, &format!("weight_{index}")));
        Ok(Self { weights: weights.collect::<Result<_, _>>()? })
    }

    fn training_step(&self, _: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(Tensor::cat(&self.weights, 0)?.sum_all()?)
    }

    fn configure_optimizers(&count: &usize) -> Optimizers {
        let mut config = OptimizerConfig::new(Adam::new(1e-3));
        for index in 0..count {
            let group = ParamGroup::named([format!("weight_{index}")]);
            config = config.group(group.lr_scale(1. / (index + 1) as f64));
        }
        config.into()
    }
}

struct Adapted {
    layers: nn::SequentialT,
}

impl LightningModule for Adapted {
    type Config = usize;
    type Batch = Tensor;

    fn new(&depth: &usize, vb: VarBuilder) -> Result<Self> {
        let layer = |index: usize| nn::linear(ADAPTED_WIDTH, ADAPTED_WIDTH, vb.pp(index));
        let mut layers = nn::seq_t().add(nn::lora(layer(0)?, nn::LoraConfig::new(8), vb.pp(0))?);
        for index in 1..depth {
            layers = layers.add(layer(index)?);
        }
        Ok(Self { layers })
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(self.layers.forward_t(batch, true)?.sqr()?.mean_all()?)
    }

    fn configure_optimizers(_: &usize) -> Optimizers {
        OptimizerConfig::new(Sgd::new(1e-3))
            .group(ParamGroup::named(["*"]).frozen(true))
            .group(ParamGroup::named([nn::lora::PARAMETERS]).frozen(false))
            .into()
    }
}

fn main() -> Result<()> {
    // `cargo bench` passes `--bench`, and by itself no case.
    if std::env::args().any(|word| word == "--bench") {
        println!("Run this through examples/benchmarks/growth.py.");
        return Ok(());
    }
    let Arguments { case, size, root } = Arguments::parse();
    let batch = Tensor::ones((1, ADAPTED_WIDTH), DType::F32, &Device::Cpu)?;
    let data = DataLoader::new(InMemory::from_iter(vec![batch; UPDATES]), 1);
    let trainer = Trainer::builder().root_dir(root).max_epochs(1).log_every_n_steps(1);
    match case {
        Case::Metrics => trainer.build()?.fit::<ManyMetrics>(&size, &data).map(drop),
        Case::Groups => trainer.build()?.fit::<ManyGroups>(&size, &data).map(drop),
        Case::Average => {
            trainer.callback(Ema::default()).build()?.fit::<Adapted>(&size, &data).map(drop)
        }
    }
}
