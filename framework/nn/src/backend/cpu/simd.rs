//! Vectors of f32 or f64 on the instruction set chosen at run time.
//!
//! A kernel is written once, over [`Vector`], inside [`simd!`]. Everything that it calls must be
//! `#[inline(always)]`, or it is compiled without the chosen instructions.

#![allow(unsafe_code)]

use std::ops::{Add, Div, Mul, Neg, Range, Sub};

use bytemuck::Pod;
use candle_core::WithDType;

use super::element::Element;

pub(crate) use pulp::Simd;

/// Evaluates the body with `$s` bound to the current instruction set, compiled for it.
///
/// Given the element type, it does so for f32 only. f64 is for gradient checks, where only matrix
/// products take time, and compiling the rest for it would double the build.
macro_rules! simd {
    ($real:ty, |$s:ident| $body:expr) => {
        if const { size_of::<$real>() == 4 } {
            $crate::backend::cpu::simd!(|$s| $body)
        } else {
            $crate::backend::cpu::compiled_for!(pulp::Scalar, |$s| $body)
        }
    };
    (|$s:ident| $body:expr) => {{
        use $crate::backend::cpu::compiled_for;
        use $crate::runtime::Isa;
        match $crate::runtime::context::Context::isa() {
            Isa::Portable => compiled_for!(pulp::Scalar, |$s| $body),
            #[cfg(test)]
            Isa::PortableWide => compiled_for!(pulp::Scalar512b, |$s| $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(token) => compiled_for!(token, |$s| $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(token) => compiled_for!(token, |$s| $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(token) => compiled_for!(token, |$s| $body),
        }
    }};
}

pub(crate) use simd;

/// Evaluates the body with `$s` bound to `$token`, compiled for that instruction set.
macro_rules! compiled_for {
    ($token:expr, |$s:ident| $body:expr) => {{
        let $s = $token;
        $crate::backend::cpu::vectorize(
            $s,
            #[inline(always)]
            || $body,
        )
    }};
}

pub(crate) use compiled_for;

/// The bound makes the closure a `FnOnce`. Any other kind is called through a shim that is not
/// inlined, and so runs a large kernel without its instructions, twenty times slower.
#[inline(always)]
pub(crate) fn vectorize<S: Simd, R>(s: S, kernel: impl FnOnce() -> R) -> R {
    s.vectorize(kernel)
}

/// Runs the body for each [`Span`] of `0..$len`: whole vectors, then a partial one.
macro_rules! spans {
    ($s:expr, $real:ty, $len:expr, |$at:ident| $body:expr) => {{
        let len = $len;
        let lanes = $crate::backend::cpu::lanes::<$real, _>($s);
        let mut start = 0;
        while start + lanes <= len {
            let $at = $crate::backend::cpu::Span::<$real, _>::new($s, start, lanes);
            $body;
            start += lanes;
        }
        if start < len {
            let $at = $crate::backend::cpu::Span::<$real, _>::new($s, start, len - start);
            $body;
        }
    }};
}

pub(crate) use spans;

/// The most lanes that any vector has.
pub(crate) const MAX_LANES: usize = 16;

/// A type that kernels compute in: f32 or f64. The methods are plumbing for [`Vector`].
pub(crate) trait Real: WithDType + Pod + num_traits::Float + std::fmt::Debug {
    /// The 16-bit type that is summed in this one. f64 has none, and names itself.
    type Narrow: Element<Sum = Self>;
    type Lanes<S: Simd>: Pod;
    type Mask<S: Simd>: Copy;
    const LANE_NUMBERS: [Self; MAX_LANES];

    fn splat<S: Simd>(s: S, value: Self) -> Self::Lanes<S>;
    fn load_partial<S: Simd>(s: S, from: &[Self]) -> Self::Lanes<S>;
    fn store_partial<S: Simd>(s: S, to: &mut [Self], a: Self::Lanes<S>);
    fn add_lanes<S: Simd>(s: S, a: Self::Lanes<S>, b: Self::Lanes<S>) -> Self::Lanes<S>;
    fn sub_lanes<S: Simd>(s: S, a: Self::Lanes<S>, b: Self::Lanes<S>) -> Self::Lanes<S>;
    fn mul_lanes<S: Simd>(s: S, a: Self::Lanes<S>, b: Self::Lanes<S>) -> Self::Lanes<S>;
    fn div_lanes<S: Simd>(s: S, a: Self::Lanes<S>, b: Self::Lanes<S>) -> Self::Lanes<S>;
    fn max_lanes<S: Simd>(s: S, a: Self::Lanes<S>, b: Self::Lanes<S>) -> Self::Lanes<S>;
    fn fma<S: Simd>(s: S, abc: [Self::Lanes<S>; 3]) -> Self::Lanes<S>;
    fn neg_lanes<S: Simd>(s: S, a: Self::Lanes<S>) -> Self::Lanes<S>;
    fn abs_lanes<S: Simd>(s: S, a: Self::Lanes<S>) -> Self::Lanes<S>;
    fn sqrt_lanes<S: Simd>(s: S, a: Self::Lanes<S>) -> Self::Lanes<S>;
    fn less<S: Simd>(s: S, a: Self::Lanes<S>, b: Self::Lanes<S>) -> Self::Mask<S>;
    fn at_most<S: Simd>(s: S, a: Self::Lanes<S>, b: Self::Lanes<S>) -> Self::Mask<S>;
    fn equal<S: Simd>(s: S, a: Self::Lanes<S>, b: Self::Lanes<S>) -> Self::Mask<S>;
    fn select<S: Simd>(s: S, mask: Self::Mask<S>, ab: [Self::Lanes<S>; 2]) -> Self::Lanes<S>;
    fn sum_of<S: Simd>(s: S, a: Self::Lanes<S>) -> Self;
    fn max_of<S: Simd>(s: S, a: Self::Lanes<S>) -> Self;
}

macro_rules! impl_real {
    ($real:ident, $narrow:ty, $lanes:ident, $mask:ident) => {
        pastey::paste! {
            impl Real for $real {
                type Narrow = $narrow;
                type Lanes<S: Simd> = S::$lanes;
                type Mask<S: Simd> = S::$mask;
                const LANE_NUMBERS: [Self; MAX_LANES] =
                    [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

                impl_real!(splat = [<splat_ $lanes>](value: Self) -> S::$lanes);
                impl_real!(load_partial = [<partial_load_ $lanes>](from: &[Self]) -> S::$lanes);
                impl_real!(store_partial = [<partial_store_ $lanes>](to: &mut [Self], a: S::$lanes) -> ());
                impl_real!(add_lanes = [<add_ $lanes>](a: S::$lanes, b: S::$lanes) -> S::$lanes);
                impl_real!(sub_lanes = [<sub_ $lanes>](a: S::$lanes, b: S::$lanes) -> S::$lanes);
                impl_real!(mul_lanes = [<mul_ $lanes>](a: S::$lanes, b: S::$lanes) -> S::$lanes);
                impl_real!(div_lanes = [<div_ $lanes>](a: S::$lanes, b: S::$lanes) -> S::$lanes);
                impl_real!(max_lanes = [<max_ $lanes>](a: S::$lanes, b: S::$lanes) -> S::$lanes);
                impl_real!(sqrt_lanes = [<sqrt_ $lanes>](a: S::$lanes) -> S::$lanes);
                impl_real!(less = [<less_than_ $lanes>](a: S::$lanes, b: S::$lanes) -> S::$mask);
                impl_real!(at_most = [<less_than_or_equal_ $lanes>](a: S::$lanes, b: S::$lanes) -> S::$mask);
                impl_real!(equal = [<equal_ $lanes>](a: S::$lanes, b: S::$lanes) -> S::$mask);
                impl_real!(sum_of = [<reduce_sum_ $lanes>](a: S::$lanes) -> Self);
                impl_real!(max_of = [<reduce_max_ $lanes>](a: S::$lanes) -> Self);

                // pulp's own `neg` and `abs` are not always inlined.
                #[inline(always)]
                fn neg_lanes<S: Simd>(s: S, a: S::$lanes) -> S::$lanes {
                    s.[<xor_ $lanes>](a, Self::splat(s, -0.))
                }

                #[inline(always)]
                fn abs_lanes<S: Simd>(s: S, a: S::$lanes) -> S::$lanes {
                    s.[<and_ $lanes>](a, Self::splat(s, Self::from_bits(!Self::to_bits(-0.))))
                }

                #[inline(always)]
                fn fma<S: Simd>(s: S, [a, b, c]: [S::$lanes; 3]) -> S::$lanes {
                    s.[<mul_add_e_ $lanes>](a, b, c)
                }

                #[inline(always)]
                fn select<S: Simd>(s: S, mask: S::$mask, [a, b]: [S::$lanes; 2]) -> S::$lanes {
                    s.[<select_ $lanes>](mask, a, b)
                }
            }
        }
    };
    ($name:ident = $method:ident($($arg:ident: $type:ty),*) -> $result:ty) => {
        #[inline(always)]
        fn $name<S: Simd>(s: S, $($arg: $type),*) -> $result {
            s.$method($($arg),*)
        }
    };
}

impl_real!(f32, half::bf16, f32s, m32s);

impl_real!(f64, f64, f64s, m64s);

/// How many `T` a vector of `S` holds.
#[inline(always)]
pub(crate) fn lanes<T: Real, S: Simd>(_: S) -> usize {
    Vector::<T, S>::LANES
}

/// One register of `T`.
#[derive(Clone, Copy)]
pub(crate) struct Vector<T: Real, S: Simd>(pub S, pub T::Lanes<S>);

/// The outcome of comparing two vectors, lane by lane.
#[derive(Clone, Copy)]
pub(crate) struct Mask<T: Real, S: Simd>(S, T::Mask<S>);

impl<T: Real, S: Simd> Mask<T, S> {
    #[inline(always)]
    pub fn select(self, yes: Vector<T, S>, no: Vector<T, S>) -> Vector<T, S> {
        Vector(self.0, T::select(self.0, self.1, [yes.1, no.1]))
    }
}

impl<T: Real, S: Simd> Vector<T, S> {
    pub const LANES: usize = size_of::<T::Lanes<S>>() / size_of::<T>();

    #[inline(always)]
    pub fn splat(s: S, value: T) -> Self {
        Self(s, T::splat(s, value))
    }

    #[inline(always)]
    pub fn zero(s: S) -> Self {
        Self::splat(s, T::zero())
    }

    /// `value` in every lane of a vector like this one.
    #[inline(always)]
    pub fn of(self, value: f64) -> Self {
        Self::splat(self.0, T::from_f64(value))
    }

    /// `self * factor + addend`, fused where the processor can.
    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0, T::fma(self.0, [self.1, factor.1, addend.1]))
    }

    /// What comes of a NaN differs between processors.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(self.0, T::max_lanes(self.0, self.1, other.1))
    }

    /// The larger one, or a NaN if either is.
    #[inline(always)]
    pub fn max_or_nan(self, other: Self) -> Self {
        self.le(other).select(other, other.le(self).select(self, self + other))
    }

    #[inline(always)]
    pub fn abs(self) -> Self {
        Self(self.0, T::abs_lanes(self.0, self.1))
    }

    #[inline(always)]
    pub fn sqrt(self) -> Self {
        Self(self.0, T::sqrt_lanes(self.0, self.1))
    }

    #[inline(always)]
    pub fn lt(self, other: Self) -> Mask<T, S> {
        Mask(self.0, T::less(self.0, self.1, other.1))
    }

    #[inline(always)]
    pub fn le(self, other: Self) -> Mask<T, S> {
        Mask(self.0, T::at_most(self.0, self.1, other.1))
    }

    #[inline(always)]
    pub fn eq(self, other: Self) -> Mask<T, S> {
        Mask(self.0, T::equal(self.0, self.1, other.1))
    }

    /// Zero where `gate` is at most zero. A NaN gate lets the value through, as in PyTorch.
    #[inline(always)]
    pub fn where_positive(self, gate: Self) -> Self {
        gate.le(self.of(0.)).select(self.of(0.), self)
    }

    #[inline(always)]
    pub fn sum(self) -> T {
        T::sum_of(self.0, self.1)
    }

    #[inline(always)]
    pub fn largest(self) -> T {
        T::max_of(self.0, self.1)
    }
}

macro_rules! impl_operator {
    ($trait:ident, $method:ident, $lanes:ident) => {
        impl<T: Real, S: Simd> $trait for Vector<T, S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, T::$lanes(self.0, self.1, other.1))
            }
        }

        impl<T: Real, S: Simd> $trait<f64> for Vector<T, S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f64) -> Self {
                self.$method(self.of(other))
            }
        }
    };
}

