//! A table's file as UTF-8 bytes.

use std::io::BufRead;
use std::path::Path;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8};

use crate::data::readers::bytes::Bytes;
use crate::{Error, Result, files};

/// How much of a file is looked at to tell that it is no text.
const HEAD_BYTES: usize = 8 << 10;

/// UTF-8 stays on disk, and each row is checked as it is read. Offsets count from after any byte
/// order mark.
#[derive(Clone, Debug)]
pub(in crate::data::readers) struct Text {
    /// What the file itself is in.
    pub encoding: &'static Encoding,
    bytes: Arc<Bytes>,
    mark_len: u64,
}

impl Text {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(Arc::new(Bytes::open(path)?))
    }

    pub fn new(bytes: Arc<Bytes>) -> Result<Self> {
        let path = &bytes.path;
        let head = bytes.read_at_most(0, HEAD_BYTES)?;
        let (encoding, mark_len) = Encoding::for_bom(&head).unwrap_or((UTF_8, 0));
        if encoding != UTF_8 {
            let text = files::decode(path, &bytes.read(0, bytes.len as usize)?)?;
            let decoded = Bytes::in_memory(path, text.into_bytes());
            return Ok(Self { encoding, bytes: Arc::new(decoded), mark_len: 0 });
        }
        let refuse =
            |format| Error::Data(format!("{path:?} is {format}; save it as \"CSV UTF-8\""));
        files::refuse_binary(path, &head, "a CSV file")?;
        if head[mark_len..].trim_ascii_start().starts_with(b"{\"") {
            return Err(refuse("JSON or JSON Lines"));
        }
        if head.contains(&0) {
            return Err(refuse("binary, or UTF-16 text without a byte order mark"));
        }
        Ok(Self { encoding, bytes, mark_len: mark_len as u64 })
    }

    pub fn path(&self) -> &Path {
        &self.bytes.path
    }

    /// The bytes from `start` up to `end`, or else to the end of the file.
    pub fn between(&self, start: u64, end: Option<u64>) -> Result<Vec<u8>> {
        let end = end.unwrap_or(self.bytes.len - self.mark_len);
        self.bytes.read(self.mark_len + start, (end - start) as usize)
    }

    /// Reads from the top.
    pub fn reader(&self) -> impl BufRead + use<> {
        self.bytes.reader(self.mark_len)
    }
}
