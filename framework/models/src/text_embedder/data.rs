//! The `data` section.

use std::path::Path;
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{FileSet, Record, Records, Seen};
use candle_lightning::prelude::*;
use candle_lightning::weights::Export;
use candle_lightning::{console, ensure_config};
use serde_json::{Value, json};
use tokenizers::{Tokenizer, TruncationParams};

use super::{EmbedderHparams, Texts};
use crate::text::{Division, Inputs, ModelFiles, Roles, enough_of};

/// The usual names of the first two columns.
const ANCHORS: [&str; 3] = ["anchor", "query", "question"];
const POSITIVES: [&str; 4] = ["positive", "answer", "document", "passage"];

candle_lightning::data_config! {
    /// The `data` section. `validate` and `test` take all of the file that the model is not trained on, and `predict` embeds the
    /// first text of each row.
    pub struct EmbedderData {
        /// JSON Lines, Parquet or CSV with pairs or triplets of texts: a file, a folder, a pattern or a list.
        pub file: Option<FileSet> = None,
        /// The anchor, the text that belongs to it, and any that do not; by default found by their names.
        pub columns: Vec<String> = Vec::new(),
        /// The share of the rows to validate on. Those with one anchor stay together.
        pub val_fraction: f64 = 0.1,
        #[serde(skip)]
        loaded: Option<Loaded> = None,
    }
    defaults { batch_size: 32, workers: 1 }
}

struct Loaded {
    rows: Arc<Rows>,
    roles: Roles,
    files: Arc<ModelFiles>,
}

/// They are tokenized as they are loaded.
struct Rows {
    records: Records,
    columns: Vec<String>,
    /// One that keeps all of a text, and one that keeps `max_length` tokens.
    tokenizers: [Tokenizer; 2],
    max_length: usize,
}

/// As `negative`, `hard_negative` and `neg_2` are, and `negative_score` is not.
fn is_negative(column: &str) -> bool {
    let stem = column.trim_end_matches(|last: char| last.is_ascii_digit() || last == '_');
    matches!(stem.trim_start_matches("hard_"), "negative" | "neg")
}

fn text_in(record: &Record, column: &str) -> Result<String> {
    let text = match record.get(column) {
        Some(Value::Number(number)) => number.to_string(),
        _ => record.field(column)?,
    };
    if text.trim().is_empty() {
        Err(record.error(format!("its {column:?} is empty")))
    } else {
        Ok(text)
    }
}

impl Rows {
    fn texts(&self, index: usize) -> Result<Vec<String>> {
        let record = self.records.record(index)?;
        self.columns.iter().map(|column| text_in(&record, column)).collect()
    }

    fn tokens(&self, index: usize) -> Result<Vec<Vec<u32>>> {
        let [whole, cutting] = &self.tokenizers;
        let ids = |text: &String| {
            let encoded = cutting.encode_fast(enough_of(whole, text, self.max_length)?, true);
            Ok(encoded.map_err(Error::other)?.get_ids().to_vec())
        };
        self.texts(index)?.iter().map(ids).collect()
    }
}

impl EmbedderData {
    /// Reads what the model was published with, and checks and divides the rows.
    pub fn link(
        hparams: &mut EmbedderHparams,
        data: &mut Self,
        invocation: Invocation,
    ) -> Result<()> {
        let (val_fraction, is_predict) =
            (data.val_fraction, invocation.command == Command::Predict);
        ensure_config!(
            (0.0..1.).contains(&val_fraction),
            "data.val_fraction must be at least 0 and below 1, got {val_fraction}"
        );
        let records = Records::open_all(data.file()?)?;
        let columns = data.columns_in(&records, is_predict)?;
        let files = hparams.resolve(invocation)?;
        let (max_length, whole) = (hparams.recipe()?.max_length, files.tokenizer()?);
        let mut cutting = whole.clone();
        cutting
            .with_truncation(Some(TruncationParams { max_length, ..Default::default() }))
            .map_err(Error::other)?;
        let rows = Arc::new(Rows { records, columns, tokenizers: [whole, cutting], max_length });
        let anchor_of = |index| Ok(Seen::hash_of(&rows.texts(index)?[0]));
        let anchors = (0..rows.records.len()).map(anchor_of).collect::<Result<Vec<_>>>()?;
        let roles = if is_predict {
            Roles::without_data(Some(&hparams.pretrained), invocation)?
        } else {
            console::info(format_args!(
                "Each {:?} is to find its {:?} among all {:?}.",
                rows.columns[0],
                rows.columns[1],
                &rows.columns[1..]
            ));
            data.roles(anchors, &hparams.pretrained, invocation)?
        };
        data.loaded = Some(Loaded { rows, roles, files });
        Ok(())
    }

