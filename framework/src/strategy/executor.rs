use std::sync::Arc;

use super::{Call, MemoryPlan, Outcome, Task};
use crate::Result;
use crate::nn::Gradients;
use crate::tensors::Tensors;

/// A strategy at work. In a job of several processes, all of them call its methods in the same order.
pub trait Executor {
    /// Runs every task and returns their outcomes in the same order, or the first error. Tasks of
    /// one replica must run in order, and a task must add to the same gradients in every run.
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>>;

    /// The gradients that tasks have added to: one set or more, which are summed in order.
    fn gradients(&mut self) -> &mut [Gradients];

    /// Makes all the updates of a call. By default they are synchronous: every replica gets the
    /// update of the mean gradient.
    fn train(&mut self, call: &mut Call) -> Result<()> {
        while let Some(mut turn) = call.next_turn()? {
            if turn.accumulate_and_reduce(self)? {
                turn.clip(self)?;
                turn.apply(self)?;
            }
        }
        Ok(())
    }

    /// Puts into the model the weights to evaluate, save and export, if it does not have them already.
    fn publish_weights(&mut self) -> Result<()> {
        Ok(())
    }

    /// Undoes [`Self::publish_weights`] before training goes on, so that evaluating changes nothing.
    fn withdraw_weights(&mut self) -> Result<()> {
        Ok(())
    }

    /// What it needs from a checkpoint to carry on. It is asked while its weights are published, and
    /// the tensors of all processes are saved together.
    fn save_state(&self) -> Result<Tensors> {
        Ok(Tensors::new())
    }

    /// Takes back what all processes saved, on the CPU, once the model has the published weights.
    /// Afterwards they count as withdrawn. It is not called if the
    /// [algorithm](super::Strategy::algorithm) or the number of micro batches in an update has changed.
    fn load_state(&mut self, _state: Tensors) -> Result<()> {
        Ok(())
    }

    /// The plan, if it has compiled one.
    fn plan(&self) -> Option<&MemoryPlan> {
        None
    }

    /// A number for each parameter, to update them in groups, one after another.
    fn update_groups(&self) -> Option<Arc<[usize]>> {
        None
    }
}
