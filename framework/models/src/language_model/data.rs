//! The `data` section.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::ensure_config;
use candle_lightning::prelude::*;
use candle_lightning::weights::Export;
use serde_json::json;

use super::LanguageHparams;
use super::writer::{Writer, stop_tokens};
use crate::decoder::{DecoderConfig, Generation};
use crate::text::{
    Corpus, Division, Formatter, ModelFiles, Overlong, Reading, Roles, Sample, TokenBatch,
};

const USUAL_MAX_LENGTH: usize = 1024;
/// The tokens of a plain text that a sample starts from.
const OPENING: usize = 16;

candle_lightning::data_config! {
    /// The `data` section. `test` takes all of the file that the model is not trained on, and `predict` answers `prompt`.
    #[derive(Debug)]
    pub struct LanguageData {
        /// Text, or JSON Lines or Parquet with `messages`, `prompt` and `completion`, or `text`.
        pub file: Option<PathBuf> = None,
        /// The most tokens in a row; by default 1,024, or the model's positions if they are fewer.
        pub max_length: Option<usize> = None,
        /// `error`, `truncate` or `drop`, for a longer row; by default a `text` is cut and an answer is refused.
        pub overlong: Option<Overlong> = None,
        /// Whether to put several samples in a row. They do not see each other.
        pub pack: bool = false,
        /// The share of the samples to validate on.
        pub val_fraction: f64 = 0.05,
        /// What samples answer or continue; by default the start of a row that is not trained on.
        pub prompt: Option<String> = None,
        /// Whether `prompt` is a user's message; by default it is if the model has a chat template.
        pub chat: Option<bool> = None,
        /// The most tokens in a sample; 0 writes none.
        pub max_new_tokens: usize = 64,
        /// Of samples; 0 takes the likeliest token each time.
        pub temperature: f32 = 0.,
        #[serde(skip)]
        loaded: Loaded = Loaded::default(),
    }
    defaults { batch_size: 2, workers: 1 }
}

#[derive(Debug, Default)]
struct Loaded {
    max_length: usize,
    files: Option<Arc<ModelFiles>>,
    corpus: Option<Corpus>,
    roles: Roles,
    prompt: Vec<u32>,
}

fn check_vocabulary(
    formatter: &Formatter,
    hparams: &LanguageHparams,
    architecture: &DecoderConfig,
) -> Result<()> {
    let tokens = formatter
        .tokenizer()
        .get_vocab(true)
        .into_values()
        .max()
        .map_or(0, |last| last as usize + 1);
    let rows = architecture.vocab_size();
    ensure_config!(
        tokens <= rows,
        "the tokenizer of {:?} has {tokens} tokens, but the model's vocab_size is {rows}",
        hparams.tokenizer_source()
    );
    Ok(())
}

impl LanguageData {
    /// Tokenizes the file for the model, and gives the model its prompt.
    pub fn link(
        hparams: &mut LanguageHparams,
        data: &mut Self,
        invocation: Invocation,
    ) -> Result<()> {
        let is_predict = invocation.command == Command::Predict;
        data.check(is_predict)?;
        let files = Arc::new(hparams.resolve(invocation)?);
        let architecture = hparams.architecture()?;
        let formatter = files.formatter()?;
        check_vocabulary(&formatter, hparams, &architecture)?;

        let positions = architecture.max_positions();
        let max_length = data.max_length.unwrap_or(USUAL_MAX_LENGTH.min(positions));
        ensure_config!(
            (2..=positions).contains(&max_length),
            "data.max_length must be between 2 and the model's {positions} positions, got {max_length}"
        );
        data.loaded.max_length = max_length;
        data.loaded.files = Some(files.clone());
        let pretrained = (!hparams.from_scratch).then_some(hparams.pretrained.as_path());
        if is_predict {
            data.loaded.roles = Roles::without_data(pretrained, invocation)?;
        } else {
            data.read(&formatter, pretrained, invocation)?;
        }
        data.loaded.prompt = data.prompt_ids(&formatter)?;
        ensure_config!(
            (1..=positions).contains(&data.loaded.prompt.len()),
            "data.prompt must have from 1 to {positions} tokens, got {}",
            data.loaded.prompt.len()
        );
        let stop_tokens = stop_tokens(files.model(), &architecture, &formatter)?;
        let generation = Generation::new(data.max_new_tokens).temperature(data.temperature);
        hparams.writer = Some(Arc::new(Writer {
            files,
            formatter,
            prompt: (data.max_new_tokens > 0).then(|| data.loaded.prompt.clone()),
            generation: generation.stop_tokens(stop_tokens),
        }));
        Ok(())
    }

    /// What can be refused before anything is fetched.
    fn check(&self, is_predict: bool) -> Result<()> {
        let &Self { val_fraction, temperature, .. } = self;
        ensure_config!(
            (0.0..1.).contains(&val_fraction),
            "data.val_fraction must be at least 0 and below 1, got {val_fraction}"
        );
        ensure_config!(
            temperature.is_finite() && temperature >= 0.,
            "data.temperature must be at least 0, got {temperature}"
        );
        ensure_config!(
            self.prompt.is_some() || self.chat.is_none(),
            "data.chat is for data.prompt"
        );
        if !is_predict {
            return self.file().map(drop);
        }
        ensure_config!(
            self.prompt.is_some() && self.max_new_tokens > 0,
            "`predict` answers --data.prompt, with a data.max_new_tokens above 0"
        );
        Ok(())
    }

