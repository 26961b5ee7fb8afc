//! What every kind of run has: the model at work, its callbacks, and the reporting.

use std::ops::Range;
use std::sync::Arc;

use candle_core::Device;
use serde_json::Value;

use super::bar::Bar;
use super::builder::TrainerBuilder;
use super::compile::{self, Target};
use super::folder::RunFolder;
use super::numerics::Numerics;
use super::profiler::{self, Profiler};
use super::run::Run;
use super::signals::Signals;
use crate::data::Batch;
use crate::error::catch;
use crate::hooks::Hook;
use crate::loggers::RunInfo;
use crate::module::{AnyModule, Stage};
use crate::nn::Rng;
use crate::nn::context::Checks;
use crate::step::Place;
use crate::strategy::{Batching, Executor, Instances, Options, Task};
use crate::{Callback, Error, LightningModule, Model, Result, console};

pub(super) struct Session {
    pub run: Run,
    pub replicas: Replicas,
    /// Monitors come last.
    pub callbacks: Vec<Box<dyn Callback>>,
    pub executor: Box<dyn Executor>,
    pub batching: Batching,
    pub inference_batching: Batching,
    pub options: Options,
    pub bar: Bar,
    pub profiler: Profiler,
    pub signals: Signals,
}

/// The module, built for each replica, and how it computes.
#[derive(Clone)]
pub(super) struct Replicas {
    pub modules: Vec<Arc<dyn AnyModule>>,
    pub seed: u64,
    inference_seed: u64,
    inference_replicas: usize,
    pub numerics: Numerics,
    pub instances: Instances,
    /// For each module.
    devices: Vec<Device>,
    checks_forward: bool,
    is_profiled: bool,
}

impl Replicas {
    /// Only training needs more modules than `model`'s, and so the `hparams` to build them.
    pub fn build<M: LightningModule>(
        config: &TrainerBuilder,
        model: &Model<M>,
        hparams: Option<&M::Config>,
        seed: u64,
    ) -> Result<Self> {
        let (instances, mut devices) = (config.instances()?, vec![model.store.device().clone()]);
        let mut modules = vec![model.module.clone() as Arc<dyn AnyModule>];
        if let Some(hparams) = hparams {
            for replica in 1..config.batching()?.replicas {
                let (new, device) =
                    (|vb| catch(|| M::new(hparams, vb)), config.device(&instances, replica)?);
                modules.push(Arc::new(if config.has_own_parameters()? {
                    model.store.build_unshared(&device, new)
                } else {
                    model.store.build(new)
                }?));
                devices.push(device);
            }
        }
        let inference_seed = config.strategy.options().inference.seed.unwrap_or(seed);
        Ok(Self {
            modules,
            seed,
            inference_seed,
            inference_replicas: config.inference_batching()?.replicas,
            numerics: Numerics::new(config)?,
            instances,
            devices,
            checks_forward: config.trainer.check_forward,
            is_profiled: config.trainer.profiler,
        })
    }

    /// Moves a batch to the device of a replica of this process.
    pub fn deliver(&self, mut batch: Box<dyn Batch>, replica: usize) -> Result<Arc<dyn Batch>> {
        let device = &self.devices[replica];
        if !device.is_cpu() {
            batch
                .tensors_mut()
                .into_iter()
                .try_for_each(|tensor| tensor.to_device(device).map(|moved| *tensor = moved))?;
        }
        Ok(batch.into())
    }

    /// Those of the micro batches with these `numbers` that are this instance's, with their replicas
    /// counted over all instances.
    pub fn own_batches(
        &self,
        numbers: Range<usize>,
        replicas_each: usize,
    ) -> impl Iterator<Item = (usize, usize)> + use<> {
        let (rank, all) = (self.instances.rank(), replicas_each * self.instances.count());
        numbers
            .map(move |number| (number, number % all))
            .filter(move |(_, replica)| replica / replicas_each == rank)
    }

