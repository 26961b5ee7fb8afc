//! "Best" means best, and a score is honest.

use std::fs;

use candle_lightning::callbacks::{EarlyStopping, ModelCheckpoint};
use candle_lightning::data::{
    Cifar10, CsvDataset, IdxDataset, ImageFolder, NpyDataset, Records, Seen, Subset, TensorDataset,
};
use candle_lightning::metrics::{Average, Goal, Metric, Task};
use candle_lightning::prelude::*;
use candle_lightning::trainer::ExportFrom;
use candle_lightning::{Fitted, TrainerBuilder};

use crate::support::*;

/// The hits among ten samples after each update.
const HITS: [usize; 8] = [1, 2, 3, 4, 5, 9, 6, 7];

fn accuracy(hits: usize) -> Result<Metric> {
    let labels = Tensor::from_iter((0..10).map(|sample| u32::from(sample >= hits)), CPU)?;
    metrics::accuracy(&Tensor::new(&[[1f32, 0.]; 10], CPU)?, &labels)
}

/// Logs [`HITS`] in several ways.
fn scoring() -> Script {
    script().evaluate(|_, _, step| {
        let hits = HITS[step.global_step().max(1) - 1];
        step.log("val_acc", accuracy(hits)?)?;
        step.log("both", accuracy(hits)?)?.on_step(true);
        step.log("hits", hits)?;
        step.log("declared", hits)?.goal(Goal::Max);
        step.log("neg_loss", hits)?;
        step.log("val/loss", 10 - hits).map(drop)
    })
}

fn fit(builder: TrainerBuilder) -> Result<Fitted<Probe>> {
    scoring().fit(builder, &(numbers([1], 1), numbers([0], 1)))
}

#[test]
fn every_monitor_follows_the_goal_of_its_metric() -> Result<()> {
    for monitor in ["val_acc", "both", "both_epoch", "declared", "val/loss"] {
        let root = temp_dir();
        let export = root.path().join("best");
        let builder = writing_to(root.path())
            .checkpoint(ModelCheckpoint::new().monitor(monitor))
            .callback(EarlyStopping::new(monitor))
            .export(&export)
            .export_from(ExportFrom::Best)
            .resume("last");
        fit(builder.clone().max_epochs(7))?;
        assert_eq!(fit(builder.max_epochs(8))?.report.global_step, 8, "{monitor}");
        assert_eq!(Model::<Probe>::load(&export)?.weight(), -6., "{monitor}");
    }
    Ok(())
}

#[test]
fn a_goal_that_is_unknown_or_contradicted_is_refused() {
    let root = temp_dir();
    let cases = [
        ("hits", None, "not known whether lower or higher"),
        ("neg_loss", None, "not known whether lower or higher"),
        ("val_acc", Some(Goal::Min), "better when higher"),
    ];
    for (monitor, mode, why) in cases {
        let (mut saver, mut stopper) =
            (ModelCheckpoint::new().monitor(monitor), EarlyStopping::new(monitor));
        if let Some(mode) = mode {
            (saver, stopper) = (saver.mode(mode), stopper.mode(mode));
        }
        for builder in [writing_to(root.path()).checkpoint(saver), quiet().callback(stopper)] {
            let (spy, updates) = Spy::at("on_train_batch_end", |_| ());
            assert_fails(fit(builder.clone().callback(spy)), &[monitor, why, "mode"]);
            assert!(updates.take().is_empty());
            assert_fails(fit(builder.num_sanity_val_steps(0)), &[monitor, why, "mode"]);
        }
    }
    let told = EarlyStopping::new("hits").mode(Goal::Max);
    assert_eq!(fit(quiet().max_epochs(8).callback(told)).unwrap().report.global_step, 8);
}

#[test]
fn every_metric_knows_its_goal() -> Result<()> {
    let scores = Tensor::new(&[[1f32, 0.], [0., 1.]], CPU)?;
    let labels = Tensor::new(&[0u32, 1], CPU)?;
    let rising = [
        metrics::top_k_accuracy(&scores, &labels, 2)?,
        metrics::f1(&scores, &labels, Average::Macro)?,
        metrics::r2(&scores, &scores)?,
        Task::binary().auroc(&scores, &scores)?,
        Task::multilabel(Average::Micro).iou(&scores, &scores)?,
    ];
    let falling = [
        metrics::mae(&scores, &scores)?,
        metrics::rmse(&scores, &scores)?,
        metrics::perplexity(&scores.mean_all()?, 2)?,
    ];
    assert_eq!(rising.map(|metric| metric.goal()), [Some(Goal::Max); 5]);
    assert_eq!(falling.map(|metric| metric.goal()), [Some(Goal::Min); 3]);
    assert_eq!(Metric::mean(1., 1.).goal(), None);
    Ok(())
}

