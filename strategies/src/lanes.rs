//! Replicas on threads.
//!
//! There is a *lane* for each replica or, if replicas outnumber threads, for each thread or GPU. A lane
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

/// How many of an update's tasks the lanes take at once.
#[derive(Clone, Copy)]
pub(crate) enum Rounds {
    Short,
    /// All of them, as a pipeline needs.
    Whole,
}

/// How replicas share the threads.
#[derive(Clone, Copy)]
pub(crate) struct Lanes {
    count: usize,
    replicas: usize,
    devices_each: usize,
    threads: usize,
}

/// One replica's tasks in a round.
#[derive(Default)]
struct Queue {
    tasks: Vec<Task>,
    /// Where each stands in the round.
    positions: Vec<usize>,
}

impl Lanes {
    pub fn new(replicas: usize, devices_each: usize, setup: &Setup) -> Self {
        let at_once = if setup.gpus > 0 { setup.gpus } else { parallel::threads() / devices_each };
        // Only the calling thread can gather the weights of a sharded model.
        let count = if setup.sharder.is_some() { 1 } else { at_once.clamp(1, replicas) };
        Self { count, replicas, devices_each, threads: parallel::threads() }
    }

    pub fn new_gradients(self, setup: &Setup) -> Result<Vec<Gradients>> {
        let sets = if setup.needs_own_gradients { self.replicas } else { self.count };
        (0..sets).map(|_| Ok(Gradients::new(setup.parameters)?)).collect()
    }

    pub fn run(
        self,
        tasks: &mut dyn Iterator<Item = Task>,
        rounds: Rounds,
        gradients: &[Gradients],
        runner: Runner,
    ) -> Result<Vec<Outcome>> {
        let round_len = match rounds {
            Rounds::Short => TASKS_PER_ROUND * self.count,
            Rounds::Whole => usize::MAX,
        };
        let mut tasks = tasks.peekable();
        let mut outcomes = Vec::new();
        while tasks.peek().is_some() {
            outcomes.extend(self.run_round(tasks.by_ref().take(round_len), gradients, runner)?);
        }
        Ok(outcomes)
    }

    fn run_round(
        self,
        tasks: impl Iterator<Item = Task>,
        gradients: &[Gradients],
        runner: Runner,
    ) -> Result<Vec<Outcome>> {
        // By lane, and then by replica.
        let mut lanes = BTreeMap::<usize, BTreeMap<usize, Queue>>::new();
        let mut is_training = false;
        for (position, task) in tasks.enumerate() {
            is_training = task.is_training();
            let lane = lanes.entry(task.replica() % self.count).or_default();
            let queue = lane.entry(task.replica()).or_default();
            queue.tasks.push(task);
            queue.positions.push(position);
        }
        // Replicas that take turns get the threads of the idle lanes. In evaluation, the tasks of a round depend on
        // the length of a call, which must not change how a sum is rounded.
        let busy_lanes = if is_training { lanes.len() } else { self.count };
        let threads = self.threads.div_ceil(busy_lanes * self.devices_each);
        let by_lane = parallel::map(lanes.into_values(), |queues| -> Result<_> {
            let mut outcomes = Vec::new();
            for (replica, queue) in queues {
                let own_gradients = &gradients[replica % gradients.len()];
                let own = parallel::with_threads(threads, || runner(queue.tasks, own_gradients))?;
                outcomes.extend(queue.positions.into_iter().zip(own));
            }
            Ok(outcomes)
        });
        let mut by_position = BTreeMap::new();
        for outcomes in by_lane {
            by_position.extend(outcomes?);
        }
        Ok(by_position.into_values().collect())
    }
}
