//! Copying what a checkpoint holds, so that training can change the originals while it is written.

use candle_core::{Device, Tensor};
use safetensors::View;

use crate::Result;
use crate::checkpoint::writer::{NewFile, Writer};
use crate::nn::memory;
use crate::tensors::Tensors;

/// Gives the `files`, which are of one state of the run, one copy of their tensors on the CPU. Returns false, and leaves
/// them as they are, if the memory cannot be spared even when the `writer` has let go of earlier copies.
pub(super) fn copy_tensors(files: &mut [NewFile], writer: &mut Writer) -> Result<bool> {
    let mut all: Tensors = files.iter().flat_map(|file| file.tensors.clone()).collect();
    let bytes = all.values().map(|tensor| tensor.data_len()).sum();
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
    for (name, tensor) in files.iter_mut().flat_map(|file| &mut file.tensors) {
        *tensor = all[name].clone();
    }
    Ok(true)
}

fn copy_on_cpu(tensor: &Tensor) -> candle_core::Result<Tensor> {
    match tensor.device() {
        Device::Cpu => tensor.force_contiguous(),
        _ => tensor.to_device(&Device::Cpu),
    }
}
