//! What the instances of a job tell each other. A process on its own passes straight through.

use std::collections::BTreeSet;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::session::Session;
use super::weights::SavedBuffers;
use crate::checkpoint::Tensors;
use crate::json::{self, Float};
use crate::metrics::Entry;
use crate::nn::precision::GradientSizes;
use crate::nn::update::sum_of_squares;
use crate::strategy::{Instances, Outcome};
use crate::{Error, Result};

/// Large enough to hide a network's latency, and small enough to stay in a cache.
const BUCKET_ELEMENTS: usize = 1 << 20;

/// What the others need of an [`Outcome`].
#[derive(Serialize, Deserialize)]
struct Summary {
    batch_idx: usize,
    samples: usize,
    loss: Option<(Float, f64)>,
    gradient_sizes: (u64, u64),
    logs: Vec<(String, Entry)>,
}

/// Refuses a job whose ranks disagree on `value`, with the names of the differences.
pub(super) fn require_same(
    instances: &Instances,
    value: impl FnOnce() -> Result<Value>,
) -> Result<()> {
    if instances.count() == 1 {
        return Ok(());
    }
    let all = instances.gather(value()?)?;
    let differences = |rank: usize| {
        json::differences_by(&all[0], &all[rank], &|key, first, other| {
            format!("{key} is {first} on rank 0 but {other} on rank {rank}")
        })
    };
    (1..all.len())
        .find_map(differences)
        .map_or(Ok(()), |found| Err(Error::Config(format!("the ranks differ: {found}"))))
}

impl Session {
    /// Adds the other instances' outcomes, in the order of the data, with their predictions if asked.
    pub fn merge_outcomes(
        &mut self,
        outcomes: &mut Vec<Outcome>,
        with_predictions: bool,
    ) -> Result<()> {
        let instances = &self.replicas.instances;
        if instances.count() == 1 {
            return Ok(());
        }
        let summary = |outcome: &Outcome| Summary {
            batch_idx: outcome.batch_idx,
            samples: outcome.samples,
            loss: outcome.loss.map(|(loss, weight)| (Float(loss), weight)),
            gradient_sizes: (outcome.gradient_sizes.total, outcome.gradient_sizes.large),
            logs: outcome.logs.clone(),
        };
        let all = self.profiler.time("exchange", || {
            instances.gather(outcomes.iter().map(summary).collect::<Vec<_>>())
        })?;
        let mut predictions = Tensors::new();
        if with_predictions {
            let own = outcomes
                .iter()
                .map(|outcome| (outcome.batch_idx.to_string(), outcome.outputs[0].1.clone()));
            predictions.extend(instances.gather_tensors(own.collect())?.into_iter().flatten());
        }
        let others = all.into_iter().enumerate().filter(|(rank, _)| *rank != instances.rank());
        outcomes.extend(others.flat_map(|(_, summaries)| summaries).map(
            |Summary { batch_idx, samples, loss, gradient_sizes: (total, large), logs }| Outcome {
                replica: 0,
                batch_idx,
                is_remote: true,
                samples,
                loss: loss.map(|(loss, weight)| (loss.0, weight)),
                outputs: predictions.remove_entry(&batch_idx.to_string()).into_iter().collect(),
                gradient_sizes: GradientSizes { total, large },
                spans: Vec::new(),
                op_costs: Default::default(),
                media: Vec::new(),
                logs,
                times: [Instant::now(); 3],
            },
        ));
        outcomes.sort_by_key(|outcome| outcome.batch_idx);
        Ok(())
    }

    /// Sums the first set of gradients over the instances, and returns the square of its norm.
    pub fn sum_over_instances(&mut self) -> Result<f64> {
        let (instances, gradients) = (&self.replicas.instances, &mut self.executor.gradients()[0]);
        // An instance may have had no batch, or none that reached a parameter.
        let missing = instances.gather(
            (0..self.run.parameters.len())
                .filter(|&index| !gradients.has(index))
                .collect::<BTreeSet<_>>(),
        )?;
        for &index in missing[instances.rank()]
            .iter()
            .filter(|index| !missing.iter().all(|missing| missing.contains(index)))
        {
            gradients.set(index, &self.run.parameters[index].tensor().zeros_like()?)?;
        }
        let mut pieces = gradients
            .iter_mut()
            .flatten()
            .flat_map(|sum| sum.chunks_mut(BUCKET_ELEMENTS))
            .peekable();
        let (mut own, mut sums, mut squares) = (Vec::new(), Vec::new(), 0.);
        while let Some(first) = pieces.next() {
            first.clone_into(&mut own);
            let mut bucket = vec![first];
            while let Some(piece) = pieces.next_if(|piece| {
                !self.options.reduces_separately && own.len() + piece.len() <= BUCKET_ELEMENTS
            }) {
                own.extend_from_slice(piece);
                bucket.push(piece);
            }
            sums.resize(own.len(), 0.);
            self.profiler.time("all-reduce", || instances.sum(&own, &mut sums))?;
            squares += sum_of_squares(&sums);
            bucket.into_iter().fold(&sums[..], |sums, piece| {
                piece.copy_from_slice(&sums[..piece.len()]);
                &sums[piece.len()..]
            });
        }
        Ok(squares)
    }

    /// Gives every instance the buffers of the job's first replica, and returns those it had.
    pub fn adopt_first_buffers(&self) -> Result<SavedBuffers> {
        let (instances, buffers) = (&self.replicas.instances, self.run.store.buffers(0));
        let saved = self.run.copy_buffers(usize::from(!instances.is_first()))?;
        let first = instances.tensors_from_first(
            buffers.iter().map(|(name, buffer)| (name.clone(), buffer.detach())).collect(),
        )?;
        if !instances.is_first() {
            super::saving::set_all(buffers, &first)?;
        }
        Ok(saved)
    }
}
