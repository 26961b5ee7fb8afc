//! From files to a corpus.

use std::path::{Path, PathBuf};
use std::thread;

use candle_lightning::console::{self, Progress};
use candle_lightning::data::{Dataset, FileSet, Record, Records};
use candle_lightning::{Error, Result, ensure_config, files};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::corpus::CorpusWriter;
use super::formatter::Kept;
use super::rows::{Answers, Columns, Row};
use super::{Corpus, Formatter, Inputs, Sample, encode_long};

/// The threads take this many rows at a time between them.
const ROWS_AT_A_TIME: usize = 2048;
const ROWS_FOR_A_THREAD: usize = 8;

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

/// How to make samples of files: of their [records](Formatter::record), or else of blocks of their plain text.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Reading {
    /// The most tokens in a sample.
    pub max_length: usize,
    /// By default a `text` is cut, but an answer is not: the model would learn none of its end.
    pub overlong: Option<Overlong>,
    /// For rows in no layout that is known.
    pub columns: Columns,
    /// Whether each row is a [preference](Formatter::preference). Its two samples then make a row of the corpus.
    pub has_pairs: bool,
    /// Whether to refuse chats from which a model cannot learn to stop.
    #[serde(skip)]
    pub is_for_training: bool,
}

/// What comes of reading files, apart from the samples.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Findings {
    pub inputs: Inputs,
    /// Of the rows that were cut or left out.
    warnings: Vec<String>,
    has_chats: bool,
    /// Whether an answer in those ends with a token at which the published model stops.
    has_stop: bool,
}

/// What becomes of a row.
enum Outcome {
    Samples { kept: Vec<Kept>, input: u64, is_chat: bool },
    TooLong,
    Empty,
}

/// Rows that have met one fate.
#[derive(Default)]
struct Tally {
    count: usize,
    /// The file and the line of the first.
    first: Option<String>,
}

impl Tally {
    fn add(&mut self, records: &Records, index: usize) -> Result<()> {
        self.count += 1;
        if self.first.is_none() {
            self.first = Some(records.record(index)?.place());
        }
        Ok(())
    }

    fn warning(&self, rows: usize, fate: &str) -> Option<String> {
        Some(format!(
            "{} of the {rows} rows are {fate}; the first is {}",
            self.count,
            self.first.as_ref()?
        ))
    }
}

/// Whether the `paths` hold records, and not plain text.
pub(super) fn are_records(paths: &[PathBuf]) -> Result<bool> {
    let kinds = paths.iter().map(Records::recognises).collect::<Result<Vec<_>>>()?;
    match kinds.iter().position(|&kind| kind != kinds[0]) {
        None => Ok(kinds[0]),
        Some(other) => Err(Error::Data(format!(
            "one of {:?} and {:?} has records, and the other plain text; give files of one kind",
            paths[0], paths[other]
        ))),
    }
}

impl Corpus {
    /// The samples of a file, a folder or a pattern, as a [`Reading`] for training gives them by default.
    pub fn read(path: impl AsRef<Path>, formatter: &Formatter, max_length: usize) -> Result<Self> {
        Ok(Reading::new(max_length).read(&path.into(), formatter)?.0)
    }

    /// [`Self::read`] for preferences: each row has the chosen answer, and then the rejected one.
    pub fn read_pairs(
        path: impl AsRef<Path>,
        formatter: &Formatter,
        max_length: usize,
    ) -> Result<Self> {
        Ok(Reading { has_pairs: true, ..Reading::new(max_length) }.read(&path.into(), formatter)?.0)
    }
}

impl Reading {
    /// For training on samples of at most `max_length` tokens.
    pub fn new(max_length: usize) -> Self {
        Self {
            max_length,
            overlong: None,
            columns: Columns::default(),
            has_pairs: false,
            is_for_training: true,
        }
    }

    /// The samples of the `files`, and what they are known by.
    pub fn read(&self, files: &FileSet, formatter: &Formatter) -> Result<(Corpus, Inputs)> {
        let (corpus, findings) = self.tokenize(files, formatter)?;
        self.accept(corpus, findings, formatter)
    }

