//! A loop of the user's own, as in PopTorch.

use super::update::{Caller, Course};
use crate::data::{Batch, fill_with_noise};
use crate::metrics::Metrics;
use crate::model::Model;
use crate::module::LightningModule;
use crate::nn::parallel::ThreadPool;
use crate::optim::Optimizers;
use crate::progress::Progress;
use crate::run::{Outline, Rates, Run};
use crate::step::{Place, Stage};
use crate::strategy::{
    Executor, MemoryPlan, OutputCollector, OutputMode, Outputs, Seating, Strategy,
};
use crate::trainer::config::{Layout, TrainerBuilder, settle};
use crate::trainer::persist::initial_model;
use crate::trainer::session::{
    Learner, Replicas, Session, Target, compile, round_weights, seat_predictors,
};
use crate::{Error, Result, ensure_config, json};

/// The settings that mean something without the Trainer's loop.
const SETTINGS: &[&str] = &[
    "rename_weights",
    "fresh_layers",
    "unused_weights",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.instance_timeout",
    "strategy",
    "weights",
    "trainer.seed",
    "trainer.threads",
    "trainer.tune_process",
    "trainer.precision",
    "trainer.half_activations",
    "trainer.tf32",
    "trainer.stochastic_rounding",
    "trainer.half_partials",
    "trainer.half_accumulators",
    "trainer.half_state",
    "trainer.loss_scale",
    "trainer.auto_loss_scaling",
    "trainer.gradient_clip_val",
    "trainer.gradient_clip_algorithm",
    "trainer.on_non_finite",
    "trainer.allow_unused_parameters",
    "trainer.check_forward",
];

/// A module wrapped in a strategy, to call on one *host batch* at a time.
///
/// A host batch has the rows of a whole call: D·G·R micro batches in training, and D·R in inference.
/// Each tensor that the batch [lists](Batch::tensors_mut) is cut into that many equal parts.
///
/// ```
/// use candle_lightning::prelude::*;
/// use candle_lightning::trainer::Wrapped;
///
/// fn train<M: LightningModule<Batch: Clone>>(hparams: &M::Config, batches: &[M::Batch]) -> Result<()> {
///     let mut model = Wrapped::<M>::new(hparams, SingleDevice::new().gradient_accumulation(4))?;
///     for batch in batches {
///         println!("{}", model.train(batch)?["loss"]);
///     }
///     model.model().export("weights.safetensors")
/// }
/// ```
pub struct Wrapped<M> {
    model: Model<M>,
    config: TrainerBuilder,
    optimizers: Optimizers,
    replicas: Replicas,
    /// They are made anew after training.
    predictors: Option<Seating>,
    pool: ThreadPool,
    training: Option<Training>,
    inference: Option<Box<dyn Executor>>,
    lr: Option<f64>,
}

struct Training {
    session: Session,
    learner: Learner,
    caller: Caller,
}

/// The micro batches of a host batch, as the course of a call.
struct HostBatch(std::vec::IntoIter<Box<dyn Batch>>);

impl Course for HostBatch {
    fn next_batch(&mut self) -> Result<Option<Box<dyn Batch>>> {
        Ok(self.0.next())
    }

    /// The user's loop has no epochs.
    fn has_more_data(&self) -> bool {
        true
    }

    fn ends_at_error(&self) -> bool {
        false
    }

    fn after_update(&mut self, _: &mut Session) -> Result<bool> {
        Ok(true)
    }
}

impl<M: LightningModule<Batch: Clone>> Wrapped<M> {
    /// Builds the module and the strategy's replicas.
    pub fn new(hparams: &M::Config, strategy: impl Strategy + 'static) -> Result<Self> {
        Self::with_settings(hparams, TrainerBuilder::default().strategy(strategy))
    }

    /// [`Self::new`] with a strategy, and perhaps weights, optimizers, a seed, threads, a precision or
    /// clipping. Settings that need the Trainer's loop are refused.
    pub fn with_settings(hparams: &M::Config, settings: TrainerBuilder) -> Result<Self> {
        refuse_idle_settings(&settings)?;
        ensure_config!(
            M::updates_per_rollout(hparams) == 1,
            "several updates on one rollout need the Trainer's loop, which repeats their batches"
        );
        settings.resources.clone().provide(|| Self::build(hparams, settings))
    }

