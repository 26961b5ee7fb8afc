//! Finding a file's header and delimiter, and turning its records into rows.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use encoding_rs::UTF_8;

use super::Row;
use super::marks::{Marks, Notation};
use super::records::{BadRecord, Position, Record, Records};
use super::text::Text;
use crate::data::readers::precision::{SAMPLE_LEN, Spoiled};
use crate::json::abridged;
use crate::{Error, Result, console, ensure_config};

const DELIMITERS: [u8; 4] = *b",;\t|";
const HEADER_SEARCH_LINES: u64 = 100;
const NOT_UTF_8: &str = "this is not UTF-8; save the file as \"CSV UTF-8\"";

#[derive(Debug)]
pub(in crate::data::readers) struct Dialect {
    pub text: Text,
    pub delimiter: u8,
    /// As [`column_key`] writes them.
    columns: Vec<String>,
    /// Where each of those first occurs.
    positions: HashMap<String, usize>,
    pub header_line: u64,
    /// Whether a cell may start with a space, as the completion of a prompt does.
    keeps_spaces: bool,
    /// As the file has them.
    header_cells: Vec<Vec<u8>>,
    /// By column.
    spoiled: Vec<OnceLock<Option<Spoiled>>>,
}

/// What stands below the header.
pub(super) enum Entry {
    Row(Row),
    /// Joining files leaves one of these where each begins.
    RepeatedHeader {
        line: u64,
    },
}

/// A column's name without its case, and with spaces and hyphens as underscores.
pub(in crate::data::readers) fn column_key(name: &str) -> String {
    name.trim().to_lowercase().replace([' ', '-'], "_")
}

/// The columns that `record` names if it is the header. Each wanted one gets its first spelling.
fn columns_of(record: &Record, spellings: &[Vec<String>]) -> Vec<String> {
    let mut columns: Vec<_> =
        record.cells.iter().map(|cell| column_key(&String::from_utf8_lossy(cell))).collect();
    while columns.pop_if(|name| name.is_empty()).is_some() {}
    for names in spellings {
        let found = names.iter().find_map(|name| columns.iter().position(|column| column == name));
        if let Some(index) = found {
            columns[index].clone_from(&names[0]);
        }
    }
    columns
}

/// Rows of one width that follow each other.
struct Table {
    width: usize,
    rows: usize,
}

/// Whether a row is data, so that a single cell which looks like a wanted name is chance. Title rows
/// are narrower than their table, unless that has only one column.
fn is_in_table(width: usize, rows_above: usize) -> bool {
    const MOST_TITLE_ROWS: usize = 2;
    if width > 1 { rows_above > 0 } else { rows_above > MOST_TITLE_ROWS }
}

/// The header of a table with several columns and this `delimiter`: the first row that is as wide as most are.
fn wide_header(text: &Text, delimiter: u8) -> Option<Record> {
    let mut rows: Vec<_> = first_rows(text, delimiter).collect();
    let count = |width| rows.iter().filter(|row| row.cells.len() == width).count();
    let width =
        rows.iter().map(|row| row.cells.len()).min_by_key(|&width| Reverse(count(width)))?;
    rows.retain(|row| row.cells.len() == width && columns_of(row, &[]).len() > 1);
    rows.into_iter().next()
}

fn first_rows(text: &Text, delimiter: u8) -> impl Iterator<Item = Record> {
    // With the wrong delimiter, quotes seem to be out of place.
    let records = Records::new(text.reader(), delimiter, Position::TOP).keeping_spaces(true);
    let first =
        records.map_while(Result::ok).take_while(|row| row.start.line <= HEADER_SEARCH_LINES);
    first.filter(|row| !are_blank(&row.cells))
}

impl Dialect {
    fn new(text: &Text, delimiter: u8, header: Record, columns: Vec<String>) -> Self {
        Self {
            text: text.clone(),
            delimiter,
            spoiled: vec![OnceLock::new(); columns.len()],
            positions: columns.iter().cloned().zip(0..columns.len()).rev().collect(),
            columns,
            header_line: header.start.line,
            keeps_spaces: false,
            header_cells: header.cells,
        }
    }

    /// Of the column that is asked for as `names`. Most are asked for by their key, which then need not be made for each cell.
    pub(super) fn position(&self, names: &str) -> Option<usize> {
        let name = names.split('|').next().unwrap_or(names);
        self.positions.get(name).or_else(|| self.positions.get(&column_key(name))).copied()
    }

