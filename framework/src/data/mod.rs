//! Datasets, loaders and readers.
//!
//! The order of samples is a pure function of the seed, the epoch and the position, and each
//! sample's randomness of the seed, the epoch and the sample. So any number of workers gives the
//! same stream, and a position is a pair of integers.
//!
//! ```
//! use candle_lightning::data::{DataLoader, InMemory};
//!
//! let squares: InMemory<_> = (0..10u32).map(|n| (n, n * n)).collect();
//! let mut batches = DataLoader::new(squares, 4).shuffle(true).batches()?;
//! let sizes: Vec<_> = batches.epoch().map(|batch| batch.unwrap().0.elem_count()).collect();
//! assert_eq!(sizes, [4, 4, 2]);
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod batch;
mod collate;
mod config;
mod dataset;
mod image;
mod inputs;
pub(crate) mod loader;
mod module;
mod permutation;
mod readers;
mod seen;
mod series;
mod split;
mod stream;

pub use batch::Batch;
pub(crate) use batch::{Repeated, deliver, fill_with_noise, shapes};
pub use collate::{Collate, Padded, Sequence};
pub use dataset::{Concat, Dataset, InMemory, Mapped, Subset, TensorDataset, Zip};
pub use image::{Image, Mask, Normalize, Transform};
pub use loader::{Batches, DataLoader, LoaderState, Mode};
pub use module::{Completion, DataModule};
pub use readers::{
    Cifar10, CsvDataset, FileSet, IdxDataset, ImageFolder, NpyDataset, Record, Records, Row,
    Splits, SyntheticImages,
};
pub use seen::Seen;
pub use series::{PaddedSeries, Series};
pub use stream::Stream;
