//! Trains a ResNet-18 on a folder of pictures. Run it with `--help` for its settings.

use std::process::ExitCode;

use candle_lightning::Trainer;
use candle_lightning::cli::Cli;
use candle_lightning_examples::image_classifier::{ImageClassifier, ImageData};

fn main() -> ExitCode {
    let defaults = Trainer::builder().max_epochs(10).log_every_n_steps(10);
    Cli::<ImageClassifier, ImageData>::new(defaults).link(ImageData::link).main()
}
