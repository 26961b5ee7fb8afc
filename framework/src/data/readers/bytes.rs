//! Random access to a file's bytes from many threads.
//!
//! Positioned reads, unlike a memory map, keep the process small and turn a file that shrinks or a
//! failing disk into an error instead of a signal.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::scratch::Scratch;
use crate::data::dataset::MAX_HASHED_BYTES;
use crate::data::inputs::BLOCK_BYTES;
use crate::{Error, Result};

/// What has to be unpacked stays in memory up to this size, and goes to a temporary file beyond.
const MAX_IN_MEMORY: u64 = 64 << 20;
const BUFFER_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct Bytes {
    pub path: PathBuf,
    pub len: u64,
    store: Store,
}

#[derive(Debug)]
enum Store {
    Memory(Vec<u8>),
    File(File),
    /// It is opened for each read.
    Closed(PathBuf),
}

impl Bytes {
    pub fn open(path: &Path) -> Result<Self> {
        Self::in_file(path, File::open(path).map_err(Error::io("open", path))?)
    }

    /// Reads `file` in place of the one at `path`.
    pub fn in_file(path: &Path, file: File) -> Result<Self> {
        let metadata = file.metadata().map_err(Error::io("open", path))?;
        if !metadata.is_file() {
            return Err(Error::Data(format!("{path:?} is not a file")));
        }
        Ok(Self { path: path.to_owned(), len: metadata.len(), store: Store::File(file) })
    }

    /// Holds `bytes` in place of the file at `path`.
    pub fn in_memory(path: &Path, bytes: Vec<u8>) -> Self {
        Self { path: path.to_owned(), len: bytes.len() as u64, store: Store::Memory(bytes) }
    }

    /// The file at this one's path, without keeping it open.
    pub fn closed(&self) -> Result<Self> {
        let absolute = std::path::absolute(&self.path).map_err(Error::io("open", &self.path))?;
        Ok(Self { path: self.path.clone(), len: self.len, store: Store::Closed(absolute) })
    }

    /// Keeps the first `at_most` bytes of `reader`, which unpacks the file at `path`.
    pub fn unpack(path: &Path, reader: impl Read, at_most: u64) -> Result<Self> {
        let mut reader = reader.take(at_most);
        let mut store = || -> io::Result<_> {
            if at_most <= MAX_IN_MEMORY {
                let mut bytes = Vec::with_capacity(at_most as usize);
                return Ok((reader.read_to_end(&mut bytes)? as u64, Store::Memory(bytes)));
            }
            let (file, len) = Scratch::copy_of(&mut reader)?;
            Ok((len, Store::File(file)))
        };
        let (len, store) = store().map_err(Error::io("unpack", path))?;
        Ok(Self { path: path.to_owned(), len, store })
    }

    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let from_file = |file: &File| {
            let mut bytes = zeros(len)?;
            read_exact_at(file, &mut bytes, offset).map(|()| bytes)
        };
        let read = || match &self.store {
            _ if offset.saturating_add(len as u64) > self.len => {
                Err(io::ErrorKind::UnexpectedEof.into())
            }
            Store::Memory(all) => Ok(all[offset as usize..][..len].to_vec()),
            Store::File(file) => from_file(file),
            Store::Closed(path) => from_file(&File::open(path)?),
        };
        read().map_err(Error::io("read", &self.path))
    }

    /// [`Self::read`] that stops at the end.
    pub fn read_at_most(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.read(offset, (self.len - offset).min(len as u64) as usize)
    }

    /// Reads on from `offset`.
    pub fn reader(self: &Arc<Self>, offset: u64) -> impl BufRead + use<> {
        BufReader::with_capacity(BUFFER_BYTES, Cursor { bytes: self.clone(), offset })
    }

    /// A file with these bytes.
    #[cfg(feature = "parquet")]
    pub fn to_file(&self) -> Result<File> {
        let file = match &self.store {
            Store::File(file) => file.try_clone(),
            Store::Closed(path) => File::open(path),
            Store::Memory(bytes) => Scratch::copy_of(&bytes[..]).map(|(file, _)| file),
        };
        file.map_err(Error::io("read", &self.path))
    }

    /// A hash of 64 evenly spaced pieces of what lies from `start` on.
    pub fn fingerprint(&self, start: u64) -> Result<u64> {
        let mut hash = Xxh3::new();
        for piece in 0..64 {
            let offset = start + (self.len - start) / 64 * piece;
            hash.update(&self.read_at_most(offset, 4096)?);
        }
        Ok(hash.digest())
    }

    /// A hash of all that lies from `start` on, unless that is too much. What cannot be read is reported when
    /// its sample is loaded.
    pub fn whole_hash(&self, start: u64) -> Option<u64> {
        if self.len - start > MAX_HASHED_BYTES {
            return None;
        }
        let mut hash = Xxh3::new();
        for offset in (start..self.len).step_by(BUFFER_BYTES) {
            hash.update(&self.read_at_most(offset, BUFFER_BYTES).ok()?);
        }
        Some(hash.digest())
    }

    /// A hash of each record of `size` bytes from `start` on, without its first `skipped` ones, unless that is too much.
    pub fn record_hashes(
        &self,
        start: u64,
        size: usize,
        skipped: usize,
    ) -> Result<Option<Vec<u64>>> {
        if self.len - start > MAX_HASHED_BYTES {
            return Ok(None);
        }
        let block_bytes = BLOCK_BYTES.next_multiple_of(size);
        let mut hashes = Vec::new();
        for offset in (start..self.len).step_by(block_bytes) {
            let block = self.read_at_most(offset, block_bytes)?;
            hashes.extend(block.chunks_exact(size).map(|record| xxh3_64(&record[skipped..])));
        }
        Ok(Some(hashes))
    }
}

/// A file says how long its parts are, so a lack of memory for one is an error and not an abort.
pub(super) fn zeros(len: usize) -> io::Result<Vec<u8>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| io::ErrorKind::OutOfMemory.into())
}

struct Cursor {
    bytes: Arc<Bytes>,
    offset: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes = self.bytes.read_at_most(self.offset, buffer.len()).map_err(io::Error::other)?;
        let len = bytes.len();
        buffer[..len].copy_from_slice(&bytes);
        self.offset += len as u64;
        Ok(len)
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let read = std::os::windows::fs::FileExt::seek_read(file, bytes, offset)?;
    if read == bytes.len() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}
