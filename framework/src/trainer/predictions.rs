//! Predictions in a file.

use std::io::Write;
use std::path::Path;

use candle_core::{DType, Tensor};

use super::evaluate::Sink;
use crate::checkpoint::{self, Tensors};
use crate::{Error, Result, files};

/// Has `predict` fill the file at `path`, whose extension decides the format.
pub(super) fn write<T>(
    path: &Path,
    loaders: usize,
    predict: impl FnOnce(Sink) -> Result<T>,
) -> Result<T> {
    files::check_writable(path)?;
    match path
        .extension()
        .and_then(|extension| extension.to_str())
        .map(str::to_lowercase)
        .as_deref()
    {
        Some("csv") => write_csv(path, loaders, predict),
        Some("safetensors") => {
            let mut batches = vec![Vec::new(); loaders];
            let result = predict(&mut |loader, batch| {
                batches[loader].push(with_samples(batch)?);
                Ok(())
            })?;
            let name = |loader| {
                if loaders > 1 {
                    format!("predictions/dataloader_idx_{loader}")
                } else {
                    "predictions".into()
                }
            };
            let joined = batches
                .iter()
                .enumerate()
                .map(|(loader, batches)| Ok((name(loader), Tensor::cat(batches, 0)?)));
            checkpoint::file::write(path, None, &joined.collect::<Result<Tensors>>()?)
                .map(|()| result)
        }
        _ => Err(Error::Config(format!(
            "predictions go to a .csv or .safetensors file, not to {path:?}"
        ))),
    }
}

fn with_samples(batch: Tensor) -> Result<Tensor> {
    Ok(if batch.rank() == 0 { batch.unsqueeze(0)? } else { batch })
}

/// A row for each sample, written as it comes, so that the predictions need not fit in memory.
fn write_csv<T>(path: &Path, loaders: usize, predict: impl FnOnce(Sink) -> Result<T>) -> Result<T> {
    let mut result = None;
    let written = files::write_atomically(path, |file| {
        let (mut counts, mut columns) = (vec![0; loaders], None);
        let outcome = result.insert(predict(&mut |loader, batch| {
            let rows = cells(&with_samples(batch)?)?;
            let (mut text, with_loader) =
                (
                    String::new(),
                    |first: String| if loaders > 1 { first + "," } else { String::new() },
                );
            for row in rows {
                if columns.is_none() {
                    let names = (0..row.len()).map(|i| {
                        if row.len() > 1 {
                            format!(",prediction_{i}")
                        } else {
                            ",prediction".into()
                        }
                    });
                    text += &format!(
                        "{}index{}\n",
                        with_loader("dataloader_idx".into()),
                        names.collect::<String>()
                    );
                }
                if *columns.get_or_insert(row.len()) != row.len() {
                    return Err(Error::other(
                        "predictions of different sizes do not fit in one table",
                    ));
                }
                text += &format!(
                    "{}{},{}\n",
                    with_loader(loader.to_string()),
                    counts[loader],
                    row.join(",")
                );
                counts[loader] += 1;
            }
            file.write_all(text.as_bytes()).map_err(Error::io("write", path))
        }));
        if outcome.is_ok() { Ok(()) } else { Err(std::io::ErrorKind::Other.into()) }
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
