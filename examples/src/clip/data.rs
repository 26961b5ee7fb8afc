//! Pairs of pictures and captions.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{Batch, Collate, FileSet, Image, Seen, Sequence, SyntheticImages};
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Pretrained};
use candle_lightning::{ensure_config, files};
use candle_lightning_models::text::read_tokenizer;
use rand::seq::IndexedRandom;
use serde::{Deserialize, Serialize};
use tokenizers::Tokenizer;

use super::ClipHparams;
use super::captions::Captions;
use super::tokens::{Tokens, commonest_words};
use crate::fashion_mnist::{CLASS_NAMES, FashionMnist, Split};
use crate::seen::{self, Source};

/// The first is the prompt of zero-shot classification, and is never trained on.
const TEMPLATES: [&str; 5] = [
    "a photo of a {}",
    "a grey {}",
    "a small photo of my {}",
    "the {} in a shop",
    "a picture of a {}",
];
const TOKENIZER_FILE: &str = "tokenizer.json";
const TOKENIZER_KEY: &str = "tokenizer";
const GENERATED_SAMPLES: usize = 1 << 16;

/// A micro batch.
#[derive(Clone, Debug)]
pub struct Pairs {
    /// (pictures, channels, size, size) of u8.
    pub images: Tensor,
    /// (texts, tokens) of u32, with 0 as padding.
    pub texts: Tensor,
    /// If the texts describe classes, each picture's. Otherwise the nth text is the nth picture's.
    pub classes: Option<Tensor>,
}

impl Batch for Pairs {
    fn size(&self) -> usize {
        self.images.size()
    }

    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        [&mut self.images, &mut self.texts].into_iter().chain(&mut self.classes).collect()
    }
}

/// Where made-up data comes from.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Generated {
    /// It is batched and handed over as real data is.
    Host,
    /// One batch stays where the model is. PopTorch's programs call that `ipu`.
    #[serde(alias = "ipu")]
    Device,
}

candle_lightning::data_config! {
    /// The `data` section of `clip`: a user's captions, generated data, or else Fashion-MNIST.
    pub struct ClipData {
        /// A CSV file with the columns `image` and `caption`, or a folder, a pattern or a list of them.
        pub captions: Option<FileSet> = None,
        /// The folder of its pictures, by default its own; without it, the folder of Fashion-MNIST.
        pub dir: Option<PathBuf> = None,
        /// The share of its rows to validate on. All of a picture's fall on one side.
        pub val_fraction: f64 = 0.05,
        /// A `tokenizer.json`; by default the captions' commonest words.
        pub tokenizer: Option<PathBuf> = None,
        /// Whether to cut captions that are too long, instead of refusing them.
        pub truncate: bool = false,
        /// Noise instead of data, to measure speed. No checkpoints are saved.
        pub generated: Option<Generated> = None,
        /// Whether to use the built-in sample of Fashion-MNIST.
        pub sample: bool = false,
        /// Whether to fetch Fashion-MNIST.
        pub download: bool = false,
        #[serde(skip)]
        model: Option<ClipHparams> = None,
        #[serde(skip)]
        inherited_tokenizer: Option<Tokenizer> = None,
        #[serde(skip)]
        is_fitting: bool = false,
        #[serde(skip)]
        seen_earlier: Seen = Seen::default(),
        #[serde(skip)]
        opened: OnceLock<Opened> = OnceLock::new(),
    }
    defaults { batch_size: 32, workers: 1 }
}

struct Opened {
    tokens: Tokens,
    seen: Seen,
    train: DataLoader<Pairs>,
    val: Option<DataLoader<Pairs>>,
}

impl ClipData {
    /// Gives the model the batch size, and the data the model's formats.
    pub fn link(hparams: &mut ClipHparams, data: &mut Self, invocation: Invocation) -> Result<()> {
        hparams.batch_size = data.batch_size;
        hparams.pictures.tokens()?;
        data.model = Some(hparams.clone());
        data.inherited_tokenizer = data.tokenizer_of_weights(invocation)?;
        data.is_fitting = invocation.command == Command::Fit;
        let source = Source {
            key: "captions",
            place: data.captions.as_ref().map(seen::Place::Files),
            val_fraction: data.val_fraction,
        };
        data.seen_earlier = seen::recall(invocation, None, source)?;
        Ok(())
    }

