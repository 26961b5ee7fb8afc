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

    /// The nearest one, and the even one of two.
    fn nearest(sum: Self::Sum) -> Self;

    fn values(slice: &[Self]) -> Values<'_, Self::Sum>;

    /// The same slice, if it needs no widening.
    #[inline(always)]
    fn as_sums(slice: &[Self]) -> Option<&[Self::Sum]> {
        match Self::values(slice) {
            Values::Wide(sums) => Some(sums),
            Values::Narrow(_) => None,
        }
    }
}

/// A slice of either type that is summed in `T`, for code that is too large to compile for each.
#[derive(Clone, Copy)]
pub(crate) enum Values<'a, T: Real> {
    Wide(&'a [T]),
    Narrow(&'a [T::Narrow]),
}

/// Evaluates the body with `$slice` bound to whichever slice the values are.
macro_rules! with_values {
    ($values:expr, |$slice:ident| $body:expr) => {
        match $values {
            $crate::backend::cpu::element::Values::Wide($slice) => $body,
            $crate::backend::cpu::element::Values::Narrow($slice) => $body,
        }
    };
}

pub(super) use with_values;

impl<T: Real> Element for T {
    type Sum = Self;

    #[inline(always)]
    fn widen(self) -> Self {
        self
    }

    #[inline(always)]
    fn nearest(sum: Self) -> Self {
        sum
    }

    #[inline(always)]
    fn values(slice: &[Self]) -> Values<'_, Self> {
        Values::Wide(slice)
    }
}

// The conversions of `half` have branches, which would keep a loop from being vectorised.
impl Element for bf16 {
    type Sum = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn nearest(sum: f32) -> Self {
        let bits = if sum.is_nan() { f32::NAN } else { sum }.to_bits();
        Self::from_bits((bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }

    #[inline(always)]
    fn values(slice: &[Self]) -> Values<'_, f32> {
        Values::Narrow(slice)
    }
}
