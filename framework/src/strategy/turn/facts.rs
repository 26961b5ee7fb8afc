//! What the processes learn of each other's micro batches.

use candle_core::DType;

use super::Turn;
use crate::distributed::Instances;
use crate::nn::internal::context::BatchStatistic;
use crate::nn::internal::device::{self, Readings};
use crate::nn::internal::flat;
use crate::optim::follow;
use crate::strategy::Updater;
use crate::strategy::exchange::{self, Facts, SentStatistic};
use crate::{Error, Result};

impl Turn<'_> {
    /// Has norms take in the statistics of this process's micro batches, or else keeps those for the exchange.
    pub(super) fn collect_statistics(&mut self) -> Result<()> {
        let Some(buffers) = &self.updater.shared_buffers else {
            let outcomes = self.state.outcomes.iter_mut();
            return outcomes
                .flat_map(|outcome| std::mem::take(&mut outcome.statistics.deferred))
                .try_for_each(|one| follow(&one.running, &one.batch, 1. - one.momentum));
        };
        let mut own = Vec::new();
        for outcome in &mut self.state.outcomes {
            for statistic in std::mem::take(&mut outcome.statistics.deferred) {
                let Some(position) =
                    buffers.position_of(&statistic).filter(|_| buffers.spans_processes())
                else {
                    own.push(statistic);
                    continue;
                };
                let BatchStatistic { batch, momentum, .. } = statistic;
                let mut sent = SentStatistic {
                    batch_idx: outcome.batch_idx,
                    position,
                    values: Vec::new(),
                    momentum,
                };
                let readings =
                    device::cuda_takes(&batch).then(|| Readings::of(&batch)).transpose()?;
                if readings.is_none() {
                    sent.values = batch.to_dtype(DType::F32)?.to_vec1()?;
                }
                self.state.statistics.push((sent, readings));
            }
        }
        buffers.take_in(own)
    }

    /// Adds to `own` what every exchange carries.
    fn own_facts(&mut self, own: Facts) -> Result<Facts> {
        let read = |(sent, readings): (SentStatistic, Option<Readings>)| match readings {
            Some(readings) => Ok(SentStatistic { values: readings.get()?, ..sent }),
            None => Ok(sent),
        };
        Ok(Facts {
            has_more_data: self.host.has_more_data(),
            statistics: self.state.statistics.drain(..).map(read).collect::<Result<_>>()?,
            failure: self
                .state
                .failure
                .as_ref()
                .map(|error| word_of_failure(&self.updater.instances, error)),
            ..own
        })
    }

    /// Also brings in the other processes' outcomes.
    pub(super) fn exchange_facts(&mut self, own: Facts) -> Result<()> {
        let own = self.own_facts(own)?;
        let Updater { instances, stopwatch, .. } = &mut *self.updater;
        let outcomes = &mut self.state.outcomes;
        let facts = match instances.count() {
            1 => own,
            _ => stopwatch.time("exchange", || exchange::share(instances, outcomes, own))?,
        };
        self.accept_facts(facts)
    }

    /// Acts on the `facts` of the whole job.
    fn accept_facts(&mut self, mut facts: Facts) -> Result<()> {
        if let Some(message) = facts.failure {
            if !self.state.has_changed_weights {
                self.host.note_common_failure();
            }
            return Err(self.state.failure.take().unwrap_or(Error::Data(message)));
        }
        if let Some(buffers) =
            self.updater.shared_buffers.as_ref().filter(|_| !facts.statistics.is_empty())
        {
            // They go to a GPU in one piece.
            let all = facts.statistics.iter().flat_map(|one| one.values.iter().copied()).collect();
            let all = flat::from_host(all, self.updater.store.device())?;
            let mut start = 0;
            let receive = |SentStatistic { position, values, momentum, .. }| {
                let running =
                    buffers.at(position).expect("all ranks have the same buffers").clone();
                let batch = all.narrow(0, start, values.len())?.to_dtype(running.dtype())?;
                start += values.len();
                Ok(BatchStatistic { running, batch, momentum })
            };
            buffers
                .take_in(facts.statistics.drain(..).map(receive).collect::<Result<Vec<_>>>()?)?;
        }
        self.state.facts = Some(facts);
        Ok(())
    }
}

/// Whether bad data or a failed step is to blame, which leave a run as it was after its last update.
pub(crate) fn is_of_one_batch(error: &Error) -> bool {
    matches!(error, Error::Sample { .. } | Error::Data(_) | Error::Replica { .. })
}

/// What the other processes are told of such an `error` of this one.
pub(crate) fn word_of_failure(instances: &Instances, error: &Error) -> String {
    format!("rank {} has failed: {error}", instances.rank())
}
