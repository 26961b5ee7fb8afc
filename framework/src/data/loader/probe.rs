//! Knowing any data by its content, from a bounded spread of the batches that it really gives.

use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Tensor};
use safetensors::View;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::order::Ticket;
use super::{Loader, Source};
use crate::data::Batch;
use crate::data::permutation::Permutation;
use crate::data::stream::Pass;
use crate::error::catch;
use crate::nn::{Rng, with_slice};
use crate::{Error, Result};

/// A dataset of up to this many samples is read whole.
const WHOLE_SAMPLES: usize = 8192;
/// Of a larger one, this many are read.
const SPREAD_SAMPLES: usize = 1024;
/// Of one that hashes its own content, this many show what it makes of that.
const HASHED_SAMPLES: usize = 64;
/// The reading ends sooner if the samples are large or slow.
const MAX_VALUES: usize = 1 << 20;
const MAX_TIME: Duration = Duration::from_millis(500);
const MAX_UNREADABLE: usize = 4;
const MAX_BATCH_SIZE: usize = 8;
/// The batches go into this many digests in turn.
const DIGESTS: usize = 16;

/// What some batches of a loader have held. Checkpoints store it, so the batches that it names never change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Probe {
    batch_size: usize,
    batches: usize,
    /// Whether those are all that there are.
    is_whole: bool,
    /// The numbers of those that gave an error. They are left out, so that they can be repaired.
    unreadable: Vec<usize>,
    digests: Vec<Digest>,
    /// Whether the batches are a model's losses, in which rounding errors have added up.
    #[serde(default)]
    pub is_of_losses: bool,
}

/// Floats are summed and not hashed, since another processor may round a dataset's arithmetic differently.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Digest {
    /// Of the shapes, and of all that is not a float.
    hash: u32,
    floats: usize,
    /// Of log(1 + |x|) with the sign of x, in units of the last place of 1, times a weight for each position.
    sum: i64,
}

impl Probe {
    /// `None` if the loader has no batch that shows anything of its content.
    pub fn of(loader: &Loader, is_hashed: bool) -> Option<Self> {
        let samples = match loader.samples() {
            _ if is_hashed => HASHED_SAMPLES,
            Some(samples) if samples > WHOLE_SAMPLES => SPREAD_SAMPLES,
            _ => WHOLE_SAMPLES,
        };
        Self::of_samples(loader, samples)
    }

    /// [`Self::of`] a loader whose batches are a model's losses.
    pub fn of_losses(loader: &Loader) -> Option<Self> {
        Self::of_samples(loader, SPREAD_SAMPLES).map(|probe| Self { is_of_losses: true, ..probe })
    }

    fn of_samples(loader: &Loader, samples: usize) -> Option<Self> {
        let batch_size = loader.batch_size.clamp(1, MAX_BATCH_SIZE);
        let mut probe = Self {
            batch_size,
            batches: 0,
            is_whole: false,
            unreadable: Vec::new(),
            digests: Vec::new(),
            is_of_losses: false,
        };
        let started = Instant::now();
        let mut values = 0;
        let mut batches = loader.spread_batches(batch_size);
        while probe.batches * batch_size < samples {
            let Some(batch) = batches.next() else {
                // A stream may have ended at a record that is yet to be repaired.
                probe.is_whole = probe.unreadable.is_empty();
                break;
            };
            match batch().and_then(|mut batch| probe.add(probe.batches, &mut *batch)) {
                Ok(count) => values += count,
                Err(_) => probe.unreadable.push(probe.batches),
            }
            probe.batches += 1;
            if values >= MAX_VALUES
                || probe.unreadable.len() >= MAX_UNREADABLE
                || started.elapsed() > MAX_TIME
            {
                break;
            }
        }
        (values > 0).then_some(probe)
    }

    /// How many of its digests the `loader` no longer gives.
    pub fn changes_in(&self, loader: &Loader) -> Result<usize> {
        let mut now = Self { digests: Vec::new(), ..self.clone() };
        let mut batches = loader.spread_batches(self.batch_size.max(1));
        for (number, batch) in batches.by_ref().take(self.batches).enumerate() {
            if !self.unreadable.contains(&number) {
                now.add(number, &mut *batch()?)?;
            }
        }
        if self.is_whole && batches.next().is_some() {
            return Ok(DIGESTS);
        }
        let slack = if self.is_of_losses { 256 } else { 64 };
        let pairs = self.digests.iter().zip(&now.digests);
        let kept = pairs.filter(|(then, now)| then.is_close_to(now, slack));
        Ok(self.digests.len().max(now.digests.len()) - kept.count())
    }

