//! An update on the CPU: the tensors are locked, and split into pieces for all threads.

use std::ops::Range;

use candle_core::Tensor;

use super::slot::{Part, Slot};
use super::storage::{Storage, Sums, add_sums};
use crate::Result;
use crate::nn::internal::gradients::stored;
use crate::nn::{self, Gradients};
use crate::optim::workload::Workload;
use crate::optim::{Optimizer, Shard, UpdateStep};

/// One parameter's update.
pub(super) struct Job<'a> {
    pub position: usize,
    pub slot: &'a Slot,
    pub rule: &'a dyn Optimizer,
    pub step: UpdateStep,
    /// Keys its stochastic rounding, which is the same on every replica.
    pub rounding_stream: u64,
}

/// What one thread updates at a time.
struct Piece<'a> {
    /// Its index in [`Pieces::groups`].
    group: usize,
    /// Where it starts in the parameter.
    offset: usize,
    shard: Shard<'a>,
}

struct Pieces<'a> {
    workload: Workload<Piece<'a>>,
    /// The job of each group of pieces that sums such as LAMB's norms run over: one whole copy of a
    /// parameter, or all of its shards.
    groups: Vec<&'a Job<'a>>,
}

/// One piece's share of the sums that its rule needs.
struct PartialSums {
    group: usize,
    offset: usize,
    sums: Sums,
}

/// Updates each copy of the weights from the set of `gradients` with the same index.
pub(super) fn update(jobs: &[Job], gradients: &mut [Gradients], storage: &Storage) -> Result<()> {
    let gradients = gradients_in_order(jobs, gradients);
    nn::with_slices_mut(&tensors_in_order(jobs), |tensors| {
        let mut pieces = Pieces::split(jobs, tensors, gradients);
        let partial_sums = pieces.update(storage);
        if let Some(totals) = pieces.add_up(partial_sums, storage)? {
            pieces.finish(&totals, storage);
        }
        Ok(())
    })?
}

/// Each of a job's parts that has elements, with the number of its copy.
fn parts_of<'a>(job: &Job<'a>) -> impl Iterator<Item = (usize, &'a Part)> + use<'a> {
    job.slot.parts.iter().enumerate().filter(|(_, part)| !part.elements.is_empty())
}

/// For each part of each job, the weights and then the state.
fn tensors_in_order<'a>(jobs: &[Job<'a>]) -> Vec<&'a Tensor> {
    let parts = jobs.iter().flat_map(parts_of);
    parts.flat_map(|(_, part)| part.tensors()).collect()
}

/// For each part of each job, its gradient. The jobs are in the order of their positions.
fn gradients_in_order<'a>(jobs: &[Job], sets: &'a mut [Gradients]) -> Vec<&'a mut [f32]> {
    let mut wanted = Vec::new();
    for job in jobs {
        let place = |(local, part): (usize, &Part)| {
            (local, job.position, part.in_sum(&sets[local], job.position))
        };
        wanted.extend(parts_of(job).map(place));
    }
    let all = 0..sets[0].len();
    let mut sums: Vec<_> =
        sets.iter_mut().map(|set| stored(set, all.clone()).enumerate()).collect();
    let take = |(local, position, elements): (usize, usize, Range<usize>)| {
        let sum = sums[local].find(|(at, _)| *at == position).and_then(|(_, sum)| sum);
        &mut sum.expect("every copy has the gradients of the first")[elements]
    };
    wanted.into_iter().map(take).collect()
}

