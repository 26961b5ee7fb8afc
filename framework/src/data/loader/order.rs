//! Which samples make each batch of an epoch. Saved positions rely on these orders, so they must
//! never change.

use std::sync::Arc;

use rand::RngCore;

use super::{DEFAULT_SHUFFLE_BUFFER, Erased, Loader, Source};
use crate::data::dataset::hash_numbers;
use crate::data::permutation::Permutation;
use crate::data::stream::Pass;
use crate::error::catch;
use crate::nn::Rng;
use crate::{Error, Result, check_count, ensure_config};

const POOL_BATCHES: usize = 64;

#[derive(Clone)]
pub(crate) enum Order {
    Sequential,
    Shuffled {
        buffer: Option<usize>,
    },
    /// The running totals of the weights.
    Weighted(Arc<[f64]>),
    /// The lengths of the samples.
    Bucketed(Arc<[usize]>),
}

impl Order {
    pub(super) fn weighted(weights: &[f64]) -> Self {
        // A negative weight spoils the total, which `validate` then refuses.
        let add = |total: &mut f64, &weight: &f64| {
            *total += if weight >= 0. { weight } else { f64::NAN };
            Some(*total)
        };
        Self::Weighted(weights.iter().scan(0., add).collect())
    }

    pub(super) fn validate(&self, samples: Option<usize>) -> Result<()> {
        let (what, count) = match self {
            Self::Sequential | Self::Shuffled { buffer: None } => return Ok(()),
            Self::Shuffled { buffer: Some(buffer) } => {
                ensure_config!(
                    samples.is_none(),
                    "a shuffle buffer is for streams; a dataset takes shuffle(true)"
                );
                return check_count("a shuffle buffer", *buffer, 1 << 28);
            }
            Self::Weighted(totals) => {
                let is_usable = totals.last().is_some_and(|total| total.is_finite() && *total > 0.);
                ensure_config!(
                    is_usable,
                    "sampling weights must be finite, not negative, and not all zero"
                );
                ("sampling weights", totals.len())
            }
            Self::Bucketed(lengths) => ("lengths to bucket by", lengths.len()),
        };
        let Some(samples) = samples else {
            return Err(Error::Config(format!("a stream cannot take {what}")));
        };
        ensure_config!(count == samples, "there are {count} {what} for {samples} samples");
        Ok(())
    }

    pub(super) fn describe(&self, is_stream: bool) -> String {
        match self {
            Self::Sequential => "sequential".into(),
            Self::Shuffled { buffer } if is_stream => {
                format!("shuffled in {}", buffer.unwrap_or(DEFAULT_SHUFFLE_BUFFER))
            }
            Self::Shuffled { .. } => "shuffled".into(),
            Self::Weighted(totals) => format!(
                "weighted {:016x}",
                hash_numbers(totals.iter().map(|total| total.to_bits()))
            ),
            Self::Bucketed(lengths) => {
                format!("bucketed {:016x}", hash_numbers(lengths.iter().map(|&len| len as u64)))
            }
        }
    }
}

/// Each run of so many `batches` is given this many `times` in a row.
#[derive(Clone, Copy)]
pub(crate) struct Repetition {
    pub batches: usize,
    pub times: usize,
}

impl Repetition {
    pub const NONE: Self = Self { batches: 1, times: 1 };

    /// The number that the batch with this `number` would have without it.
    fn original(self, number: usize) -> usize {
        number / (self.batches * self.times) * self.batches + number % self.batches
    }
}

/// A batch to load, and its number.
pub(super) type Numbered = (usize, Vec<Ticket>);

/// A sample to load.
pub(super) struct Ticket {
    pub index: usize,
    /// Keys the sample's randomness: its index, or its draw if it can be drawn twice.
    pub key: u64,
    /// What a stream has read of it.
    pub record: Option<Erased>,
}

impl Ticket {
    pub fn at(index: usize) -> Self {
        Self { index, key: index as u64, record: None }
    }

    /// Opens a stream, and reads it record by record.
    pub fn of_stream(open: &dyn Fn() -> Result<Pass<Erased>>) -> Pass<Self> {
        let mut records =
            catch(open).unwrap_or_else(|error| Box::new(std::iter::once(Err(error)))).fuse();
        Box::new((0..).map_while(move |index| {
            let record = catch(|| records.next().transpose()).transpose()?;
            let record = record.map_err(|source| Error::Sample { index, source: source.into() });
            Some(record.map(|record| Self { record: Some(record), ..Self::at(index) }))
        }))
    }
}

