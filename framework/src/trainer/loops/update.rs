//! The Trainer's side of a call: it hands out micro batches, and takes the results to hooks and logs.

use std::ops::Range;
use std::sync::Arc;

use candle_core::DType;

use crate::data::{Batch, shapes};
use crate::loggers::Media;
use crate::metrics::{Metric, Number, Tally};
use crate::nn::Gradients;
use crate::optim::ScheduledOptimizer;
use crate::progress::Phase;
use crate::run::{Hook, Period, Update};
use crate::step::Place;
use crate::strategy::{
    Chaining, Host, Outcome, OutputCollector, OutputMode, Task, TurnResult, TurnStart,
    non_finite_error,
};
use crate::tensors::SavedBuffers;
use crate::trainer::config::Settings;
use crate::trainer::session::{Learner, Session};
use crate::values::NonFinite;
use crate::{Error, Result, console, ensure_config};

/// What a loop decides for a call: where its data comes from, and whether it must end early.
pub(super) trait Course {
    /// This process's next micro batch of the epoch.
    fn next_batch(&mut self) -> Result<Option<Box<dyn Batch>>>;

    /// Whether there is another.
    fn has_more_data(&self) -> bool;

    /// Whether an error ends the loop for good, so that it may come some updates late.
    fn ends_at_error(&self) -> bool;

    /// Runs after each update and its hooks, on all processes together. Returns whether the next update
    /// may follow at once.
    fn after_update(&mut self, session: &mut Session) -> Result<bool>;
}

/// Makes calls, for `fit` or for a loop of the user's own.
pub(super) struct Caller {
    log_every_n_steps: usize,
    on_non_finite: NonFinite,
    /// Under `strict`, the shapes that every batch must have.
    first_shapes: Option<Vec<(DType, Vec<usize>)>>,
    outputs: Option<OutputCollector>,
    /// Whether an error has come after the first optimizer of an update and before its end.
    has_torn_update: bool,
}

impl Caller {
    pub fn new(settings: &Settings, output_mode: Option<OutputMode>) -> Self {
        Self {
            log_every_n_steps: settings.log_every_n_steps,
            on_non_finite: settings.on_non_finite,
            first_shapes: None,
            outputs: output_mode.map(OutputCollector::new),
            has_torn_update: false,
        }
    }

    /// Has the `learner` make updates until the call is full or the `course` ends it.
    pub fn call(
        &mut self,
        session: &mut Session,
        learner: &mut Learner,
        course: &mut dyn Course,
    ) -> Result<()> {
        session.run.clock.start_call();
        let mut host = CallHost {
            caller: self,
            session,
            course,
            next: Next::Update,
            update: UpdateState::default(),
            held_back: None,
        };
        let result = host.train(learner);
        let UpdateState { buffers, is_under_way, .. } = host.update;
        session.run.clock.end_call();
        let result = result.and(session.run.logs.catch_up());
        if result.is_err() {
            self.has_torn_update = is_under_way && session.run.optimizer_idx() > 0;
            if !self.has_torn_update {
                buffers.restore()?;
            }
            if let Some(outputs) = &mut self.outputs {
                outputs.clear();
            }
        }
        result
    }

    /// Whether the latest error has left some optimizers' weights updated, and others' not.
    pub fn has_torn_update(&self) -> bool {
        self.has_torn_update
    }

    fn check_shapes(&mut self, batch: &mut dyn Batch) -> Result<()> {
        let shapes = shapes(batch);
        let first = self.first_shapes.get_or_insert_with(|| shapes.clone());
        if *first != shapes {
            return Err(Error::Data(format!(
                "strategy.strict fixed the shapes at {first:?}, but a batch has {shapes:?}; pad to one length, or turn strict off"
            )));
        }
        Ok(())
    }
}

struct CallHost<'a> {
    caller: &'a mut Caller,
    session: &'a mut Session,
    course: &'a mut dyn Course,
    next: Next,
    update: UpdateState,
    /// The result of an update whose hooks wait for the strategy to publish its weights.
    held_back: Option<TurnResult>,
}

