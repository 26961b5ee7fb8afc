//! A running loader.

use std::collections::VecDeque;
use std::iter::Peekable;
use std::marker::PhantomData;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::order::{Numbered, Ticket};
use super::workers::{Job, Planned, Workers};
use super::{DataLoader, Erased, Loader, Mode, restore};
use crate::data::Batch;
use crate::data::stream::Pass;
use crate::error::catch;
use crate::nn::Rng;
use crate::{Error, Result, json};

const PREFETCH_BYTES: usize = 32 << 20;
const PREFETCH_BATCHES: usize = 32;
const MAX_PREFETCH_BATCHES: usize = 256;

/// The next batch to deliver, numbered over all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Position {
    pub epoch: usize,
    pub batch: usize,
}

/// What a job makes, and where the loader stands once its batch is delivered.
type Loaded = (Payload, Position);

enum Payload {
    Batch(Box<dyn Batch>),
    Piece(Erased),
    /// The epoch has nothing for this rank.
    Nothing,
}

/// Cuts epoch after epoch into jobs, `pieces` for each batch.
struct Planner {
    loader: Loader,
    pieces: usize,
    position: Position,
    epoch: Option<Peekable<Pass<Numbered>>>,
    planned: VecDeque<Job<Loaded>>,
}

impl Planner {
    fn next_job(&mut self) -> Planned<Loaded> {
        if self.planned.is_empty() {
            self.plan_batch();
        }
        let job = self.planned.pop_front().expect("a batch has a job");
        let ends_epoch = self.planned.is_empty() && self.epoch.is_none();
        Planned { job, pauses: ends_epoch && self.loader.waits_for_epoch }
    }

    fn plan_batch(&mut self) {
        let epoch = if self.loader.repeats_first_epoch { 0 } else { self.position.epoch };
        let batches = self
            .epoch
            .get_or_insert_with(|| self.loader.plan_epoch(epoch, self.position.batch).peekable());
        match batches.next() {
            Some(Err(error)) => self.planned.push_back(Box::new(|| Err(error))),
            Some(Ok((number, tickets))) if batches.peek().is_some() => {
                self.position.batch = number + 1;
                self.plan_pieces(tickets, epoch);
            }
            last => {
                (self.position, self.epoch) =
                    (Position { epoch: self.position.epoch + 1, batch: 0 }, None);
                let after = self.position;
                match last {
                    Some(Ok((_, tickets))) => self.plan_pieces(tickets, epoch),
                    _ => self
                        .planned
                        .extend((0..self.pieces).map(|_| -> Job<_> {
                            Box::new(move || Ok((Payload::Nothing, after)))
                        })),
                }
            }
        }
    }

    fn plan_pieces(&mut self, tickets: Vec<Ticket>, epoch: usize) {
        let (piece_len, mut tickets) = (tickets.len().div_ceil(self.pieces), tickets.into_iter());
        for _ in 0..self.pieces {
            let (tickets, after): (Vec<_>, _) =
                (tickets.by_ref().take(piece_len).collect(), self.position);
            let (load, seed) = (self.loader.load.clone(), self.loader.seed.unwrap_or(0));
            let join = (self.pieces == 1).then(|| self.loader.join_for_device().clone());
            self.planned.push_back(Box::new(move || {
                let (first, piece) =
                    (tickets.first().map(|ticket| ticket.index), load(tickets, seed, epoch)?);
                let Some(join) = join else { return Ok((Payload::Piece(piece), after)) };
                let batch = catch(|| join(vec![piece])).map_err(|error| {
                    Error::Data(format!(
                        "cannot make the batch that starts with sample {}: {error}",
                        first.unwrap_or(0)
                    ))
                })?;
                Ok((Payload::Batch(batch), after))
            }));
        }
    }
}

/// [`Batches`] without its type.
pub(crate) struct Feed {
    loader: Loader,
    workers: Workers<Loaded>,
    pieces: usize,
    /// Batches to load ahead while they are small.
    eager: usize,
    position: Position,
    /// The latest epoch of which a batch has been asked for.
    begun_epoch: Option<usize>,
    has_failed: bool,
}

