//! The loader: `order` decides which samples make each batch, and `workers` loads them.

mod feed;
mod order;
mod probe;
mod workers;

use std::any::Any;
use std::marker::PhantomData;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::batch::{Finish, Unfinished};
use super::stream::{Pass, Pending};
use super::{Batch, Collate, Dataset, Stream};
use crate::distributed::Instances;
use crate::error::catch;
use crate::nn::{Rng, memory};
use crate::{Error, Result, check_count, ensure_config};
pub use feed::{Batches, LoaderState};
pub(crate) use feed::{Feed, Position};
use order::Ticket;
pub(crate) use order::{Order, Repetition};
pub(crate) use probe::Probe;

const MAX_BATCH_SIZE: usize = 1 << 20;
const MAX_WORKERS: usize = 256;
const DEFAULT_SHUFFLE_BUFFER: usize = 10_000;

/// How a loader's workers divide the work. The batches are the same in every mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// The workers share each batch when it is asked for, and load nothing ahead.
    Sync,
    /// Each worker loads whole batches ahead. Under a Trainer that stops at the end of an epoch.
    #[default]
    Async,
    /// The workers load ahead in pieces, which are regrouped. Large batches come sooner this way,
    /// and fewer are in memory.
    Rebatched,
}

/// A value whose type only the functions of the same [`Loader`] know.
type Erased = Box<dyn Any + Send>;

fn restore<T: 'static>(erased: Erased) -> T {
    *erased.downcast().expect("a loader's functions agree on their types")
}

fn check_memory(samples: usize, bytes_each: usize) -> Result<()> {
    let bytes = samples.saturating_mul(bytes_each);
    // The samples are still there while they are joined.
    if memory::fits(bytes.saturating_mul(2)) {
        return Ok(());
    }
    let refusal = memory::refusal(format_args!("a batch of {samples} samples"), bytes);
    Err(Error::Data(format!("{refusal}; lower data.batch_size")))
}

#[derive(Clone)]
enum Source {
    Indexed { len: usize, fingerprint: u64 },
    Stream(Arc<dyn Fn() -> Result<Pass<Erased>> + Send + Sync>),
}

type Load = dyn Fn(Vec<Ticket>, u64, usize) -> Result<Erased> + Send + Sync;
type Join = dyn Fn(Vec<Erased>) -> Result<Box<dyn Batch>> + Send + Sync;
type WorkerInit = dyn Fn(usize, &mut Rng) -> Result<()> + Send + Sync;

/// A [`DataLoader`] without its types.
#[derive(Clone)]
pub(crate) struct Loader {
    source: Source,
    /// From tickets, the seed and the epoch to a piece: a vector of samples.
    load: Arc<Load>,
    /// From pieces to a batch.
    join: Arc<Join>,
    /// [`Self::join`] that leaves its last step for a GPU, if it has such a step.
    join_for_gpu: Option<Arc<Join>>,
    /// Whether its batches go to a GPU. They must then be [delivered](super::deliver) before they are used.
    pub is_for_gpu: bool,
    worker_init: Option<Arc<WorkerInit>>,
    workers: usize,
    mode: Mode,
    /// Rank and number of ranks.
    shard: (usize, usize),
    /// The batches in a row that each rank takes.
    shard_run: usize,
    pub batch_size: usize,
    pub order: Order,
    pub drop_last: bool,
    pub whole_updates: bool,
    /// For messages.
    pub name: String,
    pub seed: Option<u64>,
    pub prefetch: Option<usize>,
    /// The most batches in an epoch.
    pub limit: usize,
    /// An epoch is cut down to a multiple of this many batches.
    pub multiple: usize,
    pub repetition: Repetition,
    /// Whether every epoch is the first again, as for evaluation.
    pub repeats_first_epoch: bool,
    /// Whether nothing of an epoch is read before its first batch is asked for. A hook may change
    /// the data between epochs.
    pub waits_for_epoch: bool,
    /// See [`Dataset::content_hashes`].
    content_hashes: Arc<dyn Fn() -> Vec<u64> + Send + Sync>,
    /// See [`Dataset::whole_hash`].
    whole_hash: Arc<dyn Fn() -> Option<u64> + Send + Sync>,
}

