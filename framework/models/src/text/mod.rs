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

mod batch;
mod corpus;
mod files;
mod formatter;
mod held_out;
mod messages;
mod reading;
mod template;
mod to_json;
mod tokenizer;

pub use batch::{Sample, TokenBatch};
pub use corpus::Corpus;
pub use files::{ModelFiles, Sources};
pub use formatter::Formatter;
pub use held_out::{Division, Inputs, Roles};
pub use reading::{Overlong, Reading};
pub use template::ChatTemplate;
pub use tokenizer::{encode_long, encode_start, read_tokenizer, tokenizer_of};
