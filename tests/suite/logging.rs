//! Hooks, `log()`, metrics and the run's folder.

use candle_lightning::loggers::TextLogger;
use candle_lightning::metrics::{Average, Reduce};
use candle_lightning::prelude::*;
use candle_lightning::trainer::Count;

use crate::support::*;

fn evaluation(stage: &str) -> String {
    ["start", "epoch_start", "batch_start", "step", "batch_end", "epoch_end", "end"]
        .map(|hook| format!("on_{stage}_{hook} "))
        .concat()
        .replace(&format!("on_{stage}_step"), "step")
}

#[test]
fn hooks_run_in_the_documented_order() -> Result<()> {
    let seen = Notes::<String>::default();
    let note = |who: &'static str| {
        let seen = seen.clone();
        move |hook: &str, _: &mut Run| {
            seen.push(format!("{who}{hook}"));
            Ok(())
        }
    };
    let (training, evaluating) = (seen.clone(), seen.clone());
    let script = script()
        .hooks(note("module "))
        .train(move |weight, batch, _| {
            training.push("step".into());
            mean_gradient(weight, batch)
        })
        .evaluate(move |_, _, _| {
            evaluating.push("step".into());
            Ok(())
        });
    let builder = quiet()
        .callback(Spy::new(true, note("monitor ")))
        .callback(Spy::new(false, note("callback ")));
    let assert_seen = |hooks: String| {
        let by_everyone = |hook: &str| match hook {
            "step" => vec![hook.to_owned()],
            _ => ["callback", "module", "monitor"].map(|who| format!("{who} {hook}")).into(),
        };
        assert_eq!(seen.take(), hooks.split_whitespace().flat_map(by_everyone).collect::<Vec<_>>());
    };

    let accumulating = builder.clone().strategy(SingleDevice::new().gradient_accumulation(2));
    let model = script.fit(accumulating, &(numbers(0..2, 1), numbers([0], 1)))?.model;
    let validation = evaluation("validation");
    assert_seen(format!(
        "setup on_fit_start on_sanity_check_start {validation} on_sanity_check_end on_train_start on_train_epoch_start
         on_train_batch_start step step on_before_optimizer_step on_after_optimizer_step on_train_batch_end
         {validation} on_train_epoch_end on_train_end on_fit_end teardown"
    ));
    builder.clone().build()?.test(&model, &numbers([0], 1))?;
    assert_seen(format!("setup {} teardown", evaluation("test")));
    builder.build()?.predict(&model, &numbers([0], 1))?;
    assert_seen(format!("setup {} teardown", evaluation("predict").replace("step", "")));
    Ok(())
}

#[test]
fn step_and_epoch_values_have_lightnings_names_and_steps() {
    let logging = script().train(|weight, batch, step| {
        step.log("x", batch.mean_all()?)?.on_epoch(true);
        for (name, reduce) in [("sum", Reduce::Sum), ("min", Reduce::Min), ("max", Reduce::Max)] {
            step.log(name, batch.mean_all()?)?.on_step(false).on_epoch(true).reduce(reduce);
        }
        mean_gradient(weight, batch)
    });
    on_every_strategy(1, |strategy| {
        let root = temp_dir();
        let (spy, plain) = Spy::at("on_train_batch_end", |run| run.metrics()["x"]);
        let builder =
            strategy(writing_to(root.path())).max_epochs(2).log_every_n_steps(2).callback(spy);
        let metrics = logging.fit(builder, &numbers(0..10, 4)).unwrap().report.metrics;
        assert_eq!(plain.take(), [1.5, 5.5, 8.5, 4.5, 4.5, 4.5]);
        assert_eq!(["sum", "min", "max"].map(|name| metrics[name]), [15.5, 1.5, 8.5]);

        let dir = version(&root, 0);
        assert_eq!(column(&dir, "x_step"), [(1, 5.5), (3, 1.5), (5, 8.5)]);
        assert_eq!(column(&dir, "x_epoch"), [(2, 4.5), (5, 4.5)]);
        assert_eq!(
            file_names(&dir.join("checkpoints")),
            ["epoch=0-step=3.ckpt", "epoch=1-step=6.ckpt"]
        );
    });
}

