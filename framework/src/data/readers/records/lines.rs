//! JSON Lines.

use std::io::{BufRead, Read};
use std::sync::Arc;

use super::index::{Index, MAX_RECORD_BYTES};
use super::json::{self, Fields};
use crate::data::readers::bytes::Bytes;
use crate::{Error, Result};

fn without_marks(mut line: &[u8]) -> &[u8] {
    while let Some(rest) = line.strip_prefix("\u{feff}".as_bytes()) {
        line = rest;
    }
    line
}

/// Later reads go to `in_place`, which has the same `bytes`. Without it the records are copied.
pub(super) fn read(
    bytes: &Arc<Bytes>,
    in_place: Option<Arc<Bytes>>,
    index: &mut Index,
) -> Result<()> {
    let is_in_place = in_place.is_some();
    index.begin(&bytes.path, "line").lines = in_place;
    let mut reader = bytes.reader(0);
    let (mut offset, mut line) = (0, 0);
    let mut text = Vec::new();
    while offset < bytes.len {
        text.clear();
        let read = reader.by_ref().take(MAX_RECORD_BYTES as u64).read_until(b'\n', &mut text);
        if read.map_err(Error::io("read", &bytes.path))? == MAX_RECORD_BYTES {
            return Err(index.source().error(line + 1, "it is longer than 64 MiB"));
        }
        // A carriage return cannot be inside a JSON string, so by itself it ends a line too.
        let has_returns = text.contains(&b'\r');
        let most_parts = if has_returns { usize::MAX } else { 1 };
        let whole = text.strip_suffix(b"\r\n").unwrap_or(&text);
        let mut start = offset;
        for part in whole.splitn(most_parts, |&byte| byte == b'\r') {
            line += 1;
            let from_json = without_marks(part).trim_ascii_start();
            let json = from_json.trim_ascii_end();
            if !json.is_empty() {
                json::check(json, &mut index.store.columns)
                    .map_err(|problem| index.source().error(line, problem))?;
                if is_in_place {
                    index.push_in_place(line, start + (part.len() - from_json.len()) as u64, json);
                } else {
                    index.push_json(line, json)?;
                }
            }
            start += part.len() as u64 + 1;
        }
        offset += text.len() as u64;
        index.meter.reach(offset, bytes.len);
    }
    Ok(())
}

/// The rows of what pandas' `to_json` writes by default: one object with each column's cells by the numbers of
/// their rows. `None` for any other file.
pub(super) fn rows_of_columns(bytes: &Bytes, head: &[u8]) -> Result<Option<Vec<Fields>>> {
    // The first name, and then the first row's number.
    let mut texts = head.split(|&byte| byte == b'"').skip(2);
    let marks = texts.next().unwrap_or_default().iter().filter(|byte| !byte.is_ascii_whitespace());
    let is_number = |key: &[u8]| !key.is_empty() && key.iter().all(u8::is_ascii_digit);
    let starts_so = marks.eq(b":{") && texts.next().is_some_and(is_number);
    if !starts_so {
        return Ok(None);
    }
    let text = bytes.read_at_most(0, MAX_RECORD_BYTES)?;
    if text.len() == MAX_RECORD_BYTES && !text.contains(&b'\n') {
        return Err(Error::Data(format!(
            "{:?} is a table by columns of more than 64 MiB; save it with to_json(orient=\"records\", lines=True)",
            bytes.path
        )));
    }
    let Ok(columns) = json::parse(without_marks(&text)) else {
        return Ok(None);
    };
    let mut numbers = None;
    let mut rows = Vec::new();
    for (name, cells) in columns {
        let serde_json::Value::Object(cells) = cells else { return Ok(None) };
        let numbers: &Vec<_> = numbers.get_or_insert_with(|| cells.keys().cloned().collect());
        if !cells.keys().eq(numbers) {
            return Ok(None);
        }
        rows.resize(cells.len(), Fields::new());
        for (row, cell) in rows.iter_mut().zip(cells.into_values()) {
            row.insert(name.clone(), cell);
        }
    }
    Ok(Some(rows))
}
