//! The models and datasets behind the example programs.

mod classes;
pub mod clip;
pub mod dataset_benchmark;
pub mod fashion_mnist;
pub mod gpt2;
pub mod image_classifier;
mod labels;
pub mod mae;
pub mod models;
pub mod pictures;
mod seen;
mod table;
pub mod text_classifier;

// Its types load from a configuration only if the crate is linked.
use candle_lightning_strategies as _;
