//! Predictions in a file.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::Path;

use candle_core::Tensor;
use serde_json::{Map, Value};

use super::table::{Cell, Table, is_own_header};
use crate::checkpoint;
use crate::tensors::Tensors;
use crate::tensors::defer_all;
use crate::{Error, Result, files};

/// Takes the number of a loader and the predictions for one of its batches.
pub type Sink<'a> = &'a mut dyn FnMut(usize, Tensor) -> Result<()>;

/// Has `predict` fill the file at `path`, whose extension decides the format.
pub fn write<T>(
    path: &Path,
    table: &mut Table,
    predict: impl FnOnce(Sink) -> Result<T>,
) -> Result<T> {
    files::check_writable(path)?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    match extension.to_str() {
        Some("csv") => write_rows(path, table, write_csv_row, predict),
        Some("jsonl") => write_rows(path, table, write_json_line, predict),
        Some("safetensors") => write_safetensors(path, table.loaders(), predict),
        _ => Err(Error::Config(format!(
            "predictions go to a .csv, .jsonl or .safetensors file, not to {path:?}"
        ))),
    }
}

/// Whether the file at `path` is one that [`write()`] has made.
pub fn is_earlier(path: &Path) -> bool {
    /// Of the first line, which in JSON Lines has a whole prompt.
    const HEAD_BYTES: u64 = 64 << 20;
    if let Ok(tensors) = checkpoint::file::list(path) {
        return tensors.keys().all(|name| name.split('/').next() == Some("predictions"));
    }
    let head = || File::open(path).ok().map(|file| io::BufReader::new(file.take(HEAD_BYTES)));
    let of_json = || {
        let mut lines = serde_json::Deserializer::from_reader(head()?).into_iter::<Map<_, _>>();
        Some(Vec::from_iter(lines.next()?.ok()?.into_iter().map(|(title, _)| title)))
    };
    let of_csv = || {
        let titles = csv::Reader::from_reader(head()?).headers().ok()?.clone();
        Some(titles.iter().map(String::from).collect())
    };
    of_json().or_else(of_csv).is_some_and(|titles| is_own_header(&titles))
}

/// One tensor for each loader.
fn write_safetensors<T>(
    path: &Path,
    loaders: usize,
    predict: impl FnOnce(Sink) -> Result<T>,
) -> Result<T> {
    let mut by_loader = vec![Vec::new(); loaders];
    let result = predict(&mut |loader, batch| {
        by_loader[loader].push(with_samples(batch)?);
        Ok(())
    })?;
    let mut tensors = Tensors::new();
    for (loader, batches) in by_loader.iter().enumerate() {
        let name = match loaders {
            1 => "predictions".into(),
            _ => format!("predictions/dataloader_idx_{loader}"),
        };
        tensors.insert(name, Tensor::cat(batches, 0)?);
    }
    checkpoint::file::write_plain(path, Default::default(), defer_all(tensors))?;
    Ok(result)
}

fn with_samples(batch: Tensor) -> Result<Tensor> {
    Ok(if batch.rank() == 0 { batch.unsqueeze(0)? } else { batch })
}

/// Writes a row with these titles. It is told whether that is the first.
type RowWriter = fn(&mut dyn Write, &[String], Vec<Cell>, bool) -> io::Result<()>;

fn write_csv_row(
    file: &mut dyn Write,
    titles: &[String],
    row: Vec<Cell>,
    is_first: bool,
) -> io::Result<()> {
    let mut lines = csv::WriterBuilder::new().buffer_capacity(256).from_writer(Vec::new());
    if is_first {
        lines.write_record(titles.iter().map(|title| files::as_cell(title)))?;
    }
    lines.write_record(row.into_iter().map(|cell| match cell {
        Cell::Text(text) => files::as_cell(&text),
        Cell::Number(digits) => digits,
    }))?;
    file.write_all(&lines.into_inner().map_err(|error| error.into_error())?)
}

fn write_json_line(
    file: &mut dyn Write,
    titles: &[String],
    row: Vec<Cell>,
    _: bool,
) -> io::Result<()> {
    let values = row.into_iter().map(|cell| match cell {
        Cell::Text(text) => text.into(),
        // JSON has no NaN and no infinity.
        Cell::Number(digits) => digits.parse().unwrap_or(Value::Null),
    });
    writeln!(file, "{}", Value::Object(titles.iter().cloned().zip(values).collect()))
}

/// A row for each sample, written as it comes, so that the predictions need not fit in memory.
fn write_rows<T>(
    path: &Path,
    table: &mut Table,
    write_row: RowWriter,
    predict: impl FnOnce(Sink) -> Result<T>,
) -> Result<T> {
    let mut result = None;
    let written = files::write_atomically(path, |file| {
        let mut file = BufWriter::new(file);
        let mut is_first = true;
        let outcome = result.insert(predict(&mut |loader, batch| {
            let rows = table.rows(loader, &with_samples(batch)?)?;
            rows.into_iter()
                .try_for_each(|row| {
                    write_row(&mut file, table.titles(), row, std::mem::take(&mut is_first))
                })
                .map_err(Error::io("write", path))
        }));
        if outcome.is_ok() { file.flush() } else { Err(io::ErrorKind::Other.into()) }
    });
    match result {
        Some(Ok(value)) => written.map(|()| value),
        Some(Err(error)) => Err(error),
        None => Err(written.expect_err("a file that was written had its predictions")),
    }
}
