//! What one update is made of.

use candle_lightning::optim::{ParamGroup, follow};
use candle_lightning::prelude::*;
use candle_lightning::trainer::NonFinite;
use candle_lightning_examples::models::{Arch, Classifier, Gan, GanHparams};

use crate::support::*;

/// Lightning divides the last window by 4 too, and gets 2.5.
#[test]
fn a_short_last_window_is_a_whole_update() {
    on_every_strategy(4, |strategy| {
        let fitted = script().fit(strategy(quiet()), &numbers([1; 10], 1)).unwrap();
        assert_eq!((fitted.model.weight(), fitted.report.global_step), (-3., 3));
    });
}

#[test]
fn steps_are_weighted_by_their_tokens() {
    let by_tokens = script().train(|weight, batch, step| {
        step.set_weight([1., 3.][step.batch_idx()])?;
        step.log("gradient", batch.mean_all()?)?;
        mean_gradient(weight, batch)
    });
    on_every_strategy(2, |strategy| {
        let fitted = by_tokens.fit(strategy(quiet()), &numbers([4, 0], 1)).unwrap();
        assert_eq!((fitted.model.weight(), fitted.report.metrics["gradient"]), (-1., 1.));
    });
}

#[test]
fn replicas_may_skip_different_batches_and_log_different_names() {
    let picky = script().train(|weight, batch, step| {
        let is_skipped = [0, 3, 4, 5].contains(&step.batch_idx());
        step.log(if is_skipped { "skipped" } else { "kept" }, batch.mean_all()?)?
            .on_step(false)
            .on_epoch(true);
        if is_skipped { step.skip() } else { mean_gradient(weight, batch) }
    });
    on_every_strategy(2, |strategy| {
        let fitted = picky.fit(strategy(quiet()), &numbers([100, 1, 2, 100, 100, 200], 1)).unwrap();
        let metrics = &fitted.report.metrics;
        assert_eq!(
            (fitted.model.weight(), fitted.report.global_step, metrics["kept"], metrics["skipped"]),
            (-3., 3, 1.5, 125.)
        );
    });
}

#[test]
fn what_is_not_finite_never_reaches_the_weights() {
    let bad_loss = script().train(|weight, batch, step| {
        Ok((mean_gradient(weight, batch)? + if step.batch_idx() == 3 { f64::NAN } else { 0. })?)
    });
    let bad_gradient = script().train(|weight, batch, step| match step.batch_idx() {
        3 => Ok((weight - weight.detach())?.sqrt()?),
        _ => mean_gradient(weight, batch),
    });
    for (script, cause) in [
        (bad_loss, "the loss of batch 3 is NaN"),
        (bad_gradient, "the gradient of weight is not finite"),
    ] {
        on_every_strategy(2, |strategy| {
            let (spy, weights) = Spy::at("on_exception", |run| flat_parameters(run.store())[0]);
            assert_fails(
                script.fit(strategy(quiet()).callback(spy), &numbers([1; 6], 1)),
                &[cause, "step 1", "on_non_finite"],
            );
            assert_eq!(weights.take(), [-1.]);
            let fitted = script
                .fit(strategy(quiet()).on_non_finite(NonFinite::Skip), &numbers([1; 6], 1))
                .unwrap();
            assert_eq!(
                (
                    fitted.model.weight(),
                    fitted.report.skipped_updates,
                    fitted.report.metrics["skipped_updates"]
                ),
                (-2., 1, 1.)
            );
        });
    }
}

#[test]
fn a_skipped_update_leaves_running_statistics_finite() -> Result<()> {
    let calls = std::sync::atomic::AtomicUsize::new(0);
    let spoiled = clothes(12, 4, 0.).map_batch(move |(images, labels)| {
        let is_second = calls.fetch_add(1, std::sync::atomic::Ordering::Relaxed) == 1;
        Ok(((images * if is_second { f64::NAN } else { 1. })?, labels))
    });
    let fitted = quiet()
        .on_non_finite(NonFinite::Skip)
        .build()?
        .fit::<Classifier>(&tiny(Arch::Cnn), &spoiled)?;
    assert_eq!(fitted.report.skipped_updates, 1);
    assert!(
        fitted
            .model
            .store()
            .named_tensors()
            .iter()
            .flat_map(|(_, tensor)| values(tensor))
            .all(f64::is_finite)
    );
    Ok(())
}

