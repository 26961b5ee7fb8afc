//! Trains one workload on a GPU, and prints its rate and its memory as JSON. gpu.py runs it beside PyTorch.

use std::sync::Mutex;
use std::time::Instant;

use candle_lightning::data::{Collate, Normalize, Sequence};
use candle_lightning::nn::Rng;
use candle_lightning::nn::internal::device;
use candle_lightning::prelude::*;
use candle_lightning::trainer::{Accelerator, Precision};
use candle_lightning::{Callback, TrainerBuilder, typetag};
use candle_lightning_examples::gpt2::UntrainedGpt2;
use candle_lightning_examples::image_classifier::{ImageClassifier, ImageHparams};
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use clap::{Parser, ValueEnum};
use rand::Rng as _;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The first has the checks of a first update, and both load kernels and fill the memory pool.
const WARM_UP_CALLS: usize = 2;
const VOCABULARY: u32 = 50_257;
const CONTEXT: usize = 1024;

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    Mlp,
    Cnn,
    Vit,
    Resnet18,
    Gpt2,
}

#[derive(Parser)]
struct Arguments {
    workload: Workload,
    #[arg(long)]
    batch_size: usize,
    /// The updates in a call.
    #[arg(long)]
    device_iterations: usize,
    /// The calls that are timed.
    #[arg(long)]
    calls: usize,
    #[arg(long)]
    bf16: bool,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// When each call ended.
static ENDS: Mutex<Vec<Instant>> = Mutex::new(Vec::new());

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Stopwatch {}

#[typetag::serde(name = "stopwatch")]
impl Callback for Stopwatch {
    fn changes_weights(&self) -> bool {
        false
    }

    /// The last update of a call has waited for the device.
    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        if run.global_step().is_multiple_of(run.device_iterations()) {
            ENDS.lock().expect("nothing panics with it").push(Instant::now());
        }
        Ok(())
    }
}

/// One batch of u8 noise, which is uploaded anew for each update.
fn pictures(dims: [usize; 4], classes: u32) -> Result<DataLoader<(Tensor, Tensor)>> {
    let mut rng = Rng::new(0);
    let pixels: Vec<u8> = (0..dims.iter().product()).map(|_| rng.random()).collect();
    let labels =
        Tensor::from_iter((0..dims[0]).map(|_| rng.random_range(0..classes)), &Device::Cpu)?;
    Ok(DataLoader::repeating((Tensor::from_vec(pixels, &dims, &Device::Cpu)?, labels), 1 << 30))
}

fn train(builder: TrainerBuilder, workload: Workload, batch_size: usize) -> Result<()> {
    let trainer = builder.build()?;
    let classify = |arch| {
        let data = pictures([batch_size, 1, 28, 28], 10)?
            .map_on_device(|(images, labels)| Ok((Normalize::unit().forward(&images)?, labels)));
        trainer.fit::<Classifier>(&Hparams { arch, ..Hparams::default() }, &data).map(drop)
    };
    match workload {
        Workload::Mlp => classify(Arch::Mlp),
        Workload::Cnn => classify(Arch::Cnn),
        Workload::Vit => classify(Arch::Vit),
        Workload::Resnet18 => {
            let classes = (0..1000).map(|class| class.to_string()).collect();
            let hparams = ImageHparams { classes, ..ImageHparams::default() };
            trainer
                .fit::<ImageClassifier>(&hparams, &pictures([batch_size, 3, 224, 224], 1000)?)
                .map(drop)
        }
        Workload::Gpt2 => {
            let architecture = json!({
                "vocab_size": VOCABULARY, "n_positions": CONTEXT, "eos_token_id": 0, "n_embd": 768,
                "n_layer": 12, "n_head": 12, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
                "embd_pdrop": 0.0, "attn_pdrop": 0.0, "resid_pdrop": 0.0,
            });
            let hparams = serde_json::from_value(json!({ "architecture": architecture }))
                .map_err(Error::other)?;
            let mut rng = Rng::new(0);
            let text = |_| {
                Sequence::new((0..=CONTEXT).map(|_| rng.random_range(0..VOCABULARY)).collect(), 0)
            };
            let batch = Sequence::collate((0..batch_size).map(text).collect())?;
            trainer.fit::<UntrainedGpt2>(&hparams, &DataLoader::repeating(batch, 1 << 30)).map(drop)
        }
    }
}

fn main() -> Result<()> {
    let Arguments { workload, batch_size, device_iterations, calls, bf16, .. } = Arguments::parse();
    let root = tempfile::tempdir().map_err(Error::other)?;
    let builder = Trainer::builder()
        .root_dir(root.path())
        .accelerator(Accelerator::Cuda)
        .precision(if bf16 { Precision::Bf16Mixed } else { Precision::Full })
        .strategy(SingleDevice::new().device_iterations(device_iterations))
        .optimizers(AdamW::new(1e-4))
        .max_steps((WARM_UP_CALLS + calls) * device_iterations)
        .callback(Stopwatch {})
        .enable_checkpointing(false)
        .enable_model_summary(false)
        .enable_progress_bar(false);
    train(builder, workload, batch_size)?;
    let ends = ENDS.lock().expect("nothing panics with it");
    let seconds = (ends[ends.len() - 1] - ends[WARM_UP_CALLS - 1]).as_secs_f64();
    let samples_per_s = (calls * device_iterations * batch_size) as f64 / seconds;
    let peak_bytes = device::Gpu::of(&device::open_cuda(0)?)?.memory()?.peak;
    println!("{}", json!({ "samples_per_s": samples_per_s, "peak_bytes": peak_bytes }));
    Ok(())
}
