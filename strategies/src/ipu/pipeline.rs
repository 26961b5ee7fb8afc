//! One replica's micro batches on their way through its IPUs.
//!
//! Each micro batch runs the module's ordinary step and backward pass on a thread of its own, and
//! holds one IPU at a time. With S forward stages, it passes through 2S - 1 *slots*: the forward
//! stages, and then the same in reverse for the backward pass, with one slot for both passes of the
//! last stage. Micro batch m has slot p in *cycle* m + p. With two stages and three micro batches:
//!
//! ```text
//! cycle                                  0   1   2   3   4
//! slot 0, IPU 0: forward                 m0  m1  m2
//! slot 1, IPU 1: forward and backward        m0  m1  m2
//! slot 2, IPU 0: backward                        m0  m1  m2
//! ```
//!
//! Each IPU serves its slots in the order of their cycles, and within a cycle from the top down. That
//! bounds the stashes and fixes the order of every sum. There is no barrier between cycles: a micro
//! batch waits only for those that come before it on the IPU that it needs.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use candle_lightning::nn::block::{self, Entry, Scheduler};
use candle_lightning::nn::{Gradients, parallel};
use candle_lightning::strategy::{Outcome, Span, Task};
use candle_lightning::{Error, Result};
use parking_lot::{Condvar, Mutex};

/// The way that every micro batch takes through a replica, in training or in inference.
pub(super) struct Route {
    /// The forward stage of each block, by name.
    pub stage_of_block: BTreeMap<String, usize>,
    /// For each forward stage, whether its blocks run again for the backward pass.
    pub recomputes: Vec<bool>,
    /// The IPU of each slot. Inference has only the forward ones.
    pub slots: Vec<usize>,
    /// For each IPU, the bytes that one kernel may take as scratch.
    pub scratch_limits: Vec<usize>,
    pub is_training: bool,
    /// Whether several micro batches are in flight at once.
    pub is_pipelined: bool,
    /// Whether the profiler wants a span for each slot.
    pub is_traced: bool,
}

/// A task, and its number among those of its replica.
struct MicroBatch {
    index: usize,
    task: Task,
}

impl Route {
    /// Runs one replica's tasks, and returns their outcomes in the same order.
    pub fn run(self: &Arc<Self>, tasks: Vec<Task>, gradients: &Gradients) -> Result<Vec<Outcome>> {
        let batches = tasks.into_iter().enumerate().map(|(index, task)| MicroBatch { index, task });
        if self.is_pipelined {
            self.run_pipelined(batches.collect(), gradients)
        } else {
            batches.map(|batch| self.run_micro_batch(batch, None, gradients)).collect()
        }
    }

    fn run_pipelined(
        self: &Arc<Self>,
        batches: Vec<MicroBatch>,
        gradients: &Gradients,
    ) -> Result<Vec<Outcome>> {
        let schedule = Arc::new(Schedule::new(batches.len(), self.slots.len()));

        // With n slots, micro batch m + n starts in the cycle after m ends, so they can share a thread.
        let threads = self.slots.len().min(batches.len());
        let mut queues: Vec<Vec<MicroBatch>> = (0..threads).map(|_| Vec::new()).collect();
        for batch in batches {
            queues[batch.index % threads].push(batch);
        }

        let run_queue = |queue| self.run_queue(queue, &schedule, gradients);
        let by_thread = parallel::map_concurrently(queues, run_queue).map_err(|error| {
            Error::Config(format!("cannot start a pipeline's {threads} threads: {error}"))
        })?;
        let by_index: BTreeMap<usize, Result<Outcome>> = by_thread.into_iter().flatten().collect();
        by_index.into_values().collect()
    }