#[test]
fn each_run_gets_the_next_folder() -> Result<()> {
    let root = temp_dir();
    std::fs::create_dir_all(version(&root, 7)).unwrap();
    let dir = script().fit(writing_to(root.path()), &numbers([1], 1))?.report.log_dir.unwrap();
    assert_eq!(dir, version(&root, 8));
    let names = file_names(&dir);
    let kinds: Vec<_> =
        names.iter().map(|name| name.split(".out.tfevents.").next().unwrap()).collect();
    assert_eq!(
        kinds,
        [".run_id", "checkpoints", "config.yaml", "events", "hparams.yaml", "metrics.csv"]
    );
    Ok(())
}

#[test]
fn the_sanity_check_reaches_no_logger_or_monitor() -> Result<()> {
    let (root, batches) = (temp_dir(), Notes::default());
    let notes = batches.clone();
    let script = script().evaluate(move |_, _, step| {
        notes.push(step.global_step());
        step.log("val_loss", 1.)?.on_step(true);
        Ok(())
    });
    let data = (numbers([1], 1), numbers(0..3, 1));
    let report = script.fit(writing_to(root.path()).max_epochs(0), &data)?.report;
    assert_eq!((batches.take(), report.metrics.iter().count()), (vec![0, 0], 0));
    assert_eq!(column(&version(&root, 0), "val_loss_step"), []);
    script.fit(quiet().num_sanity_val_steps(Count::UNLIMITED), &data)?;
    assert_eq!(batches.take(), [0, 0, 0, 1, 1, 1]);
    Ok(())
}

struct TwoSets;

impl DataModule for TwoSets {
    type Batch = Tensor;

    fn train_dataloader(&self) -> Result<DataLoader<Tensor>> {
        Ok(numbers([1], 1))
    }

    fn test_dataloader(&self) -> Result<Vec<DataLoader<Tensor>>> {
        Ok(vec![numbers(0..10, 4), numbers([7, 8, 9], 2).shuffle(true)])
    }

    fn predict_dataloader(&self) -> Result<Vec<DataLoader<Tensor>>> {
        self.test_dataloader()
    }
}

#[test]
fn several_loaders_are_tested_and_predicted_in_order() {
    on_every_strategy(4, |strategy| {
        let (trainer, dir) = (strategy(quiet()).build().unwrap(), temp_dir());
        let model = trainer.fit::<Probe>(&script(), &TwoSets).unwrap().model;
        let metrics = trainer.test(&model, &TwoSets).unwrap().metrics;
        assert_eq!([0, 1].map(|set| metrics[&format!("val_loss/dataloader_idx_{set}")]), [4.5, 8.]);

        let predicted = trainer.predict(&model, &TwoSets).unwrap();
        let flat: Vec<Vec<_>> =
            predicted.iter().map(|set| set.iter().flat_map(values).collect()).collect();
        assert_eq!(flat, [(-1..9).map(f64::from).collect(), vec![6., 7., 8.]]);

        let [table, tensors] = ["out.csv", "out.safetensors"].map(|name| dir.path().join(name));
        trainer.predict_to_file(&model, &numbers([3, 5, 4], 2), &table).unwrap();
        assert_eq!(
            std::fs::read_to_string(table).unwrap(),
            "index,prediction\n0,2.0\n1,4.0\n2,3.0\n"
        );
        trainer.predict_to_file(&model, &TwoSets, &tensors).unwrap();
        let saved = candle_lightning::candle::safetensors::load(tensors, CPU).unwrap();
        assert_eq!(values(&saved["predictions/dataloader_idx_1"]), flat[1]);
    });
}

