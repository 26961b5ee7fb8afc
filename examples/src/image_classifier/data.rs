//! A user's folder of pictures.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{Image, ImageFolder, Mode, Transform};
use candle_lightning::prelude::*;
use candle_lightning::weights::Pretrained;
use candle_lightning::{check_count, ensure_config};
use serde::{Deserialize, Serialize};

use super::{ImageClassifier, ImageHparams, Preprocessing};
use crate::classes::label_of;

type Samples = Arc<dyn Dataset<Item = (Image, u32)>>;
type Loader = DataLoader<(Tensor, Tensor)>;

/// The `data` section. `test` and `predict` take all of `dir`.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageData {
    /// Has a folder of PNG or JPEG files for each class. For `predict`, the files may lie anywhere in it.
    pub dir: Option<PathBuf>,
    /// The share of the pictures to validate on.
    pub val_fraction: f64,
    /// Whether to train on random crops, half of them mirrored.
    pub augment: bool,
    /// The micro batch size.
    pub batch_size: usize,
    /// Whether each epoch has a new order.
    pub shuffle: bool,
    /// The threads that load.
    pub workers: usize,
    /// How they divide the work.
    pub mode: Mode,
    #[serde(skip)]
    model: ImageHparams,
}

impl Default for ImageData {
    fn default() -> Self {
        Self {
            dir: None,
            val_fraction: 0.1,
            augment: true,
            batch_size: 32,
            shuffle: true,
            workers: 2,
            mode: Mode::Async,
            model: ImageHparams::default(),
        }
    }
}

impl ImageData {
    /// Gives a new model its classes, and the data the model's preprocessing.
    pub fn link(
        hparams: &mut ImageHparams,
        data: &mut Self,
        invocation @ Invocation { command, .. }: Invocation,
    ) -> Result<()> {
        if command == Command::Fit && hparams.classes.is_empty() {
            hparams.classes = ImageFolder::open(data.dir()?)?.classes().to_vec();
        }
        // Saved hyperparameters are complete, and their source may be gone.
        if let Some(source) = hparams.pretrained.as_ref().filter(|source| {
            command == Command::Fit || source.exists() || hparams.classes.is_empty()
        }) && let Some(earlier) = Pretrained::open(source)?.hparams::<ImageClassifier>()?
        {
            hparams.inherit(earlier, invocation);
        }
        let Preprocessing { size, crop_fraction, .. } = hparams.preprocessing;
        check_count("model.preprocessing.size", size, 4096)?;
        ensure_config!(
            (0.25..=1.).contains(&crop_fraction),
            "model.preprocessing.crop_fraction must be from 0.25 to 1, got {crop_fraction}"
        );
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

    /// With the model's labels, which may be for more classes than the folder has.
    fn all(&self) -> Result<Samples> {
        let (dir, folder) = (self.dir()?, ImageFolder::open(self.dir()?)?);
        let labels = folder.classes().iter().map(|class| label_of(class, &self.model.classes));
        let labels: Vec<_> = labels
            .collect::<Result<_, _>>()
            .map_err(|problem| Error::Data(format!("{dir:?}: {problem}")))?;
        Ok(Arc::new(folder.map(move |(image, class)| Ok((image, labels[class as usize])))))
    }

    fn split(&self) -> Result<(Samples, Option<Samples>)> {
        if self.val_fraction == 0. {
            return Ok((self.all()?, None));
        }
        let (train, val) = self.all()?.split(self.val_fraction, 0)?;
        Ok((Arc::new(train), Some(Arc::new(val))))
    }

    fn loader(&self, samples: Samples, is_augmented: bool) -> Loader {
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
        DataLoader::new(samples, self.batch_size).workers(self.workers).mode(self.mode)
    }
}

impl DataModule for ImageData {
    type Batch = (Tensor, Tensor);

    fn train_dataloader(&self) -> Result<Loader> {
        let (train, _) = self.split()?;
        // A batch norm cannot train on a lone picture that has shrunk to one pixel.
        let leaves_one = train.len() > 1 && train.len().checked_rem(self.batch_size) == Some(1);
        Ok(self
            .loader(train, self.augment)
            .shuffle(self.shuffle)
            .drop_last(leaves_one)
            .named(self.dir()?.display()))
    }

    fn val_dataloader(&self) -> Result<Vec<Loader>> {
        Ok(self.split()?.1.into_iter().map(|val| self.loader(val, false)).collect())
    }

    fn test_dataloader(&self) -> Result<Vec<Loader>> {
        Ok(vec![self.loader(self.all()?, false)])
    }

    fn predict_dataloader(&self) -> Result<Vec<Loader>> {
        let (dir, files) =
            (self.dir()?.to_owned(), InMemory::from(ImageFolder::list(self.dir()?)?));
        Ok(vec![
            self.loader(
                Arc::new(files.map(move |file| Ok((Image::open(dir.join(file))?, 0)))),
                false,
            ),
        ])
    }

    fn predict_column(&self) -> Result<Option<(String, Vec<String>)>> {
        Ok(Some((
            "file".into(),
            ImageFolder::list(self.dir()?)?.iter().map(|file| file.display().to_string()).collect(),
        )))
    }
}
