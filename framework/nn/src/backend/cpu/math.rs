//! Transcendental functions on vectors. f32 uses series that are good to about 2e-7; f64, which is
//! for gradient checks, calls the standard library lane by lane.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E, PI};

use super::Simd;
use super::simd::{Real, Vector};

impl<T: Real, S: Simd> Vector<T, S> {
    const IS_F32: bool = size_of::<T>() == 4;

    #[inline(always)]
    fn lane_by_lane(mut self, f: fn(f64) -> f64) -> Self {
        let lanes: &mut [T] = bytemuck::cast_slice_mut(std::slice::from_mut(&mut self.1));
        for lane in lanes {
            *lane = T::from_f64(f(lane.to_f64()));
        }
        self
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
        // Adding 1.5 · 2²³ rounds to an integer, which then sits in the low bits with its bias.
        const ROUNDER: f64 = 12_582_912. + 127.;
        const LN_2_HIGH: f64 = 355. / 512.;
        let biased = self.mul_add(self.of(LOG2_E), self.of(ROUNDER));
        let n = biased - ROUNDER;
        let rest = n.mul_add(self.of(LN_2_HIGH - LN_2), n.mul_add(self.of(-LN_2_HIGH), self));
        let series =
            rest.polynomial([1. / 5040., 1. / 720., 1. / 120., 1. / 24., 1. / 6., 0.5, 1., 1.]);
        let s = self.0;
        let power = s.wrapping_dyn_shl_u32s(bytemuck::cast(biased.1), s.splat_u32s(23));
        self.lt(self.of(-86.)).select(self.of(0.), series * Self(s, bytemuck::cast(power)))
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

    /// ln(1 + x) for x in 0..=1, as 2 artanh(x / (2 + x)).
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
