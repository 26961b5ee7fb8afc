//! A stand-in for libcuda, cuBLAS, cuRAND and NCCL that runs a CUDA program on the CPU and checks it.
//!
//! Work is done at once, in the order in which it is asked for. What a real device might reorder is
//! found by bookkeeping instead. A fault, or anything that the stand-in does not know, ends the process
//! with a message. docs/gpu.md lists the checks and the environment variables.

#![allow(unsafe_code, reason = "it implements a C interface")]

/// Ends the process, so that the program under test cannot overlook the fault.
macro_rules! fault {
    ($($message:tt)*) => {
        $crate::end_with_fault(format_args!($($message)*))
    };
}

mod api;
mod machine;
mod memory;
mod model;
mod order;
mod ptx;

/// `EX_SOFTWARE`.
const FAULT_STATUS: i32 = 70;

fn end_with_fault(message: std::fmt::Arguments) -> ! {
    // `eprintln` would be held back by a test harness.
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "CUDA stand-in: {message}");
    // SAFETY: it takes no pointers. Unlike `exit`, it runs no handler that would need the machine's lock.
    unsafe { libc::_exit(FAULT_STATUS) }
}
