//! Fine-tunes DistilBERT on a table of texts and labels. Run it with `--help` for its settings.

use std::process::ExitCode;

use candle_lightning::Trainer;
use candle_lightning::cli::Cli;
use candle_lightning_examples::text_classifier::{TextClassifier, TextData};

fn main() -> ExitCode {
    let defaults = Trainer::builder().max_epochs(3).log_every_n_steps(10).gradient_clip_val(1.);
    Cli::<TextClassifier, TextData>::new(defaults).link(TextData::link).main()
}
