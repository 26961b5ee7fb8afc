//! The IPU's compile step, and what it refuses.

use std::fs;

use candle_lightning::TrainerBuilder;
use candle_lightning::prelude::*;
use candle_lightning::strategy::{MemoryPlan, OutputMode};
use candle_lightning::trainer::Precision;
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use candle_lightning_strategies::Ipu;
use candle_lightning_strategies::ipu::{AutoStage, Execution, Inference, PerIpu};

use crate::pipelines::{Skipping, Wiring};
use crate::support::*;

fn compile(builder: TrainerBuilder, hparams: &Hparams, batch_size: usize) -> Result<MemoryPlan> {
    let fitted =
        builder.max_steps(0).build()?.fit::<Classifier>(hparams, &clothes(59, batch_size, 0.))?;
    let untouched = Model::<Classifier>::new(hparams, 0)?.store().buffers(0);
    assert!(
        fitted.model.store().buffers(0).iter().zip(untouched).all(|(found, expected)| values(
            &found.1
        ) == values(
            &expected.1
        ))
    );
    Ok(fitted.report.compiled.unwrap().0)
}

pub fn mlp(ipu: Ipu) -> Result<MemoryPlan> {
    compile(quiet().strategy(ipu), &tiny(Arch::Mlp), 4)
}

pub fn two_stages() -> Ipu {
    Ipu::new().gradient_accumulation(6).stage(0, ["fc1"]).stage(1, ["fc2"])
}

#[test]
fn a_plan_adds_up() -> Result<()> {
    let (weights, batch) = ([4 * 785 * 11, 4 * (12 * 11 + 12 * 10)], 4 * 4);
    let plan = mlp(two_stages().recompute(false))?;
    assert_eq!(
        (plan.stages, plan.utilisation, &plan.devices[1].blocks[..]),
        (2, 6. / 8., &["fc2".to_owned(), "fc3".to_owned()][..])
    );
    for (device, weights) in plan.devices.iter().zip(weights) {
        assert_eq!(
            [device.weights, device.gradients, device.optimizer_state],
            [weights, weights, 2 * weights]
        );
    }
    // Three micro batches are in flight, each with the images and the ReLU's output, or with the images alone.
    let first_stash = |plan: &MemoryPlan| plan.devices[0].stash / (3 * batch);
    assert_eq!([first_stash(&plan), first_stash(&mlp(two_stages())?)], [784 + 11, 784]);
    assert!(
        plan.to_string().contains("fc2 fc3")
            && plan.to_string().ends_with("2 stages, 75% utilisation"),
        "{plan}"
    );

    let state = |ipu: Ipu| mlp(ipu.replicas(4)).map(|plan| plan.devices[0].optimizer_state);
    assert_eq!(state(two_stages().shard_optimizer_state(true))?, 8 * (784 * 11 / 4 + 11));
    assert_eq!(state(two_stages().optimizer_state_on_chip(false))?, 0);
    let scratch = |share| {
        mlp(two_stages().memory_mb(1.).available_memory_proportion(PerIpu::Each(vec![share, 0.6])))
            .map(|plan| plan.devices[0].scratch)
    };
    assert_eq!(scratch(0.6)? - scratch(0.001)?, 4 * 784 * 11 - 1000);

    let half = quiet()
        .precision(Precision::F16)
        .half_accumulators(true)
        .half_state(&["exp_avg"])
        .strategy(two_stages());
    let device = &compile(half, &tiny(Arch::Mlp), 4)?.devices[1];
    assert_eq!(
        [device.weights, device.gradients, device.optimizer_state],
        [weights[1] / 2, weights[1] / 2, 3 * weights[1] / 2]
    );
    Ok(())
}

#[test]
fn blocks_are_spread_by_their_cost() -> Result<()> {
    let blocks = |hparams: &Hparams| -> Result<Vec<usize>> {
        let plan = compile(
            quiet().strategy(Ipu::new().ipus_per_replica(2).gradient_accumulation(3)),
            hparams,
            4,
        )?;
        Ok(plan.devices.iter().map(|device| device.blocks.len()).collect())
    };
    assert_eq!(blocks(&Hparams { depth: 6, ..tiny(Arch::Vit) })?, [3, 3]);
    assert_eq!(blocks(&tiny(Arch::Cnn))?, [1, 3]);
    Ok(())
}

#[test]
fn the_plan_is_for_the_declared_largest_batch() -> Result<()> {
    struct Growing;
    impl DataModule for Growing {
        type Batch = (Tensor, Tensor);

        fn train_dataloader(&self) -> Result<DataLoader<Self::Batch>> {
            Ok(clothes(8, 2, 0.))
        }

        fn largest_batch(&self) -> Result<Option<Self::Batch>> {
            clothes(4, 4, 0.).batches()?.epoch().next().transpose()
        }
    }
    let fitted =
        quiet().strategy(two_stages()).build()?.fit::<Classifier>(&tiny(Arch::Mlp), &Growing)?;
    assert_eq!(fitted.report.compiled.unwrap().0, mlp(two_stages())?);
    Ok(())
}