    fn build(hparams: &M::Config, settings: TrainerBuilder) -> Result<Self> {
        let config = settle(
            settings
                .enable_checkpointing(false)
                .enable_model_summary(false)
                .enable_progress_bar(false),
        )?;
        let layout = Layout::resolve(&config)?;
        let seed = layout.draw_seed()?;
        let model = initial_model::<M>(&config, &layout, hparams, seed)?;
        let replicas = Replicas::for_evaluation(&config.trainer, &layout, &model, seed);
        let replicas = replicas.replicate::<M>(hparams)?;
        Ok(Self {
            predictors: None,
            replicas,
            optimizers: config.optimizers_for::<M>(hparams),
            pool: layout.new_thread_pool()?,
            config,
            model,
            training: None,
            inference: None,
            lr: None,
        })
    }

    /// Prepares to train on host batches of this size at most, unless that is done already, and returns
    /// the plan of a strategy that makes one. The weights stay as they are.
    pub fn compile(&mut self, largest: &M::Batch) -> Result<Option<&MemoryPlan>> {
        if self.training.is_none() {
            let batches = split(largest, self.batches_per_training_call())?;
            self.training = Some(self.start_training(&batches[0])?);
        }
        Ok(self.training.as_mut().and_then(|training| training.learner.executor().plan()))
    }

    /// Makes the D updates of one call. The outputs are `loss`, and any that the step adds.
    pub fn train(&mut self, host_batch: &M::Batch) -> Result<Outputs> {
        self.compile(host_batch)?;
        self.predictors = None;
        let layout = self.replicas.layout();
        let is_synthetic = layout.options.training.synthetic_data;
        let batches = micro_batches(host_batch, self.batches_per_training_call(), is_synthetic)?;
        let Training { session, learner, caller } =
            self.training.as_mut().expect("it has been compiled");
        session.run.rates.override_lr(self.lr);
        // An error may have cut the previous call short.
        session.run.progress.call_steps_left = 0;
        layout.enter(&self.pool, || {
            let result = caller.call(session, learner, &mut HostBatch(batches.into_iter()));
            // After an error, other processes would not answer.
            if result.is_ok() || layout.instances.count() == 1 {
                learner.publish_weights()?;
            }
            result
        })?;
        Ok(session.run.update.outputs.take().unwrap_or_default())
    }

    /// Runs `predict_step` on one call's batches. The outputs are `predictions`, and any that the step adds.
    pub fn infer(&mut self, host_batch: &M::Batch) -> Result<Outputs> {
        let layout = self.replicas.layout();
        let options = layout.options.inference;
        let batching = layout.inference_batching.over_instances(1);
        if self.inference.is_none() {
            let batches = split(host_batch, batching.batches_per_call())?;
            let run = Run::evaluating(&self.model.store, &layout.instances);
            self.inference = Some(self.start_executor(&run, Stage::Predict, &batches[0])?);
        }
        let batches =
            micro_batches(host_batch, batching.batches_per_call(), options.synthetic_data)?;
        let mut tasks = Vec::new();
        for (batch_idx, batch) in batches.into_iter().enumerate() {
            let place =
                Place { batch_idx, replica: batching.replica_of(batch_idx), ..Place::default() };
            let batch = self.replicas.deliver(batch, 0)?;
            tasks.push(self.replicas.evaluation_task(Stage::Predict, place, batch));
        }
        let predictors = match &mut self.predictors {
            Some(predictors) => predictors,
            none => none.insert(seat_predictors(&self.model.store, batching.replicas())?),
        };
        let executor = self.inference.as_mut().expect("it has been compiled");
        let predict = || predictors.run(&mut tasks.into_iter(), &mut |tasks| executor.run(tasks));
        let outcomes = layout.enter(&self.pool, predict)?;
        layout.check_faults()?;
        let mut outputs = OutputCollector::new(options.output_mode.unwrap_or(OutputMode::All));
        for mut outcome in outcomes {
            outputs.add(outcome.batch_idx / batching.replicas(), &mut outcome)?;
        }
        outputs.take()
    }

