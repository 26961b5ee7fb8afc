//! Prints the tokens of each sample in a file, and which of them count, for `language.py` to check.

use std::path::PathBuf;

use candle_lightning::prelude::*;
use candle_lightning_models::text::{Corpus, Formatter, Sample};
use clap::Parser;

#[derive(Parser)]
struct Arguments {
    pretrained: PathBuf,
    file: PathBuf,
}

fn main() -> Result<()> {
    let Arguments { pretrained, file } = Arguments::parse();
    let corpus = Corpus::read(file, &Formatter::of(pretrained)?, usize::MAX)?;
    for row in 0..corpus.len() {
        for Sample { ids, counts } in corpus.row(row)? {
            println!("{}", serde_json::json!({ "ids": ids, "counts": counts }));
        }
    }
    Ok(())
}
