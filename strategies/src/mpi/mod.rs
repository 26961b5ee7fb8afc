//! Instances over MPI.
//!
//! No exchange blocks inside MPI; only starting and finalising do. A rank waits in a loop of ours, where it can move its other
//! exchanges along, watch the clock and answer a roll call.
#![allow(unsafe_code)]

mod exchanges;
mod exit;
mod roll_call;

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use candle_lightning::nn::flat::Exchange;
use candle_lightning::strategy::{Collective, Instances, PendingExchange};
use candle_lightning::{Error, Result};
use exchanges::{Queue, Ticket};
use mpi::Threading;
use mpi::datatype::PartitionMut;
use mpi::request::{Request, Scope, scope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use roll_call::RollCall;

use crate::fully_sharded::serve_peers;

/// MPI counts in 32 bits.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

/// The start of a message travels with its length, so that a short one takes one round trip.
const HEAD_BYTES: usize = 504;

/// A shorter wait is routine, and spends no time on listening for a roll call.
const ROUTINE_WAIT: Duration = Duration::from_millis(100);

/// What any thread may know of the job.
struct Mpi {
    rank: usize,
    machines: Vec<usize>,
}

/// What only the thread that initialised MPI may use.
struct Endpoint {
    world: SimpleCommunicator,
    background: RefCell<Queue>,
    roll_call: RollCall,
    /// How long a wait for the other ranks may take.
    timeout: Cell<Duration>,
}

thread_local! {
    static ENDPOINT: Cell<Option<&'static Endpoint>> = const { Cell::new(None) };
}

pub(crate) fn connect(timeout: Duration) -> Result<Instances> {
    // MPI can be initialised only once in a process, so later calls share the first one's.
    static MPI: OnceLock<Result<Arc<Mpi>, &str>> = OnceLock::new();
    let mpi = MPI.get_or_init(initialise).clone().map_err(Error::other)?;
    endpoint()?.timeout.set(timeout);
    let joined = mpi.machines.len();
    if joined < Instances::launched() {
        return Instances::alone(&format!(
            "MPI sees only {joined}; launch with this MPI's own mpirun, or with srun --mpi=pmix"
        ));
    }
    Ok(Instances::new(mpi))
}

fn initialise() -> Result<Arc<Mpi>, &'static str> {
    let (universe, granted) = mpi::initialize_with_threading(Threading::Funneled)
        .ok_or("other code has initialised MPI already")?;
    // Dropping the universe would finalise, which waits for the others and so would hang after a failure.
    std::mem::forget(universe);
    exit::end_with_the_process();
    if granted < Threading::Funneled {
        return Err(
            "this MPI allows no threads beside its own; use one that grants MPI_THREAD_FUNNELED",
        );
    }
    let world = SimpleCommunicator::world();
    // A machine goes by the lowest rank that it has.
    let mut first_here = world.rank();
    world.split_shared(world.rank()).process_at_rank(0).broadcast_into(&mut first_here);
    let mut machines = vec![0; world.size() as usize];
    world.all_gather_into(&first_here, &mut machines[..]);
    let mpi = Mpi {
        rank: world.rank() as usize,
        machines: machines.into_iter().map(|first| first as usize).collect(),
    };
    // It is never dropped, since MPI may use its buffers and communicators until the process ends.
    ENDPOINT.set(Some(Box::leak(Box::new(Endpoint {
        background: RefCell::new(Queue::new(&world)),
        roll_call: RollCall::new(&world),
        timeout: Cell::new(Duration::MAX),
        world,
    }))));
    Ok(Arc::new(mpi))
}

fn endpoint() -> Result<&'static Endpoint> {
    ENDPOINT.get().ok_or_else(|| {
        Error::other("under MPI, every run must be made on the thread that made the first")
    })
}

impl Endpoint {
    /// Polls `is_done`. A wait that outlasts the timeout, on this rank or another, ends the job.
    fn wait_until(&self, mut is_done: impl FnMut() -> bool) {
        let began = Instant::now();
        while !is_done() {
            self.background.borrow_mut().advance();
            let waited = began.elapsed();
            if waited > self.timeout.get() || (waited > ROUTINE_WAIT && self.roll_call.has_begun())
            {
                self.roll_call.end_job(self.timeout.get());
            }
        }
    }

