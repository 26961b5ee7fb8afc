//! The work that the Trainer hands to an executor.

use super::stopwatch::Timed;
use super::turn::{Turn, TurnState};
use super::{Chaining, Outcome, Task, Updater};
use crate::metrics::{Metric, Number};
use crate::nn::Gradients;
use crate::optim::ScheduledOptimizer;
use crate::{Error, Result};

/// Up to `device_iterations` updates, for [`Executor::train`](super::Executor::train) to make.
///
/// A call ends early at whatever must happen at an exact update: the end of an epoch, a validation, a
/// save or a stop. So its length never changes the results.
pub struct Call<'a> {
    host: &'a mut dyn Host,
    updater: &'a mut Updater,
    turn: Option<TurnState>,
    is_over: bool,
}

/// The Trainer's side of a call: the source of its micro batches, and the sink of its results.
pub(crate) trait Host {
    /// Starts the next optimizer's turn or the next update, unless the call is over.
    fn next_turn(&mut self) -> Result<Option<TurnStart>>;

    /// The optimizer whose turn it is.
    fn optimizer(&self) -> &ScheduledOptimizer;

    /// This process's next micro batch of the turn.
    fn next_task(&mut self) -> Result<Option<Task>>;

    /// Whether this process has a micro batch for a further update of the epoch.
    fn has_more_data(&self) -> bool;

    /// Whether anything but an update may have changed the model's weights since it was last asked.
    fn take_weight_changes(&mut self) -> bool;

    /// Takes the mean loss of the turn.
    fn set_loss(&mut self, loss: Metric);

    /// Takes the automatic loss scale that the turn used, and the one for the next update.
    fn set_loss_scale(&mut self, used: f64, next: f64) -> Result<()>;

    /// Counts the turn as skipped, with a `warning` unless that is routine. Its forward passes were
    /// sound, so what they did to the buffers stays.
    fn count_skipped(&mut self, warning: Option<String>) -> Result<()>;

    /// Ends the run, or skips the turn and restores the buffers, as the settings say. `what` says which
    /// value is not finite.
    fn refuse_non_finite(&mut self, what: String) -> Result<()>;

    /// Lets hooks see a reduced gradient: one set, or this process's shares. Returns whether they may have changed it.
    fn show_gradients(&mut self, sets: &mut [Gradients], norm: Number) -> Result<bool>;

    /// Notes that all processes know of the error that ends this turn, and none has changed its weights.
    fn note_common_failure(&mut self);

    fn end_turn(&mut self, result: TurnResult) -> Result<()>;
}

/// Which turn begins.
#[derive(Clone, Copy)]
pub(crate) struct TurnStart {
    pub epoch: usize,
    pub global_step: usize,
    pub optimizer_idx: usize,
    pub ends_update: bool,
    /// Whether the Trainer can do without knowing, until the call ends, if the turn was finite.
    pub may_go_unchecked: bool,
    /// The loss scale that automatic scaling has reached for this optimizer.
    pub loss_scale: Option<f64>,
    pub chaining: Chaining,
}

/// What came of a turn.
pub(crate) struct TurnResult {
    /// Those of all processes, in the order of the data.
    pub outcomes: Vec<Outcome>,
    /// Whether any process has data left in the epoch.
    pub has_more_data: bool,
    pub has_changed_weights: bool,
    pub are_steps_chained: bool,
    pub timed: Vec<Timed>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(host: &'a mut dyn Host, updater: &'a mut Updater) -> Self {
        Self { host, updater, turn: None, is_over: false }
    }

    /// Reports the previous turn to the Trainer, whose hooks and logs then run, and starts the next.
    /// An update has one turn for each optimizer. `None` ends the call.
    pub fn next_turn(&mut self) -> Result<Option<Turn<'_>>> {
        if let Some(mut state) = self.turn.take() {
            Turn::new(self.host, self.updater, &mut state).end()?;
        }
        if self.is_over {
            return Ok(None);
        }
        let Some(start) = self.host.next_turn()? else {
            self.is_over = true;
            return Ok(None);
        };
        let state = self.turn.insert(TurnState::new(start, self.host.optimizer(), self.updater));
        Ok(Some(Turn::new(self.host, self.updater, state)))
    }

    /// Refuses an executor that has left updates out.
    pub(crate) fn finish(self) -> Result<()> {
        if self.is_over {
            return Ok(());
        }
        Err(Error::other("the strategy must take turns from a call until there are none left"))
    }
}
