//! The `data` section.

use std::path::Path;
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{Completion, FileSet, Seen};
use candle_lightning::prelude::*;
use candle_lightning::weights::Export;
use candle_lightning::{console, ensure_config};
use serde_json::{Value, json};

use super::prompts::Prompting;
use super::samples::{Samples, Split};
use super::showing::what_counts;
use super::writer::{Writer, stop_tokens};
use super::{LanguageHparams, Objective, RewardKeys};
use crate::decoder::Generation;
use crate::text::{
    Asking, Cache, Columns, Corpus, Formatter, ModelFiles, Overlong, Question, Reading, Sample,
    TokenBatch, USUAL_DATE,
};

const USUAL_MAX_LENGTH: usize = 1024;
const USUAL_VAL_FRACTION: f64 = 0.05;
/// Within `trainer.root_dir`.
const CACHE_FOLDER: &str = "lightning_logs/corpora";

candle_lightning::data_config! {
    /// The `data` section. `validate` and `test` take all of the file that the model is not trained on, and `predict`
    /// answers `prompt` or else the file's rows.
    #[derive(Debug)]
    pub struct LanguageData {
        /// Text, or JSON Lines, Parquet or CSV with chats, texts, preferences or prompts: a file, a folder, a pattern or a list.
        pub file: Option<FileSet> = None,
        /// Validation data, all of which counts. Nothing of `file` is then held out.
        pub val_file: Option<FileSet> = None,
        /// The columns to make a chat or a text of, if the rows have no usual layout.
        pub columns: Columns = Columns::default(),
        /// The most tokens in a row; by default 1,024, or the model's positions if they are fewer.
        pub max_length: Option<usize> = None,
        /// `error`, `truncate` or `drop`, for a longer row; by default a `text` is cut and an answer is refused.
        pub overlong: Option<Overlong> = None,
        /// Whether to accept chats of which the template leaves something out.
        pub allow_dropped_text: bool = false,
        /// Whether to put several samples in a row. They do not see each other.
        pub pack: bool = false,
        /// For `model.objective=grpo`.
        pub reward: RewardKeys = RewardKeys::default(),
        /// The share of the samples that `fit` validates on.
        pub val_fraction: f64 = USUAL_VAL_FRACTION,
        /// The system message of every chat that has none.
        pub system: Option<String> = None,
        /// The template's `enable_thinking`, for rows that do not set it; by default the template's own choice.
        pub thinking: Option<bool> = None,
        /// What a template takes for today, as `2024-07-26`; by default the day on which the run began.
        pub date: Option<String> = None,
        /// What samples answer or continue; by default the start of a row that is not trained on.
        pub prompt: Option<String> = None,
        /// Whether a prompt is a user's message; by default it is if the model has a chat template.
        pub chat: Option<bool> = None,
        /// The most tokens in a sample or an answer; 0 writes no samples.
        pub max_new_tokens: usize = 64,
        /// Of samples and answers; 0 takes the likeliest token each time.
        pub temperature: f32 = 0.,
        /// Draws only among the fewest of the likeliest tokens that together have this probability.
        pub top_p: f32 = 1.,
        /// Draws only among this many of the likeliest tokens.
        pub top_k: Option<usize> = None,
        #[serde(skip)]
        loaded: Option<Loaded> = None,
    }
    defaults { batch_size: 2, workers: 1 }
}

#[derive(Debug)]
struct Loaded {
    max_length: usize,
    writer: Arc<Writer>,
    seen: Seen,
    /// Outside `predict`.
    samples: Option<Samples>,
    /// For `predict`.
    questions: Vec<Question>,
}