impl Loader {
    pub fn samples(&self) -> Option<usize> {
        match self.source {
            Source::Indexed { len, .. } => Some(len),
            Source::Stream(_) => None,
        }
    }

    pub fn content_hashes(&self) -> Vec<u64> {
        (self.content_hashes)()
    }

    pub fn whole_hash(&self) -> Option<u64> {
        (self.whole_hash)()
    }

    /// Batches in an epoch, over all ranks; unknown for a stream.
    pub fn len(&self) -> Option<usize> {
        let (samples, size) = (self.samples()?, self.batch_size.max(1));
        let batches = if self.drop_last { samples / size } else { samples.div_ceil(size) };
        Some(batches.min(self.limit) / self.multiple * self.multiple * self.repetition.times)
    }

    pub fn validate(&self) -> Result<()> {
        check_count("data.batch_size", self.batch_size, MAX_BATCH_SIZE)?;
        ensure_config!(
            self.workers <= MAX_WORKERS,
            "data.workers must be at most {MAX_WORKERS}, got {}",
            self.workers
        );
        self.prefetch
            .map_or(Ok(()), |batches| check_count("a loader's prefetch", batches, 1 << 16))?;
        let (rank, ranks) = self.shard;
        ensure_config!(
            rank < ranks,
            "a loader's rank must be below the number of ranks, got {rank} of {ranks}"
        );
        self.order.validate(self.samples())
    }

    /// Keeps the batches that go to this instance's `replicas`.
    pub fn share_among(&mut self, instances: &Instances, replicas: usize) -> Result<()> {
        if instances.count() > 1 {
            ensure_config!(
                self.shard == (0, 1),
                "the Trainer divides the data among the ranks, so leave out the loader's `shard`"
            );
            (self.shard, self.shard_run) = ((instances.rank(), instances.count()), replicas);
        }
        Ok(())
    }

    /// Undoes [`Self::share_among`].
    pub fn of_all(&self, instances: &Instances) -> Self {
        let shard = if instances.count() > 1 { (0, 1) } else { self.shard };
        Self { shard, ..self.clone() }
    }

    fn join_for_device(&self) -> &Arc<Join> {
        self.join_for_gpu.as_ref().filter(|_| self.is_for_gpu).unwrap_or(&self.join)
    }

    /// The first samples as a batch, loaded on this thread.
    pub fn first_batch(&self) -> Result<Box<dyn Batch>> {
        let plain = Self {
            workers: 0,
            order: Order::Sequential,
            limit: usize::MAX,
            multiple: 1,
            repetition: Repetition::NONE,
            shard: (0, 1),
            ..self.clone()
        };
        Feed::start(&plain, Position::default(), 0)?
            .next_in(0)?
            .ok_or_else(|| Error::Data("the data has no batch".into()))
    }

    /// As many batches, but all one batch of noise, which is never loaded again.
    pub fn synthetic(self) -> Result<Self> {
        let mut batch = self.first_batch()?;
        super::fill_with_noise(&mut *batch)?;
        let batch: Arc<dyn Batch> = batch.into();
        self.repeating(move || Box::new(super::Repeated(batch.clone())))
    }

    fn repeating(self, batch: impl Fn() -> Box<dyn Batch> + Send + Sync + 'static) -> Result<Self> {
        ensure_config!(
            self.len().is_some() || self.limit < usize::MAX,
            "synthetic data in place of a stream needs a limit on the batches"
        );
        let len = self.samples().unwrap_or(self.limit.saturating_mul(self.batch_size));
        Ok(Self {
            source: Source::Indexed { len, fingerprint: u64::MAX },
            load: Arc::new(|_, _, _| Ok(Box::new(()))),
            join: Arc::new(move |_| Ok(batch())),
            join_for_gpu: None,
            workers: 0,
            order: Order::Sequential,
            content_hashes: Arc::new(Vec::new),
            whole_hash: Arc::new(|| None),
            ..self
        })
    }

