//! Unpacking, within limits.

use std::io::{self, Read};
use std::sync::Arc;

use flate2::read::MultiGzDecoder;

use super::index::Meter;
use crate::data::readers::bytes::Bytes;
use crate::{Error, Result};

/// Records shrink about tenfold with gzip, while a megabyte of it can fill a gigabyte.
const MAX_EXPANSION: u64 = 100;
const ALWAYS_UNPACKED_BYTES: u64 = 64 << 20;

/// The most that so many `packed` bytes are unpacked to.
pub(super) fn most_unpacked(packed: u64) -> u64 {
    packed.saturating_mul(MAX_EXPANSION).max(ALWAYS_UNPACKED_BYTES)
}

struct Metered<'a, R> {
    reader: R,
    meter: &'a mut Meter,
    done: u64,
    total: u64,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.reader.read(buffer)?;
        self.done += len as u64;
        self.meter.reach(self.done, self.total);
        Ok(len)
    }
}

pub(super) fn gunzip(packed: &Arc<Bytes>, meter: &mut Meter) -> Result<Bytes> {
    let Bytes { path, len, .. } = &**packed;
    let most = most_unpacked(*len);
    let reader = Metered { reader: packed.reader(0), meter, done: 0, total: *len };
    let unpacked = Bytes::unpack(path, MultiGzDecoder::new(reader), most + 1)?;
    if unpacked.len > most {
        return Err(Error::Data(format!(
            "{path:?} has {len} bytes and unpacks to more than {most}; if it really holds records, unpack it first"
        )));
    }
    Ok(unpacked)
}