impl LanguageData {
    /// Tokenizes the files for the model, and tells the model how to write.
    pub fn link(
        hparams: &mut LanguageHparams,
        data: &mut Self,
        invocation: Invocation,
    ) -> Result<()> {
        let is_predict = invocation.command == Command::Predict;
        hparams.rewards.extend(data.reward.rewards()?);
        let objective = hparams.objective;
        data.check(invocation.command, hparams)?;
        let files = Arc::new(hparams.resolve(invocation)?);
        let formatter = data.formatter(&files, invocation)?;
        hparams.fit_to(&formatter, invocation)?;
        let architecture = hparams.architecture()?;
        let positions = architecture.max_positions();
        let max_length = data.max_length.unwrap_or(USUAL_MAX_LENGTH.min(positions));
        ensure_config!(
            (2..=positions).contains(&max_length),
            "data.max_length must be between 2 and the model's {positions} positions, got {max_length}"
        );

        let pretrained = (!hparams.from_scratch).then_some(hparams.pretrained.as_path());
        let asking =
            Asking { formatter: &formatter, is_chat: data.chat, positions, keeps_records: false };
        let questions = match (&data.prompt, &data.file) {
            (Some(prompt), _) => vec![asking.prompt(prompt)?],
            (None, Some(files)) if is_predict => asking.files(files, &data.columns)?,
            _ => Vec::new(),
        };
        let (samples, seen) = if is_predict {
            (None, invocation.seen(pretrained)?)
        } else {
            let cache = data.cache(&files, invocation);
            let reading = data.reading(max_length, objective, invocation.command);
            let prompting = Prompting {
                asking: &asking,
                reading: &reading,
                answer: data.reward.answer.as_deref(),
            };
            let read = |files: &FileSet| match objective {
                Objective::Grpo => prompting.read(files),
                _ => cache.read(&reading, files, &formatter),
            };
            let (samples, seen) = data.split().samples(read, pretrained, invocation)?;
            (Some(samples), seen)
        };
        let training = samples.as_ref().filter(|_| invocation.command == Command::Fit);
        if let Some(samples) = training.filter(|_| objective != Objective::Grpo) {
            console::info(what_counts(&samples.train, &formatter)?);
        }

        let sample_prompt = match (questions.first(), &samples) {
            _ if data.max_new_tokens == 0 => None,
            (Some(question), _) => Some(question.ids.clone()),
            (None, samples) => samples.as_ref().map(Samples::opening).transpose()?,
        };
        let stop_tokens = stop_tokens(files.model(), &architecture, &formatter)?;
        let writer = Arc::new(Writer {
            generation: data.generation().stop_tokens(stop_tokens),
            batch_size: data.batch_size,
            width: (questions.len() > 1).then_some(data.max_new_tokens.min(positions)),
            files,
            formatter,
            sample_prompt,
        });
        hparams.writer = Some(writer.clone());
        data.loaded = Some(Loaded { max_length, writer, seen, samples, questions });
        Ok(())
    }

    /// What can be refused before anything is fetched.
    fn check(&self, command: Command, hparams: &LanguageHparams) -> Result<()> {
        let is_grpo = hparams.objective == Objective::Grpo;
        ensure_config!(
            is_grpo || self.reward == RewardKeys::default(),
            "data.reward is for model.objective=grpo"
        );
        ensure_config!(
            !is_grpo || command == Command::Predict || !hparams.rewards.is_empty(),
            "model.objective=grpo needs data.reward.answer, data.reward.pattern or data.reward.program"
        );
        ensure_config!(
            !self.pack || hparams.objective == Objective::Sft,
            "data.pack is for model.objective=sft; the others compute no padding anyway"
        );
        let &Self { val_fraction, temperature, top_p, .. } = self;
        ensure_config!(
            (0.0..1.).contains(&val_fraction),
            "data.val_fraction must be at least 0 and below 1, got {val_fraction}"
        );
        ensure_config!(
            self.val_file.is_none() || [0., USUAL_VAL_FRACTION].contains(&val_fraction),
            "with data.val_file nothing of data.file is held out, so leave out data.val_fraction"
        );
        ensure_config!(
            temperature.is_finite() && temperature >= 0.,
            "data.temperature must be at least 0, got {temperature}"
        );
        ensure_config!(
            temperature > 0. || (top_p == 1. && self.top_k.is_none()),
            "data.top_p and data.top_k need a data.temperature above 0"
        );
        self.generation().check()?;
        let has_prompts =
            self.prompt.is_some() || (command == Command::Predict && self.file.is_some());
        ensure_config!(
            has_prompts || is_grpo || self.chat.is_none(),
            "data.chat is for data.prompt, for `predict` and for model.objective=grpo"
        );
        ensure_config!(
            command != Command::Predict || (has_prompts && self.max_new_tokens > 0),
            "`predict` answers --data.prompt or the rows of --data.file, with a data.max_new_tokens above 0"
        );
        ensure_config!(
            command == Command::Predict
                || self.file.is_some()
                || (command == Command::Validate && self.val_file.is_some()),
            "give --data.file: text, JSON Lines, Parquet or CSV"
        );
        Ok(())
    }

