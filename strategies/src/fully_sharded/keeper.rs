//! A process's part of a sharded model, and the threads that use it.
//!
//! With several GPUs, each has a thread. The one that talks to other processes leads: a [round](super::rounds) begins when it
//! and every worker that is still running have asked for one.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::{fmt, thread};

use candle_lightning::candle::{self, Device, Tensor};
use candle_lightning::nn::sharding::{Access, Lease, Shard, Sharder};
use candle_lightning::nn::{Gradients, Parameter, parallel};
use candle_lightning::strategy::Group;
use candle_lightning::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::lease::Holdings;
use super::rounds::{self, Server, Wish};
use super::state::State;

thread_local! {
    static IS_WORKER: Cell<bool> = const { Cell::new(false) };
}

pub(super) struct Keeper {
    group: Group,
    /// The number of its model in the job.
    model: usize,
    state: Mutex<State>,
    /// Announces a change among the workers.
    changed: Condvar,
}

impl Keeper {
    pub fn new(group: Group) -> Arc<Self> {
        let state = Mutex::new(State::new(&group));
        Arc::new_cyclic(|keeper: &Weak<Self>| {
            let processes = group.processes();
            let model =
                if processes.count() > 1 { rounds::register(processes, keeper.clone()) } else { 0 };
            Self { group, model, state, changed: Condvar::new() }
        })
    }

    pub fn has_blocks(&self) -> bool {
        !self.state.lock().blocks.is_empty()
    }

    /// For each device, its share of the gradients of these `parameters`.
    pub fn empty_shares(&self, parameters: &[Parameter]) -> Result<Vec<Gradients>> {
        let share = |local| Ok(Gradients::of_share(parameters, self.group.member(local))?);
        (0..self.group.devices().len()).map(share).collect()
    }

    /// Adds the gradients of all processes to these `shares`, until [`Self::finish_sums`].
    pub fn start_sums(&self, shares: Vec<Gradients>) {
        self.state.lock().sums.restart(shares);
    }

    /// Waits for the other processes' gradients, and returns the shares.
    pub fn finish_sums(&self) -> Result<Vec<Gradients>> {
        self.group.processes().barrier()?;
        let mut state = self.state.lock();
        state.settle()?;
        Ok(std::mem::take(&mut state.sums.shares))
    }

    /// Runs a `job` whose backward passes add to these `sums`, one for each device. Rounds take from those what they have.
    pub fn taking_gradients_from<R>(&self, sums: &[Arc<Gradients>], job: impl FnOnce() -> R) -> R {
        self.state.lock().sums.sources = sums.to_vec();
        let result = job();
        self.state.lock().sums.sources.clear();
        result
    }

    /// Sends what a backward pass has left since its last round.
    pub fn send_gradients(&self) -> Result<()> {
        self.ask_for_round(&mut self.state.lock())
    }

