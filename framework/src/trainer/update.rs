//! One update: gradient = Σ wᵢ·gᵢ / Σ wᵢ over its micro batches, for each optimizer in turn.

use std::sync::Arc;
use std::time::Instant;

use candle_core::{Tensor, Var};

use super::fit::Fit;
use super::logs::Span;
use super::progress::Phase;
use super::run::{Run, Update};
use super::session::Session;
use super::values::NonFinite;
use crate::data::Batch;
use crate::data::loader::{Feed, Position};
use crate::hooks::Hook;
use crate::metrics::Tally;
use crate::module::Stage;
use crate::nn::{Gradients, context};
use crate::optim::Timeline;
use crate::optim::reduce::{clip, reduce};
use crate::step::Place;
use crate::strategy::Outcome;
use crate::{Error, Result};

/// The micro batches of an update. They are loaded as the executor asks for them, and kept only if
/// another optimizer needs them.
struct Window {
    kept: Vec<Arc<dyn Batch>>,
    len: usize,
}

impl Fit<'_> {
    pub fn update(&mut self) -> Result<()> {
        let Some(first) = self.next_batch()? else { return self.run_out_of_data() };
        self.begin_update()?;

        let buffers = if self.settings.on_non_finite == NonFinite::Skip {
            self.copy_buffers()?
        } else {
            Vec::new()
        };
        let (mut window, mut logged) = (Window { kept: vec![first], len: 0 }, Tally::default());
        for optimizer_idx in 0..self.session.run.updaters.len() {
            self.session.run.update.optimizer_idx = optimizer_idx;
            let (outcomes, expected_weight) = self.accumulate(&mut window)?;
            let is_finite = self.step_optimizer(&outcomes, expected_weight)?;
            if !is_finite {
                buffers.iter().try_for_each(|(buffer, before)| buffer.set(before))?;
            }
            for (name, entry) in outcomes.iter().flat_map(|outcome| &outcome.logs) {
                logged.add(name, entry)?;
                if entry.on_epoch && (is_finite || entry.metric.value().is_none_or(f64::is_finite))
                {
                    self.epoch_metrics.add(name, entry)?;
                }
            }
            if optimizer_idx == 0 {
                self.session.run.progress.samples +=
                    outcomes.iter().map(|outcome| outcome.samples).sum::<usize>();
            }
        }

        self.end_update(window.len, &logged)
    }

    fn next_batch(&mut self) -> Result<Option<Arc<dyn Batch>>> {
        let Session { run, profiler, .. } = &mut self.session;
        run.update.started.get_or_insert_with(Instant::now);
        let batch = profiler.time("data wait", || self.train.next_in(run.progress.epoch))?;
        batch.map(|batch| self.guards.admit(batch)).transpose()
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

    fn begin_update(&mut self) -> Result<()> {
        let run = &mut self.session.run;
        let is_logged =
            (run.progress.global_step + 1).is_multiple_of(self.settings.log_every_n_steps);
        run.update = Update {
            started: run.update.started,
            is_logged,
            is_skipped: true,
            ..Update::default()
        };
        self.session.fire(Hook::on_train_batch_start)?;

        let (run, batching) = (&mut self.session.run, self.session.batching);
        let (progress, blend) = (&mut run.progress, run.requests.blend.take());
        let starts_call = progress.call_steps_left == 0;
        if starts_call {
            (progress.calls, progress.call_steps_left) =
                (progress.calls + 1, batching.device_iterations);
        }
        if starts_call || !batching.strict {
            (progress.rates_step, progress.rates_blend) = (progress.global_step, blend);
        }
        run.schedule_rates()
    }

    /// Has the executor run the window for the current optimizer, with only its parameters thawed.
    fn accumulate(&mut self, window: &mut Window) -> Result<(Vec<Outcome>, f64)> {
        let Self { session, train, guards, .. } = self;
        let Session { run, replicas, executor, batching, profiler, .. } = session;
        let optimizer_idx = run.update.optimizer_idx;
        let is_others = |&(index, _): &(usize, _)| !run.updaters[optimizer_idx].owns(index);
        let others =
            run.parameters.iter().enumerate().filter(is_others).map(|(_, parameter)| parameter);
        let resting: Vec<_> = others.filter(|parameter| parameter.is_trainable()).collect();
        resting.iter().for_each(|parameter| parameter.set_trainable(false));
        executor.gradients().iter_mut().for_each(Gradients::clear);

        let (per_update, keeps) =
            (batching.batches_per_update(), optimizer_idx + 1 < run.updaters.len());
        let expected_weight = (per_update * train.loader().batch_size) as f64;
        let (mut earlier, mut failure) = (std::mem::take(&mut window.kept).into_iter(), None);
        let load = || {
            profiler
                .time("data wait", || train.next_in(run.progress.epoch))?
                .map(|batch| guards.admit(batch))
                .transpose()
        };
        let mut loaded =
            std::iter::repeat_with(load).take(if optimizer_idx == 0 { usize::MAX } else { 0 });
        let mut tasks = (0..per_update)
            .map_while(|position| {
                let batch = earlier
                    .next()
                    .or_else(|| loaded.next()?.map_err(|error| failure = Some(error)).ok()?)?;
                window.kept.extend(keeps.then(|| batch.clone()));
                window.len = position + 1;
                let (epoch, global_step, batch_idx) =
                    (run.progress.epoch, run.progress.global_step, run.progress.batches + position);
                let place = Place {
                    epoch,
                    global_step,
                    batch_idx,
                    optimizer_idx,
                    dataloader_idx: 0,
                    replica: position % batching.replicas,
                };
                Some(crate::strategy::Task {
                    expected_weight,
                    ..replicas.task(run, Stage::Train, (place, position), batch)
                })
            })
            .fuse();
        let outcomes = executor.run(&mut tasks);

        resting.iter().for_each(|parameter| parameter.set_trainable(true));
        let outcomes = failure.map_or(outcomes, Err)?;
        self.session.profiler.add_steps(&outcomes, true);
        Ok((outcomes, expected_weight))
    }

    /// Sums, checks, clips and applies the gradients. Returns false if they were not finite.
    fn step_optimizer(&mut self, outcomes: &[Outcome], expected_weight: f64) -> Result<bool> {
        let losses = || outcomes.iter().filter_map(|outcome| outcome.loss);
        let weight: f64 = losses().map(|(_, weight)| weight).sum();
        if weight == 0. {
            return Ok(true);
        }
        let Session { run, executor, profiler, .. } = &mut self.session;
        let loss = losses().map(|(loss, weight)| loss * weight).sum::<f64>() / weight;
        run.update.loss.get_or_insert(loss);
        let mut norm =
            profiler.time("reduction", || reduce(executor.gradients(), expected_weight / weight));
        if loss.is_finite() && norm.is_finite() {
            self.guards.check_first_update(run, &mut executor.gradients()[0])?;
            norm = self.lend_gradients()?.unwrap_or(norm);
        }

        let Session { run, executor, profiler, .. } = &mut self.session;
        let gradients = &mut executor.gradients()[0];
        if !(loss.is_finite() && norm.is_finite()) {
            return self.guards.refuse_non_finite(run, outcomes, gradients).map(|()| false);
        }
        profiler.time("update", || {
            if let Some(limit) = self.settings.gradient_clip_val.filter(|&limit| limit > 0.) {
                clip(gradients, self.settings.gradient_clip_algorithm, limit, norm);
            }
            run.updaters[run.update.optimizer_idx].apply(gradients)
        })?;
        run.update.is_skipped = false;
        self.session.fire(Hook::on_after_optimizer_step).map(|()| true)
    }

    /// Lets hooks see the summed gradients. Returns their new norm if they may have been changed.
    fn lend_gradients(&mut self) -> Result<Option<f64>> {
        self.session.run.update.gradients =
            Some(std::mem::take(&mut self.session.executor.gradients()[0]));
        self.session.run.update.have_gradients_been_lent = false;
        let result = self.session.fire(Hook::on_before_optimizer_step);
        let (update, summed) =
            (&mut self.session.run.update, &mut self.session.executor.gradients()[..1]);
        summed[0] = update.gradients.take().unwrap_or_default();
        result.map(|()| update.have_gradients_been_lent.then(|| reduce(summed, 1.)))
    }

    fn end_update(&mut self, batches: usize, logged: &Tally) -> Result<()> {
        let run = &mut self.session.run;
        let progress = &mut run.progress;
        progress.batches += batches;
        progress.epoch_steps += 1;
        progress.global_step += 1;
        progress.call_steps_left -= 1;
        if self.train.position().epoch != progress.epoch {
            progress.phase = Phase::Exhausted;
        }
        run.revision += 1;
        run.logs.publish(logged, Span::Step, "", &run.progress)?;
        self.session.run.progress.is_validation_due = self.is_validation_due();
        self.session.fire(Hook::on_train_batch_end)?;

        let Session { run, bar, profiler, .. } = &mut self.session;
        if !run.update.is_logged {
            run.logs.discard_row();
        }
        profiler.time("logging", || run.logs.write_row(&run.progress))?;
        (run.training_time, run.update.started) = (run.training_time(), None);
        bar.show_training(run);
        Ok(())
    }

    fn copy_buffers(&self) -> Result<Vec<(Var, Tensor)>> {
        let buffers = (0..self.session.batching.replicas)
            .flat_map(|replica| self.session.run.store.buffers(replica));
        buffers.map(|(_, buffer)| Ok((buffer.clone(), buffer.detach().copy()?))).collect()
    }

    /// Makes the first replica's running statistics the means over an epoch of batches.
    pub fn renew_batch_norms(&mut self) -> Result<()> {
        let Session { run, replicas, .. } = &self.session;
        if !run.store.buffers(0).iter().any(|(name, _)| name.ends_with("running_var")) {
            return Ok(());
        }
        let (epoch, global_step) = (run.progress.epoch + 1, run.progress.global_step);
        let mut feed = Feed::start(self.train.loader(), Position { epoch, batch: 0 }, 0)?;
        for (batch_idx, batch) in std::iter::from_fn(|| feed.next_in(epoch).transpose()).enumerate()
        {
            let place = Place { epoch, global_step, batch_idx, ..Place::default() };
            let task = replicas.task(run, Stage::Train, (place, batch_idx), Arc::from(batch?));
            context::with_batch_norm_momentum(1. / (batch_idx + 1) as f64, || task.run_forward())?;
        }
        Ok(())
    }
}

