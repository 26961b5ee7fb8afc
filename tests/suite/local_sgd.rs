//! Replicas that train alone between merges. `instances` runs the same checks on two processes.

use std::path::Path;

use candle_lightning::TrainerBuilder;
use candle_lightning::callbacks::{Ema, ModelCheckpoint, Swa};
use candle_lightning::prelude::*;
use candle_lightning::trainer::{Accelerator, Every, Limit, NonFinite, Wrapped};
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use candle_lightning_strategies::{DataParallel, LocalSgd};

use crate::support::*;

/// Two replicas in all, of which this process has so many.
fn diloco(replicas: usize) -> LocalSgd {
    LocalSgd::new().replicas(replicas).sync_every(2).outer_lr(0.7).outer_momentum(0.9)
}

/// Pulls the weight towards the batch's mean. At a rate of 0.5 an update goes half of the way.
fn approaching() -> Script {
    script().train(|weight, batch, _| Ok(((weight - batch.mean_all()?)?.sqr()? / 2.)?))
}

pub fn assert_matches_pytorch(builder: TrainerBuilder, replicas: usize) -> Result<()> {
    let trainer = builder
        .strategy(diloco(replicas).gradient_accumulation(2))
        .weights(fixture_path("mlp-start.safetensors"))
        .optimizers(AdamW::new(1e-3).weight_decay(0.1))
        .build()?;
    let fitted = trainer.fit::<Classifier>(&tiny(Arch::Mlp), &clothes(59, 3, 0.))?;
    let store = fitted.model.store();
    let expected = parameters_in_fixture("mlp-local-sgd", store);
    let drift =
        drift(&flat_parameters(store), &expected, &parameters_in_fixture("mlp-start", store));
    println!("local_sgd: {drift:.1e}");
    assert!(drift < 1e-3, "drifted by {drift}");
    Ok(())
}

/// Stops a run with batch norms and dropout after each of its updates, and resumes it.
pub fn assert_resumes_at_any_update(replicas: usize) -> Result<()> {
    let hparams = Hparams { dropout: 0.3, ..tiny(Arch::Cnn) };
    let data = (clothes(23, 3, 0.1).shuffle(true), clothes(4, 4, 0.));
    let fit = |builder: TrainerBuilder| -> Result<_> {
        let fitted = builder.build()?.fit::<Classifier>(&hparams, &data)?;
        let tensors = fitted.model.store().named_tensors();
        Ok(tensors.iter().flat_map(|(_, tensor)| values(tensor)).collect::<Vec<_>>())
    };
    let builder = |root: &Path| {
        let strategy = diloco(replicas).sync_every(3);
        writing_to(root).max_epochs(2).strategy(strategy).optimizers(Adam::new(0.01)).resume("last")
    };
    let unbroken = fit(builder(temp_dir().path()))?;
    for stop in 1..8 {
        let root = temp_dir();
        let stopped = fit(builder(root.path()).callback(Spy::stopping_at(stop)))?;
        let (spy, first_steps) = Spy::at("on_train_start", |run| run.global_step());
        let resumed = fit(builder(root.path()).callback(spy))?;
        assert_eq!(first_steps.take(), [stop]);
        assert!(resumed == unbroken && stopped != unbroken, "stopped at {stop}");
    }
    Ok(())
}

#[test]
fn it_matches_pytorch() -> Result<()> {
    assert_matches_pytorch(quiet(), 2)?;
    assert_matches_pytorch(quiet().threads(1), 2)?;
    assert_matches_pytorch(quiet().accelerator(Accelerator::Generic), 2)
}

#[test]
fn merging_after_every_update_of_plain_sgd_is_data_parallel() -> Result<()> {
    let hparams = Hparams { dropout: 0.3, ..tiny(Arch::Cnn) };
    let fit = |builder: TrainerBuilder| -> Result<_> {
        // The last update of each epoch has a short batch, and a replica without any.
        let trainer = builder.max_epochs(2).optimizers(Sgd::new(0.02)).build()?;
        let fitted = trainer.fit::<Classifier>(&hparams, &clothes(41, 3, 0.1).shuffle(true))?;
        Ok(flat_parameters(fitted.model.store()))
    };
    let local = LocalSgd::new().replicas(3).gradient_accumulation(2).sync_every(1);
    let parallel = DataParallel::new().replicas(3).gradient_accumulation(2);
    let start = flat_parameters(Model::<Classifier>::new(&hparams, 0)?.store());
    let drift = drift(&fit(quiet().strategy(local))?, &fit(quiet().strategy(parallel))?, &start);
    assert!(drift < 1e-4, "drifted by {drift}");
    Ok(())
}

#[test]
fn it_resumes_bit_for_bit_in_mid_round() -> Result<()> {
    assert_resumes_at_any_update(2)
}

#[test]
fn evaluations_checkpoints_and_exports_have_the_merged_weights() -> Result<()> {
    let root = temp_dir();
    let export = root.path().join("weights.safetensors");
    let builder = writing_to(root.path())
        .strategy(LocalSgd::new().replicas(2).sync_every(2).outer_lr(2.))
        .optimizers(Sgd::new(0.5))
        .val_check_interval(Every::Steps(1))
        .export(&export);
    let fitted =
        approaching().fit(builder, &(numbers([4, 12, 8, 16, 0, 4], 1), numbers([0], 1)))?;

    // The replicas go from 0 to 2 and 6, then to 5 and 11, and after the merge from 16 to 8 and 10.
    assert_eq!(column(&version(&root, 0), "weight"), [(0, 8.), (1, 16.), (2, 2.)]);
    assert_eq!(fitted.model.weight(), 2.);
    assert_eq!(Model::<Probe>::load(export)?.weight(), 2.);
    let checkpoint = fitted.report.last_model_path.unwrap();
    assert_eq!(Model::<Probe>::load_from_checkpoint(checkpoint)?.weight(), 2.);
    Ok(())
}

