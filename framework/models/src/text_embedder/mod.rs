//! Training an encoder to embed texts, ready to run: the module and the data of the `text-embedder` program.
//!
//! ```no_run
//! use candle_lightning::Trainer;
//! use candle_lightning::cli::Cli;
//! use candle_lightning_models::text_embedder::{EmbedderData, TextEmbedder};
//!
//! fn main() -> std::process::ExitCode {
//!     let defaults = Trainer::builder().max_epochs(1);
//!     Cli::<TextEmbedder, EmbedderData>::new(defaults).link(EmbedderData::link).main()
//! }
//! ```

mod data;
mod hparams;
mod module;
mod recipe;
mod retrieval;
mod texts;

pub use data::EmbedderData;
pub use hparams::EmbedderHparams;
pub use module::TextEmbedder;
pub use recipe::Recipe;
pub use texts::Texts;
