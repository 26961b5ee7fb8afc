//! Carrying a task's panic to the thread that waits for it.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use parking_lot::Mutex;

/// The first panic among some tasks.
#[derive(Default)]
pub(super) struct FirstPanic {
    payload: Mutex<Option<Box<dyn Any + Send>>>,
}

impl FirstPanic {
    /// Runs `task`, and never unwinds.
    pub fn catch(&self, task: impl FnOnce()) {
        let Err(payload) = catch_unwind(AssertUnwindSafe(task)) else { return };
        let mut first = self.payload.lock();
        if first.is_none() {
            *first = Some(payload);
            return;
        }
        drop(first);
        // Dropping a payload may panic, and so may dropping the payload of that panic.
        if let Err(next) = catch_unwind(AssertUnwindSafe(|| drop(payload))) {
            std::mem::forget(next);
        }
    }

    /// Goes on with the panic, if there was one.
    pub fn resume(self) {
        if let Some(payload) = self.payload.into_inner() {
            resume_unwind(payload);
        }
    }
}
