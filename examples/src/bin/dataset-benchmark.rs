//! Measures how fast a dataset loads, with no model. Run it with `--help` for its flags.

use std::process::ExitCode;

use candle_lightning::{console, nn};
use candle_lightning_examples::dataset_benchmark::Benchmark;
use clap::Parser;

fn main() -> ExitCode {
    nn::tune_process();
    match Benchmark::parse().run(&mut std::io::stdout()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            console::error(&error);
            ExitCode::from(error.exit_code())
        }
    }
}