    fn complete<'a, D: ?Sized>(&self, request: Request<'a, D, impl Scope<'a>>) {
        let mut pending = Some(request);
        self.wait_until(|| {
            pending = pending.take().and_then(|request| request.test().err());
            pending.is_none()
        });
    }
}

impl Collective for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn machines(&self) -> &[usize] {
        &self.machines
    }

    fn exchanges_in_background(&self) -> bool {
        true
    }

    fn start(&self, exchange: Exchange, rows: Vec<f32>) -> Result<Box<dyn PendingExchange>> {
        let mut rows = ManuallyDrop::new(rows);
        // SAFETY: a `Background` lets go of its buffer only when it is done.
        let ticket = unsafe { endpoint()?.background.borrow_mut().start(exchange, &mut rows) };
        Ok(Box::new(Background { ticket, rows }))
    }

    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let endpoint @ Endpoint { world, .. } = endpoint()?;
        serve_peers()?;
        let mut own =
            [&(bytes.len() as u64).to_le_bytes(), &bytes[..bytes.len().min(HEAD_BYTES)]].concat();
        own.resize(size_of::<u64>() + HEAD_BYTES, 0);
        let mut heads = vec![0u8; own.len() * self.machines.len()];
        let (sent, received) = (&own[..], &mut heads[..]);
        scope(|scope| endpoint.complete(world.immediate_all_gather_into(scope, sent, received)));
        let (mut lens, mut all) = (Vec::new(), Vec::new());
        for (len, head) in heads.chunks(own.len()).filter_map(<[u8]>::split_first_chunk) {
            lens.push(u64::from_le_bytes(*len));
            all.push(head[..HEAD_BYTES.min(u64::from_le_bytes(*len) as usize)].to_vec());
        }
        let longest = lens.iter().copied().max().unwrap_or(0) as usize;
        let piece_len = MAX_MESSAGE_BYTES / lens.len();
        for start in (HEAD_BYTES..longest).step_by(piece_len) {
            let mut counts = Vec::new();
            let mut offsets = Vec::new();
            let mut total = 0;
            for &len in &lens {
                let count = (len as usize).saturating_sub(start).min(piece_len) as i32;
                counts.push(count);
                offsets.push(total);
                total += count;
            }
            let own = &bytes[start.min(bytes.len())..][..counts[self.rank] as usize];
            let mut received = vec![0u8; total as usize];
            let pieces = &mut PartitionMut::new(&mut received[..], &counts[..], &offsets[..]);
            scope(|scope| {
                endpoint.complete(world.immediate_all_gather_varcount_into(scope, own, pieces))
            });
            for (rank, bytes) in all.iter_mut().enumerate() {
                bytes.extend_from_slice(
                    &received[offsets[rank] as usize..][..counts[rank] as usize],
                );
            }
        }
        Ok(all)
    }

    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()> {
        let endpoint = endpoint()?;
        serve_peers()?;
        let first = endpoint.world.process_at_rank(0);
        let send = |message: &mut [u8]| {
            scope(|scope| endpoint.complete(first.immediate_broadcast_into(scope, message)))
        };
        let mut len = (bytes.len() as u64).to_le_bytes();
        send(&mut len);
        bytes.resize(u64::from_le_bytes(len) as usize, 0);
        bytes.chunks_mut(MAX_MESSAGE_BYTES).for_each(send);
        Ok(())
    }

    fn abort(&self, exit_code: u8) -> ! {
        SimpleCommunicator::world().abort(exit_code.into())
    }
}

/// One that is dropped unfinished leaks its buffer, since MPI may still use that.
struct Background {
    ticket: Ticket,
    rows: ManuallyDrop<Vec<f32>>,
}

impl PendingExchange for Background {
    fn poll(&mut self) {
        // On the wrong thread this does nothing, and `finish` reports it.
        if let Some(endpoint) = ENDPOINT.get() {
            endpoint.background.borrow_mut().advance();
        }
    }

    fn finish(self: Box<Self>) -> Result<Vec<f32>> {
        let endpoint = endpoint()?;
        endpoint.wait_until(|| endpoint.background.borrow_mut().is_done(self.ticket));
        Ok(ManuallyDrop::into_inner(self.rows))
    }
}