impl_operator!(Add, add, add_lanes);

impl_operator!(Sub, sub, sub_lanes);

impl_operator!(Mul, mul, mul_lanes);

impl_operator!(Div, div, div_lanes);

impl<T: Real, S: Simd> Neg for Vector<T, S> {
    type Output = Self;

    #[inline(always)]
    fn neg(self) -> Self {
        Self(self.0, T::neg_lanes(self.0, self.1))
    }
}

/// Up to one vector's worth of positions in a slice. Its loads and stores are bounds-checked.
#[derive(Clone, Copy)]
pub(crate) struct Span<T, S> {
    s: S,
    pub start: usize,
    len: usize,
    real: std::marker::PhantomData<T>,
}

impl<T: Real, S: Simd> Span<T, S> {
    #[inline(always)]
    pub fn new(s: S, start: usize, len: usize) -> Self {
        Self { s, start, len, real: std::marker::PhantomData }
    }

    /// The same lanes, `offset` elements further on.
    #[inline(always)]
    pub fn shift(self, offset: usize) -> Self {
        Self { start: self.start + offset, ..self }
    }

    #[inline(always)]
    pub fn zero(self) -> Vector<T, S> {
        Vector::zero(self.s)
    }

    /// Those of its positions that are before `end`.
    #[inline(always)]
    pub fn up_to(self, end: usize) -> Self {
        Self { len: self.len.min(end.saturating_sub(self.start)), ..self }
    }

