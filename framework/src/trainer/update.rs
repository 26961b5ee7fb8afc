//! One update: gradient = Σ wᵢ·gᵢ / Σ wᵢ over its micro batches, for each optimizer in turn.

use std::sync::Arc;

use super::builder::Settings;
use super::guards::Guards;
use super::logs::Span;
use super::progress::Progress;
use super::run::Update;
use super::session::Session;
use super::values::NonFinite;
use crate::Result;
use crate::data::Batch;
use crate::hooks::Hook;
use crate::metrics::Tally;
use crate::module::Stage;
use crate::nn::precision::GradientSizes;
use crate::optim::ClipAlgorithm;
use crate::optim::reduce::{clip, reduce};
use crate::step::Place;
use crate::strategy::{Collector, Outcome, OutputMode, Reduction};

/// Gives the next micro batch, if there is one.
pub(super) type Source<'a> = &'a mut dyn FnMut() -> Result<Option<Box<dyn Batch>>>;

/// Makes updates, for `fit` or for a loop of the user's own.
pub(super) struct Learner {
    guards: Guards,
    clipping: Option<(ClipAlgorithm, f64)>,
    log_every_n_steps: usize,
    /// Whether a bad update is undone, which takes a copy of the buffers.
    skips_non_finite: bool,
    batch_size: usize,
    pub outputs: Option<Collector>,
    pub epoch_metrics: Tally,
}

/// This instance's micro batches of an update. They are loaded as the executor asks for them, and kept
/// only if another optimizer needs them.
struct Window<'a> {
    kept: Vec<Arc<dyn Batch>>,
    source: Option<Source<'a>>,
}

impl Learner {
    pub fn new(
        settings: &Settings,
        session: &Session,
        batch_size: usize,
        outputs: Option<OutputMode>,
    ) -> Result<Self> {
        let limit = settings.gradient_clip_val.filter(|&limit| limit > 0.);
        Ok(Self {
            guards: Guards::new(settings, &session.run, session.batching.strict)?,
            clipping: limit.map(|limit| (settings.gradient_clip_algorithm, limit)),
            log_every_n_steps: settings.log_every_n_steps,
            skips_non_finite: settings.on_non_finite == NonFinite::Skip,
            batch_size,
            outputs: outputs.map(Collector::new),
            epoch_metrics: Tally::default(),
        })
    }

    /// Trains on as many micro batches as an update takes, counts the update and logs it.
    pub fn update(&mut self, session: &mut Session, source: Source) -> Result<()> {
        let mut window = Window { kept: Vec::new(), source: Some(source) };
        self.begin(session)?;
        let buffers = session.run.copy_buffers(if self.skips_non_finite {
            session.batching.replicas
        } else {
            0
        })?;
        let (mut logged, mut media, mut batches) = (Tally::default(), Vec::new(), 0);
        for optimizer_idx in 0..session.run.updaters.len() {
            session.run.update.optimizer_idx = optimizer_idx;
            session.run.align_copies()?;
            let mut outcomes = self.accumulate(session, &mut window)?;
            session.merge_outcomes(&mut outcomes, false)?;
            let is_finite = self.step_optimizer(session, &outcomes)?;
            if !is_finite {
                buffers.restore()?;
            }
            for (name, entry) in outcomes.iter().flat_map(|outcome| &outcome.logs) {
                logged.add(name, entry)?;
                if entry.on_epoch && (is_finite || entry.metric.value().is_none_or(f64::is_finite))
                {
                    self.epoch_metrics.add(name, entry)?;
                }
            }
            media.extend(outcomes.iter_mut().flat_map(|outcome| outcome.media.drain(..)));
            if let Some(outputs) = &mut self.outputs {
                let iteration = session
                    .batching
                    .device_iterations
                    .saturating_sub(session.run.progress.call_steps_left);
                outcomes.iter_mut().try_for_each(|outcome| outputs.add(iteration, outcome))?;
            }
            if optimizer_idx == 0 {
                batches = outcomes
                    .last()
                    .map_or(0, |last| last.batch_idx + 1 - session.run.progress.batches);
                session.run.progress.samples +=
                    outcomes.iter().map(|outcome| outcome.samples).sum::<usize>();
            }
        }
        let run = &mut session.run;
        run.progress.count_update(batches);
        run.revision += 1;
        media.iter().try_for_each(|(name, media)| run.log_media(name, media))?;
        run.logs.publish(&logged, Span::Step, "", &run.progress)
    }

