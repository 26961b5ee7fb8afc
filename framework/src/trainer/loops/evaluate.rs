//! The loop of validation, testing and prediction.

use std::ops::Range;

use candle_core::Device;

use crate::data::loader::{Feed, Loader, Position};
use crate::metrics::Tally;
use crate::nn::internal::{BufferKind, Replicated};
use crate::run::{Hook, Period};
use crate::step::{Place, Stage};
use crate::strategy::{
    Chaining, Executor, Outcome, Runner, SharedBuffers, Task, chained_by_buffer, share_outcomes,
    share_predictions,
};
use crate::tensors::SavedBuffers;
use crate::trainer::report::predictions::Sink;
use crate::trainer::session::Session;
use crate::{Error, Result};

/// Signals wait for a round of batches, and all of them are in memory.
const MAX_ITERATIONS_IN_ROUND: usize = 256;

pub(super) fn start_feeds(loaders: &[Loader], seed: u64) -> Result<Vec<Feed>> {
    let mut feeds = Vec::new();
    for loader in loaders {
        let mut loader = loader.clone();
        loader.seed.get_or_insert(seed);
        feeds.push(Feed::start(&loader, Position::default(), 0)?);
    }
    Ok(feeds)
}

/// One pass of a stage over its loaders.
pub(super) struct Evaluation<'a> {
    session: &'a mut Session,
    executor: &'a mut dyn Executor,
    stage: Stage,
    hooks: StageHooks,
    buffers: SharedBuffers,
    chaining: Chaining,
}

struct StageHooks {
    /// For the progress bar.
    title: &'static str,
    start: Hook,
    epoch_start: Hook,
    batch_start: Hook,
    batch_end: Hook,
    epoch_end: Hook,
    end: Hook,
}

/// How far one loader has come.
struct LoaderPass<'a> {
    dataloader_idx: usize,
    feed: &'a mut Feed,
    /// The feed's epoch; it counts one for each pass.
    epoch: usize,
    /// What follows the names of its metrics.
    suffix: String,
    tally: Tally,
}

struct WithoutGradients<'a>(&'a mut dyn Executor);

impl Runner for WithoutGradients<'_> {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        self.0.run(tasks)
    }

    fn start_over(&mut self) {}
}

impl StageHooks {
    fn of(stage: Stage) -> Self {
        match stage {
            Stage::Train | Stage::Validate => Self {
                title: "Validating",
                start: Hook::on_validation_start,
                epoch_start: Hook::on_validation_epoch_start,
                batch_start: Hook::on_validation_batch_start,
                batch_end: Hook::on_validation_batch_end,
                epoch_end: Hook::on_validation_epoch_end,
                end: Hook::on_validation_end,
            },
            Stage::Test => Self {
                title: "Testing",
                start: Hook::on_test_start,
                epoch_start: Hook::on_test_epoch_start,
                batch_start: Hook::on_test_batch_start,
                batch_end: Hook::on_test_batch_end,
                epoch_end: Hook::on_test_epoch_end,
                end: Hook::on_test_end,
            },
            Stage::Predict => Self {
                title: "Predicting",
                start: Hook::on_predict_start,
                epoch_start: Hook::on_predict_epoch_start,
                batch_start: Hook::on_predict_batch_start,
                batch_end: Hook::on_predict_batch_end,
                epoch_end: Hook::on_predict_epoch_end,
                end: Hook::on_predict_end,
            },
        }
    }
}

impl<'a> Evaluation<'a> {
    pub fn new(session: &'a mut Session, executor: &'a mut dyn Executor, stage: Stage) -> Self {
        let buffers = SharedBuffers::in_evaluation(session.run.store());
        Self {
            session,
            executor,
            stage,
            hooks: StageHooks::of(stage),
            buffers,
            chaining: Chaining::Unknown,
        }
    }

    /// Runs the stage on every feed, and gives any predictions to the `sink`. A signal breaks it
    /// off, which leaves the feeds in mid-epoch and nothing logged; then it returns false.
    pub fn run(mut self, feeds: &mut [Feed], sink: Option<Sink>) -> Result<bool> {
        self.session.fire(self.hooks.start)?;
        self.session.fire(self.hooks.epoch_start)?;
        let own_buffers = self.session.adopt_first_buffers()?;
        let passes = self.run_loaders(feeds, sink);
        // The run may be saved after an error too.
        own_buffers.restore()?;
        let Some(passes) = passes? else { return Ok(false) };

        let run = &mut self.session.run;
        if run.is_sanity_checking() {
            // So a monitor that lacks its goal is refused before any training.
            for pass in &passes {
                run.logs.note_goals(&pass.tally);
            }
        } else {
            for pass in &passes {
                run.logs.publish(&pass.tally, Period::Epoch, &pass.suffix, &run.progress)?;
            }
            run.progress.count_validation(run.is_closing());
        }
        self.session.fire(self.hooks.epoch_end)?;
        self.session.fire_and_log(self.hooks.end)?;
        Ok(true)
    }

