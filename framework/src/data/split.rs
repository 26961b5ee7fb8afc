//! Choosing the samples to hold out.

use std::collections::HashMap;

use super::permutation::Permutation;
use crate::nn::Rng;
use crate::{Error, Result, ensure_config};

/// Samples that must stay together. Groups are numbered in the order of their first samples.
pub(super) struct Groups {
    by_sample: Vec<usize>,
    sizes: Vec<usize>,
}

impl Groups {
    pub fn singles(samples: usize) -> Self {
        Self { by_sample: (0..samples).collect(), sizes: vec![1; samples] }
    }

    /// A group for each of the samples' different `keys`.
    pub fn by(keys: impl IntoIterator<Item = u64>) -> Self {
        let mut groups = Self::singles(0);
        let mut by_key = HashMap::new();
        for key in keys {
            let group = *by_key.entry(key).or_insert_with(|| {
                groups.sizes.push(0);
                groups.sizes.len() - 1
            });
            groups.sizes[group] += 1;
            groups.by_sample.push(group);
        }
        groups
    }

    pub fn samples(&self) -> usize {
        self.by_sample.len()
    }

    /// The indices of the rest, and of the held-out `fraction`. Stored runs rely on the result, so it must
    /// never change.
    pub fn split(&self, fraction: f64, seed: u64) -> Result<(Vec<usize>, Vec<usize>)> {
        ensure_config!(
            0. < fraction && fraction < 1.,
            "a split's fraction must lie between 0 and 1, got {fraction}"
        );
        let (samples, groups) = (self.samples(), self.sizes.len());
        if groups < 2 {
            let why = if samples > 1 { ", since they are all equal" } else { "" };
            return Err(Error::Data(format!(
                "a dataset of {samples} samples cannot be split{why}"
            )));
        }
        let wanted = ((samples as f64 * fraction).round() as usize).clamp(1, samples - 1);
        let mut room = wanted.max(self.sizes.iter().copied().min().unwrap_or(0));
        let order = Permutation::new(groups, Rng::keyed(seed, "split", [0, 0]));
        let mut is_held_out = vec![false; groups];
        // A group that does not fit is passed over, so that one common input cannot swell the fraction.
        for group in (0..groups).map(|position| order.get(position)) {
            if self.sizes[group] <= room {
                is_held_out[group] = true;
                room -= self.sizes[group];
            }
            if room == 0 {
                break;
            }
        }
        Ok((0..samples).partition(|&sample| !is_held_out[self.by_sample[sample]]))
    }
}