    /// Everything that decides which samples are in which batch, except the seed.
    pub fn identity(&self) -> Value {
        let fingerprint = match self.source {
            Source::Indexed { fingerprint, .. } => fingerprint,
            Source::Stream(_) => 0,
        };
        let mut identity = json!({
            "samples": self.samples(),
            "fingerprint": format!("{fingerprint:016x}"),
            "batch_size": self.batch_size,
            "order": self.order.describe(self.samples().is_none()),
            "shard": format!("{} of {}", self.shard.0, self.shard.1),
        });
        if let Repetition { batches, times: times @ 2.. } = self.repetition {
            identity["repetition"] = json!(format!("{times} updates on each {batches} batches"));
        }
        identity
    }
}

/// Turns a dataset or a stream into batches of type `B`.
///
/// By default it keeps the order, keeps a short last batch, and loads ahead on one worker thread.
pub struct DataLoader<B> {
    pub(crate) inner: Loader,
    batch: PhantomData<fn() -> B>,
}

impl<B> Clone for DataLoader<B> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), batch: PhantomData }
    }
}

impl<B: Batch> DataLoader<B> {
    /// Batches of `batch_size` samples: the micro batch that one replica takes at a time.
    pub fn new<D: Dataset<Item: Collate<Batch = B>>>(dataset: D, batch_size: usize) -> Self {
        Self::indexed(dataset, batch_size, Collate::collate, Collate::bytes)
    }

