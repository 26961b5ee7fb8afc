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

#[cfg(unix)]
mod folder;
mod lock;
mod partial;
mod text;
mod write;

#[cfg(unix)]
pub(crate) use folder::write_folder;
pub(crate) use lock::Lock;
pub(crate) use partial::{Partial, remove_all_partial_files};
pub use text::read_text;
pub(crate) use text::{as_cell, decode, name_format};
pub(crate) use write::real_path;
pub use write::{check_writable, write_atomically, write_text};

#[cfg(feature = "hub")]
pub use crate::http::download;

/// Other systems cannot lock a folder, so `fill` writes its files in place.
#[cfg(not(unix))]
pub(crate) fn write_folder(
    path: &std::path::Path,
    fill: impl FnOnce(&std::path::Path) -> crate::Result<()>,
) -> crate::Result<()> {
    fill(path)
}
