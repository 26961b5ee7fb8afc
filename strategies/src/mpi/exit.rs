//! Leaving MPI when the process ends.

use std::ffi::c_int;

use candle_lightning::console;
use mpi::ffi;
use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;

/// Finalises at the exit that all ranks reach together, and aborts at any other.
pub(super) fn end_with_the_process() {
    fn end(status: c_int) {
        if matches!(status, 0 | 129 | 130 | 143) {
            // A rank that goes on alone with a sharded model would otherwise wait for this one until its timeout.
            if let Err(error) = crate::fully_sharded::serve_peers() {
                console::error(&error);
                SimpleCommunicator::world().abort(error.exit_code().into());
            }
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
