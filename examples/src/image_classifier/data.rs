//! A user's folder of pictures.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{Image, ImageFolder, Seen, Splits, Subset, Transform};
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Pretrained};
use candle_lightning::{check_count, console, ensure_config};
use candle_lightning_models::vision::Preprocessing;

use super::{ImageClassifier, ImageHparams, published};
use crate::labels::Labels;
use crate::seen::{self, Source, file_hashes};

type Samples = Arc<dyn Dataset<Item = (Image, u32)>>;
type Loader = DataLoader<(Tensor, Tensor)>;

candle_lightning::data_config! {
    /// The `data` section. `predict` takes all of `dir`, and `test` its `test` or `val` folder, or
    /// else all that the model has not been trained on.
    pub struct ImageData {
        /// Has a folder of pictures for each class, or `train`, `val` and `test` folders that do. For `predict`, the files may lie anywhere in it.
        pub dir: Option<PathBuf> = None,
        /// The share of the pictures to validate on, unless there is a `val` folder.
        pub val_fraction: f64 = 0.1,
        /// Whether to train on random crops, half of them mirrored.
        pub augment: bool = true,
        #[serde(skip)]
        model: ImageHparams = ImageHparams::default(),
        #[serde(skip)]
        seen: Seen = Seen::default(),
        #[serde(skip)]
        train_folder: OnceLock<Samples> = OnceLock::new(),
    }
    defaults { batch_size: 32, workers: 2 }
}

impl ImageData {
    /// Gives a new model its classes, and the data the model's preprocessing.
    pub fn link(
        hparams: &mut ImageHparams,
        data: &mut Self,
        invocation @ Invocation { command, .. }: Invocation,
    ) -> Result<()> {
        if command == Command::Fit && hparams.classes.is_empty() {
            hparams.classes = ImageFolder::open(data.train_dir()?)?.classes().to_vec();
        }
        // Saved hyperparameters are complete, and their source may be gone.
        if let Some(source) = hparams.pretrained.as_ref().filter(|source| {
            command == Command::Fit || source.exists() || hparams.classes.is_empty()
        }) {
            match Pretrained::open(source)?.hparams::<ImageClassifier>()? {
                Some(earlier) => hparams.inherit(earlier, invocation)?,
                None => published::adopt(&source.clone(), hparams, invocation)?,
            }
        }
        let Preprocessing { size, crop_fraction, .. } = hparams.preprocessing;
        check_count("model.preprocessing.size", size, 4096)?;
        ensure_config!(
            (0.25..=1.).contains(&crop_fraction),
            "model.preprocessing.crop_fraction must be from 0.25 to 1, got {crop_fraction}"
        );
        if let Some(needed) = hparams.architecture()?.image_size() {
            ensure_config!(
                size == needed,
                "model.preprocessing.size must be this model's {needed}, got {size}"
            );
        }
        let has_val_folder =
            data.dir.as_ref().and_then(Splits::find).is_some_and(|splits| splits.val.is_some());
        if has_val_folder && data.val_fraction != Self::default().val_fraction {
            console::warn_on_first_rank(
                "data.val_fraction has no effect, since data.dir has a folder to validate on",
            );
        }
        data.model = hparams.clone();
        if command == Command::Predict { Ok(()) } else { data.note_what_is_seen(invocation) }
    }

    fn dir(&self) -> Result<&Path> {
        self.dir.as_deref().ok_or_else(|| {
            Error::Config(
                "give --data.dir: a folder with a folder of pictures for each class".into(),
            )
        })
    }

    fn splits(&self) -> Result<Option<Splits>> {
        Ok(Splits::find(self.dir()?))
    }

    fn train_dir(&self) -> Result<PathBuf> {
        Ok(self.splits()?.map_or(self.dir()?.to_owned(), |splits| splits.train))
    }

    /// With the model's labels, which may be for more classes than the folder has.
    fn read(&self, dir: &Path) -> Result<Samples> {
        let folder = ImageFolder::open(dir)?;
        let known = Labels::new(&self.model.classes);
        let labels: Result<Vec<_>, _> =
            folder.classes().iter().map(|class| known.find(class)).collect();
        let labels = labels.map_err(|problem| Error::Data(format!("{dir:?}: {problem}")))?;
        Ok(Arc::new(folder.map(move |(image, class)| Ok((image, labels[class as usize])))))
    }

    fn train_folder(&self) -> Result<Samples> {
        if let Some(opened) = self.train_folder.get() {
            return Ok(opened.clone());
        }
        let opened = self.read(&self.train_dir()?)?;
        Ok(self.train_folder.get_or_init(|| opened).clone())
    }