    /// Its positions, which it checks to lie in a slice of `slice_len`. In a loop over one slice this takes
    /// a single comparison, where indexing takes two and an addition.
    #[inline(always)]
    fn within(self, slice_len: usize) -> Range<usize> {
        let starts = (slice_len + 1).saturating_sub(self.len);
        if self.start >= starts {
            out_of_bounds();
        }
        self.start..self.start + self.len
    }

    /// Widens the elements if they need it. Lanes beyond the span are zero.
    #[inline(always)]
    pub fn load<E: Element<Sum = T>>(self, from: &[E]) -> Vector<T, S> {
        // SAFETY: `within` checks the range.
        let from = unsafe { from.get_unchecked(self.within(from.len())) };
        let Some(from) = E::as_sums(from) else {
            let mut lanes = self.zero();
            let wide: &mut [T] = bytemuck::must_cast_slice_mut(std::slice::from_mut(&mut lanes.1));
            for (lane, element) in wide.iter_mut().zip(from) {
                *lane = element.widen();
            }
            return lanes;
        };
        if self.len == Vector::<T, S>::LANES {
            Vector(self.s, bytemuck::pod_read_unaligned(bytemuck::must_cast_slice(from)))
        } else {
            Vector(self.s, T::load_partial(self.s, from))
        }
    }