#[test]
fn an_ignored_class_is_left_out_of_a_macro_mean() -> Result<()> {
    let scores = Tensor::new(&[[1f32, 0.], [1., 0.], [0., 1.]], CPU)?;
    let labels = Tensor::new(&[0u32, 1, 1], CPU)?;
    let task = Task::multiclass(Average::Macro).ignore_index(0);
    let found = [Task::recall, Task::precision, Task::accuracy, Task::f1]
        .map(|metric| metric(task, &scores, &labels).unwrap().value());
    assert_eq!(found, [0.5, 1., 0.5, 2. / 3.].map(Some));
    Ok(())
}

#[test]
fn confident_scores_keep_their_order() -> Result<()> {
    // Class 1 is ever more likely, and the last two have it.
    let labels = Tensor::new(&[0u32, 0, 1, 1], CPU)?;
    for gaps in [[40f32, 45., 50., 55.], [55., 59., 61., 65.], [1e3, 2e3, 3e3, 4e3]] {
        for sign in [1., -1.] {
            let logits = Tensor::new(&gaps.map(|gap| [0., sign * gap]), CPU)?;
            let auroc = Task::multiclass(Average::Macro).auroc(&logits, &labels)?;
            assert_eq!(auroc.value(), Some(f64::from(sign > 0.)), "{gaps:?}");
        }
    }
    Ok(())
}

/// Sample `index` is a copy of every other with the same `index % 10`.
#[track_caller]
fn assert_keeps_copies_together<D: Dataset>((train, val): (Subset<D>, Subset<D>)) {
    assert_eq!((train.len(), val.len()), (32, 8));
    for held_out in val.indices() {
        assert!(train.indices().iter().all(|index| index % 10 != held_out % 10));
    }
}

#[test]
fn copies_fall_on_one_side_of_a_split() -> Result<()> {
    let dir = temp_dir();
    let path = dir.path().join("rows");
    let lines =
        |line: fn(usize) -> String| (0..40).map(|index| line(index % 10)).collect::<String>();
    fs::write(&path, "x,y\n".to_owned() + &lines(|x| format!("{x},1\n"))).unwrap();
    assert_keeps_copies_together(CsvDataset::open(&path, &["x"])?.map(Ok).split(0.2, 0)?);
    fs::write(&path, lines(|x| format!("{{\"x\": {x}}}\n"))).unwrap();
    assert_keeps_copies_together(Records::open(&path)?.split(0.2, 0)?);

    for index in 0..40u8 {
        let extension = if index % 2 == 0 { "png" } else { "bmp" };
        let path = dir.path().join(format!("pictures/{}/{index:02}.{extension}", index / 20));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        image::GrayImage::from_pixel(2, 2, image::Luma([index % 10])).save(path).unwrap();
    }
    assert_keeps_copies_together(ImageFolder::open(dir.path().join("pictures"))?.split(0.2, 0)?);

    let plain = || InMemory::from_iter(0..40u32);
    assert_keeps_copies_together(plain().split_by((0..40).map(|index| index % 10), 0.2, 0)?);
    assert_fails(plain().split_by([0; 40], 0.2, 0), &["all equal"]);
    assert_fails(plain().split_by(0..39, 0.2, 0), &["40 samples", "39"]);
    Ok(())
}

