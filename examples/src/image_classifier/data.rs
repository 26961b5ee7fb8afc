//! A user's folder of pictures.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{Image, ImageFolder, Splits, Transform};
use candle_lightning::prelude::*;
use candle_lightning::weights::Pretrained;
use candle_lightning::{check_count, console, ensure_config};

use super::{ImageClassifier, ImageHparams, Preprocessing, published};
use crate::labels::Labels;

type Samples = Arc<dyn Dataset<Item = (Image, u32)>>;
type Loader = DataLoader<(Tensor, Tensor)>;

candle_lightning::data_config! {
    /// The `data` section. `predict` takes all of `dir`, and so does `test` unless that has splits.
    pub struct ImageData {
        /// Has a folder of pictures for each class, or `train`, `val` and `test` folders that do. For `predict`, the files may lie anywhere in it.
        pub dir: Option<PathBuf> = None,
        /// The share of the pictures to validate on, unless there is a `val` folder.
        pub val_fraction: f64 = 0.1,
        /// Whether to train on random crops, half of them mirrored.
        pub augment: bool = true,
        #[serde(skip)]
        model: ImageHparams = ImageHparams::default(),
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
                Some(earlier) => hparams.inherit(earlier, invocation),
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
        Ok(())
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

    fn split(&self) -> Result<(Samples, Option<Samples>)> {
        let all = self.read(&self.train_dir()?)?;
        if let Some(val) = self.splits()?.and_then(|splits| splits.val) {
            return Ok((all, Some(self.read(&val)?)));
        }
        if self.val_fraction == 0. {
            return Ok((all, None));
        }
        let (train, val) = all.split(self.val_fraction, 0)?;
        Ok((Arc::new(train), Some(Arc::new(val))))
    }

    fn batches(&self, samples: Samples, is_augmented: bool) -> Loader {
        let Preprocessing { size, crop_fraction, .. } = self.model.preprocessing;
        let steps = match is_augmented {
            // Fine-tuning is short, so its crops are milder than ImageNet's.
            true => [
                Transform::RandomResizedCrop { size: (size, size), scale: (0.35, 1.) },
                Transform::RandomHorizontalFlip,
            ],
            false => [
                Transform::ResizeShorter((size as f64 / crop_fraction) as usize),
                Transform::CenterCrop(size, size),
            ],
        };
        let samples =
            samples.augment(move |(image, label), rng| Ok((image.transform(&steps, rng)?, label)));
        self.loader(samples)
    }
}

impl DataModule for ImageData {
    type Batch = (Tensor, Tensor);

    fn train_dataloader(&self) -> Result<Loader> {
        let (train, _) = self.split()?;
        // A batch norm cannot train on a lone picture that has shrunk to one pixel.
        let leaves_one = train.len() > 1 && train.len().checked_rem(self.batch_size) == Some(1);
        Ok(self
            .batches(train, self.augment)
            .shuffle(self.shuffle)
            .drop_last(leaves_one)
            .named(self.dir()?.display()))
    }

    fn val_dataloader(&self) -> Result<Vec<Loader>> {
        Ok(self.split()?.1.into_iter().map(|val| self.batches(val, false)).collect())
    }

    fn test_dataloader(&self) -> Result<Vec<Loader>> {
        let held_out = self.splits()?.and_then(|splits| splits.test.or(splits.val));
        let dir = held_out.map_or_else(|| self.train_dir(), Ok)?;
        Ok(vec![self.batches(self.read(&dir)?, false)])
    }

    fn predict_dataloader(&self) -> Result<Vec<Loader>> {
        let (dir, files) =
            (self.dir()?.to_owned(), InMemory::from(ImageFolder::list(self.dir()?)?));
        Ok(vec![self.batches(
            Arc::new(files.map(move |file| Ok((Image::open(dir.join(file))?, 0)))),
            false,
        )])
    }

    fn predict_column(&self) -> Result<Option<(String, Vec<String>)>> {
        Ok(Some((
            "file".into(),
            ImageFolder::list(self.dir()?)?.iter().map(|file| file.display().to_string()).collect(),
        )))
    }
}
