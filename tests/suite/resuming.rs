//! A resumed run is the run that was never stopped. `examples/tests` does it across processes.

use std::collections::BTreeMap;
use std::path::Path;

use candle_lightning::TrainerBuilder;
use candle_lightning::callbacks::*;
use candle_lightning::checkpoint::Checkpoint;
use candle_lightning::optim::{Cosine, ReduceOnPlateau};
use candle_lightning::prelude::*;
use candle_lightning::strategy::Strategy;
use candle_lightning::trainer::{Every, Report};
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use candle_lightning_strategies::{DataParallel, Ipu, LocalSgd};

use crate::support::*;

fn saved_state(report: &Report) -> BTreeMap<String, Vec<f64>> {
    let checkpoint = Checkpoint::read(report.last_model_path.as_ref().unwrap()).unwrap();
    let tensors = checkpoint.tensors().iter().map(|(name, tensor)| (name.clone(), values(tensor)));
    tensors
        .chain(checkpoint.metrics().iter().map(|(name, value)| (name.to_owned(), vec![value])))
        .collect()
}

/// Lightning starts the epoch over, and reads 0 to 5.
#[test]
fn an_epoch_goes_on_where_it_stopped_and_logs_each_step_once() {
    on_every_strategy(1, |strategy| {
        let (root, data) = (temp_dir(), numbers(0..10, 1));
        let logging = |fails_at| {
            script().train(move |weight, batch, step| {
                step.log("item", batch.mean_all()?)?.on_epoch(true);
                if step.global_step() == fails_at {
                    Err(Error::other("preempted"))
                } else {
                    mean_gradient(weight, batch)
                }
            })
        };
        let builder = strategy(writing_to(root.path()))
            .resume("last")
            .checkpoint(ModelCheckpoint::new().every_n_steps(4));
        assert_fails(logging(6).fit(builder.clone(), &data), &["preempted"]);
        assert_eq!(column(&version(&root, 0), "item_step").len(), 6);
        for _ in 0..2 {
            assert_eq!(logging(99).fit(builder.clone(), &data).unwrap().model.weight(), -45.);
            assert_eq!(
                column(&version(&root, 0), "item_step"),
                (0..10).map(|n| (n, n as f64)).collect::<Vec<_>>()
            );
            assert_eq!(column(&version(&root, 0), "item_epoch"), [(9, 4.5)]);
        }
        assert!(!version(&root, 1).exists());
    });
}

#[test]
fn every_callback_and_schedule_survives_a_stop_at_any_update() {
    let plateau = OptimizerConfig::new(Adam::new(0.1))
        .scheduler(ReduceOnPlateau::new("val_loss").patience(0).factor(0.5));
    let variants: [&dyn Fn(TrainerBuilder) -> TrainerBuilder; 5] = [
        &|builder| {
            builder
                .callback(Ema::new(0.7).start_step(2))
                .callback(GradualUnfreezing::new().thaw("weight", 1))
        },
        &|builder| builder.callback(Swa::new(0.05).epoch_start(1.).annealing_epochs(2)),
        &|builder| {
            builder
                .callback(EarlyStopping::new("val_loss"))
                .val_check_interval(Every::Steps(2))
                .checkpoint(ModelCheckpoint::new().monitor("val_loss"))
        },
        &|builder| {
            builder
                .strategy(Ipu::new().device_iterations(2).strict(true))
                .optimizers(OptimizerConfig::new(Adam::new(0.1)).scheduler(Cosine::new()))
        },
        &|builder| {
            builder
                .strategy(LocalSgd::new().replicas(2).sync_every(4).outer_momentum(0.5))
                .callback(Ema::new(0.7))
                .callback(GradualUnfreezing::new().thaw("weight", 1))
        },
    ];
    let script = Script::with_val_losses(
        &(0..20).map(|step| f64::from((step - 3i32).abs())).collect::<Vec<_>>(),
    );
    let data = (numbers(0..5, 1).shuffle(true), numbers([0], 1));
    for (number, variant) in variants.iter().enumerate() {
        on_every_strategy(2, |strategy| {
            let builder = |root: &Path| {
                variant(strategy(writing_to(root)).max_epochs(5).optimizers(plateau.clone()))
                    .resume("last")
            };
            let root = temp_dir();
            let unbroken = script.fit(builder(root.path()), &data).unwrap().report;
            for stop in 1..unbroken.global_step {
                let root = temp_dir();
                script.fit(builder(root.path()).callback(Spy::stopping_at(stop)), &data).unwrap();
                let resumed = script.fit(builder(root.path()), &data).unwrap().report;
                let ending =
                    |report: &Report| (report.global_step, report.calls, saved_state(report));
                assert_eq!(
                    ending(&resumed),
                    ending(&unbroken),
                    "variant {number}, stopped at {stop}"
                );
            }
        });
    }
}

