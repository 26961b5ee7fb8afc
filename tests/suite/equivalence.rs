//! The same weights on every strategy.

use std::sync::{Arc, Barrier};

use candle_lightning::TrainerBuilder;
use candle_lightning::callbacks::{Ema, Swa};
use candle_lightning::optim::{Cosine, Exponential, Interval};
use candle_lightning::prelude::*;
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use candle_lightning_strategies::{DataParallel, Ipu};
use proptest::prelude::*;

use crate::stateful::{HOOKS, Traits, assert_same_model, exported};
use crate::support::*;

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn layouts_differ_by_rounding_only(
        seed: u64,
        arch in prop::sample::select(&[Arch::Cnn, Arch::Mlp, Arch::Vit]),
        (accumulation, replicas, iterations, threads) in (1..4usize, 1..6usize, 1..8usize, 1..6usize),
        samples in prop::sample::select(&[23usize, 37, 53, 59]),
        batch_size in 2..8usize,
    ) {
        let hparams = Hparams { dropout: 0.3, ..tiny(arch) };
        let run = |builder: TrainerBuilder| {
            let optimizers = OptimizerConfig::new(Sgd::new(0.01).momentum(0.9)).scheduler(Cosine::new().warmup_steps(1));
            let builder = builder.seed(seed).max_epochs(3).max_steps(12).optimizers(optimizers).gradient_clip_val(2.);
            let data = (clothes(samples, batch_size, 0.1).shuffle(true), clothes(29, batch_size, 0.));
            let fitted = builder.build().unwrap().fit::<Classifier>(&hparams, &data).unwrap();
            (flat_parameters(fitted.model.store()), fitted.report.metrics["train_loss"], fitted.report.metrics["val_loss"])
        };
        let start = flat_parameters(Model::<Classifier>::new(&hparams, seed)?.store());
        let expected = run(quiet().threads(1).strategy(SingleDevice::new().gradient_accumulation(accumulation * replicas)));
        let layouts = [
            quiet().strategy(SingleDevice::new().gradient_accumulation(accumulation * replicas)),
            quiet().strategy(DataParallel::new().replicas(replicas).gradient_accumulation(accumulation)),
            quiet().strategy(Ipu::new().replicas(accumulation).gradient_accumulation(replicas).device_iterations(iterations).auto_round_num_ipus(true)),
        ];
        for layout in layouts.map(|layout| layout.threads(threads)) {
            let found = run(layout.clone());
            let drift = drift(&found.0, &expected.0, &start);
            prop_assert!(drift < 1e-3, "drifted by {}", drift);
            assert_close("training loss", &[found.1], &[expected.1], 1e-4);
            assert_close("validation loss", &[found.2], &[expected.2], 1e-4);
            prop_assert!(run(layout) == found, "one layout repeats bit for bit");
        }
    }

    #[test]
    fn modules_with_state_export_the_same_model_on_every_layout(
        field in prop::option::of(prop::sample::select(&HOOKS)),
        teacher in prop::option::of(prop::sample::select(&HOOKS)),
        (has_batch_norm, carries_state, share_parameters) in any::<(bool, bool, bool)>(),
        average in prop::sample::select(&["none", "ema", "swa"]),
        (accumulation, replicas, iterations, threads) in (1..4usize, 2..6usize, 1..5usize, 1..4usize),
        batches in 5..24usize,
    ) {
        let traits = Traits { field, teacher, has_batch_norm, carries_state };
        let run = |builder: TrainerBuilder| {
            let builder = match average {
                "ema" => builder.callback(Ema::new(0.8)),
                "swa" => builder.callback(Swa::new(0.01).epoch_start(1.)),
                _ => builder,
            };
            exported(builder, traits, batches, temp_dir().path()).unwrap()
        };
        let expected = run(quiet().strategy(SingleDevice::new().gradient_accumulation(accumulation * replicas)));
        let parallel = DataParallel::new().replicas(replicas).gradient_accumulation(accumulation);
        let ipu = Ipu::new().replicas(accumulation).gradient_accumulation(replicas).auto_round_num_ipus(true);
        let layouts = [
            quiet().strategy(parallel.share_parameters(share_parameters)),
            quiet().strategy(ipu.device_iterations(iterations)),
        ];
        for layout in layouts.map(|layout| layout.threads(threads)) {
            let found = run(layout.clone());
            assert_same_model(&found, &expected, traits);
            prop_assert!(run(layout).values().map(values).eq(found.values().map(values)), "one layout repeats bit for bit");
        }
    }

    #[test]
    fn validation_counts_every_sample_once(samples in 1..60u32, batch_size in 1..9usize, replicas in 1..7usize, strict: bool) {
        let counting = script().evaluate(|_, batch, step| {
            step.log("mean", batch.mean_all()?)?;
            step.log("squares", batch.sqr()?.sum_all()?)?.reduce(metrics::Reduce::Sum);
            Ok(())
        });
        let ipu = Ipu::new().replicas(replicas).auto_round_num_ipus(true).strict(strict);
        let report = counting.fit(quiet().strategy(ipu), &(numbers(0..7, 1), numbers(1..=samples, batch_size)))?.report;
        let n = f64::from(samples);
        assert_close("metrics", &[report.metrics["mean"], report.metrics["squares"]], &[(n + 1.) / 2., n * (n + 1.) * (2. * n + 1.) / 6.], 1e-6);
    }
}

