//! Calling a user's code that may not be ready, such as a dataset over a buffer that a hook has yet to fill.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Once, mpsc};
use std::time::Duration;

thread_local! {
    static IS_QUIET: Cell<bool> = const { Cell::new(false) };
}

/// Runs `job` without the message of any panic that it catches on this thread.
pub(super) fn quietly<T>(job: impl FnOnce() -> T) -> T {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_QUIET.get() {
                report(info);
            }
        }));
    });
    let was_quiet = IS_QUIET.replace(true);
    let _restore = OnDrop(Some(|| IS_QUIET.set(was_quiet)));
    job()
}

/// Runs `job` so that a panic in it prints nothing and poisons no lock. Returns `None` if it panics, if it outlasts the
/// `patience`, or if panics abort.
pub(super) fn tentatively<T: Send + 'static>(
    patience: Duration,
    job: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    if !cfg!(panic = "unwind") {
        return None;
    }
    let (sender, receiver) = mpsc::channel();
    let report = move || drop(sender.send(panic::catch_unwind(AssertUnwindSafe(job)).ok()));
    // A lock is poisoned only by a panic that began after it was taken, so the job runs while the thread unwinds.
    let unwind = move || {
        quietly(|| {
            let _job = OnDrop(Some(report));
            panic::resume_unwind(Box::new(()))
        })
    };
    std::thread::Builder::new().name("probe".into()).spawn(unwind).ok()?;
    receiver.recv_timeout(patience).ok()?
}

struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(job) = self.0.take() {
            job();
        }
    }
}
