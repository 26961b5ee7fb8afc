//! Seeded random numbers.

use candle_core::{Device, Result, Shape, Tensor, bail};
use rand::{Rng as _, RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

/// A seeded random generator. It stands in for `Tensor::rand` and `Tensor::randn`, which cannot be
/// seeded on the CPU, and works with the `rand` crate's distributions.
///
/// ```
/// use candle_lightning_nn::{Rng, candle::*};
///
/// let draw = || Rng::new(7).randn(3, &Device::Cpu)?.to_vec1::<f32>();
/// assert_eq!(draw()?, draw()?);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rng(ChaCha8Rng);

impl Rng {
    /// The stream of `seed`.
    pub fn new(seed: u64) -> Self {
        Self::keyed(seed, "", [0, 0])
    }

    /// The stream that `seed` has for one `purpose` at one `position`, such as (epoch, sample).
    /// Streams with different keys are independent.
    pub fn keyed(seed: u64, purpose: &str, position: [u64; 2]) -> Self {
        let key = [seed, fnv1a(purpose), position[0], position[1]].map(u64::to_le_bytes);
        Self(ChaCha8Rng::from_seed(bytemuck::cast(key)))
    }

    /// Splits off an independent generator.
    pub fn fork(&mut self) -> Self {
        Self(ChaCha8Rng::from_rng(&mut self.0))
    }

    /// One of many independent streams of a generator that has not been drawn from.
    pub(crate) fn stream(&self, number: u64) -> Self {
        let mut stream = self.0.clone();
        stream.set_stream(number);
        Self(stream)
    }

    pub(crate) fn has_been_drawn_from(&self) -> bool {
        self.0.get_word_pos() != 0
    }

    /// An f32 tensor, uniform in [0, 1).
    pub fn rand(&mut self, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
        let shape = shape.into();
        Tensor::from_vec(self.uniform(shape.elem_count()), shape, device)
    }

    /// An f32 tensor from the standard normal distribution.
    pub fn randn(&mut self, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
        let shape = shape.into();
        Tensor::from_vec(self.normal(shape.elem_count()), shape, device)
    }

    /// A u32 tensor of numbers below `bound`, such as ids to sample.
    pub fn randint(
        &mut self,
        bound: usize,
        shape: impl Into<Shape>,
        device: &Device,
    ) -> Result<Tensor> {
        let Some(bound) = u32::try_from(bound).ok().filter(|&bound| bound > 0) else {
            bail!("randint: the bound must be from 1 to {}, got {bound}", u32::MAX)
        };
        let shape = shape.into();
        let numbers = (0..shape.elem_count()).map(|_| self.0.random_range(0..bound));
        Tensor::from_vec(numbers.collect(), shape, device)
    }

    fn uniform(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.0.random()).collect()
    }

    fn normal(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.0.sample(StandardNormal)).collect()
    }
}

/// The FNV-1a hash. Unlike the standard library's hashers, it never changes between releases.
fn fnv1a(text: &str) -> u64 {
    let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
    for byte in text.bytes() {
        hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    }
    hash
}

impl RngCore for Rng {
    fn next_u32(&mut self) -> u32 {
        self.0.next_u32()
    }

    fn next_u64(&mut self) -> u64 {
        self.0.next_u64()
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        self.0.fill_bytes(bytes);
    }
}