    fn begin(&self, session: &mut Session) -> Result<()> {
        let run = &mut session.run;
        let is_logged = (run.progress.global_step + 1).is_multiple_of(self.log_every_n_steps);
        run.update = Update {
            started: run.update.started,
            is_logged,
            is_skipped: true,
            ..Update::default()
        };
        session.fire(Hook::on_train_batch_start)?;
        let (run, batching) = (&mut session.run, session.batching);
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
    fn accumulate(&mut self, session: &mut Session, window: &mut Window) -> Result<Vec<Outcome>> {
        let Session { run, replicas, executor, batching, profiler, .. } = session;
        let (optimizer_idx, per_update) = (run.update.optimizer_idx, batching.batches_per_update());
        let is_others = |&(index, _): &(usize, _)| !run.updaters[optimizer_idx].owns(index);
        let others =
            run.parameters.iter().enumerate().filter(is_others).map(|(_, parameter)| parameter);
        let resting: Vec<_> = others.filter(|parameter| parameter.is_trainable()).collect();
        resting.iter().for_each(|parameter| parameter.set_trainable(false));

        let loss_scale =
            replicas.numerics.loss_scale(run.progress.loss_scales.get(&optimizer_idx).copied());
        let rule = replicas.numerics.accumulation((self.batch_size, per_update), loss_scale);
        executor.gradients().iter_mut().for_each(|gradients| gradients.restart(rule));

        let (mut earlier, mut source) =
            (std::mem::take(&mut window.kept).into_iter(), window.source.take());
        let (is_wanted_again, mut failure) = (optimizer_idx + 1 < run.updaters.len(), None);
        let mut load = |replica: usize| {
            let loaded = profiler.time("data wait", source.as_mut()?).transpose()?;
            let delivered = loaded.and_then(|batch| {
                replicas.deliver(self.guards.admit(batch)?, replica % batching.replicas)
            });
            delivered.map_err(|error| failure = Some(error)).ok()
        };
        let Progress { epoch, global_step, batches: first, .. } = run.progress;
        let task = |(batch_idx, replica): (usize, usize)| {
            let batch = earlier.next().or_else(|| load(replica))?;
            window.kept.extend(is_wanted_again.then(|| batch.clone()));
            let place =
                Place { epoch, global_step, batch_idx, optimizer_idx, replica, ..Place::default() };
            Some(replicas.task(run, Stage::Train, (place, batch_idx - first), batch))
        };
        let outcomes = executor.run(
            &mut replicas
                .own_batches(first..first + per_update, batching.replicas)
                .map_while(task)
                .fuse(),
        );
        resting.iter().for_each(|parameter| parameter.set_trainable(true));
        let outcomes = failure.map_or(outcomes, Err)?;
        profiler.add_steps(&outcomes, true);
        Ok(outcomes)
    }

    /// Sums, checks, clips and applies the gradients. Returns false if they were not finite.
    fn step_optimizer(&mut self, session: &mut Session, outcomes: &[Outcome]) -> Result<bool> {
        let losses = || outcomes.iter().filter_map(|outcome| outcome.loss);
        let weight: f64 = losses().map(|(_, weight)| weight).sum();
        if weight == 0. {
            return Ok(true);
        }
        let loss = losses().map(|(loss, weight)| loss * weight).sum::<f64>() / weight;
        session.run.update.loss.get_or_insert(loss);

        let count =
            if session.options.reduction == Reduction::Sum { losses().count() as f64 } else { 1. };
        let mut norm = session.reduce_gradients(count / weight)?;
        if loss.is_finite() && session.has_overflowed(outcomes, norm)? {
            return Ok(true);
        }
        if loss.is_finite() && norm.is_finite() {
            self.guards.check_first_update(&session.run, &session.executor.gradients()[0])?;
            norm = session.lend_gradients()?.unwrap_or(norm);
        }
        let gradients = &mut session.executor.gradients()[0];
        if !(loss.is_finite() && norm.is_finite()) {
            return self
                .guards
                .refuse_non_finite(&mut session.run, outcomes, gradients)
                .map(|()| false);
        }
        if let Some((algorithm, limit)) = self.clipping {
            session.profiler.time("clipping", || clip(gradients, algorithm, limit, norm))?;
        }
        session.apply_gradients()?;
        session.fire(Hook::on_after_optimizer_step).map(|()| true)
    }
}

impl Session {
    /// Leaves `scale` · Σ wᵢ·gᵢ in the first set of gradients, and returns its norm.
    fn reduce_gradients(&mut self, scale: f64) -> Result<f64> {
        let (gradients, count) = (self.executor.gradients(), self.run.parameters.len());
        let factors: Vec<_> = gradients.iter().map(|gradients| scale * gradients.worth()).collect();
        let step = if self.options.reduces_separately { 1 } else { count };
        let squares = (0..count).step_by(step).map(|first| {
            self.profiler.time("reduction", || reduce(gradients, &factors, first..first + step))
        });
        let squares = squares.sum::<Result<f64>>()?;
        Ok(if self.batching.instances > 1 { self.sum_over_instances()? } else { squares }.sqrt())
    }

