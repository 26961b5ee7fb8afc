//! Registers, and the types that instructions read them as.

use half::{bf16, f16};

pub const LANES: usize = 32;

/// One register of every thread in a warp. Bits above a type's width are ignored when it is read.
pub type Row = [u64; LANES];

/// The lanes whose bit is set in `mask`.
pub fn lanes_of(mask: u32) -> impl Iterator<Item = usize> {
    (0..LANES).filter(move |lane| mask >> lane & 1 == 1)
}

pub trait Value: Copy + 'static {
    fn read(bits: u64) -> Self;
    fn bits(self) -> u64;
}

/// Every float is computed with as an f64. For the basic operations on a narrower one, rounding twice
/// gives the same result as rounding once.
pub trait Float: Value + Into<f64> {
    fn nearest(value: f64) -> Self;
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            fn read(bits: u64) -> Self {
                bits as Self
            }

            fn bits(self) -> u64 {
                self as u64
            }
        }
    )*};
}
integers!(u8, i8, u16, i16, u32, i32, u64, i64);

macro_rules! floats {
    ($($type:ty => $nearest:expr),*) => {$(
        impl Value for $type {
            fn read(bits: u64) -> Self {
                Self::from_bits(bits as _)
            }

            fn bits(self) -> u64 {
                self.to_bits().into()
            }
        }

        impl Float for $type {
            fn nearest(value: f64) -> Self {
                $nearest(value)
            }
        }
    )*};
}
floats!(
    f64 => std::convert::identity,
    f32 => |value| value as f32,
    f16 => |value| f16::from_f32(value as f32),
    bf16 => |value| bf16::from_f32(value as f32)
);

impl Value for bool {
    fn read(bits: u64) -> Self {
        bits & 1 == 1
    }

    fn bits(self) -> u64 {
        self.into()
    }
}

/// The bits in a type such as `u32` or `bf16x2`.
pub fn width_of(kind: &str) -> Option<usize> {
    match kind.strip_suffix("x2") {
        Some(half) => Some(2 * width_of(half)?),
        None => kind.trim_start_matches(['b', 'f', 's', 'u']).parse().ok(),
    }
}
