//! What the processes learn of each other's micro batches.

use candle_core::{DType, Device, Tensor};

use super::Turn;
use crate::distributed::Instances;
use crate::nn::internal::context::BatchStatistic;
use crate::strategy::Updater;
use crate::strategy::exchange::{self, Facts, SentStatistic};
use crate::{Error, Result};

impl Turn<'_> {
    /// Has batch norms take in the statistics of this process's micro batches, or else keeps those for the exchange.
    pub(super) fn collect_statistics(&mut self) -> Result<()> {
        let Some(buffers) = &self.updater.shared_buffers else { return Ok(()) };
        let mut own = Vec::new();
        for outcome in &mut self.state.outcomes {
            for statistic in std::mem::take(&mut outcome.statistics.deferred) {
                match buffers.position_of(&statistic).filter(|_| buffers.spans_processes()) {
                    Some(position) => self.state.statistics.push(SentStatistic {
                        batch_idx: outcome.batch_idx,
                        position,
                        values: statistic.batch.to_dtype(DType::F32)?.to_vec1()?,
                        momentum: statistic.momentum,
                    }),
                    None => own.push(statistic),
                }
            }
        }
        buffers.take_in(own)
    }

    /// Adds to `own` what every exchange carries.
    pub(super) fn own_facts(&mut self, own: Facts) -> Facts {
        Facts {
            has_more_data: self.host.has_more_data(),
            statistics: std::mem::take(&mut self.state.statistics),
            failure: self
                .state
                .failure
                .as_ref()
                .map(|error| word_of_failure(&self.updater.instances, error)),
            ..own
        }
    }

    /// Also brings in the other processes' outcomes.
    pub(super) fn exchange_facts(&mut self, own: Facts) -> Result<()> {
        let own = self.own_facts(own);
        let Updater { instances, stopwatch, .. } = &mut *self.updater;
        let outcomes = &mut self.state.outcomes;
        let facts = match instances.count() {
            1 => own,
            _ => stopwatch.time("exchange", || exchange::share(instances, outcomes, own))?,
        };
        self.accept_facts(facts)
    }

    /// Acts on the `facts` of the whole job.
    pub(super) fn accept_facts(&mut self, mut facts: Facts) -> Result<()> {
        if let Some(message) = facts.failure {
            if !self.state.has_changed_weights {
                self.host.note_common_failure();
            }
            return Err(self.state.failure.take().unwrap_or(Error::Data(message)));
        }
        if let Some(buffers) = &self.updater.shared_buffers {
            let receive = |SentStatistic { position, values, momentum, .. }| {
                let running =
                    buffers.at(position).expect("all ranks have the same buffers").clone();
                let batch = Tensor::new(values, &Device::Cpu)?.to_dtype(running.dtype())?;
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
