//! Predictions in a file.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use candle_core::{DType, Tensor};

use crate::checkpoint;
use crate::tensors::Tensors;
use crate::{Error, Result, files};

/// Takes the number of a loader and the predictions for one of its batches.
pub type Sink<'a> = &'a mut dyn FnMut(usize, Tensor) -> Result<()>;

/// Has `predict` fill the file at `path`, whose extension decides the format.
pub fn write<T>(path: &Path, table: Table, predict: impl FnOnce(Sink) -> Result<T>) -> Result<T> {
    files::check_writable(path)?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    match extension.to_str() {
        Some("csv") => write_csv(path, table, predict),
        Some("safetensors") => write_safetensors(path, table.counts.len(), predict),
        _ => Err(Error::Config(format!(
            "predictions go to a .csv or .safetensors file, not to {path:?}"
        ))),
    }
}

/// Whether the file at `path` is one that [`write()`] has made.
pub fn is_earlier(path: &Path) -> bool {
    /// A header may be longer, but has named a prediction by then.
    const HEAD_BYTES: u64 = 1 << 12;
    if let Ok(tensors) = checkpoint::file::list(path) {
        return tensors.keys().all(|name| name.split('/').next() == Some("predictions"));
    }
    let Ok(file) = File::open(path) else { return false };
    let mut reader = csv::Reader::from_reader(file.take(HEAD_BYTES));
    let Ok(titles) = reader.byte_headers() else { return false };
    let is_output = |title: &[u8]| title.starts_with(b"prediction") || title.starts_with(b"logit_");
    titles.iter().take(2).any(|title| title == b"index") && titles.iter().any(is_output)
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
    checkpoint::file::write_plain(path, Default::default(), &tensors)?;
    Ok(result)
}

fn with_samples(batch: Tensor) -> Result<Tensor> {
    Ok(if batch.rank() == 0 { batch.unsqueeze(0)? } else { batch })
}

/// The rows of a CSV file of predictions.
pub struct Table<'a> {
    /// The samples so far, by loader.
    counts: Vec<usize>,
    described_by: Option<Column>,
    class_names: &'a [String],
    /// The values of a sample, once the header is written.
    width: Option<usize>,
}

/// A column of texts that say which sample a row is for.
struct Column {
    title: String,
    texts: std::vec::IntoIter<String>,
}

impl<'a> Table<'a> {
    pub fn new(
        loaders: usize,
        column: Option<(String, Vec<String>)>,
        class_names: &'a [String],
    ) -> Self {
        Self {
            counts: vec![0; loaders],
            described_by: column.map(|(title, texts)| Column { title, texts: texts.into_iter() }),
            class_names,
            width: None,
        }
    }

    fn header(&self, width: usize, is_logits: bool) -> Vec<String> {
        let mut titles =
            Vec::from_iter((self.counts.len() > 1).then(|| "dataloader_idx".to_owned()));
        titles.push("index".into());
        titles.extend(self.described_by.iter().map(|column| files::as_cell(&column.title)));
        if is_logits {
            titles.extend(["label".into(), "probability".into()]);
            titles.extend(self.class_names.iter().map(|class| format!("logit_{class}")));
        } else {
            titles.extend(
                (0..width).map(|i| {
                    if width > 1 { format!("prediction_{i}") } else { "prediction".into() }
                }),
            );
        }
        titles
    }

    /// The likeliest class of each sample, and its probability.
    fn verdicts(&self, logits: &Tensor) -> Result<Vec<[String; 2]>> {
        let verdict = |row: Vec<f64>| {
            let best = (0..row.len()).rev().max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap_or(0);
            let total: f64 = row.iter().map(|logit| (logit - row[best]).exp()).sum();
            [files::as_cell(&self.class_names[best]), format!("{:.6}", 1. / total)]
        };
        Ok(logits
            .to_device(&candle_core::Device::Cpu)?
            .to_dtype(DType::F64)?
            .to_vec2()?
            .into_iter()
            .map(verdict)
            .collect())
    }

    fn rows(&mut self, loader: usize, batch: &Tensor) -> Result<Vec<Vec<String>>> {
        let is_logits = batch.dtype().is_float()
            && !self.class_names.is_empty()
            && batch.dims()[1..] == [self.class_names.len()];
        let verdicts = if is_logits { self.verdicts(batch)? } else { Vec::new() };
        let mut verdicts = verdicts.into_iter();
        let mut rows = Vec::new();
        for values in cells(batch)? {
            match self.width.replace(values.len()) {
                None => rows.push(self.header(values.len(), is_logits)),
                Some(width) if width == values.len() => {}
                Some(_) => {
                    return Err(Error::other(
                        "predictions of different sizes do not fit in one table",
                    ));
                }
            }
            let mut row = Vec::from_iter((self.counts.len() > 1).then(|| loader.to_string()));
            row.push(self.counts[loader].to_string());
            if let Some(column) = &mut self.described_by {
                let text = column.texts.next().ok_or_else(|| {
                    Error::other("predict_column has fewer texts than there are samples")
                })?;
                row.push(files::as_cell(&text));
            }
            row.extend(verdicts.next().into_iter().flatten().chain(values));
            rows.push(row);
            self.counts[loader] += 1;
        }
        Ok(rows)
    }
}

/// A row for each sample, written as it comes, so that the predictions need not fit in memory.
fn write_csv<T>(
    path: &Path,
    mut table: Table,
    predict: impl FnOnce(Sink) -> Result<T>,
) -> Result<T> {
    let mut result = None;
    let written = files::write_atomically(path, |file| {
        let mut writer = csv::Writer::from_writer(file);
        let outcome = result.insert(predict(&mut |loader, batch| {
            let rows = table.rows(loader, &with_samples(batch)?)?;
            rows.iter()
                .try_for_each(|row| writer.write_record(row))
                .map_err(|error| Error::io("write", path)(error.into()))
        }));
        if outcome.is_ok() { writer.flush() } else { Err(std::io::ErrorKind::Other.into()) }
    });
    match result {
        Some(Ok(value)) => written.map(|()| value),
        Some(Err(error)) => Err(error),
        None => Err(written.expect_err("a file that was written had its predictions")),
    }
}

fn cells(batch: &Tensor) -> Result<Vec<Vec<String>>> {
    fn texts<T: std::fmt::Debug>(rows: Vec<Vec<T>>) -> Vec<Vec<String>> {
        rows.iter().map(|row| row.iter().map(|value| format!("{value:?}")).collect()).collect()
    }
    let rows = batch.reshape((batch.dim(0)?, batch.dims()[1..].iter().product::<usize>()))?;
    Ok(match rows.dtype() {
        DType::F64 => texts(rows.to_vec2::<f64>()?),
        dtype if dtype.is_int() => texts(rows.to_dtype(DType::I64)?.to_vec2::<i64>()?),
        _ => texts(rows.to_dtype(DType::F32)?.to_vec2::<f32>()?),
    })
}
