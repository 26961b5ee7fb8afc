//! The sets of vector instructions that kernels are compiled for.

use std::sync::LazyLock;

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

    pub fn best() -> Self {
        static BEST: LazyLock<Isa> =
            LazyLock::new(|| Isa::available().pop().unwrap_or(Isa::Portable));
        *BEST
    }
}
