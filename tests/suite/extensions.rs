//! An optimizer, a schedule and a logger of a user's own.

use candle_lightning::loggers::{LogRow, LogWriter, Logger, Media, RunInfo};
use candle_lightning::optim::{Optimizer, Schedule, Shard, Timeline, UpdateStep};
use candle_lightning::prelude::*;
use candle_lightning::trainer::Accelerator;
use candle_lightning::typetag;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::support::*;

/// Moves a tensor by the rate, against its gradient. The norm takes a pass of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Normalised;

#[typetag::serde(name = "normalised")]
impl Optimizer for Normalised {
    fn base_lr(&self) -> f64 {
        1.
    }

    fn update(&self, _: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
        Some([shard.gradient.iter().map(|&value| f64::from(value).powi(2)).sum(), 0.])
    }

    fn finish(&self, step: &UpdateStep, [squares, _]: [f64; 2], shard: &mut Shard) {
        for (weight, gradient) in shard.weights.iter_mut().zip(&*shard.gradient) {
            *weight -= (step.lr / squares.sqrt()) as f32 * gradient;
        }
    }
}

/// Halves the rate at each value of its metric.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Halving {
    #[serde(skip)]
    halvings: i32,
}

#[typetag::serde(name = "halving")]
impl Schedule for Halving {
    fn factor(&self, _: &Timeline) -> Result<f64> {
        Ok(0.5f64.powi(self.halvings))
    }

    fn watches(&self) -> Option<&str> {
        Some("val_loss")
    }

    fn observe(&mut self, _: f64) {
        self.halvings += 1;
    }

    fn state(&self) -> Result<Value> {
        Ok(self.halvings.into())
    }

    fn load_state(&mut self, state: &Value) -> Result<()> {
        self.halvings = serde_json::from_value(state.clone()).map_err(Error::other)?;
        Ok(())
    }
}

/// The generic accelerator takes a GPU's path, for which the optimizer has written nothing.
#[test]
fn an_optimizer_with_two_passes_follows_a_schedule_that_resumes() -> Result<()> {
    for accelerator in [Accelerator::Cpu, Accelerator::Generic] {
        let root = temp_dir();
        let optimizers = OptimizerConfig::new(Normalised).scheduler(Halving::default());
        let builder =
            writing_to(root.path()).accelerator(accelerator).optimizers(optimizers).resume("last");
        for (epochs, weight) in [(2, -1.5), (4, -1.875)] {
            let fitted = script()
                .fit(builder.clone().max_epochs(epochs), &(numbers([8], 1), numbers([0], 1)))?;
            assert_eq!(fitted.model.weight(), weight);
        }
    }
    Ok(())
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Noting {
    #[serde(skip)]
    notes: Notes<String>,
}

#[typetag::serde(name = "noting")]
impl Logger for Noting {
    fn open(&self, run: &RunInfo) -> Result<Box<dyn LogWriter>> {
        self.notes.push(format!("opened at {}", run.global_step));
        Ok(Box::new(self.clone()))
    }
}

impl LogWriter for Noting {
    fn log_metrics(&mut self, _: &LogRow) -> Result<()> {
        Ok(())
    }

    fn log_media(&mut self, name: &str, step: usize, media: &Media) -> Result<()> {
        let content = match media {
            Media::Text(text) => text.clone(),
            Media::Histogram(histogram) => format!("{} to {}", histogram.min, histogram.max),
            _ => "a picture".into(),
        };
        self.notes.push(format!("{name} at {step}: {content}"));
        Ok(())
    }

    fn close(&mut self, exit_code: u8) -> Result<()> {
        self.notes.push(format!("closed with {exit_code}"));
        Ok(())
    }
}

#[test]
fn a_logger_gets_what_hooks_show_and_how_the_run_ends() {
    let showing = Spy::new(false, |hook, run| {
        if hook != "on_train_epoch_end" {
            return Ok(());
        }
        run.log_text("note", "done")?;
        run.log_histogram("spread", &Tensor::new(&[1f32, 4.], CPU)?)?;
        run.log_image("blank", &Tensor::zeros((1, 1, 2, 2), DType::F32, CPU)?)?;
        Err(Error::other("enough"))
    });
    let (root, logger) = (temp_dir(), Noting::default());
    let builder = writing_to(root.path()).logger(logger.clone()).callback(showing);
    assert_fails(script().fit(builder, &numbers([1, 2], 1)), &["enough"]);
    let expected = [
        "opened at 0",
        "note at 1: done",
        "spread at 1: 1 to 4",
        "blank at 1: a picture",
        "closed with 1",
    ];
    assert_eq!(logger.notes.take(), expected);
}
