//! Parquet files as JSON Lines. A row can be read only with its whole page, which shuffling would make slow.

use std::io::{BufWriter, Write};

use parquet::file::reader::{FileReader, SerializedFileReader};
use serde_json::Value;

use super::most_unpacked;
use crate::data::readers::bytes::Bytes;
use crate::data::readers::scratch::Scratch;
use crate::error::catch;
use crate::{Error, Result};

/// JSON spells out each number, and repeats the names of the columns in each row.
const GROWTH_AS_JSON: u64 = 8;

/// Parquet gives each object all the fields that any in its column has.
fn remove_null_fields(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_null_fields);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_null_fields),
        _ => {}
    }
}

fn write_rows(bytes: &Bytes, lines: &mut impl Write) -> Result<()> {
    let path = &bytes.path;
    let reader = SerializedFileReader::new(bytes.to_file()?).map_err(Error::other)?;
    let most = most_unpacked(bytes.len).saturating_mul(GROWTH_AS_JSON);
    let too_large = || {
        Error::other(format!(
            "it has {} bytes and unpacks to more than {most}; if it really holds records, save it as JSON Lines",
            bytes.len
        ))
    };
    // A page is unpacked in memory, so what the file admits to is refused unread.
    let groups = reader.metadata().row_groups().iter();
    let claimed = groups.map(|group| group.total_byte_size().max(group.num_rows()).unsigned_abs());
    if claimed.fold(0, u64::saturating_add) > most {
        return Err(too_large());
    }
    let mut written = 0;
    for row in reader {
        let mut json = row.map_err(Error::other)?.to_json_value();
        remove_null_fields(&mut json);
        let line = format!("{json}\n");
        written += line.len() as u64;
        if written > most {
            return Err(too_large());
        }
        lines.write_all(line.as_bytes()).map_err(Error::io("unpack", path))?;
    }
    lines.flush().map_err(Error::io("unpack", path))
}

pub(super) fn to_json_lines(bytes: &Bytes) -> Result<Bytes> {
    let path = &bytes.path;
    let mut lines = Scratch::new().map_err(Error::io("unpack", path))?;
    // The reader panics on some types of columns.
    match catch(|| write_rows(bytes, &mut BufWriter::new(&mut lines))) {
        Ok(()) => Bytes::in_file(path, lines.into_file()),
        Err(error @ Error::Io { .. }) => Err(error),
        Err(error) if error.to_string().ends_with("brotli") => Err(Error::Data(format!(
            "the Parquet file {path:?} is compressed with Brotli; save it with snappy, zstd, gzip or lz4"
        ))),
        Err(error) => Err(Error::Data(format!("cannot read the Parquet file {path:?}: {error}"))),
    }
}
