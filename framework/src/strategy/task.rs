use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::Instant;

use candle_core::backprop::GradStore;
use candle_core::{DType, Tensor};
use rand::RngCore;

use super::global_loss::{Features, Pass, widened};
use super::outcome::{Outcome, StepTimes, WeightedLoss};
use crate::data::Batch;
use crate::error::catch;
use crate::metrics::Number;
use crate::nn::block::{self, Entry, RecomputeAll, Scheduler, Visit};
use crate::nn::context::Checks;
use crate::nn::internal::context::{BatchStatistic, OpCosts, StatisticsLog, Tracking};
use crate::nn::internal::precision::{GradientSizes, Precision};
use crate::nn::internal::{BufferKind, Replicated, autograd, context, device, precision};
use crate::nn::sharding::Access;
use crate::nn::{Gradients, ParamStore, Rng};
use crate::rollouts::RolloutSlot;
use crate::step::{Place, Stage, Step, Steps};
use crate::tensors::SavedBuffers;
use crate::{Error, Result, ensure_config};

/// One micro batch for one replica: a step and, in training, its backward pass.
pub struct Task {
    pub(crate) module: Arc<dyn Steps>,
    pub(crate) store: ParamStore,
    pub(crate) batch: Arc<dyn Batch>,
    pub(crate) stage: Stage,
    pub(crate) place: Place,
    pub(crate) replica: usize,
    pub(crate) rng: Rng,
    /// `None` for a step that is not part of an update.
    pub(crate) rollout: Option<RolloutSlot>,
    pub(crate) precision: Option<Precision>,
    /// Whether layers on CUDA hand each other 16 bits.
    pub(crate) has_half_activations: bool,
    pub(crate) scheduler: Option<Arc<dyn Scheduler>>,
    pub(crate) pass: Pass,
    pub(crate) checks: Checks,
    /// When norms move their running statistics.
    pub(crate) tracking: Tracking,
    /// Whether the step and its backward pass are timed.
    pub(crate) is_timed: bool,
    /// Whether each op is timed too.
    pub(crate) times_ops: bool,
}

/// What comes of the loss over a whole update's features.
pub(super) struct GlobalLoss {
    pub loss: Tensor,
    /// `None` if it has skipped the update.
    pub gradients: Option<GradStore>,
    pub step: Step,
    /// What its norms have left for later.
    pub statistics: Vec<BatchStatistic>,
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
    pub fn run(mut self, gradients: &Gradients) -> Result<Outcome> {
        static RECOGNISED: Once = Once::new();
        RECOGNISED.call_once(context::recognise_results_of::<Error>);
        // The other replicas run the same code.
        if self.checks == Checks::Values
            && self.replica == 0
            && let Some(outcome) = self.run_traced(gradients)?
        {
            return Ok(outcome);
        }
        self.run_plainly(gradients)
    }

    /// Runs with Candle recording the ops that need no gradient too, so that they are checked. Returns `None`
    /// and leaves all as it was if those would keep too much memory alive.
    fn run_traced(&mut self, gradients: &Gradients) -> Result<Option<Outcome>> {
        let mut buffers = self.store.buffers(0);
        if self.tracking == Tracking::Deferred {
            let not_ours = Replicated(&self.store).buffers_of_kind(0, BufferKind::Statistic);
            buffers.retain(|(name, _)| not_ours.iter().all(|(other, _)| name != other));
        }
        let buffers = SavedBuffers::of(buffers)?;
        let inputs: Vec<_> = self.inputs_mut().into_iter().map(|x| x.clone()).collect();
        // A scheduler has handed out its devices by then.
        let can_start_over = self.scheduler.is_none();
        let outcome = context::tracing(can_start_over, || {
            for input in self.inputs_mut() {
                *input = autograd::traced_input(input)?;
            }
            self.run_plainly(gradients)
        });
        for (input, original) in self.inputs_mut().into_iter().zip(inputs) {
            *input = original;
        }
        if outcome.is_none() && buffers.find_changed(|_| true)?.is_some() {
            buffers.restore()?;
        }
        outcome.transpose()
    }

    /// The tensors of the batch, unless other tasks have it too.
    fn inputs_mut(&mut self) -> Vec<&mut Tensor> {
        Arc::get_mut(&mut self.batch).map(|batch| batch.tensors_mut()).unwrap_or_default()
    }