#[test]
fn four_replicas_resume_as_two_with_twice_the_accumulation() -> Result<()> {
    let four =
        |root: &Path| writing_to(root).max_epochs(3).strategy(DataParallel::new().replicas(4));
    let two = |root: &Path| {
        four(root).strategy(Ipu::new().replicas(2).gradient_accumulation(2)).resume("last")
    };

    let seen = Notes::default();
    let notes = seen.clone();
    let recording = script().train(move |weight, batch, step| {
        if !step.is_compiling() {
            notes.push((step.global_step(), step.batch_idx(), values(batch)));
        }
        mean_gradient(weight, batch)
    });
    let (root, data) = (temp_dir(), numbers(0..29, 2).shuffle(true));
    let order_of = |legs: Vec<TrainerBuilder>| {
        legs.into_iter().for_each(|leg| drop(recording.fit(leg, &data).unwrap()));
        let mut order = seen.take();
        order.sort_by_key(|(step, batch, _)| (*step, *batch));
        order
    };
    assert_eq!(
        order_of(vec![four(root.path())]),
        order_of(vec![four(root.path()).max_steps(5), two(root.path())])
    );

    let (root, hparams) = (temp_dir(), Hparams { dropout: 0.3, ..tiny(Arch::Cnn) });
    let fit = |builder: TrainerBuilder| -> Result<_> {
        let fitted = builder
            .optimizers(Sgd::new(0.01).momentum(0.9))
            .build()?
            .fit::<Classifier>(&hparams, &clothes(59, 3, 0.1).shuffle(true))?;
        Ok(flat_parameters(fitted.model.store()))
    };
    let unbroken = fit(four(root.path()))?;
    fit(four(root.path()).max_steps(7))?;
    let drift = drift(
        &fit(two(root.path()))?,
        &unbroken,
        &flat_parameters(Model::<Classifier>::new(&hparams, 0)?.store()),
    );
    assert!(drift < 1e-3 && !version(&root, 2).exists(), "drifted by {drift}");
    Ok(())
}

#[test]
fn another_model_or_dataset_is_refused_and_never_taken_as_last() -> Result<()> {
    let (root, hparams) = (temp_dir(), tiny(Arch::Mlp));
    let fit = |builder: TrainerBuilder, hparams: &Hparams, samples| {
        builder
            .build()?
            .fit::<Classifier>(hparams, &clothes(samples, 4, 0.))
            .map(|fitted| fitted.report)
    };
    let saved = fit(writing_to(root.path()), &hparams, 8)?.last_model_path.unwrap();
    let (from_file, wider) = (
        || writing_to(root.path()).max_epochs(2).resume(&saved),
        Hparams { hidden: 12, ..hparams.clone() },
    );
    assert_fails(fit(from_file(), &wider, 8), &["model.hidden was 11 and is now 12"]);
    assert_fails(fit(from_file(), &hparams, 9), &["data.samples was 8 and is now 9"]);
    assert_fails(fit(from_file().seed(1), &hparams, 8), &["trainer.seed was 0 and is now 1"]);

    let last = || writing_to(root.path()).max_epochs(2).resume("last");
    assert_eq!(fit(last(), &wider, 8)?.log_dir, Some(version(&root, 1)));
    assert_eq!(
        fit(last().optimizers(Adam::new(0.5)), &hparams, 8)?.log_dir,
        Some(version(&root, 2))
    );
    assert_eq!(
        fit(from_file().optimizers(Adam::new(0.25)), &hparams, 8)?.log_dir,
        Some(version(&root, 3))
    );
    assert_eq!(fit(last(), &hparams, 8)?.log_dir, Some(version(&root, 0)));
    Ok(())
}

