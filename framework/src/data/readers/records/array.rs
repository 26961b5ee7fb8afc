//! A JSON array, one item at a time.
//!
//! serde_json can stream an array, but stops at Python's `NaN`. So the items are cut apart here, and parsed as
//! lines are.

use std::sync::Arc;

use super::index::{Index, MAX_RECORD_BYTES};
use super::json::{self, Strings};
use crate::data::readers::bytes::Bytes;
use crate::{Error, Result};

const BLOCK_BYTES: usize = 64 << 10;

/// Several arrays may follow each other, as `datasets` writes one for each batch.
pub(super) fn read(bytes: &Arc<Bytes>, index: &mut Index) -> Result<()> {
    let path = &bytes.path;
    let broken = |why: String| Error::Data(format!("{path:?} is not a whole JSON array: {why}"));
    index.begin(path, "item");
    let mut strings = Strings::default();
    let (mut depth, mut number) = (0_usize, 1);
    let mut item = Vec::new();
    for offset in (0..bytes.len).step_by(BLOCK_BYTES) {
        for byte in bytes.read_at_most(offset, BLOCK_BYTES)? {
            match (depth, strings.is_outside(byte).then_some(byte)) {
                (0, Some(b'[')) => depth = 1,
                (0, _) if byte.is_ascii_whitespace() || "\u{feff}".as_bytes().contains(&byte) => {}
                (0, _) => return Err(broken(format!("text follows item {}", number - 1))),
                (1, Some(b',' | b']')) => {
                    if !item.trim_ascii().is_empty() {
                        let fields = json::parse(item.trim_ascii())
                            .map_err(|problem| index.source().error(number, problem))?;
                        index.push_fields(number, fields)?;
                        number += 1;
                    }
                    item.clear();
                    depth = usize::from(byte == b',');
                }
                (_, mark) => {
                    depth += usize::from(matches!(mark, Some(b'[' | b'{')));
                    depth -= usize::from(depth > 1 && matches!(mark, Some(b']' | b'}')));
                    item.push(byte);
                }
            }
        }
        if item.len() > MAX_RECORD_BYTES {
            return Err(index.source().error(number, "it is longer than 64 MiB"));
        }
        index.meter.reach(offset, bytes.len);
    }
    if depth > 0 { Err(broken(format!("it has no end from item {number} on"))) } else { Ok(()) }
}
