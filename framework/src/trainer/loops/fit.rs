//! The training loop.

use std::time::Instant;

use super::evaluate::{Evaluation, start_feeds};
use super::update::{Caller, Course};
use super::votes::Votes;
use crate::checkpoint::Archive;
use crate::data::Batch;
use crate::data::loader::{Feed, Loader, Position};
use crate::nn::context;
use crate::progress::{Phase, Progress};
use crate::run::{Activity, Hook};
use crate::step::{Place, Stage};
use crate::strategy::is_of_one_batch;
use crate::trainer::config::{Plan, Settings};
use crate::trainer::persist::{Continuity, Saver, Writing};
use crate::trainer::report::{Finish, Report};
use crate::trainer::session::{Learner, Session, round_weights, signals};
use crate::{Error, Result, console};

pub(super) struct Fit<'a> {
    pub settings: &'a Settings,
    pub plan: Plan,
    pub session: Session,
    pub learner: Learner,
    pub caller: Caller,
    pub saver: Saver,
    pub train: TrainingData,
    pub validation: ValidationData,
}

pub(super) struct TrainingData {
    feed: Feed,
    /// The batch that was taken to see whether the epoch has any.
    first: Option<Box<dyn Batch>>,
    /// The latest epoch that is known to have data. From then on each update tells if more follows.
    checked_epoch: Option<usize>,
}

pub(super) struct ValidationData {
    loaders: Vec<Loader>,
    /// They are started when first needed, and keep their workers from one validation to the next.
    feeds: Vec<Feed>,
    last_ended: Instant,
}

/// The course of a call within `fit`.
struct FitCourse<'a> {
    plan: &'a Plan,
    train: &'a mut TrainingData,
    epoch: usize,
    last_validated: Instant,
    /// Those after the latest update.
    votes: Option<Votes>,
}

impl TrainingData {
    /// Starts to load where `progress` stands, `burst` batches at a time.
    pub fn start(loader: &Loader, progress: &Progress, burst: usize) -> Result<Self> {
        let epoch = progress.epoch;
        let position = match progress.phase {
            Phase::NotStarted | Phase::Training => Position { epoch, batch: progress.batches },
            Phase::Exhausted | Phase::Ended => Position { epoch: epoch + 1, batch: 0 },
        };
        Ok(Self { feed: Feed::start(loader, position, burst)?, first: None, checked_epoch: None })
    }
}

impl ValidationData {
    pub fn new(loaders: Vec<Loader>) -> Self {
        Self { loaders, feeds: Vec::new(), last_ended: Instant::now() }
    }
}

impl Course for FitCourse<'_> {
    fn next_batch(&mut self) -> Result<Option<Box<dyn Batch>>> {
        match self.train.first.take() {
            Some(first) => Ok(Some(first)),
            None => self.train.feed.next_in(self.epoch),
        }
    }

    fn has_more_data(&self) -> bool {
        self.train.feed.position().epoch == self.epoch
    }

    fn ends_at_error(&self) -> bool {
        true
    }

    fn after_update(&mut self, session: &mut Session) -> Result<bool> {
        let is_time = self.plan.is_time_to_validate(&session.run.progress, self.last_validated);
        let votes = self.votes.insert(vote(self.plan, session, is_time)?);
        let progress = &mut session.run.progress;
        progress.is_validation_due =
            votes.is_time_to_validate || self.plan.validates_after(progress);
        let is_needed_outside = progress.is_validation_due
            || progress.phase == Phase::Exhausted
            || votes.has_signal()
            || votes.has_file_changes;
        Ok(!is_needed_outside && !self.plan.is_done(&session.run))
    }
}

fn vote(plan: &Plan, session: &mut Session, is_time_to_validate: bool) -> Result<Votes> {
    session.run.writer.check()?;
    if plan.max_time.is_some_and(|limit| session.run.elapsed() >= limit) {
        session.run.stop();
    }
    Votes::take(session, is_time_to_validate)
}

