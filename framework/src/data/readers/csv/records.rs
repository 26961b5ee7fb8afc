//! Cutting a table's text into records.
//!
//! The tokenizer is that of the `csv` crate. It is fed one cell at a time, because the crate's own
//! reader lacks three things:
//! - It accepts any quoting, so one stray quote silently swallows the rows after it.
//! - It takes a quote after a space, as in `1, "a, b"`, for part of the text.
//! - Its line numbers count only `\n`, and not the lone `\r` that Excel for Mac writes.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, BufRead};

use csv_core::{ReadFieldResult, Reader as Tokenizer, ReaderBuilder};

const MAX_ROW_BYTES: usize = 64 << 20;

thread_local! {
    /// By delimiter. Building one takes far longer than reading a row, and a clone does not work.
    static TOKENIZERS: RefCell<BTreeMap<u8, Tokenizer>> = RefCell::default();
}

#[derive(Clone, Copy, Debug)]
pub(in crate::data::readers) struct Position {
    pub offset: u64,
    /// From 1.
    pub line: u64,
}

impl Position {
    pub const TOP: Self = Self { offset: 0, line: 1 };
}

pub(super) struct Record {
    pub start: Position,
    pub cells: Vec<Vec<u8>>,
}

/// A record that cannot be read.
pub(super) struct BadRecord {
    pub line: u64,
    pub problem: io::Error,
}

/// An iterator over the records of a text.
pub(super) struct Records<R> {
    input: R,
    delimiter: u8,
    /// Whether the spaces at the start of a cell without quotes belong to it.
    keeps_spaces: bool,
    /// Where the next line starts.
    position: Position,
    /// The lines of the current record so far, each ending in `\n`.
    lines: Vec<u8>,
    /// Where the tokenizer writes a cell.
    output: Vec<u8>,
}

impl<R: BufRead> Records<R> {
    /// Reads `input`, whose first byte lies at `position` in its file.
    pub fn new(input: R, delimiter: u8, position: Position) -> Self {
        Self {
            input,
            delimiter,
            keeps_spaces: false,
            position,
            lines: Vec::new(),
            output: Vec::new(),
        }
    }

    pub fn keeping_spaces(self, keeps_spaces: bool) -> Self {
        Self { keeps_spaces, ..self }
    }

    /// Adds a line to `lines`, whatever its line end. Returns false if there is none left.
    fn read_line(&mut self) -> io::Result<bool> {
        if self.input.fill_buf()?.is_empty() {
            return Ok(false);
        }
        loop {
            let buffer = self.input.fill_buf()?;
            let len = buffer.iter().take_while(|byte| !matches!(byte, b'\r' | b'\n')).count();
            self.lines.extend_from_slice(&buffer[..len]);
            self.consume(len);
            if self.lines.len() > MAX_ROW_BYTES {
                return Err(bad_quoting("the row is longer than 64 MiB"));
            }
            if len == 0 {
                break;
            }
        }
        for line_end in [b'\r', b'\n'] {
            if self.input.fill_buf()?.first() == Some(&line_end) {
                self.consume(1);
            }
        }
        self.lines.push(b'\n');
        self.position.line += 1;
        Ok(true)
    }

    fn consume(&mut self, len: usize) {
        self.input.consume(len);
        self.position.offset += len as u64;
    }

    /// The cells of the record whose first line has been read.
    fn read_cells(&mut self, tokenizer: &mut Tokenizer) -> io::Result<Vec<Vec<u8>>> {
        let mut cells = Vec::new();
        let mut end = 0;
        loop {
            let first = end + self.lines[end..].iter().take_while(|&&byte| byte == b' ').count();
            let start = if self.keeps_spaces && self.lines[first] != b'"' { end } else { first };
            end = start;
            let mut cell_len = 0;
            let is_last = loop {
                self.output.resize(self.lines.len(), 0);
                let (result, read, written) =
                    tokenizer.read_field(&self.lines[end..], &mut self.output[cell_len..]);
                end += read;
                cell_len += written;
                if let ReadFieldResult::Field { record_end } = result {
                    break record_end;
                }
                // Only a quoted cell goes on past the end of a line.
                if !self.read_line()? {
                    return Err(bad_quoting("a quote is never closed"));
                }
            };
            let as_written = &self.lines[start..end - 1];
            cells.push(check_quoting(as_written, &self.output[..cell_len])?.to_vec());
            if is_last {
                return Ok(cells);
            }
        }
    }

    /// The cells of the next record. A line of nothing but spaces has none.
    fn read_record(&mut self) -> io::Result<Option<Vec<Vec<u8>>>> {
        self.lines.clear();
        if !self.read_line()? {
            return Ok(None);
        }
        if self.lines.iter().all(|byte| matches!(byte, b' ' | b'\n')) {
            return Ok(Some(Vec::new()));
        }
        TOKENIZERS.with_borrow_mut(|tokenizers| {
            let build = || ReaderBuilder::new().delimiter(self.delimiter).build();
            let tokenizer = tokenizers.entry(self.delimiter).or_insert_with(build);
            tokenizer.reset();
            // A fresh tokenizer drops a byte order mark, which in mid-file is part of a cell.
            tokenizer.read_field(b"\n", &mut [0]);
            self.read_cells(tokenizer).map(Some)
        })
    }
}

impl<R: BufRead> Iterator for Records<R> {
    type Item = Result<Record, BadRecord>;

    fn next(&mut self) -> Option<Self::Item> {
        let start = self.position;
        match self.read_record() {
            Ok(cells) => cells.map(|cells| Ok(Record { start, cells })),
            Err(problem) => Some(Err(BadRecord { line: start.line, problem })),
        }
    }
}

/// Returns `cell` without the spaces after its closing quote, and refuses anything else there.
fn check_quoting<'a>(as_written: &[u8], cell: &'a [u8]) -> io::Result<&'a [u8]> {
    if !as_written.starts_with(b"\"") {
        return Ok(cell);
    }
    let padding = as_written.iter().rev().take_while(|&&byte| byte == b' ').count();
    let quoted = &as_written[..as_written.len() - padding];
    let cell = &cell[..cell.len() - padding];
    // A well-formed cell has lost its two outer quotes, and one of each pair inside.
    let pairs = cell.iter().filter(|&&byte| byte == b'"').count();
    if quoted.ends_with(b"\"") && quoted.len() == cell.len() + pairs + 2 {
        Ok(cell)
    } else {
        Err(bad_quoting("text follows a closing quote"))
    }
}

fn bad_quoting(problem: &str) -> io::Error {
    let message = format!("{problem}; a quote inside a quoted cell is written twice");
    io::Error::new(io::ErrorKind::InvalidData, message)
}
