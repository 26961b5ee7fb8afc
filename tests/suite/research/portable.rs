//! Checks of metrics, losses, stages and a module's own state, which any layout and device must pass.

use std::sync::{Arc, Mutex};

use candle_lightning::metrics::{Average, Statistic, Task};
use candle_lightning::nn::autograd;
use candle_lightning::nn::loss::{CrossEntropy, Reduction};
use candle_lightning::prelude::*;
use candle_lightning::{Tensors, TrainerBuilder, resource, typetag};
use serde::{Deserialize, Serialize};

use super::twins::{self, Layout, Twins};
use crate::support::*;

/// The numbers that it has seen, to show that none is lost, repeated or out of order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seen {
    pub numbers: Vec<f64>,
    /// JSON has no such number.
    pub limit: f64,
}

#[typetag::serde(name = "seen")]
impl Statistic for Seen {
    fn merge(&mut self, other: &Self) -> Result<()> {
        self.numbers.extend(&other.numbers);
        Ok(())
    }

    /// How many are in their places.
    fn value(&self) -> Option<f64> {
        let in_place = (0..).zip(&self.numbers).filter(|&(at, &number)| number == f64::from(at));
        Some((in_place.count() as f64).min(self.limit))
    }
}

fn log_scores(rows: &Tensor, step: &mut Step) -> Result<()> {
    let all = fixture("scores");
    let rows = rows.to_dtype(DType::U32)?;
    let own = |name: &str| all[name].to_device(rows.device())?.index_select(&rows, 0);
    let binary = Task::binary().auroc(&own("binary/logits")?, &own("binary/labels")?)?;
    let pixels = Task::multiclass(Average::Macro).ignore_index(255);
    let pixels = pixels.iou(&own("pixels/logits")?, &own("pixels/labels")?)?;
    let labels =
        Task::multilabel(Average::Macro).f1(&own("labels/logits")?, &own("labels/labels")?)?;
    let r2 = metrics::r2(&own("predictions")?, &own("targets")?)?;
    for (name, metric) in SCORES.into_iter().zip([binary, pixels, labels, r2]) {
        step.log(name, metric)?.on_step(false).on_epoch(true);
    }
    let seen = Seen { numbers: values(&rows), limit: f64::INFINITY };
    step.log("seen", seen)?.on_step(false).on_epoch(true);
    Ok(())
}

const SCORES: [&str; 4] = ["binary/auroc/macro", "pixels/iou/macro", "labels/f1/macro", "r2"];

pub fn assert_metrics_are_those_of_all_samples(layout: Layout) -> Result<()> {
    let logging = script().evaluate(|_, rows, step| log_scores(rows, step));
    let logging = logging.train(|weight, rows, step| {
        log_scores(rows, step)?;
        mean_gradient(weight, rows)
    });
    let root = temp_dir();
    let builder = || layout(writing_to(root.path())).resume("last");
    let rows = numbers(0..40, 3);
    logging.fit(builder().callback(Spy::stopping_at(2)), &rows)?;
    let trained = logging.fit(builder(), &rows)?;
    let tested = layout(quiet()).build()?.test(&trained.model, &rows)?;
    let expected = SCORES.map(|name| values(&fixture("scores")[name])[0]);
    for metrics in [trained.report.metrics, tested.metrics] {
        assert_close("metrics", &SCORES.map(|name| metrics[name]), &expected, 1e-6);
        assert_eq!(metrics["seen"], 40.);
    }
    Ok(())
}

pub fn assert_pixel_loss_is_pytorchs(device: &Device) -> Result<()> {
    let expected = fixture("segmentation");
    let logits = autograd::requires_grad(&expected["logits"].to_device(device)?)?;
    let labels = expected["labels"].to_device(device)?;
    let weights = Tensor::new(&[1f32, 2., 0.5, 3.], device)?;
    let loss = CrossEntropy::new().class_weights(&weights).ignore_index(255).label_smoothing(0.1);
    let mean = loss.forward(&logits, &labels)?;
    let [gradient] = autograd::grad(&mean, [&logits])?;
    let each = loss.reduction(Reduction::None).forward(&logits, &labels)?;
    for (name, found) in [("mean", mean), ("gradient", gradient), ("each", each)] {
        assert_eq!(found.dims(), expected[name].dims());
        assert_close(name, &values(&found), &values(&expected[name]), 1e-6);
    }
    Ok(())
}