    fn val_dir(&self) -> Result<Option<PathBuf>> {
        Ok(self.splits()?.and_then(|splits| splits.val))
    }

    /// The pictures to train on and to validate on, unless all of the training folder is trained on.
    fn split(&self) -> Result<Option<(Subset<Samples>, Subset<Samples>)>> {
        let is_split = self.val_fraction != 0. && self.val_dir()?.is_none();
        is_split.then(|| self.train_folder()?.split(self.val_fraction, 0)).transpose()
    }

    fn note_what_is_seen(&mut self, invocation: Invocation) -> Result<()> {
        let has_other_folder =
            self.splits()?.is_some_and(|splits| splits.test.or(splits.val).is_some());
        let path = self.dir.as_deref().filter(|_| !has_other_folder);
        let source = Source {
            key: "dir",
            place: path.map(seen::Place::Folder),
            val_fraction: self.val_fraction,
        };
        self.seen = seen::recall(invocation, self.model.pretrained.as_deref(), source)?;
        if invocation.command == Command::Fit {
            let hashes = file_hashes(&self.train_folder()?)?;
            let trained = match self.split()? {
                Some((train, _)) => train.indices().to_vec(),
                None => (0..hashes.len()).collect(),
            };
            self.seen.add(&hashes, &trained);
        } else if !self.seen.is_empty() && self.splits()?.is_some() {
            // The other folders may hold copies of its pictures.
            self.seen.recognise(&file_hashes(&ImageFolder::open(self.train_dir()?)?)?);
        }
        Ok(())
    }

    /// Those of the pictures in `dir`, or of a part of them, that the model has not been trained on.
    fn unseen(&self, dir: &Path, all: Samples, part: Option<&[usize]>) -> Result<Vec<Loader>> {
        let indices = part.map_or_else(|| (0..all.len()).collect(), <[usize]>::to_vec);
        let unseen = self.seen.unseen(&file_hashes(&all)?, indices, dir)?;
        Ok(vec![self.batches(Arc::new(all.subset(unseen)?), false)])
    }

    fn batches(&self, samples: Samples, is_augmented: bool) -> Loader {
        let preprocessing = self.model.preprocessing;
        let steps = match is_augmented {
            // Fine-tuning is short, so its crops are milder than ImageNet's.
            true => [preprocessing.random_crop((0.35, 1.)), Transform::RandomHorizontalFlip],
            false => preprocessing.steps(),
        };
        let samples =
            samples.augment(move |(image, label), rng| Ok((image.transform(&steps, rng)?, label)));
        self.loader(samples)
    }
}

impl DataModule for ImageData {
    type Batch = (Tensor, Tensor);

    fn train_dataloader(&self) -> Result<Loader> {
        let train = match self.split()? {
            Some((train, _)) => Arc::new(train),
            None => self.train_folder()?,
        };
        // A batch norm cannot train on a lone picture that has shrunk to one pixel.
        let leaves_one = train.len() > 1 && train.len().checked_rem(self.batch_size) == Some(1);
        Ok(self
            .batches(train, self.augment)
            .shuffle(self.shuffle)
            .drop_last(leaves_one)
            .named(self.dir()?.display()))
    }

    fn val_dataloader(&self) -> Result<Vec<Loader>> {
        match (self.val_dir()?, self.split()?) {
            (Some(dir), _) => self.unseen(&dir, self.read(&dir)?, None),
            (None, Some((_, val))) => {
                self.unseen(self.dir()?, self.train_folder()?, Some(val.indices()))
            }
            (None, None) => Ok(Vec::new()),
        }
    }

    fn test_dataloader(&self) -> Result<Vec<Loader>> {
        let held_out = self.splits()?.and_then(|splits| splits.test.or(splits.val));
        let dir = held_out.map_or_else(|| self.train_dir(), Ok)?;
        self.unseen(&dir, self.read(&dir)?, None)
    }

    fn predict_dataloader(&self) -> Result<Vec<Loader>> {
        let (dir, files) =
            (self.dir()?.to_owned(), InMemory::from(ImageFolder::list(self.dir()?)?));
        Ok(vec![self.batches(
            Arc::new(files.map(move |file| Ok((Image::open(dir.join(file))?, 0)))),
            false,
        )])
    }

    fn save_beside_run(&self, dir: &Path) -> Result<()> {
        self.seen.save_beside_run(dir)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        self.seen.on_export(export)
    }

    fn predict_column(&self) -> Result<Option<(String, Vec<String>)>> {
        Ok(Some((
            "file".into(),
            ImageFolder::list(self.dir()?)?.iter().map(|file| file.display().to_string()).collect(),
        )))
    }
}
