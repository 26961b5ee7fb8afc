//! A user's text file.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{Collate, Padded, Seen, Sequence};
use candle_lightning::prelude::*;
use candle_lightning::weights::Export;
use candle_lightning::{ensure_config, files};
use candle_lightning_models::text::{self, Division, Inputs, ModelFiles, Roles, Sources};
use serde_json::json;

use super::Gpt2Hparams;
use super::sample::Sampler;

candle_lightning::data_config! {
    /// The `data` section. Validation takes the end of the file; `predict` takes all of it, and `test` all that
    /// the model is not trained on.
    pub struct Corpus {
        /// UTF-8 text.
        pub file: Option<PathBuf> = None,
        /// The tokens that the model sees at a time.
        pub block_size: usize = 128,
        /// Whether each line is a text of its own, which ends with the end-of-text token.
        pub by_line: bool = false,
        /// Whether to cut such lines if they are longer than a block, instead of refusing them.
        pub truncate: bool = false,
        /// Whether a file of JSON is meant to be learnt as it is, with its braces and keys.
        pub raw_json: bool = false,
        /// The share of the blocks or lines to validate on.
        pub val_fraction: f64 = 0.05,
        /// What the sample that is printed starts with.
        pub prompt: String = String::new(),
        #[serde(skip)]
        samples: Vec<Sequence> = Vec::new(),
        #[serde(skip)]
        roles: Roles = Roles::default(),
        #[serde(skip)]
        files: Option<Arc<ModelFiles>> = None,
    }
    defaults { batch_size: 4, workers: 1 }
}

fn is_json(content: &str) -> bool {
    let first = serde_json::Deserializer::from_str(content).into_iter::<serde_json::Value>().next();
    match first {
        Some(Ok(serde_json::Value::Array(items))) => {
            items.first().is_some_and(|item| item.is_object())
        }
        Some(Ok(value)) => value.is_object(),
        _ => false,
    }
}

fn numbered_lines(content: &str) -> impl Iterator<Item = (&str, usize)> {
    content.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty())
}

impl Corpus {
    /// Tokenizes the file for the model, and gives the model its prompt.
    pub fn link(hparams: &mut Gpt2Hparams, data: &mut Self, invocation: Invocation) -> Result<()> {
        let command = invocation.command;
        let content = files::read_text(data.file()?)?;
        if content.trim().is_empty() {
            return Err(Error::Data(format!("{:?} is empty", data.file()?)));
        }
        if !data.raw_json && is_json(&content) {
            return Err(Error::Data(format!(
                "{:?} is JSON or JSON Lines, and not plain text; give it to `language-model`, or set data.raw_json \
                 to train on it as it is",
                data.file()?
            )));
        }
        let mut sources = Sources::new(&hparams.pretrained);
        let files =
            Arc::new(ModelFiles::for_run(&mut sources, &mut hparams.files_hash, invocation)?);
        hparams.pretrained = sources.model;
        if command == Command::Fit {
            hparams.architecture = None;
        }
        let config = hparams.architecture()?;
        let most = config.max_positions();
        let size = data.block_size;
        let no_end = || Error::Config("the model's config.json has no eos_token_id".into());
        let end_of_text = *config.eos_tokens().first().ok_or_else(no_end)?;
        hparams.architecture = Some(config);
        ensure_config!(
            (1..=most).contains(&size),
            "data.block_size must be between 1 and the model's {most} positions, got {size}"
        );
        ensure_config!(
            data.by_line || !data.truncate,
            "data.truncate is for data.by_line; blocks lose nothing"
        );
        let sampler =
            Sampler { tokenizer: files.tokenizer()?, prompt: data.prompt.clone(), end_of_text };
        let encode = |text: &str| {
            Ok(text::encode_start(&sampler.tokenizer, text, true, size)?.get_ids().to_vec())
        };
        let texts = match data.by_line {
            true => {
                data.lines(&content, encode, (command != Command::Predict).then_some(end_of_text))?
            }
            false => data.blocks(
                &[encode("")?, text::encode_long(&sampler.tokenizer, &content)?].concat(),
                command == Command::Predict,
            )?,
        };
        // A line is known by its text, since its tokens may be cut.
        let inputs = if data.by_line {
            let hashes = numbered_lines(&content).map(|(line, _)| Seen::hash_of(line));
            Inputs::lines(&content, hashes.collect())
        } else {
            Inputs::blocks(&content, texts.iter().map(Vec::as_slice))
        };
        let settings = json!({ "val_fraction": data.val_fraction, "block_size": size, "by_line": data.by_line });
        let held_out = &data.held_out(&texts)?;
        let division = Division {
            files: &data.file()?.into(),
            inputs: &inputs,
            held_out,
            settings: &settings,
        };
        data.roles = division.roles(Some(&hparams.pretrained), invocation)?;
        data.files = Some(files.clone());
        hparams.files = Some(files);
        data.samples = texts.into_iter().map(|ids| Sequence::new(ids, end_of_text)).collect();
        hparams.sampler = Some(Arc::new(sampler));
        Ok(())
    }

