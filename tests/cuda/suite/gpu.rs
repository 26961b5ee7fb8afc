//! Taking turns on the device, and talking to the stand-in.

#![allow(unsafe_code, reason = "the stand-in's own functions are looked up at run time")]

use std::ffi::CStr;
use std::process::{Command, Output};
use std::sync::{Mutex, MutexGuard, PoisonError};

use candle_lightning::nn::device::{cuda_count, open_cuda};
use candle_lightning::prelude::*;

/// The first device, which no other test uses meanwhile. Counts and faults belong to the whole process.
pub struct Gpu {
    pub device: Device,
    _turn: MutexGuard<'static, ()>,
}

pub fn gpu() -> Gpu {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    Gpu { device: open_cuda(0).unwrap(), _turn: turn }
}

/// Two if there are that many.
pub fn several_devices() -> usize {
    cuda_count().min(2)
}

/// As the stand-in lays them out.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Counts {
    pub launches: u64,
    pub uploads: u64,
    pub uploaded_bytes: u64,
    pub waits: u64,
    /// Since the counts were last taken.
    pub peak_bytes: u64,
}

/// Calls a function of the stand-in's that takes one pointer, unless the driver is a real one.
fn call<T>(name: &CStr, argument: &mut T) -> Option<()> {
    // SAFETY: the name is a C string, and the callers give each function its type of argument.
    unsafe {
        let function = std::ptr::NonNull::new(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()))?;
        let function: extern "C" fn(&mut T) -> i32 = std::mem::transmute(function);
        function(argument);
    }
    Some(())
}

/// `None` on a real device.
pub fn take_counts() -> Option<Counts> {
    let mut counts = Counts::default();
    call(c"standInTakeCounts", &mut counts).map(|()| counts)
}

pub fn is_stand_in() -> bool {
    swap_capacity(0).and_then(swap_capacity).is_some()
}

/// Whether a test that only the stand-in can make is to go on. If not, that is said in the words that the bundle looks for.
pub fn needs_stand_in() -> bool {
    let is_there = is_stand_in();
    if !is_there {
        println!("skipped: only the stand-in can check this");
    }
    is_there
}

/// Gives the stand-in's devices room for this many bytes, and returns what they had.
pub fn swap_capacity(mut bytes: usize) -> Option<usize> {
    call(c"standInSwapCapacity", &mut bytes).map(|()| bytes)
}

/// The library path without the stand-in's NCCL.
pub fn path_without_nccl() -> String {
    let path = std::env::var("LD_LIBRARY_PATH").unwrap_or_default();
    Vec::from_iter(path.split(':').filter(|folder| !folder.ends_with("/nccl"))).join(":")
}

/// Runs `job` in a process of its own with these variables, by running the current test again there.
/// Returns `None` in that process.
pub fn apart(label: &str, variables: &[(&str, &str)], job: impl FnOnce()) -> Option<Output> {
    if let Ok(chosen) = std::env::var("TEST_APART") {
        if chosen == label {
            job();
        }
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(own_test()).env("TEST_APART", label).envs(variables.iter().copied());
    Some(command.output().unwrap())
}

/// The arguments that run only the current test, which its thread is named after.
pub fn own_test() -> [String; 3] {
    ["--exact", std::thread::current().name().unwrap(), "--nocapture"].map(String::from)
}

/// What the process wrote to standard error, if it ended well.
#[track_caller]
pub fn stderr_of_success(output: &Output) -> String {
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    let has_run = String::from_utf8_lossy(&output.stdout).contains("1 passed");
    assert!(output.status.success() && has_run, "{stderr}");
    stderr
}
