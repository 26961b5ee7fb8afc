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
        self.restore_rows(sets)?;
        self.hand_out_means(sets);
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

    /// An optimizer may overwrite its gradient, so on the host each copy of the weights needs its own.
    fn hand_out_means(&mut self, sets: &mut [Gradients]) {
        let has_copies = self.updater.has_equal_copies() || !self.updater.rules.trains_model();
        let Updater { pools, stopwatch, .. } = &mut *self.updater;
        for mean in self.state.means.iter().filter(|_| has_copies) {
            if let [first, others @ ..] = &mut sets[pools[mean.pool].sets.clone()]
                && !first.is_on_device()
                && !others.is_empty()
            {
                stopwatch
                    .time("reduction", || others.iter_mut().for_each(|one| one.copy_from(first)));
            }
        }
    }

    /// Updates the parameters at these `positions`, in every team that has a mean gradient.
    fn update(&mut self, sets: &mut [Gradients], positions: &[usize]) -> Result<()> {
        let TurnStart { optimizer_idx, global_step, .. } = self.state.start;
        let optimizer = self.host.optimizer();
        let Updater { rules, states, pools, stopwatch, unchecked, .. } = &mut *self.updater;
        let norm = unchecked.latest_norm();
        for (team, states) in rules.teams.iter().zip(states) {
            let first = team.replicas.start;
            let mut means = self.state.means.iter();
            let Some(mean) = means.find(|mean| pools[mean.pool].replicas.contains(&first)) else {
                continue;
            };
            let own = if sets[0].is_on_device() { mean.sets(pools) } else { first..sets.len() };
            let state = &mut states[optimizer_idx];
            stopwatch.time("update", || {
                state.update(optimizer, positions, &mut sets[own], norm, global_step)
            })?;
        }
        Ok(())
    }
}
