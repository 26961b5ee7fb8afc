//! Published models, on the tiny ones of `tests/fixtures/architectures.py`.

mod architectures;
mod chats;
mod files;
mod frozen;
mod generation;
mod networks;
mod records;
mod templates;
