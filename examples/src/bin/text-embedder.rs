//! Trains an encoder to embed texts, on pairs or triplets. Run it with `--help` for its settings.

use std::process::ExitCode;

use candle_lightning::Trainer;
use candle_lightning::cli::Cli;
use candle_lightning_models::text_embedder::{EmbedderData, TextEmbedder};
// Its types load from a configuration only if the crate is linked.
use candle_lightning_strategies as _;

fn main() -> ExitCode {
    let defaults = Trainer::builder().max_epochs(1).log_every_n_steps(10).gradient_clip_val(1.);
    Cli::<TextEmbedder, EmbedderData>::new(defaults).link(EmbedderData::link).main()
}
