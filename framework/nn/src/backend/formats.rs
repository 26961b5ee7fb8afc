//! Tensors that hold a frozen matrix in 16 bits, or quantized.
//!
//! A quantized matrix is a u8 tensor of (rows, blocks in a row, bytes of a block). The last size tells
//! its format, so it can be shared, tied and moved to a device like any other tensor.

use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, Tensor, bail};

use super::cpu::frozen::{BLOCK_LEN, FrozenMatrix, FrozenValues, Q4_BYTES, Q8_BYTES};
use super::cuda;

pub(crate) fn is_quantized(tensor: &Tensor) -> bool {
    quantized_shape(tensor.dtype(), tensor.dims()).is_some()
}

/// The shape of the numbers in a tensor of this type and these `dims`, if that is quantized.
pub fn quantized_shape(dtype: DType, dims: &[usize]) -> Option<Shape> {
    match (dtype, dims) {
        (DType::U8, &[rows, blocks, Q4_BYTES | Q8_BYTES]) => {
            Some((rows, blocks * BLOCK_LEN).into())
        }
        _ => None,
    }
}

/// The shape of the numbers that `tensor` stands for.
pub fn shape_of(tensor: &Tensor) -> Shape {
    quantized_shape(tensor.dtype(), tensor.dims()).unwrap_or_else(|| tensor.shape().clone())
}

/// A CPU `matrix` in `format`, if its rows are whole blocks.
pub(crate) fn quantize(matrix: &Tensor, format: GgmlDType) -> Result<Option<Tensor>> {
    // Candle quantizes from f32, of which this bounds the copy.
    const ROWS_AT_A_TIME: usize = 1024;
    let (rows, cols) = matrix.dims2()?;
    if !cols.is_multiple_of(BLOCK_LEN) {
        return Ok(None);
    }
    let shape = Shape::from((rows, cols / BLOCK_LEN, format.type_size()));
    let mut bytes = Vec::with_capacity(shape.elem_count());
    for first in (0..rows).step_by(ROWS_AT_A_TIME) {
        // Candle's quantizer reads a tensor's storage from the start, whatever its layout.
        let part = matrix.narrow(0, first, ROWS_AT_A_TIME.min(rows - first))?.force_contiguous()?;
        bytes.extend_from_slice(&QTensor::quantize(&part, format)?.data()?);
    }
    Tensor::from_vec(bytes, shape, &Device::Cpu).map(Some)
}

/// Lends `f` the matrix in a contiguous CPU tensor.
pub(crate) fn with_matrix<R>(tensor: &Tensor, f: impl FnOnce(FrozenMatrix) -> R) -> Result<R> {
    let (rows, cols) = shape_of(tensor).dims2()?;
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cpu(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets())
    else {
        bail!("a frozen weight of {:?} must be contiguous and on the CPU", tensor.dtype())
    };
    let values = match (storage, tensor.dims()) {
        (CpuStorage::BF16(all), _) => FrozenValues::Bf16(&all[start..end]),
        (CpuStorage::F16(all), _) => FrozenValues::F16(&all[start..end]),
        (CpuStorage::U8(all), [_, _, Q8_BYTES]) => FrozenValues::Q8(&all[start..end]),
        (CpuStorage::U8(all), [_, _, Q4_BYTES]) => FrozenValues::Q4(&all[start..end]),
        _ => bail!("a weight of {:?} is neither in 16 bits nor quantized", tensor.dtype()),
    };
    Ok(f(FrozenMatrix { values, rows, cols }))
}

/// The numbers that a frozen `tensor` stands for, in `dtype` and on its device.
pub fn values_of(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    let has_kernels = cuda::has_kernels(tensor.device()) && dtype != DType::F64;
    match (is_quantized(tensor), has_kernels) {
        (false, true) => cuda::copy::dense(tensor, dtype),
        (false, false) => tensor.to_dtype(dtype),
        (true, true) => cuda::copy::dequantize(tensor, dtype),
        (true, false) => {
            let on_host = tensor.to_device(&Device::Cpu)?;
            let values = with_matrix(&on_host, |matrix| matrix.widen(0..matrix.rows))?;
            let values = Tensor::from_vec(values, shape_of(tensor), &Device::Cpu)?;
            values.to_dtype(dtype)?.to_device(tensor.device())
        }
    }
}
