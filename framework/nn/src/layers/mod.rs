//! Layers and losses under candle-nn's names. They hold tensors, and leave the arithmetic to the ops.

pub mod activation;
pub mod attention;
pub mod batch_norm;
pub(crate) mod block;
pub mod conv;
pub mod embedding;
pub(crate) mod embedding_bag;
pub mod group_norm;
pub mod instance_norm;
pub mod layer_norm;
pub mod linear;
pub(crate) mod lora;
pub mod loss;
pub mod moe;
pub mod parametrizations;
pub mod rnn;
pub mod sequential;
pub mod transformer;
