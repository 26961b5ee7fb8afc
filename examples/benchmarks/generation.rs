//! Prints the tokens per second that a published decoder writes, for `generation.py`.

use std::time::Instant;

use candle_lightning::nn::frozen::{self, Format};
use candle_lightning::prelude::*;
use candle_lightning::weights::Weights;
use candle_lightning_models::decoder::{Decoder, DecoderConfig, Generation};
use clap::Parser;

#[derive(Parser)]
struct Arguments {
    pretrained: String,
    /// As in `model.base_format`.
    format: String,
    batch: u32,
    prompt_tokens: u32,
    new_tokens: usize,
    seconds: f64,
}

struct Frozen(Decoder);

impl LightningModule for Frozen {
    type Config = (String, Format);
    type Batch = Tensor;

    fn new((source, format): &Self::Config, vb: VarBuilder) -> Result<Self> {
        frozen::hold(*format, || Decoder::new(&DecoderConfig::read(source)?, vb)).map(Self)
    }

    fn pretrained((source, _): &Self::Config) -> Result<Option<Weights>> {
        Ok(Some(DecoderConfig::read(source)?.weights(source)))
    }

    fn training_step(&self, _: &Tensor, _: &mut Step) -> Result<Tensor> {
        Err(Error::other("this model only writes"))
    }

    fn configure_optimizers(_: &Self::Config) -> Optimizers {
        Sgd::new(0.).into()
    }
}

fn main() -> Result<()> {
    nn::tune_process();
    let Arguments { pretrained, format, batch, prompt_tokens, new_tokens, seconds } =
        Arguments::parse();
    let format = serde_json::from_value(format.into()).map_err(Error::other)?;
    let model = Model::<Frozen>::new(&(pretrained, format), 0)?;
    let prompt = |row| (0..prompt_tokens).map(|at| 100 + row * prompt_tokens + at).collect();
    let prompts: Vec<Vec<u32>> = (0..batch).map(prompt).collect();
    let generation = Generation::new(new_tokens).stop_tokens([]);
    let (started, mut tokens) = (Instant::now(), 0);
    while started.elapsed().as_secs_f64() < seconds {
        tokens += model.0.generate(&prompts, &generation)?.concat().len();
    }
    println!("{}", tokens as f64 / started.elapsed().as_secs_f64());
    Ok(())
}
