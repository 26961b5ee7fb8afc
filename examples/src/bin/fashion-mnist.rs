//! Trains a classifier on Fashion-MNIST. Run it with `--help` for its settings.

use std::process::ExitCode;

use candle_lightning::{Trainer, cli};
use candle_lightning_examples::fashion_mnist::FashionMnist;
use candle_lightning_examples::models::Classifier;
use candle_lightning_strategies::Ipu;

fn main() -> ExitCode {
    let strategy = Ipu::new().replicas(4).device_iterations(300);
    cli::main::<Classifier, FashionMnist>(
        Trainer::builder().max_epochs(1).log_every_n_steps(1).strategy(strategy),
    )
}