    fn generation(&self) -> Generation {
        let generation = Generation::new(self.max_new_tokens).temperature(self.temperature);
        generation.top_p(self.top_p).top_k(self.top_k.unwrap_or(usize::MAX))
    }

    fn formatter(&mut self, files: &ModelFiles, invocation: Invocation) -> Result<Formatter> {
        let mut formatter = files.formatter()?.allow_dropped_text(self.allow_dropped_text);
        let is_for_chats = self.system.is_some() || self.thinking.is_some();
        ensure_config!(
            !is_for_chats || (formatter.template().is_some() && self.chat != Some(false)),
            "data.system and data.thinking are for chats, and so need a chat template and no data.chat=false"
        );
        if let Some(text) = &self.system {
            formatter = formatter.with_system(text);
        }
        if let Some(is_thinking) = self.thinking {
            let template = formatter.template().map_or("", |template| template.text());
            // DeepSeek's and Granite's templates have the shorter name.
            let name =
                ["enable_thinking", "thinking"].into_iter().find(|name| template.contains(name));
            let unread =
                || Error::Config("the chat template has no switch for data.thinking".into());
            formatter = formatter.with_variable(name.ok_or_else(unread)?, is_thinking);
        }
        let is_dated = formatter.template().is_some_and(|template| template.is_dated());
        ensure_config!(
            is_dated || self.date.is_none(),
            "data.date is for a chat template that asks for the date"
        );
        if is_dated && self.date.is_none() {
            self.date = Some(self.first_day(invocation)?);
        }
        match &self.date {
            Some(day) => formatter.with_date(day),
            None => Ok(formatter),
        }
    }

    /// The day of the run that this one may continue or evaluate, so that its tokens stay the same; or else today.
    fn first_day(&self, invocation: Invocation) -> Result<String> {
        let runs = invocation.data_of_earlier_runs()?;
        let is_on_same_file = |data: &&Value| data["file"] == json!(self.file);
        let run = runs.iter().find(is_on_same_file).or(runs.first());
        Ok(match run.map(|data| &data["date"]) {
            Some(Value::String(day)) => day.clone(),
            Some(_) => USUAL_DATE.to_string(),
            None => chrono::Local::now().date_naive().to_string(),
        })
    }

    fn reading(&self, max_length: usize, objective: Objective, command: Command) -> Reading {
        Reading {
            max_length,
            overlong: self.overlong,
            columns: self.columns.clone(),
            has_pairs: objective == Objective::Dpo,
            is_for_training: command == Command::Fit,
        }
    }

    fn cache(&self, files: &ModelFiles, invocation: Invocation) -> Cache {
        let settings = (&self.system, self.thinking, &self.date, self.allow_dropped_text);
        Cache {
            dir: invocation.root_dir().join(CACHE_FOLDER),
            formatter_hash: Seen::hash_of(&(files.whole_hash(), settings)),
        }
    }