    /// Replaces the optimizers' rate from the next call on. Groups and schedules keep their proportions.
    pub fn set_lr(&mut self, lr: f64) -> Result<()> {
        ensure_config!(
            lr.is_finite() && lr >= 0.,
            "a learning rate must be a number from 0 up, got {lr}"
        );
        self.lr = Some(lr);
        Ok(())
    }

    /// What the last update logged, once there has been one.
    pub fn metrics(&self) -> Option<&Metrics> {
        self.training.as_ref().map(|training| training.session.run.metrics())
    }

    /// The model, with the weights as they are now.
    pub fn model(&self) -> &Model<M> {
        &self.model
    }

    /// Each process brings host batches of its own.
    fn batches_per_training_call(&self) -> usize {
        self.replicas.layout().batching.over_instances(1).batches_per_call()
    }

    fn start_training(&self, batch: &M::Batch) -> Result<Training> {
        let settings = &self.config.trainer;
        let layout = self.replicas.layout();
        let store = &self.model.store;
        let outline = Outline {
            global_batch_size: batch.size() * layout.batching.batches_per_update(),
            device_iterations: layout.batching.device_iterations(),
            steps_per_epoch: None,
            max_epochs: None,
            has_validation: false,
            has_given_weights: self.config.weights.is_some(),
            arithmetic: layout.arithmetic(),
        };
        let rates = Rates::new(&self.optimizers, &store.parameters(), outline.global_batch_size)?;
        let run = Run::training(store, &layout.instances, outline, rates, Progress::default());
        round_weights(&run, &self.replicas)?;
        let executor = self.start_executor(&run, Stage::Train, batch)?;
        let output_mode = layout.options.training.output_mode.unwrap_or(OutputMode::Final);
        Ok(Training {
            learner: Learner::new(settings, &run, &self.replicas, executor, batch.size().max(1))?,
            session: Session::new(&self.config, run, self.replicas.clone(), false)?,
            caller: Caller::new(settings, Some(output_mode)),
        })
    }

    fn start_executor(
        &self,
        run: &Run,
        stage: Stage,
        batch: &M::Batch,
    ) -> Result<Box<dyn Executor>> {
        let target = Target {
            stage,
            model: format!("{:?}", self.model),
            largest_batch: &|| Ok(Box::new(batch.clone())),
        };
        let start = || compile(&self.config, run, &self.replicas, target);
        Ok(self.replicas.layout().enter(&self.pool, start)?.executor)
    }
}

fn refuse_idle_settings(settings: &TrainerBuilder) -> Result<()> {
    let given = json::to_value(settings)?;
    let defaults = json::to_value(&TrainerBuilder::default())?;
    let defaults = json::leaves(&defaults);
    for setting in json::leaves(&given) {
        let (key, _) = &setting;
        ensure_config!(
            SETTINGS.iter().any(|used| key.starts_with(used)) || defaults.contains(&setting),
            "{key} has no effect without the Trainer's loop"
        );
    }
    Ok(())
}

/// Cuts each tensor of a host batch into this many equal `parts`.
fn split<B: Batch + Clone>(host_batch: &B, parts: usize) -> Result<Vec<B>> {
    let mut batches = vec![host_batch.clone(); parts];
    for (index, batch) in batches.iter_mut().enumerate() {
        let tensors = batch.tensors_mut();
        ensure_config!(
            parts == 1 || !tensors.is_empty(),
            "a host batch must list its tensors in `tensors_mut`, to be cut up"
        );
        for tensor in tensors {
            let rows = tensor.dims().first().copied().unwrap_or(0);
            if rows == 0 || !rows.is_multiple_of(parts) {
                return Err(Error::Data(format!(
                    "a tensor of {:?} does not divide into the {parts} micro batches of a call",
                    tensor.dims()
                )));
            }
            *tensor = tensor.narrow(0, index * (rows / parts), rows / parts)?;
        }
    }
    Ok(batches)
}

fn micro_batches<B: Batch + Clone>(
    host_batch: &B,
    parts: usize,
    is_synthetic: bool,
) -> Result<Vec<Box<dyn Batch>>> {
    let mut batches: Vec<Box<dyn Batch>> = Vec::new();
    for mut batch in split(host_batch, parts)? {
        if is_synthetic {
            fill_with_noise(&mut batch)?;
        }
        batches.push(Box::new(batch));
    }
    Ok(batches)
}