#[test]
fn what_the_hardware_refuses_is_refused_with_the_numbers_that_would_work() {
    let cases: [(Ipu, &[&str]); 14] = [
        (
            Ipu::new().ipus_per_replica(2),
            &["3 stages (2 forward and 1 backward)", "at least 3, got 1"],
        ),
        (
            two_stages().inference(Inference::default().device_iterations(1)),
            &["inference.device_iterations of at least 2"],
        ),
        (two_stages().replicas(3), &["6 IPUs", "4 or 8"]),
        (two_stages().replicas(64), &["128 IPUs", "at most 32 replicas"]),
        (
            two_stages().inference(Inference::default().replicas(3)),
            &["strategy.inference.auto_round_num_ipus"],
        ),
        (two_stages().ipus_per_replica(4), &["uses 2 IPUs", "is 4"]),
        (Ipu::new().ipus_per_replica(4), &["a block for each IPU", "has 3"]),
        (
            two_stages().stage(0, ["fc3"]),
            &["\"fc3\" goes back from IPU 1 to IPU 0", "auto_increment"],
        ),
        (two_stages().stage(1, ["fc1"]), &["\"fc1\" twice"]),
        (two_stages().stage(1, ["fc9"]), &["\"fc9\"", "[\"fc1\", \"fc2\", \"fc3\"]"]),
        (
            two_stages().memory_mb(0.1),
            &[
                "IPU 0 needs 0.2 MB",
                "strategy.shard_optimizer_state",
                "optimizer_state_on_chip=false",
            ],
        ),
        (two_stages().output_mode(OutputMode::EveryN(1)), &["every_n in a pipeline"]),
        (
            two_stages().available_memory_proportion(PerIpu::Each(vec![0.1; 3])),
            &["3 values for 2 IPUs"],
        ),
        (two_stages().execution(Execution::Phased), &["off-chip", "sharded"]),
    ];
    for (ipu, parts) in cases {
        assert_eq!(assert_fails(mlp(ipu), parts).exit_code(), 2);
    }
    assert_eq!(
        mlp(two_stages().stage(0, ["fc3"]).auto_stage(AutoStage::AutoIncrement)).unwrap().stages,
        3
    );

    let apart =
        quiet().strategy(Ipu::new().gradient_accumulation(3).stage(1, ["d"])).build().unwrap();
    assert_fails(
        apart.fit::<Skipping>(&Wiring { is_tied: true, ..Wiring::default() }, &clothes(4, 2, 0.)),
        &["b.weight", "tied weights must share an IPU"],
    );
    assert_fails(
        script().fit(quiet().strategy(SingleDevice::new().recompute(true)), &numbers([1], 1)),
        &["nn::Block"],
    );
}

#[test]
fn plans_are_cached_by_model_shapes_and_options() -> Result<()> {
    let dir = temp_dir();
    let cached = || two_stages().cache_dir(dir.path());
    let fresh = mlp(cached())?;
    let path = dir.path().join(&file_names(dir.path())[0]);
    let read = mlp(cached())?;
    assert!(!fresh.is_cached && read.is_cached && read.devices == fresh.devices);

    let whole = fs::read_to_string(&path).unwrap();
    for damaged in [whole.replace("\"stash\":", "\"stash\":1"), whole[..50].into(), String::new()] {
        fs::write(&path, damaged).unwrap();
        assert_eq!(mlp(cached())?, fresh);
    }
    let others = [
        mlp(cached().gradient_accumulation(7))?,
        compile(quiet().strategy(cached()), &tiny(Arch::Mlp), 5)?,
        compile(quiet().strategy(cached()), &Hparams { dropout: 0.5, ..tiny(Arch::Mlp) }, 4)?,
        compile(quiet().strategy(cached()).precision(Precision::Bf16), &tiny(Arch::Mlp), 4)?,
    ];
    assert!(others.iter().all(|plan| !plan.is_cached) && mlp(cached())?.is_cached);
    Ok(())
}

#[test]
fn the_seed_and_synthetic_data_are_the_strategys() -> Result<()> {
    let weights = |builder: TrainerBuilder| {
        Ok::<_, Error>(flat_parameters(
            builder
                .build()?
                .fit::<Classifier>(&tiny(Arch::Mlp), &clothes(8, 4, 0.1).shuffle(true))?
                .model
                .store(),
        ))
    };
    assert_eq!(weights(quiet().strategy(Ipu::new().seed(5)))?, weights(quiet().seed(5))?);
    assert_fails(
        weights(quiet().seed(4).strategy(Ipu::new().seed(5))),
        &["strategy.seed and trainer.seed differ"],
    );

    let drawing = script().evaluate(|_, _, step| {
        let draw = step.rng().rand((), CPU)?;
        step.log("draw", draw).map(drop)
    });
    let draw = |inference| {
        drawing
            .fit(
                quiet().strategy(Ipu::new().inference(inference)),
                &(numbers([1], 1), numbers([1], 1)),
            )
            .map(|fitted| fitted.report.metrics["draw"])
    };
    assert_ne!(draw(Inference::default())?, draw(Inference::default().seed(1))?);

    let loaded = Notes::default();
    let notes = loaded.clone();
    let data = numbers([100; 50], 1).map_batch(move |batch| {
        notes.push(());
        Ok(batch)
    });
    let synthetic =
        Ipu::new().synthetic_data(true).inference(Inference::default().synthetic_data(true));
    let fitted = script().fit(quiet().strategy(synthetic), &(data.clone(), data))?;
    let noise = values(&nn::Rng::new(0).randn(1, CPU)?)[0];
    assert_close(
        "weight and mean",
        &[fitted.model.weight(), fitted.report.metrics["val_loss"]],
        &[-50. * noise, noise],
        1e-5,
    );
    assert_eq!(loaded.take().len(), 3, "one for each stand-in, and one to compile");
    Ok(())
}
