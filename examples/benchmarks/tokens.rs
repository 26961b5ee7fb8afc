//! Prints the tokens of each row of a file and which of them count, or else why it is refused, for `language.py` and
//! `templates.py` to check.

use std::path::PathBuf;

use candle_lightning::data::Records;
use candle_lightning::prelude::*;
use candle_lightning_models::text::{Formatter, Sample};
use clap::Parser;
use serde_json::json;

#[derive(Parser)]
struct Arguments {
    pretrained: PathBuf,
    file: PathBuf,
    /// A Jinja file, in place of the model's own.
    #[arg(long)]
    template: Option<PathBuf>,
    #[arg(long, default_value = "2024-07-26")]
    date: String,
}

fn main() -> Result<()> {
    let Arguments { pretrained, file, template, date } = Arguments::parse();
    let formatter = Formatter::with_template(pretrained, template.as_deref());
    let formatter = formatter.and_then(|formatter| formatter.with_date(&date));
    for record in Records::open(file)?.iter() {
        let record = record?;
        let sample = formatter
            .as_ref()
            .map_err(Error::to_string)
            .and_then(|formatter| formatter.record(&record).map_err(|error| error.to_string()));
        match sample {
            Ok(Sample { ids, counts }) => println!("{}", json!({ "ids": ids, "counts": counts })),
            Err(why) => println!("{}", json!({ "error": why })),
        }
    }
    Ok(())
}
