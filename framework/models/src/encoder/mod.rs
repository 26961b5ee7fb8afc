//! Models that read a text in both directions: BERT, RoBERTa and DistilBERT.

mod body;
mod config;
mod heads;

pub use body::{Encoder, Pooling};
pub use config::{EncoderConfig, Head};
pub use heads::{MaskedWords, SequenceClassifier, TokenClassifier};