impl<'a> Pieces<'a> {
    fn split(
        jobs: &'a [Job<'a>],
        tensors: Vec<&'a mut [f32]>,
        gradients: Vec<&'a mut [f32]>,
    ) -> Self {
        let elements: usize = gradients.iter().map(|gradient| gradient.len()).sum();
        let mut pieces = Self { workload: Workload::new(2 * elements), groups: Vec::new() };
        let mut tensors = tensors.into_iter();
        let mut gradients = gradients.into_iter();
        for job in jobs {
            if job.slot.is_sharded {
                pieces.groups.push(job);
            }
            for (_, part) in parts_of(job) {
                if !job.slot.is_sharded {
                    pieces.groups.push(job);
                }
                let shard = Shard {
                    weights: tensors.next().unwrap_or_default(),
                    gradient: gradients.next().unwrap_or_default(),
                    state: tensors.by_ref().take(part.state.len()).collect(),
                };
                pieces.add_part(shard, part.elements.start);
            }
        }
        pieces
    }

    /// Adds a part, which starts at `offset` in its parameter, to the latest group.
    fn add_part(&mut self, mut rest: Shard<'a>, offset: usize) {
        let group = self.groups.len() - 1;
        let part_len = rest.weights.len();
        let piece_len = self.workload.piece_len(part_len);
        self.workload.add((0..part_len).step_by(piece_len).map(|start| {
            let len = piece_len.min(part_len - start);
            let shard = Shard {
                weights: take_front(&mut rest.weights, len),
                gradient: take_front(&mut rest.gradient, len),
                state: rest.state.iter_mut().map(|state| take_front(state, len)).collect(),
            };
            Piece { group, offset: offset + start, shard }
        }));
    }

    /// The first pass, which is the only one for most rules.
    fn update(&mut self, storage: &Storage) -> Vec<PartialSums> {
        self.workload.run(|piece| {
            let job = self.groups[piece.group];
            let Some(sums) = job.rule.update(&job.step, &mut piece.shard) else {
                round(storage, job, piece);
                return None;
            };
            Some(PartialSums { group: piece.group, offset: piece.offset, sums })
        })
    }

    /// The totals of each group that needs a second pass, unless none does.
    fn add_up(
        &self,
        mut partial_sums: Vec<PartialSums>,
        storage: &Storage,
    ) -> Result<Option<Vec<Option<Sums>>>> {
        // A process whose share is empty cannot tell that its rule needs sums, so all ask.
        let sharding = storage.sharding.as_ref().filter(|one| one.group.processes().count() > 1);
        if partial_sums.is_empty() && sharding.is_none() {
            return Ok(None);
        }
        // A fixed order gives every copy of a parameter the same totals.
        partial_sums.sort_by_key(|partial| (partial.group, partial.offset));
        let mut totals: Vec<Option<Sums>> = vec![None; self.groups.len()];
        for partial in partial_sums {
            let total = totals[partial.group].get_or_insert_default();
            *total = add_sums(*total, partial.sums);
        }
        if let Some(sharding) = sharding {
            let all = 0..self.groups.len();
            let sharded: Vec<_> = all.filter(|&group| self.groups[group].slot.is_sharded).collect();
            let own = sharded.iter().map(|&group| totals[group].unwrap_or_default()).collect();
            for (group, total) in sharded.into_iter().zip(sharding.add_up(own)?) {
                if totals[group].is_some() {
                    totals[group] = Some(total);
                }
            }
        }
        Ok(Some(totals))
    }

    /// The second pass.
    fn finish(&mut self, totals: &[Option<Sums>], storage: &Storage) {
        self.workload.run(|piece| {
            let job = self.groups[piece.group];
            job.rule.finish(&job.step, totals[piece.group]?, &mut piece.shard);
            round(storage, job, piece);
            Some(())
        });
    }
}

fn take_front<'a>(rest: &mut &'a mut [f32], len: usize) -> &'a mut [f32] {
    rest.split_off_mut(..len).expect("a piece lies within its part")
}

/// Rounds what is kept in 16 bits.
fn round(storage: &Storage, job: &Job, piece: &mut Piece) {
    if let Some(rounding) = storage.weight_rounding {
        rounding.forked(job.rounding_stream).apply_serial(piece.shard.weights, piece.offset);
    }
    for (index, state) in piece.shard.state.iter_mut().enumerate() {
        if storage.half_state.contains(&job.slot.state_names[index]) {
            let rounding = storage.state_rounding.forked(job.rounding_stream).forked(index as u64);
            rounding.apply_serial(state, piece.offset);
        }
    }
}
