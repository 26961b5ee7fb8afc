//! Fine-tuning a decoder, ready to run: the module and the data of the `language-model` program.
//!
//! ```no_run
//! use candle_lightning::Trainer;
//! use candle_lightning::cli::Cli;
//! use candle_lightning_models::language_model::{LanguageData, LanguageModel};
//!
//! fn main() -> std::process::ExitCode {
//!     let defaults = Trainer::builder().max_epochs(1);
//!     Cli::<LanguageModel, LanguageData>::new(defaults).link(LanguageData::link).main()
//! }
//! ```

mod data;
mod dpo;
mod export;
mod grpo;
mod hparams;
mod judge;
mod module;
mod network;
mod prompts;
mod reward;
mod samples;
mod showing;
mod writer;

pub use data::LanguageData;
pub use hparams::{Grpo, LanguageHparams, Objective};
pub use module::LanguageModel;
pub use reward::{Answer, Program, Reward, RewardKeys};
