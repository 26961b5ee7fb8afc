//! A lock on a file that ends when its owner is done.

use std::fs::File;

/// A locked file, which is unlocked when this is dropped.
///
/// Closing it would not do. While any thread starts a program, the child has a copy of every open
/// file, and a lock lasts until all copies are closed.
#[derive(Debug)]
pub(crate) struct Lock(pub File);

impl Drop for Lock {
    fn drop(&mut self) {
        // This fails on a file system without locks, where there is none to release.
        let _ = self.0.unlock();
    }
}
