//! A user's text file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{Collate, Padded, Sequence};
use candle_lightning::prelude::*;
use candle_lightning::{ensure_config, files};
use candle_lightning_models::{folder, text};

use super::Gpt2Hparams;
use super::sample::Sampler;

candle_lightning::data_config! {
    /// The `data` section. Validation takes the end of the file; `test` and `predict` take all of it.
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

impl Corpus {
    /// Tokenizes the file for the model, and gives the model its prompt.
    pub fn link(
        hparams: &mut Gpt2Hparams,
        data: &mut Self,
        Invocation { command, weights, .. }: Invocation,
    ) -> Result<()> {
        folder::prefer_weights(&mut hparams.pretrained, weights);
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
        let sampler = Sampler {
            tokenizer: text::tokenizer_of(&hparams.pretrained)?,
            prompt: data.prompt.clone(),
            end_of_text,
        };
        let encode = |text: &str| {
            Ok(sampler.tokenizer.encode_fast(text, true).map_err(Error::other)?.get_ids().to_vec())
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
                "{:?}, line {number}: the text has {} tokens, but data.block_size is {size}; raise that, or set data.truncate",
                self.file()?,
                ids.len()
            ))),
            ids => Ok(ids.into_iter().chain(end).take(size + usize::from(end.is_some())).collect()),
        };
        content.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()).map(sample).collect()
    }

    /// A file of a single block is all for training.
    fn split(&self) -> Result<(&[Sequence], &[Sequence])> {
        let (fraction, len) = (self.val_fraction, self.samples.len());
        ensure_config!(
            (0.0..1.).contains(&fraction),
            "data.val_fraction must be at least 0 and below 1, got {fraction}"
        );
        Ok(self
            .samples
            .split_at(len - ((len as f64 * fraction).ceil() as usize).min(len.saturating_sub(1))))
    }

    fn batches(&self, samples: &[Sequence]) -> DataLoader<Padded> {
        self.loader(InMemory::hashed(samples.to_vec()))
    }
}

impl DataModule for Corpus {
    type Batch = Padded;

    fn local_keys(&self) -> &'static [&'static str] {
        &["prompt", "raw_json"]
    }

    fn train_dataloader(&self) -> Result<DataLoader<Padded>> {
        Ok(self.batches(self.split()?.0).shuffle(self.shuffle).named(self.file()?.display()))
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
        Ok(Some(self.split()?.1)
            .filter(|val| !val.is_empty())
            .map(|val| self.batches(val))
            .into_iter()
            .collect())
    }

    fn test_dataloader(&self) -> Result<Vec<DataLoader<Padded>>> {
        Ok(vec![self.batches(&self.samples)])
    }

    fn predict_dataloader(&self) -> Result<Vec<DataLoader<Padded>>> {
        self.test_dataloader()
    }
}
