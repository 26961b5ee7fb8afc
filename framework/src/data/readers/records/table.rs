//! CSV and TSV. Every cell stays text: `007` and `1.50` may be answers.

use std::collections::HashSet;
use std::sync::Arc;

use super::index::Index;
use crate::Result;
use crate::data::readers::bytes::Bytes;
use crate::data::readers::csv::{Dialect, Text};

pub(super) fn read(bytes: &Arc<Bytes>, usual_delimiter: u8, index: &mut Index) -> Result<()> {
    let Some(dialect) = Dialect::guess(&Text::new(bytes.clone())?, usual_delimiter)? else {
        return Ok(());
    };
    let names = dialect.names()?;
    // pandas writes its index under an empty name.
    let columns: Vec<_> = names.iter().filter(|name| !name.is_empty()).cloned().collect();
    let mut seen = HashSet::new();
    if let Some(name) = columns.iter().find(|name| !seen.insert(*name)) {
        let problem = format!("there is more than one column {name:.40?}");
        return Err(dialect.error(dialect.header_line, problem));
    }
    index.begin(&bytes.path, "line");
    index.declare(columns);
    let notation = dialect.for_each_row(|row| {
        let line = row.line();
        index.meter.reach(row.start.offset, bytes.len);
        let cells = names.iter().zip(row.cells).filter(|(name, _)| !name.is_empty());
        let fields = cells.map(|(name, cell)| (name.clone(), cell.into()));
        index.push_fields(line, fields.collect()).map(drop)
    })?;
    index.source().notation = Some(notation);
    Ok(())
}
