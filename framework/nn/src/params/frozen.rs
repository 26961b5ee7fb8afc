//! Published weights that are never trained, and so need no f32 and no place in a checkpoint.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*, frozen};
//!
//! let published = [("weight".to_owned(), Tensor::ones((4, 64), DType::F32, &Device::Cpu)?)];
//! let store = nn::ParamStore::new(0).with_pretrained(published.into());
//! let layer = store.build(|vb| frozen::hold(frozen::Format::Q4, || nn::linear_no_bias(64, 4, vb)))?;
//! assert!(store.parameters().is_empty());
//!
//! let x = Tensor::ones((1, 64), DType::F32, &Device::Cpu)?;
//! assert_eq!(x.apply(&layer)?.to_vec2::<f32>()?, [[64.; 4]]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::quantized::GgmlDType;
use candle_core::{DType, Device, Result, Tensor, bail};
use serde::{Deserialize, Serialize};

use super::building::Building;
use crate::backend::formats::{is_quantized, quantize};

pub use crate::backend::formats::{shape_of, values_of};

/// How the frozen weights of linear layers and embeddings are stored. All others are in f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Format {
    /// As they were published.
    #[default]
    Auto,
    /// 32 bits.
    F32,
    /// 16 bits with the range of f32.
    Bf16,
    /// 16 bits with a range up to 65,504.
    F16,
    /// GGML's `Q8_0`, of 8.5 bits. A matrix stays as it was published unless its rows are multiples of 32 long.
    Q8,
    /// GGML's `Q4_0`, of 4.5 bits, on the same condition. Embeddings take `Q8`, since they suffer most.
    Q4,
}

/// Runs `build`, in which each tensor that has published values becomes a constant in `format`.
/// What has none, such as an adapter or a new head, is a parameter as usual.
///
/// The `weight()` of such a layer is in that format too; [`values_of`] gives its numbers.
pub fn hold<R>(format: Format, build: impl FnOnce() -> R) -> R {
    Building::with(|building| &mut building.format, Some(format), build)
}

/// Runs `build` as if it were outside any [`hold`].
pub fn except<R>(build: impl FnOnce() -> R) -> R {
    Building::with(|building| &mut building.format, None, build)
}

impl Format {
    pub(crate) fn for_embedding(self) -> Self {
        if self == Self::Q4 { Self::Q8 } else { self }
    }

    /// The published `matrix` in this format, for a model of `dtype` that will be on `device`.
    pub(crate) fn convert(
        self,
        name: &str,
        matrix: Tensor,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        if is_quantized(&matrix) {
            return Ok(matrix);
        }
        let quantized = match self {
            Self::Q8 | Self::Q4 if device.is_metal() => {
                bail!("quantized weights need the CPU or CUDA; use bf16 or f16 on Metal")
            }
            Self::Q8 => quantize(&matrix, GgmlDType::Q8_0)?,
            Self::Q4 => quantize(&matrix, GgmlDType::Q4_0)?,
            _ => None,
        };
        match (quantized, self, matrix.dtype()) {
            (Some(quantized), ..) => Ok(quantized),
            (_, Self::Bf16, _) => matrix.to_dtype(DType::BF16),
            (_, Self::F16, DType::F16) => Ok(matrix),
            (_, Self::F16, _) => {
                let largest = matrix.abs()?.max_all()?.to_dtype(DType::F32)?.to_scalar::<f32>()?;
                if largest > half::f16::MAX.to_f32() {
                    bail!("{name} has a weight of {largest}, which f16 cannot hold; use bf16")
                }
                matrix.to_dtype(DType::F16)
            }
            (_, Self::F32, _) => matrix.to_dtype(dtype),
            (.., DType::BF16 | DType::F16) => Ok(matrix),
            _ => matrix.to_dtype(dtype),
        }
    }
}
