//! The training loop.

use std::time::{Duration, Instant};

use super::builder::Settings;
use super::evaluate::start_feeds;
use super::logs::Span;
use super::plan::{Plan, Rhythm};
use super::progress::Phase;
use super::run::{Activity, Stop};
use super::saving::Saver;
use super::session::Session;
use super::signals;
use super::update::Learner;
use crate::checkpoint::Checkpoint;
use crate::data::loader::{Feed, Loader};
use crate::hooks::Hook;
use crate::module::Stage;
use crate::strategy::Collector;
use crate::{Error, Result, console};

pub(super) struct Fit<'a> {
    pub session: Session,
    pub settings: &'a Settings,
    pub plan: Plan,
    pub train: Feed,
    pub val_loaders: Vec<Loader>,
    pub val: Vec<Feed>,
    pub learner: Learner,
    pub saver: Saver,
    pub validated: Instant,
}

impl Fit<'_> {
    pub fn run(&mut self, checkpoint: Option<Checkpoint>) -> Result<()> {
        self.session.fire(Hook::setup)?;
        self.session.fire(Hook::on_fit_start)?;
        match checkpoint {
            Some(checkpoint) => self.restore(checkpoint)?,
            None => self.check_sanity()?,
        }
        if let Some(format) =
            self.session.replicas.numerics.weights.filter(|_| self.session.run.global_step() == 0)
        {
            self.session.run.round_weights(format)?;
        }
        self.session.run.started = Instant::now();
        self.session.bar.start(&self.session.run, self.plan.total_steps, self.plan.max_time);
        self.session.fire_and_log(Hook::on_train_start)?;

        loop {
            self.heed_requests()?;
            let progress = &self.session.run.progress;
            match progress.phase {
                _ if progress.is_validation_due => self.validate()?,
                Phase::Exhausted => self.end_epoch()?,
                _ if self.is_done() => break,
                Phase::NotStarted | Phase::Ended => self.start_epoch()?,
                Phase::Training => self.update()?,
            }
        }

        self.close()?;
        self.session.fire_and_log(Hook::on_fit_end)
    }

    fn is_done(&self) -> bool {
        let (run, plan, settings) = (&self.session.run, &self.plan, self.settings);
        let (epochs, steps) = (run.progress.completed_epochs(), run.progress.global_step);
        let may_stop = epochs >= settings.min_epochs && steps >= settings.min_steps;
        epochs >= plan.max_epochs
            || steps >= plan.max_steps
            || run.requests.stop >= if may_stop { Stop::AfterMinimums } else { Stop::Now }
    }

    fn check_sanity(&mut self) -> Result<()> {
        let batches = self.settings.num_sanity_val_steps.or_max();
        if batches == 0 || self.val_loaders.is_empty() || self.settings.is_trial() {
            return Ok(());
        }
        let mut loaders = self.val_loaders.clone();
        loaders.iter_mut().for_each(|loader| loader.limit = loader.limit.min(batches));
        let mut feeds = start_feeds(&loaders, self.session.replicas.seed)?;
        self.session.run.activity = Activity::SanityCheck;
        self.session.fire(Hook::on_sanity_check_start)?;
        self.session.evaluate(Stage::Validate, &mut feeds, &mut |_, _| Ok(()))?;
        self.session.fire(Hook::on_sanity_check_end)?;
        self.session.run.activity = Activity::Training;
        Ok(())
    }

    fn start_epoch(&mut self) -> Result<()> {
        self.session.run.progress.start_epoch();
        self.session.run.revision += 1;
        self.session.fire_and_log(Hook::on_train_epoch_start)
    }

    fn update(&mut self) -> Result<()> {
        let Self { session, train, learner, .. } = self;
        let epoch = session.run.progress.epoch;
        session.run.update.started = Some(Instant::now());
        let mut first = session.profiler.time("data wait", || train.next_in(epoch))?;
        if !session.replicas.instances.any(first.is_some())? {
            return self.run_out_of_data();
        }
        learner.update(session, &mut || {
            first.take().map_or_else(|| train.next_in(epoch), |first| Ok(Some(first)))
        })?;
        let run = &mut session.run;
        if !session.replicas.instances.any(train.position().epoch == epoch)? {
            run.progress.phase = Phase::Exhausted;
        }
        if run.progress.call_steps_left == 0 || run.is_at_epoch_end() {
            run.update.outputs = learner.outputs.as_mut().map(Collector::take).transpose()?;
        }
        let is_due = self.is_validation_due();
        // Each rank has its own clock.
        let is_timed = matches!(self.plan.validation, Some(Rhythm::Time(_)));
        self.session.run.progress.is_validation_due =
            if is_timed { self.session.replicas.instances.any(is_due)? } else { is_due };
        self.session.conclude_update()
    }

    /// A limit that was lowered since the checkpoint can end an epoch here; else there is no data.
    fn run_out_of_data(&mut self) -> Result<()> {
        let run = &mut self.session.run;
        (run.progress.phase, run.update.started) = (Phase::Exhausted, None);
        if run.progress.batches > 0 {
            return Ok(());
        }
        Err(Error::Data(format!(
            "the training data has no batch, or under strict no whole call, in epoch {}",
            run.progress.epoch
        )))
    }

    /// Whether the update that has just been counted is followed by a validation.
    fn is_validation_due(&self) -> bool {
        let progress = &self.session.run.progress;
        let every = self
            .settings
            .check_val_every_n_epoch
            .filter(|_| !self.settings.is_trial())
            .unwrap_or(1);
        (progress.epoch + 1).is_multiple_of(every)
            && self.plan.validation.is_some_and(|rhythm| match rhythm {
                Rhythm::EpochEnd => progress.phase == Phase::Exhausted,
                Rhythm::WithinEpoch(steps) => progress.epoch_steps.is_multiple_of(steps),
                Rhythm::AcrossEpochs(steps) => progress.global_step.is_multiple_of(steps),
                Rhythm::Time(time) => self.validated.elapsed() >= time,
            })
    }

    /// If a signal breaks it off, it is still due and starts over.
    fn validate(&mut self) -> Result<()> {
        if self.val.is_empty() {
            self.val = start_feeds(&self.val_loaders, self.session.replicas.seed)?;
        }
        if !self.session.evaluate(Stage::Validate, &mut self.val, &mut |_, _| Ok(()))? {
            self.val.clear();
        }
        self.validated = Instant::now();
        Ok(())
    }

    fn end_epoch(&mut self) -> Result<()> {
        let run = &mut self.session.run;
        run.logs.publish(
            &std::mem::take(&mut self.learner.epoch_metrics),
            Span::Epoch,
            "",
            &run.progress,
        )?;
        (run.progress.phase, run.revision) = (Phase::Ended, run.revision + 1);
        self.session.fire_and_log(Hook::on_train_epoch_end)?;
        self.session.run.feed_schedules()?;
        self.session.bar.print_epoch(&self.session.run);
        Ok(())
    }

    /// Brings the metrics up to date. An unfinished epoch stays unfinished, so that a run resumed
    /// from here goes on as if it had never stopped.
    fn close(&mut self) -> Result<()> {
        let run = &mut self.session.run;
        let step = Some(run.progress.global_step);
        run.activity = Activity::Closing;
        if run.progress.closed_at != step && run.progress.global_step > 0 {
            let is_mid_epoch = run.progress.phase == Phase::Training;
            while self.plan.validation.is_some()
                && self.session.run.progress.validated_at[0] != step
            {
                self.validate()?;
                self.heed_requests()?;
            }
            if is_mid_epoch {
                let run = &mut self.session.run;
                run.logs.publish(&self.learner.epoch_metrics, Span::Epoch, "", &run.progress)?;
                run.revision += 1;
                self.session.bar.print_epoch(run);
            }
        }
        self.session.run.progress.closed_at = step;
        self.session.fire_and_log(Hook::on_train_end)?;
        if self.session.run.requests.renew_batch_norms {
            self.renew_batch_norms()?;
        }
        self.save_requested()?;
        self.session.adopt_first_buffers().map(drop)
    }

    /// Does what hooks, the clock and signals have asked for on any rank.
    fn heed_requests(&mut self) -> Result<()> {
        let Session { run, signals, replicas, .. } = &mut self.session;
        if self.plan.max_time < Duration::MAX && run.elapsed() >= self.plan.max_time {
            run.stop();
        }
        let votes = replicas.instances.gather((
            run.requests.stop,
            signals.stop(),
            signals.take_save_request(),
            run.has_saves(),
        ))?;
        run.requests.stop = votes.iter().map(|vote| vote.0).max().unwrap_or_default();
        let (mut stop, wants_save) =
            (votes.iter().find_map(|vote| vote.1), votes.iter().any(|vote| vote.2));
        if votes.iter().any(|vote| vote.3) {
            self.save_requested()?;
        }
        if stop.is_none() && !wants_save {
            return Ok(());
        }
        self.session.fire(Hook::on_signal)?;
        self.save_requested()?;
        if stop.is_none() && self.settings.slurm_requeue {
            let requeue = || {
                signals::requeue().map_err(|error| {
                    console::warn(format_args!("cannot requeue, so training goes on: {error}"))
                })
            };
            stop = self.session.replicas.instances.from_first(|| Ok(requeue().ok()))?;
        }
        match (stop, self.saver.newest.clone()) {
            (Some(signal), checkpoint) => return Err(Error::Interrupted { signal, checkpoint }),
            (None, Some(path)) => console::info(format_args!("Saved {path:?}")),
            (None, None) => console::warn(
                "a signal asked for a checkpoint, but there is nothing to save or checkpoints are off",
            ),
        }
        Ok(())
    }
}
