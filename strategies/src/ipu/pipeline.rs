//! One replica's micro batches on their way through its IPUs.
//!
//! Each runs the module's ordinary step and backward pass on a thread of its own, and holds one IPU at
//! a time. With S forward stages there are 2S - 1 *slots*: the last forward stage and the first backward
//! one are the same. Micro batch m has slot p in cycle m + p, and each IPU serves its slots in the
//! order of their cycles. That bounds the stashes and fixes the order of every sum, and as no IPU waits
//! for a cycle that it has no part in, it needs no barrier.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use candle_lightning::nn::block::{self, Entry, Scheduler};
use candle_lightning::nn::{Gradients, parallel};
use candle_lightning::strategy::{Outcome, Span, Task};
use candle_lightning::{Error, Result};
use parking_lot::{Condvar, Mutex};

/// The way through a replica, in training or in inference.
pub(super) struct Route {
    pub stage_of_block: BTreeMap<String, usize>,
    /// For each forward stage.
    pub recomputes: Vec<bool>,
    /// The IPU of each slot.
    pub slots: Vec<usize>,
    /// For each IPU.
    pub scratch_limits: Vec<usize>,
    pub is_training: bool,
    pub is_pipelined: bool,
    pub is_traced: bool,
}

impl Route {
    /// In the order of the tasks.
    pub fn run(self: &Arc<Self>, tasks: Vec<Task>, gradients: &Gradients) -> Result<Vec<Outcome>> {
        if !self.is_pipelined {
            return tasks
                .into_iter()
                .enumerate()
                .map(|(batch, task)| self.fly(batch, task, None, gradients))
                .collect();
        }
        // A micro batch starts a cycle after the one that many before it has ended.
        let threads = self.slots.len().min(tasks.len());
        let (board, first_failure) =
            (Arc::new(Board::new(tasks.len(), self.slots.len())), AtomicUsize::new(usize::MAX));
        let mut queues: Vec<_> = (0..threads).map(|_| Vec::new()).collect();
        tasks
            .into_iter()
            .enumerate()
            .for_each(|(batch, task)| queues[batch % threads].push((batch, task)));
        let fly = |(batch, task): (usize, Task)| {
            let outcome = (batch < first_failure.load(Ordering::Relaxed))
                .then(|| self.fly(batch, task, Some(board.clone()), gradients));
            if let Some(Err(_)) = outcome {
                first_failure.fetch_min(batch, Ordering::Relaxed);
            }
            board.leave_for(batch, self.slots.len());
            Some((batch, outcome?))
        };
        let by_thread = parallel::map_concurrently(queues, |queue| {
            queue.into_iter().filter_map(fly).collect::<Vec<_>>()
        });
        let by_thread = by_thread.map_err(|error| {
            Error::Config(format!("cannot start a pipeline's {threads} threads: {error}"))
        })?;
        by_thread.into_iter().flatten().collect::<BTreeMap<_, _>>().into_values().collect()
    }

    fn fly(
        self: &Arc<Self>,
        batch: usize,
        task: Task,
        board: Option<Arc<Board>>,
        gradients: &Gradients,
    ) -> Result<Outcome> {
        let first_ipu = task.replica() * self.scratch_limits.len();
        let flight = Arc::new_cyclic(|own| Flight {
            route: self.clone(),
            board,
            batch,
            held: Mutex::default(),
            own: own.clone(),
        });
        let mut outcome = task.scheduled(flight.clone()).run(gradients)?;
        if self.is_traced {
            let last_forward = self.recomputes.len() - 1;
            for &(slot, start, end) in flight.held.lock().iter() {
                let name = match slot {
                    _ if !self.is_training => "evaluation",
                    _ if slot < last_forward => "forward",
                    _ if slot == last_forward => "forward and backward",
                    _ => "backward",
                };
                outcome.add_span(Span {
                    device: first_ipu + self.slots[slot],
                    name,
                    batch,
                    times: [start, end.unwrap_or_else(Instant::now)],
                });
            }
        }
        Ok(outcome)
    }
}

/// Where each micro batch is.
struct Board {
    state: Mutex<Positions>,
    moved: Condvar,
}

struct Positions {
    /// The slot that each micro batch holds or waits for.
    of_batch: Vec<usize>,
    /// For each slot, how many micro batches from the first on have left it behind.
    passed: Vec<usize>,
}

impl Board {
    fn new(batches: usize, slots: usize) -> Self {
        Self {
            state: Mutex::new(Positions { of_batch: vec![0; batches], passed: vec![0; slots] }),
            moved: Condvar::new(),
        }
    }

    /// Gives up every slot before `slot`, also those that a step has skipped.
    fn leave_for(&self, batch: usize, slot: usize) {
        let Positions { of_batch, passed } = &mut *self.state.lock();
        of_batch[batch] = slot;
        for (slot, passed) in passed.iter_mut().enumerate() {
            *passed += of_batch[*passed..].iter().take_while(|&&position| position > slot).count();
        }
        self.moved.notify_all();
    }

    /// Waits for all that come before it on the slot's IPU. Within a cycle, earlier slots do.
    fn wait_for(&self, batch: usize, slot: usize, ipus: &[usize]) {
        self.moved.wait_while(&mut self.state.lock(), |Positions { of_batch, passed }| {
            let due = |other: usize| {
                (batch + slot + usize::from(other < slot)).saturating_sub(other).min(of_batch.len())
            };
            (0..ipus.len()).any(|other| ipus[other] == ipus[slot] && passed[other] < due(other))
        });
    }
}

/// One micro batch.
struct Flight {
    route: Arc<Route>,
    board: Option<Arc<Board>>,
    batch: usize,
    /// The slots so far, with when each was taken and given up.
    held: Mutex<Vec<(usize, Instant, Option<Instant>)>>,
    own: Weak<Flight>,
}

impl Flight {
    fn slot(&self) -> Option<usize> {
        self.held.lock().last().map(|held| held.0)
    }

    /// A micro batch never goes back.
    fn move_to(&self, slot: usize) {
        if self.slot() >= Some(slot) {
            return;
        }
        if let Some((_, _, end)) = self.held.lock().last_mut() {
            *end = Some(Instant::now());
        }
        if let Some(board) = &self.board {
            board.leave_for(self.batch, slot);
            board.wait_for(self.batch, slot, &self.route.slots);
        }
        block::limit_scratch(self.route.scratch_limits[self.route.slots[slot]]);
        self.held.lock().push((slot, Instant::now(), None));
    }
}

impl Scheduler for Flight {
    fn start(&self) {
        self.move_to(0);
    }

    fn enter(&self, block: &str) -> Entry {
        let (route, from) = (&self.route, self.slot().unwrap_or(0));
        let stage = route.stage_of_block.get(block).map_or(from, |&stage| stage.max(from));
        self.move_to(stage);
        let (own, backward_slot) = (self.own.clone(), (route.slots.len() - 1).saturating_sub(from));
        let on_return =
            move || own.upgrade().into_iter().for_each(|flight| flight.move_to(backward_slot));
        Entry {
            recompute: route.recomputes.get(stage) == Some(&true),
            on_return: (route.is_training && stage > from).then(|| Arc::new(on_return) as _),
        }
    }

    fn end_backward(&self) {
        self.move_to(self.route.slots.len() - 1);
    }
}