    fn run_plainly(&self, gradients: &Gradients) -> Result<Outcome> {
        let scheduled = || match self.scheduler.clone() {
            Some(scheduler) => block::with_scheduler(scheduler, || self.step(gradients)),
            None => self.step(gradients),
        };
        let in_precision = || device::deferring_faults(|| self.in_precision(scheduled));
        let checked = || context::with_checks(self.checks, in_precision);
        let observed = || context::profiled(self.times_ops, checked);
        let (((outcome, gradient_sizes), op_costs), statistics) =
            context::logging_statistics(self.tracking, observed);
        let outcome = outcome.map_err(|error| self.with_advice(error))?;
        Ok(Outcome { gradient_sizes, op_costs, statistics, ..outcome })
    }

    /// The same micro batch with the same random numbers, for a `pass` of a global loss.
    pub(super) fn again(&self, pass: Pass) -> Self {
        Self {
            module: self.module.clone(),
            store: self.store.clone(),
            batch: self.batch.clone(),
            rng: self.rng.clone(),
            rollout: self.rollout.clone(),
            scheduler: None,
            pass,
            ..*self
        }
    }

    /// Has its replica compute and differentiate the loss of all `features`, which have this `weight`.
    pub(super) fn take_global_loss(&self, features: &[Tensor], weight: f64) -> Result<GlobalLoss> {
        let differentiate = || {
            let mut step = self.new_step();
            step.weight = weight;
            let loss = self.global_loss(features, &mut step)?;
            Number::of("the global loss", &loss)?;
            autograd::check_forward()?;
            autograd::audit(&loss)?;
            let gradients = (!step.is_skipped).then(|| autograd::backward(&loss)).transpose()?;
            let loss = match autograd::hidden_nan() {
                Some(_) => (loss.detach() * f64::NAN)?,
                None => loss.detach(),
            };
            Ok(GlobalLoss { loss, gradients, step, statistics: Vec::new() })
        };
        let checked = || context::with_checks(self.checks, || self.in_context(differentiate));
        let (taken, log) = context::logging_statistics(Tracking::AtOnce, checked);
        Ok(GlobalLoss { statistics: log.deferred, ..taken? })
    }

    fn global_loss(&self, features: &[Tensor], step: &mut Step) -> Result<Tensor> {
        let rng = Rng::keyed(self.rng.clone().next_u64(), "global loss", [0, 0]);
        let loss = || precision::full(|| self.module.global_loss(features, step));
        context::with_rng(rng, loss)
    }

    /// The first batch may not have led the step to the place where it mixes types.
    fn with_advice(&self, error: Error) -> Error {
        match error {
            Error::Replica { replica, step, source }
                if self.has_half_activations
                    && matches!(&*source, Error::Candle(error) if is_about_types(error)) =>
            {
                let advice = format!(
                    "{source}. To have f32 between the layers, set trainer.half_activations=false"
                );
                Error::Replica { replica, step, source: Error::Training(advice).into() }
            }
            other => other,
        }
    }

    /// The step alone, for its effect on the buffers. Gradients stay on, since it may take some itself.
    pub(crate) fn run_forward(self) -> Result<()> {
        let forward = || self.forward(&mut self.new_step());
        self.in_precision(forward).0.map(drop)
    }

    /// The bits of some sums of the loss and the gradients that this step has on `module`. It leaves the buffers
    /// as they were.
    pub(crate) fn fingerprint(&self, module: Arc<dyn Steps>) -> Result<Vec<u32>> {
        let place = Place { is_compiling: true, ..self.place };
        let trial = Self { module, place, ..self.again(Pass::Only) };
        let buffers = SavedBuffers::copy(&self.store, 0..1)?;
        let run = |f: &dyn Fn() -> Result<Vec<u32>>| {
            let (sums, _) = context::with_checks(Checks::None, || trial.in_precision(f));
            buffers.restore().and(sums)
        };
        // The strategy may recompute blocks because the step does not fit otherwise, but not every block allows it.
        run(&|| block::with_scheduler(Arc::new(RecomputeAll), || trial.sums()))
            .or_else(|_| run(&|| trial.sums()))
    }

