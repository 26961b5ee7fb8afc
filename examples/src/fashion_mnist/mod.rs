//! Zalando's Fashion-MNIST: 60,000 training and 10,000 test images of ten kinds of clothing.

pub mod download;
mod source;

use std::path::PathBuf;

use candle_lightning::data::{Normalize, Transform};
use candle_lightning::prelude::*;
use candle_lightning::{console, ensure_config};
pub use source::{Source, Split, open_idx};

/// The height and width of an image.
pub const SIDE: usize = 28;
/// The kinds of clothing.
pub const CLASSES: usize = 10;

/// Their names, by label.
pub const CLASS_NAMES: [&str; CLASSES] = [
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
];

candle_lightning::data_config! {
    /// The `data` section. Pixels are divided by 255, and validation uses the test split.
    #[derive(Clone, Debug)]
    pub struct FashionMnist {
        /// The folder of the four IDX files. Without it they come from the cache, from Debian's
        /// package, or else from the sample that is built in.
        pub dir: Option<PathBuf> = None,
        /// Whether to use the built-in sample even if the full set is there.
        pub sample: bool = false,
        /// Whether to fetch the files that are missing from `dir`, or from the cache.
        pub download: bool = false,
        /// Where to fetch them from.
        pub mirror: String = download::ZALANDO.into(),
        /// Whether to leave out a short last training batch.
        pub drop_last: bool = false,
        /// Whether to shift training images by up to two pixels, and mirror half of them.
        pub augment: bool = false,
    }
    defaults { batch_size: 16, workers: 1 }
}

impl FashionMnist {
    pub(crate) fn source(&self) -> Source {
        if self.sample {
            Source::Sample
        } else {
            self.dir.clone().map_or_else(Source::find, Source::Folder)
        }
    }

    fn batches(
        &self,
        split: Split,
        steps: &'static [Transform],
    ) -> Result<DataLoader<(Tensor, Tensor)>> {
        let samples = self
            .source()
            .open(split)?
            .augment(|(image, label), rng| Ok((image.transform(steps, rng)?, label)));
        let loader = self.loader(samples);
        Ok(loader
            .map_on_device(|(images, labels)| Ok((Normalize::unit().forward(&images)?, labels))))
    }
}

impl DataModule for FashionMnist {
    type Batch = (Tensor, Tensor);

    fn prepare_data(&self) -> Result<()> {
        ensure_config!(
            !self.sample || (self.dir.is_none() && !self.download),
            "data.sample goes with neither data.dir nor data.download"
        );
        if self.download {
            let no_cache = || Error::Config("this user has no cache folder; give data.dir".into());
            let dir = self.dir.clone().or_else(source::cache_dir).ok_or_else(no_cache)?;
            download::fetch_missing(&self.mirror, &download::FILES, &dir)?;
        } else if self.mirror != download::ZALANDO {
            console::warn_on_first_rank("data.mirror has no effect without data.download");
        }
        if self.source() == Source::Sample {
            console::info(
                "Using the built-in sample of Zalando's Fashion-MNIST (4,000 of 60,000 training images, MIT licence); \
                 for all of it, pass --data.download=true or --data.dir=FOLDER.",
            );
        }
        Ok(())
    }

    fn train_dataloader(&self) -> Result<DataLoader<Self::Batch>> {
        const AUGMENTATION: &[Transform] = &[
            Transform::RandomCrop { size: (SIDE, SIDE), padding: 2 },
            Transform::RandomHorizontalFlip,
        ];
        let steps = if self.augment { AUGMENTATION } else { &[] };
        Ok(self.batches(Split::Train, steps)?.shuffle(self.shuffle).drop_last(self.drop_last))
    }

    fn val_dataloader(&self) -> Result<Vec<DataLoader<Self::Batch>>> {
        Ok(vec![self.batches(Split::Test, &[])?])
    }

    fn test_dataloader(&self) -> Result<Vec<DataLoader<Self::Batch>>> {
        self.val_dataloader()
    }

    fn predict_dataloader(&self) -> Result<Vec<DataLoader<Self::Batch>>> {
        self.val_dataloader()
    }
}
