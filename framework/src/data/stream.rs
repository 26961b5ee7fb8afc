use std::sync::Arc;

use crate::Result;
use crate::nn::Rng;

/// A sample that has been read, with the work on it still to do.
pub(super) type Pending<T> = Box<dyn FnOnce(&mut Rng) -> Result<T> + Send>;
pub(super) type Pass<T> = Box<dyn Iterator<Item = Result<T>> + Send>;

/// Samples that can only be read in order, such as the lines of a file too large to index.
///
/// One thread at a time reads, so the order is fixed; what [`Self::map`] adds runs on all workers.
/// A resumed run reads the epoch again up to its position, without mapping what it skips.
///
/// ```
/// use candle_lightning::data::{DataLoader, Stream};
///
/// let numbers = Stream::new(|| Ok((0..1000u32).map(Ok))).map(|n| Ok(n as f32 / 1000.));
/// let loader = DataLoader::from_stream(numbers, 32).shuffle_buffer(100);
/// assert_eq!(loader.batches()?.epoch().count(), 32);
/// # Ok::<(), candle_lightning::Error>(())
/// ```
pub struct Stream<T> {
    pub(super) open: Arc<dyn Fn() -> Result<Pass<Pending<T>>> + Send + Sync>,
}

impl<T> Clone for Stream<T> {
    fn clone(&self) -> Self {
        Self { open: self.open.clone() }
    }
}

impl<T: Send + 'static> Stream<T> {
    /// `open` starts an epoch, and must give the same samples in the same order each time. A run that saves
    /// checkpoints also calls it to know the stream by its first samples.
    pub fn new<I>(open: impl Fn() -> Result<I> + Send + Sync + 'static) -> Self
    where
        I: Iterator<Item = Result<T>> + Send + 'static,
    {
        let pend = |sample: T| -> Pending<T> { Box::new(|_| Ok(sample)) };
        Self { open: Arc::new(move || Ok(Box::new(open()?.map(move |sample| sample.map(pend))))) }
    }

    /// Applies `f` to each sample as it is loaded.
    pub fn map<U: 'static>(self, f: impl Fn(T) -> Result<U> + Send + Sync + 'static) -> Stream<U> {
        self.augment(move |sample, _| f(sample))
    }

    /// [`Self::map`] with a generator that depends on the seed, the epoch and the sample's position.
    pub fn augment<U: 'static>(
        self,
        f: impl Fn(T, &mut Rng) -> Result<U> + Send + Sync + 'static,
    ) -> Stream<U> {
        let f = Arc::new(f);
        let extend = move |pending: Pending<T>| -> Pending<U> {
            let f = f.clone();
            Box::new(move |rng| f(pending(rng)?, rng))
        };
        let open = move || -> Result<Pass<Pending<U>>> {
            let extend = extend.clone();
            Ok(Box::new((self.open)()?.map(move |pending| pending.map(&extend))))
        };
        Stream { open: Arc::new(open) }
    }
}
