//! Computing in half precision.
//!
//! Few processors compute in 16 bits, so the values stay in f32 tensors and are *rounded*: each of
//! this crate's layers rounds its operands, its result and their gradients. A model needs no casts,
//! and what it does with Candle's own ops runs in f32. Losses do too.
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

use candle_core::{DType, Result, Tensor};

use crate::context::{BACKEND, scoped, with_backend};
pub use crate::kernels::rounding::{Half, Rounding};
use crate::kernels::simd::Real;
use crate::{graph, op};

/// How layers compute in half precision.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(hidden)]
pub struct Precision {
    /// Of operands, results and gradients.
    pub rounding: Rounding,
    /// Whether matrix products and convolutions round their running sums too, after every 16 terms.
    pub half_partials: bool,
}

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
    scoped(&SIZES, GradientSizes::default(), || (set(precision, f), SIZES.get()))
}

/// Runs `f` in f32, for a part of a model that half precision would harm.
pub fn full<R>(f: impl FnOnce() -> R) -> R {
    set(None, f)
}

pub(crate) fn set<R>(precision: Option<Precision>, f: impl FnOnce() -> R) -> R {
    with_backend(|backend| &mut backend.precision, precision, f)
}

pub(crate) fn current() -> Option<Precision> {
    BACKEND.get().precision
}

/// The precision of the next op on `T`, with a random stream of its own.
pub(crate) fn draw<T: Real>() -> Option<Precision> {
    let mut backend = BACKEND.get();
    let own = backend.precision.filter(|_| T::DTYPE == DType::F32)?;
    backend.precision = Some(Precision { rounding: own.rounding.forked(0), ..own });
    BACKEND.set(backend);
    Some(own)
}

impl Half {
    /// Candle's name for it.
    pub fn dtype(self) -> DType {
        if self == Self::F16 { DType::F16 } else { DType::BF16 }
    }
}

impl Precision {
    /// With a random stream for the task at `position`, apart from those that an op forks.
    pub(crate) fn for_task(self, position: usize) -> Self {
        Self { rounding: self.rounding.forked((1 << 40) + position as u64), ..self }
    }

    pub(crate) fn round_output<T: Real>(self, values: &mut [T]) {
        self.rounding.forked(1).apply(bytemuck::cast_slice_mut(values));
    }

    pub(crate) fn round_gradient<T: Real>(self, values: &mut [T]) {
        let large = self.rounding.forked(2).apply(bytemuck::cast_slice_mut(values)) as u64;
        SIZES.set(SIZES.get() + GradientSizes { total: values.len() as u64, large });
    }

    /// An f32 operand in this precision, with a gradient that is rounded too.
    pub(crate) fn operand(self, x: &Tensor) -> Result<Tensor> {
        if !op::is_tuned(x.device()) {
            return graph::operand(x).to_dtype(self.rounding.format.dtype())?.to_dtype(DType::F32);
        }
        if graph::is_rounded(x) { Ok(x.clone()) } else { graph::relay(x) }
    }
}