    /// Whether this many changes can be those of one repaired sample among many others.
    pub fn is_small_part(&self, changes: usize) -> bool {
        changes <= usize::from(self.digests.len() > 2)
    }

    /// Returns how many values the batch has shown.
    fn add(&mut self, number: usize, batch: &mut dyn Batch) -> Result<usize> {
        let place = number % DIGESTS;
        self.digests.resize(self.digests.len().max(place + 1), Digest::default());
        let digest = &mut self.digests[place];
        let mut hash = Xxh3::with_seed(digest.hash.into());
        let mut values = batch.hash_plain_values(&mut hash);
        for tensor in batch.tensors_mut() {
            let tensor = tensor.to_device(&Device::Cpu)?.contiguous()?;
            values += tensor.elem_count();
            tensor.dims().iter().for_each(|&dim| (dim as u64).hash(&mut hash));
            if tensor.dtype().is_float() {
                digest.add_floats(&tensor)?;
            } else {
                hash.update(&tensor.data());
            }
        }
        digest.hash = hash.digest() as u32;
        Ok(values)
    }
}

impl Digest {
    fn add_floats(&mut self, tensor: &Tensor) -> Result<()> {
        let sum = |values: &[f32]| {
            let mut sum = 0;
            for (index, &value) in values.iter().enumerate() {
                let value = if value.is_nan() { f32::MAX } else { value };
                // The bits of a positive float grow as its logarithm does.
                let size = (1. + value.abs()).to_bits() - 1f32.to_bits();
                let weight =
                    (((self.floats + index) as u32).wrapping_mul(0x9e37_79b9) as i32 >> 28) | 1;
                sum += i64::from(size) * i64::from(if value < 0. { -weight } else { weight });
            }
            sum
        };
        self.sum = self.sum.wrapping_add(with_slice(&tensor.to_dtype(DType::F32)?, sum)?);
        self.floats += tensor.elem_count();
        Ok(())
    }

    /// Allows each float to be off in its last few places, as many as `slack` says.
    fn is_close_to(&self, other: &Self, slack: u64) -> bool {
        let tolerance = slack * self.floats.isqrt() as u64;
        (self.hash, self.floats) == (other.hash, other.floats)
            && self.sum.abs_diff(other.sum) <= tolerance
    }
}

impl Loader {
    /// Whether its batches have a part that a [`Probe`] cannot see.
    pub fn hides_content(&self) -> bool {
        let first = self.spread_batches(1).take(MAX_UNREADABLE).find_map(|batch| batch().ok());
        first.is_some_and(|mut batch| batch.hides_content())
    }

    /// With what `f` makes of each batch in its place.
    pub fn map_batches(
        &self,
        f: impl Fn(&dyn Batch) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        let join = self.join.clone();
        let join = move |pieces| -> Result<Box<dyn Batch>> { Ok(Box::new(f(&*join(pieces)?)?)) };
        Self { join: Arc::new(join), join_for_gpu: None, ..self.clone() }
    }

    /// Batches to load on this thread: a stream's first ones, or else some from all over the dataset. They depend on
    /// neither the order, the seed, the limits nor the rank.
    fn spread_batches(
        &self,
        size: usize,
    ) -> impl Iterator<Item = impl FnOnce() -> Result<Box<dyn Batch>>> {
        let mut tickets: Pass<Ticket> = match &self.source {
            &Source::Indexed { len, .. } => {
                let order = Permutation::new(len, Rng::keyed(0, "probe", [0, 0]));
                Box::new((0..len).map(move |position| Ok(Ticket::at(order.get(position)))))
            }
            Source::Stream(open) => Ticket::of_stream(&**open),
        };
        std::iter::from_fn(move || {
            let tickets: Vec<_> = tickets.by_ref().take(size).collect();
            (!tickets.is_empty()).then_some(move || {
                let samples =
                    (self.load)(tickets.into_iter().collect::<Result<_, Error>>()?, 0, 0)?;
                catch(|| (self.join)(vec![samples]))
            })
        })
    }
}
