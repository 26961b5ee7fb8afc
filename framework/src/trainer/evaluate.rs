//! The loop of validation, testing and prediction.

use candle_core::Tensor;

use super::logs::Span;
use super::session::Session;
use crate::data::loader::{Feed, Loader, Position};
use crate::hooks::Hook;
use crate::metrics::Tally;
use crate::module::Stage;
use crate::step::Place;
use crate::strategy::{Batching, Outcome};
use crate::{Error, Result};

/// Signals wait for a round of batches, and all of them are in memory.
const MOST_ITERATIONS: usize = 256;

/// Takes the number of a loader and the predictions for one of its batches.
pub(super) type Sink<'a> = &'a mut dyn FnMut(usize, Tensor) -> Result<()>;

pub(super) fn start_feeds(loaders: &[Loader], seed: u64) -> Result<Vec<Feed>> {
    let start = |loader: &Loader| {
        let mut loader = loader.clone();
        loader.seed.get_or_insert(seed);
        Feed::start(&loader, Position::default(), 0)
    };
    loaders.iter().map(start).collect()
}

/// A stage's title and its hooks: start, epoch start, batch start, batch end, epoch end and end.
fn hooks(stage: Stage) -> (&'static str, [Hook; 6]) {
    use Hook::*;
    match stage {
        Stage::Train | Stage::Validate => (
            "Validating",
            [
                on_validation_start,
                on_validation_epoch_start,
                on_validation_batch_start,
                on_validation_batch_end,
                on_validation_epoch_end,
                on_validation_end,
            ],
        ),
        Stage::Test => (
            "Testing",
            [
                on_test_start,
                on_test_epoch_start,
                on_test_batch_start,
                on_test_batch_end,
                on_test_epoch_end,
                on_test_end,
            ],
        ),
        Stage::Predict => (
            "Predicting",
            [
                on_predict_start,
                on_predict_epoch_start,
                on_predict_batch_start,
                on_predict_batch_end,
                on_predict_epoch_end,
                on_predict_end,
            ],
        ),
    }
}

impl Session {
    /// Runs a stage on every loader. A signal breaks it off, leaving the feeds in mid-epoch and
    /// nothing logged; then it returns false.
    pub fn evaluate(&mut self, stage: Stage, feeds: &mut [Feed], sink: Sink) -> Result<bool> {
        let [start, epoch_start, _, _, epoch_end, end] = hooks(stage).1;
        self.fire(start)?;
        self.fire(epoch_start)?;
        let own_buffers = self.adopt_first_buffers()?;
        let (mut tallies, has_several) = (Vec::new(), feeds.len() > 1);
        for (index, feed) in feeds.iter_mut().enumerate() {
            let suffix =
                if has_several { format!("/dataloader_idx_{index}") } else { String::new() };
            let Some(tally) = self.evaluate_loader(stage, (index, &suffix), feed, sink)? else {
                return own_buffers.restore().map(|()| false);
            };
            tallies.push((tally, suffix));
        }
        own_buffers.restore()?;
        if !self.run.is_sanity_checking() {
            for (tally, suffix) in &tallies {
                self.run.logs.publish(tally, Span::Epoch, suffix, &self.run.progress)?;
            }
            self.run.note_validation();
        }
        self.fire(epoch_end)?;
        self.fire_and_log(end).map(|()| true)
    }

    fn evaluate_loader(
        &mut self,
        stage: Stage,
        (index, suffix): (usize, &str),
        feed: &mut Feed,
        sink: Sink,
    ) -> Result<Option<Tally>> {
        let (title, [_, _, batch_start, batch_end, ..]) = hooks(stage);
        let (pass, mut tally, mut done) = (feed.position().epoch, Tally::default(), 0);
        let Batching { replicas, device_iterations, instances, .. } = self.inference_batching;
        let round = replicas * instances * device_iterations.min(MOST_ITERATIONS);
        for first in (0..).step_by(round) {
            let votes = self
                .replicas
                .instances
                .gather((feed.position().epoch == pass, self.signals.is_pending()))?;
            if !votes.iter().any(|&(has_more, _)| has_more) {
                break;
            } else if votes.iter().any(|&(_, is_signalled)| is_signalled) {
                return Ok(None);
            }
            let mut tasks = Vec::new();
            for (batch_idx, replica) in self.replicas.own_batches(first..first + round, replicas) {
                let Some(batch) = self.profiler.time("data wait", || feed.next_in(pass))? else {
                    break;
                };
                self.fire(batch_start)?;
                let (epoch, global_step) = (self.run.current_epoch(), self.run.global_step());
                let place = Place {
                    epoch,
                    global_step,
                    batch_idx,
                    dataloader_idx: index,
                    replica,
                    ..Place::default()
                };
                tasks.push(self.replicas.task(
                    &self.run,
                    stage,
                    (place, 0),
                    self.replicas.deliver(batch, 0)?,
                ));
            }
            let mut outcomes = self.executor.run(&mut tasks.into_iter())?;
            self.profiler.add_steps(&outcomes, false);
            self.merge_outcomes(&mut outcomes, stage == Stage::Predict)?;
            done += outcomes.len();
            for outcome in outcomes {
                if stage == Stage::Predict {
                    sink(index, outcome.outputs[0].1.clone())?;
                }
                self.log_batch(&outcome, &mut tally, suffix)?;
                if !outcome.is_remote {
                    self.fire(batch_end)?;
                }
            }
            self.bar.show_evaluation(title, done, feed.loader().len());
        }
        if done == 0 {
            return Err(Error::Data(format!("the data for {} is empty", stage.method())));
        }
        Ok(Some(tally))
    }

    fn log_batch(&mut self, outcome: &Outcome, epoch: &mut Tally, suffix: &str) -> Result<()> {
        let (run, mut batch) = (&mut self.run, Tally::default());
        if !run.is_fitting() {
            run.progress.samples += outcome.samples;
        }
        outcome.media.iter().try_for_each(|(name, media)| run.log_media(name, media))?;
        for (name, entry) in &outcome.logs {
            epoch.add(name, entry)?;
            if entry.on_step {
                batch.add(name, entry)?;
            }
        }
        if !batch.0.is_empty() && !run.is_sanity_checking() {
            run.logs.publish(&batch, Span::Step, suffix, &run.progress)?;
            run.logs.write_row_at(run.progress.eval_batches, run.progress.epoch)?;
            run.progress.eval_batches += 1;
        }
        Ok(())
    }
}