impl Fit<'_> {
    /// Trains to the end, from the checkpoint that is `resumed` if there is one.
    pub fn run(mut self, resumed: Option<(Archive, Continuity)>) -> Result<Report> {
        let first_sample = self.session.run.samples();
        let first_step = self.session.run.global_step();
        let result = self.start(resumed).and_then(|()| self.train_and_close());
        if let Err(error) = &result
            && self.session.run.global_step() > first_step
            && self.has_whole_state_after(error)
            && let Err(failure) = self.save_before_exit()
        {
            console::warn(failure);
        }
        // Only a run that has failed can have changes pending, and its last hooks should find the files.
        if let Err(failure) = self.session.run.writer.wait() {
            console::warn(failure);
        }
        let result = self.session.finish(result);
        if self.session.has_common_failure {
            // The first process to fail ends the others, so all wait until the files are written.
            self.session.run.instances().barrier()?;
        }
        result?;
        let last_model_path = self.saver.newest().map(Into::into);
        Ok(Report { last_model_path, ..self.session.report(first_sample) })
    }

    /// Bad data or a failed step leaves the run as it was after its last update. Other errors may not:
    /// a hook may have done half of its work, and a run that diverges should not displace its checkpoints.
    fn has_whole_state_after(&self, error: &Error) -> bool {
        let is_alone = self.session.run.instances().count() == 1;
        is_of_one_batch(error)
            && (is_alone || self.session.has_common_failure)
            && self.session.may_save()
            && !self.session.callbacks.has_failed()
            && !self.caller.has_torn_update()
    }

    fn save_before_exit(&mut self) -> Result<()> {
        let Session { run, callbacks, .. } = &mut self.session;
        run.logs.discard_row();
        callbacks.save_before_exit(run)?;
        self.save_requested(Writing::Now)?;
        if let Some(path) = self.saver.newest() {
            console::info(format_args!("Saved {path:?}, with the last whole update"));
        }
        Ok(())
    }

    fn start(&mut self, resumed: Option<(Archive, Continuity)>) -> Result<()> {
        self.session.fire(Hook::setup)?;
        self.session.fire(Hook::on_fit_start)?;
        // Monitors learn their goals there. A file without a record of its data is of a release that did not ask for those.
        if resumed.as_ref().is_none_or(|(saved, _)| saved.header.data.is_null()) {
            self.check_sanity()?;
        }
        if let Some(saved) = resumed {
            self.saver.restore(&mut self.session, &mut self.learner, saved)?;
        }
        let Session { run, replicas, bar, .. } = &mut self.session;
        if run.global_step() == 0 {
            round_weights(run, replicas)?;
        }
        run.clock.restart();
        bar.start(run, Finish { step: self.plan.total_steps, time: self.plan.max_time });
        self.session.fire_and_log(Hook::on_train_start)?;
        self.heed_requests()
    }

    /// The progress alone says what comes next, so a resumed run takes the same path.
    fn train_and_close(&mut self) -> Result<()> {
        loop {
            let progress = &self.session.run.progress;
            match progress.phase {
                _ if progress.is_validation_due => self.validate()?,
                Phase::Exhausted => self.end_epoch()?,
                _ if self.plan.is_done(&self.session.run) => break,
                Phase::NotStarted | Phase::Ended => self.start_epoch()?,
                Phase::Training => self.make_call()?,
            }
        }
        self.close()?;
        self.session.fire_and_log(Hook::on_fit_end)
    }

    fn check_sanity(&mut self) -> Result<()> {
        let batches = self.settings.num_sanity_val_steps.or_max();
        if batches == 0 || self.validation.loaders.is_empty() || self.settings.is_trial() {
            return Ok(());
        }
        let mut loaders = self.validation.loaders.clone();
        for loader in &mut loaders {
            loader.limit = loader.limit.min(batches);
        }
        let mut feeds = start_feeds(&loaders, self.session.replicas.seed())?;
        self.session.run.activity = Activity::SanityCheck;
        self.session.fire(Hook::on_sanity_check_start)?;
        Evaluation::new(&mut self.session, self.learner.executor(), Stage::Validate)
            .run(&mut feeds, None)?;
        self.session.run.aim_schedules()?;
        self.session.fire(Hook::on_sanity_check_end)?;
        self.session.run.activity = Activity::Training;
        Ok(())
    }

    fn start_epoch(&mut self) -> Result<()> {
        self.session.run.progress.start_epoch();
        self.session.fire_and_log(Hook::on_train_epoch_start)?;
        if self.session.run.global_step() == 0 {
            self.saver.look_at_data(&self.session);
        }
        self.heed_requests()
    }

    fn make_call(&mut self) -> Result<()> {
        let epoch = self.session.run.current_epoch();
        if self.train.checked_epoch != Some(epoch) && !self.look_for_data(epoch)? {
            return self.run_out_of_data();
        }
        let mut course = FitCourse {
            plan: &self.plan,
            train: &mut self.train,
            epoch,
            last_validated: self.validation.last_ended,
            votes: None,
        };
        self.caller.call(&mut self.session, &mut self.learner, &mut course)?;
        let votes = course.votes.expect("a call makes at least one update");
        self.heed(votes)
    }

    /// Whether any process has a batch in this epoch.
    fn look_for_data(&mut self, epoch: usize) -> Result<bool> {
        let Session { run, profiler, .. } = &mut self.session;
        run.clock.start_call();
        let first = profiler.time("data wait", || self.train.feed.next_in(epoch));
        run.clock.end_call();
        self.train.first = self.session.fail_together(first)?;
        self.train.checked_epoch = Some(epoch);
        let [has_data] = self.session.run.instances().any([self.train.first.is_some()])?;
        Ok(has_data)
    }

    /// A limit that was lowered since the checkpoint can end an epoch here; else there is no data.
    fn run_out_of_data(&mut self) -> Result<()> {
        let progress = &mut self.session.run.progress;
        progress.phase = Phase::Exhausted;
        if progress.batches > 0 {
            return Ok(());
        }
        Err(Error::Data(format!(
            "the training data has no batch, or under strict no whole call, in epoch {}",
            progress.epoch
        )))
    }

    /// If a signal breaks it off, it is still due and starts over.
    fn validate(&mut self) -> Result<()> {
        let data = &mut self.validation;
        if data.feeds.is_empty() {
            data.feeds = start_feeds(&data.loaders, self.session.replicas.seed())?;
        }
        self.learner.publish_weights()?;
        let is_complete =
            Evaluation::new(&mut self.session, self.learner.executor(), Stage::Validate)
                .run(&mut data.feeds, None)?;
        data.last_ended = Instant::now();
        if !is_complete {
            data.feeds.clear();
        }
        self.heed_requests()?;
        if is_complete && !self.session.run.is_closing() {
            self.learner.withdraw_weights()?;
        }
        Ok(())
    }

    fn end_epoch(&mut self) -> Result<()> {
        let run = &mut self.session.run;

        run.logs.publish_epoch(&run.progress)?;
        run.logs.forget_epoch();
        run.progress.phase = Phase::Ended;
        if self.session.callbacks.may_use_weights(Hook::on_train_epoch_end) {
            self.learner.publish_weights()?;
        }
        self.session.fire_and_log(Hook::on_train_epoch_end)?;
        self.feed_schedules()?;
        self.session.bar.print_epoch(&self.session.run);
        self.heed_requests()?;
        self.learner.withdraw_weights()
    }

    /// Shows schedules the metrics that they watch, if this epoch has logged them.
    fn feed_schedules(&mut self) -> Result<()> {
        let run = &mut self.session.run;
        run.aim_schedules()?;
        let epoch_start = run.progress.global_step - run.progress.epoch_steps;
        for name in run.rates.watched_metrics() {
            if let Some((value, step)) = run.monitored(&name)?
                && step > epoch_start
                && !run.progress.has_validated_only_to_close(step)
            {
                run.rates.observe(&name, value);
            }
        }
        Ok(())
    }

    /// Brings the metrics up to date. An unfinished epoch stays unfinished, so that a run resumed
    /// from here goes on as if it had never stopped.
    fn close(&mut self) -> Result<()> {
        let step = self.session.run.global_step();
        self.session.run.activity = Activity::Closing;
        self.learner.publish_weights()?;
        if self.session.run.progress.closed_at != Some(step) && step > 0 {
            while self.plan.has_validation()
                && self.session.run.progress.validated_at.last != Some(step)
            {
                self.validate()?;
            }
            let Session { run, bar, .. } = &mut self.session;
            if run.progress.phase == Phase::Training {
                run.logs.publish_epoch(&run.progress)?;
                bar.print_epoch(run);
            }
        }
        self.session.run.progress.closed_at = Some(step);
        self.session.run.writer.wait()?;
        self.session.fire_and_log(Hook::on_train_end)?;
        if self.session.run.requests.renews_batch_norms() {
            self.renew_batch_norms()?;
        }
        self.save_requested(Writing::Now)?;
        self.session.adopt_first_buffers()?;
        Ok(())
    }

    /// Makes the model's running statistics the means over an epoch of batches, those of all processes.
    fn renew_batch_norms(&mut self) -> Result<()> {
        let Session { run, replicas, .. } = &self.session;
        if !run.store().buffers(0).iter().any(|(name, _)| name.ends_with("running_var")) {
            return Ok(());
        }
        let epoch = run.current_epoch() + 1;
        let loader = self.train.feed.loader().of_all(run.instances());
        let mut feed = Feed::start(&loader, Position { epoch, batch: 0 }, 0)?;
        for batch_idx in 0.. {
            let Some(batch) = feed.next_in(epoch)? else { break };
            let place =
                Place { epoch, global_step: run.global_step(), batch_idx, ..Place::default() };
            let task = replicas.model_training_task(place, replicas.deliver(batch, 0)?);
            context::with_batch_norm_momentum(1. / (batch_idx + 1) as f64, || task.run_forward())?;
        }
        Ok(())
    }

    /// Does what hooks, the clock and signals have asked for on any rank.
    fn heed_requests(&mut self) -> Result<()> {
        let votes = vote(&self.plan, &mut self.session, false)?;
        self.heed(votes)
    }

    fn heed(&mut self, votes: Votes) -> Result<()> {
        if votes.has_file_changes {
            // A copy repays its memory only if there is training to do meanwhile.
            let run = &self.session.run;
            let is_ending = self.plan.is_done(run) || run.progress.is_at_planned_end();
            self.save_requested(if is_ending { Writing::Now } else { Writing::InBackground })?;
        }
        if !votes.has_signal() {
            return Ok(());
        }
        self.session.fire(Hook::on_signal)?;
        self.save_requested(Writing::Now)?;
        let stop_signal = match votes.stop_signal {
            None if self.settings.slurm_requeue => self.requeue()?,
            signal => signal,
        };
        if let Some(signal) = stop_signal {
            let checkpoint = self.saver.newest().map(Into::into);
            return Err(Error::Interrupted { signal, checkpoint });
        }
        match self.saver.newest() {
            Some(path) => console::info(format_args!("Saved {path:?}")),
            None => console::warn_on_first_rank(
                "a signal asked for a checkpoint, but there is nothing to save or checkpoints are off",
            ),
        }
        Ok(())
    }

    fn save_requested(&mut self, writing: Writing) -> Result<()> {
        self.saver.save_requested(&mut self.session, &mut self.learner, writing)
    }

    /// Returns the signal to stop with, if the job is back in its queue.
    fn requeue(&self) -> Result<Option<i32>> {
        self.session.run.instances().from_first(|| match signals::requeue() {
            Ok(signal) => Ok(Some(signal)),
            Err(error) => {
                console::warn(format_args!("cannot requeue, so training goes on: {error}"));
                Ok(None)
            }
        })
    }
}