impl Loader {
    /// This rank's batches of `epoch`, from number `first` on, each with its number.
    pub(super) fn plan_epoch(&self, epoch: usize, first: usize) -> Pass<Numbered> {
        let (seed, (rank, ranks), size) = (self.seed.unwrap_or(0), self.shard, self.batch_size);
        let rng = move |purpose, at: usize| Rng::keyed(seed, purpose, [epoch as u64, at as u64]);
        let run = self.shard_run;
        let is_wanted = move |number: usize| number >= first && number / run % ranks == rank;
        let samples = match &self.source {
            Source::Indexed { len, .. } => *len,
            Source::Stream(open) => {
                let tickets = Ticket::of_stream(&**open);
                let batches = self.batch_stream(tickets, rng("shuffle", 0)).enumerate();
                let wanted =
                    batches.filter(move |(number, batch)| batch.is_err() || is_wanted(*number));
                return Box::new(wanted.map(|(number, batch)| Ok((number, batch?))));
            }
        };
        let (order, shuffled) = (self.order.clone(), Permutation::new(samples, rng("shuffle", 0)));
        let mut pool = (usize::MAX, Vec::new());
        let numbers = (first..self.len().unwrap_or(0)).filter(move |number| is_wanted(*number));
        let repetition = self.repetition;
        Box::new(numbers.map(move |in_epoch| {
            let number = repetition.original(in_epoch);
            let positions = number * size..samples.min((number + 1) * size);
            let tickets = match &order {
                Order::Sequential => positions.map(Ticket::at).collect(),
                Order::Shuffled { .. } => {
                    positions.map(|position| Ticket::at(shuffled.get(position))).collect()
                }
                Order::Weighted(totals) => {
                    let mut rng = rng("draw", number);
                    positions
                        .map(|at| Ticket { key: at as u64, ..Ticket::at(draw(totals, &mut rng)) })
                        .collect()
                }
                Order::Bucketed(lengths) => {
                    let (pool_number, start) =
                        (number / POOL_BATCHES, number / POOL_BATCHES * POOL_BATCHES * size);
                    if pool.0 != pool_number {
                        let members = (start..samples.min(start + POOL_BATCHES * size))
                            .map(|at| shuffled.get(at));
                        pool = (
                            pool_number,
                            bucket(members.collect(), lengths, size, rng("pool", pool_number)),
                        );
                    }
                    positions.map(|position| Ticket::at(pool.1[position - start])).collect()
                }
            };
            Ok((in_epoch, tickets))
        }))
    }

    fn batch_stream(&self, mut tickets: Pass<Ticket>, rng: Rng) -> Pass<Vec<Ticket>> {
        if let Order::Shuffled { buffer } = self.order {
            tickets = shuffle_through(tickets, buffer.unwrap_or(DEFAULT_SHUFFLE_BUFFER), rng);
        }
        let batches = Box::new(groups(tickets, self.batch_size, self.drop_last).take(self.limit));
        Box::new(groups(batches, self.multiple, true).flat_map(|group| match group {
            Ok(batches) => batches.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }))
    }
}

fn draw(totals: &[f64], rng: &mut Rng) -> usize {
    let total = totals[totals.len() - 1];
    let point = (rng.next_u64() >> 11) as f64 / (1u64 << 53) as f64 * total;
    totals.partition_point(|&so_far| so_far <= point && so_far < total)
}

/// Sorts a pool by length and shuffles its whole batches. What is left over for a short batch is
/// set aside first, so that `drop_last` does not always drop the longest samples.
fn bucket(mut members: Vec<usize>, lengths: &[usize], size: usize, rng: Rng) -> Vec<usize> {
    let whole = members.len() / size;
    let left_over = members.split_off(whole * size);
    members.sort_by_key(|&index| lengths[index]);
    let order = Permutation::new(whole, rng);
    (0..whole)
        .flat_map(|batch| &members[order.get(batch) * size..][..size])
        .copied()
        .chain(left_over)
        .collect()
}

fn shuffle_through<T: Send + 'static>(
    mut items: Pass<T>,
    capacity: usize,
    mut rng: Rng,
) -> Pass<T> {
    let mut buffer = Vec::new();
    Box::new(std::iter::from_fn(move || {
        for item in items.by_ref().take(capacity - buffer.len()) {
            match item {
                Ok(item) => buffer.push(item),
                Err(error) => return Some(Err(error)),
            }
        }
        let chosen = rng.next_u64().checked_rem(buffer.len() as u64)?;
        Some(Ok(buffer.swap_remove(chosen as usize)))
    }))
}

fn groups<T: Send + 'static>(mut items: Pass<T>, size: usize, only_whole: bool) -> Pass<Vec<T>> {
    let least = if only_whole { size } else { 1 };
    Box::new(std::iter::from_fn(move || {
        let group: Result<Vec<T>> = items.by_ref().take(size).collect();
        group.map(|group| (group.len() >= least).then_some(group)).transpose()
    }))
}