    fn sums(&self) -> Result<Vec<u32>> {
        let mut step = self.new_step();
        let Some(loss) = self.forward(&mut step)?.filter(|_| !step.is_skipped) else {
            return Ok(Vec::new());
        };
        self.module.before_backward(&loss, &mut step)?;
        let gradients = autograd::backward(&loss)?;
        self.module.after_backward(&mut step)?;
        let parameters = self.store.parameters();
        let gradients =
            parameters.iter().filter_map(|parameter| gradients.get(parameter.variable()));
        let mut sums = vec![step.weight as f32];
        for values in gradients.chain([&loss]) {
            let values = values.detach().to_dtype(DType::F32)?;
            sums.extend([
                values.sum_all()?.to_scalar::<f32>()?,
                values.sqr()?.sum_all()?.to_scalar()?,
            ]);
        }
        Ok(sums.into_iter().map(f32::to_bits).collect())
    }

    /// Runs the step alone with 16 bits between its layers, and says why that will not do, if it will not.
    pub(crate) fn objection_to_half_activations(mut self) -> Result<Option<String>> {
        self.has_half_activations = true;
        let trial = || {
            let loss = self.forward(&mut self.new_step())?;
            Ok(loss.is_some_and(|loss| autograd::sums_in_half(&loss)))
        };
        match self.in_precision(trial).0 {
            Ok(false) => Ok(None),
            Ok(true) => {
                Ok(Some("it makes a long sum, or its loss, with Tensor methods in 16 bits".into()))
            }
            Err(Error::Replica { source, .. }) => {
                // An error that has nothing to do with types comes again here.
                Self { has_half_activations: false, ..self }.run_forward()?;
                Ok(Some(source.to_string().lines().next().unwrap_or_default().to_owned()))
            }
            Err(other) => Err(other),
        }
    }

    fn in_precision<T>(&self, f: impl FnOnce() -> Result<T>) -> (Result<T>, GradientSizes) {
        let with_activations =
            || precision::with_half_activations(self.has_half_activations, || self.in_context(f));
        precision::with(self.precision, with_activations)
    }

    /// The step alone, to measure it.
    pub(crate) fn survey(self) -> Result<Vec<Visit>> {
        self.in_context(|| block::survey(|| self.forward(&mut self.new_step())))
    }

    /// The step alone, to see whether it has a block. Unlike a survey it keeps none of their activations.
    pub(crate) fn enters_block(self) -> Result<bool> {
        struct Noting(AtomicBool);
        impl Scheduler for Noting {
            fn enter(&self, name: &str) -> Entry {
                self.0.store(true, Ordering::Relaxed);
                RecomputeAll.enter(name)
            }
        }
        let noting = Arc::new(Noting(AtomicBool::new(false)));
        self.in_context(|| {
            block::with_scheduler(noting.clone(), || self.forward(&mut self.new_step()))
        })?;
        Ok(noting.0.load(Ordering::Relaxed))
    }

    fn in_context<T>(&self, f: impl FnOnce() -> Result<T>) -> Result<T> {
        let skipping_frozen =
            || if self.is_training() { self.store.skipping_frozen(f) } else { f() };
        let as_step = || context::step(self.is_training(), skipping_frozen);
        let leased = || self.store.leased(Access::Step, as_step)?;
        catch(|| context::with_rng(self.rng.clone(), leased)).map_err(|source| Error::Replica {
            replica: self.place.replica,
            step: self.stage.method(),
            source: source.into(),
        })
    }

    fn new_step(&self) -> Step {
        let mut step = Step::new(self.place, self.batch.size(), self.is_training());
        step.rollout.clone_from(&self.rollout);
        step
    }

    fn forward(&self, step: &mut Step) -> Result<Option<Tensor>> {
        let output = self.module.step(self.stage, &*self.batch, step)?;
        match step.features.take() {
            Some(features) => self.loss_of_features(&features, step).map(Some),
            None => Ok(output),
        }
    }

