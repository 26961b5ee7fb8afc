//! Fine-tunes GPT-2 on a text file. Run it with `--help` for its settings.

use std::process::ExitCode;

use candle_lightning::Trainer;
use candle_lightning::cli::Cli;
use candle_lightning_examples::gpt2::{Corpus, Gpt2};

fn main() -> ExitCode {
    let defaults = Trainer::builder().max_epochs(1).log_every_n_steps(10).gradient_clip_val(1.);
    Cli::<Gpt2, Corpus>::new(defaults).link(Corpus::link).main()
}
