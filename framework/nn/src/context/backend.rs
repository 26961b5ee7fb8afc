//! Which implementation of the layers a thread uses.

use std::cell::Cell;
use std::sync::LazyLock;

use candle_core::Device;

use crate::rounding::Precision;

/// Which implementation layers use. Pool threads inherit it from whoever gives them work.
#[derive(Clone, Copy, Default)]
pub(crate) struct Backend {
    /// `None` is the best that this processor has.
    pub isa: Option<Isa>,
    /// Whether layers are composed of Candle's ops on the CPU too.
    pub composed: bool,
    /// `None` is full precision.
    pub precision: Option<Precision>,
    /// Whether, in that precision, layers on CUDA hand each other 16 bits instead of f32.
    pub has_half_activations: bool,
    /// Whether someone will ask a GPU for the bad labels and ids that it has found, so that layers need not.
    pub defers_faults: bool,
    /// In bytes, for one matrix product or convolution.
    pub scratch_limit: Option<usize>,
}

thread_local! {
    pub(crate) static BACKEND: Cell<Backend> = Cell::default();
}

/// Whether layers on `device` run this crate's kernels, and not compositions of Candle's ops.
pub(crate) fn is_tuned(device: &Device) -> bool {
    device.is_cpu() && !BACKEND.get().composed
}

/// Runs `f` with one `field` of the backend set to `value`, and restores that field afterwards, on
/// a panic too. What `f` changes in the other fields stays.
pub(crate) fn with_backend<T: Copy, R>(
    field: fn(&mut Backend) -> &mut T,
    value: T,
    f: impl FnOnce() -> R,
) -> R {
    struct Restore<T: Copy> {
        field: fn(&mut Backend) -> &mut T,
        previous: T,
    }
    impl<T: Copy> Drop for Restore<T> {
        fn drop(&mut self) {
            replace_field(self.field, self.previous);
        }
    }
    let previous = replace_field(field, value);
    let _restore = Restore { field, previous };
    f()
}

fn replace_field<T>(field: fn(&mut Backend) -> &mut T, value: T) -> T {
    let mut backend = BACKEND.get();
    let previous = std::mem::replace(field(&mut backend), value);
    BACKEND.set(backend);
    previous
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    Portable,
    /// Sixteen lanes in plain Rust: the shapes of AVX-512 on any test machine.
    #[cfg(test)]
    PortableWide,
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
}

impl Isa {
    /// From the slowest to the fastest.
    pub fn available() -> Vec<Self> {
        let candidates = [
            #[cfg(test)]
            Some(Self::PortableWide),
            Some(Self::Portable),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V3::try_new().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            pulp::x86::V4::try_new().map(Self::Avx512),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Self::Neon),
        ];
        candidates.into_iter().flatten().collect()
    }

    pub fn current() -> Self {
        static BEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::available().pop().unwrap_or(Isa::Portable));
        BACKEND.get().isa.unwrap_or_else(|| *BEST)
    }
}
