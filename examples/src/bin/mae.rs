//! Pre-trains and fine-tunes a masked autoencoder. Run it with `--help` for its settings.

use std::process::ExitCode;

use candle_lightning::Trainer;
use candle_lightning::cli::Cli;
use candle_lightning_examples::mae::{Mae, MaeData};

fn main() -> ExitCode {
    Cli::<Mae, MaeData>::new(Trainer::builder())
        .base(include_str!("../../configs/mae-pretrain.yaml"))
        .preset("pretrain", include_str!("../../configs/mae-pretrain.yaml"))
        .preset("finetune", include_str!("../../configs/mae-finetune.yaml"))
        .preset("alignment", include_str!("../../configs/mae-alignment.yaml"))
        .preset("half", include_str!("../../configs/mae-half.yaml"))
        .link(MaeData::link)
        .main()
}
