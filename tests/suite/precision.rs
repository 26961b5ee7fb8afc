//! Reductions, half precision and loss scaling.

use candle_lightning::TrainerBuilder;
use candle_lightning::nn::ops;
use candle_lightning::optim::Lamb;
use candle_lightning::prelude::*;
use candle_lightning::strategy::{Mean, Reduction};
use candle_lightning::trainer::Precision;
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use candle_lightning_strategies::{DataParallel, Ipu};

use crate::support::*;

fn mlp(builder: TrainerBuilder, batch_size: usize) -> Vec<f64> {
    flat_parameters(
        builder
            .build()
            .unwrap()
            .fit::<Classifier>(&tiny(Arch::Mlp), &clothes(48, batch_size, 0.))
            .unwrap()
            .model
            .store(),
    )
}

#[test]
fn the_mean_is_a_larger_batch_and_the_sum_a_higher_rate() -> Result<()> {
    let start = flat_parameters(Model::<Classifier>::new(&tiny(Arch::Mlp), 0)?.store());
    let at = |lr| quiet().optimizers(Sgd::new(lr));
    for two in [Ipu::new().gradient_accumulation(2), Ipu::new().replicas(2)] {
        for (ipu, lr) in [
            (two.clone(), 0.05),
            (two.clone().mean(Mean::Running), 0.05),
            (two.reduction(Reduction::Sum), 0.1),
        ] {
            assert!(drift(&mlp(at(0.05).strategy(ipu), 4), &mlp(at(lr), 8), &start) < 1e-4);
        }
    }
    Ok(())
}

#[test]
fn the_running_mean_weighs_its_micro_batches() -> Result<()> {
    let weighted = script().train(|weight, batch, step| {
        step.set_weight([1., 3., 4., 0., 2.][step.batch_idx()])?;
        mean_gradient(weight, batch)
    });
    let ipu = Ipu::new().replicas(2).gradient_accumulation(3).mean(Mean::Running);
    assert_close(
        "weight",
        &[weighted.fit(quiet().strategy(ipu), &numbers([10, 0, 5, 99, 20], 1))?.model.weight()],
        &[-7.],
        1e-6,
    );
    Ok(())
}

#[test]
fn the_running_mean_stays_finite_in_f16_where_the_post_mean_overflows() -> Result<()> {
    let run = |ipu: Ipu| {
        let fitted = script().fit(
            quiet().half_accumulators(true).strategy(ipu.gradient_accumulation(4)),
            &numbers([20_000; 4], 1),
        )?;
        Ok::<_, Error>((fitted.model.weight(), fitted.report.skipped_updates))
    };
    assert_eq!(run(Ipu::new().mean(Mean::Post))?, (0., 1));
    for ipu in
        [Ipu::new(), Ipu::new().mean(Mean::Running), Ipu::new().mean(Mean::Post).strict(true)]
    {
        assert_eq!(run(ipu)?, (-20_000., 0));
    }
    Ok(())
}

/// A thousand weights of 1, each with a gradient of -1.
struct Ones(Tensor);

impl LightningModule for Ones {
    type Config = ();
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        Ok(Self(vb.get_with_hints(1000, "weight", nn::init::ONE)?))
    }

    fn training_step(&self, _: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(self.0.sum_all()?.neg()?)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(1e-4).into()
    }
}

#[test]
fn small_updates_survive_only_with_stochastic_rounding_or_master_weights() -> Result<()> {
    let train = |builder: TrainerBuilder| {
        Ok::<_, Error>(values(
            &builder.loss_scale(1.).build()?.fit::<Ones>(&(), &numbers(0..10_000, 1))?.model.0,
        ))
    };
    let mean = |weights: Vec<f64>| weights.iter().sum::<f64>() / 1000.;
    assert_eq!(train(quiet().precision(Precision::F16))?, [1.; 1000]);
    assert!(
        (mean(train(quiet().precision(Precision::F16).stochastic_rounding(true))?) - 2.).abs()
            < 0.01
    );
    assert!((mean(train(quiet().precision(Precision::F16Mixed))?) - 2.).abs() < 0.01);
    Ok(())
}

#[test]
fn unshared_replicas_stay_identical_under_stochastic_rounding() -> Result<()> {
    for (is_sharded, optimizers) in [
        (false, Adam::new(0.01).into()),
        (true, Adam::new(0.01).into()),
        (false, Optimizers::from(Lamb::new(0.01))),
    ] {
        let strategy = DataParallel::new()
            .replicas(3)
            .share_parameters(false)
            .shard_optimizer_state(is_sharded);
        let builder = quiet()
            .precision(Precision::F16)
            .stochastic_rounding(true)
            .half_state(&["exp_avg"])
            .optimizers(optimizers);
        let fitted = builder
            .strategy(strategy)
            .build()?
            .fit::<Classifier>(&tiny(Arch::Mlp), &clothes(59, 2, 0.))?;
        for parameter in fitted.model.store().parameters() {
            let copies = parameter.copies();
            let expected = values(&copies[0].to_dtype(DType::F16)?);
            assert!(
                copies.len() == 3 && copies.iter().all(|copy| values(copy) == expected),
                "{}",
                parameter.name()
            );
        }
    }
    Ok(())
}

