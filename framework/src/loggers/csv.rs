use std::collections::HashMap;
use std::fmt::Write as _;
use std::path::PathBuf;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::log_file::LogFile;
use super::{LogRow, LogWriter, Logger, RunInfo};
use crate::{Error, Result, files, json};

/// `metrics.csv`, with columns for the epoch, the step and each metric, and a row for each time
/// that something was logged. Its type is `csv`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CsvLogger {}

impl CsvLogger {
    /// Writes into the run's folder.
    pub fn new() -> Self {
        Self {}
    }
}

#[typetag::serde(name = "csv")]
impl Logger for CsvLogger {
    fn open(&self, run: &RunInfo) -> Result<Box<dyn LogWriter>> {
        let path = run.dir.join("metrics.csv");
        let table = run.resumed.map(json::from_value).transpose()?.unwrap_or_default();
        let mut writer =
            Writer { file: LogFile::open(&path, u64::MAX)?, path, table, line: String::new() };
        writer.rewrite()?;
        Ok(Box::new(writer))
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Table {
    metrics: IndexSet<String>,
    rows: usize,
}

struct Writer {
    path: PathBuf,
    file: LogFile,
    table: Table,
    line: String,
}

impl Writer {
    /// Writes the file again with the table's columns and at most its rows.
    fn rewrite(&mut self) -> Result<()> {
        self.file.write_out()?;
        // A log that someone has deleted is no reason to end the run.
        if !self.path.exists() {
            files::write_text(&self.path, "")?;
        }
        let Table { metrics, rows } = &self.table;
        let mut kept = 0;
        files::write_atomically(&self.path, |file| {
            let mut writer = csv::Writer::from_writer(file);
            writer.write_record(
                ["epoch", "step"]
                    .into_iter()
                    .map(String::from)
                    .chain(metrics.iter().map(|name| files::as_cell(name))),
            )?;
            for row in csv::ReaderBuilder::new()
                .flexible(true)
                .from_path(&self.path)?
                .byte_records()
                .take(*rows)
            {
                writer.write_record(
                    row?.iter().chain(std::iter::repeat(&b""[..])).take(2 + metrics.len()),
                )?;
                kept += 1;
            }
            writer.flush()
        })?;
        self.table.rows = kept;
        self.file = LogFile::open(&self.path, u64::MAX)?;
        Ok(())
    }
}

impl LogWriter for Writer {
    fn log_metrics(&mut self, row: &LogRow) -> Result<()> {
        if !row.metrics.iter().all(|(name, _)| self.table.metrics.contains(name)) {
            self.table.metrics.extend(row.metrics.iter().map(|(name, _)| name.clone()));
            self.rewrite()?;
        }
        self.line.clear();
        write!(self.line, "{},{}", row.epoch, row.step).map_err(Error::other)?;
        let values: HashMap<_, _> = row.metrics.iter().map(|(name, value)| (name, value)).collect();
        for column in &self.table.metrics {
            self.line.push(',');
            if let Some(value) = values.get(column) {
                write!(self.line, "{value:?}").map_err(Error::other)?;
            }
        }
        self.line.push('\n');
        self.table.rows += 1;
        self.file.append(self.line.as_bytes())
    }

    fn flush(&mut self) -> Result<Value> {
        self.file.write_out()?;
        json::to_value(&self.table)
    }
}