#[test]
fn a_hook_can_change_the_summed_gradient_before_it_is_clipped() -> Result<()> {
    let scaling = Spy::at("on_before_optimizer_step", |run| {
        run.gradients().for_each(|(_, gradient)| gradient[0] *= 10.)
    })
    .0;
    let fitted = script().fit(quiet().callback(scaling).gradient_clip_val(5.), &numbers([1], 1))?;
    assert_close("weight", &[fitted.model.weight()], &[-5.], 1e-6);
    Ok(())
}

/// Two weights that start at 1, with a loss of `first · second · mean(batch)`.
struct Pair(Tensor, Tensor, bool);

impl LightningModule for Pair {
    /// Whether the second follows the first.
    type Config = bool;
    type Batch = Tensor;

    fn new(follows: &bool, vb: VarBuilder) -> Result<Self> {
        Ok(Self(
            vb.get_with_hints((), "first", nn::init::ONE)?,
            vb.get_with_hints((), "second", nn::init::ONE)?,
            *follows,
        ))
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        mean_gradient(&(&self.0 * &self.1)?, batch)
    }

    fn configure_optimizers(follows: &bool) -> Optimizers {
        let sgd = || OptimizerConfig::new(Sgd::new(0.25));
        if *follows {
            sgd().group(ParamGroup::named(["second"]).frozen(true)).into()
        } else {
            [sgd().parameters(["first"]), sgd().parameters(["second"])].into()
        }
    }

    fn on_after_optimizer_step(&self, _: &mut Run) -> Result<()> {
        if self.2 { follow(&self.1, &self.0, 0.5) } else { Ok(()) }
    }
}

/// Lightning counts a step for each optimizer.
#[test]
fn optimizers_take_turns_within_one_step() {
    let expected = (0..5).fold([1., 1.], |[first, second]: [f64; 2], _| {
        [first - 0.25 * second, second - 0.25 * (first - 0.25 * second)]
    });
    on_every_strategy(2, |strategy| {
        let fitted = strategy(quiet())
            .build()
            .unwrap()
            .fit::<Pair>(&false, &numbers([0, 2].repeat(5), 1))
            .unwrap();
        assert_close("weights", &flat_parameters(fitted.model.store()), &expected, 1e-6);
        assert_eq!(fitted.report.global_step, 5);
    });
}

#[test]
fn a_teacher_follows_its_student_once_in_each_update() {
    on_every_strategy(4, |strategy| {
        let fitted =
            strategy(quiet()).build().unwrap().fit::<Pair>(&true, &numbers([1; 8], 1)).unwrap();
        assert_eq!(
            flat_parameters(fitted.model.store()),
            [0.75 - 0.25 * 0.875, (0.875 + 0.53125) / 2.]
        );
    });
}

#[test]
fn a_gan_trains_the_same_under_replication() -> Result<()> {
    let (hparams, results) =
        (GanHparams { latent: 4, channels: 2, pictures_every: 1 }, Notes::default());
    let sgd = |net| OptimizerConfig::new(Sgd::new(0.01).momentum(0.9)).parameters([net]);
    on_every_strategy(4, |strategy| {
        let trainer =
            strategy(quiet()).optimizers([sgd("generator"), sgd("discriminator")]).build().unwrap();
        results.push(flat_parameters(
            trainer.fit::<Gan>(&hparams, &clothes(59, 3, 0.)).unwrap().model.store(),
        ));
    });
    let (results, start) =
        (results.take(), flat_parameters(Model::<Gan>::new(&hparams, 0)?.store()));
    assert!(results[1..].iter().all(|weights| drift(weights, &results[0], &start) < 1e-3));
    Ok(())
}
