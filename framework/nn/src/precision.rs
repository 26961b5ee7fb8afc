//! Computing in half precision.
//!
//! Few processors compute in 16 bits, so on the CPU the values stay in f32 tensors and are *rounded*:
//! each of this crate's layers rounds its operands, its result and their gradients. A model needs no
//! casts, and what it does with Candle's own ops runs in f32. Losses do too.
//!
//! On CUDA, products, convolutions and attention take their operands in 16 bits and sum in f32. Their
//! results are f32, or 16 bits [on request](with_half_activations).
//!
//! ```
//! use candle_lightning_nn::precision::{self, Half, Precision, Rounding};
//! use candle_lightning_nn::{candle::*, ops};
//!
//! let half = Precision { rounding: Rounding { format: Half::F16, key: None }, half_partials: false };
//! let x = Tensor::new(&[2049f32, 7e4], &Device::Cpu)?;
//! let (y, _) = precision::with(Some(half), || ops::relu(&x));
//! assert_eq!(y?.to_vec1::<f32>()?, [2048., f32::INFINITY]);
//! # Ok::<(), Error>(())
//! ```

use std::cell::Cell;

use candle_core::{DType, Tensor, WithDType};

use crate::context::{BACKEND, scoped, with_backend};
pub use crate::rounding::{Half, Precision, Rounding};

/// How many elements of gradients were rounded, and how many of them came near to overflowing f16.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[doc(hidden)]
pub struct GradientSizes {
    /// All of them.
    pub total: u64,
    /// Those above 8,188.
    pub large: u64,
}

impl std::ops::Add for GradientSizes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { total: self.total + other.total, large: self.large + other.large }
    }
}

thread_local! {
    static SIZES: Cell<GradientSizes> = Cell::default();
}

/// Runs `f` in this precision, or in f32, and also returns what its backward passes saw.
pub fn with<R>(precision: Option<Precision>, f: impl FnOnce() -> R) -> (R, GradientSizes) {
    scoped(&SIZES, GradientSizes::default(), || {
        let result = set(precision, f);
        (result, SIZES.get())
    })
}

/// Runs `f` in f32, for a part of a model that half precision would harm.
pub fn full<R>(f: impl FnOnce() -> R) -> R {
    set(None, f)
}

/// Runs `f` with products and embeddings on CUDA giving their results in the current precision, if
/// `is_wanted`. Other layers keep the type of their input, and losses are f32.
#[doc(hidden)]
pub fn with_half_activations<R>(is_wanted: bool, f: impl FnOnce() -> R) -> R {
    with_backend(|backend| &mut backend.has_half_activations, is_wanted, f)
}

/// The type of a loss, or of any other scalar, that is made of `x`.
pub(crate) fn scalar_dtype(x: &Tensor) -> DType {
    let is_mixed = BACKEND.get().has_half_activations && x.dtype() != DType::F64;
    if is_mixed && x.device().is_cuda() { DType::F32 } else { x.dtype() }
}

/// Runs `f` in this precision, or in f32.
pub(crate) fn set<R>(precision: Option<Precision>, f: impl FnOnce() -> R) -> R {
    with_backend(|backend| &mut backend.precision, precision, f)
}

pub(crate) fn current() -> Option<Precision> {
    BACKEND.get().precision
}

/// The precision of the next op on `T`. Moves this thread's stochastic rounding on, so that each op
/// has random bits of its own.
pub(crate) fn draw<T: WithDType>() -> Option<Precision> {
    if T::DTYPE != DType::F32 {
        return None;
    }
    let mut backend = BACKEND.get();
    let precision = backend.precision?;
    let rounding = precision.rounding.forked(Precision::NEXT_OP_STREAM);
    backend.precision = Some(Precision { rounding, ..precision });
    BACKEND.set(backend);
    Some(precision)
}

/// Adds to the sizes that [`with`] returns.
pub(crate) fn count_gradients(sizes: GradientSizes) {
    SIZES.set(SIZES.get() + sizes);
}
