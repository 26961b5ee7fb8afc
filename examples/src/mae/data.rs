//! Pictures, with masks that are drawn as they load.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::{Image, ImageFolder, Seen};
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Pretrained};
use candle_lightning::{ensure_config, files};
use rand::seq::SliceRandom;
use serde_json::json;

use super::{MaeHparams, Masked, Task};
use crate::fashion_mnist::{CLASSES, FashionMnist, Split};
use crate::pictures::Format;
use crate::seen::{self, Source, file_hashes};

const CLASSES_FILE: &str = "classes.json";
const CLASSES_KEY: &str = "classes";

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
        #[serde(skip)]
        folder: Option<Arc<ImageFolder>> = None,
        /// Those of the folder, if the model tells them apart.
        #[serde(skip)]
        classes: Option<Vec<String>> = None,
        #[serde(skip)]
        seen: Seen = Seen::default(),
    }
    defaults { batch_size: 8, workers: 1 }
}

type Samples = Arc<dyn Dataset<Item = (Image, u32)>>;

/// The classes that the model of this `invocation` was fine-tuned on, if they had names.
fn recorded_classes(invocation: Invocation) -> Result<Option<Vec<String>>> {
    if let Some(file) =
        invocation.run_dir.map(|dir| dir.join(CLASSES_FILE)).filter(|file| file.is_file())
    {
        return serde_json::from_str(&files::read_text(&file)?).map_err(Error::other);
    }
    let weights = invocation.weights.filter(|_| !invocation.is_from_checkpoint);
    weights.map_or(Ok(None), |weights| Pretrained::open(weights)?.recorded(CLASSES_KEY))
}

impl MaeData {
    /// Gives the model the number of classes, and the data the model's format.
    pub fn link(hparams: &mut MaeHparams, data: &mut Self, invocation: Invocation) -> Result<()> {
        data.format = hparams.pictures;
        data.folder = data.open_folder()?.map(Arc::new);
        hparams.classes = data.folder.as_ref().map_or(CLASSES, |folder| folder.classes().len());
        let named = data.folder.as_ref().filter(|_| hparams.task == Task::Finetune);
        data.classes = named.map(|folder| folder.classes().to_vec());
        let path = data.dir.as_deref().filter(|_| data.folder.is_some());
        let source = Source {
            key: "dir",
            place: path.map(seen::Place::Folder),
            val_fraction: data.val_fraction,
        };
        data.seen = seen::recall(invocation, None, source)?;
        if invocation.command != Command::Fit {
            let recorded = recorded_classes(invocation)?;
            ensure_config!(
                recorded.is_none() || recorded == data.classes,
                "the model has the classes {:?}; give a data.dir with those folders",
                recorded.unwrap_or_default()
            );
        } else if let Some(folder) = data.folder.clone() {
            let (train, _) = folder.clone().split(data.val_fraction, 0)?;
            data.seen.add(&file_hashes(&folder)?, train.indices());
        }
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

    fn open_folder(&self) -> Result<Option<ImageFolder>> {
        let is_idx = |dir: &PathBuf| {
            self.download
                || ["", ".gz"]
                    .iter()
                    .any(|end| dir.join(format!("train-images-idx3-ubyte{end}")).exists())
        };
        self.dir.as_ref().filter(|dir| !is_idx(dir)).map(ImageFolder::open).transpose()
    }

    fn samples(&self, split: Split) -> Result<Samples> {
        let (Some(folder), Some(dir)) = (self.folder.clone(), &self.dir) else {
            return Ok(Arc::new(self.clothes().source().open(split)?));
        };
        let (train, val) = folder.clone().split(self.val_fraction, 0)?;
        if split == Split::Train {
            return Ok(Arc::new(train));
        }
        let unseen =
            self.seen.unseen(&file_hashes(&folder)?, val.indices().iter().copied(), dir)?;
        Ok(Arc::new(folder.subset(unseen)?))
    }

    fn batches(&self, split: Split) -> Result<DataLoader<Masked>> {
        let mut samples = self.samples(split)?;
        let is_augmented = self.folder.is_some() && split == Split::Train;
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

    fn save_beside_run(&self, dir: &Path) -> Result<()> {
        if let Some(classes) = &self.classes {
            files::write_text(&dir.join(CLASSES_FILE), &json!(classes).to_string())?;
        }
        self.seen.save_beside_run(dir)
    }

    fn on_export(&self, export: &mut Export) -> Result<()> {
        if let Some(classes) = &self.classes {
            export.record(CLASSES_KEY, classes)?;
        }
        self.seen.on_export(export)
    }
}
