//! Trains on two emulated IPUs without a Trainer, as a PopTorch script would.

use candle_lightning::data::Normalize;
use candle_lightning::prelude::*;
use candle_lightning::trainer::{Accelerator, Wrapped};
use candle_lightning_examples::fashion_mnist::{Source, Split};
use candle_lightning_examples::models::{Classifier, Hparams};
use candle_lightning_strategies::Ipu;

const MICRO_BATCH: usize = 8;
const ACCUMULATION: usize = 5;
const DEVICE_ITERATIONS: usize = 10;

fn host_batches(split: Split, rows: usize) -> Result<Vec<(Tensor, Tensor)>> {
    let loader = DataLoader::new(Source::Sample.open(split)?, rows).shuffle(true).drop_last(true);
    let loader =
        loader.map_batch(|(images, labels)| Ok((Normalize::unit().forward(&images)?, labels)));
    loader.batches()?.epoch().collect()
}

fn main() -> Result<()> {
    let ipu = Ipu::new().gradient_accumulation(ACCUMULATION).device_iterations(DEVICE_ITERATIONS);
    let ipu = ipu.stage(0, ["conv1"]).stage(1, ["conv2"]);
    // Pipelines are emulated only on the CPU, and a build with `cuda` would take a GPU.
    let settings = Trainer::builder().accelerator(Accelerator::Cpu).strategy(ipu);
    let mut model = Wrapped::<Classifier>::with_settings(&Hparams::default(), settings)?;

    let batches = host_batches(Split::Train, DEVICE_ITERATIONS * ACCUMULATION * MICRO_BATCH)?;
    model.compile(&batches[0])?.inspect(|plan| println!("{plan}"));
    for (call, batch) in batches.iter().enumerate() {
        model.set_lr(0.01 * 0.8f64.powi(call as i32))?;
        println!("call {call}: final loss {:.3}", model.train(batch)?["loss"].to_scalar::<f32>()?);
    }

    let test = &host_batches(Split::Test, 1000)?[0];
    let correct = model.infer(test)?["predictions"].eq(&test.1)?;
    println!("accuracy {}", correct.to_dtype(DType::F32)?.mean_all()?.to_scalar::<f32>()?);
    Ok(())
}
