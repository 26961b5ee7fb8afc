//! Instances over MPI.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use candle_lightning::strategy::{Collective, Instances};
use candle_lightning::{Error, Result, console};
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};
use parking_lot::Mutex;

/// MPI counts in 32 bits.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

struct Mpi {
    rank: usize,
    machines: Vec<usize>,
    thread: ThreadId,
    /// How long a collective may take, and when the one under way began.
    waiting: Mutex<(Duration, Option<Instant>)>,
}

static MPI: OnceLock<Option<Arc<Mpi>>> = OnceLock::new();

/// MPI can be initialised only once in a process, so later calls share the first one's.
pub(crate) fn connect(timeout: Duration) -> Result<Instances> {
    let mpi = MPI
        .get_or_init(initialise)
        .clone()
        .ok_or_else(|| Error::other("other code has initialised MPI already"))?;
    mpi.waiting.lock().0 = timeout;
    let (joined, launched) = (mpi.machines.len(), Instances::launched());
    if joined < launched {
        return Instances::alone(&format!(
            "MPI sees only {joined}; launch with this MPI's own mpirun, or with srun --mpi=pmix"
        ));
    }
    Ok(Instances::new(mpi))
}

fn initialise() -> Option<Arc<Mpi>> {
    // Dropping the universe would finalise, which waits for the others and so would hang after a failure.
    std::mem::forget(mpi::initialize_with_threading(mpi::Threading::Funneled)?);
    end_with_the_process();
    let world = SimpleCommunicator::world();
    let (mut first_here, mut machines) = (world.rank(), vec![0; world.size() as usize]);
    world.split_shared(world.rank()).process_at_rank(0).broadcast_into(&mut first_here);
    world.all_gather_into(&first_here, &mut machines[..]);
    let machines = machines.into_iter().map(|first| first as usize).collect();
    let mpi = Arc::new(Mpi {
        rank: world.rank() as usize,
        machines,
        thread: thread::current().id(),
        waiting: Mutex::new((Duration::MAX, None)),
    });
    let watched = mpi.clone();
    thread::spawn(move || watched.watch());
    Some(mpi)
}

/// Finalises at the exit that all ranks reach together, and aborts at any other.
fn end_with_the_process() {
    fn end(status: c_int) {
        if matches!(status, 0 | 130 | 143) {
            // SAFETY: MPI is initialised, and nothing calls it after the process's exit handlers.
            unsafe { mpi::ffi::MPI_Finalize() };
        } else {
            SimpleCommunicator::world().abort(status);
        }
    }
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::c_void;
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
        }
        extern "C" fn handler(status: c_int, _: *mut c_void) {
            end(status);
        }
        // SAFETY: the handler has glibc's signature and ignores its argument.
        unsafe { on_exit(handler, std::ptr::null_mut()) };
    }
    // Other C libraries do not tell a handler the status, which leaves a failure outside the Trainer to the timeout.
    #[cfg(not(target_env = "gnu"))]
    {
        extern "C" fn handler() {
            end(0);
        }
        // SAFETY: the handler is a plain function.
        unsafe { libc::atexit(handler) };
    }
}

impl Mpi {
    fn watch(&self) {
        loop {
            thread::sleep(Duration::from_millis(250));
            let (timeout, since) = *self.waiting.lock();
            if since.is_some_and(|since| since.elapsed() > timeout) {
                console::error(&Error::Training(format!(
                    "another rank has not answered within the trainer.instance_timeout of {timeout:?}"
                )));
                // SAFETY: it only ends the process. This thread may not call MPI, so the launcher ends the others.
                unsafe { libc::_exit(1) };
            }
        }
    }

    fn call<T>(&self, collective: impl FnOnce(SimpleCommunicator) -> Result<T>) -> Result<T> {
        if thread::current().id() != self.thread {
            return Err(Error::other(
                "under MPI, every run must be made on the thread that made the first",
            ));
        }
        self.waiting.lock().1 = Some(Instant::now());
        let result = collective(SimpleCommunicator::world());
        self.waiting.lock().1 = None;
        result
    }
}

impl Collective for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn machines(&self) -> &[usize] {
        &self.machines
    }

    fn sum(&self, values: &[f32], sums: &mut [f32]) -> Result<()> {
        self.call(|world| {
            world.all_reduce_into(values, sums, SystemOperation::sum());
            Ok(())
        })
    }

    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.call(|world| {
            let (mut lens, most) =
                (vec![0u64; self.machines.len()], MAX_MESSAGE_BYTES / self.machines.len());
            world.all_gather_into(&(bytes.len() as u64), &mut lens[..]);
            let mut all = vec![Vec::new(); lens.len()];
            for start in (0..lens.iter().copied().max().unwrap_or(0) as usize).step_by(most) {
                let counts: Vec<_> = lens
                    .iter()
                    .map(|&len| (len as usize).saturating_sub(start).min(most) as i32)
                    .collect();
                let offsets: Vec<_> = counts
                    .iter()
                    .scan(0, |end, count| Some(std::mem::replace(end, *end + count)))
                    .collect();
                let mut received = vec![0u8; counts.iter().sum::<i32>() as usize];
                let own = &bytes[start.min(bytes.len())..][..counts[self.rank] as usize];
                world.all_gather_varcount_into(
                    own,
                    &mut PartitionMut::new(&mut received[..], &counts[..], &offsets[..]),
                );
                for ((bytes, &count), &offset) in all.iter_mut().zip(&counts).zip(&offsets) {
                    bytes.extend_from_slice(&received[offset as usize..][..count as usize]);
                }
            }
            Ok(all)
        })
    }

    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()> {
        self.call(|world| {
            let (first, mut len) = (world.process_at_rank(0), bytes.len() as u64);
            first.broadcast_into(&mut len);
            bytes.resize(len as usize, 0);
            bytes.chunks_mut(MAX_MESSAGE_BYTES).for_each(|message| first.broadcast_into(message));
            Ok(())
        })
    }

    fn abort(&self, exit_code: u8) -> ! {
        SimpleCommunicator::world().abort(exit_code.into())
    }
}
