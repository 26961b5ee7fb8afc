//! Exchanges between GPUs through NCCL, which is loaded if the system has it.
//!
//! NCCL only moves the data. Its own sums repeat only while its choice of algorithm does, so each member receives its
//! row from all, and adds those up in their order.

#![allow(unsafe_code, reason = "it calls a C interface")]

use std::ffi::{CStr, c_char, c_int};
use std::sync::LazyLock;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaEvent;
use candle_core::cuda::cudarc::driver::sys::CUstream;
use candle_core::{Device, Error, Result, Tensor, bail};
use libloading::Library;
use parking_lot::Mutex;

use super::driver::{Driver, address};
use super::gpu::{self, Gpu};
use super::update;
use super::work::Stream;
use crate::backend::flat::Exchange;

/// `ncclFloat32`.
const FLOAT: c_int = 7;

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// `ncclComm_t`.
type Communicator = usize;

/// `ncclSend` and `ncclRecv`: an address, a count, its type and the peer.
type Transfer = unsafe extern "C" fn(u64, usize, c_int, c_int, Communicator, CUstream) -> c_int;

struct Api {
    get_unique_id: unsafe extern "C" fn(*mut UniqueId) -> c_int,
    init_rank: unsafe extern "C" fn(*mut Communicator, c_int, UniqueId, c_int) -> c_int,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    send: Transfer,
    receive: Transfer,
    all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, Communicator, CUstream) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    _library: Library,
}

static API: LazyLock<std::result::Result<Api, libloading::Error>> = LazyLock::new(|| {
    // SAFETY: the types are those of nccl.h, and the library stays loaded.
    unsafe {
        let library = Library::new("libnccl.so.2")?;
        Ok(Api {
            get_unique_id: *library.get(c"ncclGetUniqueId")?,
            init_rank: *library.get(c"ncclCommInitRank")?,
            group_start: *library.get(c"ncclGroupStart")?,
            group_end: *library.get(c"ncclGroupEnd")?,
            send: *library.get(c"ncclSend")?,
            receive: *library.get(c"ncclRecv")?,
            all_gather: *library.get(c"ncclAllGather")?,
            error_string: *library.get(c"ncclGetErrorString")?,
            _library: library,
        })
    }
});

impl Api {
    fn get() -> Result<&'static Self> {
        API.as_ref().map_err(Error::msg)
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a constant C string for any status.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        bail!("NCCL has failed: {text}; NCCL_DEBUG=WARN in the environment has it say why")
    }

    /// Makes the `calls` as one. Otherwise the first would wait for a member whose call has yet to come.
    fn group(&self, calls: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: it takes nothing.
        self.check(unsafe { (self.group_start)() })?;
        let made = calls();
        // SAFETY: this thread has started a group.
        made.and(self.check(unsafe { (self.group_end)() }))
    }
}

/// This process's GPUs as members of a group. All processes must start the same exchanges in the same order.
pub struct Nccl {
    size: usize,
    /// Locked, since a communicator takes one thread at a time.
    members: Mutex<Vec<Member>>,
}

struct Member {
    rank: usize,
    driver: &'static Driver,
    communicator: Communicator,
}

/// An exchange that the devices may still be making.
pub struct InFlight {
    buffers: Vec<Tensor>,
    received: Vec<Tensor>,
    ends: Vec<(&'static Driver, CudaEvent)>,
}

impl Nccl {
    /// What tells `device` from every other GPU, if it can use NCCL.
    pub fn identify(device: &Device) -> Option<[u8; 16]> {
        let uuid = device.as_cuda_device().ok()?.cuda_stream().context().uuid().ok()?;
        API.is_ok().then(|| uuid.bytes.map(|byte| byte as u8))
    }

    /// The address of a new group, which one process makes for all.
    pub fn new_id() -> Result<Vec<u8>> {
        let (api, mut id) = (Api::get()?, UniqueId([0; 128]));
        // SAFETY: it writes one id.
        api.check(unsafe { (api.get_unique_id)(&mut id) })?;
        Ok(id.0.to_vec())
    }

