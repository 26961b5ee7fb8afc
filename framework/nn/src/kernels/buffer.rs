//! Output and scratch memory for kernels.
#![allow(unsafe_code)]

use super::simd::Real;

const CACHE_LINE: usize = 64;

/// A vector for a kernel to fill. Zeroing it first would cost as much as most kernels do.
///
/// Debug builds fill it with NaN, so that tests catch an element that a kernel leaves unwritten.
#[allow(clippy::uninit_vec)]
pub(crate) fn unfilled<T: Real>(len: usize) -> Vec<T> {
    if cfg!(debug_assertions) {
        return vec![T::nan(); len];
    }
    let mut values = Vec::with_capacity(len);
    crate::process::prefer_huge_pages(values.spare_capacity_mut());
    // SAFETY: the capacity is there, `T` is a plain float, and callers write before they read.
    unsafe { values.set_len(len) };
    values
}

/// Unfilled memory that starts on a cache line.
pub(crate) struct Aligned<T>(Vec<T>);

impl<T: Real> Aligned<T> {
    pub fn new(len: usize) -> Self {
        Self(unfilled(len + CACHE_LINE / size_of::<T>()))
    }

    fn skip(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>()
    }

    pub fn as_slice(&self) -> &[T] {
        &self.0[self.skip()..]
    }

    pub fn as_mut_slice(&mut self) -> &mut [T] {
        let skip = self.skip();
        &mut self.0[skip..]
    }
}

/// Asks for the cache lines of `len` elements from `first` on. Any address will do.
#[inline(always)]
pub(crate) fn prefetch<T>(first: *const T, len: usize) {
    for offset in (0..len * size_of::<T>()).step_by(CACHE_LINE) {
        let line = first.cast::<i8>().wrapping_add(offset);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults, and every x86-64 has it.
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line);
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}
