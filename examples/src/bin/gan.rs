//! Trains a GAN on Fashion-MNIST, and logs its pictures to TensorBoard.

use std::process::ExitCode;

use candle_lightning::trainer::Limit;
use candle_lightning::{Trainer, cli};
use candle_lightning_examples::fashion_mnist::FashionMnist;
use candle_lightning_examples::models::Gan;
use candle_lightning_strategies::DataParallel;

fn main() -> ExitCode {
    let defaults =
        Trainer::builder().max_epochs(1).limit_val_batches(Limit::Batches(0)).log_every_n_steps(10);
    cli::main::<Gan, FashionMnist>(defaults.strategy(DataParallel::new().replicas(2)))
}
