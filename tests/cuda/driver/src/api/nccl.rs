//! NCCL, for ranks in one process or in several.
//!
//! A message is a file that its receiver removes. It starts with a line that says which call has sent it, so calls that do not
//! match are a fault, where NCCL would hang or mix up their data. The end of a group waits for the peers, as NCCL's may.

use std::cell::RefCell;
use std::ffi::c_char;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::Out;
use crate::machine::{current_device, machine};
use crate::memory::Access;

/// `ncclFloat32`.
const FLOAT: i32 = 7;

/// A peer that takes longer has made no such call.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([usize; 16]);

struct Communicator {
    id: UniqueId,
    rank: usize,
    device: usize,
    /// By peer, the messages so far.
    sent: Vec<AtomicUsize>,
    received: Vec<AtomicUsize>,
}

/// Half of a message.
struct Transfer {
    communicator: &'static Communicator,
    peer: usize,
    /// What both halves must agree on.
    call: String,
    payload: Payload,
}

enum Payload {
    Memory {
        address: u64,
        len: usize,
        stream: usize,
    },
    /// Which GPU a rank has.
    Identity(u8),
}

/// The calls of the groups that this thread has open.
#[derive(Default)]
struct Group {
    depth: usize,
    sends: Vec<Transfer>,
    receives: Vec<Transfer>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

impl Communicator {
    fn transfer(&'static self, peer: usize, call: &str, payload: Payload) -> Transfer {
        if peer >= self.sent.len() {
            fault!("{call} is with rank {peer} of only {}", self.sent.len())
        }
        Transfer { communicator: self, peer, call: call.into(), payload }
    }

    fn next_file(&self, from: usize, to: usize, count: &AtomicUsize) -> PathBuf {
        let [process, number, ..] = self.id.0;
        let message = count.fetch_add(1, Ordering::Relaxed);
        std::env::temp_dir().join(format!("nccl-stand-in-{process}-{number}-{from}-{to}-{message}"))
    }
}

impl Transfer {
    fn with_memory(&self, access: Access, use_bytes: impl FnOnce(&mut [u8])) {
        let Payload::Memory { address, len, stream } = self.payload else { return };
        let mut machine = machine();
        let operation = machine.enqueue(stream, &self.call);
        if operation.device != self.communicator.device {
            fault!("{} is on a stream of another device than its communicator's", self.call)
        }
        let is_dry_run = machine.is_dry_run;
        let bytes = machine.memory.bytes(address, len, access, &operation);
        if !is_dry_run {
            use_bytes(bytes);
        }
    }

    fn send(&self) {
        let own = self.communicator;
        let mut message = format!("{}\n", self.call).into_bytes();
        self.with_memory(Access::Read, |bytes| message.extend_from_slice(bytes));
        if let Payload::Identity(gpu) = self.payload {
            message.push(gpu);
        }
        let path = own.next_file(own.rank, self.peer, &own.sent[self.peer]);
        let partial = path.with_extension("partial");
        if let Err(error) = fs::write(&partial, message).and_then(|()| fs::rename(&partial, &path))
        {
            fault!("cannot write {path:?}: {error}")
        }
    }

    fn receive(&self) {
        let Self { communicator: own, peer, call, .. } = self;
        let (path, began) = (own.next_file(*peer, own.rank, &own.received[*peer]), Instant::now());
        let message = loop {
            match fs::read(&path).and_then(|message| fs::remove_file(&path).map(|()| message)) {
                Ok(message) => break message,
                Err(_) if began.elapsed() < PATIENCE => {
                    std::thread::sleep(Duration::from_micros(200))
                }
                Err(_) => fault!("rank {} has called {call}, and rank {peer} has not", own.rank),
            }
        };
        let mut parts = message.splitn(2, |&byte| byte == b'\n');
        let theirs = String::from_utf8_lossy(parts.next().unwrap_or_default());
        let payload = parts.next().unwrap_or_default();
        if theirs != *call {
            fault!(
                "the calls do not match: rank {} has {call}, and rank {peer} has {theirs}",
                own.rank
            )
        }
        if matches!(self.payload, Payload::Identity(gpu) if payload == [gpu] && *peer != own.rank) {
            fault!("ranks {} and {peer} of a communicator have one GPU", own.rank)
        }
        self.with_memory(Access::Write, |bytes| bytes.copy_from_slice(payload));
    }
}

/// Adds to this thread's group. A call outside any is a group of its own.
fn in_group(add: impl FnOnce(&mut Group)) {
    GROUP.with_borrow_mut(|group| {
        add(group);
        if group.depth == 0 {
            group.sends.drain(..).for_each(|transfer| transfer.send());
            group.receives.drain(..).for_each(|transfer| transfer.receive());
        }
    });
}

fn floats(address: u64, count: usize, dtype: i32, stream: usize) -> Payload {
    if dtype != FLOAT {
        fault!("NCCL's type {dtype} is unknown")
    }
    Payload::Memory { address, len: count * size_of::<f32>(), stream }
}

export! {
    fn ncclGetUniqueId(id: Out<UniqueId>) {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        let mut words = [0; 16];
        words[..2].copy_from_slice(&[std::process::id() as usize, now.as_nanos() as usize]);
        id.write(UniqueId(words));
    }

    fn ncclCommInitRank(made: Out<&'static Communicator>, size: i32, id: UniqueId, rank: i32) {
        let counts = || (0..size).map(|_| AtomicUsize::new(0)).collect();
        let (rank, device) = (rank as usize, current_device());
        let own = Communicator { id, rank, device, sent: counts(), received: counts() };
        let own = *made.write(Box::leak(Box::new(own)));
        let (call, gpu) = (format!("a start of {size} ranks"), machine().gpus[device]);
        let transfers = || (0..size as usize).map(|peer| own.transfer(peer, &call, Payload::Identity(gpu)));
        in_group(|group| {
            group.sends.extend(transfers());
            group.receives.extend(transfers());
        });
    }

    fn ncclGroupStart() {
        in_group(|group| group.depth += 1);
    }

    fn ncclGroupEnd() {
        in_group(|group| {
            group.depth = group.depth.checked_sub(1).unwrap_or_else(|| fault!("no group has started"));
            let mut machine = machine();
            machine.counts.launches += 1;
            machine.note("nccl", group.sends.first().map_or("", |first| &first.call));
        });
    }

    fn ncclSend(from: u64, count: usize, dtype: i32, peer: i32, own: &'static Communicator, stream: usize) {
        let (call, payload) = (format!("a transfer of {count}"), floats(from, count, dtype, stream));
        in_group(|group| group.sends.push(own.transfer(peer as usize, &call, payload)));
    }

    fn ncclRecv(to: u64, count: usize, dtype: i32, peer: i32, own: &'static Communicator, stream: usize) {
        let (call, payload) = (format!("a transfer of {count}"), floats(to, count, dtype, stream));
        in_group(|group| group.receives.push(own.transfer(peer as usize, &call, payload)));
    }

    fn ncclAllGather(from: u64, to: u64, count: usize, dtype: i32, own: &'static Communicator, stream: usize) {
        let call = format!("an all-gather of {count}");
        in_group(|group| {
            for peer in 0..own.sent.len() {
                let row = to + (peer * count * size_of::<f32>()) as u64;
                group.sends.push(own.transfer(peer, &call, floats(from, count, dtype, stream)));
                group.receives.push(own.transfer(peer, &call, floats(row, count, dtype, stream)));
            }
        });
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_status: i32) -> *const c_char {
    fault!("no call of NCCL's has returned an error")
}
