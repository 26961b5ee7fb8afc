//! A user's table of texts and labels.

use std::path::{Path, PathBuf};

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{Collate, Padded, Seen, Sequence, Subset};
use candle_lightning::ensure_config;
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Pretrained};
use candle_lightning_models::encoder::EncoderConfig;
use candle_lightning_models::{folder, text};
use tokenizers::{EncodeInput, TruncationParams};

use super::sample::{Sample, Target};
use super::{HEAD, Task, TextHparams};
use crate::labels::{self, Labels};
use crate::seen::{self, Source};
use crate::table::{self, Entry};

type Samples = Subset<InMemory<Sample>>;
type Loader = DataLoader<(Padded, Tensor)>;

candle_lightning::data_config! {
    /// The `data` section. `predict` takes all of `file`, and `test` all that the model has not been trained on.
    pub struct TextData {
        /// CSV or TSV with a header, JSON Lines, or Parquet. `predict` needs no labels.
        pub file: Option<PathBuf> = None,
        /// The name of the column of texts, or several to choose from.
        pub text_column: String = "text|sentence|review|content|message|comment".into(),
        /// The same for the second text of a pair, if the texts are pairs.
        pub pair_column: Option<String> = None,
        /// The same for the labels or scores.
        pub label_column: String = "label|labels|class|category|target|sentiment".into(),
        /// The most tokens in a text; by default what the model takes.
        pub max_length: Option<usize> = None,
        /// Whether to cut longer texts, instead of refusing them.
        pub truncate: bool = false,
        /// The share of the rows to validate on.
        pub val_fraction: f64 = 0.1,
        #[serde(skip)]
        samples: Vec<Sample> = Vec::new(),
        /// Of each row's texts.
        #[serde(skip)]
        hashes: Vec<u64> = Vec::new(),
        #[serde(skip)]
        seen: Seen = Seen::default(),
    }
    defaults { batch_size: 16, workers: 1 }
}

/// The task of a model that has a head with these `outputs`.
fn published_task(source: &Path, outputs: &[String]) -> Result<Task> {
    let config = folder::json_if_any(&Pretrained::open(source)?, "config.json")?;
    let named = Task::ALL.into_iter().find(|task| config["problem_type"] == task.problem_type());
    Ok(named.unwrap_or(if outputs.len() == 1 { Task::Regression } else { Task::SingleLabel }))
}

/// The Trainer checks the classes of a head's `weights` only if it picks one of them.
fn check_order_of_labels(hparams: &TextHparams, invocation: Invocation) -> Result<()> {
    let TextHparams { pretrained, task, classes, .. } = hparams;
    if *task == Task::MultiLabel && invocation.weights == Some(pretrained) {
        let recorded = folder::published_labels(pretrained, HEAD)?;
        ensure_config!(
            recorded.len() != classes.len() || recorded == *classes,
            "the head of {pretrained:?} has the classes {recorded:?}, and not {classes:?}; leave model.classes \
             out or, to train a new head, give the model as model.pretrained"
        );
    }
    Ok(())
}

impl TextData {
    /// Gives a new model its classes, and tokenizes the texts for it.
    pub fn link(hparams: &mut TextHparams, data: &mut Self, invocation: Invocation) -> Result<()> {
        folder::prefer_weights(&mut hparams.pretrained, invocation.weights);
        let is_fit = invocation.command == Command::Fit;
        let has_labels = invocation.command != Command::Predict;
        let rows = data.rows(has_labels)?;
        if is_fit || hparams.classes.is_empty() {
            hparams.architecture = Some(EncoderConfig::read(&hparams.pretrained)?);
            let published = folder::published_labels(&hparams.pretrained, HEAD)?;
            let task = published_task(&hparams.pretrained, &published)?;
            if !invocation.is_given("task") {
                hparams.task = task;
            }
            if hparams.classes.is_empty() {
                let found = if is_fit { data.classes_in(&rows, hparams.task)? } else { Vec::new() };
                let known = Labels::new(&published);
                let are_known =
                    task == Task::Regression || found.iter().all(|class| known.find(class).is_ok());
                hparams.classes = if are_known && hparams.task == task { published } else { found };
            }
        }
        hparams.task.check(&hparams.classes)?;
        check_order_of_labels(hparams, invocation)?;
        data.samples = data.encode(&rows, hparams, has_labels)?;
        if has_labels {
            data.hashes = rows.iter().map(|row| data.hash_of(row)).collect::<Result<_>>()?;
            let source =
                Source { key: "file", path: data.file.as_deref(), val_fraction: data.val_fraction };
            data.seen = seen::recall(invocation, Some(&hparams.pretrained), source)?;
        }
        if is_fit {
            let (train, _) = data.split()?;
            data.seen.add(&data.hashes, train.indices());
        }
        Ok(())
    }

    fn file(&self) -> Result<&Path> {
        self.file.as_deref().ok_or_else(|| {
            Error::Config("give --data.file: a CSV file with the columns text and label".into())
        })
    }

    fn rows(&self, has_labels: bool) -> Result<Vec<Entry>> {
        let mut columns = vec![self.text_column.as_str()];
        columns.extend(self.pair_column.as_deref());
        columns.extend(has_labels.then_some(self.label_column.as_str()));
        table::read(self.file()?, &columns)
    }

    fn classes_in(&self, rows: &[Entry], task: Task) -> Result<Vec<String>> {
        let mut labelled = Vec::new();
        for row in rows {
            let names = match task {
                Task::SingleLabel => vec![row.filled(&self.label_column, "label")?],
                Task::MultiLabel => row.list(&self.label_column)?,
                Task::Regression => return Ok(vec!["score".into()]),
            };
            labelled.extend(names.into_iter().map(|name| (row, name)));
        }
        labels::classes_in(&labelled)
    }