    /// Returns `None` if a signal has broken them off.
    fn run_loaders<'f>(
        &mut self,
        feeds: &'f mut [Feed],
        mut sink: Option<Sink>,
    ) -> Result<Option<Vec<LoaderPass<'f>>>> {
        let has_several = feeds.len() > 1;
        let mut passes = Vec::new();
        for (dataloader_idx, feed) in feeds.iter_mut().enumerate() {
            let suffix = if has_several {
                format!("/dataloader_idx_{dataloader_idx}")
            } else {
                String::new()
            };
            let epoch = feed.position().epoch;
            let mut pass =
                LoaderPass { dataloader_idx, feed, epoch, suffix, tally: Tally::default() };
            let is_complete = self.run_loader(&mut pass, &mut sink)?;
            self.session.layout().check_faults()?;
            self.session.run.logs.catch_up()?;
            if !is_complete {
                return Ok(None);
            }
            passes.push(pass);
        }
        Ok(Some(passes))
    }

    /// Returns false if a signal has broken it off.
    fn run_loader(&mut self, pass: &mut LoaderPass, sink: &mut Option<Sink>) -> Result<bool> {
        let batching = self.session.layout().inference_batching;
        let iterations = batching.device_iterations().min(MAX_ITERATIONS_IN_ROUND);
        let round = batching.all_replicas() * iterations;
        let mut done = 0;
        for first in (0..).step_by(round) {
            let own = [pass.feed.position().epoch == pass.epoch, self.session.signals.is_pending()];
            let [has_more_data, is_signalled] = self.session.run.instances().any(own)?;
            if !has_more_data {
                break;
            }
            if is_signalled {
                return Ok(false);
            }
            for outcome in self.run_round(pass, first..first + round)? {
                if let Some(sink) = sink {
                    // A whole dataset's predictions would fill a GPU.
                    sink(pass.dataloader_idx, outcome.predictions().to_device(&Device::Cpu)?)?;
                }
                self.log_batch(&outcome, pass)?;
                if !outcome.is_remote {
                    self.session.fire(self.hooks.batch_end)?;
                }
                done += 1;
            }
            self.session.bar.show_evaluation(self.hooks.title, done, pass.feed.loader().len());
        }
        if done == 0 {
            return Err(Error::Data(format!("the data for {} is empty", self.stage.method())));
        }
        Ok(true)
    }

    /// Runs this process's share of the batches with these `numbers`, and returns everyone's outcomes.
    fn run_round(&mut self, pass: &mut LoaderPass, numbers: Range<usize>) -> Result<Vec<Outcome>> {
        let own = self.load_round(pass, numbers).and_then(|tasks| self.run_tasks(tasks));
        let session = &mut *self.session;
        let mut outcomes = session.fail_together(own)?;
        session.profiler.add_steps(&outcomes, false);
        let instances = session.run.instances();
        if instances.count() > 1 {
            session.profiler.time("exchange", || share_outcomes(instances, &mut outcomes))?;
            if self.stage == Stage::Predict {
                share_predictions(instances, &mut outcomes)?;
            }
        }
        Ok(outcomes)
    }

    fn load_round(&mut self, pass: &mut LoaderPass, numbers: Range<usize>) -> Result<Vec<Task>> {
        let session = &mut *self.session;
        let batching = session.layout().inference_batching;
        let rank = session.run.instances().rank();
        let mut tasks = Vec::new();
        for batch_idx in numbers.filter(|&number| batching.rank_of(number) == rank) {
            let loaded = session.profiler.time("data wait", || pass.feed.next_in(pass.epoch))?;
            let Some(batch) = loaded else { break };
            session.fire(self.hooks.batch_start)?;
            let place = Place {
                epoch: session.run.current_epoch(),
                global_step: session.run.global_step(),
                batch_idx,
                dataloader_idx: pass.dataloader_idx,
                replica: batching.replica_of(batch_idx),
                ..Place::default()
            };
            let batch = session.replicas.deliver(batch, 0)?;
            tasks.push(session.replicas.evaluation_task(self.stage, place, batch));
        }
        Ok(tasks)
    }

    fn run_tasks(&mut self, tasks: Vec<Task>) -> Result<Vec<Outcome>> {
        let run = &self.session.run;
        let spans_processes = run.instances().count() > 1;
        let must_stay =
            spans_processes.then(|| Replicated(run.store()).buffers_of_kind(0, BufferKind::Shared));
        let must_stay = SavedBuffers::of(must_stay.unwrap_or_default())?;
        let outcomes = if tasks.len() > 1 {
            self.run_at_once(tasks)
        } else {
            self.executor.run(&mut tasks.into_iter())
        }?;
        match must_stay.find_changed(|_| true)? {
            Some(name) => Err(chained_by_buffer(name)),
            None => Ok(outcomes),
        }
    }

    fn run_at_once(&mut self, tasks: Vec<Task>) -> Result<Vec<Outcome>> {
        let mut tasks = tasks.into_iter();
        let mut runner = WithoutGradients(self.executor);
        let mut outcomes = Vec::new();
        if self.chaining == Chaining::Unknown && !self.buffers.is_empty() {
            outcomes =
                self.buffers.run(&mut self.chaining, &mut tasks.by_ref().take(1), &mut runner)?;
            if self.chaining == Chaining::Unknown {
                self.chaining = Chaining::NotSoFar;
            }
        }
        outcomes.extend(self.buffers.run(&mut self.chaining, &mut tasks, &mut runner)?);
        let deferred = outcomes
            .iter_mut()
            .flat_map(|outcome| std::mem::take(&mut outcome.statistics.deferred));
        self.buffers.take_in(deferred)?;
        Ok(outcomes)
    }

    fn log_batch(&mut self, outcome: &Outcome, pass: &mut LoaderPass) -> Result<()> {
        let run = &mut self.session.run;
        if !run.is_fitting() {
            run.progress.samples += outcome.samples;
        }
        for (name, media) in &outcome.media {
            run.log_media(name, media)?;
        }
        let mut on_step = Tally::default();
        for (name, entry) in &outcome.logs {
            pass.tally.add(name, entry)?;
            if entry.on_step {
                on_step.add(name, entry)?;
            }
        }
        if !on_step.0.is_empty() && !run.is_sanity_checking() {
            run.logs.publish(&on_step, Period::Step, &pass.suffix, &run.progress)?;
            run.logs.write_row_at(run.progress.eval_batches, run.progress.epoch)?;
            run.progress.eval_batches += 1;
        }
        Ok(())
    }
}
