//! The instructions that multiply pairs of bf16 and add both products to an f32: AVX512-BF16, and Arm's BF16.
//!
//! Both take a subnormal number as zero. The first term of a pair is in the low half of its word.

use bytemuck::{cast, cast_slice};
use half::bf16;

use super::arithmetic::{Arithmetic, load_from};
use crate::backend::cpu::Simd;
use crate::backend::cpu::element::{Element, Values};
use crate::backend::cpu::simd::{MAX_LANES, Real, Vector};
use crate::runtime::Isa;
use crate::runtime::context::Context;

/// Those that go with this thread's instruction set.
pub(super) enum Instructions {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    Native(Pairs<native::Bf16>),
    #[cfg(test)]
    Portable(Pairs<Portable>),
}

impl Instructions {
    pub fn current() -> Option<Self> {
        match Context::isa() {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(s) => native::Bf16::detect(s).map(Pairs).map(Self::Native),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(s) => native::Bf16::detect(s).map(Pairs).map(Self::Native),
            #[cfg(test)]
            Isa::PortableWide => Some(Self::Portable(Pairs(Portable))),
            _ => None,
        }
    }
}

type Register<I> = Vector<f32, <I as Dot>::Simd>;

/// What a processor has for pairs. One without conversions of its own makes them with integer arithmetic.
pub(super) trait Dot: Copy + Send + Sync {
    type Simd: Simd;

    fn simd(self) -> Self::Simd;

    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn dot(self, a: Register<Self>, b: Register<Self>, sum: Register<Self>) -> Register<Self>;

    /// Pairs of the same lane of both.
    #[inline(always)]
    fn interleave(self, first: Register<Self>, second: Register<Self>) -> Register<Self> {
        let s = self.simd();
        let low = s.wrapping_dyn_shr_u32s(first.rounded_to_bf16().to_bits(), s.splat_u32s(16));
        Vector::from_bits(s, s.or_u32s(low, second.rounded_to_bf16().to_bits()))
    }

    /// Pairs of neighbouring lanes: those of `front`, and then those of `back`.
    #[inline(always)]
    fn concatenate(self, front: Register<Self>, back: Register<Self>) -> Register<Self> {
        let mut terms = [bf16::ZERO; 2 * MAX_LANES];
        let both = [front.1, back.1];
        for (term, &wide) in terms.iter_mut().zip(cast_slice(&both)) {
            *term = bf16::nearest(wide);
        }
        from_pairs(self.simd(), &terms)
    }
}

/// The vector of the first of these `terms`.
#[inline(always)]
fn from_pairs<T: Real, S: Simd>(s: S, terms: &[impl Element]) -> Vector<T, S> {
    let bytes = &cast_slice(terms)[..size_of::<T::Lanes<S>>()];
    Vector(s, bytemuck::pod_read_unaligned(bytes))
}

/// Two terms in a word. It is used only where `T` is f32, which the casts rely on.
#[derive(Clone, Copy)]
pub(super) struct Pairs<I>(I);

#[inline(always)]
fn retype<T: Real, U: Real, S: Simd>(vector: Vector<T, S>) -> Vector<U, S> {
    Vector(vector.0, cast(vector.1))
}

impl<I: Dot> Arithmetic for Pairs<I> {
    type Simd = I::Simd;

    const TERMS: usize = 2;

    #[inline(always)]
    fn simd(self) -> I::Simd {
        self.0.simd()
    }

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.0.vectorize(kernel)
    }

    #[inline(always)]
    fn is_exact(self) -> bool {
        false
    }

    #[inline(always)]
    fn interleave<T: Real>(
        self,
        first: Vector<T, I::Simd>,
        second: Vector<T, I::Simd>,
    ) -> Vector<T, I::Simd> {
        retype(self.0.interleave(retype(first), retype(second)))
    }

    #[inline(always)]
    fn words<T: Real>(self, line: &[impl Element<Sum = T>], first: usize) -> Vector<T, I::Simd> {
        let (s, lanes) = (self.simd(), Register::<I>::LANES);
        let Some(whole) = line.get(2 * first..2 * (first + lanes)) else {
            let [front, back] =
                [load_from(s, line, 2 * first), load_from(s, line, 2 * first + lanes)];
            return retype(self.0.concatenate(retype(front), retype(back)));
        };
        match Element::values(whole) {
            Values::Narrow(terms) => from_pairs(s, terms),
            Values::Wide(terms) => {
                let [front, back] = [load_from(s, terms, 0), load_from(s, terms, lanes)];
                retype(self.0.concatenate(retype(front), retype(back)))
            }
        }
    }

    #[inline(always)]
    fn add_products<T: Real>(
        self,
        a: Vector<T, I::Simd>,
        b: Vector<T, I::Simd>,
        sum: Vector<T, I::Simd>,
    ) -> Vector<T, I::Simd> {
        retype(self.0.dot(retype(a), retype(b), retype(sum)))
    }
}

