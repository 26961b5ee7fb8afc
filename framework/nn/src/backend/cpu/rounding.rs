//! Rounding f32 values to those that a 16-bit format can hold.

use super::hash::index_hash;
use super::simd::simd;
use crate::runtime::{Half, Rounding, parallel};

const F16_MAX: f32 = 65504.;

/// An eighth of f16's range: automatic loss scaling keeps gradients below this.
const LARGE: f32 = F16_MAX / 8.;

impl Rounding {
    /// Rounds `values` on all threads, and returns how many are above an eighth of f16's range.
    pub fn apply(self, values: &mut [f32]) -> usize {
        let chunk = parallel::items_per_task(values.len(), 2);
        let round = |(task, values)| self.apply_serial(values, task * chunk);
        parallel::map_parts(values.chunks_mut(chunk).enumerate(), round).into_iter().sum()
    }

    /// [`Self::apply`] on this thread, to a part of a tensor that starts at index `first`.
    pub fn apply_serial(self, values: &mut [f32], first: usize) -> usize {
        let key = self.key.map_or([0; 2], |key| [key as u32, (key >> 32) as u32]);
        macro_rules! round_each {
            (|$value:ident, $bits:pat_param| $rounded:expr) => {
                simd!(|_s| {
                    let mut large = 0u32;
                    for (offset, slot) in values.iter_mut().enumerate() {
                        let index = (first as u32).wrapping_add(offset as u32);
                        let $value = *slot;
                        let $bits = index_hash(key, index);
                        *slot = $rounded;
                        large = large.wrapping_add(u32::from(slot.abs() > LARGE));
                    }
                    large as usize
                })
            };
        }
        match (self.format, self.key.is_some()) {
            (Half::F16, false) => round_each!(|value, _| nearest_f16(value)),
            (Half::F16, true) => round_each!(|value, bits| random_f16(value, bits)),
            (Half::Bf16, false) => {
                round_each!(|value, _| bf16(value, 0x7fff + (value.to_bits() >> 16 & 1)))
            }
            (Half::Bf16, true) => round_each!(|value, bits| bf16(value, bits >> 16)),
        }
    }
}

/// The exponent bits of the distance between f16 values near `value`.
#[inline(always)]
fn f16_spacing(value: f32) -> u32 {
    (value.to_bits() >> 23 & 0xff).clamp(127 - 14, 127 + 16) - 10
}

#[inline(always)]
fn signed_f16(size: f32, like: f32) -> f32 {
    if size > F16_MAX { f32::INFINITY } else { size }.copysign(like)
}

#[inline(always)]
fn nearest_f16(value: f32) -> f32 {
    // f32 values near this one are as far apart as the f16 values that we want.
    let shift = f32::from_bits((f16_spacing(value) + 23) << 23);
    signed_f16((value.abs() + shift) - shift, value)
}

#[inline(always)]
fn random_f16(value: f32, bits: u32) -> f32 {
    let exponent = f16_spacing(value);
    let steps = value.abs() * f32::from_bits((254 - exponent) << 23);
    let draw = (bits >> 8) as i32 as f32 / (1 << 24) as f32;
    let rounded = steps.floor() + if draw < steps - steps.floor() { 1. } else { 0. };
    signed_f16(rounded * f32::from_bits(exponent << 23), value)
}

#[inline(always)]
fn bf16(value: f32, carry: u32) -> f32 {
    let rounded = f32::from_bits(value.to_bits().wrapping_add(carry) & 0xffff_0000);
    if value.is_nan() { value } else { rounded }
}
