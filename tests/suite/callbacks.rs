//! The callbacks that come with the framework, and `lr_find`.

use std::time::Duration;

use candle_lightning::callbacks::*;
use candle_lightning::metrics::Goal;
use candle_lightning::optim::{Exponential, Interval, ParamGroup};
use candle_lightning::prelude::*;
use candle_lightning::trainer::LrFind;
use candle_lightning_examples::models::{Arch, Classifier};

use crate::support::*;

#[test]
fn early_stopping_counts_checks() {
    let watching = || EarlyStopping::new("val_loss");
    let cases = [
        (watching(), [1.; 8], 4),
        (watching().patience(2), [5., 4., 4., 3., 3., 3., 2., 1.], 6),
        (watching().patience(1).min_delta(1.), [9., 7., 6., 0., 0., 0., 0., 0.], 3),
        (watching().mode(Goal::Max), [1., 2., 3., 4., 5., 6., 7., 8.], 8),
        (watching().stopping_threshold(2.5), [5., 4., 3., 2., 1., 0., 0., 0.], 4),
        (watching().divergence_threshold(6.), [5., 7., 3., 2., 1., 0., 0., 0.], 2),
        (watching(), [5., 4., f64::NAN, 2., 1., 0., 0., 0.], 3),
    ];
    let data = &(numbers([1], 1), numbers([0], 1));
    for (callback, losses, expected) in cases {
        on_every_strategy(2, |strategy| {
            let builder = strategy(quiet()).max_epochs(8).callback(callback.clone());
            assert_eq!(
                Script::with_val_losses(&losses).fit(builder, data).unwrap().report.global_step,
                expected,
                "{losses:?}"
            );
        });
    }
    assert_fails(
        script().fit(quiet().callback(EarlyStopping::new("typo")), data),
        &["\"typo\" is monitored", "val_loss"],
    );
    assert!(script().fit(quiet().callback(EarlyStopping::new("typo").strict(false)), data).is_ok());
}

#[test]
fn validation_and_the_result_use_the_moving_average() {
    on_every_strategy(2, |strategy| {
        let root = temp_dir();
        let builder = strategy(writing_to(root.path())).max_epochs(3).callback(Ema::new(0.5));
        let fitted = script().fit(builder, &(numbers([1, 1], 1), numbers([0], 1))).unwrap();
        // The trained weight is -1, -2 and -3.
        assert_eq!(column(&version(&root, 0), "weight"), [(0, -1.), (1, -1.5), (2, -2.25)]);
        let saved =
            Model::<Probe>::load_from_checkpoint(fitted.report.last_model_path.unwrap()).unwrap();
        assert_eq!((fitted.model.weight(), saved.weight()), (-2.25, -2.25));
    });
}

#[test]
fn swa_anneals_the_rate_and_averages_the_last_epochs() {
    on_every_strategy(2, |strategy| {
        let swa = Swa::new(0.5).epoch_start(0.4).annealing_epochs(2);
        let fitted = script()
            .fit(strategy(quiet()).max_epochs(5).callback(swa), &numbers([1, 1], 1))
            .unwrap();
        // The rates are 1, 1, 1, 0.75 and 0.5.
        assert_close("weight", &[fitted.model.weight()], &[-(3. + 3.75 + 4.25) / 3.], 1e-6);
    });
}

#[test]
fn swa_measures_the_batch_norms_anew() -> Result<()> {
    let fitted = quiet()
        .max_epochs(2)
        .callback(Swa::new(0.01).epoch_start(0.))
        .build()?
        .fit::<Classifier>(&tiny(Arch::Cnn), &clothes(12, 4, 0.))?;
    let tensors: std::collections::HashMap<_, _> =
        fitted.model.store().named_tensors().into_iter().collect();
    let images = clothes(12, 12, 0.).batches()?.epoch().next().unwrap()?.0;
    let means = images
        .conv2d(&tensors["conv1.weight"], 0, 1, 1, 1)?
        .mean((0, 2, 3))?
        .add(&tensors["conv1.bias"])?;
    assert_close("running mean", &values(&tensors["bn1.running_mean"]), &values(&means), 1e-4);
    Ok(())
}