impl Feed {
    /// Starts loading at `position`. `burst` is how many batches the consumer takes in a row.
    pub fn start(loader: &Loader, position: Position, burst: usize) -> Result<Self> {
        loader.validate()?;
        let pieces = if loader.mode == Mode::Async { 1 } else { loader.workers.max(1) };
        let mut planner = Planner {
            loader: loader.clone(),
            pieces,
            position,
            epoch: None,
            planned: VecDeque::new(),
        };
        let (init, seed) = (loader.worker_init.clone(), loader.seed.unwrap_or(0));
        let init = move |worker: usize| {
            init.as_ref().map_or(Ok(()), |init| {
                init(worker, &mut Rng::keyed(seed, "worker", [worker as u64, 0]))
            })
        };
        let workers =
            Workers::start(loader.workers, Box::new(move || planner.next_job()), Arc::new(init))?;
        let eager = burst.clamp(PREFETCH_BATCHES, MAX_PREFETCH_BATCHES);
        let feed = Self {
            loader: loader.clone(),
            workers,
            pieces,
            eager,
            position,
            begun_epoch: None,
            has_failed: false,
        };
        if !loader.waits_for_epoch {
            feed.workers.resume();
        }
        feed.load_ahead(PREFETCH_BYTES);
        Ok(feed)
    }

    pub fn loader(&self) -> &Loader {
        &self.loader
    }

    pub fn position(&self) -> Position {
        self.position
    }

    fn load_ahead(&self, batch_bytes: usize) {
        if self.loader.mode != Mode::Sync {
            let busy = 2 * self.loader.workers.max(1) / self.pieces;
            let fitting = (PREFETCH_BYTES / batch_bytes).min(self.eager).max(busy);
            let ahead = self.loader.prefetch.unwrap_or(fitting);
            self.workers
                .allow(ahead * self.pieces, (ahead / 2).max(busy.min(ahead - 1)) * self.pieces);
        }
    }

    /// The next batch of `epoch`, or `None` once the loader has moved past that epoch.
    pub fn next_in(&mut self, epoch: usize) -> Result<Option<Box<dyn Batch>>> {
        if self.position.epoch != epoch {
            return Ok(None);
        }
        if std::mem::replace(&mut self.has_failed, true) {
            return Err(Error::Data(
                "the loader has failed before; resume a new one from its state".into(),
            ));
        }
        if self.begun_epoch.replace(epoch) != Some(epoch) {
            self.workers.resume();
        }
        self.workers.allow(self.pieces, 0);
        let (mut batch, mut pieces, mut after) = (None, Vec::new(), self.position);
        for _ in 0..self.pieces {
            let payload;
            (payload, after) = self.workers.receive()?;
            match payload {
                Payload::Batch(whole) => batch = Some(whole),
                Payload::Piece(piece) => pieces.push(piece),
                Payload::Nothing => {}
            }
        }
        if !pieces.is_empty() {
            batch = Some(catch(|| self.loader.join_for_device()(pieces))?);
        }
        (self.position, self.has_failed) = (after, false);
        let tensors = batch.iter_mut().flat_map(|batch| batch.tensors_mut());
        let bytes: usize =
            tensors.map(|tensor| tensor.elem_count() * tensor.dtype().size_in_bytes()).sum();
        // A batch that lists no tensors could be of any size.
        self.load_ahead(if bytes == 0 { PREFETCH_BYTES } else { bytes });
        Ok(batch)
    }
}

/// A [`DataLoader`] at work. Its threads last from epoch to epoch, until it is dropped.
pub struct Batches<B> {
    feed: Feed,
    batch: PhantomData<fn() -> B>,
}

/// Where a loader stands: plain data, to store with any serde format. It counts the batches that
/// were delivered, not those that were loaded ahead.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoaderState {
    position: Position,
    loader: Value,
}

fn identity(loader: &Loader) -> Value {
    json!({ "seed": loader.seed.unwrap_or(0), "drop_last": loader.drop_last, "data": loader.identity() })
}

impl<B: Batch> Batches<B> {
    pub(super) fn start(loader: &DataLoader<B>, state: Option<&LoaderState>) -> Result<Self> {
        if let Some(changes) = state.and_then(|state| {
            json::differences(&state.loader, &identity(&loader.inner), json::Keys::Shared)
        }) {
            return Err(Error::Config(format!("cannot resume the loader: {changes}")));
        }
        let position = state.map(|state| state.position).unwrap_or_default();
        Ok(Self { feed: Feed::start(&loader.inner, position, 0)?, batch: PhantomData })
    }

    /// The epoch of the next batch, from 0. It advances as an epoch's last batch is delivered.
    pub fn current_epoch(&self) -> usize {
        self.feed.position.epoch
    }

    /// The rest of the current epoch's batches. An error ends them.
    pub fn epoch(&mut self) -> impl Iterator<Item = Result<B>> {
        let mut epoch = Some(self.current_epoch());
        std::iter::from_fn(move || {
            let batch = self.feed.next_in(epoch?).inspect_err(|_| epoch = None).transpose()?;
            Some(batch.map(|batch| restore(batch)))
        })
    }

    /// The state to give [`DataLoader::resume`].
    pub fn state(&self) -> LoaderState {
        LoaderState { position: self.feed.position, loader: identity(&self.feed.loader) }
    }
}
