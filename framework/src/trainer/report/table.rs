//! Predictions as a table, with a row for each sample.

use candle_core::{DType, Device, Tensor};

use crate::data::Completion;
use crate::{Error, Result};

const INDEX: &str = "index";
const FINISH_REASON: &str = "finish_reason";

pub enum Cell {
    Text(String),
    /// With as many digits as its type has.
    Number(String),
}

/// What a [`DataModule`](crate::data::DataModule) makes of a batch of predictions.
pub type Completions<'a> = &'a dyn Fn(&Tensor) -> Result<Option<Vec<Completion>>>;

pub struct Table<'a> {
    /// The samples so far, by loader.
    counts: Vec<usize>,
    described_by: Option<Column>,
    class_names: &'a [String],
    completions: Completions<'a>,
    /// They are known once there is a row.
    titles: Vec<String>,
    latest_text: Option<String>,
}

/// A column of texts that say which sample a row is for.
struct Column {
    title: String,
    texts: std::vec::IntoIter<String>,
}

/// What a batch has to say, in the last columns.
struct Outputs {
    titles: Vec<String>,
    rows: Vec<Vec<Cell>>,
}

/// Whether a table with these `titles` is one of ours. A user's data may well have an index and a completion.
pub fn is_own_header(titles: &[String]) -> bool {
    let is_output = |title: &String| {
        title.starts_with("prediction") || title.starts_with("logit_") || title == FINISH_REASON
    };
    titles.iter().take(2).any(|title| title == INDEX) && titles.iter().any(is_output)
}

impl<'a> Table<'a> {
    pub fn new(
        loaders: usize,
        column: Option<(String, Vec<String>)>,
        class_names: &'a [String],
        completions: Completions<'a>,
    ) -> Self {
        Self {
            counts: vec![0; loaders],
            described_by: column.map(|(title, texts)| Column { title, texts: texts.into_iter() }),
            class_names,
            completions,
            titles: Vec::new(),
            latest_text: None,
        }
    }

    pub fn loaders(&self) -> usize {
        self.counts.len()
    }

    pub fn titles(&self) -> &[String] {
        &self.titles
    }

    /// What the model has written, if that is a single text.
    pub fn into_only_text(self) -> Option<String> {
        self.latest_text.filter(|_| self.counts.iter().sum::<usize>() == 1)
    }

    pub fn rows(&mut self, loader: usize, batch: &Tensor) -> Result<Vec<Vec<Cell>>> {
        let has_loaders = self.loaders() > 1;
        let outputs = self.outputs(batch)?;
        let mut titles = Vec::from_iter(has_loaders.then(|| "dataloader_idx".to_owned()));
        titles.push(INDEX.into());
        titles.extend(self.described_by.iter().map(|column| column.title.clone()));
        titles.extend(outputs.titles);
        if !self.titles.is_empty() && self.titles != titles {
            return Err(Error::other("predictions of different sizes do not fit in one table"));
        }
        self.titles = titles;

        let mut rows = Vec::new();
        for values in outputs.rows {
            let numbers = has_loaders.then_some(loader).into_iter().chain([self.counts[loader]]);
            let mut row = Vec::from_iter(numbers.map(|number| Cell::Number(number.to_string())));
            if let Some(column) = &mut self.described_by {
                let too_few =
                    || Error::other("predict_column has fewer texts than there are samples");
                row.push(Cell::Text(column.texts.next().ok_or_else(too_few)?));
            }
            row.extend(values);
            rows.push(row);
            self.counts[loader] += 1;
        }
        Ok(rows)
    }

    fn outputs(&mut self, batch: &Tensor) -> Result<Outputs> {
        if let Some(completions) = (self.completions)(batch)? {
            self.latest_text = completions.last().map(|last| last.text.clone());
            let row = |Completion { text, has_stopped }| {
                vec![
                    Cell::Text(text),
                    Cell::Text(if has_stopped { "stop" } else { "length" }.into()),
                ]
            };
            let titles = vec!["completion".into(), FINISH_REASON.into()];
            return Ok(Outputs { titles, rows: completions.into_iter().map(row).collect() });
        }
        let classes = self.class_names;
        let mut rows = numbers(batch)?;
        if batch.dtype().is_float() && !classes.is_empty() && batch.dims()[1..] == [classes.len()] {
            let logits = batch.to_device(&Device::Cpu)?.to_dtype(DType::F64)?.to_vec2()?;
            for (row, logits) in rows.iter_mut().zip(logits) {
                row.splice(0..0, verdict(&logits, classes));
            }
            let of_logits = classes.iter().map(|class| format!("logit_{class}"));
            let titles = ["label".into(), "probability".into()].into_iter().chain(of_logits);
            return Ok(Outputs { titles: titles.collect(), rows });
        }
        let titles = match batch.dims()[1..].iter().product() {
            1 => vec!["prediction".into()],
            width => (0..width).map(|column| format!("prediction_{column}")).collect(),
        };
        Ok(Outputs { titles, rows })
    }
}

/// The likeliest of the `classes`, and its probability.
fn verdict(logits: &[f64], classes: &[String]) -> [Cell; 2] {
    let best =
        (0..logits.len()).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0);
    let total: f64 = logits.iter().map(|logit| (logit - logits[best]).exp()).sum();
    [Cell::Text(classes[best].clone()), Cell::Number(format!("{:.6}", 1. / total))]
}

fn numbers(batch: &Tensor) -> Result<Vec<Vec<Cell>>> {
    fn cells<T: std::fmt::Debug>(rows: Vec<Vec<T>>) -> Vec<Vec<Cell>> {
        let cell = |value: &T| Cell::Number(format!("{value:?}"));
        rows.iter().map(|row| row.iter().map(cell).collect()).collect()
    }
    let rows = batch.reshape((batch.dim(0)?, batch.dims()[1..].iter().product::<usize>()))?;
    Ok(match rows.dtype() {
        DType::F64 => cells(rows.to_vec2::<f64>()?),
        dtype if dtype.is_int() => cells(rows.to_dtype(DType::I64)?.to_vec2::<i64>()?),
        _ => cells(rows.to_dtype(DType::F32)?.to_vec2::<f32>()?),
    })
}