    fn split(&self) -> Split<'_> {
        let mut settings =
            json!({ "val_fraction": self.val_fraction, "max_length": self.max_length });
        if self.overlong == Some(Overlong::Drop) {
            settings["overlong"] = json!(self.overlong);
        }
        Split {
            file: self.file.as_ref(),
            val_file: self.val_file.as_ref(),
            val_fraction: self.val_fraction,
            settings,
        }
    }

    fn loaded(&self) -> Result<&Loaded> {
        let unlinked =
            || Error::Config("LanguageData needs its `link`; or use a `Corpus` directly".into());
        self.loaded.as_ref().ok_or_else(unlinked)
    }

    fn samples(&self) -> Result<&Samples> {
        let unread =
            || Error::Config("this data was linked for `predict`, and has no samples".into());
        self.loaded()?.samples.as_ref().ok_or_else(unread)
    }

    fn rows(&self, samples: &Corpus) -> Result<Corpus> {
        Ok(if self.pack { samples.packed(self.loaded()?.max_length) } else { samples.clone() })
    }

    fn batches(&self, samples: &Corpus) -> Result<DataLoader<TokenBatch>> {
        Ok(self.with_workers(self.rows(samples)?.loader(self.batch_size)))
    }
}

impl DataModule for LanguageData {
    type Batch = TokenBatch;

    /// What these change in the samples, the run knows by their content.
    fn local_keys(&self) -> &'static [&'static str] {
        &[
            "val_file",
            "overlong",
            "allow_dropped_text",
            "date",
            "prompt",
            "chat",
            "max_new_tokens",
            "temperature",
            "top_p",
            "top_k",
            "reward.timeout_seconds",
        ]
    }

    fn save_beside_run(&self, dir: &Path) -> Result<()> {
        let Loaded { writer, seen, .. } = self.loaded()?;
        writer.files.save_beside_run(dir)?;
        seen.save_beside_run(dir)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        self.loaded()?.seen.on_export(export)
    }

    fn train_dataloader(&self) -> Result<DataLoader<TokenBatch>> {
        let name = self.file.as_ref().map(FileSet::to_string).unwrap_or_default();
        Ok(self.batches(&self.samples()?.train)?.shuffle(self.shuffle).named(name))
    }

    fn largest_batch(&self) -> Result<Option<TokenBatch>> {
        let Ok(Samples { train, scored }) = self.samples() else { return Ok(None) };
        let mut largest: Option<TokenBatch> = None;
        for samples in [train, scored] {
            let rows = self.rows(samples)?;
            let lengths = rows.lengths();
            let Some(longest) = (0..rows.len()).max_by_key(|&row| lengths[row]) else { continue };
            let row = Vec::from_iter(
                rows.row(longest)?.into_iter().map(|sample| Sample::whole(sample.ids)),
            );
            let count = self.batch_size.min(rows.len());
            let mut batch = TokenBatch::new(vec![row; count])?;
            batch.records = Vec::from_iter(
                rows.record(longest).into_iter().flat_map(|record| vec![record.clone(); count]),
            );
            largest = largest.into_iter().chain([batch]).max_by_key(|batch| batch.tokens);
        }
        Ok(largest)
    }

    fn val_dataloader(&self) -> Result<Vec<DataLoader<TokenBatch>>> {
        let scored = &self.samples()?.scored;
        Ok(if scored.is_empty() { Vec::new() } else { vec![self.batches(scored)?] })
    }

    fn test_dataloader(&self) -> Result<Vec<DataLoader<TokenBatch>>> {
        self.val_dataloader()
    }

    fn predict_dataloader(&self) -> Result<Vec<DataLoader<TokenBatch>>> {
        let prompts =
            InMemory::from_iter(self.loaded()?.questions.iter().map(|one| one.ids.clone()));
        let loader = DataLoader::with_collate(prompts, self.batch_size, TokenBatch::of_prompts);
        Ok(vec![self.with_workers(loader)])
    }

    fn predict_column(&self) -> Result<Option<(String, Vec<String>)>> {
        let texts = self.loaded()?.questions.iter().map(|question| question.text.clone());
        Ok(Some(("prompt".into(), texts.collect())))
    }

    fn completions(&self, predictions: &Tensor) -> Result<Option<Vec<Completion>>> {
        self.loaded()?.writer.completions(predictions).map(Some)
    }
}