    /// A trained model knows the words by the numbers of its own run, whatever the captions are now.
    fn tokenizer_of_weights(&self, invocation: Invocation) -> Result<Option<Tokenizer>> {
        let has_trained_weights = invocation.is_from_checkpoint || invocation.weights.is_some();
        if self.tokenizer.is_some() || !has_trained_weights {
            return Ok(None);
        }
        if let Some(file) =
            invocation.run_dir.map(|dir| dir.join(TOKENIZER_FILE)).filter(|file| file.is_file())
        {
            return read_tokenizer(&file).map(Some);
        }
        if let Some(weights) = invocation.weights.filter(|_| !invocation.is_from_checkpoint)
            && let Some(json) = Pretrained::open(weights)?.recorded::<String>(TOKENIZER_KEY)?
        {
            return json.parse().map(Some).map_err(Error::Other);
        }
        ensure_config!(
            self.captions.is_none(),
            "the tokenizer that these weights were trained with was not found, and one made from data.captions may \
             number the words otherwise; give that run's tokenizer.json as data.tokenizer. A new run on the same \
             captions saves it in its folder"
        );
        Ok(None)
    }

    fn tokenizer_json(&self) -> Result<String> {
        self.open()?.tokens.tokenizer.to_string(false).map_err(Error::other)
    }

    fn model(&self) -> ClipHparams {
        self.model.clone().unwrap_or_default()
    }

    fn clothes(&self) -> FashionMnist {
        FashionMnist {
            dir: self.dir.clone(),
            sample: self.sample,
            download: self.download,
            ..FashionMnist::default()
        }
    }

    fn tokens(&self, captions: &[String]) -> Result<Tokens> {
        let given = self.tokenizer.as_deref().map(read_tokenizer).transpose()?;
        let model = self.model();
        let tokenizer = match given.or_else(|| self.inherited_tokenizer.clone()) {
            Some(tokenizer) => tokenizer,
            None => commonest_words(captions, model.vocab_size)?,
        };
        Tokens::new(tokenizer, model.vocab_size, model.context_length, self.truncate)
    }

    fn batches(
        &self,
        pairs: impl Dataset<Item = (Image, Vec<u32>)>,
        is_augmented: bool,
    ) -> DataLoader<Pairs> {
        let format = self.model().pictures;
        let pairs = pairs.augment(move |(image, ids), rng| {
            Ok((format.fit(image, is_augmented, rng)?, Sequence::new(ids, 0)))
        });
        DataLoader::new(pairs, self.batch_size)
            .map_batch(|(images, texts)| Ok(Pairs { images, texts: texts.ids, classes: None }))
    }

    /// Noise, with captions of the greatest length.
    fn noise(&self) -> Result<DataLoader<Pairs>> {
        let ClipHparams { pictures, context_length, vocab_size, .. } = self.model();
        let images = SyntheticImages::new(
            GENERATED_SAMPLES,
            [pictures.channels, pictures.size, pictures.size],
            vocab_size.max(2) - 1,
        )?;
        Ok(self.batches(
            images.map(move |(image, word)| Ok((image, vec![word + 1; context_length]))),
            false,
        ))
    }

    fn open(&self) -> Result<&Opened> {
        if let Some(opened) = self.opened.get() {
            return Ok(opened);
        }
        let opened = match (&self.captions, self.generated) {
            (None, None) => self.open_clothes()?,
            (Some(tables), None) => self.open_captions(tables)?,
            (None, Some(generated)) => Opened {
                tokens: self.tokens(&[])?,
                seen: self.seen_earlier.clone(),
                train: match generated {
                    Generated::Host => self.noise()?,
                    Generated::Device => self.noise()?.repeat_first()?,
                },
                val: None,
            },
            (Some(_), Some(_)) => {
                return Err(Error::Config("give data.captions or data.generated, not both".into()));
            }
        };
        Ok(self.opened.get_or_init(|| opened))
    }

