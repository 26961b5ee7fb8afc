//! Calling a wrapped module on host batches, and the output modes.

use candle_lightning::prelude::*;
use candle_lightning::strategy::OutputMode::{self, All, EveryN, Final, Sum};
use candle_lightning::trainer::Wrapped;
use candle_lightning_examples::models::{Arch, Classifier};
use candle_lightning_strategies::Ipu;
use candle_lightning_strategies::ipu::Inference;

use crate::support::*;

fn rows(count: u32) -> Tensor {
    Tensor::arange(0., count as f32, CPU).unwrap()
}

fn echoing() -> Script {
    script().train(|weight, batch, step| {
        step.output("rows", batch);
        mean_gradient(weight, batch)
    })
}

fn eight_batches() -> Ipu {
    Ipu::new().device_iterations(2).gradient_accumulation(2).replicas(2)
}

/// The rows of eight micro batches of two that each mode returns.
fn modes() -> [(OutputMode, Vec<f64>); 4] {
    [
        (All, values(&rows(16))),
        (Final, vec![12., 13., 14., 15.]),
        (Sum, vec![24., 28., 32., 36.]),
        (EveryN(2), values(&rows(16))[8..].into()),
    ]
}

#[test]
fn training_returns_what_its_output_mode_says() -> Result<()> {
    for (mode, expected) in modes() {
        let outputs = Wrapped::<Probe>::new(&echoing(), eight_batches().output_mode(mode))?
            .train(&rows(16))?;
        assert_eq!(
            (values(&outputs["rows"]), outputs["loss"].dims()),
            (expected.clone(), &[expected.len() / 2][..])
        );

        let (spy, seen) = Spy::at("on_train_batch_end", |run| {
            run.outputs().map(|outputs| values(&outputs["rows"]))
        });
        echoing().fit(
            quiet().callback(spy).strategy(eight_batches().output_mode(mode)),
            &numbers(0..16, 2),
        )?;
        assert_eq!(seen.take(), [None, Some(expected)]);
    }
    assert_eq!(Wrapped::<Probe>::new(&echoing(), Ipu::new().device_iterations(4))?.train(&rows(16))?["loss"].rank(), 0);
    assert_fails(
        Wrapped::<Probe>::new(&echoing(), eight_batches().output_mode(EveryN(3))),
        &["must divide the 2 device iterations"],
    );
    Ok(())
}

#[test]
fn inference_has_its_own_batching_and_output_mode() -> Result<()> {
    let inference = || Inference::default().replicas(2).device_iterations(4);
    for (mode, expected) in
        modes().into_iter().take(3).chain([(EveryN(2), vec![4., 5., 6., 7., 12., 13., 14., 15.])])
    {
        let mut model =
            Wrapped::<Probe>::new(&script(), Ipu::new().inference(inference().output_mode(mode)))?;
        assert_eq!(values(&model.infer(&rows(16))?["predictions"]), expected);
    }
    let lossy = quiet().strategy(Ipu::new().inference(inference().output_mode(Final)));
    assert_fails(
        script().fit(lossy, &(numbers([1], 1), numbers([1], 1))),
        &["evaluates every sample"],
    );
    Ok(())
}

#[test]
fn the_rate_changes_between_calls() -> Result<()> {
    let mut model = Wrapped::<Probe>::new(&script(), eight_batches())?;
    assert_eq!(model.compile(&rows(16))?.map(|plan| plan.stages), Some(1));
    model.train(&rows(16))?;
    assert_eq!(model.model().weight(), -15.);
    model.set_lr(0.2)?;
    model.train(&rows(16))?;
    assert_close("weight", &[model.model().weight()], &[-18.], 1e-6);
    assert_fails(model.train(&rows(12)), &["[12]", "8 micro batches"]);
    assert_fails(
        Wrapped::<Probe>::with_settings(&script(), Trainer::builder().max_epochs(2)),
        &["trainer.max_epochs has no effect"],
    );
    Ok(())
}

#[test]
fn it_makes_the_trainers_updates() -> Result<()> {
    let (hparams, ipu) = (
        tiny(Arch::Cnn),
        Ipu::new().ipus_per_replica(2).gradient_accumulation(3).replicas(2).device_iterations(2),
    );
    let mut model = Wrapped::<Classifier>::with_settings(
        &hparams,
        Trainer::builder().threads(2).strategy(ipu.clone()),
    )?;
    clothes(48, 24, 0.).batches()?.epoch().try_for_each(|batch| model.train(&batch?).map(drop))?;
    let fitted = quiet().strategy(ipu).build()?.fit::<Classifier>(&hparams, &clothes(48, 2, 0.))?;
    assert!(flat_parameters(model.model().store()) == flat_parameters(fitted.model.store()));
    assert_eq!(model.metrics().unwrap()["train_loss"], fitted.report.metrics["train_loss"]);
    Ok(())
}
