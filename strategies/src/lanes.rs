//! Replicas on threads.
//!
//! There is a *lane* for each replica or, if replicas outnumber threads, for each thread. A lane
//! runs its replicas one after another and adds them to one set of gradients, so extra replicas cost
//! neither threads nor gradient memory, and the order of every sum is fixed.

use std::collections::BTreeMap;

use candle_lightning::Result;
use candle_lightning::nn::{Gradients, parallel};
use candle_lightning::strategy::{Outcome, Setup, Task};

/// A lane takes this many tasks between two waits for the others: enough to even out their
/// lengths, and few enough that a long accumulation is not in memory all at once.
const TASKS_PER_ROUND: usize = 8;

/// Runs one replica's tasks.
pub(crate) type Runner<'a> = &'a (dyn Fn(Vec<Task>, &Gradients) -> Result<Vec<Outcome>> + Sync);

/// How replicas share the threads.
#[derive(Clone, Copy)]
pub(crate) struct Lanes {
    count: usize,
    /// For each of a replica's devices.
    threads: usize,
}

impl Lanes {
    pub fn new(replicas: usize, devices_each: usize) -> Self {
        let count = (parallel::threads() / devices_each).clamp(1, replicas);
        Self { count, threads: parallel::threads().div_ceil(count * devices_each) }
    }

    pub fn new_gradients(self, replicas: usize, setup: &Setup) -> Result<Vec<Gradients>> {
        let sets = if setup.needs_own_gradients { replicas } else { self.count };
        (0..sets).map(|_| Ok(Gradients::new(setup.parameters)?)).collect()
    }

    /// Runs the tasks a round at a time or, if they `must_be_whole` for each replica, all in one.
    pub fn run(
        self,
        tasks: &mut dyn Iterator<Item = Task>,
        must_be_whole: bool,
        gradients: &[Gradients],
        runner: Runner,
    ) -> Result<Vec<Outcome>> {
        let round = if must_be_whole { usize::MAX } else { TASKS_PER_ROUND * self.count };
        let (mut tasks, mut outcomes) = (tasks.peekable(), Vec::new());
        while tasks.peek().is_some() {
            outcomes.extend(self.run_round(tasks.by_ref().take(round), gradients, runner)?);
        }
        Ok(outcomes)
    }

    fn run_round(
        self,
        tasks: impl Iterator<Item = Task>,
        gradients: &[Gradients],
        runner: Runner,
    ) -> Result<Vec<Outcome>> {
        let mut lanes = BTreeMap::<usize, BTreeMap<usize, (Vec<usize>, Vec<Task>)>>::new();
        for (position, task) in tasks.enumerate() {
            let replica = task.replica();
            lanes
                .entry(replica % self.count)
                .or_default()
                .entry(replica)
                .or_default()
                .extend([(position, task)]);
        }
        let by_lane = parallel::map(lanes.into_values(), |replicas| {
            let mut outcomes = Vec::new();
            for (replica, (positions, tasks)) in replicas {
                let own = parallel::with_threads(self.threads, || {
                    runner(tasks, &gradients[replica % gradients.len()])
                })?;
                outcomes.extend(positions.into_iter().zip(own));
            }
            Ok(outcomes)
        });
        let mut outcomes: Vec<_> =
            by_lane.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        outcomes.sort_by_key(|(position, _)| *position);
        Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
    }
}
