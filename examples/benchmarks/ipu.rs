//! Speed and memory of the IPU strategy's features: `cargo bench --bench ipu`.
//!
//! Speeds are medians of runs that take turns, and bytes come from a counting allocator.

use std::time::Duration;

use candle_lightning::TrainerBuilder;
use candle_lightning::prelude::*;
use candle_lightning::trainer::{Count, Limit, Precision, Report, Wrapped};
use candle_lightning_examples::fashion_mnist::FashionMnist;
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use candle_lightning_strategies::ipu::Execution;
use candle_lightning_strategies::{DataParallel, Ipu};

#[global_allocator]
static MEMORY: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

fn hparams(arch: Arch) -> Hparams {
    Hparams { arch, ..Hparams::default() }
}

fn data(batch_size: usize) -> FashionMnist {
    FashionMnist { sample: true, batch_size, ..FashionMnist::default() }
}

fn settings() -> TrainerBuilder {
    Trainer::builder().threads(2)
}

fn fit(builder: TrainerBuilder, arch: Arch, batch_size: usize) -> Result<Report> {
    let builder = builder
        .loggers(Vec::new())
        .enable_checkpointing(false)
        .enable_model_summary(false)
        .enable_progress_bar(false);
    let builder = builder
        .max_epochs(Count::UNLIMITED)
        .max_time(Duration::from_secs(3))
        .limit_val_batches(Limit::Batches(0));
    let train = data(batch_size).train_dataloader()?.drop_last(true);
    Ok(builder.build()?.fit::<Classifier>(&hparams(arch), &train)?.report)
}

fn compare_speeds(
    what: &str,
    builders: [TrainerBuilder; 2],
    arch: Arch,
    batch_size: usize,
) -> Result<()> {
    let mut speeds = [Vec::new(), Vec::new()];
    for turn in 0..6 {
        speeds[turn % 2].push(fit(builders[turn % 2].clone(), arch, batch_size)?.samples_per_s);
    }
    let [first, second] = speeds.map(|mut speeds| {
        speeds.sort_by(f64::total_cmp);
        speeds[1]
    });
    println!("| {what} | {first:.0} samples/s | {second:.0} samples/s | {:.2} |", first / second);
    Ok(())
}

fn compare_bytes(what: &str, first: usize, second: usize) {
    let [first, second] = [first, second].map(|bytes| bytes as f64 / 1e6);
    println!("| {what} | {first:.1} MB | {second:.1} MB | {:.2} |", first / second);
}

/// What a model takes between updates and at its peak, and what its plan says.
struct Bytes {
    resting: usize,
    peak: usize,
    planned: usize,
}

fn bytes(settings: TrainerBuilder, hparams: &Hparams, rows: usize) -> Result<Bytes> {
    let batch = data(rows)
        .train_dataloader()?
        .workers(0)
        .batches()?
        .epoch()
        .next()
        .expect("the sample has a batch")?;
    let before = MEMORY.current_usage();
    let mut model = Wrapped::<Classifier>::with_settings(hparams, settings)?;
    let planned = model
        .compile(&batch)?
        .map_or(0, |plan| plan.devices.iter().map(|device| device.total()).sum());
    model.train(&batch)?;
    MEMORY.reset_peak_usage();
    model.train(&batch)?;
    Ok(Bytes {
        resting: MEMORY.current_usage() - before,
        peak: MEMORY.peak_usage() - before,
        planned,
    })
}

fn main() -> Result<()> {
    println!("| Measure | First | Second | Ratio |\n|---|---:|---:|---:|");
    let two_stages = || Ipu::new().ipus_per_replica(2).gradient_accumulation(16).recompute(false);
    let executions = [Execution::Pipelined, Execution::Sharded]
        .map(|execution| settings().strategy(two_stages().execution(execution)));
    compare_speeds("`vit` on 2 IPUs at G = 16, pipelined and sharded", executions, Arch::Vit, 16)?;
    for (name, arch, batch_size) in
        [("cnn", Arch::Cnn, 16), ("mlp", Arch::Mlp, 64), ("vit", Arch::Vit, 32)]
    {
        compare_speeds(
            &format!("`{name}` in 16.32 and in 32.32"),
            [settings().precision(Precision::F16Mixed), settings()],
            arch,
            batch_size,
        )?;
    }

    let activations = |recompute| {
        let deep = Hparams { depth: 12, ..hparams(Arch::Vit) };
        bytes(settings().strategy(SingleDevice::new().recompute(recompute)), &deep, 32)
            .map(|bytes| bytes.peak - bytes.resting)
    };
    compare_bytes(
        "peak activations of a 12-block `vit`, with and without recomputation",
        activations(true)?,
        activations(false)?,
    );

    let unshared = |is_sharded, optimizers: Optimizers| {
        let strategy = DataParallel::new()
            .replicas(4)
            .share_parameters(false)
            .shard_optimizer_state(is_sharded);
        bytes(settings().strategy(strategy).optimizers(optimizers), &hparams(Arch::Mlp), 64)
            .map(|bytes| bytes.resting)
    };
    let state = |is_sharded| {
        Ok::<_, Error>(
            unshared(is_sharded, Adam::new(1e-3).into())?
                - unshared(is_sharded, Sgd::new(0.1).into())?,
        )
    };
    compare_bytes(
        "Adam's state in 4 unshared replicas of `mlp`, sharded and whole",
        state(true)?,
        state(false)?,
    );

    let plans = [
        ("`cnn` on 1 IPU", Arch::Cnn, Ipu::new(), 64),
        ("`mlp` on 1 IPU", Arch::Mlp, Ipu::new(), 64),
        ("`vit` on 1 IPU", Arch::Vit, Ipu::new(), 32),
        ("`vit` on 2 IPUs", Arch::Vit, two_stages(), 16 * 32),
        ("`vit` on 2 IPUs with recomputation", Arch::Vit, two_stages().recompute(true), 16 * 32),
    ];
    for (what, arch, ipu, rows) in plans {
        let Bytes { peak, planned, .. } = bytes(settings().strategy(ipu), &hparams(arch), rows)?;
        compare_bytes(&format!("{what}, planned and measured"), planned, peak);
    }
    Ok(())
}
