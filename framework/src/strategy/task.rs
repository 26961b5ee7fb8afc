use std::sync::Arc;
use std::time::Instant;

use candle_core::Tensor;

use crate::data::Batch;
use crate::error::catch;
use crate::metrics::{self, Entry};
use crate::module::{AnyModule, Stage};
use crate::nn::{Gradients, ParamStore, Rng, context};
use crate::step::Place;
use crate::{Error, Result, Step};

/// One micro batch for one replica: a step and, in training, its backward pass.
pub struct Task {
    pub(crate) module: Arc<dyn AnyModule>,
    pub(crate) store: ParamStore,
    pub(crate) batch: Arc<dyn Batch>,
    pub(crate) stage: Stage,
    pub(crate) place: Place,
    pub(crate) rng: Rng,
    /// The expected total weight of the update. Dividing by it now usually spares a pass later.
    pub(crate) expected_weight: f64,
}

/// What came of a [`Task`], for the Trainer to read.
#[derive(Debug)]
pub struct Outcome {
    pub(crate) replica: usize,
    pub(crate) samples: usize,
    /// The loss and its weight, unless the step is left out of the gradient.
    pub(crate) loss: Option<(f64, f64)>,
    pub(crate) predictions: Option<Tensor>,
    pub(crate) logs: Vec<(String, Entry)>,
    /// When the step began, when it ended, and when the backward pass did.
    pub(crate) times: [Instant; 3],
}

impl Task {
    /// The replica whose task this is.
    pub fn replica(&self) -> usize {
        self.place.replica
    }

    /// Runs on this thread, within its [budget](crate::nn::parallel::with_threads), and adds to
    /// `gradients`. A panic comes back as an error.
    pub fn run(self, gradients: &mut Gradients) -> Result<Outcome> {
        let (replica, step) = (self.replica(), self.stage.method());
        catch(|| context::with_rng(self.rng.clone(), || self.step(gradients)))
            .map_err(|source| Error::Replica { replica, step, source: source.into() })
    }

    /// The step alone, for its effect on the buffers.
    pub(crate) fn run_forward(self) -> Result<()> {
        let mut step = Step::new(self.place, self.batch.size(), true);
        let forward = || context::no_grad(|| self.module.step(self.stage, &*self.batch, &mut step));
        catch(|| context::with_rng(self.rng.clone(), forward)).map(drop)
    }

    fn step(&self, gradients: &mut Gradients) -> Result<Outcome> {
        let (start, samples, is_training) =
            (Instant::now(), self.batch.size(), self.stage == Stage::Train);
        let mut step = Step::new(self.place, samples, is_training);
        let mut forward = || self.module.step(self.stage, &*self.batch, &mut step);
        let output = if is_training {
            self.store.skipping_frozen(&mut forward)
        } else {
            context::no_grad(&mut forward)
        }?;
        let middle = Instant::now();
        let (loss, predictions) = match output {
            Some(loss) if is_training => (self.backward(&loss, &mut step, gradients)?, None),
            predictions => (None, predictions.map(|predictions| predictions.detach())),
        };
        let (logs, times) = (step.into_logs(), [start, middle, Instant::now()]);
        Ok(Outcome { replica: self.replica(), samples, loss, predictions, logs, times })
    }

    fn backward(
        &self,
        loss: &Tensor,
        step: &mut Step,
        gradients: &mut Gradients,
    ) -> Result<Option<(f64, f64)>> {
        if step.is_skipped || step.weight == 0. {
            return Ok(None);
        }
        let (value, weight) = (metrics::scalar("the loss", loss)?, step.weight);
        if value.is_finite() {
            self.module.before_backward(loss, step)?;
            gradients.backward(loss, weight / self.expected_weight)?;
            self.module.after_backward(step)?;
        }
        Ok(Some((value, weight)))
    }
}
