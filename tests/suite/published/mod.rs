//! Published models, on the tiny ones of `tests/fixtures/architectures.py`.

mod architectures;
mod chats;
mod files;
mod frozen;
mod generation;
mod networks;
mod objectives;
mod post_training;
mod records;
mod templates;