    /// `position` is the micro batch's within its update. Evaluation uses the first replica's
    /// module everywhere, so that it sees one set of buffers.
    pub fn task(
        &self,
        run: &Run,
        stage: Stage,
        (place, position): (Place, usize),
        batch: Arc<dyn Batch>,
    ) -> Task {
        let replica = place.replica
            % if stage == Stage::Train { self.modules.len() } else { self.inference_replicas };
        let (module, seed, purpose, key) = match stage {
            Stage::Train => (
                replica,
                self.seed,
                "train",
                [place.global_step, position | place.optimizer_idx << 32],
            ),
            _ => (0, self.inference_seed, "evaluate", [place.dataloader_idx, place.batch_idx]),
        };
        let rng = |purpose| Rng::keyed(seed, purpose, key.map(|part| part as u64));
        let (module, precision) =
            (self.modules[module].clone(), self.numerics.precision(|| rng("round")));
        let is_training = stage == Stage::Train;
        let is_replicas_first = position < self.modules.len() * self.instances.count();
        let checks = match self.checks_forward {
            true if is_training && place.global_step == 0 && is_replicas_first => Checks::Values,
            true => Checks::Layouts,
            false => Checks::None,
        };
        Task {
            checks,
            is_profiled: self.is_profiled && is_training && profiler::times_ops(place.global_step),
            module,
            store: run.store.clone(),
            batch,
            stage,
            place,
            replica,
            rng: rng(purpose),
            precision,
            scheduler: None,
        }
    }
}

impl Session {
    pub fn new(
        config: &TrainerBuilder,
        mut run: Run,
        replicas: Replicas,
        target: Target,
    ) -> Result<Self> {
        run.instances = replicas.instances.clone();
        Ok(Self {
            callbacks: config.run_callbacks()?,
            executor: compile::start(config, &mut run, &replicas, target)?,
            inference_batching: config.inference_batching()?,
            options: config.strategy.options(),
            batching: config.batching()?,
            bar: Bar::new(config.trainer.enable_progress_bar && replicas.instances.is_first()),
            profiler: Profiler::new(config.trainer.profiler),
            run,
            replicas,
            signals: Signals::default(),
        })
    }

    /// Records the configuration in `folder` and opens the loggers there, at these `positions`.
    pub fn open_logs(
        &mut self,
        config: &TrainerBuilder,
        (folder, resolved): (RunFolder, &Value),
        positions: &std::collections::BTreeMap<String, Value>,
    ) -> Result<()> {
        folder.record(resolved)?;
        let global_step = self.run.progress.global_step;
        let info = RunInfo {
            dir: &folder.dir,
            id: &folder.run.id,
            config: resolved,
            global_step,
            resumed: None,
        };
        self.run.logs.open(&config.trainer.loggers, info, positions)?;
        self.run.folder = Some(folder);
        Ok(())
    }

    /// Calls a hook on the ordinary callbacks, the module and the monitors, in that order.
    pub fn fire(&mut self, hook: Hook) -> Result<()> {
        let Self { run, callbacks, replicas, profiler, .. } = self;
        let first_monitor = callbacks.partition_point(|callback| !callback.is_monitor());
        let (ordinary, monitors) = callbacks.split_at_mut(first_monitor);
        let call_all = || {
            ordinary
                .iter_mut()
                .try_for_each(|callback| hook.call_callback(&mut **callback, run))?;
            run.was_hook_default = false;
            replicas.modules[0].hook(hook, run)?;
            *run.may_have_changed_weights.get_mut() |= !run.was_hook_default;
            monitors.iter_mut().try_for_each(|callback| hook.call_callback(&mut **callback, run))
        };
        profiler.time("hooks", || catch(call_all))
    }

    /// [`Self::fire`] outside an update, where what hooks log makes a row of its own.
    pub fn fire_and_log(&mut self, hook: Hook) -> Result<()> {
        self.fire(hook)?;
        self.run.logs.write_row(&self.run.progress)
    }

    /// Runs the last hooks and closes the logs. The first error is the one returned.
    pub fn finish<T>(&mut self, result: Result<T>) -> Result<T> {
        let exit_code = result.as_ref().err().map_or(0, Error::exit_code);
        let endings = [
            if result.is_err() { self.fire(Hook::on_exception) } else { Ok(()) },
            self.fire(Hook::teardown),
            self.run.logs.close(exit_code),
            self.profiler.report(self.run.log_dir()),
        ];
        self.bar = Bar::new(false);
        endings.into_iter().fold(result, |result, ending| match (result, ending) {
            (Ok(_), Err(error)) => Err(error),
            (result, ending) => {
                ending.unwrap_or_else(console::warn);
                result
            }
        })
    }
}