    /// What the backward pass starts from, if the step has given features.
    fn loss_of_features(&self, features: &[Tensor], step: &mut Step) -> Result<Tensor> {
        ensure_config!(
            self.module.has_global_loss(),
            "the step gives features, so the module's has_global_loss must return true"
        );
        let features = features.iter().map(widened).collect::<Result<Vec<_>>>()?;
        match &self.pass {
            _ if step.is_skipped || step.weight == 0. => step.skip(),
            Pass::Only => self.global_loss(&features, step),
            Pass::First => {
                // A view would keep the whole activation that it is of.
                let copies = features.iter().map(|feature| feature.detach().force_contiguous());
                step.features = Some(copies.collect::<Result<_, _>>()?);
                step.skip()
            }
            Pass::Second(None) => step.skip(),
            Pass::Second(Some(share)) => {
                if self.checks == Checks::Values {
                    share.check_repeated(&features)?;
                }
                share.surrogate(&features)
            }
        }
    }

    fn step(&self, gradients: &Gradients) -> Result<Outcome> {
        let now = || self.is_timed.then(Instant::now);
        let mut step = self.new_step();
        let start = now();
        let output = self.forward(&mut step)?;
        if let Some(predictions) = output.as_ref().filter(|_| !self.is_training()) {
            context::leave_for_checks(predictions);
        }
        autograd::check_forward()?;
        let forward_end = now();
        let mut outputs = std::mem::take(&mut step.outputs);
        let mut loss = None;
        if let Some(output) = output {
            outputs.insert(0, (self.output_name(), output.detach()));
            if self.is_training() {
                loss = self.backward(output, &mut step, gradients)?;
                outputs.append(&mut step.outputs);
            }
        }
        let times = start.zip(forward_end).map(|(start, forward_end)| StepTimes {
            start,
            forward_end,
            end: Instant::now(),
        });
        Ok(Outcome {
            replica: self.replica,
            batch_idx: self.place.batch_idx,
            is_remote: false,
            samples: self.batch.size(),
            tokens: step.tokens,
            loss,
            features: step.features.take().map(|tensors| Features { tensors, weight: step.weight }),
            outputs,
            gradient_sizes: GradientSizes::default(),
            spans: Vec::new(),
            op_costs: OpCosts::new(),
            statistics: StatisticsLog::default(),
            media: std::mem::take(&mut step.media),
            logs: step.into_logs(),
            times,
        })
    }

    /// What the tensor that the step returns is called among the outputs.
    fn output_name(&self) -> String {
        match self.place.optimizer_idx {
            _ if !self.is_training() => "predictions".into(),
            0 => "loss".into(),
            later => format!("loss-{later}"),
        }
    }

    fn backward(
        &self,
        loss: Tensor,
        step: &mut Step,
        gradients: &Gradients,
    ) -> Result<Option<WeightedLoss>> {
        if step.is_skipped || step.weight == 0. {
            return Ok(None);
        }
        let loss = if device::cuda_takes(&loss) { loss.to_dtype(DType::F32)? } else { loss };
        let value = Number::of("the loss", &loss)?;
        let weight = step.weight;
        autograd::audit(&loss)?;
        // A GPU finds out by itself, and then makes the gradient NaN. Only a first step can afford to ask it.
        let is_known = matches!(value, Number::Known(_)) || self.checks == Checks::Values;
        let nan_origin =
            if is_known && value.value().is_nan() { autograd::nan_origin(&loss)? } else { None };
        if !matches!(value, Number::Known(value) if !value.is_finite()) {
            self.module.before_backward(&loss, step)?;
            // What that has logged would keep the graph from being freed.
            autograd::check_forward()?;
            gradients.backward_and_free(loss, weight)?;
            self.module.after_backward(step)?;
        }
        Ok(Some(match autograd::hidden_nan() {
            Some(op) => {
                WeightedLoss { value: Number::Known(f64::NAN), weight, nan_origin: Some(op) }
            }
            None => WeightedLoss { value, weight, nan_origin },
        }))
    }
}

/// Whether one of Candle's ops has met a type that it does not take.
fn is_about_types(error: &candle_core::Error) -> bool {
    use candle_core::Error::*;
    match error {
        Context { inner, .. } | WithBacktrace { inner, .. } => is_about_types(inner),
        other => matches!(
            other,
            UnexpectedDType { .. } | DTypeMismatchBinaryOp { .. } | UnsupportedDTypeForOp(..)
        ),
    }
}
