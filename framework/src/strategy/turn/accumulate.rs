//! Running a turn's micro batches.

use std::ops::Range;

use super::{Turn, is_of_one_batch, two_passes};
use crate::nn::Gradients;
use crate::nn::internal::gradients::Accumulation;
use crate::strategy::call::Host;
use crate::strategy::outcome::TotalWeight;
use crate::strategy::{Executor, Outcome, Runner, Seating, Task};
use crate::{Error, Result};

impl Turn<'_> {
    pub(super) fn prepare(&mut self, sets: &mut [Gradients]) -> Result<()> {
        if std::mem::replace(&mut self.state.has_accumulated, true) {
            return Err(Error::other("the strategy must accumulate only once in a turn"));
        }
        self.align_copies()?;
        if !self.updater.rules.trains_model() {
            self.updater.align_buffers()?;
        }
        let rule = self.accumulation();
        for gradients in sets {
            gradients.restart(rule);
        }
        Ok(())
    }

    fn accumulation(&self) -> Accumulation {
        self.updater.rules.numerics.accumulation(self.unit_weight(), self.state.loss_scale)
    }

    /// The parameters of other optimizers are frozen meanwhile, so that they get no gradient.
    pub(super) fn run_tasks(&mut self, executor: &mut (impl Executor + ?Sized)) -> Result<()> {
        let mut resting = Vec::new();
        for (position, parameter) in self.updater.parameters.iter().enumerate() {
            if parameter.is_trainable() && self.state.trained.binary_search(&position).is_err() {
                parameter.set_trainable(false);
                resting.push(parameter);
            }
        }
        let rule = self.accumulation();
        let updater = &*self.updater;
        let mut runner = Seated { executor, seating: &updater.rules.seating, rule };
        let chaining = &mut self.state.start.chaining;
        let mut run = |tasks: &mut dyn Iterator<Item = Task>| match &updater.shared_buffers {
            Some(buffers) => buffers.run(chaining, tasks, &mut runner),
            None => runner.run(tasks),
        };
        let mut tasks = Tasks { host: self.host, end: None };
        let takes_two_passes = updater.rules.takes_two_passes();
        let outcomes = if takes_two_passes {
            two_passes::run(updater, tasks.by_ref().collect(), &mut run)
        } else {
            run(&mut tasks)
        };
        for parameter in resting {
            parameter.set_trainable(true);
        }
        // Between two passes, the other processes are waiting at an exchange that a failed step never reaches.
        let can_reach_exchange =
            updater.instances.count() > 1 && !(takes_two_passes && outcomes.is_err());
        match tasks.end.transpose().and(outcomes) {
            Ok(outcomes) => self.state.outcomes = outcomes,
            Err(error) if can_reach_exchange && is_of_one_batch(&error) => {
                self.state.failure = Some(error)
            }
            Err(error) => return Err(error),
        }
        self.collect_statistics()
    }

    pub(super) fn unit_weight(&self) -> f64 {
        let rules = &self.updater.rules;
        rules.numerics.unit_weight(rules.batch_size, rules.batching.batches_per_update())
    }

    pub(super) fn total_of(&self, replicas: Range<usize>) -> TotalWeight {
        let is_own = |outcome: &&Outcome| !outcome.is_remote && replicas.contains(&outcome.replica);
        TotalWeight::of(self.state.outcomes.iter().filter(is_own))
    }

    pub(super) fn align_copies(&mut self) -> Result<()> {
        if self.updater.has_equal_copies() && self.host.take_weight_changes() {
            self.updater.align_copies()?;
        }
        Ok(())
    }
}

/// An executor whose tasks find their replica's tensors in the module.
struct Seated<'a, E: ?Sized> {
    executor: &'a mut E,
    seating: &'a Seating,
    rule: Accumulation,
}

impl<E: Executor + ?Sized> Runner for Seated<'_, E> {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        self.seating.run(tasks, &mut |tasks| self.executor.run(tasks))
    }

    fn start_over(&mut self) {
        for gradients in self.executor.gradients() {
            gradients.restart(self.rule);
        }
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
