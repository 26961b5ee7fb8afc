//! Reading text as people save it, and writing files so that a crash never leaves half of one.
//!
//! ```
//! use candle_lightning::files;
//!
//! # let dir = tempfile::tempdir().unwrap();
//! let path = dir.path().join("notes.txt");
//! files::write_text(&path, "one\r\ntwo")?;
//! assert_eq!(files::read_text(&path)?, "one\ntwo");
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod folder;
mod lock;
mod partial;
mod text;
mod write;

pub(crate) use folder::Bundle;
pub(crate) use lock::Lock;
pub(crate) use partial::{Partial, remove_abandoned_files, remove_all_partial_files};
pub use text::read_text;
pub(crate) use text::{as_cell, decode, refuse_binary};
pub use write::{check_writable, write_atomically, write_text};
pub(crate) use write::{real_path, would_replace};

#[cfg(feature = "hub")]
pub use crate::http::download;

/// The size of the running executable and the time when it was built, if they are known. A cache has this in its key,
/// since nothing else tells whether the code that filled it has changed.
pub fn program_version() -> Option<String> {
    let metadata = std::env::current_exe().and_then(std::fs::metadata).ok()?;
    Some(format!("{} {:?}", metadata.len(), metadata.modified().ok()?))
}
