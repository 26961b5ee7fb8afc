//! Replicas on threads.
//!
//! There is a *lane* for each replica or, if replicas outnumber threads, for each thread. A lane
//! runs its replicas' tasks in order and adds them to one set of gradients, so extra replicas cost
//! neither threads nor gradient memory, and the order of every sum is fixed.

use std::sync::atomic::{AtomicUsize, Ordering};

use candle_lightning::Result;
use candle_lightning::nn::{Gradients, Parameter, parallel};
use candle_lightning::strategy::{Executor, Outcome, Task};

/// A lane takes this many tasks between two waits for the others: enough to even out their
/// lengths, and few enough that a long accumulation is not in memory all at once.
const TASKS_PER_ROUND: usize = 8;

pub(crate) struct Lanes {
    gradients: Vec<Gradients>,
    threads_each: usize,
}

impl Lanes {
    pub fn new(replicas: usize, parameters: &[Parameter]) -> Result<Self> {
        let lanes = replicas.min(parallel::threads());
        let gradients =
            (0..lanes).map(|_| Ok(Gradients::new(parameters)?)).collect::<Result<_>>()?;
        Ok(Self { gradients, threads_each: parallel::threads().div_ceil(lanes) })
    }

    fn run_round(&mut self, tasks: impl Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        let (lanes, threads) = (self.gradients.len(), self.threads_each);
        let mut queues: Vec<_> = (0..lanes).map(|_| Vec::new()).collect();
        tasks
            .enumerate()
            .for_each(|(position, task)| queues[task.replica() % lanes].push((position, task)));
        // Tasks after a failure are dropped; those before it run, so the same error comes first.
        let first_failure = AtomicUsize::new(usize::MAX);
        let busy =
            queues.into_iter().zip(&mut self.gradients).filter(|(queue, _)| !queue.is_empty());
        let by_lane = parallel::map(busy, |(queue, gradients)| {
            let wanted = queue
                .into_iter()
                .take_while(|(position, _)| *position < first_failure.load(Ordering::Relaxed));
            let run = |(position, task): (usize, Task)| {
                let outcome = task.run(gradients);
                if outcome.is_err() {
                    first_failure.fetch_min(position, Ordering::Relaxed);
                }
                (position, outcome)
            };
            parallel::with_threads(threads, || wanted.map(run).collect::<Vec<_>>())
        });
        let mut outcomes: Vec<_> = by_lane.into_iter().flatten().collect();
        outcomes.sort_by_key(|(position, _)| *position);
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }
}

impl Executor for Lanes {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        let (mut tasks, mut outcomes) = (tasks.peekable(), Vec::new());
        while tasks.peek().is_some() {
            outcomes.extend(
                self.run_round(tasks.by_ref().take(TASKS_PER_ROUND * self.gradients.len()))?,
            );
        }
        Ok(outcomes)
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        &mut self.gradients
    }
}
