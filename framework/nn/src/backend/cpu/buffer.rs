//! Output and scratch memory for kernels.

#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use num_traits::Float;

use super::element::Element;
use super::simd::Real;
use crate::runtime::{memory, parallel, process};

const CACHE_LINE: usize = 64;

/// No system that we run on has smaller pages.
const PAGE_BYTES: usize = 4096;

/// What a write to a page that is not in the cache costs, in elementwise operations.
const PAGE_WRITE_COST: usize = 128;

/// A vector of arbitrary values, for a kernel to overwrite. Zeroing it makes an update of the `cnn` or the
/// `vit` 8% slower. To read an element first gives a wrong result, but is not undefined behaviour.
///
/// Debug builds fill it with NaN, so that tests catch an element that a kernel leaves unwritten.
pub(crate) fn unfilled<T: Element>(len: usize) -> Vec<T> {
    let bytes = len.saturating_mul(size_of::<T>());
    // Kernels return no errors. Unlike a failed allocation, a panic comes back from the Trainer as one.
    assert!(
        memory::fits(bytes),
        "{}",
        memory::refusal(format_args!("a tensor of {len} elements"), bytes)
    );
    let mut values = Vec::with_capacity(len);
    let memory = &mut values.spare_capacity_mut()[..len];
    process::prefer_huge_pages(memory);
    initialise_arbitrarily(memory);
    // SAFETY: the capacity is there, its bytes are initialised, and any bytes are a valid `Pod`.
    unsafe { values.set_len(len) };
    if cfg!(debug_assertions) {
        values.fill(T::nearest(Float::nan()));
    }
    values
}

/// Initialises `memory` to values that no one may rely on, with one write to each page.
///
/// Inline assembly may stand for any Rust code whose effect it has on the machine. The block here
/// stands for a loop that writes some byte to each address: it "chooses" the bytes that are there
/// already, and so needs no instruction. That holds only if those bytes stay as they are until they
/// are overwritten, which [`write_to_each_page`] ensures.
fn initialise_arbitrarily<T: Element>(memory: &mut [MaybeUninit<T>]) {
    let page_len = PAGE_BYTES / size_of::<T>();
    let pages = memory.len().div_ceil(page_len);
    let chunk = parallel::items_per_task(pages, PAGE_WRITE_COST) * page_len;
    // A large buffer may be newly mapped, and then its page faults should be shared out too.
    parallel::for_each_part(memory.chunks_mut(chunk), write_to_each_page);
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    // SAFETY: the block runs no instruction, and the writes that it stands for stay within `memory`,
    // which is borrowed exclusively. It must not be declared `nomem`, `readonly` or `pure`.
    unsafe {
        std::arch::asm!(
            "/* writes {bytes} bytes at {first} */",
            first = in(reg) memory.as_mut_ptr(),
            bytes = in(reg) size_of_val(memory),
            options(nostack, preserves_flags),
        );
    }
    // Where inline assembly may be missing, real writes take its place.
    #[cfg(not(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri))))]
    memory.fill(MaybeUninit::new(T::zero()));
}

/// An allocator may have offered a free page back to the system, as jemalloc does with `MADV_FREE`.
/// Such a page can turn to zeros between two reads, until it is written to.
fn write_to_each_page<T: Element>(memory: &mut [MaybeUninit<T>]) {
    // Writes exactly a page apart would all compete for the same few sets of the cache.
    let stride = (PAGE_BYTES - CACHE_LINE) / size_of::<T>();
    for chunk in memory.chunks_mut(stride) {
        chunk[0].write(T::zero());
    }
    // The chunks need not start where pages do, so the last one may reach into another page.
    if let Some(last) = memory.last_mut() {
        last.write(T::zero());
    }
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
