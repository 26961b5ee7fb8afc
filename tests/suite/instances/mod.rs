//! Tests that run themselves again on several ranks, under a real `mpirun`.

mod collectives;
mod exchanges;
mod research;
mod shards;

use std::process::Command;
use std::time::Duration;

use candle_lightning::callbacks::ModelCheckpoint;
use candle_lightning::data::Stream;
use candle_lightning::optim::Lamb;
use candle_lightning::prelude::*;
use candle_lightning::strategy::Instances;
use candle_lightning::trainer::{Every, Seed};
use candle_lightning_examples::models::{Arch, Classifier};
use candle_lightning_strategies::{DataParallel, LocalSgd, connect};

use crate::support::*;

/// Returns the job's status and what it printed, except on the ranks themselves.
fn launch(
    name: &str,
    ranks: usize,
    job: impl FnOnce(Instances) -> Result<()>,
) -> Option<(Option<i32>, String)> {
    if Instances::launched() > 1 {
        job(connect(Duration::from_secs(60)).unwrap()).unwrap();
        return None;
    }
    let mut mpirun = Command::new("mpirun");
    mpirun
        .args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n"])
        .arg(ranks.to_string())
        .arg(std::env::current_exe().unwrap());
    let output = mpirun
        .args(["--exact", &format!("instances::{name}"), "--test-threads=1", "--nocapture"])
        .output()
        .unwrap();
    Some((
        output.status.code(),
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned(),
    ))
}

#[track_caller]
fn on_two_ranks(name: &str, job: impl FnOnce(Instances) -> Result<()>) {
    on_ranks(name, 2, job);
}

#[track_caller]
fn on_ranks(name: &str, ranks: usize, job: impl FnOnce(Instances) -> Result<()>) {
    launch(name, ranks, job).inspect(|(status, output)| {
        assert!(*status == Some(0) && output.matches("1 passed").count() == ranks, "{output}")
    });
}

fn parallel() -> candle_lightning::TrainerBuilder {
    quiet().strategy(DataParallel::new())
}

#[test]
fn streams_of_uneven_length_finish() {
    on_two_ranks("streams_of_uneven_length_finish", |instances| {
        // The first rank takes 0 and 2 of its four, and the second 1, 3, 5 and 7 of its nine.
        let len = [4, 9][instances.rank()];
        let stream =
            DataLoader::from_stream(Stream::new(move || Ok((0..len).map(|n| Ok(n as f32)))), 1);
        let fitted = script().fit(parallel().max_epochs(2), &(stream.clone(), stream))?;
        assert_eq!(
            (fitted.model.weight(), fitted.report.global_step, fitted.report.metrics["val_loss"]),
            (-2. * (0.5 + 2.5 + 5. + 7.), 8, 3.)
        );
        Ok(())
    });
}

#[test]
fn the_ranks_decide_together() {
    on_two_ranks("the_ranks_decide_together", |instances| {
        let (rank, root) = (instances.rank(), temp_dir());
        let logging = script().train(move |weight, batch, step| {
            step.log(["first", "second"][rank], step.replica())?;
            if step.batch_idx() == 1 { step.skip() } else { mean_gradient(weight, batch) }
        });
        let builder = writing_to(root.path())
            .strategy(DataParallel::new())
            .checkpoint(ModelCheckpoint::new().every_n_minutes(1e-9));
        let builder = builder
            .callback(Spy::stopping_at([99, 3][rank]))
            .val_check_interval(Every::Time(Duration::from_micros(700)));
        let fitted = logging.fit(builder, &(numbers(1..99, 1), numbers([1], 1)))?;
        let report = &fitted.report;
        assert_eq!(
            (
                fitted.model.weight(),
                report.global_step,
                report.metrics["first"],
                report.metrics["second"]
            ),
            (-10., 3, 0., 1.)
        );
        assert_eq!(file_names(root.path()).len(), 1 - rank);

        let trainer = parallel().seed(Seed::Random).build()?;
        let predicted = trainer.predict(&fitted.model, &numbers(10..15, 2))?;
        assert_eq!(predicted[0].iter().flat_map(values).collect::<Vec<_>>(), [0., 1., 2., 3., 4.]);
        let drawn = instances.gather(flat_parameters(
            trainer.fit::<Classifier>(&tiny(Arch::Mlp), &clothes(8, 2, 0.))?.model.store(),
        ))?;
        assert!(drawn[0] == drawn[1]);
        Ok(())
    });
}

#[test]
fn lambs_norms_span_the_instances() {
    on_two_ranks("lambs_norms_span_the_instances", |_| {
        let train = |is_sharded| {
            let builder = quiet()
                .strategy(DataParallel::new().replicas(2).shard_optimizer_state(is_sharded))
                .optimizers(Lamb::new(0.01));
            Ok::<_, Error>(flat_parameters(
                builder
                    .build()?
                    .fit::<Classifier>(&tiny(Arch::Mlp), &clothes(59, 3, 0.))?
                    .model
                    .store(),
            ))
        };
        assert_close("weights", &train(true)?, &train(false)?, 1e-6);
        Ok(())
    });
}

#[test]
fn local_sgd_matches_pytorch_and_resumes_in_mid_round() {
    on_two_ranks("local_sgd_matches_pytorch_and_resumes_in_mid_round", |_| {
        crate::local_sgd::assert_matches_pytorch(quiet(), 1)?;
        crate::local_sgd::assert_resumes_at_any_update(1)
    });
}

#[test]
fn the_loader_resumes_on_each_rank() {
    on_two_ranks("the_loader_resumes_on_each_rank", |instances| {
        let shards = instances.gather(crate::loader::resumed_shard(instances.rank()))?;
        crate::loader::assert_disjoint_and_whole(&shards);
        Ok(())
    });
}

#[test]
fn independent_replicas_must_train_the_same_parameters() {
    let freezing = |instances: Instances| {
        let is_trainable = instances.is_first();
        let (spy, _) = Spy::at("on_train_start", move |run| {
            run.store().parameters()[0].set_trainable(is_trainable);
        });
        let trainer = quiet().strategy(LocalSgd::new()).callback(spy).build()?;
        trainer.fit::<Classifier>(&tiny(Arch::Mlp), &clothes(8, 2, 0.)).map(drop)
    };
    if let Some((status, output)) =
        launch("independent_replicas_must_train_the_same_parameters", 2, freezing)
    {
        assert!(
            status == Some(1) && output.contains("the ranks train different parameters"),
            "{output}"
        );
    }
}

#[test]
fn a_panic_on_one_rank_ends_the_job() {
    let in_a_step = |_| {
        let panicking = script().train(|weight, batch, step| {
            if step.batch_idx() == 3 { panic!("no luck") } else { mean_gradient(weight, batch) }
        });
        panicking.fit(parallel(), &numbers(0..9, 1)).map(drop)
    };
    if let Some((status, output)) = launch("a_panic_on_one_rank_ends_the_job", 2, in_a_step) {
        assert!(
            status == Some(1)
                && output.contains(
                    "error on rank 1: replica 1 failed in training_step: panicked: no luck"
                ),
            "{output}"
        );
    }
}
