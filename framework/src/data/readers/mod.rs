//! Datasets in common file formats. They read from disk as they go, so data may exceed memory.

mod bytes;
mod cifar;
mod csv;
mod file_set;
mod folder;
mod idx;
mod listing;
mod npy;
mod precision;
mod records;
mod scratch;
mod synthetic;

pub use cifar::Cifar10;
pub use csv::{CsvDataset, Row};
pub use file_set::FileSet;
pub use folder::{ImageFolder, Splits};
pub use idx::IdxDataset;
pub use npy::NpyDataset;
pub use records::{Record, Records};
pub use synthetic::SyntheticImages;