impl Run {
    /// Gives the optimizers the rates of the current update.
    pub(super) fn schedule_rates(&mut self) -> Result<()> {
        let (progress, steps_per_epoch) = (&self.progress, self.steps_per_epoch);
        let now = Timeline {
            step: progress.rates_step,
            epoch: progress.epoch,
            steps_per_epoch,
            total_steps: progress.total_steps,
        };
        self.updaters
            .iter_mut()
            .try_for_each(|updater| updater.schedule(&now, progress.rates_blend))
    }

    /// Shows schedules the metrics that they watch, if this epoch has logged them.
    pub(super) fn feed_schedules(&mut self) -> Result<()> {
        let (epoch_start, mut updaters) = (
            self.progress.global_step - self.progress.epoch_steps,
            std::mem::take(&mut self.updaters),
        );
        let result = updaters.iter_mut().flat_map(|updater| updater.schedules_mut()).try_for_each(
            |schedule| {
                let watched =
                    schedule.watches().map(|name| self.monitored(name)).transpose()?.flatten();
                let is_from_closing = |step| {
                    self.progress.validated_at[0] == Some(step)
                        && self.progress.validated_at[1] != Some(step)
                        && step < self.progress.global_step
                };
                if let Some((value, _)) =
                    watched.filter(|&(_, step)| step > epoch_start && !is_from_closing(step))
                {
                    schedule.observe(value);
                }
                Ok(())
            },
        );
        self.updaters = updaters;
        result
    }

    pub(super) fn note_validation(&mut self) {
        let step = Some(self.progress.global_step);
        self.progress.validated_at =
            [step, if self.is_closing() { self.progress.validated_at[1] } else { step }];
        self.progress.is_validation_due = false;
        self.revision += 1;
    }
}
