//! Having the optimizer change every copy of the weights.

use super::Turn;
use crate::nn::Gradients;
use crate::strategy::Updater;
use crate::strategy::call::TurnStart;
use crate::{Error, Result};

impl Turn<'_> {
    pub(super) fn apply_in_groups(
        &mut self,
        sets: &mut [Gradients],
        groups: Option<&[usize]>,
    ) -> Result<()> {
        if self.state.facts.is_none() {
            return Err(Error::other(
                "the strategy must reduce the gradients before it applies them",
            ));
        }
        if self.state.is_rejected {
            return Ok(());
        }
        self.align_copies()?;
        self.hand_out_mean(sets);
        let trained = std::mem::take(&mut self.state.trained);
        match groups {
            None => self.update(sets, &trained)?,
            Some(groups) => {
                for group in 0..=groups.iter().copied().max().unwrap_or(0) {
                    let mut members = trained.clone();
                    members.retain(|&position| groups[position] == group);
                    self.update(sets, &members)?;
                }
            }
        }
        self.state.trained = trained;
        self.state.has_changed_weights = true;
        Ok(())
    }

    /// An optimizer may overwrite its gradient, so on the CPU each copy of the weights needs its own.
    fn hand_out_mean(&mut self, sets: &mut [Gradients]) {
        let Updater { rules, has_equal_copies, stopwatch, .. } = &mut *self.updater;
        let has_copies = *has_equal_copies || rules.options.independent_replicas;
        let Some((first, others)) = sets.split_first_mut() else { return };
        if has_copies && !self.state.is_per_replica && !first.is_on_device() {
            stopwatch.time("reduction", || {
                for other in others {
                    other.copy_from(first);
                }
            });
        }
    }

    /// Updates the parameters at these `positions`, in every replica that has a gradient.
    fn update(&mut self, sets: &mut [Gradients], positions: &[usize]) -> Result<()> {
        let TurnStart { optimizer_idx, global_step, .. } = self.state.start;
        let optimizer = self.host.optimizer();
        let Updater { states, stopwatch, unchecked, .. } = &mut *self.updater;
        let norm = unchecked.latest_norm();
        for (replica, states) in states.iter_mut().enumerate() {
            let shares_first_set = !self.state.is_per_replica && sets[0].is_on_device();
            let own_sets = &mut sets[if shares_first_set { 0 } else { replica }..];
            let state = &mut states[optimizer_idx];
            stopwatch.time("update", || {
                state.update(optimizer, positions, own_sets, norm, global_step)
            })?;
        }
        Ok(())
    }
}
