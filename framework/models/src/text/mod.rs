//! From texts and chats to batches for a [`Decoder`](crate::decoder::Decoder).
//!
//! ```no_run
//! use candle_lightning_models::text::{Corpus, Formatter};
//!
//! let formatter = Formatter::of("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let chats = Corpus::read("chats.jsonl", &formatter, 1024)?;
//! let loader = chats.packed(1024).loader(2).shuffle(true);
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod answers;
mod batch;
mod cache;
mod chat;
mod corpus;
mod files;
mod formatter;
mod held_out;
mod questions;
mod reading;
mod rows;
mod template;
mod tokenizer;

pub(crate) use batch::IGNORED;
pub use batch::{Sample, TokenBatch};
pub(crate) use cache::Cache;
pub use chat::Chat;
pub use corpus::Corpus;
pub use files::{ModelFiles, Sources};
pub use formatter::Formatter;
pub use held_out::{Division, Inputs, Roles};
pub(crate) use questions::{Asking, Question};
pub use reading::{Overlong, Reading};
pub use rows::Columns;
pub use template::ChatTemplate;
pub(crate) use template::USUAL_DATE;
pub use tokenizer::{encode_long, encode_start, enough_of, read_tokenizer, tokenizer_of};
