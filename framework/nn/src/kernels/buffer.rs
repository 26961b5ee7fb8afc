//! Output and scratch memory for kernels.
#![allow(unsafe_code)]

use super::simd::Real;

/// A vector for a kernel to fill. Zeroing it first would cost as much as most kernels do.
///
/// Debug builds fill it with NaN, so that tests catch an element that a kernel leaves unwritten.
#[allow(clippy::uninit_vec)]
pub(crate) fn unfilled<T: Real>(len: usize) -> Vec<T> {
    if cfg!(debug_assertions) {
        return vec![T::nan(); len];
    }
    let mut values = Vec::with_capacity(len);
    // SAFETY: the capacity is there, `T` is a plain float, and callers write before they read.
    unsafe { values.set_len(len) };
    values
}

/// Unfilled memory that starts on a cache line.
pub(crate) struct Aligned<T>(Vec<T>);

impl<T: Real> Aligned<T> {
    const CACHE_LINE: usize = 64;

    pub fn new(len: usize) -> Self {
        Self(unfilled(len + Self::CACHE_LINE / size_of::<T>()))
    }

    pub fn as_mut_slice(&mut self) -> &mut [T] {
        let skip = self.0.as_ptr().addr().wrapping_neg() % Self::CACHE_LINE / size_of::<T>();
        &mut self.0[skip..]
    }
}
