//! Trains one workload on a GPU, and prints its figures as JSON. gpu.py runs it beside PyTorch.

mod gpu_workloads;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use candle_lightning::candle::safetensors;
use candle_lightning::nn::internal::device::{Gpu, open_cuda};
use candle_lightning::prelude::*;
use candle_lightning::trainer::{Accelerator, Precision};
use candle_lightning::{Callback, typetag};
use clap::Parser;
use gpu_workloads::{Sizes, Workload};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The first has the checks of a first update, and both load kernels and fill the memory pool.
const WARM_UP_CALLS: usize = 2;

/// Those whose losses are compared with PyTorch's.
const COMPARED_UPDATES: usize = 3;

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
    /// Of the model, as JSON.
    #[arg(long, value_parser = |text: &str| serde_json::from_str::<Sizes>(text))]
    sizes: Sizes,
    #[arg(long)]
    bf16: bool,
    /// A file for the first weights and the batch.
    #[arg(long)]
    start: Option<PathBuf>,
    /// Makes one more call, in which each kernel is timed.
    #[arg(long)]
    time_kernels: bool,
    /// `cargo bench` passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// When each call ended, and the first losses.
static NOTED: Mutex<(Vec<Instant>, Vec<Option<f64>>)> = Mutex::new((Vec::new(), Vec::new()));

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Stopwatch {
    start: Option<PathBuf>,
    /// The inputs and the labels, under those names.
    #[serde(skip)]
    batch: HashMap<String, Tensor>,
    /// The update after which kernels are timed.
    last_untimed: usize,
}

#[typetag::serde(name = "stopwatch")]
impl Callback for Stopwatch {
    fn changes_weights(&self) -> bool {
        false
    }

    fn on_train_start(&mut self, run: &mut Run) -> Result<()> {
        let Some(path) = &self.start else { return Ok(()) };
        let mut tensors = self.batch.clone();
        tensors.extend(
            run.store().named_tensors().into_iter().map(|(name, one)| (name, one.detach())),
        );
        tensors.extend(run.store().constants());
        Ok(safetensors::save(&tensors, path)?)
    }

    /// The last update of a call has waited for the device.
    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        let (ends, losses) = &mut *NOTED.lock().expect("nothing panics with it");
        if run.global_step() <= COMPARED_UPDATES {
            losses.push(run.loss());
        }
        if run.global_step().is_multiple_of(run.device_iterations()) {
            ends.push(Instant::now());
        }
        if run.global_step() == self.last_untimed {
            Gpu::of(&open_cuda(0)?)?.start_timing()?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let Arguments {
        workload,
        batch_size,
        device_iterations,
        calls,
        sizes,
        bf16,
        start,
        time_kernels,
        ..
    } = Arguments::parse();
    let root = tempfile::tempdir().map_err(Error::other)?;
    let last_untimed = (WARM_UP_CALLS + calls) * device_iterations;
    let [inputs, labels] = workload.batch(batch_size, sizes)?;
    let batch =
        HashMap::from([("inputs".into(), inputs.clone()), ("labels".into(), labels.clone())]);
    let builder = Trainer::builder()
        .root_dir(root.path())
        .accelerator(Accelerator::Cuda)
        .devices(1)
        .precision(if bf16 { Precision::Bf16Mixed } else { Precision::Full })
        .strategy(SingleDevice::new().device_iterations(device_iterations))
        .max_steps(last_untimed + usize::from(time_kernels) * device_iterations)
        .callback(Stopwatch { start, batch, last_untimed })
        .enable_checkpointing(false)
        .enable_model_summary(false)
        .enable_progress_bar(false);
    workload.train(builder, sizes, [inputs, labels], root.path())?;

    let gpu = Gpu::of(&open_cuda(0)?)?;
    let mut kernel_ms = BTreeMap::<String, f32>::new();
    for (name, milliseconds) in gpu.stop_timing()? {
        *kernel_ms.entry(name).or_default() += milliseconds / device_iterations as f32;
    }
    let (ends, losses) = &*NOTED.lock().expect("nothing panics with it");
    let elapsed = ends[WARM_UP_CALLS + calls - 1] - ends[WARM_UP_CALLS - 1];
    let seconds = elapsed.as_secs_f64() / (calls * device_iterations) as f64;
    let figures = json!({
        "samples_per_s": batch_size as f64 / seconds,
        "update_ms": 1e3 * seconds,
        "peak_bytes": gpu.memory()?.peak,
        "losses": losses,
        "kernel_ms": kernel_ms,
    });
    println!("{figures}");
    Ok(())
}
