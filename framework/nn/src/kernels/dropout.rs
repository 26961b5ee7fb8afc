//! Dropout masks, as a hash of each element's index.

use rand::RngCore;

use super::hash::index_hash;
use super::simd::{Real, simd};
use crate::{context, parallel};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DropMask {
    pub key: [u32; 2],
    /// Elements whose hash is below this are dropped.
    pub threshold: u32,
    pub scale: f64,
}

impl DropMask {
    /// The next mask of this thread's random stream.
    pub fn draw(probability: f64) -> Self {
        let mut rng = context::fork_rng();
        Self {
            key: [rng.next_u32(), rng.next_u32()],
            threshold: (probability * 2f64.powi(32)) as u32,
            scale: if probability < 1. { 1. / (1. - probability) } else { 0. },
        }
    }

    pub fn apply<T: Real>(&self, values: &mut [T]) {
        let chunk = parallel::items_per_task(values.len(), 2);
        parallel::for_each_part(values.chunks_mut(chunk).enumerate(), |(task, values)| {
            self.apply_serial(values, task * chunk);
        });
    }

    /// Masks `values`, which start at index `first` of their tensor.
    pub fn apply_serial<T: Real>(&self, values: &mut [T], first: usize) {
        let scale = T::from_f64(self.scale);
        let Self { key, threshold, .. } = *self;
        simd!(T, |_s| for (offset, value) in values.iter_mut().enumerate() {
            let hash = index_hash(key, (first as u32).wrapping_add(offset as u32));
            *value *= if hash < threshold { T::zero() } else { scale };
        });
    }
}
