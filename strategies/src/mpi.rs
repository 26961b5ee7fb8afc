//! Instances over MPI.
#![allow(unsafe_code)]

use std::cell::OnceCell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::{Arc, OnceLock};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use candle_lightning::strategy::{Collective, Instances, PendingSum};
use candle_lightning::{Error, Result, console};
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::ffi::{self, MPI_Request};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{AsRaw, Communicator, CommunicatorCollectives, Root};
use parking_lot::Mutex;

/// MPI counts in 32 bits.
const MAX_MESSAGE_BYTES: usize = 1 << 30;

struct Mpi {
    rank: usize,
    machines: Vec<usize>,
    thread: ThreadId,
    deadline: Mutex<Deadline>,
}

struct Deadline {
    /// How long a collective may take.
    timeout: Duration,
    /// When the one under way began.
    waiting_since: Option<Instant>,
}

static MPI: OnceLock<Result<Arc<Mpi>, &str>> = OnceLock::new();

thread_local! {
    /// Sums in the background have a communicator of their own, since collectives on one
    /// communicator must start in the same order everywhere. It lives until MPI is finalised.
    static BACKGROUND: OnceCell<ManuallyDrop<SimpleCommunicator>> = const { OnceCell::new() };
}

/// MPI can be initialised only once in a process, so later calls share the first one's.
fn shared() -> Result<&'static Arc<Mpi>> {
    MPI.get_or_init(initialise).as_ref().map_err(|&reason| Error::other(reason))
}

pub(crate) fn connect(timeout: Duration) -> Result<Instances> {
    let mpi = shared()?.clone();
    mpi.deadline.lock().timeout = timeout;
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
    end_with_the_process();
    if granted < Threading::Funneled {
        return Err(
            "this MPI allows no threads beside its own; use one that grants MPI_THREAD_FUNNELED",
        );
    }
    let world = SimpleCommunicator::world();
    BACKGROUND.with(|background| {
        background.get_or_init(|| ManuallyDrop::new(world.duplicate()));
    });
    // A machine goes by the lowest rank that it has.
    let mut first_here = world.rank();
    world.split_shared(world.rank()).process_at_rank(0).broadcast_into(&mut first_here);
    let mut machines = vec![0; world.size() as usize];
    world.all_gather_into(&first_here, &mut machines[..]);
    let mpi = Arc::new(Mpi {
        rank: world.rank() as usize,
        machines: machines.into_iter().map(|first| first as usize).collect(),
        thread: thread::current().id(),
        deadline: Mutex::new(Deadline { timeout: Duration::MAX, waiting_since: None }),
    });
    let watched = mpi.clone();
    thread::spawn(move || watched.watch());
    Ok(mpi)
}

/// Finalises at the exit that all ranks reach together, and aborts at any other.
fn end_with_the_process() {
    fn end(status: c_int) {
        if matches!(status, 0 | 129 | 130 | 143) {
            // SAFETY: MPI is initialised, and nothing calls it after the process's exit handlers.
            unsafe { ffi::MPI_Finalize() };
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
            let Deadline { timeout, waiting_since } = *self.deadline.lock();
            if waiting_since.is_some_and(|since| since.elapsed() > timeout) {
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
        self.deadline.lock().waiting_since = Some(Instant::now());
        let result = collective(SimpleCommunicator::world());
        self.deadline.lock().waiting_since = None;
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

    fn sums_in_background(&self) -> bool {
        true
    }

    fn start_sum(&self, values: Vec<f32>) -> Result<Box<dyn PendingSum>> {
        self.call(|_| Ok(Box::new(BackgroundSum::start(values)) as _))
    }

    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.call(|world| {
            let mut lens = vec![0u64; self.machines.len()];
            world.all_gather_into(&(bytes.len() as u64), &mut lens[..]);
            let longest = lens.iter().copied().max().unwrap_or(0) as usize;
            let piece_len = MAX_MESSAGE_BYTES / lens.len();
            let mut all = vec![Vec::new(); lens.len()];
            for start in (0..longest).step_by(piece_len) {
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
                let mut pieces = PartitionMut::new(&mut received[..], &counts[..], &offsets[..]);
                world.all_gather_varcount_into(own, &mut pieces);
                for (rank, bytes) in all.iter_mut().enumerate() {
                    bytes.extend_from_slice(
                        &received[offsets[rank] as usize..][..counts[rank] as usize],
                    );
                }
            }
            Ok(all)
        })
    }

    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()> {
        self.call(|world| {
            let first = world.process_at_rank(0);
            let mut len = bytes.len() as u64;
            first.broadcast_into(&mut len);
            bytes.resize(len as usize, 0);
            for message in bytes.chunks_mut(MAX_MESSAGE_BYTES) {
                first.broadcast_into(message);
            }
            Ok(())
        })
    }

    fn abort(&self, exit_code: u8) -> ! {
        SimpleCommunicator::world().abort(exit_code.into())
    }
}

/// A sum that MPI works on whenever it is called. One that is dropped unfinished leaks its buffers,
/// since MPI may still use them.
struct BackgroundSum {
    request: MPI_Request,
    values: ManuallyDrop<Vec<f32>>,
    sums: ManuallyDrop<Vec<f32>>,
}

// SAFETY: the request is only used within `Mpi::call`, which admits no thread but MPI's own.
unsafe impl Send for BackgroundSum {}

impl BackgroundSum {
    fn start(values: Vec<f32>) -> Self {
        let count = c_int::try_from(values.len()).expect("a bucket has a few million elements");
        let communicator = BACKGROUND.with(|own| own.get().expect("MPI is initialised").as_raw());
        let values = ManuallyDrop::new(values);
        let mut sums = ManuallyDrop::new(vec![0.; values.len()]);
        // SAFETY: both buffers have `count` floats, and are neither touched nor freed before the
        // request is complete.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            ffi::MPI_Iallreduce(
                values.as_ptr().cast(),
                sums.as_mut_ptr().cast(),
                count,
                ffi::RSMPI_FLOAT,
                ffi::RSMPI_SUM,
                communicator,
                &mut request,
            );
            Self { request, values, sums }
        }
    }
}

impl PendingSum for BackgroundSum {
    fn poll(&mut self) {
        let test = |_| {
            let mut is_complete = 0;
            // SAFETY: the request is active or, once complete, null, which MPI accepts.
            unsafe { ffi::MPI_Test(&mut self.request, &mut is_complete, ffi::RSMPI_STATUS_IGNORE) };
            Ok(())
        };
        // On the wrong thread this does nothing, and `finish` reports it.
        let _ = shared().and_then(|mpi| mpi.call(test));
    }

    fn finish(mut self: Box<Self>) -> Result<Vec<f32>> {
        shared()?.call(|_| {
            // SAFETY: as in `poll`.
            unsafe { ffi::MPI_Wait(&mut self.request, ffi::RSMPI_STATUS_IGNORE) };
            drop(ManuallyDrop::into_inner(self.values));
            Ok(ManuallyDrop::into_inner(self.sums))
        })
    }
}
