//! The models and datasets behind the example programs.

pub mod clip;
pub mod dataset_benchmark;
pub mod fashion_mnist;
pub mod mae;
pub mod models;
pub mod pictures;

// Its types load from a configuration only if the crate is linked.
use candle_lightning_strategies as _;
