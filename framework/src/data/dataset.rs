use std::hash::Hash;
use std::sync::Arc;

use candle_core::Tensor;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

pub(super) use super::inputs::hash_of;
use super::inputs::{self, unless_discrete};
use super::split::Groups;
use crate::nn::Rng;
use crate::tensors::hash_tensor;
use crate::{Error, Result, ensure_config};

/// The most content that is read only to hash it, which takes a tenth of a second.
pub(super) const MAX_HASHED_BYTES: u64 = 256 << 20;

/// Samples that can be fetched by index, from any thread.
///
/// An `Arc` of a dataset is one too, which is how to use it twice.
pub trait Dataset: Send + Sync + 'static {
    /// One sample.
    type Item;

    /// The number of samples.
    fn len(&self) -> usize;

    /// The sample at `index`. Take any randomness from `rng`, which depends on the seed, the epoch
    /// and the sample, and on nothing else.
    fn get(&self, index: usize, rng: &mut Rng) -> Result<Self::Item>;

    /// Whether there are no samples.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A number that changes with the content, so that resuming on other data of the same length is
    /// refused. It should be cheap; 0 says nothing.
    fn fingerprint(&self) -> u64 {
        0
    }

    /// Hashes of parts of the content, which may take a little reading; by default the fingerprint, unless
    /// that is 0. Resuming is refused if they have changed. Of three or more, one may have: that is how
    /// a run goes on after a damaged file has been replaced.
    fn content_hashes(&self) -> Vec<u64> {
        Some(self.fingerprint()).filter(|&fingerprint| fingerprint != 0).into_iter().collect()
    }

    /// A hash of all of the content, if that is quick to get. Resuming is refused if it has changed.
    fn whole_hash(&self) -> Option<u64> {
        None
    }

    /// A hash of each sample, or better of its input, if that is quick to get, so that [`Self::split`] knows copies.
    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        Ok(None)
    }

    /// Applies `f` to each sample as it is loaded.
    fn map<T, F>(self, f: F) -> impl Dataset<Item = T>
    where
        Self: Sized,
        F: Fn(Self::Item) -> Result<T> + Send + Sync + 'static,
    {
        self.augment(move |item, _| f(item))
    }

    /// [`Self::map`] with the sample's random generator.
    fn augment<T, F>(self, f: F) -> Mapped<Self, F>
    where
        Self: Sized,
        F: Fn(Self::Item, &mut Rng) -> Result<T> + Send + Sync + 'static,
    {
        Mapped(self, f)
    }

    /// The samples at `indices`, in that order.
    fn subset(self, indices: impl IntoIterator<Item = usize>) -> Result<Subset<Self>>
    where
        Self: Sized,
    {
        let check = |index: usize| {
            ensure_config!(
                index < self.len(),
                "index {index} of a subset is beyond its {} samples",
                self.len()
            );
            Ok(index)
        };
        let indices = indices.into_iter().map(check).collect::<Result<_>>()?;
        Ok(Subset { all: Arc::new(self), indices })
    }

    /// Splits at random into the rest and a held-out `fraction`, each with at least one sample. Copies of a
    /// sample fall on one side if the dataset has [`Self::sample_hashes`]; see also [`Self::split_by`].
    fn split(self, fraction: f64, seed: u64) -> Result<(Subset<Self>, Subset<Self>)>
    where
        Self: Sized,
    {
        let groups = match self.sample_hashes()? {
            Some(hashes) => Groups::by(hashes),
            None => Groups::singles(self.len()),
        };
        Subset::pair(self, &groups, fraction, seed)
    }

    /// [`Self::split`] that keeps samples with equal `keys` on one side: those with one input, say, or of one
    /// patient. There is a key for each sample, in order.
    ///
    /// ```
    /// use candle_lightning::prelude::*;
    ///
    /// let patients = ["Ada", "Ben", "Ada", "Ben"];
    /// let (train, val) = InMemory::from(vec![0.1, 0.7, 0.2, 0.8]).split_by(patients, 0.5, 0)?;
    /// assert!([train.indices(), val.indices()].contains(&&[0, 2][..]));
    /// # Ok::<(), Error>(())
    /// ```
    fn split_by(
        self,
        keys: impl IntoIterator<Item: Hash>,
        fraction: f64,
        seed: u64,
    ) -> Result<(Subset<Self>, Subset<Self>)>
    where
        Self: Sized,
    {
        let groups = Groups::by(keys.into_iter().map(|key| hash_of(&key)));
        Subset::pair(self, &groups, fraction, seed)
    }

    /// These samples, then those of `other`.
    fn concat<D: Dataset<Item = Self::Item>>(self, other: D) -> Concat<Self, D>
    where
        Self: Sized,
    {
        Concat(self, other)
    }

    /// Pairs each sample with the one that `other` has at its index.
    fn zip<D: Dataset>(self, other: D) -> Result<Zip<Self, D>>
    where
        Self: Sized,
    {
        if self.len() != other.len() {
            return Err(Error::Data(format!(
                "datasets of {} and of {} samples cannot be paired",
                self.len(),
                other.len()
            )));
        }
        Ok(Zip(self, other))
    }
}

