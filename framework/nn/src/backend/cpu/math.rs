//! Transcendental functions on vectors. f32 uses series that are good to about 2e-7; f64, which is
//! for gradient checks, calls the standard library lane by lane.

use std::f64::consts::{FRAC_1_PI, FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E, PI, SQRT_2};
use std::ops::RangeInclusive;

use super::Simd;
use super::simd::{Real, Vector};

/// Adding this to an f32 rounds that to an integer, which then sits in the low bits.
const ROUNDER: f64 = 12_582_912.;

/// What an f32 adds to its exponent.
const BIAS: f64 = 127.;

/// The leading bits of ln 2, whose multiples are exact.
const LN_2_HIGH: f64 = 355. / 512.;

impl<T: Real, S: Simd> Vector<T, S> {
    const IS_F32: bool = size_of::<T>() == 4;

    #[inline(always)]
    fn lane_by_lane(mut self, f: impl Fn(f64) -> f64) -> Self {
        let lanes: &mut [T] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut self.1));
        for lane in lanes {
            *lane = T::from_f64(f(lane.to_f64()));
        }
        self
    }

    /// The bits of lanes of f32.
    #[inline(always)]
    pub fn to_bits(self) -> S::u32s {
        bytemuck::cast(self.1)
    }

    #[inline(always)]
    pub fn from_bits(s: S, bits: S::u32s) -> Self {
        Self(s, bytemuck::cast(bits))
    }

    /// The nearest bf16, and the even one of two. An f64 stays as it is.
    #[inline(always)]
    pub fn rounded_to_bf16(self) -> Self {
        if !Self::IS_F32 {
            return self;
        }
        let s = self.0;
        let bits = self.eq(self).select(self, self.of(f64::NAN)).to_bits();
        let is_odd = s.and_u32s(s.wrapping_dyn_shr_u32s(bits, s.splat_u32s(16)), s.splat_u32s(1));
        let carried = s.add_u32s(s.add_u32s(bits, s.splat_u32s(0x7fff)), is_odd);
        Self::from_bits(s, s.and_u32s(carried, s.splat_u32s(0xffff_0000)))
    }

    /// The polynomial with these coefficients, the highest power's first.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f64; N]) -> Self {
        let mut sum = self.of(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            sum = sum.mul_add(self, self.of(coefficient));
        }
        sum
    }

    /// eˣ for x ≤ 0, where it cannot overflow. Results below 1e-37 are zero.
    #[inline(always)]
    pub fn exp_of_negative(self) -> Self {
        if !Self::IS_F32 {
            return self.lane_by_lane(f64::exp);
        }
        let (biased, series) = self.exp_parts();
        self.lt(self.of(-86.)).select(self.of(0.), series * biased.power_of_two())
    }

    /// eˣ is 2ⁿ times a number near 1. Gives n + [`ROUNDER`] + [`BIAS`], and that number.
    #[inline(always)]
    fn exp_parts(self) -> (Self, Self) {
        let biased = self.mul_add(self.of(LOG2_E), self.of(ROUNDER + BIAS));
        let n = biased - (ROUNDER + BIAS);
        let rest = n.mul_add(self.of(LN_2_HIGH - LN_2), n.mul_add(self.of(-LN_2_HIGH), self));
        (
            biased,
            rest.polynomial([1. / 5040., 1. / 720., 1. / 120., 1. / 24., 1. / 6., 0.5, 1., 1.]),
        )
    }

    /// 2ⁿ, of n + [`ROUNDER`] + [`BIAS`].
    #[inline(always)]
    fn power_of_two(self) -> Self {
        let s = self.0;
        Self::from_bits(s, s.wrapping_dyn_shl_u32s(self.to_bits(), s.splat_u32s(23)))
    }

    #[inline(always)]
    pub fn exp(self) -> Self {
        if !Self::IS_F32 {
            return self.lane_by_lane(f64::exp);
        }
        // Beyond these the result is 0 or infinite anyway.
        let (biased, series) = self.clamp(-105., 89.).exp_parts();
        // 2ⁿ may not fit an f32 although the result does, so it is two factors.
        let n = biased - (ROUNDER + BIAS);
        let half = n.mul_add(self.of(0.5), self.of(ROUNDER + BIAS));
        let rest = (biased - half) + (ROUNDER + BIAS);
        series * half.power_of_two() * rest.power_of_two()
    }

    /// A NaN stays one. As in PyTorch, `high` wins if the bounds cross.
    #[inline(always)]
    pub fn clamp(self, low: f64, high: f64) -> Self {
        let raised = self.lt(self.of(low)).select(self.of(low), self);
        self.of(high).lt(raised).select(self.of(high), raised)
    }

    #[inline(always)]
    pub fn ln(self) -> Self {
        if !Self::IS_F32 {
            return self.lane_by_lane(f64::ln);
        }
        let s = self.0;
        let is_subnormal = self.lt(self.of(f32::MIN_POSITIVE.into()));
        let bits = is_subnormal.select(self * f64::from(1 << 24), self).to_bits();
        // x is 2ⁿ times a fraction from √½ to √2.
        let stored = s.wrapping_dyn_shr_u32s(bits, s.splat_u32s(23));
        let n = Self::from_bits(s, s.or_u32s(stored, self.of(ROUNDER).to_bits()))
            - is_subnormal.select(self.of(ROUNDER + BIAS + 24.), self.of(ROUNDER + BIAS));
        let mantissa = s.and_u32s(bits, s.splat_u32s((1 << 23) - 1));
        let fraction = Self::from_bits(s, s.or_u32s(mantissa, self.of(1.).to_bits()));
        let is_high = self.of(SQRT_2).lt(fraction);
        let (n, fraction) = (is_high.select(n + 1., n), is_high.select(fraction * 0.5, fraction));
        let low = n.mul_add(self.of(LN_2 - LN_2_HIGH), (fraction - 1.).ln_1p_of_fraction());
        let finite =
            self.lt(self.of(f64::INFINITY)).select(n.mul_add(self.of(LN_2_HIGH), low), self);
        let not_positive =
            self.eq(self.of(0.)).select(self.of(f64::NEG_INFINITY), self.of(f64::NAN));
        self.le(self.of(0.)).select(not_positive, finite)
    }

    /// By multiplying for a whole `exponent`, which a negative number may have too.
    #[inline(always)]
    pub fn powf(self, exponent: f64) -> Self {
        // Each multiplication adds to the error.
        const QUICK_EXPONENTS: RangeInclusive<f64> = -8.0..=8.0;
        let exponent = T::from_f64(exponent).to_f64();
        if !Self::IS_F32 || !QUICK_EXPONENTS.contains(&exponent) {
            return self.lane_by_lane(|base| base.powf(exponent));
        }
        if exponent.fract() != 0. {
            let base = self.eq(self.of(f64::NEG_INFINITY)).select(self.abs(), self);
            return (base.ln() * exponent).exp();
        }
        let mut square = if exponent < 0. { self.of(1.) / self } else { self };
        let (mut product, mut bits) = (self.of(1.), exponent.abs() as u32);
        while bits > 0 {
            if bits & 1 == 1 {
                product = product * square;
            }
            (square, bits) = (square * square, bits >> 1);
        }
        product
    }

    #[inline(always)]
    pub fn sin(self) -> Self {
        if self.has_small_angles() { self.sine_after(0.) } else { self.lane_by_lane(f64::sin) }
    }

    #[inline(always)]
    pub fn cos(self) -> Self {
        if self.has_small_angles() { self.sine_after(0.5) } else { self.lane_by_lane(f64::cos) }
    }

    /// Whether [`Self::sine_after`] can take multiples of π off them exactly.
    #[inline(always)]
    fn has_small_angles(self) -> bool {
        Self::IS_F32
            && self.abs().lt(self.of(8192.)).select(self.of(0.), self.of(1.)).sum() == T::zero()
    }

    /// sin(x + `half_turns` · π).
    #[inline(always)]
    fn sine_after(self, half_turns: f64) -> Self {
        // π in parts so short that their multiples are exact, and the rest of it.
        const PARTS: [f64; 3] = [201. / 64., 507. / 524_288., 337. / 536_870_912.];
        const BEYOND_F64: f64 = 1.224_646_8e-16;
        const REST: f64 = PI - PARTS[0] - PARTS[1] - PARTS[2] + BEYOND_F64;
        let rounded = self.mul_add(self.of(FRAC_1_PI), self.of(half_turns)) + ROUNDER;
        let turns = rounded - ROUNDER - half_turns;
        let mut angle = self;
        for part in [PARTS[0], PARTS[1], PARTS[2], REST] {
            angle = turns.mul_add(self.of(-part), angle);
        }
        let square = angle * angle;
        let series = square.polynomial([
            1. / 6_227_020_800.,
            -1. / 39_916_800.,
            1. / 362_880.,
            -1. / 5040.,
            1. / 120.,
            -1. / 6.,
        ]);
        let s = self.0;
        let sign = s.wrapping_dyn_shl_u32s(rounded.to_bits(), s.splat_u32s(31));
        Self::from_bits(s, s.xor_u32s((angle * square).mul_add(series, angle).to_bits(), sign))
    }

    #[inline(always)]
    pub fn erf(self) -> Self {
        if !Self::IS_F32 {
            return self.lane_by_lane(libm::erf);
        }
        let terms = [
            1. / 685_440.,
            -1. / 75_600.,
            1. / 9360.,
            -1. / 1320.,
            1. / 216.,
            -1. / 42.,
            0.1,
            -1. / 3.,
            1.,
        ];
        let series = self * (self * self).polynomial(terms) * FRAC_2_SQRT_PI;
        let (cdf, _) = (self * SQRT_2).normal_cdf_and_pdf();
        self.abs().lt(self.of(0.9)).select(series, cdf * 2. - 1.)
    }

    /// eˣ - 1 for x ≤ 0, without cancellation near zero.
    #[inline(always)]
    pub fn exp_m1_of_negative(self) -> Self {
        if !Self::IS_F32 {
            return self.lane_by_lane(f64::exp_m1);
        }
        let series = self * self.polynomial([1. / 720., 1. / 120., 1. / 24., 1. / 6., 0.5, 1.]);
        self.of(-0.25).lt(self).select(series, self.exp_of_negative() - 1.)
    }

    /// ln(1 + x) for x from -0.3 to 1, as 2 artanh(x / (2 + x)).
    #[inline(always)]
    pub fn ln_1p_of_fraction(self) -> Self {
        if !Self::IS_F32 {
            return self.lane_by_lane(f64::ln_1p);
        }
        let z = self / (self + 2.);
        z * (z * z).polynomial([2. / 13., 2. / 11., 2. / 9., 2. / 7., 2. / 5., 2. / 3., 2.])
    }

    /// σ(x) and σ(-x).
    #[inline(always)]
    pub fn sigmoids(self) -> (Self, Self) {
        let small = (-self.abs()).exp_of_negative();
        let large = self.of(1.) / (small + 1.);
        let is_negative = self.lt(self.of(0.));
        (is_negative.select(small * large, large), is_negative.select(large, small * large))
    }

    #[inline(always)]
    pub fn tanh(self) -> Self {
        let e = (self.abs() * -2.).exp_m1_of_negative();
        let negated = e / (e + 2.);
        self.lt(self.of(0.)).select(negated, -negated)
    }

    /// The standard normal distribution function and density.
    #[inline(always)]
    pub fn normal_cdf_and_pdf(self) -> (Self, Self) {
        let bell = (self * self * -0.5).exp_of_negative();
        let pdf = bell * (1. / (2. * PI).sqrt());
        if !Self::IS_F32 {
            return ((self * -FRAC_1_SQRT_2).lane_by_lane(libm::erfc) * 0.5, pdf);
        }
        // Abramowitz and Stegun's formula 7.1.26 for erfc.
        let t = self.of(1.) / self.abs().mul_add(self.of(0.327_591_1 * FRAC_1_SQRT_2), self.of(1.));
        let series = t.polynomial([
            1.061_405_429,
            -1.453_152_027,
            1.421_413_741,
            -0.284_496_736,
            0.254_829_592,
        ]);
        let tail = series * (t * 0.5) * bell;
        (self.lt(self.of(0.)).select(tail, self.of(1.) - tail), pdf)
    }
}
