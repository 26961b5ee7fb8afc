//! What projects other than classifiers need. The MPI and CUDA tests run the checks of `portable` and
//! `twins` too.

mod global_loss;
pub mod portable;
mod scores;
mod segmentation;
mod stages;
mod tables;
pub mod twins;
mod whole_tensors;
