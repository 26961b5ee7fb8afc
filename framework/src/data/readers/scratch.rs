//! A temporary file whose errors say where it is.

use std::fs::File;
use std::io::{self, Write};

pub(super) struct Scratch(File);

impl Scratch {
    pub fn new() -> io::Result<Self> {
        tempfile::tempfile().map(Self).map_err(with_folder)
    }

    /// A file with all that `reader` has, and its length.
    pub fn copy_of(mut reader: impl io::Read) -> io::Result<(File, u64)> {
        let mut scratch = Self::new()?;
        let len = io::copy(&mut reader, &mut scratch)?;
        Ok((scratch.0, len))
    }

    pub fn into_file(self) -> File {
        self.0
    }
}

impl Write for Scratch {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map_err(with_folder)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush().map_err(with_folder)
    }
}

fn with_folder(error: io::Error) -> io::Error {
    let folder = std::env::temp_dir();
    let message = format!("{error}, in the temporary folder {folder:?}; set TMPDIR to another");
    io::Error::new(error.kind(), message)
}
