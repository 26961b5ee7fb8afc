use std::sync::Arc;
use std::time::Instant;

use candle_core::Tensor;

use crate::data::Batch;
use crate::error::catch;
use crate::loggers::Media;
use crate::metrics::{self, Entry};
use crate::module::{AnyModule, Stage};
use crate::nn::block::{self, RecomputeAll, Scheduler, Visit};
use crate::nn::context::{self, Checks, OpCosts};
use crate::nn::precision::{self, GradientSizes, Precision};
use crate::nn::{Gradients, ParamStore, Rng, autograd};
use crate::step::Place;
use crate::{Error, Result, Step, console};

/// One micro batch for one replica: a step and, in training, its backward pass.
pub struct Task {
    pub(crate) module: Arc<dyn AnyModule>,
    pub(crate) store: ParamStore,
    pub(crate) batch: Arc<dyn Batch>,
    pub(crate) stage: Stage,
    pub(crate) place: Place,
    pub(crate) replica: usize,
    pub(crate) rng: Rng,
    pub(crate) precision: Option<Precision>,
    pub(crate) scheduler: Option<Arc<dyn Scheduler>>,
    pub(crate) checks: Checks,
    /// Whether each op is timed.
    pub(crate) is_profiled: bool,
}

/// What came of a [`Task`], for the Trainer to read.
#[derive(Debug)]
pub struct Outcome {
    pub(crate) replica: usize,
    pub(crate) batch_idx: usize,
    /// Whether another instance ran it.
    pub(crate) is_remote: bool,
    pub(crate) samples: usize,
    /// The loss and its weight, unless the step is left out of the gradient.
    pub(crate) loss: Option<(f64, f64)>,
    /// First the loss or the predictions, if the stage has any.
    pub(crate) outputs: Vec<(String, Tensor)>,
    pub(crate) gradient_sizes: GradientSizes,
    pub(crate) spans: Vec<Span>,
    /// Empty unless the task was profiled.
    pub(crate) op_costs: OpCosts,
    pub(crate) media: Vec<(String, Media)>,
    pub(crate) logs: Vec<(String, Entry)>,
    /// When the step began, when it ended, and when the backward pass did.
    pub(crate) times: [Instant; 3],
}

/// A time in which a device worked on a micro batch.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// Numbered over all replicas.
    pub device: usize,
    /// Such as "forward".
    pub name: &'static str,
    /// The micro batch's number on its replica, within the update.
    pub batch: usize,
    /// When it started and when it ended.
    pub times: [Instant; 2],
}

impl Outcome {
    /// Has the profiler show this task as spans on its devices' rows.
    pub fn add_span(&mut self, span: Span) {
        self.spans.push(span);
    }
}

impl Task {
    /// The replica whose task this is, among those of this process.
    pub fn replica(&self) -> usize {
        self.replica
    }

    /// Whether it has a backward pass.
    pub fn is_training(&self) -> bool {
        self.stage == Stage::Train
    }

    /// Puts `scheduler` in charge of its [blocks](crate::nn::block).
    pub fn scheduled(self, scheduler: Arc<dyn Scheduler>) -> Self {
        Self { scheduler: Some(scheduler), ..self }
    }

    /// Has all its blocks computed again for the backward pass, if `recompute`.
    pub fn recomputed(self, recompute: bool) -> Self {
        if recompute && self.is_training() { self.scheduled(Arc::new(RecomputeAll)) } else { self }
    }

    /// Runs on this thread, within its [budget](crate::nn::parallel::with_threads), and adds to
    /// `gradients`. A panic comes back as an error.
    pub fn run(self, gradients: &Gradients) -> Result<Outcome> {
        let scheduled = || match self.scheduler.clone() {
            Some(scheduler) => block::with_scheduler(scheduler, || self.step(gradients)),
            None => self.step(gradients),
        };
        let in_precision = || precision::with(self.precision, || self.in_context(scheduled));
        let ((outcome, gradient_sizes), op_costs) =
            context::observed(self.checks, self.is_profiled, in_precision);
        outcome.map(|outcome| Outcome { gradient_sizes, op_costs, ..outcome })
    }

    /// The step alone, for its effect on the buffers. Gradients stay on, since it may take some itself.
    pub(crate) fn run_forward(self) -> Result<()> {
        let forward = || self.forward(&mut self.new_step());
        precision::with(self.precision, || self.in_context(forward)).0.map(drop)
    }

    /// The step alone, to measure it.
    pub(crate) fn survey(self) -> Result<Vec<Visit>> {
        self.in_context(|| block::survey(|| self.forward(&mut self.new_step())))
    }

    fn in_context<T>(&self, f: impl FnOnce() -> Result<T>) -> Result<T> {
        let (replica, step) = (self.place.replica, self.stage.method());
        let skipping_frozen =
            || if self.is_training() { self.store.skipping_frozen(f) } else { f() };
        let as_step = || context::step(self.is_training(), skipping_frozen);
        catch(|| context::with_rng(self.rng.clone(), as_step)).map_err(|source| Error::Replica {
            replica,
            step,
            source: source.into(),
        })
    }

    fn new_step(&self) -> Step {
        Step::new(self.place, self.batch.size(), self.is_training())
    }

    fn forward(&self, step: &mut Step) -> Result<Option<Tensor>> {
        self.module.step(self.stage, &*self.batch, step)
    }

    fn step(&self, gradients: &Gradients) -> Result<Outcome> {
        let (start, mut step) = (Instant::now(), self.new_step());
        let (output, middle) = (self.forward(&mut step)?, Instant::now());
        let detached = output.as_ref().map(Tensor::detach);
        let loss = match output {
            Some(loss) if self.is_training() => self.backward(loss, &mut step, gradients)?,
            _ => None,
        };
        let name = match self.place.optimizer_idx {
            _ if !self.is_training() => "predictions".into(),
            0 => "loss".into(),
            later => format!("loss-{later}"),
        };
        let outputs = detached
            .map(|output| (name, output))
            .into_iter()
            .chain(step.outputs.drain(..))
            .collect();
        Ok(Outcome {
            replica: self.replica(),
            batch_idx: self.place.batch_idx,
            is_remote: false,
            samples: self.batch.size(),
            loss,
            outputs,
            gradient_sizes: GradientSizes::default(),
            spans: Vec::new(),
            op_costs: OpCosts::new(),
            media: std::mem::take(&mut step.media),
            logs: step.into_logs(),
            times: [start, middle, Instant::now()],
        })
    }

    fn backward(
        &self,
        loss: Tensor,
        step: &mut Step,
        gradients: &Gradients,
    ) -> Result<Option<(f64, f64)>> {
        if step.is_skipped || step.weight == 0. {
            return Ok(None);
        }
        let value = metrics::scalar("the loss", &loss)?;
        let weight = step.weight;
        if self.checks == Checks::Values
            && let Some(warning) = autograd::audit(&loss)?
            && self.place.replica == 0
        {
            console::warn(warning);
        }
        if value.is_finite() {
            self.module.before_backward(&loss, step)?;
            gradients.backward_and_free(loss, weight)?;
            self.module.after_backward(step)?;
        }
        Ok(Some((value, weight)))
    }
}
