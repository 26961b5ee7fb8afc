//! Rounding f32 values to those that a 16-bit format can hold.

use super::hash::index_hash;
use super::simd::simd;
use crate::parallel;

const F16_MAX: f32 = 65504.;
/// An eighth of f16's range: automatic loss scaling keeps gradients below this.
pub(crate) const LARGE: f32 = F16_MAX / 8.;

/// A 16-bit float format.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Half {
    /// 11 significant bits, from 6e-8 to 65,504.
    F16,
    /// 8 significant bits, with the range of f32.
    Bf16,
}

/// A way to round to a 16-bit format.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(hidden)]
pub struct Rounding {
    /// The format.
    pub format: Half,
    /// With a key, a value goes to either neighbour at random, so that its mean stays the same; the
    /// draw depends on the key and the value's index alone. Without one it goes to the nearest.
    pub key: Option<u64>,
}

impl Rounding {
    /// The same way, with draws that are independent of this one's and of other `streams`.
    pub fn forked(self, stream: u64) -> Self {
        // SplitMix64's finaliser.
        let mix = |key: u64| {
            let key = key.wrapping_add((stream + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let key = (key ^ (key >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let key = (key ^ (key >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            key ^ (key >> 31)
        };
        Self { key: self.key.map(mix), ..self }
    }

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
                        let ($value, $bits) = (*slot, index_hash(key, index));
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
