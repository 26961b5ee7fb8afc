//! A loop of the user's own, as in PopTorch.

use serde_json::Value;

use super::builder::TrainerBuilder;
use super::compile::Target;
use super::run::{Activity, Run};
use super::session::{Replicas, Session};
use super::update::Learner;
use super::{Trainer, start};
use crate::data::Batch;
use crate::metrics::Metrics;
use crate::module::Stage;
use crate::nn::parallel::ThreadPool;
use crate::optim::Optimizers;
use crate::step::Place;
use crate::strategy::{Batching, Collector, MemoryPlan, OutputMode, Outputs, Strategy};
use crate::{Error, LightningModule, Model, Result, ensure_config, json};

/// The settings that mean something without the Trainer's loop.
const SETTINGS: [&str; 23] = [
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
    trainer: Trainer,
    optimizers: Optimizers,
    replicas: Replicas,
    pool: ThreadPool,
    training: Option<(Session, Learner)>,
    inference: Option<Session>,
    lr: Option<f64>,
}

impl<M: LightningModule<Batch: Clone>> Wrapped<M> {
    /// Builds the module for each of the strategy's replicas.
    pub fn new(hparams: &M::Config, strategy: impl Strategy + 'static) -> Result<Self> {
        Self::with_settings(hparams, Trainer::builder().strategy(strategy))
    }

    /// [`Self::new`] with a strategy, and perhaps weights, optimizers, a seed, threads, a precision or
    /// clipping. Settings that need the Trainer's loop are refused.
    pub fn with_settings(hparams: &M::Config, settings: TrainerBuilder) -> Result<Self> {
        let (given, defaults) = (json::to_value(&settings)?, json::to_value(&Trainer::builder())?);
        let defaults: Vec<(String, &Value)> = json::leaves(&defaults);
        for setting in json::leaves(&given) {
            let is_used = SETTINGS.iter().any(|key| setting.0.starts_with(key));
            ensure_config!(
                is_used || defaults.contains(&setting),
                "{} has no effect without the Trainer's loop",
                setting.0
            );
        }
        let trainer = settings
            .enable_checkpointing(false)
            .enable_model_summary(false)
            .enable_progress_bar(false)
            .build()?;
        let seed = trainer.draw_seed()?;
        let model = trainer.initial_model::<M>(hparams, seed)?;
        Ok(Self {
            replicas: Replicas::build(&trainer.config, &model, Some(hparams), seed)?,
            optimizers: trainer
                .config
                .optimizers
                .clone()
                .unwrap_or_else(|| M::configure_optimizers(hparams)),
            pool: trainer.thread_pool()?,
            trainer,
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
            let batches =
                split(largest, self.trainer.config.strategy.batching()?.batches_per_call())?;
            let run = start::training_run(
                &self.trainer.config,
                &self.model.store,
                (&self.optimizers, &self.replicas),
                batches[0].size(),
            )?;
            self.replicas.numerics.weights.map_or(Ok(()), |format| run.round_weights(format))?;
            let session = self.start(run, Stage::Train, &batches[0])?;
            let mode = session.options.training.output_mode.unwrap_or(OutputMode::Final);
            let learner = Learner::new(
                &self.trainer.config.trainer,
                &session,
                batches[0].size().max(1),
                Some(mode),
            )?;
            self.training = Some((session, learner));
        }
        Ok(self.training.as_ref().and_then(|(session, _)| session.executor.plan()))
    }

    fn start(&self, run: Run, stage: Stage, batch: &M::Batch) -> Result<Session> {
        let target = Target {
            stage,
            model: format!("{:?}", self.model),
            largest_batch: &|| Ok(Box::new(batch.clone())),
        };
        self.trainer.on_threads(&self.pool, || {
            Session::new(&self.trainer.config, run, self.replicas.clone(), target)
        })
    }

    /// Makes the D updates of one call. The outputs are `loss`, and any that the step adds.
    pub fn train(&mut self, host_batch: &M::Batch) -> Result<Outputs> {
        self.compile(host_batch)?;
        let (session, learner) = self.training.as_mut().expect("it has been compiled");
        let mut batches = micro_batches(
            host_batch,
            session.batching.batches_per_call() / session.batching.instances,
            session.options.training.synthetic_data,
        )?;
        session.run.updaters.iter_mut().for_each(|updater| updater.set_lr(self.lr));
        session.run.progress.call_steps_left = 0;
        let result = self.trainer.on_threads(&self.pool, || {
            for _ in 0..session.batching.device_iterations {
                learner.update(session, &mut || Ok(batches.next()))?;
                session.conclude_update()?;
            }
            Ok(())
        });
        let outputs = learner.outputs.as_mut().map_or(Ok(Outputs::default()), Collector::take);
        result.and(outputs)
    }

    /// Runs `predict_step` on one call's batches. The outputs are `predictions`, and any that the step adds.
    pub fn infer(&mut self, host_batch: &M::Batch) -> Result<Outputs> {
        let batching = Batching { instances: 1, ..self.trainer.config.inference_batching()? };
        if self.inference.is_none() {
            let run = Run::new(Activity::Evaluating, &self.model.store);
            self.inference = Some(self.start(
                run,
                Stage::Predict,
                &split(host_batch, batching.batches_per_call())?[0],
            )?);
        }
        let Session { run, replicas, executor, options, .. } =
            self.inference.as_mut().expect("it has been compiled");
        let batches = micro_batches(
            host_batch,
            batching.batches_per_call(),
            options.inference.synthetic_data,
        )?;
        let batches =
            batches.map(|batch| replicas.deliver(batch, 0)).collect::<Result<Vec<_>>>()?;
        let mut tasks = batches.into_iter().enumerate().map(|(batch_idx, batch)| {
            let place =
                Place { batch_idx, replica: batch_idx % batching.replicas, ..Place::default() };
            replicas.task(run, Stage::Predict, (place, 0), batch)
        });
        let mut outputs = Collector::new(options.inference.output_mode.unwrap_or(OutputMode::All));
        for (index, mut outcome) in self
            .trainer
            .on_threads(&self.pool, || executor.run(&mut tasks))?
            .into_iter()
            .enumerate()
        {
            outputs.add(index / batching.replicas, &mut outcome)?;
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
        self.training.as_ref().map(|(session, _)| session.run.metrics())
    }

    /// The model, with the weights as they are now.
    pub fn model(&self) -> &Model<M> {
        &self.model
    }
}

fn split<B: Batch + Clone>(host_batch: &B, parts: usize) -> Result<Vec<B>> {
    let part = |index: usize| {
        let mut part = host_batch.clone();
        let tensors = part.tensors_mut();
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
        Ok(part)
    };
    (0..parts).map(part).collect()
}

fn micro_batches<B: Batch + Clone>(
    host_batch: &B,
    parts: usize,
    is_synthetic: bool,
) -> Result<impl Iterator<Item = Box<dyn Batch>> + use<B>> {
    let mut batches = split(host_batch, parts)?;
    if is_synthetic {
        batches.iter_mut().try_for_each(|batch| crate::data::fill_with_noise(batch))?;
    }
    Ok(batches.into_iter().map(|batch| Box::new(batch) as _))
}