    /// Moves an automatic loss scale, and counts the update as skipped if its gradients overflowed f16.
    fn has_overflowed(&mut self, outcomes: &[Outcome], norm: f64) -> Result<bool> {
        let (run, numerics) = (&mut self.run, &self.replicas.numerics);
        let optimizer = run.update.optimizer_idx;
        let scale = numerics.loss_scale(run.progress.loss_scales.get(&optimizer).copied());
        let has_overflowed = !norm.is_finite() && numerics.can_overflow(scale);
        let sizes = outcomes
            .iter()
            .fold(GradientSizes::default(), |sum, outcome| sum + outcome.gradient_sizes);
        let next =
            numerics.next_loss_scale((scale, run.progress.global_step), sizes, has_overflowed);
        if let Some(next) = next {
            run.progress.loss_scales.insert(optimizer, next);
            run.log(
                &if optimizer == 0 {
                    "loss_scale".into()
                } else {
                    format!("loss_scale-{optimizer}")
                },
                scale,
            )?;
        }
        if has_overflowed {
            run.count_skipped(
                next.is_none().then(|| {
                    format!("a gradient overflowed f16 at a trainer.loss_scale of {scale}")
                }),
            )?;
        }
        Ok(has_overflowed)
    }

    /// Lets hooks see the summed gradients. Returns their new norm if they may have been changed.
    fn lend_gradients(&mut self) -> Result<Option<f64>> {
        self.run.update.gradients = Some(std::mem::take(&mut self.executor.gradients()[0]));
        self.run.update.have_gradients_been_lent = false;
        let result = self.fire(Hook::on_before_optimizer_step);
        let (update, summed) = (&mut self.run.update, &mut self.executor.gradients()[..1]);
        summed[0] = update.gradients.take().unwrap_or_default();
        let all = 0..self.run.parameters.len();
        result?;
        update
            .have_gradients_been_lent
            .then(|| reduce(summed, &[1.], all).map(f64::sqrt))
            .transpose()
    }

    fn apply_gradients(&mut self) -> Result<()> {
        self.run.align_copies()?;
        let Self { run, executor, profiler, .. } = self;
        let (groups, gradients) = (executor.update_groups(), executor.gradients());
        if let (true, [first, others @ ..]) =
            (run.has_copies && !gradients[0].is_on_device(), &mut *gradients)
        {
            profiler
                .time("reduction", || others.iter_mut().for_each(|other| other.copy_from(first)));
        }
        let (updater, step) =
            (&mut run.updaters[run.update.optimizer_idx], run.progress.global_step);
        match groups {
            None => profiler.time("update", || updater.apply(gradients, &|_| true, step))?,
            Some(groups) => {
                for group in 0..=groups.iter().copied().max().unwrap_or(0) {
                    profiler.time("update", || {
                        updater.apply(gradients, &|parameter| groups[parameter] == group, step)
                    })?;
                }
            }
        }
        run.update.is_skipped = false;
        Ok(())
    }

    /// Runs the hook that follows an update, and reports it.
    pub fn conclude_update(&mut self) -> Result<()> {
        self.fire(Hook::on_train_batch_end)?;
        let Self { run, bar, profiler, .. } = self;
        if !run.update.is_logged {
            run.logs.discard_row();
        }
        profiler.time("logging", || run.logs.write_row(&run.progress))?;
        (run.training_time, run.update.started) = (run.training_time(), None);
        bar.show_training(run);
        Ok(())
    }
}