    /// [`Self::load`] in one pass over a long slice. The processor's own prefetching stops at each page.
    #[inline(always)]
    pub fn stream<E: Element<Sum = T>>(self, from: &[E]) -> Vector<T, S> {
        const BYTES_AHEAD: usize = 2048;
        let ahead = from.get(self.start + BYTES_AHEAD / size_of::<E>());
        if let Some(ahead) = ahead.filter(|_| Vector::<T, S>::LANES > 1) {
            super::buffer::prefetch(ahead, 1);
        }
        self.load(from)
    }

    /// Asks for these lanes of the row that lies `distance` elements after `row`, wherever that is.
    #[inline(always)]
    pub fn prefetch<E>(self, row: &[E], distance: usize) {
        if Vector::<T, S>::LANES > 1 {
            super::buffer::prefetch(row.as_ptr().wrapping_add(self.start + distance), 1);
        }
    }

    #[inline(always)]
    pub fn store(self, to: &mut [T], value: Vector<T, S>) {
        // SAFETY: `within` checks the range.
        let to = unsafe { to.get_unchecked_mut(self.within(to.len())) };
        if self.len == Vector::<T, S>::LANES {
            to.copy_from_slice(bytemuck::must_cast_slice(std::slice::from_ref(&value.1)));
        } else {
            T::store_partial(self.s, to, value.1);
        }
    }

    #[inline(always)]
    pub fn add_to(self, to: &mut [T], value: Vector<T, S>) {
        self.store(to, self.load(to) + value);
    }

    /// Replaces the lanes beyond the span, so that they drop out of a reduction.
    #[inline(always)]
    pub fn pad(self, value: Vector<T, S>, padding: f64) -> Vector<T, S> {
        if self.len == Vector::<T, S>::LANES {
            return value;
        }
        let numbers = Self::new(self.s, 0, Vector::<T, S>::LANES).load(&T::LANE_NUMBERS);
        numbers.lt(value.of(self.len as f64)).select(value, value.of(padding))
    }
}

#[cold]
#[inline(never)]
fn out_of_bounds() -> ! {
    panic!("a kernel's span lies outside its slice")
}