/// What follows the turn that has just ended.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Optimizer,
    Update,
    EndOfCall,
}

/// What the turns of one update have in common.
#[derive(Default)]
struct UpdateState {
    /// The numbers, within the epoch, of the micro batches that this turn has yet to hand out.
    unserved: Range<usize>,
    /// How many this turn has handed out.
    served: usize,
    /// This process's micro batches, if another optimizer needs them.
    kept: Vec<Arc<dyn Batch>>,
    /// The micro batches of all processes.
    batches: usize,
    is_under_way: bool,
    /// What the buffers were before, if a failed update is to be undone.
    buffers: SavedBuffers,
    is_turn_finite: bool,
    logged: Tally,
    media: Vec<(String, Media)>,
}

impl Host for CallHost<'_> {
    fn next_turn(&mut self) -> Result<Option<TurnStart>> {
        match self.next {
            Next::EndOfCall => return Ok(None),
            Next::Update => self.begin_update()?,
            Next::Optimizer => self.session.run.update.optimizer_idx += 1,
        }
        let progress = &self.session.run.progress;
        let per_update = self.session.layout().batching.batches_per_update();
        self.update.unserved = progress.batches..progress.batches + per_update;
        self.update.served = 0;
        self.update.is_turn_finite = true;
        // The last update of a call is checked at once: the device then has work while the host goes on.
        let may_go_unchecked = self.caller.on_non_finite == NonFinite::Error
            && self.course.ends_at_error()
            && progress.call_steps_left > 1;
        Ok(Some(TurnStart {
            epoch: progress.epoch,
            may_go_unchecked,
            global_step: progress.global_step,
            optimizer_idx: self.optimizer_idx(),
            ends_update: self.is_last_turn(),
            loss_scale: progress.loss_scales.get(&self.optimizer_idx()).copied(),
            chaining: match progress.global_step {
                _ if progress.are_steps_chained => Chaining::Chained,
                0 => Chaining::Unknown,
                _ => Chaining::NotSoFar,
            },
        }))
    }

    fn optimizer(&self) -> &ScheduledOptimizer {
        &self.session.run.rates.optimizers()[self.optimizer_idx()]
    }

    fn next_task(&mut self) -> Result<Option<Task>> {
        let layout = self.session.layout();
        let batching = layout.batching;
        let rank = layout.instances.rank();
        let is_own = |batch_idx: &usize| batching.rank_of(*batch_idx) == rank;
        let Some(batch_idx) = self.update.unserved.find(is_own) else { return Ok(None) };
        let replica = batching.replica_of(batch_idx);
        let batch = match self.optimizer_idx() {
            0 => self.load_batch(replica % batching.replicas())?,
            _ => self.update.kept.get(self.update.served).cloned(),
        };
        let Some(batch) = batch else { return Ok(None) };
        self.update.served += 1;

        let progress = &self.session.run.progress;
        let place = Place {
            epoch: progress.epoch,
            global_step: progress.global_step,
            batch_idx,
            optimizer_idx: self.optimizer_idx(),
            replica,
            ..Place::default()
        };
        let task = self.session.replicas.training_task(place, batch_idx - progress.batches, batch);
        if task.replica() == 0
            && let Some(hook) = self.session.callbacks.take_unfollowed_hook(place.optimizer_idx)
        {
            self.session.replicas.require_same_step(&task, hook)?;
        }
        Ok(Some(task))
    }

    fn has_more_data(&self) -> bool {
        self.course.has_more_data()
    }

    fn take_weight_changes(&mut self) -> bool {
        self.session.callbacks.take_weight_changes()
    }

    fn set_loss(&mut self, loss: Metric) {
        self.session.run.update.loss.get_or_insert(loss);
    }

    fn set_loss_scale(&mut self, used: f64, next: f64) -> Result<()> {
        let optimizer_idx = self.optimizer_idx();
        let run = &mut self.session.run;
        run.progress.loss_scales.insert(optimizer_idx, next);
        match optimizer_idx {
            0 => run.log("loss_scale", used),
            later => run.log(&format!("loss_scale-{later}"), used),
        }
    }

    /// The warnings come less and less often.
    fn count_skipped(&mut self, warning: Option<String>) -> Result<()> {
        let run = &mut self.session.run;
        run.progress.skipped_updates += 1;
        let count = run.progress.skipped_updates;
        if let Some(cause) = warning.filter(|_| count.is_power_of_two()) {
            console::warn_on_first_rank(format_args!(
                "{cause}; skipping that update ({count} so far)"
            ));
        }
        run.update.is_logged = true;
        run.log("skipped_updates", count as f64)
    }

    fn refuse_non_finite(&mut self, what: String) -> Result<()> {
        let progress = &self.session.run.progress;
        let what = format!("{what} in epoch {}, at step {}", progress.epoch, progress.global_step);
        if self.caller.on_non_finite == NonFinite::Error {
            let outcome = if self.session.run.was_skipped() {
                "the weights were not changed"
            } else {
                "the earlier optimizers of that update have changed their weights, and this one has not"
            };
            return Err(non_finite_error(&what, outcome));
        }
        self.update.is_turn_finite = false;
        self.update.buffers.restore()?;
        self.count_skipped(Some(what))
    }

    fn show_gradients(&mut self, sets: &mut [Gradients], norm: Number) -> Result<bool> {
        self.session.run.lend_gradients(sets.iter_mut().map(std::mem::take).collect(), norm);
        let result = self.session.fire(Hook::on_before_optimizer_step);
        let mut lent = self.session.run.take_back_gradients();
        sets.swap_with_slice(&mut lent.sets);
        ensure_config!(
            !lent.were_wanted_whole,
            "a hook has called run.gradients(), but no process has whole gradients where they are sharded; call \
             run.gradient_shares() for this one's part"
        );
        result.map(|()| lent.were_borrowed)
    }

    fn note_common_failure(&mut self) {
        self.session.has_common_failure = true;
    }

    fn end_turn(&mut self, result: TurnResult) -> Result<()> {
        let hooks = [Hook::on_after_optimizer_step, Hook::on_train_batch_end];
        let must_publish = self.session.layout().publishes_weights
            && self.is_last_turn()
            && hooks.into_iter().any(|hook| self.session.callbacks.may_use_weights(hook));
        if !must_publish {
            return self.report_turn(result);
        }
        self.held_back = Some(result);
        self.next = Next::EndOfCall;
        Ok(())
    }
}