    /// [`Self::detect`] for a table whose columns are not known; `None` if it is blank. A single column
    /// has the `usual_delimiter`.
    pub fn guess(text: &Text, usual_delimiter: u8) -> Result<Option<Arc<Self>>> {
        let headers = DELIMITERS.map(|delimiter| Some((delimiter, wide_header(text, delimiter)?)));
        let wide = headers.into_iter().flatten().min_by_key(|(delimiter, header)| {
            (header.start.line, *delimiter != usual_delimiter, Reverse(header.cells.len()))
        });
        let first = first_rows(text, usual_delimiter).next();
        // Texts under a column's name may all have a semicolon in them. A title has more than one word.
        let is_name_above = |first: &Record, (delimiter, header): &(u8, Record)| {
            *delimiter != usual_delimiter
                && first.start.line + 1 == header.start.line
                && !first.cells[0].iter().any(|byte| *byte == b' ' || DELIMITERS.contains(byte))
        };
        let (delimiter, header) = match (first, wide) {
            (Some(first), Some(wide)) if is_name_above(&first, &wide) => (usual_delimiter, first),
            (_, Some(wide)) => wide,
            (Some(first), None) => (usual_delimiter, first),
            (None, None) => {
                let mut records = Records::new(text.reader(), usual_delimiter, Position::TOP);
                let filled =
                    records.find(|row| !row.as_ref().is_ok_and(|row| are_blank(&row.cells)));
                return filled.map_or(Ok(None), |_| {
                    Err(Error::Data(format!("{:?} has no header row", text.path())))
                });
            }
        };
        // Who types `a, b` in the header does so in the rows too.
        let keeps_spaces = !header.cells.iter().any(|cell| cell.starts_with(b" "));
        let columns = columns_of(&header, &[]);
        let dialect = Self { keeps_spaces, ..Self::new(text, delimiter, header, columns) };
        dialect.warn_of_title_rows(text);
        Ok(Some(Arc::new(dialect)))
    }

    /// Those of the columns, as the header writes them.
    pub fn names(&self) -> Result<Vec<String>> {
        let name = |cell: &Vec<u8>| match str::from_utf8(cell) {
            Ok(name) => Ok(name.trim_start_matches('\u{feff}').trim().to_owned()),
            Err(_) => Err(self.error(self.header_line, NOT_UTF_8)),
        };
        self.header_cells[..self.columns.len()].iter().map(name).collect()
    }

    /// Gives every row to `take`, and returns how all of them write numbers.
    pub fn for_each_row(
        self: &Arc<Self>,
        mut take: impl FnMut(Row) -> Result<()>,
    ) -> Result<Notation> {
        let mut marks = Marks::default();
        let mut repeated_headers = Vec::new();
        for entry in self.entries(&self.text) {
            match entry? {
                Entry::Row(row) => {
                    // No number has been given out yet, so no point has been trusted.
                    marks.has_decimal_comma = row.marks.has_decimal_comma;
                    take(row)?;
                }
                Entry::RepeatedHeader { line } => repeated_headers.push(line),
            }
        }
        if !repeated_headers.is_empty() {
            console::warn_once(format!(
                "passed over {} of the rows in {:?} for repeating its header, on line {}",
                repeated_headers.len(),
                self.text.path(),
                abridged(&repeated_headers, ", ")
            ));
        }
        Ok(Notation { delimiter: self.delimiter, marks })
    }

    /// Tries each of the first lines as the header, with each delimiter.
    pub fn detect(text: &Text, wanted: &[&str]) -> Result<Arc<Self>> {
        let path = text.path();
        ensure_config!(!wanted.is_empty(), "name at least one column to read from {path:?}");
        let spellings: Vec<Vec<_>> =
            wanted.iter().map(|names| names.split('|').map(column_key).collect()).collect();
        let keys: Vec<_> = spellings.iter().map(|names| &names[0]).collect();

        let mut candidates = Vec::new();
        for delimiter in DELIMITERS {
            // With the wrong delimiter, quotes seem to be out of place.
            let records =
                Records::new(text.reader(), delimiter, Position::TOP).map_while(Result::ok);
            let mut table: Option<Table> = None;
            for record in records.take_while(|record| record.start.line <= HEADER_SEARCH_LINES) {
                let columns = columns_of(&record, &spellings);
                let above = table.take().filter(|table| table.width == columns.len());
                if columns.is_empty() {
                    continue;
                }
                let rows_above = above.map_or(0, |table| table.rows);
                table = Some(Table { width: columns.len(), rows: rows_above + 1 });
                if wanted.len() > 1 || !is_in_table(columns.len(), rows_above) {
                    candidates.push(Self::new(text, delimiter, record, columns));
                }
            }
        }
        // The most wanted columns win, then the earliest line, then the most columns.
        let best = candidates.into_iter().min_by_key(|header| {
            let found = keys.iter().filter(|key| header.columns.contains(key)).count();
            (Reverse(found), header.header_line, Reverse(header.columns.len()))
        });
        let Some(header) = best else {
            return Err(Error::Data(format!(
                "{path:?} has no header row; it needs the columns {wanted:?}"
            )));
        };

        for (name, key) in wanted.iter().zip(keys) {
            let how_many = match header.columns.iter().filter(|column| *column == key).count() {
                1 => continue,
                0 => "no",
                _ => "more than one",
            };
            let names: Vec<_> = header.columns.iter().map(|name| format!("{name:.40?}")).collect();
            let mut problem =
                format!("there is {how_many} column {name:?} among {}", abridged(&names, ", "));
            if text.encoding != UTF_8 {
                problem += &format!(" (read as {})", text.encoding.name());
            }
            return Err(header.error(header.header_line, problem));
        }
        header.warn_of_title_rows(text);
        Ok(Arc::new(header))
    }

