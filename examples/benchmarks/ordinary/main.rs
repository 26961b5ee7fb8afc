//! Trains one of the models that are written the ordinary Candle way, and prints its samples/s.

mod models;
mod wider;

use std::time::Duration;

use candle_lightning::optim::SparseAdam;
use candle_lightning::prelude::*;
use candle_lightning::trainer::Precision;
use clap::Parser;

use self::models::Loss;

#[derive(Parser)]
struct Arguments {
    /// `unet`, `vae`, `gpt`, `gpt-ops`, `lstm`, `gru`, or one of the wider models.
    #[arg(default_value = "vae")]
    model: String,
    #[arg(default_value_t = 2.)]
    seconds: f64,
    /// Trains in `bf16-mixed`.
    #[arg(long)]
    bf16: bool,
    /// Prints where the time goes.
    #[arg(long)]
    profile: bool,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

struct Ordinary(Loss);

impl LightningModule for Ordinary {
    type Config = String;
    type Batch = (Tensor, Tensor);

    fn new(name: &String, vb: VarBuilder) -> Result<Self> {
        let build = if wider::has(name) { wider::build } else { models::build };
        Ok(Self(build(name, vb)?))
    }

    fn training_step(&self, (x, y): &Self::Batch, step: &mut Step) -> Result<Tensor> {
        let loss = self.0(x, y)?;
        step.log("train_loss", &loss)?;
        Ok(loss)
    }

    fn configure_optimizers(name: &String) -> Optimizers {
        if name.starts_with("recsys") {
            SparseAdam::new(1e-3).into()
        } else {
            Adam::new(1e-3).into()
        }
    }
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let root = tempfile::tempdir().map_err(Error::other)?;
    let trainer = Trainer::builder()
        .root_dir(root.path())
        .max_time(Duration::from_secs_f64(arguments.seconds))
        .precision(if arguments.bf16 { Precision::Bf16Mixed } else { Precision::Full })
        .enable_checkpointing(false)
        .enable_model_summary(false)
        .profiler(arguments.profile)
        .build()?;
    let batch = if wider::has(&arguments.model) { wider::batch } else { models::batch };
    let batches = DataLoader::repeating(batch(&arguments.model)?, 1_000_000);
    let fitted = trainer.fit::<Ordinary>(&arguments.model, &batches)?;
    println!("{}", fitted.report.samples_per_s);
    Ok(())
}
