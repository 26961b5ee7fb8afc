//! A user's table of texts and labels.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{Collate, CsvDataset, Mode, Padded, Row, Sequence, Subset};
use candle_lightning::ensure_config;
use candle_lightning::prelude::*;
use serde::{Deserialize, Serialize};
use tokenizers::TruncationParams;

use super::TextHparams;
use crate::labels::{self, Labels};
use crate::text;

type Samples = Subset<InMemory<(Sequence, u32)>>;
type Loader = DataLoader<(Padded, Tensor)>;

/// The `data` section. `test` and `predict` take all of `file`.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TextData {
    /// A CSV or TSV file with a header. `predict` needs no labels.
    pub file: Option<PathBuf>,
    /// The name of the column of texts, or several to choose from.
    pub text_column: String,
    /// The same for the labels.
    pub label_column: String,
    /// The most tokens in a text; by default what the model takes.
    pub max_length: Option<usize>,
    /// Whether to cut longer texts, instead of refusing them.
    pub truncate: bool,
    /// The share of the rows to validate on.
    pub val_fraction: f64,
    /// The micro batch size.
    pub batch_size: usize,
    /// Whether each epoch has a new order, in which texts of similar lengths share a batch.
    pub shuffle: bool,
    /// The threads that load.
    pub workers: usize,
    /// How they divide the work.
    pub mode: Mode,
    #[serde(skip)]
    samples: Vec<(Sequence, u32)>,
}

impl Default for TextData {
    fn default() -> Self {
        Self {
            file: None,
            text_column: "text|sentence|review|content|message|comment".into(),
            label_column: "label|labels|class|category|target|sentiment".into(),
            max_length: None,
            truncate: false,
            val_fraction: 0.1,
            batch_size: 16,
            shuffle: true,
            workers: 1,
            mode: Mode::Async,
            samples: Vec::new(),
        }
    }
}

fn filled<'a>(row: &'a Row, column: &str, what: &str) -> Result<&'a str> {
    Some(row.text(column)?)
        .filter(|cell| !cell.is_empty())
        .ok_or_else(|| row.error(format!("the {what} is empty")))
}

/// The classes of a model that has a classifier's head.
pub(super) fn published_classes(pretrained: &Path) -> Result<Vec<String>> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Head {
        architectures: Vec<String>,
        id2label: BTreeMap<usize, String>,
    }
    let Head { architectures, id2label } = text::config_of(pretrained, "distilbert")?;
    let has_head = architectures.iter().any(|name| name.ends_with("ForSequenceClassification"));
    Ok(id2label.into_values().filter(|_| has_head).collect())
}

impl TextData {
    /// Gives a new model its classes, and tokenizes the texts for it.
    pub fn link(
        hparams: &mut TextHparams,
        data: &mut Self,
        Invocation { command, weights, .. }: Invocation,
    ) -> Result<()> {
        text::prefer_folder(&mut hparams.pretrained, weights);
        let has_labels = command != Command::Predict;
        let rows = data.rows(has_labels)?;
        if command == Command::Fit || hparams.classes.is_empty() {
            let published = published_classes(&hparams.pretrained)?;
            if hparams.classes.is_empty() {
                let found =
                    if command == Command::Fit { data.classes_in(&rows)? } else { Vec::new() };
                let known = Labels::new(&published);
                let are_published = found.iter().all(|class| known.find(class).is_ok());
                hparams.classes = if are_published { published } else { found };
            }

            hparams.architecture = Some(text::config_of(&hparams.pretrained, "distilbert")?);
        }
        crate::classes::check(&hparams.classes)?;
        data.samples = data.encode(&rows, hparams, has_labels)?;
        Ok(())
    }

    fn file(&self) -> Result<&Path> {
        self.file.as_deref().ok_or_else(|| {
            Error::Config("give --data.file: a CSV file with the columns text and label".into())
        })
    }