#[test]
fn replicas_run_at_the_same_time_and_take_batches_in_turn() -> Result<()> {
    let (barrier, seen) = (Arc::new(Barrier::new(3)), Notes::default());
    let notes = seen.clone();
    let meeting = script().train(move |weight, batch, step| {
        barrier.wait();
        notes.push((values(batch)[0] as usize, step.batch_idx(), step.replica()));
        mean_gradient(weight, batch)
    });
    meeting.fit(
        quiet().threads(3).strategy(DataParallel::new().replicas(3).gradient_accumulation(2)),
        &numbers(0..12, 1),
    )?;
    let mut seen = seen.take();
    seen.sort_unstable();
    assert_eq!(seen, (0..12).map(|k| (k, k, k % 3)).collect::<Vec<_>>());
    Ok(())
}

#[test]
fn strict_drops_the_tail_and_shares_a_rate_within_each_call() -> Result<()> {
    let run = |strict| {
        let (spy, rates) = Spy::at("on_train_batch_end", |run| run.learning_rates()[0].1);
        let halving = OptimizerConfig::new(Sgd::new(1.))
            .scheduler(Exponential::new().gamma(0.5).interval(Interval::Step));
        let builder = quiet()
            .optimizers(halving)
            .callback(spy)
            .strategy(Ipu::new().replicas(2).device_iterations(2).strict(strict));
        script()
            .fit(builder, &numbers([1; 19], 2))
            .map(|fitted| (fitted.report.calls, rates.take()))
    };
    assert_eq!(run(true)?, (2, vec![1., 1., 0.25, 0.25]));
    assert_eq!(run(false)?, (3, vec![1., 0.5, 0.25, 0.125, 0.0625]));
    Ok(())
}

#[test]
fn the_default_recipe_makes_three_strict_calls_of_fashion_mnists_size() -> Result<()> {
    let ipu = Ipu::new().replicas(4).device_iterations(300).strict(true);
    let report = script().fit(quiet().strategy(ipu), &numbers(0..60_000, 16))?.report;
    assert_eq!((report.calls, report.global_step), (3, 900));
    Ok(())
}

#[test]
fn strict_refuses_changing_shapes_and_too_little_data() {
    let strict =
        |iterations| quiet().strategy(Ipu::new().device_iterations(iterations).strict(true));
    let growing = DataLoader::new((1..4).map(|len| vec![0f32; len]).collect::<InMemory<_>>(), 1);
    assert_fails(script().fit(strict(1), &growing), &["fixed the shapes", "[1, 1]", "[1, 2]"]);
    assert_fails(
        script().fit(strict(4), &numbers(0..7, 2)),
        &["whole calls", "1 × 1 × 4", "3 batches"],
    );
    let stream = DataLoader::from_stream(
        candle_lightning::data::Stream::new(|| Ok([Ok(1f32), Ok(1.)].into_iter())),
        1,
    );
    assert_fails(script().fit(strict(3), &stream), &["no whole call"]);
}
