//! What every kind of run has at work: its replicas, its callbacks and its reporting.

mod callbacks;
mod compile;
mod learner;
mod predictors;
mod replicas;
pub(super) mod signals;
mod twin;

use callbacks::Callbacks;
pub(super) use compile::{Target, compile};
pub(super) use learner::{Learner, round_weights};
pub(super) use predictors::seat_predictors;
pub(super) use replicas::Replicas;
use serde_json::Value;
use signals::Signals;

use super::config::{Layout, TrainerBuilder};
use super::report::{Bar, Profiler, Report};
use crate::callbacks::best_checkpoint;
use crate::loggers::{Logger, RunInfo};
use crate::nn::context;
use crate::run::{Hook, LogPositions, Run, RunFolder};
use crate::strategy::{is_of_one_batch, word_of_failure};
use crate::tensors::{SavedBuffers, set_all, values_of};
use crate::{Error, Result, console};

pub(super) struct Session {
    pub run: Run,
    pub replicas: Replicas,
    pub callbacks: Callbacks,
    pub bar: Bar,
    pub profiler: Profiler,
    pub signals: Signals,
    /// Whether all processes know of the error that ends the run, so that they can still save together.
    pub has_common_failure: bool,
}

impl Session {
    /// It hears no signals, and saves checkpoints only if it `may_save` and is the first rank.
    pub fn new(
        config: &TrainerBuilder,
        mut run: Run,
        replicas: Replicas,
        may_save: bool,
    ) -> Result<Self> {
        let is_first = run.instances().is_first();
        run.clock.restart();
        Ok(Self {
            run,
            replicas,
            callbacks: Callbacks::new(config, may_save && is_first)?,
            bar: Bar::new(config.trainer.enable_progress_bar && is_first),
            profiler: Profiler::new(config.trainer.profiler),
            signals: Signals::default(),
            has_common_failure: false,
        })
    }

    pub fn layout(&self) -> &Layout {
        self.replicas.layout()
    }

    /// Records the run's `config` in `folder`, and opens the loggers there at these `positions`.
    pub fn open_logs(
        &mut self,
        loggers: &[Box<dyn Logger>],
        folder: RunFolder,
        config: &Value,
        positions: &LogPositions,
    ) -> Result<()> {
        folder.record(config)?;
        let info = RunInfo {
            dir: folder.dir(),
            id: &folder.run().id,
            config,
            global_step: self.run.global_step(),
            resumed: None,
        };
        self.run.logs.open(loggers, info, positions)?;
        self.run.set_folder(folder);
        Ok(())
    }

    /// Whether the run may save checkpoints. Of several processes only the first knows, but all take part.
    pub fn may_save(&self) -> bool {
        self.run.instances().count() > 1 || self.callbacks.saves()
    }

    /// If bad data or a failed step has spoilt the `result` of any process, all of them get an error.
    pub fn fail_together<T>(&mut self, result: Result<T>) -> Result<T> {
        let instances = self.run.instances();
        let failure = result.as_ref().err();
        let is_fatal =
            failure.is_some_and(|error| !is_of_one_batch(error) || self.callbacks.has_failed());
        if instances.count() == 1 || is_fatal || instances.any([failure.is_some()])? == [false] {
            return result;
        }
        let own = failure.map(|error| word_of_failure(instances, error));
        let first = instances.gather(own)?.into_iter().flatten().next();
        self.has_common_failure = true;
        result.and(Err(Error::Data(first.unwrap_or_default())))
    }

    /// Calls a hook on the callbacks and the module. Those of an evaluation record no gradients.
    pub fn fire(&mut self, hook: Hook) -> Result<()> {
        let mut call = || self.callbacks.call(hook, &self.replicas, &mut self.run);
        self.profiler
            .time("hooks", || if hook.is_of_evaluation() { context::no_grad(call) } else { call() })
    }

    /// [`Self::fire`] outside an update, where what hooks log makes a row of its own.
    pub fn fire_and_log(&mut self, hook: Hook) -> Result<()> {
        self.fire(hook)?;
        self.run.logs.write_row(&self.run.progress)
    }

    /// Gives the model, in every process, the buffers of the job's first replica. Returns those it had.
    pub fn adopt_first_buffers(&self) -> Result<SavedBuffers> {
        let instances = self.run.instances();
        let store = self.run.store();
        let first = instances.tensors_from_first(values_of(store.buffers(0)))?;
        if instances.is_first() {
            return Ok(SavedBuffers::default());
        }
        let own = SavedBuffers::copy(store, 0..1)?;
        set_all(store.buffers(0), &first)?;
        Ok(own)
    }

    /// Runs the last hooks and closes the logs. The first error is returned, and the others are warnings.
    pub fn finish(&mut self, mut result: Result<()>) -> Result<()> {
        let exit_code = result.as_ref().err().map_or(0, Error::exit_code);
        let endings = [
            if result.is_err() { self.fire(Hook::on_exception) } else { Ok(()) },
            self.fire(Hook::teardown),
            self.run.logs.close(exit_code),
            self.profiler.report(self.run.log_dir()),
        ];
        self.bar = Bar::new(false);
        for error in endings.into_iter().filter_map(Result::err) {
            match result {
                Ok(()) => result = Err(error),
                Err(_) => console::warn(error),
            }
        }
        result
    }

    /// `first_sample` is the number of samples before this process began.
    pub fn report(&self, first_sample: usize) -> Report {
        let best = best_checkpoint(self.callbacks.all());
        Report::of(&self.run, self.run.samples() - first_sample, best)
    }
}
