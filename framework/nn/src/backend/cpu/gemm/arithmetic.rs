//! How a product makes words of its operands, and multiplies those.
//!
//! A *word* is one lane of a vector. It holds one term of a sum, or two neighbouring terms in bf16 where the
//! processor multiplies such pairs at once. All else in a product is the same for both.

use crate::backend::cpu::element::Element;
use crate::backend::cpu::simd::{Real, Span, Vector};
use crate::backend::cpu::{Simd, vectorize};
use crate::runtime::Precision;
use crate::runtime::context::Context;

/// What the terms of a product are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Terms {
    /// The operands as they are.
    Exact,
    /// The operands rounded to bf16, one in a word.
    Rounded,
    /// The same numbers in pairs, if the processor has instructions for those.
    Paired,
}

impl Terms {
    /// Those of this thread's precision.
    pub fn current<T: Real>() -> Self {
        let is_mixed = Context::kernels().precision.is_some_and(Precision::is_native_on_cpu);
        if is_mixed && size_of::<T>() == 4 { Self::Paired } else { Self::Exact }
    }
}

pub(super) trait Arithmetic: Copy + Send + Sync {
    type Simd: Simd;

    /// The terms in a word.
    const TERMS: usize;

    fn simd(self) -> Self::Simd;

    /// Calls `kernel`, compiled for these instructions.
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Whether an element of the type of the sums is a word as it is.
    fn is_exact(self) -> bool;

    /// Words of the same lane of both vectors. With one term in a word, the `second` is ignored.
    fn interleave<T: Real>(self, first: Lanes<T, Self>, second: Lanes<T, Self>) -> Lanes<T, Self>;

    /// Words of the elements of `line`, from the word number `first` on. Zeros follow the end of the line.
    fn words<T: Real>(self, line: &[impl Element<Sum = T>], first: usize) -> Lanes<T, Self>;

    /// `sum` plus the products of the terms in each lane of `a` and `b`.
    fn add_products<T: Real>(
        self,
        a: Lanes<T, Self>,
        b: Lanes<T, Self>,
        sum: Lanes<T, Self>,
    ) -> Lanes<T, Self>;
}

pub(super) type Lanes<T, A> = Vector<T, <A as Arithmetic>::Simd>;

/// A vector of the elements of `line` from `first` on, with zeros beyond its end.
#[inline(always)]
pub(super) fn load_from<T: Real, S: Simd>(
    s: S,
    line: &[impl Element<Sum = T>],
    first: usize,
) -> Vector<T, S> {
    let lanes = Vector::<T, S>::LANES;
    match line.len().saturating_sub(first) {
        left if left >= lanes => Span::new(s, first, lanes).load(line),
        0 => Vector::zero(s),
        left => Span::new(s, first, left).load(line),
    }
}

/// One term in a word.
#[derive(Clone, Copy)]
pub(super) struct Single<S> {
    pub s: S,
    /// Whether terms are rounded to bf16.
    pub rounds: bool,
}

impl<S: Simd> Arithmetic for Single<S> {
    type Simd = S;

    const TERMS: usize = 1;

    #[inline(always)]
    fn simd(self) -> S {
        self.s
    }

    #[inline(always)]
    fn vectorize<R>(self, kernel: impl FnOnce() -> R) -> R {
        vectorize(self.s, kernel)
    }

    #[inline(always)]
    fn is_exact(self) -> bool {
        !self.rounds
    }

    #[inline(always)]
    fn interleave<T: Real>(self, first: Vector<T, S>, _: Vector<T, S>) -> Vector<T, S> {
        if self.rounds { first.rounded_to_bf16() } else { first }
    }

    #[inline(always)]
    fn words<T: Real>(self, line: &[impl Element<Sum = T>], first: usize) -> Vector<T, S> {
        let terms = load_from(self.s, line, first);
        if Element::as_sums(line).is_some() { self.interleave(terms, terms) } else { terms }
    }

    #[inline(always)]
    fn add_products<T: Real>(
        self,
        a: Vector<T, S>,
        b: Vector<T, S>,
        sum: Vector<T, S>,
    ) -> Vector<T, S> {
        a.mul_add(b, sum)
    }
}

/// Evaluates the body with `$unit` bound to the [`Arithmetic`] for these [`Terms`], compiled for it.
macro_rules! arithmetic {
    ($real:ty, $terms:expr, |$unit:ident| $body:expr) => {{
        use $crate::backend::cpu::gemm::arithmetic::{Single, Terms, using};
        use $crate::backend::cpu::gemm::pairs::Instructions;
        let terms: Terms = $terms;
        let rounds = terms != Terms::Exact;
        match (terms == Terms::Paired).then(Instructions::current).flatten() {
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            Some(Instructions::Native($unit)) if const { size_of::<$real>() == 4 } => {
                using!($unit, $body)
            }
            #[cfg(test)]
            Some(Instructions::Portable($unit)) if const { size_of::<$real>() == 4 } => {
                using!($unit, $body)
            }
            _ => $crate::backend::cpu::simd!(|s| {
                let $unit = Single { s, rounds };
                $body
            }),
        }
    }};
}

/// Evaluates the body, compiled for the instructions of this [`Arithmetic`].
macro_rules! using {
    ($unit:expr, $body:expr) => {
        $crate::backend::cpu::gemm::arithmetic::Arithmetic::vectorize(
            $unit,
            #[inline(always)]
            || $body,
        )
    };
}

pub(super) use {arithmetic, using};