    fn open_captions(&self, tables: &FileSet) -> Result<Opened> {
        let captions = Captions::open(tables, self.dir.as_deref())?;
        let tokens = self.tokens(&captions.texts()?)?;
        let all = Arc::new(captions.dataset(&tokens)?);
        let pictures = all.pictures();
        let mut seen = self.seen_earlier.clone();
        if self.val_fraction == 0. || all.len() == 1 {
            if self.is_fitting {
                seen.add(&pictures, &Vec::from_iter(0..all.len()));
            }
            let train = self.batches(all, true).named(tables);
            return Ok(Opened { tokens, seen, train, val: None });
        }
        let (train, val) = all.clone().split_by(&pictures, self.val_fraction, 0)?;
        if self.is_fitting {
            seen.add(&pictures, train.indices());
        }
        let val =
            all.spread_out(seen.unseen(&pictures, val.indices().iter().copied(), tables.name())?);
        Ok(Opened {
            tokens,
            seen,
            train: self.batches(train, true).named(tables),
            val: Some(self.batches(all.subset(val)?, false)),
        })
    }

    fn open_clothes(&self) -> Result<Opened> {
        let captions: Vec<_> = CLASS_NAMES
            .iter()
            .flat_map(|name| TEMPLATES.map(|template| template.replace("{}", name)))
            .collect();
        let (tokens, source) = (self.tokens(&captions)?, self.clothes().source());
        let encoded: Arc<[_]> = captions
            .iter()
            .map(|caption| tokens.encode(caption).map_err(Error::Config))
            .collect::<Result<_>>()?;
        let prompts = Sequence::collate(
            encoded
                .iter()
                .step_by(TEMPLATES.len())
                .map(|ids| Sequence::new(ids.clone(), 0))
                .collect(),
        )?
        .ids;
        let describe = move |(image, class): (Image, u32), rng: &mut nn::Rng| {
            let choices = &encoded[class as usize * TEMPLATES.len()..][1..TEMPLATES.len()];
            Ok((image, choices.choose(rng).cloned().unwrap_or_default()))
        };
        let format = self.model().pictures;
        let test = source
            .open(Split::Test)?
            .augment(move |(image, class), rng| Ok((format.fit(image, false, rng)?, class)));
        let test = DataLoader::new(test, self.batch_size).map_batch(move |(images, classes)| {
            Ok(Pairs { images, texts: prompts.clone(), classes: Some(classes) })
        });
        Ok(Opened {
            tokens,
            seen: self.seen_earlier.clone(),
            train: self.batches(source.open(Split::Train)?.augment(describe), false),
            val: Some(test),
        })
    }
}

impl DataModule for ClipData {
    type Batch = Pairs;

    fn prepare_data(&self) -> Result<()> {
        if self.captions.is_none() && self.generated.is_none() {
            return self.clothes().prepare_data();
        }
        ensure_config!(
            !self.sample && !self.download,
            "data.sample and data.download are for Fashion-MNIST only"
        );
        Ok(())
    }

    fn local_keys(&self) -> &'static [&'static str] {
        &["captions"]
    }

    fn train_dataloader(&self) -> Result<DataLoader<Pairs>> {
        let train = self.open()?.train.clone();
        Ok(self.with_workers(train).shuffle(self.shuffle).whole_updates(true))
    }

    fn val_dataloader(&self) -> Result<Vec<DataLoader<Pairs>>> {
        Ok(self.open()?.val.iter().map(|val| self.with_workers(val.clone())).collect())
    }

    fn largest_batch(&self) -> Result<Option<Pairs>> {
        self.noise()?.workers(0).batches()?.epoch().next().transpose()
    }

    fn is_generated(&self) -> bool {
        self.generated.is_some()
    }

    fn save_beside_run(&self, dir: &Path) -> Result<()> {
        self.open()?.seen.save_beside_run(dir)?;
        files::write_text(&dir.join(TOKENIZER_FILE), &self.tokenizer_json()?)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        self.open()?.seen.on_export(export)?;
        export.record(TOKENIZER_KEY, &self.tokenizer_json()?)
    }
}