    fn read(
        &mut self,
        formatter: &Formatter,
        pretrained: Option<&Path>,
        invocation: Invocation,
    ) -> Result<()> {
        let reading = Reading {
            max_length: self.loaded.max_length,
            overlong: self.overlong,
            is_for_training: invocation.command == Command::Fit,
        };
        let (corpus, inputs) = reading.read(self.file()?, formatter)?;
        let mut settings =
            json!({ "val_fraction": self.val_fraction, "max_length": self.max_length });
        if self.overlong == Some(Overlong::Drop) {
            settings["overlong"] = json!(self.overlong);
        }
        let held_out = &self.held_out(&corpus)?;
        let division =
            Division { file: self.file()?, inputs: &inputs, held_out, settings: &settings };
        self.loaded.roles = division.roles(pretrained, invocation)?;
        self.loaded.corpus = Some(corpus);
        Ok(())
    }

    /// Equal samples stay together, so a single one is all for training however often it occurs.
    fn held_out(&self, corpus: &Corpus) -> Result<Vec<usize>> {
        let hashes = corpus.sample_hashes()?.unwrap_or_default();
        if self.val_fraction == 0. || hashes.iter().all(|&hash| hash == hashes[0]) {
            return Ok(Vec::new());
        }
        let (_, val) = corpus.clone().split(self.val_fraction, 0)?;
        Ok(val.indices().into())
    }

    fn file(&self) -> Result<&Path> {
        let missing = || Error::Config("give --data.file: text, JSON Lines or Parquet".into());
        self.file.as_deref().ok_or_else(missing)
    }

    fn prompt_ids(&self, formatter: &Formatter) -> Result<Vec<u32>> {
        match &self.prompt {
            Some(text) if self.chat.unwrap_or(formatter.template().is_some()) => {
                formatter.chat_prompt(&[json!({ "role": "user", "content": text })])
            }
            Some(text) => formatter.prompt(text),
            None => {
                let first = self.loaded.roles.val.first().copied().unwrap_or(0);
                let Sample { ids, counts } = self.corpus()?.row(first)?.remove(0);
                let question = counts.iter().take_while(|&&counts| !counts).count();
                let len = if question > 0 { question } else { OPENING.min(ids.len() / 2) };
                Ok(ids[..len].to_vec())
            }
        }
    }

    fn corpus(&self) -> Result<&Corpus> {
        let unlinked =
            || Error::Config("LanguageData needs its `link`; or use a `Corpus` directly".into());
        self.loaded.corpus.as_ref().ok_or_else(unlinked)
    }

    fn rows(&self, samples: &Corpus) -> Corpus {
        if self.pack { samples.packed(self.loaded.max_length) } else { samples.clone() }
    }

    fn batches(&self, indices: &[usize]) -> Result<DataLoader<TokenBatch>> {
        Ok(self.with_workers(self.rows(&self.corpus()?.select(indices)).loader(self.batch_size)))
    }
}

impl DataModule for LanguageData {
    type Batch = TokenBatch;

    fn local_keys(&self) -> &'static [&'static str] {
        &["overlong", "prompt", "chat", "max_new_tokens", "temperature"]
    }

    fn save_beside_run(&self, dir: &Path) -> Result<()> {
        self.loaded.files.iter().try_for_each(|files| files.save_beside_run(dir))?;
        self.loaded.roles.seen.save_beside_run(dir)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        self.loaded.roles.seen.on_export(export)
    }

    fn train_dataloader(&self) -> Result<DataLoader<TokenBatch>> {
        Ok(self
            .batches(&self.loaded.roles.train)?
            .shuffle(self.shuffle)
            .named(self.file()?.display()))
    }

    fn largest_batch(&self) -> Result<Option<TokenBatch>> {
        let Some(corpus) = &self.loaded.corpus else { return Ok(None) };
        let rows = self.rows(corpus);
        let lengths = rows.lengths();
        let Some(longest) = (0..rows.len()).max_by_key(|&row| lengths[row]) else {
            return Ok(None);
        };
        let row: Vec<_> =
            rows.row(longest)?.into_iter().map(|sample| Sample::whole(sample.ids)).collect();
        TokenBatch::new(vec![row; self.batch_size.min(rows.len())]).map(Some)
    }

    fn val_dataloader(&self) -> Result<Vec<DataLoader<TokenBatch>>> {
        let val = &self.loaded.roles.val;
        Ok(if val.is_empty() { Vec::new() } else { vec![self.batches(val)?] })
    }

    fn test_dataloader(&self) -> Result<Vec<DataLoader<TokenBatch>>> {
        Ok(vec![self.batches(&self.loaded.roles.test)?])
    }

    fn predict_dataloader(&self) -> Result<Vec<DataLoader<TokenBatch>>> {
        // A batch's inputs are all of a sample but its last token.
        let prompt = Sample::whole([self.loaded.prompt.as_slice(), &[0]].concat());
        Ok(vec![DataLoader::new(InMemory::from_iter([prompt]), 1)])
    }
}