    fn file(&self) -> Result<&FileSet> {
        self.file.as_ref().ok_or_else(|| {
            Error::Config("give --data.file: rows with an anchor and a positive text".into())
        })
    }

    fn columns_in(&self, records: &Records, is_predict: bool) -> Result<Vec<String>> {
        let all = Vec::from_iter(records.columns());
        let named = |names: &[&'static str]| names.iter().copied().find(|name| all.contains(name));
        // Such rows are not all pairs that belong together.
        let is_labelled = named(&["label", "labels", "score"]).is_some();
        let mut columns = match (named(&ANCHORS), named(&POSITIVES)) {
            _ if !self.columns.is_empty() => self.columns.iter().map(String::as_str).collect(),
            (anchor, _) if is_predict && anchor.or(named(&["text"])).is_some() => {
                Vec::from_iter(anchor.or(Some("text")))
            }
            _ if is_labelled => Vec::new(),
            (Some(anchor), Some(positive)) => {
                let negatives = all.iter().copied().filter(|name| is_negative(name));
                [anchor, positive].into_iter().chain(negatives).collect()
            }
            _ if all.len() <= 2 && !all.contains(&"id") => all.clone(),
            _ => Vec::new(),
        };
        columns.truncate(if is_predict { 1 } else { usize::MAX });
        ensure_config!(
            columns.len() >= if is_predict { 1 } else { 2 },
            "{:?} has the columns {all:?}; if every row is a pair that belongs together, name the anchor, the positive and any negatives as data.columns",
            self.file()?.name()
        );
        Ok(columns.into_iter().map(String::from).collect())
    }

    /// A row is known by the hash of its anchor.
    fn roles(&self, anchors: Vec<u64>, pretrained: &Path, invocation: Invocation) -> Result<Roles> {
        let mut held_out = Vec::new();
        if self.val_fraction > 0. && anchors.iter().any(|&anchor| anchor != anchors[0]) {
            let (_, val) =
                InMemory::from(vec![(); anchors.len()]).split_by(&anchors, self.val_fraction, 0)?;
            held_out = val.indices().to_vec();
        }
        let (inputs, settings) =
            (Inputs::rows(anchors), json!({ "val_fraction": self.val_fraction }));
        Division { files: self.file()?, inputs: &inputs, held_out: &held_out, settings: &settings }
            .roles(Some(pretrained), invocation)
    }

    fn loaded(&self) -> Result<&Loaded> {
        self.loaded.as_ref().ok_or_else(|| Error::Config("EmbedderData needs its `link`".into()))
    }

    fn batches(&self, indices: &[usize]) -> Result<DataLoader<Texts>> {
        let rows = self.loaded()?.rows.clone();
        // Hashing the file with each index lets a run know its data.
        let known = indices.iter().map(|&index| (index, rows.records.fingerprint())).collect();
        let dataset = InMemory::hashed(known).map(move |(index, _)| rows.tokens(index));
        Ok(self.with_workers(DataLoader::with_collate(dataset, self.batch_size, Texts::new)))
    }
}

impl DataModule for EmbedderData {
    type Batch = Texts;

    fn train_dataloader(&self) -> Result<DataLoader<Texts>> {
        Ok(self.batches(&self.loaded()?.roles.train)?.shuffle(self.shuffle).named(self.file()?))
    }

    fn val_dataloader(&self) -> Result<Vec<DataLoader<Texts>>> {
        let val = &self.loaded()?.roles.val;
        Ok(if val.is_empty() { Vec::new() } else { vec![self.batches(val)?] })
    }

    fn test_dataloader(&self) -> Result<Vec<DataLoader<Texts>>> {
        Ok(vec![self.batches(&self.loaded()?.roles.test)?])
    }

    fn predict_dataloader(&self) -> Result<Vec<DataLoader<Texts>>> {
        Ok(vec![self.batches(&Vec::from_iter(0..self.loaded()?.rows.records.len()))?])
    }

    fn predict_column(&self) -> Result<Option<(String, Vec<String>)>> {
        let rows = &self.loaded()?.rows;
        let texts = (0..rows.records.len()).map(|index| Ok(rows.texts(index)?.remove(0)));
        Ok(Some(("text".into(), texts.collect::<Result<_>>()?)))
    }

    fn save_beside_run(&self, dir: &Path) -> Result<()> {
        let Loaded { files, roles, .. } = self.loaded()?;
        files.save_beside_run(dir)?;
        roles.seen.save_beside_run(dir)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        self.loaded()?.roles.seen.on_export(export)
    }
}
