//! Keeping a run's weights and buffers in order.

use std::sync::atomic::Ordering;

use candle_core::{DType, Tensor, Var};

use super::fit::Fit;
use super::run::Run;
use super::session::Session;
use crate::Result;
use crate::data::loader::{Feed, Position};
use crate::module::Stage;
use crate::nn::context;
use crate::nn::precision::Half;
use crate::step::Place;

/// Buffers, and their values at some time.
pub(super) struct SavedBuffers(Vec<(Var, Tensor)>);

impl SavedBuffers {
    pub fn restore(&self) -> Result<()> {
        Ok(self.0.iter().try_for_each(|(buffer, saved)| buffer.set(saved))?)
    }
}

impl Run {
    pub(super) fn copy_buffers(&self, replicas: usize) -> Result<SavedBuffers> {
        let buffers = (0..replicas).flat_map(|replica| self.store.buffers(replica));
        buffers
            .map(|(_, buffer)| Ok((buffer.clone(), buffer.detach().copy()?)))
            .collect::<Result<_>>()
            .map(SavedBuffers)
    }

    /// Hooks and checkpoints reach only the first replica's parameters, so unshared ones take them over.
    pub(super) fn align_copies(&mut self) -> Result<()> {
        if self.has_copies && self.may_have_changed_weights.swap(false, Ordering::Relaxed) {
            for parameter in &self.parameters {
                parameter.copies()[1..].iter().try_for_each(|copy| {
                    copy.set(&parameter.tensor().detach().to_device(copy.device())?)
                })?;
            }
        }
        Ok(())
    }

    /// Before the first update in a precision whose weights have 16 bits.
    pub(super) fn round_weights(&self, format: Half) -> Result<()> {
        for parameter in self.store().parameters() {
            let weights = parameter.tensor();
            weights.set(&weights.detach().to_dtype(format.dtype())?.to_dtype(DType::F32)?)?;
        }
        Ok(())
    }
}

impl Fit<'_> {
    /// Makes the first replica's running statistics the means over an epoch of batches.
    pub fn renew_batch_norms(&mut self) -> Result<()> {
        let Session { run, replicas, .. } = &self.session;
        if !run.store.buffers(0).iter().any(|(name, _)| name.ends_with("running_var")) {
            return Ok(());
        }
        let (epoch, global_step) = (run.progress.epoch + 1, run.progress.global_step);
        let mut feed = Feed::start(self.train.loader(), Position { epoch, batch: 0 }, 0)?;
        for (batch_idx, batch) in std::iter::from_fn(|| feed.next_in(epoch).transpose()).enumerate()
        {
            let place = Place { epoch, global_step, batch_idx, ..Place::default() };
            let task =
                replicas.task(run, Stage::Train, (place, batch_idx), replicas.deliver(batch?, 0)?);
            context::with_batch_norm_momentum(1. / (batch_idx + 1) as f64, || task.run_forward())?;
        }
        Ok(())
    }
}