#[test]
fn every_precision_stays_near_f32_on_every_strategy() -> Result<()> {
    let hparams = Hparams { dropout: 0.1, ..tiny(Arch::Vit) };
    let start = flat_parameters(Model::<Classifier>::new(&hparams, 0)?.store());
    let train = |builder: TrainerBuilder| {
        flat_parameters(
            builder
                .optimizers(Sgd::new(0.3))
                .build()
                .unwrap()
                .fit::<Classifier>(&hparams, &clothes(24, 2, 0.))
                .unwrap()
                .model
                .store(),
        )
    };
    let four = || quiet().strategy(SingleDevice::new().gradient_accumulation(4));
    let exact = train(four());
    for (precision, rounding_error) in [
        (Precision::F16Mixed, 1e-2),
        (Precision::F16, 3e-2),
        (Precision::Bf16Mixed, 5e-2),
        (Precision::Bf16, 2e-1),
    ] {
        let assert_near = |found: Vec<f64>| {
            let drift = drift(&found, &exact, &start);
            assert!(
                rounding_error / 100. < drift && drift < rounding_error,
                "{precision:?} drifted by {drift}"
            );
        };
        on_every_strategy(4, |strategy| assert_near(train(strategy(quiet()).precision(precision))));
        assert_near(train(four().precision(precision).half_partials(true).half_accumulators(true)));
        assert_near(nn::context::composed(|| train(four().precision(precision))));
    }
    let random = |recompute| {
        train(
            quiet()
                .precision(Precision::F16)
                .stochastic_rounding(true)
                .strategy(SingleDevice::new().recompute(recompute)),
        )
    };
    assert!(drift(&random(true), &random(false), &start) < 3e-2);
    Ok(())
}

#[test]
fn loss_scaling_saves_small_gradients_and_follows_poptorchs_rule() -> Result<()> {
    let through_f16 =
        |gradient: f64| script().train(move |weight, _, _| Ok((ops::sum_all(weight)? * gradient)?));
    let (half, once) = (|| quiet().precision(Precision::F16Mixed), numbers([0], 1));
    assert_eq!(through_f16(2f64.powi(-26)).fit(half().loss_scale(1.), &once)?.model.weight(), 0.);
    assert_eq!(
        through_f16(2f64.powi(-26)).fit(half().loss_scale(4.), &once)?.model.weight(),
        -2f64.powi(-26)
    );

    on_every_strategy(2, |strategy| {
        let root = temp_dir();
        let builder = strategy(writing_to(root.path()))
            .precision(Precision::F16Mixed)
            .loss_scale(131_072.)
            .auto_loss_scaling(true)
            .resume("last");
        let fit = |builder| through_f16(1.).fit(builder, &numbers(0..16, 1)).unwrap();
        fit(builder.clone().max_steps(3));
        let fitted = fit(builder);
        let scales: Vec<_> = column(&version(&root, 0), "loss_scale")
            .iter()
            .map(|(_, scale)| scale / 1024.)
            .collect();
        assert_eq!(scales, [128., 64., 32., 16., 8., 4., 8., 4.]);
        assert_eq!((fitted.model.weight(), fitted.report.skipped_updates), (-6., 2));
    });
    Ok(())
}

#[test]
fn options_without_an_effect_are_refused() {
    let cases = [
        (quiet().auto_loss_scaling(true).precision(Precision::Bf16), "auto_loss_scaling"),
        (quiet().stochastic_rounding(true), "nothing to round"),
        (quiet().half_partials(true), "half_partials"),
        (quiet().loss_scale(0.), "loss_scale"),
        (quiet().half_state(&["exp_avg"]), "the optimizer keeps []"),
        (quiet().strategy(Ipu::new().reduction(Reduction::Sum).mean(Mean::Post)), "strategy.mean"),
        (quiet().strategy(DataParallel::new().min_shard_elements(1)), "shard_optimizer_state"),
    ];
    cases.into_iter().for_each(|(builder, part)| {
        drop(assert_fails(script().fit(builder, &numbers([1], 1)), &[part]))
    });
}

#[test]
fn a_sharded_half_precision_run_saves_whole_state_and_resumes_unsharded() -> Result<()> {
    let (root, strategy) = (temp_dir(), || DataParallel::new().replicas(2));
    let builder = || {
        writing_to(root.path())
            .precision(Precision::Bf16)
            .half_state(&["exp_avg"])
            .export(root.path().join("weights"))
    };
    let unbroken = mlp(builder().strategy(strategy()), 4);
    mlp(
        builder()
            .max_steps(3)
            .strategy(strategy().share_parameters(false).shard_optimizer_state(true)),
        4,
    );
    assert_eq!(
        mlp(builder().resume("last").strategy(strategy().share_parameters(false)), 4),
        unbroken
    );

    let saved = candle_lightning::checkpoint::Checkpoint::read(
        version(&root, 1).join("checkpoints/epoch=0-step=6.ckpt"),
    )?;
    let is_half = |name: &str| {
        saved
            .tensors()
            .get(name)
            .map(|state| values(state) == values(&state.to_dtype(DType::BF16).unwrap()))
    };
    assert_eq!(
        ["optimizers/0/fc1.weight/exp_avg", "optimizers/0/fc1.weight/exp_avg_sq"].map(is_half),
        [Some(true), Some(false)]
    );
    assert_eq!(candle_lightning::candle::safetensors::load(root.path().join("weights"), CPU)?["fc1.weight"].dtype(), DType::BF16);
    Ok(())
}
