use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crate::{Error, Result, console};

/// A buffered file that knows its length, and can be continued from an earlier one.
pub(super) struct LogFile {
    path: PathBuf,
    writer: BufWriter<File>,
    len: u64,
    is_known_to_be_lost: bool,
}

impl LogFile {
    /// Keeps at most the first `len` bytes of what is there.
    pub fn open(path: &Path, len: u64) -> Result<Self> {
        let open = || {
            let mut file = File::options().create(true).write(true).truncate(false).open(path)?;
            file.set_len(len.min(file.metadata()?.len()))?;
            Ok(Self {
                path: path.to_owned(),
                len: file.seek(SeekFrom::End(0))?,
                is_known_to_be_lost: false,
                writer: BufWriter::with_capacity(1 << 16, file),
            })
        };
        open().map_err(Error::io("write", path))
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.write_all(bytes).map_err(Error::io("write", &self.path))
    }

    /// Returns the length.
    pub fn write_out(&mut self) -> Result<u64> {
        self.flush().map_err(Error::io("write", &self.path))?;
        // Writing to a deleted file succeeds.
        if !self.is_known_to_be_lost && !self.path.exists() {
            self.is_known_to_be_lost = true;
            console::warn(format_args!(
                "{:?} has been deleted or moved while the run was writing it, so its log may be lost",
                self.path
            ));
        }
        Ok(self.len)
    }
}

impl Write for LogFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes).inspect(|written| self.len += *written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