pub fn assert_padding_stays_zero(device: &Device) -> Result<()> {
    let store = nn::ParamStore::new(0).with_device(device.clone());
    let layer = store.build(|vb| nn::embedding_with_padding(3, 2, 1, vb))?;
    let rows = layer.forward(&Tensor::new(&[0u32, 1, 1, 2, 0], device)?)?;
    let [gradient] = autograd::grad(&rows, [layer.embeddings()])?;
    let is_zero = values(layer.embeddings()).into_iter().map(|value| value == 0.);
    assert_eq!(is_zero.collect::<Vec<_>>(), [false, false, true, true, false, false]);
    assert_eq!(values(&gradient), [2., 2., 0., 0., 1., 1.]);
    Ok(())
}

/// A second stage is a run from the first one's export, and both can be resumed under one root.
pub fn assert_stages_follow_each_other(layout: Layout) -> Result<()> {
    let root = temp_dir();
    let data = twins::pairs(4)?;
    let builder = || layout(writing_to(root.path())).resume("last");
    let both_stages = |second: TrainerBuilder| -> Result<_> {
        let first = builder().build()?.fit::<Twins>(&0.3, &data)?.model;
        let before = flat_parameters(first.store());
        let second = second.build()?.fit_from::<Twins>(&first, &0.3, &data)?;
        assert!(flat_parameters(first.store()) == before);
        Ok((first, second))
    };
    both_stages(builder().callback(Spy::stopping_at(1)))?;
    let (first, second) = both_stages(builder())?;
    assert!(second.report.global_step == 3 && second.report.calls > 0);

    let export = root.path().join("first.safetensors");
    first.export(&export)?;
    let from_file = Model::<Twins>::load(&export)?;
    let expected = layout(quiet()).build()?.fit_from::<Twins>(&from_file, &0.3, &data)?.model;
    assert!(flat_parameters(second.model.store()) == flat_parameters(expected.store()));
    assert!(flat_parameters(first.store()) != flat_parameters(expected.store()));
    Ok(())
}

/// The updates so far.
type Counter = Mutex<u32>;

/// Its gradient is one more than a count that only a resource has.
pub struct Counting {
    weight: Tensor,
    counter: Arc<Counter>,
}

impl LightningModule for Counting {
    type Config = ();
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        Ok(Self { weight: vb.get((), "weight")?, counter: resource()? })
    }

    fn training_step(&self, _: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok((&self.weight * f64::from(*self.counter.lock().unwrap() + 1))?)
    }

    fn on_train_batch_end(&self, _: &mut Run) -> Result<()> {
        *self.counter.lock().unwrap() += 1;
        Ok(())
    }

    fn follow(&self, _: &Self) -> Result<()> {
        Ok(())
    }

    fn on_save_checkpoint(&self, state: &mut Tensors) -> Result<()> {
        state.insert("count".into(), Tensor::new(*self.counter.lock().unwrap(), CPU)?);
        Ok(())
    }

    fn on_load_checkpoint(&self, state: Tensors) -> Result<()> {
        *self.counter.lock().unwrap() = state["count"].to_scalar()?;
        Ok(())
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(1.).into()
    }
}

pub fn assert_a_resource_survives_a_resume(layout: Layout) -> Result<()> {
    let root = temp_dir();
    let fit = |steps: usize| {
        let builder = layout(writing_to(root.path())).resume("last").max_steps(steps);
        let trainer = builder.resource(Arc::new(Counter::default())).build()?;
        trainer.fit::<Counting>(&(), &numbers(0..40, 1))
    };
    fit(2)?;
    let model = fit(4)?.model;
    let copy = model.to_device(&(), CPU)?;
    assert_eq!(values(&copy.weight), [-(1. + 2. + 3. + 4.)]);
    assert!(Arc::ptr_eq(&copy.counter, &model.counter));
    Ok(())
}
