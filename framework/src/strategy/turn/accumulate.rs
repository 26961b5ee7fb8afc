//! Running a turn's micro batches.

use super::Turn;
use super::two_passes::{self, RunTasks};
use crate::nn::Gradients;
use crate::strategy::call::Host;
use crate::strategy::outcome::TotalWeight;
use crate::strategy::{Outcome, Task};
use crate::{Error, Result};

impl Turn<'_> {
    pub(super) fn prepare(&mut self, sets: &mut [Gradients]) -> Result<()> {
        if std::mem::replace(&mut self.state.has_accumulated, true) {
            return Err(Error::other("the strategy must accumulate only once in a turn"));
        }
        self.align_copies()?;
        let numerics = &self.updater.rules.numerics;
        let rule = numerics.accumulation(self.unit_weight(), self.state.loss_scale);
        for gradients in sets {
            gradients.restart(rule);
        }
        if self.updater.instances.count() > 1 {
            let sum = &mut self.updater.gradient_sums[self.state.start.optimizer_idx];
            sum.select(&self.updater.parameters, &self.state.trained);
        }
        Ok(())
    }

    /// The parameters of other optimizers are frozen meanwhile, so that they get no gradient.
    pub(super) fn run_tasks(&mut self, run: RunTasks) -> Result<()> {
        let mut resting = Vec::new();
        for (position, parameter) in self.updater.parameters.iter().enumerate() {
            if parameter.is_trainable() && self.state.trained.binary_search(&position).is_err() {
                parameter.set_trainable(false);
                resting.push(parameter);
            }
        }
        let mut tasks = Tasks { host: self.host, end: None };
        let outcomes = if self.updater.rules.takes_two_passes() {
            two_passes::run(self.updater, tasks.by_ref().collect(), run)
        } else {
            run(&mut tasks)
        };
        for parameter in resting {
            parameter.set_trainable(true);
        }
        tasks.end.transpose()?;
        self.state.outcomes = outcomes?;
        Ok(())
    }

    pub(super) fn unit_weight(&self) -> f64 {
        let rules = &self.updater.rules;
        rules.numerics.unit_weight(rules.batch_size, rules.batching.batches_per_update())
    }

    pub(super) fn total_of(&self, replica: usize) -> TotalWeight {
        let is_own = |outcome: &&Outcome| !outcome.is_remote && outcome.replica == replica;
        TotalWeight::of(self.state.outcomes.iter().filter(is_own))
    }

    pub(super) fn align_copies(&mut self) -> Result<()> {
        if self.updater.has_equal_copies && self.host.take_weight_changes() {
            self.updater.align_copies()?;
        }
        Ok(())
    }
}

/// The tasks of a turn as an iterator, which ends at the first error and keeps it.
struct Tasks<'a> {
    host: &'a mut dyn Host,
    end: Option<Result<()>>,
}

impl Iterator for Tasks<'_> {
    type Item = Task;

    fn next(&mut self) -> Option<Task> {
        if self.end.is_none() {
            match self.host.next_task() {
                Ok(Some(task)) => return Some(task),
                Ok(None) => self.end = Some(Ok(())),
                Err(error) => self.end = Some(Err(error)),
            }
        }
        None
    }
}
