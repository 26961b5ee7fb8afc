//! What every kind of run has: the model at work, its callbacks, and the reporting.

use std::sync::Arc;

use serde_json::Value;

use super::bar::Bar;
use super::builder::TrainerBuilder;
use super::folder::RunFolder;
use super::profiler::Profiler;
use super::run::Run;
use super::signals::Signals;
use crate::data::Batch;
use crate::error::catch;
use crate::hooks::Hook;
use crate::loggers::RunInfo;
use crate::module::{AnyModule, Stage};
use crate::nn::Rng;
use crate::step::Place;
use crate::strategy::{Batching, Executor, Task};
use crate::{Callback, Error, Result, console};

pub(super) struct Session {
    pub run: Run,
    pub replicas: Replicas,
    /// Monitors come last.
    pub callbacks: Vec<Box<dyn Callback>>,
    pub executor: Box<dyn Executor>,
    pub batching: Batching,
    pub bar: Bar,
    pub profiler: Profiler,
    pub signals: Signals,
}

/// The module, built for each replica, and the seed of its randomness.
pub(super) struct Replicas {
    pub modules: Vec<Arc<dyn AnyModule>>,
    pub seed: u64,
}

impl Replicas {
    /// `position` is the micro batch's within its update. Evaluation uses the first replica's
    /// module everywhere, so that it sees one set of buffers.
    pub fn task(
        &self,
        run: &Run,
        stage: Stage,
        (place, position): (Place, usize),
        batch: Arc<dyn Batch>,
    ) -> Task {
        let (module, purpose, key) = match stage {
            Stage::Train => {
                (place.replica, "train", [place.global_step, position | place.optimizer_idx << 32])
            }
            _ => (0, "evaluate", [place.dataloader_idx, place.batch_idx]),
        };
        let (module, rng) = (
            self.modules[module].clone(),
            Rng::keyed(self.seed, purpose, key.map(|part| part as u64)),
        );
        Task { module, store: run.store.clone(), batch, stage, place, rng, expected_weight: 1. }
    }
}

impl Session {
    pub fn new(
        config: &TrainerBuilder,
        run: Run,
        replicas: Replicas,
        signals: Signals,
    ) -> Result<Self> {
        Ok(Self {
            callbacks: config.run_callbacks()?,
            executor: config.strategy.start(&run.parameters)?,
            batching: config.strategy.batching()?,
            bar: Bar::new(config.trainer.enable_progress_bar),
            profiler: Profiler::new(config.trainer.profiler),
            run,
            replicas,
            signals,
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
            replicas.modules[0].hook(hook, run)?;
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
