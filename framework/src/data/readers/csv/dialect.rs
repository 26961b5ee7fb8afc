//! Finding a file's header and delimiter, and cutting it into rows.
//!
//! The `csv` crate accepts any quoting, so one stray quote silently swallows the rows after it. The
//! cutting is done here so that this is an error with its line.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Row;
use crate::json::abridged;
use crate::{Error, Result, ensure_config};

const DELIMITERS: [u8; 4] = *b",;\t|";
const HEADER_SEARCH_LINES: u64 = 100;
const MAX_ROW_BYTES: usize = 64 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Debug)]
pub(super) struct Dialect {
    pub path: PathBuf,
    pub delimiter: u8,
    /// As [`column_key`] writes them.
    pub columns: Vec<String>,
    header_line: u64,
}

/// A column's name without its case, and with spaces and hyphens as underscores.
pub(super) fn column_key(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

impl Dialect {
    pub fn detect(path: &Path, wanted: &[&str]) -> Result<Arc<Self>> {
        ensure_config!(!wanted.is_empty(), "name at least one column to read from {path:?}");
        let spellings: Vec<Vec<_>> =
            wanted.iter().map(|names| names.split('|').map(column_key).collect()).collect();
        let keys: Vec<_> = spellings.iter().map(|names| names[0].clone()).collect();
        let mut candidates = Vec::new();
        for delimiter in DELIMITERS {
            let mut records = Records::open(path, delimiter)?;
            while records.line <= HEADER_SEARCH_LINES {
                let Ok(Some(record)) = records.next() else { break };
                let names =
                    record.cells.iter().map(|cell| column_key(&String::from_utf8_lossy(cell)));
                let mut columns: Vec<_> = names.collect();
                while columns.pop_if(|name| name.is_empty()).is_some() {}
                for names in &spellings {
                    let found = names
                        .iter()
                        .find_map(|name| columns.iter().position(|column| column == name));
                    found.inspect(|&at| columns[at].clone_from(&names[0]));
                }
                candidates.push(Self {
                    path: path.to_owned(),
                    delimiter,
                    columns,
                    header_line: record.line,
                });
            }
        }
        let found = |header: &Self| keys.iter().filter(|key| header.columns.contains(key)).count();
        let rank = |header: &Self| {
            (usize::MAX - found(header), header.header_line, usize::MAX - header.columns.len())
        };
        let Some(header) =
            candidates.into_iter().filter(|header| !header.columns.is_empty()).min_by_key(rank)
        else {
            return Err(Error::Data(format!(
                "{path:?} has no header row; it needs the columns {wanted:?}"
            )));
        };
        for (name, key) in wanted.iter().zip(&keys) {
            let problem = match header.columns.iter().filter(|column| *column == key).count() {
                1 => continue,
                0 => "no column",
                _ => "more than one column",
            };
            let names: Vec<_> = header.columns.iter().map(|name| format!("{name:.40?}")).collect();
            return Err(header.error(
                header.header_line,
                format!("there is {problem} {name:?} among {}", abridged(&names, ", ")),
            ));
        }
        Ok(Arc::new(header))
    }

    pub fn error(&self, line: u64, problem: impl std::fmt::Display) -> Error {
        Error::Data(format!("{:?}, line {line}: {problem}", self.path))
    }

    /// The rows below the header that are not blank, each with the offset of its first byte.
    pub fn rows(self: &Arc<Self>) -> Result<impl Iterator<Item = Result<(u64, Row)>> + use<>> {
        let (dialect, mut records) = (self.clone(), Records::open(&self.path, self.delimiter)?);
        Ok(std::iter::from_fn(move || {
            loop {
                let record = match records.next().transpose()? {
                    Ok(record) => record,
                    Err((line, problem)) => return Some(Err(dialect.error(line, problem))),
                };
                if record.line > dialect.header_line
                    && !record.cells.iter().all(|cell| is_blank(cell))
                {
                    let start = record.start;
                    return Some(dialect.row(record).map(|row| (start, row)));
                }
            }
        }))
    }

    /// The row at the start of `bytes`, which lies on `line`.
    pub fn parse(self: &Arc<Self>, bytes: &[u8], line: u64) -> Result<Row> {
        let record = Records { reader: bytes, delimiter: self.delimiter, offset: 0, line }.next();
        let record = record.map_err(|(line, problem)| self.error(line, problem))?;
        self.row(record.ok_or_else(|| self.error(line, "the file has changed"))?)
    }

    fn row(self: &Arc<Self>, Record { mut cells, line, .. }: Record) -> Result<Row> {
        let columns = self.columns.len();
        if cells.len() < columns || !cells[columns..].iter().all(|cell| is_blank(cell)) {
            return Err(self.error(line, format!(
                "the row has {} cells and the header {columns}; a cell with {:?} in it needs quotes",
                cells.len(),
                char::from(self.delimiter)
            )));
        }
        cells.truncate(columns);
        let text = |cell| {
            String::from_utf8(cell)
                .map_err(|_| self.error(line, "this is not UTF-8; save the file as \"CSV UTF-8\""))
        };
        Ok(Row {
            dialect: self.clone(),
            line,
            cells: cells.into_iter().map(text).collect::<Result<_>>()?,
        })
    }
}

fn is_blank(cell: &[u8]) -> bool {
    cell.trim_ascii().is_empty()
}

struct Record {
    start: u64,
    line: u64,
    cells: Vec<Vec<u8>>,
}

struct Records<R> {
    reader: R,
    delimiter: u8,
    offset: u64,
    line: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    /// Nothing but spaces so far, so a quote would open the cell.
    Undecided,
    Bare,
    Open,
    Closed,
}

impl Records<BufReader<File>> {
    fn open(path: &Path, delimiter: u8) -> Result<Self> {
        let mut reader = BufReader::new(File::open(path).map_err(Error::io("open", path))?);
        let start = reader.fill_buf().map_err(Error::io("read", path))?;
        let other_format = match start {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Some("UTF-16 text"),
            [b'P', b'K', 3, 4, ..] => Some("a zip archive, such as an Excel workbook"),
            _ => start.contains(&0).then_some("binary, or UTF-16 text"),
        };
        if let Some(format) = other_format {
            return Err(Error::Data(format!("{path:?} is {format}; save it as \"CSV UTF-8\"")));
        }
        let offset = if start.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
        reader.consume(offset);
        Ok(Self { reader, delimiter, offset: offset as u64, line: 1 })
    }
}

impl<R: BufRead> Records<R> {
    /// The next byte, with any kind of line end as `\n`.
    fn byte(&mut self) -> std::io::Result<Option<u8>> {
        let Some(byte) = self.reader.by_ref().bytes().next().transpose()? else { return Ok(None) };
        let is_pair = byte == b'\r' && self.reader.fill_buf()?.starts_with(b"\n");
        self.reader.consume(usize::from(is_pair));
        self.offset += 1 + u64::from(is_pair);
        self.line += u64::from(matches!(byte, b'\r' | b'\n'));
        Ok(Some(if byte == b'\r' { b'\n' } else { byte }))
    }

    /// The next record, or the line of a problem and what it is.
    fn next(&mut self) -> Result<Option<Record>, (u64, String)> {
        let (start, line) = (self.offset, self.line);
        let fail = |problem: &str| {
            Err((line, format!("{problem}; a quote inside a quoted cell is written twice")))
        };
        let (mut cells, mut cell, mut quoting) = (Vec::new(), Vec::new(), Quoting::Undecided);
        loop {
            match (self.byte().map_err(|error| (line, error.to_string()))?, quoting) {
                _ if self.offset - start > MAX_ROW_BYTES as u64 => {
                    return fail("the row is longer than 64 MiB");
                }
                (None, Quoting::Open) => return fail("a quote is never closed"),
                (None, _) if self.offset == start => return Ok(None),
                (Some(b'"'), Quoting::Open) => quoting = Quoting::Closed,
                (Some(byte), Quoting::Open) => cell.push(byte),
                (None | Some(b'\n'), _) => {
                    cells.push(cell);
                    return Ok(Some(Record { start, line, cells }));
                }
                (Some(byte), _) if byte == self.delimiter => {
                    cells.push(std::mem::take(&mut cell));
                    quoting = Quoting::Undecided;
                }
                (Some(b'"'), Quoting::Undecided) => quoting = Quoting::Open,
                (Some(b'"'), Quoting::Closed) => {
                    cell.push(b'"');
                    quoting = Quoting::Open;
                }
                (Some(b' '), Quoting::Undecided | Quoting::Closed) => {}
                (Some(_), Quoting::Closed) => return fail("text follows a closing quote"),
                (Some(byte), _) => {
                    cell.push(byte);
                    quoting = Quoting::Bare;
                }
            }
        }
    }
}
