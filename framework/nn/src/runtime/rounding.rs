//! The 16-bit formats, and the ways to round to them. The arithmetic is among the kernels.

use candle_core::DType;

/// A 16-bit float format.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Half {
    /// 11 significant bits, from 6e-8 to 65,504.
    F16,
    /// 8 significant bits, with the range of f32.
    Bf16,
}

impl Half {
    /// Candle's name for it.
    pub fn dtype(self) -> DType {
        if self == Self::F16 { DType::F16 } else { DType::BF16 }
    }
}

/// A way to round to a 16-bit format.
#[derive(Clone, Copy, Debug, PartialEq)]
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
}

/// How layers compute in half precision.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Precision {
    /// Of operands, results and gradients.
    pub rounding: Rounding,
    /// Whether matrix products and convolutions round their running sums too, after every 16 terms.
    pub half_partials: bool,
    /// Whether a CPU rounds after every layer, as an IPU does, even where it could compute in bf16.
    pub is_emulated: bool,
}

impl Precision {
    // Each use of an op's stochastic rounding forks a stream of its own from the op's key.
    pub(crate) const NEXT_OP_STREAM: u64 = 0;
    pub(crate) const OUTPUT_STREAM: u64 = 1;
    pub(crate) const GRADIENT_STREAM: u64 = 2;
    /// The first of many: each partial sum of a matrix product has one.
    pub(crate) const PARTIAL_SUM_STREAMS: u64 = 3;
    /// The first of many: each parallel task has one.
    const TASK_STREAMS: u64 = 1 << 40;

    /// Whether a CPU computes in it as a GPU does: products round their operands, and all else stays in f32.
    pub(crate) fn is_native_on_cpu(self) -> bool {
        let is_plain_bf16 = self.rounding == Rounding { format: Half::Bf16, key: None };
        is_plain_bf16 && !self.half_partials && !self.is_emulated
    }

    /// With a random stream for the task at `position`, apart from those that an op forks.
    pub(crate) fn for_task(self, position: usize) -> Self {
        Self { rounding: self.rounding.forked(Self::TASK_STREAMS + position as u64), ..self }
    }
}

/// How many elements of gradients were rounded, and how many of them came near to overflowing f16.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GradientSizes {
    /// All of them.
    pub total: u64,
    /// Those above 8,188.
    pub large: u64,
}

impl std::ops::Add for GradientSizes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { total: self.total + other.total, large: self.large + other.large }
    }
}
