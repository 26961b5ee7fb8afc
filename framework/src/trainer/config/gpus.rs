//! Finding and opening the GPUs of this process.

use std::sync::OnceLock;

use candle_core::Device;
use candle_core::utils::{cuda_is_available, metal_is_available};

use crate::distributed::Instances;
use crate::error::catch;
use crate::nn::internal::device;
use crate::strategy::Accelerator;
use crate::{Error, Result, ensure_config};

/// The kind of GPU that the program was built for.
pub(super) fn built_for() -> Option<Accelerator> {
    if cuda_is_available() {
        Some(Accelerator::Cuda)
    } else {
        metal_is_available().then_some(Accelerator::Metal)
    }
}

/// How many of that kind this process can use.
pub(super) fn count() -> usize {
    if cuda_is_available() { device::cuda_count() } else { metal().iter().count() }
}

/// A Mac has one GPU at most. Tensors of two handles to it could not be used together.
fn metal() -> &'static Option<Device> {
    static DEVICE: OnceLock<Option<Device>> = OnceLock::new();
    // Candle panics if there is none.
    DEVICE.get_or_init(|| catch(|| Ok(Device::new_metal(0)?)).ok())
}

/// One for each of this process's `replicas`, or fewer if there are not that many or fewer are `wanted`.
pub(super) fn open(
    wanted: Option<usize>,
    replicas: usize,
    instances: &Instances,
) -> Result<Vec<Device>> {
    let available = count();
    let wanted = wanted.unwrap_or(available);
    ensure_config!(
        wanted <= available,
        "trainer.devices is {wanted}, but this process can use only {available}; for replicas that share a GPU, set \
         strategy.replicas instead"
    );
    if let Some(metal) = metal() {
        return Ok(vec![metal.clone()]);
    }
    let used = wanted.min(replicas);
    let open_one = |index| {
        let ordinal = instances.gpu_ordinal(index, used) % available;
        let gpu = device::open_cuda(ordinal)
            .map_err(|error| Error::Config(format!("cannot open GPU {ordinal}: {error}")))?;
        // A run that ended with another error may have left one.
        let _ = device::check_faults(&gpu);
        Ok(gpu)
    };
    (0..used).map(open_one).collect()
}

/// Says what to do about an error that comes of a full GPU, and leaves others as they are.
pub(super) fn explain(error: Error, gpus: &[Device]) -> Error {
    let Some(gpu) = gpus.first() else { return error };
    // Candle passes the drivers' codes on only as text.
    let text = error.to_string();
    if !["CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED"]
        .iter()
        .any(|code| text.contains(code))
    {
        return error;
    }
    let size = device::Gpu::of(gpu)
        .and_then(device::Gpu::memory)
        .map(|memory| format!(" of {} MiB", memory.total >> 20));
    let place = match error {
        Error::Replica { step, .. } => format!(" in {step}"),
        _ => String::new(),
    };
    Error::Training(format!(
        "the GPU's memory{} ran out{place}. Lower data.batch_size and raise strategy.gradient_accumulation by as \
         much, or set trainer.precision=bf16-mixed or strategy.recompute=true; any checkpoint is whole",
        size.unwrap_or_default()
    ))
}