    /// [`Self::new`] with a function that makes a batch of samples.
    pub fn with_collate<D: Dataset<Item: Send + 'static>>(
        dataset: D,
        batch_size: usize,
        collate: impl Fn(Vec<D::Item>) -> Result<B> + Send + Sync + 'static,
    ) -> Self {
        Self::indexed(dataset, batch_size, collate, |_| 0)
    }

    fn indexed<D: Dataset<Item: Send + 'static>>(
        dataset: D,
        batch_size: usize,
        collate: impl Fn(Vec<D::Item>) -> Result<B> + Send + Sync + 'static,
        bytes_of: fn(&D::Item) -> usize,
    ) -> Self {
        let source = Source::Indexed { len: dataset.len(), fingerprint: dataset.fingerprint() };
        let dataset = Arc::new(dataset);
        let (in_parts, whole) = (dataset.clone(), dataset.clone());
        let get = move |ticket: Ticket, rng: &mut Rng| dataset.get(ticket.index, rng);
        Self::assemble(source, batch_size, get, collate, bytes_of).with(|loader| {
            loader.content_hashes = Arc::new(move || in_parts.content_hashes());
            loader.whole_hash = Arc::new(move || whole.whole_hash());
        })
    }

    /// Batches of `batch_size` samples from a stream.
    pub fn from_stream<T: Collate<Batch = B>>(stream: Stream<T>, batch_size: usize) -> Self {
        let erase =
            |pending: Result<Pending<T>>| pending.map(|pending| Box::new(pending) as Erased);
        let source = Source::Stream(Arc::new(move || Ok(Box::new((stream.open)()?.map(erase)))));
        let finish = |ticket: Ticket, rng: &mut Rng| {
            restore::<Pending<T>>(ticket.record.expect("streams fill tickets"))(rng)
        };
        Self::assemble(source, batch_size, finish, T::collate, T::bytes)
    }

    /// Gives the same batch `batches` times an epoch without loading anything: synthetic data that
    /// stays on the device, for timing a model alone.
    pub fn repeating(batch: B, batches: usize) -> Self
    where
        B: Clone,
    {
        let source = Source::Indexed { len: batches, fingerprint: 0 };
        Self::assemble(source, 1, |_, _| Ok(()), move |_| Ok(batch.clone()), |_| 0).workers(0)
    }

    fn assemble<T: Send + 'static>(
        source: Source,
        batch_size: usize,
        get: impl Fn(Ticket, &mut Rng) -> Result<T> + Send + Sync + 'static,
        collate: impl Fn(Vec<T>) -> Result<B> + Send + Sync + 'static,
        bytes_of: fn(&T) -> usize,
    ) -> Self {
        let load = move |tickets: Vec<Ticket>, seed, epoch: usize| -> Result<Erased> {
            let load_one = |ticket: Ticket| {
                let (index, mut rng) =
                    (ticket.index, Rng::keyed(seed, "sample", [epoch as u64, ticket.key]));
                catch(|| get(ticket, &mut rng))
                    .map_err(|source| Error::Sample { index, source: source.into() })
            };
            let count = tickets.len();
            let mut samples = Vec::with_capacity(count);
            for ticket in tickets {
                let sample = load_one(ticket)?;
                if samples.is_empty() {
                    check_memory(count, bytes_of(&sample))?;
                }
                samples.push(sample);
            }
            Ok(Box::new(samples))
        };
        let join = move |pieces: Vec<Erased>| -> Result<Box<dyn Batch>> {
            Ok(Box::new(collate(pieces.into_iter().flat_map(restore::<Vec<T>>).collect())?))
        };
        let inner = Loader {
            source,
            load: Arc::new(load),
            join: Arc::new(join),
            join_for_gpu: None,
            is_for_gpu: false,
            worker_init: None,
            workers: 1,
            mode: Mode::default(),
            shard: (0, 1),
            shard_run: 1,
            batch_size,
            order: Order::Sequential,
            drop_last: false,
            whole_updates: false,
            name: "the dataset".into(),
            seed: None,
            prefetch: None,
            limit: usize::MAX,
            multiple: 1,
            repetition: Repetition::NONE,
            repeats_first_epoch: false,
            waits_for_epoch: false,
            content_hashes: Arc::new(Vec::new),
            whole_hash: Arc::new(|| None),
        };
        Self { inner, batch: PhantomData }
    }

    fn with(mut self, change: impl FnOnce(&mut Loader)) -> Self {
        change(&mut self.inner);
        self
    }

    /// Applies `f` to each batch as part of loading it.
    pub fn map_batch<C: Batch>(
        self,
        f: impl Fn(B) -> Result<C> + Send + Sync + 'static,
    ) -> DataLoader<C> {
        let join = self.inner.join.clone();
        let join =
            move |pieces| -> Result<Box<dyn Batch>> { Ok(Box::new(f(restore(join(pieces)?))?)) };
        DataLoader {
            inner: Loader { join: Arc::new(join), join_for_gpu: None, ..self.inner },
            batch: PhantomData,
        }
    }

    /// [`Self::map_batch`], except that a Trainer with a GPU first takes the batch there. Pictures that
    /// `f` normalises then travel in eight bits. This holds only for a loader's last map.
    pub fn map_on_device<C: Batch>(
        self,
        f: impl Fn(B) -> Result<C> + Send + Sync + 'static,
    ) -> DataLoader<C> {
        let f = Arc::new(f);
        let on_host = f.clone();
        let finish: Arc<Finish> = Arc::new(move |batch| Ok(Box::new(f(restore(batch))?)));
        let join = self.inner.join.clone();
        let join_for_gpu = move |pieces| -> Result<Box<dyn Batch>> {
            Ok(Box::new(Unfinished { batch: join(pieces)?, finish: finish.clone() }))
        };
        self.map_batch(move |batch| on_host(batch))
            .with(|loader| loader.join_for_gpu = Some(Arc::new(join_for_gpu)))
    }

    /// Whether each epoch has a new order. A stream is shuffled through a buffer of 10,000 samples.
    pub fn shuffle(self, shuffle: bool) -> Self {
        let order = if shuffle { Order::Shuffled { buffer: None } } else { Order::Sequential };
        self.with(|loader| loader.order = order)
    }

    /// Shuffles a stream through a buffer of this many samples.
    pub fn shuffle_buffer(self, samples: usize) -> Self {
        self.with(|loader| loader.order = Order::Shuffled { buffer: Some(samples) })
    }

    /// Draws samples with replacement, in proportion to `weights`, one for each sample. An epoch
    /// has as many draws as the dataset has samples.
    pub fn weighted(self, weights: &[f64]) -> Self {
        self.with(|loader| loader.order = Order::weighted(weights))
    }

    /// Shuffles, but puts samples of similar `lengths` in one batch, so that there is little
    /// padding. Samples are sorted within pools of 64 batches.
    pub fn bucket_by_length(self, lengths: &[usize]) -> Self {
        self.with(|loader| loader.order = Order::Bucketed(lengths.into()))
    }

    /// Whether to leave out a short last batch.
    pub fn drop_last(self, drop_last: bool) -> Self {
        self.with(|loader| loader.drop_last = drop_last)
    }

    /// Whether a Trainer leaves out what does not fill an epoch's last update.
    pub fn whole_updates(self, whole_updates: bool) -> Self {
        self.with(|loader| loader.whole_updates = whole_updates)
    }

    /// What messages call the data: its file, say.
    pub fn named(self, name: impl std::fmt::Display) -> Self {
        self.with(|loader| loader.name = name.to_string())
    }

    /// Loads the first batch, and from then on gives that one for every batch without loading anything.
    pub fn repeat_first(self) -> Result<Self>
    where
        B: Clone,
    {
        let first: B = restore(self.inner.first_batch()?);
        Ok(Self {
            inner: self.inner.repeating(move || Box::new(first.clone()))?,
            batch: PhantomData,
        })
    }

    /// The number of threads that load; with 0, whoever asks for a batch loads it.
    pub fn workers(self, workers: usize) -> Self {
        self.with(|loader| loader.workers = workers)
    }

    /// How the workers divide the work.
    pub fn mode(self, mode: Mode) -> Self {
        self.with(|loader| loader.mode = mode)
    }

    /// The most batches to load ahead. By default that is two for each worker, and more while they
    /// fit in 32 MiB.
    pub fn prefetch(self, batches: usize) -> Self {
        self.with(|loader| loader.prefetch = Some(batches))
    }

    /// Runs `init` once on each worker, with its number and a generator seeded for it.
    pub fn worker_init(
        self,
        init: impl Fn(usize, &mut Rng) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.with(|loader| loader.worker_init = Some(Arc::new(init)))
    }

    /// The seed of the order and of augmentation. By default it is the Trainer's, or else 0.
    pub fn seed(self, seed: u64) -> Self {
        self.with(|loader| loader.seed = Some(seed))
    }

    /// Keeps every batch whose number leaves `rank` when divided by `ranks`. The shards are
    /// disjoint and never padded, so some ranks may have one batch fewer.
    pub fn shard(self, rank: usize, ranks: usize) -> Self {
        self.with(|loader| loader.shard = (rank, ranks))
    }

    /// This rank's batches in an epoch; unknown for a stream.
    pub fn batches_per_epoch(&self) -> Option<usize> {
        let (rank, ranks) = self.inner.shard;
        self.inner.len().map(|batches| batches.saturating_sub(rank).div_ceil(ranks.max(1)))
    }

    /// Starts the workers at the beginning of the first epoch.
    pub fn batches(&self) -> Result<Batches<B>> {
        Batches::start(self, None)
    }

    /// Starts the workers where [`Batches::state`] was taken. A different dataset, batch size,
    /// order, seed or shard is refused.
    pub fn resume(&self, state: &LoaderState) -> Result<Batches<B>> {
        Batches::start(self, Some(state))
    }
}