/// Splits each kind of array and of data in memory, with these `inputs` and labels that alternate in tens.
fn held_out_by_each_source(inputs: &[u8]) -> Result<Vec<Vec<usize>>> {
    fn held_out(all: impl Dataset) -> Result<Vec<usize>> {
        Ok(all.split(0.2, 0)?.1.indices().to_vec())
    }
    let (dir, len) = (temp_dir(), inputs.len());
    let labels: Vec<_> = (0..len).map(|index| (index / 10 % 2) as u8).collect();
    let pairs = || inputs.iter().copied().zip(labels.iter().copied());
    let rows = Tensor::new(vec![inputs, inputs], CPU)?.t()?;
    let targets = Tensor::new(&labels[..], CPU)?;
    let npy = |name, tensor: &Tensor| {
        tensor.write_npy(dir.path().join(name))?;
        NpyDataset::open(dir.path().join(name))
    };
    let count = (len as u32).to_be_bytes();
    let idx_images = [&[0, 0, 8, 3][..], &count, &[0, 0, 0, 1, 0, 0, 0, 1], inputs].concat();
    let idx_labels = [&[0, 0, 8, 1][..], &count, &labels].concat();
    let records = pairs().flat_map(|(input, label)| [vec![label], vec![input; 3072]].concat());
    fs::write(dir.path().join("test_batch.bin"), Vec::from_iter(records)).unwrap();
    Ok(vec![
        held_out(TensorDataset::new(rows.clone(), targets.clone())?)?,
        held_out(InMemory::from_iter(pairs().map(|(x, y)| ([f32::from(x); 3], u32::from(y)))))?,
        held_out(InMemory::from_iter(pairs().map(|(x, y)| (x.to_string(), [f32::from(y)]))))?,
        held_out(InMemory::from_iter((0..len).map(|index| rows.get(index).unwrap())))?,
        held_out(InMemory::hashed(Vec::from_iter(inputs.iter().copied().map(Some))))?,
        held_out(npy("x.npy", &rows)?.zip(npy("y.npy", &targets)?)?)?,
        held_out(IdxDataset::from_bytes("digits", &idx_images, &idx_labels)?)?,
        held_out(Cifar10::test(dir.path())?)?,
    ])
}

#[test]
fn equal_inputs_of_arrays_fall_on_one_side_whatever_their_labels() -> Result<()> {
    for held_out in held_out_by_each_source(&Vec::from_iter((0..40).map(|index| index % 10)))? {
        let &[first, second, ..] = &held_out[..] else { panic!("{held_out:?}") };
        assert_eq!(held_out, [0, 10, 20, 30].map(|tens| [first + tens, second + tens]).concat());
    }
    Ok(())
}

#[test]
fn arrays_without_copies_or_of_discrete_features_are_split_by_position() -> Result<()> {
    for (len, different) in [(200, 200), (200, 8), (10, 1)] {
        let (_, by_position) = InMemory::from(vec![(); len]).split(0.2, 0)?;
        let inputs = Vec::from_iter((0..len).map(|index| (index % different) as u8));
        for held_out in held_out_by_each_source(&inputs)? {
            assert_eq!(held_out, by_position.indices());
        }
    }
    Ok(())
}

#[test]
fn a_split_keeps_its_fraction_and_the_samples_of_stored_runs() -> Result<()> {
    let plain = || InMemory::from_iter(0..40u32);
    let (_, by_keys) = plain().split_by(0..40, 0.1, 0)?;
    assert_eq!(by_keys.indices(), [8, 20, 28, 30]);
    assert_eq!(by_keys.fingerprint(), plain().split(0.1, 0)?.1.fingerprint());
    for seed in 0..20 {
        let (_, val) = plain().split_by((0..40).map(|index| index.max(29)), 0.1, seed)?;
        assert_eq!(val.len(), 4);
    }
    Ok(())
}

#[test]
fn a_model_is_not_scored_on_what_it_has_seen() -> Result<()> {
    let dir = temp_dir();
    let mut seen = Seen::default();
    seen.add(&[7, 8, 9, 7], &[0, 1, 3]);
    seen.save_beside_run(dir.path())?;
    let seen = Seen::of_run(dir.path())?;
    assert_eq!(seen.unseen(&[9, 5, 7], 0..3, dir.path())?, [0, 1]);
    assert_fails(seen.unseen(&[8, 7], 0..2, "test.csv".as_ref()), &["all 2 samples", "test.csv"]);
    Ok(())
}

#[test]
fn a_plateau_follows_the_goal_of_its_metric() -> Result<()> {
    let watching = |monitor| {
        let plateau =
            candle_lightning::optim::ReduceOnPlateau::new(monitor).patience(0).factor(0.5);
        quiet().max_epochs(8).optimizers(OptimizerConfig::new(Sgd::new(1.)).scheduler(plateau))
    };
    // The first check without improvement follows the seventh update.
    assert_eq!(fit(watching("val_acc"))?.model.weight(), -7.5);
    assert_fails(fit(watching("hits")), &["hits", "mode"]);
    Ok(())
}
