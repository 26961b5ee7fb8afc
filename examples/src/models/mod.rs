//! Models for Fashion-MNIST. The classifiers have the tensor names and shapes of their twins in
//! `benchmarks/workloads.py`, so weights pass between the two.

mod classifier;
mod cnn;
mod gan;
pub mod transformer;
mod vit;

pub use classifier::{Arch, Classifier, Hparams};
pub use gan::{Gan, GanHparams};
