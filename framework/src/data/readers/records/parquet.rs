//! Parquet files as JSON Lines. A row can be read only with its whole page, which shuffling would make slow.

use std::io::{BufWriter, Write};

use parquet::file::reader::SerializedFileReader;
use serde_json::Value;

use crate::data::readers::bytes::Bytes;
use crate::error::catch;
use crate::{Error, Result};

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

pub(super) fn to_json_lines(bytes: &Bytes) -> Result<Bytes> {
    let path = &bytes.path;
    let lines = tempfile::tempfile().map_err(Error::io("unpack", path))?;
    let mut writer = BufWriter::new(&lines);
    // The reader panics on some types of columns.
    let converted = catch(|| {
        for row in SerializedFileReader::new(bytes.to_file()?).map_err(Error::other)? {
            let mut json = row.map_err(Error::other)?.to_json_value();
            remove_null_fields(&mut json);
            writeln!(writer, "{json}").map_err(Error::io("unpack", path))?;
        }
        writer.flush().map_err(Error::io("unpack", path))
    });
    drop(writer);
    match converted {
        Ok(()) => Bytes::in_file(path, lines),
        Err(error @ Error::Io { .. }) => Err(error),
        Err(error) if error.to_string().ends_with("brotli") => Err(Error::Data(format!(
            "the Parquet file {path:?} is compressed with Brotli; save it with snappy, zstd, gzip or lz4"
        ))),
        Err(error) => Err(Error::Data(format!("cannot read the Parquet file {path:?}: {error}"))),
    }
}
