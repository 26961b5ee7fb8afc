//! Models that read a text in both directions: BERT and those that derive from it.

mod body;
mod config;
mod heads;
mod layer;
mod modern;

pub use body::{Encoder, Pooling};
pub use config::{EncoderConfig, Head};
pub use heads::{MaskedWords, SequenceClassifier, TokenClassifier};