#[cfg(target_arch = "x86_64")]
mod native {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use bytemuck::cast;
    use pulp::x86::V4;

    use super::{Dot, Register, Vector};

    /// Proof that the processor has AVX512-BF16.
    #[derive(Clone, Copy)]
    pub(in crate::backend::cpu::gemm) struct Bf16(V4);

    impl Bf16 {
        pub fn detect(s: V4) -> Option<Self> {
            is_x86_feature_detected!("avx512bf16").then_some(Self(s))
        }
    }

    impl Dot for Bf16 {
        type Simd = V4;

        #[inline(always)]
        fn simd(self) -> V4 {
            self.0
        }

        #[inline(always)]
        fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
            #[target_feature(
                enable = "avx512bf16,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt"
            )]
            fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
            // SAFETY: `detect` has found the first of these features, and `V4` stands for the others.
            unsafe { compiled(kernel) }
        }

        #[inline(always)]
        fn dot(self, a: Register<Self>, b: Register<Self>, sum: Register<Self>) -> Register<Self> {
            // SAFETY: the processor has the instruction, and any 64 bytes are a vector of bf16.
            let sum = unsafe {
                let pairs = transmute::<pulp::f32x16, __m512bh>;
                _mm512_dpbf16_ps(cast(sum.1), pairs(a.1), pairs(b.1))
            };
            Vector(self.0, cast(sum))
        }

        #[inline(always)]
        fn interleave(self, first: Register<Self>, second: Register<Self>) -> Register<Self> {
            const ORDER: [u16; 32] = [
                0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11,
                27, 12, 28, 13, 29, 14, 30, 15, 31,
            ];
            let halves = self.concatenate(first, second);
            Vector(
                self.0,
                cast(self.0.avx512bw._mm512_permutexvar_epi16(cast(ORDER), cast(halves.1))),
            )
        }

        #[inline(always)]
        fn concatenate(self, front: Register<Self>, back: Register<Self>) -> Register<Self> {
            // SAFETY: the processor has the instruction, and any 64 bytes are a vector of f32.
            let pairs = unsafe {
                transmute::<__m512bh, pulp::f32x16>(_mm512_cvtne2ps_pbh(
                    cast(back.1),
                    cast(front.1),
                ))
            };
            Vector(self.0, pairs)
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod native {
    use std::arch::aarch64::float32x4_t;

    use bytemuck::cast;
    use pulp::aarch64::Neon;

    use super::{Dot, Register, Vector};

    /// Proof that the processor has BF16.
    #[derive(Clone, Copy)]
    pub(in crate::backend::cpu::gemm) struct Bf16(Neon);

    impl Bf16 {
        pub fn detect(s: Neon) -> Option<Self> {
            std::arch::is_aarch64_feature_detected!("bf16").then_some(Self(s))
        }
    }

    /// Stable Rust has no intrinsic for it.
    #[inline]
    #[target_feature(enable = "bf16")]
    fn bfdot(mut sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
        // SAFETY: it touches only these registers.
        unsafe {
            std::arch::asm!(
                "bfdot {sum:v}.4s, {a:v}.8h, {b:v}.8h",
                sum = inout(vreg) sum,
                a = in(vreg) a,
                b = in(vreg) b,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sum
    }

    impl Dot for Bf16 {
        type Simd = Neon;

        #[inline(always)]
        fn simd(self) -> Neon {
            self.0
        }

        #[inline(always)]
        fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
            #[target_feature(enable = "bf16")]
            fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
            // SAFETY: `detect` has found the feature.
            unsafe { compiled(kernel) }
        }

        #[inline(always)]
        fn dot(self, a: Register<Self>, b: Register<Self>, sum: Register<Self>) -> Register<Self> {
            // SAFETY: `detect` has found the feature.
            Vector(self.0, cast(unsafe { bfdot(cast(sum.1), cast(a.1), cast(b.1)) }))
        }
    }
}

/// The instruction in plain Rust, which tests the rest of a paired product on any machine.
#[cfg(test)]
#[derive(Clone, Copy)]
pub(super) struct Portable;

#[cfg(test)]
impl Dot for Portable {
    type Simd = pulp::Scalar512b;

    fn simd(self) -> Self::Simd {
        pulp::Scalar512b
    }

    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    fn dot(self, a: Register<Self>, b: Register<Self>, sum: Register<Self>) -> Register<Self> {
        let [a, b]: [[[bf16; 2]; MAX_LANES]; 2] = [cast(a.1), cast(b.1)];
        let mut sums: [f32; MAX_LANES] = cast(sum.1);
        for (sum, (a, b)) in sums.iter_mut().zip(a.iter().zip(b)) {
            *sum = *sum + a[1].widen() * b[1].widen() + a[0].widen() * b[0].widen();
        }
        Vector(sum.0, cast(sums))
    }
}
