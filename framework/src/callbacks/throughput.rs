use std::time::Duration;

use candle_core::Device;
use serde::{Deserialize, Serialize};

use super::Callback;
use crate::nn::internal::device;
use crate::run::Arithmetic;
use crate::{Result, Run, ensure_config};

/// Logs `samples_per_s` and `steps_per_s` since it last did, without the time spent validating, and
/// `tokens_per_s` if steps [count them](crate::Step::set_tokens). Its type is `throughput`.
///
/// On CUDA it also logs `device_memory_mib`, the most that tensors have taken on any GPU of this
/// process, and `mfu`: the share of the GPUs' peak rate that the products of `nn`'s layers have reached.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Throughput {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    peak_tflops: Option<f64>,
    #[serde(skip)]
    last: Totals,
    #[serde(skip)]
    operations_before_validation: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    samples: usize,
    tokens: usize,
    steps: usize,
    operations: u64,
    time: Duration,
}

impl Totals {
    fn of(run: &Run) -> Result<Self> {
        Ok(Self {
            samples: run.samples(),
            tokens: run.tokens,
            steps: run.global_step(),
            operations: gpus(run)
                .iter()
                .map(|gpu| Ok(device::Gpu::of(gpu)?.operations()))
                .sum::<Result<_>>()?,
            time: run.training_time(),
        })
    }
}

/// The CUDA devices of this process.
fn gpus(run: &Run) -> Vec<Device> {
    let mut gpus: Vec<Device> = Vec::new();
    for copy in run.parameters().iter().take(1).flat_map(|first| first.copies()) {
        if copy.device().is_cuda() && !gpus.iter().any(|gpu| gpu.same_device(copy.device())) {
            gpus.push(copy.device().clone());
        }
    }
    gpus
}

impl Throughput {
    /// Logs as often as the Trainer does.
    pub fn new() -> Self {
        Self::default()
    }

    /// One GPU's peak in the run's precision, for `mfu`. Only those of the V100, A100 and H100 families
    /// are known without it.
    #[must_use]
    pub fn peak_tflops(self, peak: f64) -> Self {
        Self { peak_tflops: Some(peak), ..self }
    }

    fn log_gpus(&self, run: &mut Run, operations_per_s: f64) -> Result<()> {
        let gpus = gpus(run);
        let Some(first) = gpus.first() else { return Ok(()) };
        let mut peak_bytes = 0;
        for gpu in &gpus {
            peak_bytes = peak_bytes.max(device::Gpu::of(gpu)?.memory()?.peak);
        }
        run.log("device_memory_mib", peak_bytes as f64 / f64::from(1 << 20))?;
        let known = peak_operations(first, run.outline().arithmetic)?;
        match self.peak_tflops.map(|peak| peak * 1e12).or(known) {
            Some(peak) => run.log("mfu", operations_per_s / (peak * gpus.len() as f64)),
            None => Ok(()),
        }
    }
}

#[typetag::serde(name = "throughput")]
impl Callback for Throughput {
    fn changes_weights(&self) -> bool {
        false
    }

    fn on_train_start(&mut self, run: &mut Run) -> Result<()> {
        ensure_config!(
            self.peak_tflops.is_none_or(|peak| peak > 0. && !gpus(run).is_empty()),
            "the throughput monitor's peak_tflops must be above 0, and needs a CUDA device"
        );
        self.last = Totals::of(run)?;
        Ok(())
    }

    fn on_validation_start(&mut self, run: &mut Run) -> Result<()> {
        self.operations_before_validation = Totals::of(run)?.operations;
        Ok(())
    }

    fn on_validation_end(&mut self, run: &mut Run) -> Result<()> {
        self.last.operations += Totals::of(run)?.operations - self.operations_before_validation;
        Ok(())
    }

    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        if !run.is_logging_step() {
            return Ok(());
        }
        let now = Totals::of(run)?;
        let last = std::mem::replace(&mut self.last, now);
        let seconds = (now.time - last.time).as_secs_f64();
        run.log("samples_per_s", (now.samples - last.samples) as f64 / seconds)?;
        run.log("steps_per_s", (now.steps - last.steps) as f64 / seconds)?;
        if now.tokens > 0 {
            run.log("tokens_per_s", (now.tokens - last.tokens) as f64 / seconds)?;
        }
        self.log_gpus(run, (now.operations - last.operations) as f64 / seconds)
    }
}

/// The most operations per second of dense products on a CUDA device, if its kind is known.
fn peak_operations(device: &Device, arithmetic: Arithmetic) -> Result<Option<f64>> {
    let properties = device::Gpu::of(device)?.properties();
    // For each multiprocessor and clock, from NVIDIA's white papers on the V100, A100 and H100. Cards of
    // other capabilities differ among themselves.
    let [f32, tf32, half] = match properties.compute_capability {
        70 => [128, 128, 1024],
        80 => [128, 1024, 2048],
        90 => [256, 2048, 4096],
        _ => return Ok(None),
    };
    let per_clock = match arithmetic {
        Arithmetic::F32 => f32,
        Arithmetic::Tf32 => tf32,
        Arithmetic::Half(_) => half,
    };
    // An H100's tensor cores are rated at a lower clock than its highest: 1,830 MHz of 1,980 in the SXM form.
    let is_derated = properties.compute_capability == 90 && !matches!(arithmetic, Arithmetic::F32);
    let clock_hz = properties.clock_hz * if is_derated { 1830. / 1980. } else { 1. };
    Ok(Some((per_clock * properties.multiprocessors) as f64 * clock_hz))
}