/// The fixture is this run, stopped after five updates by the release that introduced its format.
fn assert_fixture_resumes(name: &str, strategy: Box<dyn Strategy>) -> Result<()> {
    let run = |root: &Path| {
        let optimizers =
            OptimizerConfig::new(Adam::new(0.1)).scheduler(Cosine::new().warmup_steps(2));
        let builder =
            writing_to(root).max_epochs(3).strategy(strategy.clone()).optimizers(optimizers);
        builder
            .callback(Ema::new(0.5))
            .callback(EarlyStopping::new("weight").mode(metrics::Goal::Min))
    };
    let logging = script().train(|weight, batch, step| {
        step.log("mean", batch.mean_all()?)?.on_epoch(true);
        mean_gradient(weight, batch)
    });
    let root = temp_dir();
    let data = (numbers(0..11, 2).shuffle(true), numbers([0], 1));
    let mut unbroken = saved_state(&logging.fit(run(root.path()), &data)?.report);
    // The run goes on from the fixture's own average, of which each of the last four updates keeps half.
    let average = "state_dict/weight";
    let at_stop =
        saved_state(&logging.fit(run(root.path()).callback(Spy::stopping_at(5)), &data)?.report);
    let lead =
        values(&Checkpoint::read(fixture_path(name))?.tensors()[average])[0] - at_stop[average][0];
    unbroken.get_mut(average).unwrap()[0] += lead / 16.;
    // That is also what the last validation has logged.
    unbroken.insert("weight".into(), unbroken[average].clone());
    let resumed =
        saved_state(&logging.fit(run(root.path()).resume(fixture_path(name)), &data)?.report);
    assert!(resumed.keys().eq(unbroken.keys()));
    for (name, found) in &resumed {
        assert_close(name, found, &unbroken[name], 1e-6);
    }
    Ok(())
}

#[test]
fn a_checkpoint_of_format_1_resumes() -> Result<()> {
    assert_fixture_resumes("format-1.ckpt", DataParallel::new().replicas(2).into())
}

#[test]
fn a_checkpoint_of_format_2_resumes() -> Result<()> {
    let strategy = LocalSgd::new().replicas(2).sync_every(3).outer_momentum(0.5);
    assert_fixture_resumes("format-2.ckpt", strategy.into())
}

/// Starts a program, but keeps it between `fork` and `exec` until a byte is written to the result.
#[cfg(unix)]
#[allow(unsafe_code, reason = "only `pre_exec` can stop a child there")]
fn half_started_program() -> std::os::unix::net::UnixStream {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;
    use std::os::unix::process::CommandExt;

    let (mut parent, mut child) = UnixStream::pair().unwrap();
    child.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let wait = move || {
        child.write_all(&[0])?;
        child.read_exact(&mut [0])
    };
    let mut command = std::process::Command::new("true");
    // SAFETY: `wait` only reads and writes a socket, which is allowed after a fork.
    unsafe { command.pre_exec(wait) };
    std::thread::spawn(move || command.status());
    parent.read_exact(&mut [0]).unwrap();
    parent
}

/// Such a child has a copy of each open file, and so of the one that locks the run.
#[cfg(unix)]
#[test]
fn a_run_resumes_while_another_thread_starts_a_program() {
    use std::io::Write;
    use std::sync::Arc;

    let root = temp_dir();
    let data = numbers([1, 2], 1);
    let (spy, children) = Spy::at("on_train_start", |_| Arc::new(half_started_program()));
    script().fit(writing_to(root.path()).callback(spy), &data).unwrap();

    let resumed = script().fit(writing_to(root.path()).resume("last").max_epochs(2), &data);
    children.take()[0].as_ref().write_all(&[0]).unwrap();
    resumed.unwrap();
    assert!(!version(&root, 1).exists());
}
