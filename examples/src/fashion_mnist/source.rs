//! Where the images come from.

use std::path::{Path, PathBuf};

use candle_lightning::data::IdxDataset;
use candle_lightning::{Error, Result};

use super::download::FILES;
use super::{CLASSES, SIDE};

/// That of Debian's `dataset-fashion-mnist` package.
const SYSTEM_DIR: &str = "/usr/share/datasets/fashion-mnist";

/// A part of the dataset.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Split {
    /// The training images.
    Train,
    /// The test images.
    Test,
}

/// A copy of the dataset.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// Four IDX files, gzipped or not.
    Folder(PathBuf),
    /// The 4,000 training and 1,000 test images in this program; see `data/NOTICE.md`.
    Sample,
}

pub(super) fn cache_dir() -> Option<PathBuf> {
    Some(dirs::cache_dir()?.join("candle-lightning").join("fashion-mnist"))
}

impl Source {
    /// The cache or the system's copy if either is complete, and else the sample.
    pub fn find() -> Self {
        let is_complete = |dir: &PathBuf| FILES.iter().all(|file| dir.join(file.name).is_file());
        cache_dir()
            .into_iter()
            .chain([SYSTEM_DIR.into()])
            .find(is_complete)
            .map_or(Self::Sample, Self::Folder)
    }

    /// Opens a split, and checks its sizes and labels.
    pub fn open(&self, split: Split) -> Result<IdxDataset> {
        macro_rules! sample {
            ($prefix:literal) => {
                IdxDataset::from_bytes(
                    "the built-in sample",
                    include_bytes!(concat!("../../data/", $prefix, "-images-idx3-ubyte.gz")),
                    include_bytes!(concat!("../../data/", $prefix, "-labels-idx1-ubyte.gz")),
                )
            };
        }
        match (self, split) {
            (Self::Folder(dir), _) => open_idx(dir, split),
            (Self::Sample, Split::Train) => sample!("train"),
            (Self::Sample, Split::Test) => sample!("t10k"),
        }
    }
}

/// Opens a split of MNIST or Fashion-MNIST, which share their file names, sizes and classes.
pub fn open_idx(dir: &Path, split: Split) -> Result<IdxDataset> {
    let prefix = if split == Split::Train { "train" } else { "t10k" };
    let find = |content: &str| {
        let name = format!("{prefix}-{content}-ubyte");
        let found = [dir.join(&name), dir.join(format!("{name}.gz"))]
            .into_iter()
            .find(|path| path.is_file());
        found.ok_or_else(|| Error::Data(format!("{dir:?} has neither {name} nor {name}.gz")))
    };
    let images = find("images-idx3")?;
    let dataset = IdxDataset::open(&images, find("labels-idx1")?)?;
    match dataset.image_size() {
        (SIDE, SIDE) => dataset.check_labels(CLASSES).map(|()| dataset),
        (height, width) => Err(Error::Data(format!(
            "the images in {images:?} are {height} × {width}, not {SIDE} × {SIDE}"
        ))),
    }
}