    fn target(&self, row: &Entry, model: &TextHparams, labels: &Labels) -> Result<Target> {
        let find = |name: &str| labels.find(name).map_err(|problem| row.error(problem));
        Ok(match model.task {
            Task::SingleLabel => Target::Class(find(&row.filled(&self.label_column, "label")?)?),
            Task::Regression => Target::Values(vec![row.number(&self.label_column)?]),
            Task::MultiLabel => {
                let mut applies = vec![0.; model.classes.len()];
                for name in row.list(&self.label_column)? {
                    if std::mem::replace(&mut applies[find(&name)? as usize], 1.) == 1. {
                        let remedy = "list the classes that apply, and not a 0 or 1 for each";
                        return Err(row.error(format!("it has the label {name:?} twice; {remedy}")));
                    }
                }
                Target::Values(applies)
            }
        })
    }

    fn encode(&self, rows: &[Entry], model: &TextHparams, has_labels: bool) -> Result<Vec<Sample>> {
        let config = model.architecture()?;
        let most = config.max_positions();
        let max_length = self.max_length.unwrap_or(most);
        // A text needs room beside its special tokens.
        let least = if self.pair_column.is_some() { 6 } else { 3 };
        ensure_config!(
            (least..=most).contains(&max_length),
            "data.max_length must be between {least} and {most}, got {max_length}"
        );
        let mut tokenizer = text::tokenizer_of(&model.pretrained)?;
        let truncation =
            self.truncate.then(|| TruncationParams { max_length, ..Default::default() });
        tokenizer.with_truncation(truncation).map_err(Error::other)?;
        let labels = Labels::new(&model.classes);
        let encode = |row: &Entry| {
            let first = row.filled(&self.text_column, "text")?;
            let input: EncodeInput = match &self.pair_column {
                Some(column) => (first, row.filled(column, "second text")?).into(),
                None => first.into(),
            };
            let encoded = tokenizer.encode_fast(input, true).map_err(|error| row.error(error))?;
            if encoded.len() > max_length {
                return Err(row.error(format!(
                    "the text has {} tokens, but the limit is {max_length}; set data.truncate to cut it",
                    encoded.len()
                )));
            }
            Ok(Sample {
                text: Sequence::new(encoded.get_ids().to_vec(), config.pad_token()),
                second: encoded.get_type_ids().iter().position(|&text| text == 1),
                target: if has_labels {
                    self.target(row, model, &labels)?
                } else {
                    Target::Class(0)
                },
            })
        };
        rows.iter().map(encode).collect()
    }

    /// Of the texts as they are written, since their tokens depend on `max_length`.
    fn hash_of(&self, row: &Entry) -> Result<u64> {
        let second = self.pair_column.as_ref().map(|column| row.text(column)).transpose()?;
        Ok(Seen::hash_of(&(row.text(&self.text_column)?, second)))
    }

    /// Those of these rows that the model has not been trained on.
    fn unseen(&self, rows: impl IntoIterator<Item = usize>) -> Result<Loader> {
        let unseen = self.seen.unseen(&self.hashes, rows, self.file()?)?;
        Ok(self.batches(InMemory::hashed(self.samples.clone()).subset(unseen)?))
    }

    fn all(&self) -> Result<Samples> {
        InMemory::hashed(self.samples.clone()).subset(0..self.samples.len())
    }

    fn split(&self) -> Result<(Samples, Option<Samples>)> {
        let inputs = self.samples.iter().map(|sample| (sample.text.ids(), sample.second));
        match self.val_fraction {
            0. => Ok((self.all()?, None)),
            fraction => InMemory::hashed(self.samples.clone())
                .split_by(inputs, fraction, 0)
                .map(|(train, val)| (train, Some(val))),
        }
    }

    fn batches(&self, samples: Samples) -> Loader {
        self.loader(samples)
    }
}

impl DataModule for TextData {
    type Batch = (Padded, Tensor);

    fn train_dataloader(&self) -> Result<Loader> {
        let (train, _) = self.split()?;
        let lengths: Vec<_> =
            train.indices().iter().map(|&index| self.samples[index].text.ids().len()).collect();
        let loader = self.batches(train).named(self.file()?.display());
        Ok(if self.shuffle { loader.bucket_by_length(&lengths) } else { loader })
    }

    fn largest_batch(&self) -> Result<Option<Self::Batch>> {
        let longest = self.samples.iter().max_by_key(|sample| sample.text.ids().len());
        longest
            .map(|longest| {
                Collate::collate(vec![longest.clone(); self.batch_size.min(self.samples.len())])
            })
            .transpose()
    }

    fn val_dataloader(&self) -> Result<Vec<Loader>> {
        self.split()?.1.iter().map(|val| self.unseen(val.indices().iter().copied())).collect()
    }

    fn test_dataloader(&self) -> Result<Vec<Loader>> {
        Ok(vec![self.unseen(0..self.samples.len())?])
    }

    fn predict_dataloader(&self) -> Result<Vec<Loader>> {
        Ok(vec![self.batches(self.all()?)])
    }

    fn save_beside_run(&self, dir: &Path) -> Result<()> {
        self.seen.save_beside_run(dir)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        self.seen.on_export(export)
    }

    fn predict_column(&self) -> Result<Option<(String, Vec<String>)>> {
        let texts = self
            .rows(false)?
            .iter()
            .map(|row| row.text(&self.text_column))
            .collect::<Result<_>>()?;
        Ok(Some(("text".into(), texts)))
    }
}