    fn rows(&self, has_labels: bool) -> Result<Vec<Row>> {
        let columns = [self.text_column.as_str(), &self.label_column];
        CsvDataset::open(self.file()?, &columns[..1 + usize::from(has_labels)])?.rows().collect()
    }

    fn classes_in(&self, rows: &[Row]) -> Result<Vec<String>> {
        let labelled = rows.iter().map(|row| Ok((row, filled(row, &self.label_column, "label")?)));
        labels::classes_in(&labelled.collect::<Result<Vec<_>>>()?)
    }

    fn encode(
        &self,
        rows: &[Row],
        model: &TextHparams,
        has_labels: bool,
    ) -> Result<Vec<(Sequence, u32)>> {
        let (config, mut tokenizer) =
            (model.architecture()?, text::tokenizer_of(&model.pretrained)?);
        let (most, max_length) = (
            config.max_position_embeddings,
            self.max_length.unwrap_or(config.max_position_embeddings),
        );
        ensure_config!(
            (3..=most).contains(&max_length),
            "data.max_length must be between 3 and {most}, got {max_length}"
        );
        tokenizer
            .with_truncation(
                self.truncate.then(|| TruncationParams { max_length, ..Default::default() }),
            )
            .map_err(Error::other)?;
        let labels = Labels::new(&model.classes);
        let encode = |row: &Row| {
            let encoded = tokenizer
                .encode_fast(filled(row, &self.text_column, "text")?, true)
                .map_err(|error| row.error(error))?;
            if encoded.len() > max_length {
                return Err(row.error(format!("the text has {} tokens, but the limit is {max_length}; set data.truncate to cut it", encoded.len())));
            }
            let label = match has_labels {
                true => labels
                    .find(filled(row, &self.label_column, "label")?)
                    .map_err(|problem| row.error(problem))?,
                false => 0,
            };
            Ok((Sequence::new(encoded.get_ids().to_vec(), config.pad_token_id), label))
        };
        rows.iter().map(encode).collect()
    }

    fn all(&self) -> Result<Samples> {
        InMemory::hashed(self.samples.clone()).subset(0..self.samples.len())
    }

    fn split(&self) -> Result<(Samples, Option<Samples>)> {
        match self.val_fraction {
            0. => Ok((self.all()?, None)),
            fraction => InMemory::hashed(self.samples.clone())
                .split(fraction, 0)
                .map(|(train, val)| (train, Some(val))),
        }
    }

    fn loader(&self, samples: Samples) -> Loader {
        DataLoader::new(samples, self.batch_size).workers(self.workers).mode(self.mode)
    }
}

impl DataModule for TextData {
    type Batch = (Padded, Tensor);

    fn train_dataloader(&self) -> Result<Loader> {
        let (train, _) = self.split()?;
        let lengths: Vec<_> =
            train.indices().iter().map(|&index| self.samples[index].0.ids().len()).collect();
        let loader = self.loader(train).named(self.file()?.display());
        Ok(if self.shuffle { loader.bucket_by_length(&lengths) } else { loader })
    }

    fn largest_batch(&self) -> Result<Option<Self::Batch>> {
        let longest = self.samples.iter().max_by_key(|(text, _)| text.ids().len());
        longest
            .map(|longest| {
                Collate::collate(vec![longest.clone(); self.batch_size.min(self.samples.len())])
            })
            .transpose()
    }

    fn val_dataloader(&self) -> Result<Vec<Loader>> {
        Ok(self.split()?.1.into_iter().map(|val| self.loader(val)).collect())
    }

    fn test_dataloader(&self) -> Result<Vec<Loader>> {
        Ok(vec![self.loader(self.all()?)])
    }

    fn predict_dataloader(&self) -> Result<Vec<Loader>> {
        self.test_dataloader()
    }

    fn predict_column(&self) -> Result<Option<(String, Vec<String>)>> {
        let texts = self
            .rows(false)?
            .iter()
            .map(|row| row.text(&self.text_column).map(String::from))
            .collect::<Result<_>>()?;
        Ok(Some(("text".into(), texts)))
    }
}