    pub(super) fn tokenize(
        &self,
        files: &FileSet,
        formatter: &Formatter,
    ) -> Result<(Corpus, Findings)> {
        let max_length = self.max_length;
        ensure_config!(max_length >= 2, "max_length must be at least 2, got {max_length}");
        self.columns.check()?;
        ensure_config!(
            !self.has_pairs || (self.columns.assistant.is_none() && self.columns.text.is_none()),
            "the answers of preferences are \"chosen\" and \"rejected\", so data.columns takes only user and system"
        );
        let paths = files.paths()?;
        if are_records(&paths)? {
            let records = Records::open_all(files)?;
            // The global pool has only one replica's threads, and would outlive this, which a Trainer that is yet to
            // be built must not find.
            let cores = thread::available_parallelism().map_or(1, usize::from);
            let threads = ThreadPoolBuilder::new()
                .num_threads(cores.min(records.len().div_ceil(ROWS_FOR_A_THREAD)));
            let read = |pool: &ThreadPool| {
                pool.install(|| self.read_records(&records, files.name(), formatter))
            };
            return threads.build_scoped(|worker| worker.run(), read).map_err(Error::other)?;
        }
        ensure_config!(
            self.columns == Columns::default(),
            "{:?} is plain text, and so has none of data.columns",
            files.name()
        );
        ensure_config!(
            !self.has_pairs,
            "{:?} is plain text, and so has no preferences",
            files.name()
        );
        self.read_texts(&paths, formatter)
    }

    /// Says what was found, or refuses it.
    pub(super) fn accept(
        &self,
        samples: Corpus,
        findings: Findings,
        formatter: &Formatter,
    ) -> Result<(Corpus, Inputs)> {
        if let Some(template) = formatter.template().filter(|_| self.is_for_training) {
            ensure_config!(
                findings.has_chats || !formatter.is_set_for_chats(),
                "data.system and data.thinking are for chats, and the data has only texts"
            );
            ensure_config!(
                !findings.has_chats || findings.has_stop || formatter.end_of_turn().is_some(),
                "{} ends an answer with no special token of this tokenizer, so the model would not learn to stop; \
                 use a template that puts {{{{ eos_token }}}} there",
                template.name(&Value::Null)
            );
        }
        findings.warnings.iter().for_each(console::warn_on_first_rank);
        Ok((if self.has_pairs { samples.in_rows_of(2) } else { samples }, findings.inputs))
    }

    /// The texts follow each other, with the end-of-text token between them.
    fn read_texts(&self, paths: &[PathBuf], formatter: &Formatter) -> Result<(Corpus, Findings)> {
        let (mut whole, mut ids) = (String::new(), Vec::new());
        for path in paths {
            let text = files::read_text(path)?;
            ids.extend(formatter.end_of_text().filter(|_| !ids.is_empty()));
            let (start, tokens) =
                (formatter.prompt("")?, encode_long(formatter.tokenizer(), &text)?);
            ids.extend(start.iter().filter(|_| !tokens.starts_with(&start)).chain(&tokens));
            whole.push_str(&text);
        }
        if ids.len() < 2 || whole.trim().is_empty() {
            return Err(Error::Data(format!("{:?} has too little text to learn from", paths[0])));
        }
        // A last block of one token has nothing to predict.
        ids.truncate(ids.len() - usize::from(ids.len() % self.max_length == 1));
        let blocks = ids.chunks(self.max_length);
        let corpus = Corpus::new(blocks.clone().map(|block| Ok(Sample::whole(block.into()))))?;
        let inputs = Inputs::blocks(&whole, blocks);
        Ok((corpus, Findings { inputs, warnings: Vec::new(), has_chats: false, has_stop: false }))
    }