impl CallHost<'_> {
    /// The hooks that follow an update see the weights that evaluation would. The executor can publish those only
    /// between its calls, so it may get this call in pieces.
    fn train(&mut self, learner: &mut Learner) -> Result<()> {
        loop {
            learner.train(self)?;
            let Some(result) = self.held_back.take() else { return Ok(()) };
            learner.publish_weights()?;
            self.report_turn(result)?;
            learner.withdraw_weights()?;
            if self.next == Next::EndOfCall {
                return Ok(());
            }
        }
    }

    fn report_turn(&mut self, result: TurnResult) -> Result<()> {
        self.session.run.progress.are_steps_chained |= result.are_steps_chained;
        self.session.profiler.add_steps(&result.outcomes, true);
        for timed in result.timed {
            self.session.profiler.add(timed);
        }
        if result.has_changed_weights {
            self.session.run.update.is_skipped = false;
            self.session.fire(Hook::on_after_optimizer_step)?;
        }
        for outcome in result.outcomes {
            self.record(outcome)?;
        }
        if !self.is_last_turn() {
            self.next = Next::Optimizer;
            return Ok(());
        }
        self.end_update(result.has_more_data)?;
        let goes_on = self.course.after_update(self.session)?;
        let has_room = self.session.run.progress.call_steps_left > 0;
        self.next = if goes_on && has_room { Next::Update } else { Next::EndOfCall };
        Ok(())
    }

    fn optimizer_idx(&self) -> usize {
        self.session.run.update.optimizer_idx
    }

    fn is_last_turn(&self) -> bool {
        self.optimizer_idx() + 1 == self.session.run.rates.optimizers().len()
    }

    /// Runs the hook that precedes an update, and sets the learning rates.
    fn begin_update(&mut self) -> Result<()> {
        let batching = self.session.layout().batching;
        let step = self.session.run.global_step();
        let is_logged = (step + 1).is_multiple_of(self.caller.log_every_n_steps);
        self.session.run.update = Update { is_logged, is_skipped: true, ..Update::default() };
        self.session.fire(Hook::on_train_batch_start)?;

        let is_undoable = self.caller.on_non_finite == NonFinite::Skip || self.session.may_save();
        self.update.is_under_way = true;
        // An update that has failed may have left some.
        self.session.replicas.drop_spent_rollouts(self.session.run.progress.epoch_steps);
        let run = &mut self.session.run;
        let blend = run.requests.take_blend();
        let starts_call = run.progress.enter_call(batching.device_iterations());
        if starts_call || !batching.is_strict() {
            run.progress.rates_step = step;
            run.progress.rates_blend = blend;
        }
        if is_undoable {
            self.update.buffers = SavedBuffers::copy(run.store(), 0..batching.replicas())?;
        }
        run.schedule_rates()
    }

    /// The next micro batch, on the device of a `replica` of this process.
    fn load_batch(&mut self, replica: usize) -> Result<Option<Arc<dyn Batch>>> {
        let loaded = self.session.profiler.time("data wait", || self.course.next_batch())?;
        let Some(mut batch) = loaded else { return Ok(None) };
        if self.session.layout().batching.is_strict() {
            self.caller.check_shapes(&mut *batch)?;
        }
        let batch = self.session.replicas.deliver(batch, replica)?;
        if !self.is_last_turn() {
            self.update.kept.push(batch.clone());
        }
        Ok(Some(batch))
    }

    /// Takes what one micro batch has logged and returned.
    fn record(&mut self, mut outcome: Outcome) -> Result<()> {
        let run = &mut self.session.run;
        for (name, entry) in &outcome.logs {
            self.update.logged.add(name, entry)?;
            // One NaN from a skipped update would spoil the whole epoch's value.
            let is_usable =
                || self.update.is_turn_finite || entry.metric.value().is_none_or(f64::is_finite);
            if entry.on_epoch && is_usable() {
                run.logs.add_to_epoch(name, entry)?;
            }
        }
        self.update.media.append(&mut outcome.media);
        if run.update.optimizer_idx == 0 {
            self.update.batches = outcome.batch_idx + 1 - run.progress.batches;
            run.progress.samples += outcome.samples;
            run.tokens += outcome.tokens;
        }
        if let Some(outputs) = &mut self.caller.outputs {
            let iteration = run.device_iterations().saturating_sub(run.progress.call_steps_left);
            outputs.add(iteration, &mut outcome)?;
        }
        Ok(())
    }

    /// Counts the update, runs the hook that follows it, and logs it.
    fn end_update(&mut self, has_more_data: bool) -> Result<()> {
        let update = std::mem::take(&mut self.update);
        let run = &mut self.session.run;
        run.progress.count_update(update.batches);
        self.session.replicas.drop_spent_rollouts(run.progress.epoch_steps);
        if !has_more_data {
            run.progress.phase = Phase::Exhausted;
        }
        for (name, media) in &update.media {
            run.log_media(name, media)?;
        }
        run.logs.publish(&update.logged, Period::Step, "", &run.progress)?;
        if let Some(outputs) = &mut self.caller.outputs
            && (run.progress.call_steps_left == 0 || !has_more_data)
        {
            run.update.outputs = Some(outputs.take()?);
        }
        self.session.fire(Hook::on_train_batch_end)?;

        let Session { run, bar, profiler, .. } = &mut *self.session;
        if !run.update.is_logged {
            run.logs.discard_row();
        }
        profiler.time("logging", || run.logs.write_row(&run.progress))?;
        bar.show_training(run);
        Ok(())
    }
}