#[test]
fn validating_and_saving_change_nothing() -> Result<()> {
    let data = (numbers(0..13, 1).shuffle(true), numbers([0], 1));
    let averagings: [&dyn Fn(TrainerBuilder) -> TrainerBuilder; 3] =
        [&|builder| builder, &|builder| builder.callback(Ema::new(0.7)), &|builder| {
            builder.callback(Swa::new(0.05).epoch_start(1.))
        }];
    for averaging in averagings {
        let fit = |builder: TrainerBuilder| -> Result<f64> {
            let builder = builder.max_epochs(3).strategy(diloco(2).sync_every(4));
            Ok(approaching()
                .fit(averaging(builder.optimizers(Adam::new(0.3))), &data)?
                .model
                .weight())
        };
        let root = temp_dir();
        let busy = writing_to(root.path())
            .val_check_interval(Every::Steps(2))
            .checkpoint(ModelCheckpoint::new().every_n_steps(3));
        assert_eq!(fit(busy)?, fit(quiet().limit_val_batches(Limit::Batches(0)))?);
    }
    Ok(())
}

#[test]
fn an_update_that_is_not_finite_on_one_replica_is_skipped_on_all() -> Result<()> {
    let poisoned = script().train(|weight, batch, step| {
        let factor = if step.batch_idx() == 3 { f64::NAN } else { 1. };
        Ok((mean_gradient(weight, batch)? * factor)?)
    });
    let builder = || quiet().strategy(LocalSgd::new().replicas(2).sync_every(2));
    assert_fails(poisoned.fit(builder(), &numbers(1..=6, 1)), &["the loss of batch 3 is NaN"]);
    let fitted = poisoned.fit(builder().on_non_finite(NonFinite::Skip), &numbers(1..=6, 1))?;
    assert_eq!(fitted.model.weight(), -(1.5 + 5.5));
    assert_eq!(fitted.report.skipped_updates, 1);
    Ok(())
}

#[test]
fn what_a_validation_hook_does_to_the_weights_survives_a_resume() -> Result<()> {
    let nudging = approaching().hooks(|hook, run| {
        if hook == "on_validation_end" && run.global_step() == 1 {
            let weight = run.store().parameters()[0].tensor().clone();
            weight.set(&(weight.detach() + 100.)?)?;
        }
        Ok(())
    });
    let data = (numbers([4, 12, 8, 16], 1), numbers([0], 1));
    for stop in [1, 2] {
        let root = temp_dir();
        let builder = writing_to(root.path())
            .strategy(LocalSgd::new().replicas(2).sync_every(2))
            .optimizers(Sgd::new(0.5))
            .val_check_interval(Every::Steps(1))
            .resume("last");
        nudging.fit(builder.clone().max_steps(stop), &data)?;
        // As on one device: half of the way to 8, the nudge, and half of the way to 12.
        assert_eq!(nudging.fit(builder, &data)?.model.weight(), (4. + 100. + 12.) / 2.);
    }
    Ok(())
}

#[test]
fn another_strategy_branches_off_from_the_merged_weights() -> Result<()> {
    let root = temp_dir();
    let data = numbers([4, 12, 8, 16], 1);
    let builder = || writing_to(root.path()).optimizers(Sgd::new(0.5));
    let local = builder().strategy(LocalSgd::new().replicas(2).outer_lr(2.)).max_steps(1);
    let saved = approaching().fit(local, &data)?.report.last_model_path.unwrap();
    let parallel = builder().strategy(DataParallel::new().replicas(2)).resume(saved);
    let fitted = approaching().fit(parallel, &data)?;
    assert_eq!(fitted.model.weight(), (8. + 12.) / 2.);
    assert_eq!(fitted.report.log_dir, Some(version(&root, 1)));
    Ok(())
}

#[test]
fn a_loop_of_ones_own_sees_the_merged_weights() -> Result<()> {
    let strategy = LocalSgd::new().replicas(2).sync_every(2).outer_lr(2.);
    let settings = Trainer::builder().strategy(strategy).optimizers(Sgd::new(0.5));
    let mut wrapped = Wrapped::<Probe>::with_settings(&approaching(), settings)?;
    for (host_batch, merged) in [([4f32, 12.], 8.), ([8., 16.], 16.), ([0., 4.], 2.)] {
        wrapped.train(&Tensor::new(&host_batch, CPU)?)?;
        assert_eq!(wrapped.model().weight(), merged);
    }
    Ok(())
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    let build = |strategy: LocalSgd| quiet().strategy(strategy).build();
    assert_fails(build(LocalSgd::new().sync_every(0)), &["strategy.sync_every"]);
    assert_fails(build(LocalSgd::new().outer_lr(f64::NAN)), &["strategy.outer_lr"]);
    assert_fails(build(LocalSgd::new().outer_momentum(1.)), &["strategy.outer_momentum"]);
}