pub(super) fn check_index(index: usize, len: usize) -> Result<()> {
    if index < len {
        Ok(())
    } else {
        Err(Error::Data(format!("index {index} is beyond the dataset's {len} samples")))
    }
}

/// Samples that are already in memory. Make one with `from` a `Vec`, or with `collect`.
#[derive(Clone, Debug)]
pub struct InMemory<T> {
    samples: Vec<T>,
    fingerprint: u64,
    hash_of_sample: Option<fn(&T) -> u64>,
}

impl<T: Hash> InMemory<T> {
    /// With a [fingerprint](Dataset::fingerprint) of the samples, so that a run cannot resume on others.
    pub fn hashed(samples: Vec<T>) -> Self {
        Self { fingerprint: hash_of(&samples), samples, hash_of_sample: Some(hash_of) }
    }
}

impl<T> From<Vec<T>> for InMemory<T> {
    fn from(samples: Vec<T>) -> Self {
        Self { samples, fingerprint: 0, hash_of_sample: None }
    }
}

impl<T> FromIterator<T> for InMemory<T> {
    fn from_iter<I: IntoIterator<Item = T>>(samples: I) -> Self {
        Vec::from_iter(samples).into()
    }
}

impl<T: Clone + Send + Sync + 'static> Dataset for InMemory<T> {
    type Item = T;

    fn len(&self) -> usize {
        self.samples.len()
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<T> {
        check_index(index, self.len()).map(|()| self.samples[index].clone())
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        let of_whole_samples = || Some(self.samples.iter().map(self.hash_of_sample?).collect());
        let hashes = inputs::of_usual_samples(&self.samples).or_else(of_whole_samples);
        Ok(hashes.and_then(unless_discrete))
    }
}

impl<D: Dataset + ?Sized> Dataset for Arc<D> {
    type Item = D::Item;

    fn len(&self) -> usize {
        D::len(self)
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<D::Item> {
        D::get(self, index, rng)
    }

    fn fingerprint(&self) -> u64 {
        D::fingerprint(self)
    }

    fn content_hashes(&self) -> Vec<u64> {
        D::content_hashes(self)
    }

    fn whole_hash(&self) -> Option<u64> {
        D::whole_hash(self)
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        D::sample_hashes(self)
    }
}

/// Inputs and targets that are already in memory, with the samples along their first axes.
#[derive(Clone, Debug)]
pub struct TensorDataset(Tensor, Tensor);

impl TensorDataset {
    /// Pairs up the rows of the two tensors.
    pub fn new(inputs: Tensor, targets: Tensor) -> Result<Self> {
        if inputs.rank() == 0 || inputs.dims().first() != targets.dims().first() {
            let (inputs, targets) = (inputs.dims(), targets.dims());
            return Err(Error::Data(format!(
                "inputs {inputs:?} and targets {targets:?} differ in their first axis"
            )));
        }
        Ok(Self(inputs.detach(), targets.detach()))
    }
}

impl Dataset for TensorDataset {
    type Item = (Tensor, Tensor);

    fn len(&self) -> usize {
        self.0.dims()[0]
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Self::Item> {
        Ok((self.0.get(index)?, self.1.get(index)?))
    }

    fn whole_hash(&self) -> Option<u64> {
        let tensors = [&self.0, &self.1];
        let bytes = tensors.map(|tensor| tensor.elem_count() * tensor.dtype().size_in_bytes());
        let is_small = bytes.iter().sum::<usize>() as u64 <= MAX_HASHED_BYTES;
        is_small.then(|| hash_numbers(tensors.map(hash_tensor)))
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        inputs::of_rows(&self.0).map(unless_discrete)
    }
}

/// See [`Dataset::augment`].
#[derive(Clone, Debug)]
pub struct Mapped<D, F>(D, F);

impl<D: Dataset, T, F: Fn(D::Item, &mut Rng) -> Result<T> + Send + Sync + 'static> Dataset
    for Mapped<D, F>
{
    type Item = T;

    fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<T> {
        self.1(self.0.get(index, rng)?, rng)
    }

    fn fingerprint(&self) -> u64 {
        self.0.fingerprint()
    }

    fn content_hashes(&self) -> Vec<u64> {
        self.0.content_hashes()
    }

    fn whole_hash(&self) -> Option<u64> {
        self.0.whole_hash()
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        self.0.sample_hashes()
    }
}

/// See [`Dataset::subset`] and [`Dataset::split`].
#[derive(Debug)]
pub struct Subset<D> {
    all: Arc<D>,
    indices: Arc<[usize]>,
}

impl<D> Subset<D> {
    /// Where its samples are in the whole dataset.
    pub fn indices(&self) -> &[usize] {
        &self.indices
    }
}

impl<D: Dataset> Subset<D> {
    /// The rest, and the held-out `fraction`.
    fn pair(all: D, groups: &Groups, fraction: f64, seed: u64) -> Result<(Self, Self)> {
        ensure_config!(
            groups.samples() == all.len(),
            "a split of {} samples needs as many keys, got {}",
            all.len(),
            groups.samples()
        );
        let (rest, held_out) = groups.split(fraction, seed)?;
        let all = Arc::new(all);
        Ok((
            Self { all: all.clone(), indices: rest.into() },
            Self { all, indices: held_out.into() },
        ))
    }
}

impl<D> Clone for Subset<D> {
    fn clone(&self) -> Self {
        Self { all: self.all.clone(), indices: self.indices.clone() }
    }
}

impl<D: Dataset> Dataset for Subset<D> {
    type Item = D::Item;

