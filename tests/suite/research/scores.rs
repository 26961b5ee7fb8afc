//! Metrics, against torchmetrics.

use candle_lightning::metrics::{Average, Metric, Statistic, Task};
use candle_lightning::prelude::*;
use candle_lightning::typetag;

use super::portable::{self, Seen};
use crate::support::*;

/// The metric of all samples, merged from three uneven parts.
fn merged(
    scores: &Tensor,
    labels: &Tensor,
    metric: impl Fn(&Tensor, &Tensor) -> Result<Metric>,
) -> Result<f64> {
    let part = |start, len| metric(&scores.narrow(0, start, len)?, &labels.narrow(0, start, len)?);
    let mut total = part(0, 1)?;
    total.merge(&part(1, 25)?)?;
    total.merge(&part(26, 14)?)?;
    Ok(total.value().expect("there are samples"))
}

#[test]
fn every_task_gives_torchmetrics_values() -> Result<()> {
    let all = fixture("scores");
    let mut checked = 0;
    for (key, expected) in &all {
        let [case, metric, average] = key.split('/').collect::<Vec<_>>()[..] else { continue };
        let average = serde_json::from_value(average.into()).unwrap();
        let task = match case {
            "binary" => Task::binary(),
            "binary pixels" => Task::binary().threshold(0.7),
            "classes" => Task::multiclass(average),
            "pixels" => Task::multiclass(average).ignore_index(255),
            "foreground" => Task::multiclass(average).ignore_index(0),
            "labels" => Task::multilabel(average),
            _ => Task::multilabel(average).threshold(0.3),
        };
        let metric = match metric {
            "accuracy" => Task::accuracy,
            "precision" => Task::precision,
            "recall" => Task::recall,
            "f1" => Task::f1,
            "iou" => Task::iou,
            "auroc" => Task::auroc,
            _ => Task::average_precision,
        };
        let logits = &all[&format!("{case}/logits")];
        let labels = &all[&format!("{case}/labels")];
        let probabilities = match logits.dims() == labels.dims() {
            true => nn::ops::sigmoid(logits)?,
            false => nn::ops::softmax(logits, 1)?,
        };
        // torchmetrics counts the ignored class as a 0 among the four, except in the IoU.
        let has_a_zero =
            key.starts_with("foreground/") && key.ends_with("/macro") && !key.contains("iou");
        let expected = (expected.to_dtype(DType::F64)? * if has_a_zero { 4. / 3. } else { 1. })?;
        for (task, scores) in [(task, logits), (task.probabilities(true), &probabilities)] {
            let found = merged(scores, labels, |scores, labels| metric(task, scores, labels))?;
            assert_close(key, &[found], &values(&expected), 1e-6);
        }
        checked += 1;
    }
    assert_eq!(checked, 109);
    Ok(())
}

#[test]
fn regression_dice_and_top_k_give_torchmetrics_values() -> Result<()> {
    let all = fixture("scores");
    let of_pixels = |metric: fn(&Tensor, &Tensor) -> Result<Metric>| {
        merged(&all["foreground/logits"], &all["foreground/labels"], metric)
    };
    let of_numbers = |metric: fn(&Tensor, &Tensor) -> Result<Metric>| {
        merged(&all["predictions"], &all["targets"], metric)
    };
    let found = [
        (
            "dice",
            of_pixels(|scores, labels| Task::multiclass(Average::Macro).dice(scores, labels))?,
        ),
        ("top 2", of_pixels(|scores, labels| metrics::top_k_accuracy(scores, labels, 2))?),
        ("mae", of_numbers(metrics::mae)?),
        ("rmse", of_numbers(metrics::rmse)?),
        ("r2", of_numbers(metrics::r2)?),
    ];
    for (name, value) in found {
        assert_close(name, &[value], &values(&all[name]), 1e-6);
    }
    Ok(())
}

#[test]
fn metrics_cover_all_replicas_and_survive_a_resume() {
    on_every_strategy(4, |layout| {
        portable::assert_metrics_are_those_of_all_samples(layout).unwrap();
    });
}

/// A count that no checkpoint can give back, as if its type had changed since.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
struct Unreadable {
    #[serde(skip_serializing)]
    count: f64,
}

#[typetag::serde(name = "unreadable")]
impl Statistic for Unreadable {
    fn merge(&mut self, other: &Self) -> Result<()> {
        self.count += other.count;
        Ok(())
    }

    fn value(&self) -> Option<f64> {
        Some(self.count)
    }
}

#[test]
fn an_epoch_whose_start_is_lost_reports_no_partial_value() -> Result<()> {
    let root = temp_dir();
    let counting = script().train(|weight, batch, step| {
        step.log("count", Unreadable { count: 1. })?.on_step(false).on_epoch(true);
        mean_gradient(weight, batch)
    });
    let builder = writing_to(root.path()).max_epochs(2).resume("last");
    counting.fit(builder.clone().callback(Spy::stopping_at(1)), &numbers(0..3, 1))?;
    counting.fit(builder, &numbers(0..3, 1))?;
    let mut counts = column(&version(&root, 0), "count");
    counts.retain(|&(step, _)| step > 0);
    assert_eq!(counts, [(5, 3.)]);
    Ok(())
}

#[test]
fn a_metric_that_the_samples_do_not_define_has_no_value() -> Result<()> {
    let scores = Tensor::new(&[1f32, 2.], CPU)?;
    let ones = scores.ones_like()?;
    assert_eq!(Task::binary().auroc(&scores, &ones)?.value(), None);
    assert_eq!(metrics::r2(&scores.narrow(0, 0, 1)?, &ones.narrow(0, 0, 1)?)?.value(), None);
    assert_eq!(metrics::r2(&scores, &ones)?.value(), Some(0.));
    let spoiled = Tensor::new(&[f32::NAN, 2.], CPU)?;
    let auroc = Task::binary().auroc(&spoiled, &(&scores - 1.)?)?;
    assert!(auroc.value().is_some_and(f64::is_nan));
    Ok(())
}

#[test]
fn inputs_that_do_not_fit_their_task_are_refused() -> Result<()> {
    let scores = Tensor::new(&[1f32, 2.], CPU)?;
    let labels = Tensor::new(&[0u32, 1], CPU)?;
    assert_fails(metrics::accuracy(&scores, &labels), &["Task::binary"]);
    assert_fails(Task::binary().f1(&scores, &scores), &["label 2 is neither 0 nor 1"]);
    assert_fails(Task::binary().probabilities(true).f1(&scores, &labels), &["2 is no probability"]);
    assert_fails(
        Task::multiclass(Average::Macro).threshold(0.2).f1(&scores, &labels),
        &["threshold"],
    );
    assert_fails(metrics::mae(&scores, &scores.unsqueeze(1)?), &["[2]", "[2, 1]"]);
    let mut own = Metric::of(Seen { numbers: Vec::new(), limit: 0. });
    assert_fails(own.merge(&metrics::rmse(&scores, &scores)?), &["two different kinds"]);
    Ok(())
}