    fn file(&self) -> Result<&Path> {
        self.file.as_deref().ok_or_else(|| Error::Config("give --data.file: a text file".into()))
    }

    /// A block's last token is only predicted, and the next block starts with it.
    fn blocks(&self, ids: &[u32], are_prompts: bool) -> Result<Vec<Vec<u32>>> {
        if are_prompts {
            return Ok(ids.chunks(self.block_size).map(Vec::from).collect());
        } else if ids.len() < 2 {
            return Err(Error::Data(format!(
                "{:?} has too little text: predicting a token takes two",
                self.file()?
            )));
        }
        let starts = (0..ids.len() - 1).step_by(self.block_size);
        Ok(starts
            .map(|start| ids[start..ids.len().min(start + self.block_size + 1)].to_vec())
            .collect())
    }

    fn lines(
        &self,
        content: &str,
        encode: impl Fn(&str) -> Result<Vec<u32>>,
        end: Option<u32>,
    ) -> Result<Vec<Vec<u32>>> {
        let size = self.block_size;
        let sample = |(line, number): (&str, usize)| match encode(line)? {
            ids if ids.len() > size && !self.truncate => Err(Error::Data(format!(
                "{:?}, line {number}: the text has at least {} tokens, but data.block_size is {size}; raise that, or set data.truncate",
                self.file()?,
                ids.len()
            ))),
            ids => Ok(ids.into_iter().chain(end).take(size + usize::from(end.is_some())).collect()),
        };
        numbered_lines(content).map(sample).collect()
    }

    /// The texts that are the last to appear, wherever they occur. A single one is all for training.
    fn held_out(&self, texts: &[Vec<u32>]) -> Result<Vec<usize>> {
        let fraction = self.val_fraction;
        ensure_config!(
            (0.0..1.).contains(&fraction),
            "data.val_fraction must be at least 0 and below 1, got {fraction}"
        );
        let mut known = HashSet::new();
        let different: Vec<_> = texts.iter().filter(|text| known.insert(*text)).collect();
        let count = ((different.len() as f64 * fraction).ceil() as usize)
            .min(different.len().saturating_sub(1));
        let last: HashSet<_> = different.into_iter().rev().take(count).collect();
        Ok((0..texts.len()).filter(|&index| last.contains(&texts[index])).collect())
    }

    fn batches(&self, indices: &[usize]) -> DataLoader<Padded> {
        self.loader(InMemory::hashed(
            indices.iter().map(|&index| self.samples[index].clone()).collect(),
        ))
    }
}

impl DataModule for Corpus {
    type Batch = Padded;

    fn local_keys(&self) -> &'static [&'static str] {
        &["prompt", "raw_json"]
    }

    fn save_beside_run(&self, dir: &Path) -> Result<()> {
        self.files.iter().try_for_each(|files| files.save_beside_run(dir))?;
        self.roles.seen.save_beside_run(dir)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        self.roles.seen.on_export(export)
    }

    fn train_dataloader(&self) -> Result<DataLoader<Padded>> {
        Ok(self.batches(&self.roles.train).shuffle(self.shuffle).named(self.file()?.display()))
    }

    fn largest_batch(&self) -> Result<Option<Padded>> {
        let longest = self.samples.iter().max_by_key(|text| text.ids().len());
        longest
            .map(|longest| {
                Collate::collate(vec![longest.clone(); self.batch_size.min(self.samples.len())])
            })
            .transpose()
    }

    fn val_dataloader(&self) -> Result<Vec<DataLoader<Padded>>> {
        Ok(Some(&self.roles.val)
            .filter(|val| !val.is_empty())
            .map(|val| self.batches(val))
            .into_iter()
            .collect())
    }

    fn test_dataloader(&self) -> Result<Vec<DataLoader<Padded>>> {
        Ok(vec![self.batches(&self.roles.test)])
    }

    fn predict_dataloader(&self) -> Result<Vec<DataLoader<Padded>>> {
        self.test_dataloader()
    }
}
