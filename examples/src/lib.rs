//! The models and datasets behind the example programs.

pub mod dataset_benchmark;
pub mod fashion_mnist;
pub mod models;