#[test]
fn monitors_log_rates_norms_speed_and_time() {
    on_every_strategy(2, |strategy| {
        let root = temp_dir();
        let optimizers = OptimizerConfig::new(Sgd::new(1.))
            .scheduler(Exponential::new().gamma(0.5).interval(Interval::Step))
            .group(ParamGroup::named(["weight"]).lr(4.));
        let builder = strategy(writing_to(root.path()))
            .max_epochs(9)
            .optimizers(optimizers)
            .gradient_clip_val(1.);
        let builder = builder
            .callback(LearningRateMonitor::new())
            .callback(GradientNorms::new().per_parameter(true));
        let builder =
            builder.callback(Throughput::new()).callback(Timer::new().duration(Duration::ZERO));
        script().fit(builder, &numbers([2, 4, 6, 8], 1)).unwrap();

        let logged = |name| {
            column(&version(&root, 0), name).into_iter().map(|(_, value)| value).collect::<Vec<_>>()
        };
        assert_eq!(
            ["lr-sgd", "lr-sgd/pg1", "grad_norm", "grad_norm/weight"].map(logged),
            [[1., 0.5], [4., 2.], [3., 7.], [3., 7.]]
        );
        assert_close(
            "samples in a step",
            &[logged("samples_per_s")[1] / logged("steps_per_s")[1]],
            &[2.],
            1e-9,
        );
        assert_eq!(logged("elapsed_s").len(), 1);
    });
}

#[test]
fn layers_thaw_at_their_epochs() {
    on_every_strategy(2, |strategy| {
        let (spy, weights) = Spy::at("on_train_epoch_end", |run| {
            run.store()
                .parameters()
                .iter()
                .map(|parameter| values(parameter.tensor()))
                .collect::<Vec<_>>()
        });
        let thawing = GradualUnfreezing::new().thaw("fc2", 2).thaw("fc1", 3);
        strategy(quiet())
            .max_epochs(4)
            .callback(thawing)
            .callback(spy)
            .build()
            .unwrap()
            .fit::<Classifier>(&tiny(Arch::Mlp), &clothes(8, 4, 0.))
            .unwrap();
        let weights = weights.take();
        let changed = |epoch: usize| {
            [0, 2, 4].map(|index| weights[epoch][index] != weights[epoch - 1][index])
        };
        assert_eq!([1, 2, 3].map(changed), [[false, false, true], [false, true, true], [true; 3]]);
    });
}

#[test]
fn the_summary_counts_trainable_and_frozen_weights() -> Result<()> {
    let model = Model::<Classifier>::new(&tiny(Arch::Mlp), 0)?;
    model.store().parameters()[0].set_trainable(false);
    let table = ModelSummary::new().table(model.store());
    let counts: Vec<Vec<_>> =
        table.lines().skip(1).map(|line| line.split_whitespace().rev().take(2).collect()).collect();
    assert_eq!(counts, [["8,624", "11"], ["0", "132"], ["0", "120"], ["8,624", "263"]]);
    Ok(())
}

/// Descent on (w - batch)² diverges above a rate of 1.
#[test]
fn lr_find_stops_where_training_diverges() {
    on_every_strategy(2, |strategy| {
        let (root, parabola) = (
            temp_dir(),
            script().train(|weight, batch, _| Ok((weight - batch.mean_all()?)?.sqr()?)),
        );
        let trainer = strategy(writing_to(root.path())).build().unwrap();
        let curve = trainer
            .lr_find::<Probe>(
                &parabola,
                &numbers(20..28, 1),
                LrFind::default().min_lr(1e-6).max_lr(1e3),
            )
            .unwrap();

        let (suggested, last) = (curve.suggestion().unwrap(), curve.points.last().unwrap().0);
        assert!(
            (0.01..0.5).contains(&suggested) && (1.0..1e3).contains(&last),
            "{suggested}, {last}"
        );
        assert_eq!(column(&curve.log_dir.unwrap(), "lr_find/loss").len(), curve.points.len());
    });
}