#[test]
fn metrics_merge_exactly_over_batches_and_replicas() {
    const LABELS: [u32; 7] = [0, 0, 0, 1, 1, 2, 2];
    // The predictions are 0 0 1 1 2 2 0, and the runners-up 1 1 0 0 0 0 1.
    const SCORES: [[f32; 3]; 7] = [
        [2., 1., 0.],
        [2., 1., 0.],
        [1., 2., 0.],
        [1., 2., 0.],
        [1., 0., 2.],
        [1., 0., 2.],
        [2., 1., 0.],
    ];
    let scoring = script().evaluate(|_, batch, step| {
        let rows = batch.to_dtype(DType::U32)?;
        let (scores, labels) = (
            &Tensor::new(&SCORES, CPU)?.index_select(&rows, 0)?,
            &Tensor::new(&LABELS, CPU)?.index_select(&rows, 0)?,
        );
        step.log("accuracy", metrics::accuracy(scores, labels)?)?;
        step.log("top2", metrics::top_k_accuracy(scores, labels, 2)?)?;
        step.log("precision", metrics::precision(scores, labels, Average::Macro)?)?;
        step.log("recall", metrics::recall(scores, labels, Average::Class(0))?)?;
        step.log("f1", metrics::f1(scores, labels, Average::Weighted)?)?;
        step.log("matrix", metrics::confusion_matrix(scores, labels)?)?;
        step.log("perplexity", metrics::perplexity(&batch.mean_all()?, batch.elem_count())?)
            .map(drop)
    });
    for batch_size in [1, 3, 7] {
        on_every_strategy(4, |strategy| {
            let found = scoring
                .fit(strategy(quiet()), &(numbers([1], 1), numbers(0..7, batch_size)))
                .unwrap()
                .report
                .metrics;
            let expected =
                [4. / 7., 5. / 7., (2. / 3. + 0.5 + 0.5) / 3., 2. / 3., 4. / 7., 3f64.exp()];
            assert_close(
                "metrics",
                &found.iter().map(|(_, value)| value).collect::<Vec<_>>(),
                &expected,
                1e-6,
            );
            let matrix = found.matrix("matrix").unwrap();
            assert_eq!(
                [0, 1, 2].map(|label| [0, 1, 2].map(|predicted| matrix.count(label, predicted))),
                [[2, 1, 0], [0, 1, 1], [1, 0, 1]]
            );
        });
    }
}

#[test]
fn names_and_texts_stay_text() -> Result<()> {
    let root = temp_dir();
    let logging = Spy::new(false, |hook, run| match hook {
        "on_train_end" => run.log("=1+1, \"two\"", 2.).and(run.log_text("note", "one\nforged")),
        _ => Ok(()),
    });
    script().fit(
        writing_to(root.path()).logger(TextLogger::new()).callback(logging),
        &numbers([1], 1),
    )?;
    let read = |name| std::fs::read_to_string(version(&root, 0).join(name)).unwrap();
    assert_eq!(read("metrics.csv"), "epoch,step,\"'=1+1, \"\"two\"\"\"\n0,0,2.0\n");
    let log = read("log.txt");
    let entries: Vec<_> = log.lines().map(|line| line.split_once("Z ").unwrap().1).collect();
    assert_eq!(entries, ["step=0 note: one\\nforged", "epoch=0 step=0 =1+1, \"two\"=2"]);
    Ok(())
}

#[test]
fn the_profiler_traces_every_part_of_an_update() {
    on_every_strategy(2, |strategy| {
        let root = temp_dir();
        script().fit(strategy(writing_to(root.path())).profiler(true), &numbers(0..6, 1)).unwrap();
        let trace = trace(&version(&root, 0));
        let count = |name: &str| trace.iter().filter(|span| span.1.contains(name)).count();
        assert_eq!(["forward", "backward", "reduction", "update"].map(count), [6, 6, 3, 3]);
        assert!(count("data wait") >= 6 && count("hooks") > 3);
    });
}

#[test]
fn a_resumed_wandb_run_is_no_longer_marked_as_synced() -> Result<()> {
    let root = temp_dir();
    let logger = candle_lightning::loggers::WandbLogger::new("project");
    let builder = writing_to(root.path()).logger(logger).resume("last");
    script().fit(builder.clone(), &numbers([1], 1))?;
    let log = contents(&version(&root, 0).join("wandb")).into_keys().next().unwrap();
    std::fs::write(log.with_extension("wandb.synced"), "").unwrap();
    script().fit(builder.max_epochs(2), &numbers([1], 1))?;
    assert!(log.exists() && !log.with_extension("wandb.synced").exists());
    Ok(())
}
