//! Pictures, with masks that are drawn as they load.

use std::path::PathBuf;
use std::sync::Arc;

use candle_lightning::cli::Invocation;
use candle_lightning::data::{Image, ImageFolder};
use candle_lightning::prelude::*;
use rand::seq::SliceRandom;

use super::{MaeHparams, Masked};
use crate::fashion_mnist::{CLASSES, FashionMnist, Split};
use crate::pictures::Format;

candle_lightning::data_config! {
    /// The `data` section of `mae`: an image folder, or else Fashion-MNIST.
    #[derive(Clone, Debug)]
    pub struct MaeData {
        /// A folder with a folder of pictures for each class, or one with Fashion-MNIST's files.
        pub dir: Option<PathBuf> = None,
        /// The share of an image folder to validate on.
        pub val_fraction: f64 = 0.1,
        /// Trains on only so many of the samples.
        pub samples: Option<usize> = None,
        /// Whether to use the built-in sample of Fashion-MNIST.
        pub sample: bool = false,
        /// Whether to fetch Fashion-MNIST.
        pub download: bool = false,
        #[serde(skip)]
        format: Format = Format::default(),
    }
    defaults { batch_size: 8, workers: 1 }
}

type Samples = Arc<dyn Dataset<Item = (Image, u32)>>;

impl MaeData {
    /// Gives the model the number of classes, and the data the model's format.
    pub fn link(hparams: &mut MaeHparams, data: &mut Self, _: Invocation) -> Result<()> {
        data.format = hparams.pictures;
        hparams.classes = data.folder()?.map_or(CLASSES, |folder| folder.classes().len());
        Ok(())
    }

    fn clothes(&self) -> FashionMnist {
        FashionMnist {
            dir: self.dir.clone(),
            sample: self.sample,
            download: self.download,
            ..FashionMnist::default()
        }
    }

    fn folder(&self) -> Result<Option<ImageFolder>> {
        let is_idx = |dir: &PathBuf| {
            self.download
                || ["", ".gz"]
                    .iter()
                    .any(|end| dir.join(format!("train-images-idx3-ubyte{end}")).exists())
        };
        self.dir.as_ref().filter(|dir| !is_idx(dir)).map(ImageFolder::open).transpose()
    }

    fn batches(&self, split: Split) -> Result<DataLoader<Masked>> {
        let (mut samples, is_augmented): (Samples, _) =
            match self.folder()?.map(|folder| folder.split(self.val_fraction, 0)).transpose()? {
                Some((train, _)) if split == Split::Train => (Arc::new(train), true),
                Some((_, val)) => (Arc::new(val), false),
                None => (Arc::new(self.clothes().source().open(split)?), false),
            };
        if let Some(count) =
            self.samples.filter(|&count| split == Split::Train && count < samples.len())
        {
            // Evenly spaced, since a folder is sorted by class.
            let len = samples.len();
            samples = Arc::new(samples.subset((0..count).map(|index| index * len / count))?);
        }
        let (format, tokens) = (self.format, self.format.tokens()? as u32);
        let masked = samples.augment(move |(image, label), rng| {
            let mut order: Vec<_> = (0..tokens).collect();
            order.shuffle(rng);
            Ok((format.fit(image, is_augmented, rng)?, order, label))
        });
        let name =
            self.dir.as_ref().map_or("Fashion-MNIST".into(), |dir| dir.display().to_string());
        Ok(self.loader(masked).named(name))
    }
}

impl DataModule for MaeData {
    type Batch = Masked;

    fn prepare_data(&self) -> Result<()> {
        self.clothes().prepare_data()
    }

    fn train_dataloader(&self) -> Result<DataLoader<Masked>> {
        Ok(self.batches(Split::Train)?.shuffle(self.shuffle).whole_updates(true))
    }

    fn val_dataloader(&self) -> Result<Vec<DataLoader<Masked>>> {
        Ok(vec![self.batches(Split::Test)?])
    }
}