    /// Runs one thread's micro batches, and returns their outcomes by index. Those that come after a
    /// failed one are left out.
    fn run_queue(
        self: &Arc<Self>,
        queue: Vec<MicroBatch>,
        schedule: &Arc<Schedule>,
        gradients: &Gradients,
    ) -> BTreeMap<usize, Result<Outcome>> {
        let mut outcomes = BTreeMap::new();
        for batch in queue {
            let index = batch.index;
            if !schedule.is_cancelled(index) {
                let outcome = self.run_micro_batch(batch, Some(schedule.clone()), gradients);
                if outcome.is_err() {
                    schedule.cancel_after(index);
                }
                outcomes.insert(index, outcome);
            }
            // Whatever became of it, the others must not go on waiting for it.
            schedule.advance(index, self.slots.len());
        }
        outcomes
    }

    /// Without a `schedule`, the micro batch has all the IPUs to itself and never waits.
    fn run_micro_batch(
        self: &Arc<Self>,
        batch: MicroBatch,
        schedule: Option<Arc<Schedule>>,
        gradients: &Gradients,
    ) -> Result<Outcome> {
        let replica = batch.task.replica();
        let in_flight = MicroBatchInFlight::new(batch.index, self.clone(), schedule);
        let mut outcome = batch.task.scheduled(in_flight.clone()).run(gradients)?;
        if self.is_traced {
            in_flight.add_spans(replica, &mut outcome);
        }
        Ok(outcome)
    }

    fn last_slot(&self) -> usize {
        self.slots.len() - 1
    }

    /// The slot in which the backward pass goes through a forward `stage`.
    fn backward_slot(&self, stage: usize) -> usize {
        self.last_slot().saturating_sub(stage)
    }

    /// What the profiler calls the work in a slot.
    fn slot_name(&self, slot: usize) -> &'static str {
        let last_stage = self.recomputes.len() - 1;
        if !self.is_training {
            "evaluation"
        } else if slot < last_stage {
            "forward"
        } else if slot == last_stage {
            "forward and backward"
        } else {
            "backward"
        }
    }
}

/// Has the micro batches of one replica take turns on its IPUs.
struct Schedule {
    positions: Mutex<Positions>,
    /// Signalled whenever the positions change.
    advanced: Condvar,
    /// The lowest index of a micro batch that has failed, or `usize::MAX`.
    first_failure: AtomicUsize,
}

/// How far the micro batches have come.
struct Positions {
    /// The slot that each micro batch holds or waits for; past the last slot once it has ended.
    slot_of_batch: Vec<usize>,
    /// For each slot, how many micro batches have left it, counted from the first without a gap.
    departures: Vec<usize>,
}

impl Schedule {
    fn new(batches: usize, slots: usize) -> Self {
        let positions = Positions { slot_of_batch: vec![0; batches], departures: vec![0; slots] };
        Self {
            positions: Mutex::new(positions),
            advanced: Condvar::new(),
            first_failure: AtomicUsize::new(usize::MAX),
        }
    }

    /// Has `batch` give up every slot before `slot`, also those that its step has skipped.
    fn advance(&self, batch: usize, slot: usize) {
        let mut positions = self.positions.lock();
        positions.slot_of_batch[batch] = slot;
        positions.count_departures();
        self.advanced.notify_all();
    }

    /// Blocks until the IPU of `slot` is free for `batch`.
    fn wait_for_turn(&self, batch: usize, slot: usize, ipu_of_slot: &[usize]) {
        let mut positions = self.positions.lock();
        while !positions.has_turn(batch, slot, ipu_of_slot) {
            self.advanced.wait(&mut positions);
        }
    }

    /// Earlier micro batches still run, so that the error that is reported does not depend on timing.
    fn cancel_after(&self, failed_batch: usize) {
        self.first_failure.fetch_min(failed_batch, Ordering::Relaxed);
    }

    fn is_cancelled(&self, batch: usize) -> bool {
        batch >= self.first_failure.load(Ordering::Relaxed)
    }
}

impl Positions {
    fn count_departures(&mut self) {
        for (slot, departures) in self.departures.iter_mut().enumerate() {
            let remaining = &self.slot_of_batch[*departures..];
            *departures += remaining.iter().take_while(|&&position| position > slot).count();
        }
    }

