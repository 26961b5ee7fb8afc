//! Published architectures, written for training and chosen by the `model_type` of their `config.json`.
//!
//! They have the tensor names of `transformers`, so weights go both ways, and their layers are
//! [blocks](candle_lightning::nn::block), so every strategy applies.
//!
//! ```
//! use candle_lightning::prelude::*;
//! use candle_lightning::weights::Weights;
//! use candle_lightning_models::decoder::{Decoder, DecoderConfig};
//! use candle_lightning_models::Tokens;
//!
//! struct Tuned(Decoder);
//!
//! impl LightningModule for Tuned {
//!     type Config = String; // a hub id or a folder
//!     type Batch = (Tensor, Tensor); // tokens, and the token after each
//!
//!     fn new(source: &String, vb: VarBuilder) -> Result<Self> {
//!         Ok(Self(Decoder::new(&DecoderConfig::read(source)?, vb)?))
//!     }
//!
//!     fn pretrained(source: &String) -> Result<Option<Weights>> {
//!         Ok(Some(DecoderConfig::read(source)?.weights(source)))
//!     }
//!
//!     fn training_step(&self, (ids, next): &Self::Batch, _: &mut Step) -> Result<Tensor> {
//!         self.0.loss(&Tokens::new(ids), next, true)
//!     }
//!
//!     fn configure_optimizers(_: &String) -> Optimizers {
//!         AdamW::new(2e-5).into()
//!     }
//! }
//! ```

pub mod adapters;
mod config;
pub mod decoder;
pub mod encoder;
pub mod folder;
#[cfg(feature = "text")]
pub mod gguf;
#[cfg(feature = "text")]
pub mod language_model;
mod projections;
mod rope;
mod self_attention;
#[cfg(feature = "text")]
pub mod text;
#[cfg(feature = "text")]
pub mod text_embedder;
mod tokens;
pub mod vision;

#[cfg(feature = "text")]
pub use tokenizers;
pub use tokens::Tokens;
