//! From a file to a corpus.

use std::path::Path;

use candle_lightning::data::{Dataset, Record, Records, Seen};
use candle_lightning::{Error, Result, console, ensure_config, files};
use serde::{Deserialize, Serialize};

use super::formatter::{Kept, Kind};
use super::{Corpus, Formatter, Inputs, Sample, encode_long};

/// What becomes of a row that has tokens to learn beyond the most that a sample may have.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Overlong {
    /// It is refused.
    Error,
    /// Its start is kept.
    Truncate,
    /// It is left out.
    Drop,
}

/// How to make samples of a file: of its [records](Formatter::record), or else of blocks of a plain text.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Reading {
    /// The most tokens in a sample.
    pub max_length: usize,
    /// By default a `text` is cut, but an answer is not: the model would learn none of its end.
    pub overlong: Option<Overlong>,
    /// Whether to refuse chats from which a model cannot learn to stop.
    pub is_for_training: bool,
}

impl Reading {
    /// For training on samples of at most `max_length` tokens.
    pub fn new(max_length: usize) -> Self {
        Self { max_length, overlong: None, is_for_training: true }
    }

    /// The samples of the file at `path`, and what they are known by.
    pub fn read(&self, path: &Path, formatter: &Formatter) -> Result<(Corpus, Inputs)> {
        let max_length = self.max_length;
        ensure_config!(max_length >= 2, "max_length must be at least 2, got {max_length}");
        if Records::recognises(path)? {
            self.read_records(path, formatter)
        } else {
            self.read_text(path, formatter)
        }
    }

    fn read_text(&self, path: &Path, formatter: &Formatter) -> Result<(Corpus, Inputs)> {
        ensure_config!(
            !["csv", "tsv"]
                .iter()
                .any(|name| path.extension().is_some_and(|end| end.eq_ignore_ascii_case(name))),
            "{path:?} is a table; give text, JSON Lines or Parquet"
        );
        let text = files::read_text(path)?;
        let mut ids = formatter.prompt("")?;
        ids.extend(encode_long(formatter.tokenizer(), &text)?);
        if ids.len() < 2 || text.trim().is_empty() {
            return Err(Error::Data(format!("{path:?} has too little text to learn from")));
        }
        // A last block of one token has nothing to predict.
        ids.truncate(ids.len() - usize::from(ids.len() % self.max_length == 1));
        let blocks = ids.chunks(self.max_length);
        let corpus = Corpus::new(blocks.clone().map(|block| Ok(Sample::whole(block.into()))))?;
        Ok((corpus, Inputs::blocks(&text, blocks)))
    }

    fn read_records(&self, path: &Path, formatter: &Formatter) -> Result<(Corpus, Inputs)> {
        let records = Records::open(path)?;
        let mut hashes = Vec::new();
        let mut cut_lines = Vec::new();
        let mut has_chats = false;
        let mut has_ended_answer = false;
        let mut sample_of = |record: Record| {
            let kept = formatter.record_within(&record, self.max_length)?;
            cut_lines.extend(kept.is_cut.then_some(record.line()));
            if kept.is_cut && self.overlong == Some(Overlong::Drop) {
                return Ok(None);
            }
            self.check(&kept).map_err(|problem| record.error(problem))?;
            if kept.kind == Kind::Chat && !has_ended_answer {
                let mut tokens = kept.sample.ids.iter().zip(&kept.sample.counts);
                has_ended_answer = tokens.any(|(&id, &counts)| counts && formatter.is_marker(id));
                has_chats = true;
            }
            let fields = ["messages", "prompt", "completion", "text"].map(|name| record.get(name));
            // Not of the tokens, which change with the length and the template.
            hashes.push(Seen::hash_of(&fields));
            Ok(Some(kept.sample))
        };
        let samples = records.iter().map(|record| sample_of(record?));
        let corpus = Corpus::new(samples.filter_map(Result::transpose))?;
        if let Some(template) = formatter.template().filter(|_| has_chats && self.is_for_training) {
            ensure_config!(
                has_ended_answer || formatter.end_of_turn().is_some(),
                "{} ends an answer with no special token of this tokenizer, so the model would not learn to stop; \
                 use a template that puts {{{{ eos_token }}}} there",
                template.name()
            );
        }
        if hashes.is_empty() {
            return Err(Error::Data(format!(
                "every row of {path:?} is longer than the max_length of {} tokens; raise that",
                self.max_length
            )));
        }
        self.report(path, &cut_lines, records.len());
        Ok((corpus, Inputs::rows(hashes)))
    }

    /// What is wrong with learning only this much of a row.
    fn check(&self, kept: &Kept) -> Result<(), String> {
        let max_length = self.max_length;
        let may_cut = self
            .overlong
            .map_or(kept.kind == Kind::Text, |overlong| overlong == Overlong::Truncate);
        match (kept.is_cut, kept.sample.counted()) {
            (false, 0) => Err("it has no token to predict".into()),
            (true, 0) => Err(format!(
                "its answer starts so late that a max_length of {max_length} leaves none of it; raise that, or set \
                 data.overlong=drop"
            )),
            (true, _) if !may_cut => Err(format!(
                "it is longer than the max_length of {max_length} tokens, so its end would not be learnt; raise that, \
                 or set data.overlong to truncate or drop"
            )),
            _ => Ok(()),
        }
    }

    fn report(&self, path: &Path, cut_lines: &[u64], rows: usize) {
        let Some(first) = cut_lines.first() else { return };
        let fate = if self.overlong == Some(Overlong::Drop) { "left out" } else { "cut" };
        console::warn_on_first_rank(format_args!(
            "{} of the {rows} rows of {path:?} are {fate} for the max_length of {} tokens; the first is on line {first}",
            cut_lines.len(),
            self.max_length
        ));
    }
}