    fn len(&self) -> usize {
        self.indices.len()
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<D::Item> {
        check_index(index, self.len())?;
        self.all.get(self.indices[index], rng)
    }

    fn fingerprint(&self) -> u64 {
        hash_numbers(self.indices.iter().map(|&index| index as u64).chain([self.all.fingerprint()]))
    }

    fn content_hashes(&self) -> Vec<u64> {
        self.all.content_hashes()
    }

    fn whole_hash(&self) -> Option<u64> {
        self.all.whole_hash()
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        let hashes = self.all.sample_hashes()?;
        Ok(hashes.map(|all| self.indices.iter().map(|&index| all[index]).collect()))
    }
}

/// See [`Dataset::concat`].
#[derive(Clone, Debug)]
pub struct Concat<A, B>(A, B);

impl<A: Dataset, B: Dataset<Item = A::Item>> Dataset for Concat<A, B> {
    type Item = A::Item;

    fn len(&self) -> usize {
        self.0.len() + self.1.len()
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<A::Item> {
        match index.checked_sub(self.0.len()) {
            None => self.0.get(index, rng),
            Some(index) => self.1.get(index, rng),
        }
    }

    fn fingerprint(&self) -> u64 {
        xxh3_64([self.0.fingerprint(), self.1.fingerprint()].map(u64::to_le_bytes).as_flattened())
    }

    fn content_hashes(&self) -> Vec<u64> {
        [self.0.content_hashes(), self.1.content_hashes()].concat()
    }

    fn whole_hash(&self) -> Option<u64> {
        hash_known([self.0.whole_hash(), self.1.whole_hash()])
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        let both = self.0.sample_hashes()?.zip(self.1.sample_hashes()?);
        Ok(both.map(|(first, second)| [first, second].concat()))
    }
}

/// See [`Dataset::zip`].
#[derive(Clone, Debug)]
pub struct Zip<A, B>(A, B);

impl<A: Dataset, B: Dataset> Dataset for Zip<A, B> {
    type Item = (A::Item, B::Item);

    fn len(&self) -> usize {
        self.0.len()
    }

    fn get(&self, index: usize, rng: &mut Rng) -> Result<Self::Item> {
        Ok((self.0.get(index, rng)?, self.1.get(index, rng)?))
    }

    fn fingerprint(&self) -> u64 {
        hash_numbers([self.0.fingerprint(), self.1.fingerprint()])
    }

    fn content_hashes(&self) -> Vec<u64> {
        [self.0.content_hashes(), self.1.content_hashes()].concat()
    }

    fn whole_hash(&self) -> Option<u64> {
        hash_known([self.0.whole_hash(), self.1.whole_hash()])
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        let Some(first) = self.0.sample_hashes()? else { return Ok(None) };
        // Labels are discrete and so have no hashes. Anything else may be a second input.
        let Some(second) = self.1.sample_hashes()? else { return Ok(Some(first)) };
        let of_pair = |(first, second)| hash_numbers([first, second]);
        Ok(Some(first.into_iter().zip(second).map(of_pair).collect()))
    }
}

/// A change in one part is worth noticing even if the other part cannot tell.
pub(super) fn hash_known(parts: [Option<u64>; 2]) -> Option<u64> {
    parts.iter().any(Option::is_some).then(|| hash_numbers(parts.into_iter().flatten()))
}

pub(super) fn hash_numbers(numbers: impl IntoIterator<Item = u64>) -> u64 {
    let mut hash = Xxh3::new();
    numbers.into_iter().for_each(|number| hash.update(&number.to_le_bytes()));
    hash.digest()
}