    /// Waits for all `size` members of the group at `id`. The `devices` are those from `first_rank` on.
    pub fn join(id: &[u8], size: usize, first_rank: usize, devices: &[Device]) -> Result<Self> {
        let api = Api::get()?;
        let id = UniqueId(id.try_into().map_err(Error::msg)?);
        let mut members = Vec::new();
        for (rank, device) in (first_rank..).zip(devices) {
            members.push(Member { rank, driver: &Gpu::of(device)?.driver, communicator: 0 });
        }
        api.group(|| {
            members.iter_mut().try_for_each(|Member { rank, driver, communicator }| {
                driver.make_current()?;
                // SAFETY: the communicator stays in its place until the group has ended.
                api.check(unsafe { (api.init_rank)(communicator, size as _, id, *rank as _) })
            })
        })?;
        Ok(Self { size, members: Mutex::new(members) })
    }

    /// Starts an exchange of a buffer on each device, after the work that those have been given so far.
    pub fn start(&self, exchange: Exchange, buffers: Vec<Tensor>) -> Result<InFlight> {
        let api = Api::get()?;
        let members = self.members.lock();
        let row_len = buffers[0].elem_count() / self.size;
        let row = |buffer: &Tensor, rank: usize| buffer.narrow(0, rank * row_len, row_len);
        let has_sums = exchange != Exchange::AllGather;
        let received = buffers.iter().filter(|_| has_sums).map(gpu::empty_like);
        let received = received.collect::<Result<Vec<_>>>()?;
        for Member { driver, .. } in members.iter() {
            let so_far = driver.stream(Stream::Main).record_event(None).w()?;
            driver.stream(Stream::Exchanges).wait(&so_far).w()?;
        }

        let transfer = |call: Transfer, member: &Member, buffer: &Tensor, peer: usize| {
            let (start, own) = (address(&row(buffer, peer)?), member.communicator);
            // SAFETY: the row lies in a buffer that is freed only after the exchange.
            api.check(unsafe { call(start, row_len, FLOAT, peer as _, own, member.stream()) })
        };
        let own = || members.iter().zip(&buffers);
        if has_sums {
            api.group(|| {
                for ((member, buffer), received) in own().zip(&received) {
                    for peer in 0..self.size {
                        transfer(api.send, member, buffer, peer)?;
                        transfer(api.receive, member, received, peer)?;
                    }
                }
                Ok(())
            })?;
            for ((member, buffer), received) in own().zip(&received) {
                update::add_rows(received, &row(buffer, member.rank)?)?;
            }
        }
        if exchange != Exchange::ReduceScatter {
            api.group(|| {
                own().try_for_each(|(member, buffer)| {
                    let (from, to) = (address(&row(buffer, member.rank)?), address(buffer));
                    let (own, stream) = (member.communicator, member.stream());
                    // SAFETY: as above. NCCL allows the row that is sent to be in its place among those received.
                    api.check(unsafe { (api.all_gather)(from, to, row_len, FLOAT, own, stream) })
                })
            })?;
        }

        let mut ends = Vec::new();
        for &Member { driver, .. } in members.iter() {
            ends.push((driver, driver.stream(Stream::Exchanges).record_event(None).w()?));
        }
        Ok(InFlight { buffers, received, ends })
    }
}

impl Member {
    fn stream(&self) -> CUstream {
        self.driver.stream(Stream::Exchanges).cu_stream()
    }
}

impl InFlight {
    /// The buffers, for work that the devices make after the exchange. The host does not wait.
    pub fn finish(mut self) -> Result<Vec<Tensor>> {
        self.join()?;
        Ok(std::mem::take(&mut self.buffers))
    }

    fn join(&mut self) -> Result<()> {
        for (driver, end) in self.ends.drain(..) {
            driver.stream(Stream::Main).wait(&end).w()?;
        }
        self.received.clear();
        Ok(())
    }
}

impl Drop for InFlight {
    /// The buffers are freed on the main stream. A device that has failed says so at its next use.
    fn drop(&mut self) {
        let _ = self.join();
    }
}