    fn read_records(
        &self,
        records: &Records,
        name: &Path,
        formatter: &Formatter,
    ) -> Result<(Corpus, Findings)> {
        let rows = records.len();
        let mut progress = Progress::new(format_args!("Tokenizing {name:?}"), rows as u64);
        let mut corpus = CorpusWriter::new()?;
        let mut inputs = Vec::new();
        let (mut overlong, mut empty) = (Tally::default(), Tally::default());
        let (mut has_chats, mut has_stop) = (false, false);
        for first in (0..rows).step_by(ROWS_AT_A_TIME) {
            let indices = first..rows.min(first + ROWS_AT_A_TIME);
            let outcome_of = |index| self.outcome(&records.record(index)?, formatter);
            let outcomes: Vec<_> = indices.clone().into_par_iter().map(outcome_of).collect();
            progress.advance(outcomes.len() as u64);
            for (index, outcome) in indices.zip(outcomes) {
                match outcome? {
                    Outcome::Empty => empty.add(records, index)?,
                    Outcome::TooLong => overlong.add(records, index)?,
                    Outcome::Samples { kept, input, is_chat } => {
                        if kept.iter().any(|one| one.is_cut) {
                            overlong.add(records, index)?;
                        }
                        has_chats |= is_chat;
                        for Kept { sample, .. } in &kept {
                            has_stop = has_stop || (is_chat && formatter.has_stop(sample));
                            corpus.push(sample)?;
                        }
                        inputs.push(input);
                    }
                }
            }
        }
        let limit = format!("the max_length of {} tokens", self.max_length);
        if inputs.is_empty() {
            let why = if overlong.count > 0 {
                format!("is longer than {limit}; raise that")
            } else {
                "is empty".into()
            };
            return Err(Error::Data(format!("every row of {name:?} {why}")));
        }
        let fate = if self.overlong == Some(Overlong::Drop) { "left out" } else { "cut" };
        let warnings = [
            overlong.warning(rows, &format!("{fate} for {limit}")),
            empty.warning(rows, "left out, since what they have to learn is empty"),
        ];
        let findings = Findings {
            inputs: Inputs::rows(inputs),
            warnings: warnings.into_iter().flatten().collect(),
            has_chats,
            has_stop,
        };
        Ok((corpus.finish()?, findings))
    }

    fn outcome(&self, record: &Record, formatter: &Formatter) -> Result<Outcome> {
        let max_length = self.max_length;
        let (input, is_text, is_chat, kept) = if self.has_pairs {
            let answers = Answers::of_preference(record, &self.columns)?;
            let is_chat = matches!(answers, Answers::Messages { .. });
            (answers.identity(), false, is_chat, formatter.answers_within(answers, max_length))
        } else {
            let Some(row) = self.columns.row_to_learn(record)? else { return Ok(Outcome::Empty) };
            let (is_text, is_chat) = (matches!(row, Row::Text(_)), matches!(row, Row::Chat(_)));
            (
                row.identity(),
                is_text,
                is_chat,
                formatter.row_within(row, max_length).map(|one| vec![one]),
            )
        };
        let kept = kept.map_err(|error| record.error(error))?;
        let usual = if is_text { Overlong::Truncate } else { Overlong::Error };
        let problem = match (
            kept.iter().any(|one| one.is_cut).then_some(self.overlong.unwrap_or(usual)),
            kept.iter().map(|one| one.sample.counted()).min().unwrap_or(0),
        ) {
            (Some(Overlong::Drop), _) => return Ok(Outcome::TooLong),
            (None, 0) => "it has no token to predict".into(),
            (Some(_), 0) => format!(
                "its answer starts so late that a max_length of {max_length} leaves none of it; raise that, or set \
                 data.overlong=drop"
            ),
            (Some(Overlong::Error), _) => format!(
                "it is longer than the max_length of {max_length} tokens, so its end would not be learnt; raise that, \
                 or set data.overlong to truncate or drop"
            ),
            _ => return Ok(Outcome::Samples { kept, input, is_chat }),
        };
        Err(record.error(problem))
    }
}
