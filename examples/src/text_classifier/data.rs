//! A user's table of texts and labels.

use std::path::Path;
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{Collate, FileSet, Padded, Seen, Sequence};
use candle_lightning::ensure_config;
use candle_lightning::prelude::*;
use candle_lightning::weights::Export;
use candle_lightning_models::adapters::continue_adapter;
use candle_lightning_models::encoder::EncoderConfig;
use candle_lightning_models::folder;
use candle_lightning_models::text::{Division, Inputs, ModelFiles, Roles, Sources, enough_of};
use serde_json::json;
use tokenizers::{EncodeInput, TruncationParams};

use super::sample::{Sample, Target};
use super::{HEAD, Task, TextHparams};
use crate::labels::{self, Labels};
use crate::table::{self, Entry};

type Loader = DataLoader<(Padded, Tensor)>;

candle_lightning::data_config! {
    /// The `data` section. `predict` takes all of `file`, and `test` all that the model has not been trained on.
    pub struct TextData {
        /// CSV or TSV with a header, JSON Lines, or Parquet; also a folder, a pattern or a list. `predict` needs no labels.
        pub file: Option<FileSet> = None,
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
        #[serde(skip)]
        roles: Roles = Roles::default(),
        #[serde(skip)]
        files: Option<Arc<ModelFiles>> = None,
    }
    defaults { batch_size: 16, workers: 1 }
}

/// The task of a model that has a head with these `outputs`.
fn published_task(source: &Path, outputs: &[String]) -> Result<Task> {
    let config = folder::config_of(source)?;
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
        let is_fit = invocation.command == Command::Fit;
        let has_labels = invocation.command != Command::Predict;
        let rows = data.rows(has_labels)?;
        let mut sources = Sources::new(&hparams.pretrained);
        let files =
            Arc::new(ModelFiles::for_run(&mut sources, &mut hparams.files_hash, invocation)?);
        hparams.pretrained = sources.model;
        if is_fit || hparams.classes.is_empty() {
            hparams.architecture = Some(EncoderConfig::read(&hparams.pretrained)?);
            continue_adapter(&mut hparams.lora, &hparams.pretrained, invocation)?;
            let published = folder::published_labels(&hparams.pretrained, HEAD)?;
            let task = published_task(&hparams.pretrained, &published)?;
            if !invocation.is_given("task") {
                hparams.task = task;
            }
            if hparams.classes.is_empty() {
                let found = if is_fit { data.classes_in(&rows, hparams.task)? } else { Vec::new() };
                let listed = table::listed_classes(&rows, &data.label_column);
                let known = Labels::new(&published).or_numbered(&listed);
                let are_known =
                    task == Task::Regression || found.iter().all(|class| known.find(class).is_ok());
                hparams.classes = if are_known && hparams.task == task { published } else { found };
            }
        }
        hparams.task.check(&hparams.classes)?;
        check_order_of_labels(hparams, invocation)?;
        data.samples = data.encode(&rows, hparams, &files, has_labels)?;
        data.roles = if has_labels {
            data.roles(&rows, &hparams.pretrained, invocation)?
        } else {
            Roles::without_data(Some(&hparams.pretrained), invocation)?
        };
        data.files = Some(files.clone());
        hparams.files = Some(files);
        Ok(())
    }

    fn file(&self) -> Result<&FileSet> {
        self.file.as_ref().ok_or_else(|| {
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
        let listed = table::listed_classes(rows, &self.label_column);
        if !listed.is_empty() && task != Task::Regression {
            return Ok(listed);
        }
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

    fn encode(
        &self,
        rows: &[Entry],
        model: &TextHparams,
        files: &ModelFiles,
        has_labels: bool,
    ) -> Result<Vec<Sample>> {
        let config = model.architecture()?;
        let most = config.max_positions();
        let max_length = self.max_length.unwrap_or(most);
        // A text needs room beside its special tokens.
        let least = if self.pair_column.is_some() { 6 } else { 3 };
        ensure_config!(
            (least..=most).contains(&max_length),
            "data.max_length must be between {least} and {most}, got {max_length}"
        );
        let whole = files.tokenizer()?;
        let mut tokenizer = whole.clone();
        let truncation =
            self.truncate.then(|| TruncationParams { max_length, ..Default::default() });
        tokenizer.with_truncation(truncation).map_err(Error::other)?;
        let listed = table::listed_classes(rows, &self.label_column);
        let labels = Labels::new(&model.classes).or_numbered(&listed);
        let encode = |row: &Entry| {
            let start = |column, what| {
                enough_of(&whole, &row.filled(column, what)?, max_length).map(String::from)
            };
            let first = start(&self.text_column, "text")?;
            let input: EncodeInput = match &self.pair_column {
                Some(column) => (first, start(column, "second text")?).into(),
                None => first.into(),
            };
            let encoded = tokenizer.encode_fast(input, true).map_err(|error| row.error(error))?;
            if encoded.len() > max_length {
                return Err(row.error(format!(
                    "the text has {} tokens or more, but the limit is {max_length}; set data.truncate to cut it",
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

    fn roles(&self, rows: &[Entry], pretrained: &Path, invocation: Invocation) -> Result<Roles> {
        // A row is known by its texts as they are written, since their tokens depend on `max_length`.
        let hash_of = |row: &Entry| {
            let second = self.pair_column.as_ref().map(|column| row.text(column)).transpose()?;
            Ok(Seen::hash_of(&(row.text(&self.text_column)?, second)))
        };
        let inputs = Inputs::rows(rows.iter().map(hash_of).collect::<Result<_>>()?);
        // A file that cannot be split can still be tested on.
        let is_one_text = self.samples.windows(2).all(|pair| pair[0].input() == pair[1].input());
        let held_out =
            if self.val_fraction == 0. || (invocation.command == Command::Test && is_one_text) {
                Vec::new()
            } else {
                let keys = self.samples.iter().map(Sample::input);
                let (_, val) =
                    InMemory::from(vec![(); rows.len()]).split_by(keys, self.val_fraction, 0)?;
                val.indices().to_vec()
            };
        let settings = json!({ "val_fraction": self.val_fraction });
        let division = Division {
            files: self.file()?,
            inputs: &inputs,
            held_out: &held_out,
            settings: &settings,
        };
        division.roles(Some(pretrained), invocation)
    }

    fn batches(&self, rows: &[usize]) -> Result<Loader> {
        Ok(self.loader(InMemory::hashed(self.samples.clone()).subset(rows.iter().copied())?))
    }
}

impl DataModule for TextData {
    type Batch = (Padded, Tensor);

    fn train_dataloader(&self) -> Result<Loader> {
        let train = &self.roles.train;
        let lengths: Vec<_> =
            train.iter().map(|&index| self.samples[index].text.ids().len()).collect();
        let loader = self.batches(train)?.named(self.file()?);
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
        let val = &self.roles.val;
        Ok(if val.is_empty() { Vec::new() } else { vec![self.batches(val)?] })
    }

    fn test_dataloader(&self) -> Result<Vec<Loader>> {
        Ok(vec![self.batches(&self.roles.test)?])
    }

    fn predict_dataloader(&self) -> Result<Vec<Loader>> {
        Ok(vec![self.batches(&Vec::from_iter(0..self.samples.len()))?])
    }

    fn save_beside_run(&self, dir: &Path) -> Result<()> {
        self.files.iter().try_for_each(|files| files.save_beside_run(dir))?;
        self.roles.seen.save_beside_run(dir)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        self.roles.seen.on_export(export)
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