    /// Runs the `job` on the first of the `items` here, and on each other on a worker.
    pub fn on_threads<I: Send, R: Send>(
        &self,
        items: Vec<I>,
        job: impl Fn(I) -> Result<R> + Sync,
    ) -> Result<Vec<R>> {
        let mut items = items.into_iter();
        let own = items.next();
        thread::scope(|scope| {
            let mut workers = Vec::new();
            for item in items {
                let (shift, job) = (Shift::begin(self), &job);
                let work = move || {
                    let _shift = shift;
                    IS_WORKER.set(true);
                    job(item)
                };
                let builder = thread::Builder::new().stack_size(parallel::STACK_BYTES);
                workers.push(builder.spawn_scoped(scope, work).map_err(Error::other));
            }
            let own = own.map(&job);
            self.lead_workers_to_their_end();
            let others = workers.into_iter().map(|worker| {
                worker?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            own.into_iter().chain(others).collect()
        })
    }

    fn lead_workers_to_their_end(&self) {
        let mut state = self.state.lock();
        while self.await_workers(&mut state) > 0 {
            self.lead_round(&mut state);
        }
    }

    /// Waits until every worker has asked for a round or has ended, and returns how many have asked.
    fn await_workers(&self, state: &mut MutexGuard<State>) -> usize {
        self.changed.wait_while(state, |state| state.workers.waiting < state.workers.running);
        state.workers.waiting
    }

    fn ask_for_round(&self, state: &mut MutexGuard<State>) -> Result<()> {
        if IS_WORKER.get() {
            let rounds = state.workers.rounds;
            state.workers.waiting += 1;
            self.changed.notify_all();
            self.changed.wait_while(state, |state| state.workers.rounds == rounds);
        } else {
            self.await_workers(state);
            self.lead_round(state);
        }
        state.check()
    }

    /// Makes whole all that any lease holds. The workers go on whatever comes of it.
    fn lead_round(&self, state: &mut State) {
        let round = |state: &mut State| {
            let (held, expected) = (state.held(), state.expected());
            state.blocks.keep_only(&(&held | &expected))?;
            let wish = Wish {
                needed: state.blocks.missing(&held),
                expected: state.blocks.missing(&expected),
                gradients: state.sums.unsent(),
            };
            rounds::call(self.group.processes(), (self.model, wish), |wish| state.grant(wish))?;
            state.blocks.finish_gathering(&held)
        };
        state.guarded(round);
        state.workers.waiting = 0;
        state.workers.rounds += 1;
        self.changed.notify_all();
    }
}

impl Server for Keeper {
    fn serve(&self, wish: Wish) -> Result<()> {
        let mut state = self.state.lock();
        state.guarded(|state| {
            state.blocks.keep_only(&state.wanted())?;
            state.grant(wish)
        });
        state.check()
    }

    #[cfg(feature = "mpi")]
    fn settle(&self) -> Result<()> {
        self.state.lock().settle()
    }
}

impl Sharder for Keeper {
    fn devices(&self) -> &[Device] {
        self.group.devices()
    }

    fn shard(&self, weights: Vec<Vec<Tensor>>) -> candle::Result<Vec<Vec<Shard>>> {
        self.state.lock().blocks.add(weights).map_err(candle::Error::wrap)
    }

    fn lend(
        self: Arc<Self>,
        access: Access,
        job: &mut dyn FnMut(Arc<dyn Lease>),
    ) -> candle::Result<()> {
        let mut state = self.state.lock();
        let number = state.leases.keys().last().map_or(0, |last| last + 1);
        state.leases.insert(number, Holdings::new(access));
        drop(state);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            job(Arc::new(Leased { keeper: self.clone(), number }))
        }));
        let mut state = self.state.lock();
        state.leases.remove(&number);
        state.guarded(|state| state.blocks.keep_only(&state.wanted()));
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        state.check().map_err(candle::Error::wrap)
    }
}

impl fmt::Debug for Keeper {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Keeper").field("group", &self.group).finish_non_exhaustive()
    }
}

/// Counts a worker as running for as long as it lives.
struct Shift<'a>(&'a Keeper);

impl<'a> Shift<'a> {
    fn begin(keeper: &'a Keeper) -> Self {
        keeper.state.lock().workers.running += 1;
        Self(keeper)
    }
}

impl Drop for Shift<'_> {
    fn drop(&mut self) {
        self.0.state.lock().workers.running -= 1;
        self.0.changed.notify_all();
    }
}

struct Leased {
    keeper: Arc<Keeper>,
    number: usize,
}

impl Leased {
    /// Makes whole the blocks of these `tensors`, which stay so until they are left if they `are_entered`.
    fn request(&self, tensors: &[&Tensor], are_entered: bool) -> candle::Result<()> {
        let mut state = self.keeper.state.lock();
        let blocks = state.blocks.owners_of(tensors);
        let State { leases, history, .. } = &mut *state;
        let holdings = leases.get_mut(&self.number).expect("a lease ends with its job");
        holdings.entered.extend(are_entered.then(|| blocks.clone()));
        let may_change = holdings.access == Access::Change;
        if holdings.request(blocks.clone(), history) {
            self.keeper.ask_for_round(&mut state).map_err(candle::Error::wrap)?;
            if may_change {
                state.blocks.note_changes(&blocks);
            }
        }
        Ok(())
    }
}

impl Lease for Leased {
    fn covers(&self, tensor: &Tensor) -> bool {
        !self.keeper.state.lock().blocks.owners_of(&[tensor]).is_empty()
    }

    fn need(&self, tensors: &[&Tensor]) -> candle::Result<()> {
        self.request(tensors, false)
    }

    fn enter(&self, weights: &[&Tensor]) -> candle::Result<()> {
        self.request(weights, true)
    }

    fn leave(&self) {
        if let Some(holdings) = self.keeper.state.lock().leases.get_mut(&self.number) {
            holdings.entered.pop();
        }
    }
}
