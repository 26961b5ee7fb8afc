//! Trains CLIP. Run it with `--help` for its settings.

use std::process::ExitCode;

use candle_lightning::Trainer;
use candle_lightning::cli::Cli;
use candle_lightning_examples::clip::{ClipData, Contrast};

fn main() -> ExitCode {
    Cli::<Contrast, ClipData>::new(Trainer::builder())
        .base(include_str!("../../configs/clip.yaml"))
        .preset("vit-b-32", include_str!("../../configs/clip-vit-b-32.yaml"))
        .link(|model, data, invocation| ClipData::link(&mut model.clip, data, invocation))
        .main()
}
