//! Copying what a checkpoint holds, so that training can change the originals while it is written.

use candle_core::{Device, Tensor};
use safetensors::View;

use crate::Result;
use crate::checkpoint::writer::{Changes, Writer};
use crate::nn::internal::copy;
use crate::nn::memory;
use crate::tensors::Tensors;

/// Gives the `changes` one copy of their tensors on the CPU. Returns false, and leaves them as they are, if the memory cannot
/// be spared even when the `writer` has let go of earlier copies. This many `rivals` on the machine make such a copy at once.
pub(super) fn copy_tensors(
    changes: &mut Changes,
    writer: &mut Writer,
    rivals: usize,
) -> Result<bool> {
    let mut all: Tensors =
        changes.tensors_mut().map(|(name, one)| (name.clone(), one.clone())).collect();
    let bytes = rivals * all.values().map(|tensor| tensor.data_len()).sum::<usize>();
    writer.make_room()?;
    if !memory::can_spare(bytes) {
        writer.wait()?;
        if !memory::can_spare(bytes) {
            return Ok(false);
        }
    }
    for tensor in all.values_mut() {
        *tensor = copy_on_cpu(&tensor.detach())?;
    }
    for (name, tensor) in changes.tensors_mut() {
        *tensor = all[name].clone();
    }
    Ok(true)
}

fn copy_on_cpu(tensor: &Tensor) -> candle_core::Result<Tensor> {
    match tensor.device() {
        Device::Cpu => copy(tensor),
        _ => tensor.to_device(&Device::Cpu),
    }
}
