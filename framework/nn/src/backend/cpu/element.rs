//! The types that kernels read, apart from the types that they sum in.

use bytemuck::Pod;
use candle_core::WithDType;
use half::bf16;

use super::simd::Real;

/// A float as it is stored.
pub(crate) trait Element: WithDType + Pod {
    /// What it is computed with and summed in.
    type Sum: Real;

    fn widen(self) -> Self::Sum;

    /// The same slice, if it needs no widening.
    fn as_sums(values: &[Self]) -> Option<&[Self::Sum]>;
}

impl<T: Real> Element for T {
    type Sum = Self;

    #[inline(always)]
    fn widen(self) -> Self {
        self
    }

    #[inline(always)]
    fn as_sums(values: &[Self]) -> Option<&[Self]> {
        Some(values)
    }
}

impl Element for bf16 {
    type Sum = f32;

    /// `to_f32` has a branch for NaN, which would keep a loop from being vectorised.
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn as_sums(_: &[Self]) -> Option<&[f32]> {
        None
    }
}