    fn warn_of_title_rows(&self, text: &Text) {
        let records =
            Records::new(text.reader(), self.delimiter, Position::TOP).map_while(Result::ok);
        let above = records.take_while(|record| record.start.line < self.header_line);
        let count = above.filter(|record| !are_blank(&record.cells)).count();
        if count > 0 {
            let (path, header_line) = (text.path(), self.header_line);
            console::warn_once(format!(
                "passed over {count} of the rows in {path:?}, above its header on line {header_line}"
            ));
        }
    }

    /// What f32 does to the column at `position`, by its first rows. They are read only if someone asks.
    pub fn spoiled(self: &Arc<Self>, position: usize) -> Option<Spoiled> {
        *self.spoiled[position].get_or_init(|| {
            let numbers =
                self.entries(&self.text).take(SAMPLE_LEN).filter_map(|entry| match entry {
                    Ok(Entry::Row(row)) => row.number(&self.columns[position]).ok(),
                    _ => None,
                });
            Spoiled::among(numbers)
        })
    }

    pub fn error(&self, line: u64, problem: impl Display) -> Error {
        Error::Data(format!("{:?}, line {line}: {problem}", self.text.path()))
    }

    /// What follows the header, without blank rows.
    pub(super) fn entries(
        self: &Arc<Self>,
        text: &Text,
    ) -> impl Iterator<Item = Result<Entry>> + use<> {
        let dialect = self.clone();
        let records = Records::new(text.reader(), self.delimiter, Position::TOP)
            .keeping_spaces(self.keeps_spaces);
        let mut marks = Marks::default();
        records.filter_map(move |record| match record {
            Ok(record) if record.start.line <= dialect.header_line => None,
            Ok(record) if are_blank(&record.cells) => None,
            Ok(record) if dialect.is_header(&record) => {
                Some(Ok(Entry::RepeatedHeader { line: record.start.line }))
            }
            Ok(record) => Some(dialect.row(record, marks).map(|row| {
                marks.note(&row.cells);
                Entry::Row(Row { marks, ..row })
            })),
            Err(BadRecord { line, problem }) => Some(Err(dialect.error(line, problem))),
        })
    }

    /// In a single column, a word may equal the column's name by chance.
    fn is_header(&self, record: &Record) -> bool {
        let is_same = |(cell, name): (&Vec<u8>, &Vec<u8>)| {
            let cell = cell.strip_prefix("\u{feff}".as_bytes()).unwrap_or(cell);
            cell.trim_ascii() == name.trim_ascii()
        };
        let width = self.columns.len();
        width > 1
            && record.cells.len() >= width
            && record.cells.iter().zip(&self.header_cells).all(is_same)
    }

    /// The first row in `bytes`, which lie at `start` in the file.
    pub(super) fn parse(
        self: &Arc<Self>,
        bytes: &[u8],
        start: Position,
        marks: Marks,
    ) -> Result<Row> {
        match Records::new(bytes, self.delimiter, start).next() {
            Some(Ok(record)) => self.row(record, marks),
            Some(Err(BadRecord { line, problem })) => Err(self.error(line, problem)),
            None => Err(self.error(start.line, "the file has changed")),
        }
    }

    fn row(self: &Arc<Self>, record: Record, marks: Marks) -> Result<Row> {
        let Record { start, mut cells } = record;
        let columns = self.columns.len();
        if cells.len() < columns || !are_blank(&cells[columns..]) {
            let problem = format!(
                "the row has {} cells and the header {columns}; a cell with {:?} in it needs quotes",
                cells.len(),
                char::from(self.delimiter)
            );
            return Err(self.error(start.line, problem));
        }
        cells.truncate(columns);
        let Ok(cells) = cells.into_iter().map(String::from_utf8).collect() else {
            return Err(self.error(start.line, NOT_UTF_8));
        };
        Ok(Row { dialect: self.clone(), start, cells, marks })
    }
}

fn are_blank(cells: &[Vec<u8>]) -> bool {
    cells.iter().all(|cell| cell.trim_ascii().is_empty())
}