    /// Whether the IPU of `slot` has done all the work that it serves before `batch` in that slot.
    fn has_turn(&self, batch: usize, slot: usize, ipu_of_slot: &[usize]) -> bool {
        let cycle = batch + slot;
        for (other_slot, &ipu) in ipu_of_slot.iter().enumerate() {
            if ipu != ipu_of_slot[slot] {
                continue;
            }
            // An earlier slot must have served this cycle too, and the others only those before it.
            let cycles_due = if other_slot < slot { cycle + 1 } else { cycle };
            // Slot p serves its first micro batch in cycle p.
            let batches_due = cycles_due.saturating_sub(other_slot).min(self.slot_of_batch.len());
            if self.departures[other_slot] < batches_due {
                return false;
            }
        }
        true
    }
}

/// Moves a micro batch from slot to slot, as its passes cross from one stage to another.
struct MicroBatchInFlight {
    index: usize,
    route: Arc<Route>,
    schedule: Option<Arc<Schedule>>,
    /// The slots that it has held so far. It holds the last one now.
    stays: Mutex<Vec<Stay>>,
    /// For the callbacks that it leaves for the backward pass.
    this: Weak<Self>,
}

/// The time for which a micro batch held a slot.
struct Stay {
    slot: usize,
    start: Instant,
    end: Option<Instant>,
}

impl MicroBatchInFlight {
    fn new(index: usize, route: Arc<Route>, schedule: Option<Arc<Schedule>>) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            index,
            route,
            schedule,
            stays: Mutex::default(),
            this: this.clone(),
        })
    }

    fn current_slot(&self) -> Option<usize> {
        self.stays.lock().last().map(|stay| stay.slot)
    }

    /// Gives up the current slot and waits for `slot`, if that is a later one: it never goes back.
    fn move_to(&self, slot: usize) {
        if self.current_slot().is_some_and(|current| current >= slot) {
            return;
        }
        if let Some(stay) = self.stays.lock().last_mut() {
            stay.end = Some(Instant::now());
        }
        if let Some(schedule) = &self.schedule {
            schedule.advance(self.index, slot);
            schedule.wait_for_turn(self.index, slot, &self.route.slots);
        }
        let ipu = self.route.slots[slot];
        block::limit_scratch(self.route.scratch_limits[ipu]);
        self.stays.lock().push(Stay { slot, start: Instant::now(), end: None });
    }

    /// A callback that makes the move to `slot`.
    fn move_later_to(&self, slot: usize) -> Arc<dyn Fn() + Send + Sync> {
        let this = self.this.clone();
        Arc::new(move || {
            if let Some(this) = this.upgrade() {
                this.move_to(slot);
            }
        })
    }

    /// Tells the profiler when it was on which IPU. Those are numbered over all replicas.
    fn add_spans(&self, replica: usize, outcome: &mut Outcome) {
        let ipus_per_replica = self.route.scratch_limits.len();
        for stay in self.stays.lock().iter() {
            outcome.add_span(Span {
                device: replica * ipus_per_replica + self.route.slots[stay.slot],
                name: self.route.slot_name(stay.slot),
                batch: self.index,
                times: [stay.start, stay.end.unwrap_or_else(Instant::now)],
            });
        }
    }
}

impl Scheduler for MicroBatchInFlight {
    fn start(&self) {
        self.move_to(0);
    }

    fn enter(&self, block: &str) -> Entry {
        // In the forward pass, a slot has the number of its stage. A block that the plan does not
        // know, or that it has in an earlier stage, runs where the micro batch is.
        let previous_stage = self.current_slot().unwrap_or(0);
        let stage = match self.route.stage_of_block.get(block) {
            Some(&planned) => planned.max(previous_stage),
            None => previous_stage,
        };
        self.move_to(stage);

        // The backward pass crosses the same boundary the other way.
        let on_return = if self.route.is_training && stage > previous_stage {
            Some(self.move_later_to(self.route.backward_slot(previous_stage)))
        } else {
            None
        };
        Entry { recompute: self.route.recomputes.get(stage) == Some(&true), on_return }
    }

    fn end_backward(&self) {
        self.move_to(self.route.last_slot());
    }
}
