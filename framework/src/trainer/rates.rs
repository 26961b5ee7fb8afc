//! Schedules during a run.

use super::run::Run;
use crate::Result;
use crate::optim::Timeline;

impl Run {
    /// Gives the optimizers the rates of the current update.
    pub(super) fn schedule_rates(&mut self) -> Result<()> {
        let (progress, steps_per_epoch) = (&self.progress, self.steps_per_epoch);
        let now = Timeline {
            step: progress.rates_step,
            epoch: progress.epoch,
            steps_per_epoch,
            total_steps: progress.total_steps,
        };
        self.updaters
            .iter_mut()
            .try_for_each(|updater| updater.schedule(&now, progress.rates_blend))
    }

    /// Shows schedules the metrics that they watch, if this epoch has logged them.
    pub(super) fn feed_schedules(&mut self) -> Result<()> {
        let (epoch_start, mut updaters) = (
            self.progress.global_step - self.progress.epoch_steps,
            std::mem::take(&mut self.updaters),
        );
        let result = updaters.iter_mut().flat_map(|updater| updater.schedules_mut()).try_for_each(
            |schedule| {
                let watched =
                    schedule.watches().map(|name| self.monitored(name)).transpose()?.flatten();
                let is_from_closing = |step| {
                    self.progress.validated_at[0] == Some(step)
                        && self.progress.validated_at[1] != Some(step)
                        && step < self.progress.global_step
                };
                if let Some((value, _)) =
                    watched.filter(|&(_, step)| step > epoch_start && !is_from_closing(step))
                {
                    schedule.observe(value);
                }
                Ok(())
            },
        );
        self.updaters = updaters;
        result
    }

    pub(super) fn note_validation(&mut self) {
        let step = Some(self.progress.global_step);
        self.progress.validated_at =
            [step, if self.is_closing() { self.progress.validated_at[1] } else { step }];
        self.progress.is_validation_due = false;
        self.revision += 1;
    }
}
