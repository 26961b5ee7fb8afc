//! A run's optimizers, with the rates that their schedules have come to.

use std::collections::BTreeSet;

use super::Run;
use crate::nn::Parameter;
use crate::optim::{Optimizers, SavedSchedule, Schedule, ScheduledOptimizer, Timeline};
use crate::progress::Progress;
use crate::tensors::unique_names;
use crate::{Result, console, ensure_config};

/// It is empty outside training.
#[derive(Default)]
pub(crate) struct Rates {
    optimizers: Vec<ScheduledOptimizer>,
}

impl Rates {
    pub fn new(
        configs: &Optimizers,
        parameters: &[Parameter],
        global_batch_size: usize,
    ) -> Result<Self> {
        ensure_config!(!configs.0.is_empty(), "the module has no optimizer");
        ensure_config!(
            !parameters.is_empty(),
            "the module has no parameters; take them from the VarBuilder that `new` gets"
        );
        let mut optimizers = Vec::new();
        for config in &configs.0 {
            optimizers.push(ScheduledOptimizer::new(config, parameters, global_batch_size)?);
        }
        Ok(Self { optimizers })
    }

    /// In the order of their turns.
    pub fn optimizers(&self) -> &[ScheduledOptimizer] {
        &self.optimizers
    }

    /// Each optimizer's rate under its type, then those of its groups.
    pub fn by_name(&self) -> Vec<(String, f64)> {
        let names = unique_names(self.optimizers.iter().map(ScheduledOptimizer::name));
        let mut rates = Vec::new();
        for (name, optimizer) in names.iter().zip(&self.optimizers) {
            for (group, lr) in optimizer.learning_rates() {
                rates.push((format!("{}{group}", name.replace('#', "-")), lr));
            }
        }
        rates
    }

    /// Sets the rates of the update that `progress` has come to.
    pub fn schedule(&mut self, progress: &Progress, steps_per_epoch: Option<usize>) -> Result<()> {
        let now = Timeline {
            step: progress.rates_step,
            epoch: progress.epoch,
            steps_per_epoch,
            total_steps: progress.total_steps,
        };
        for optimizer in &mut self.optimizers {
            optimizer.schedule(&now, progress.rates_blend)?;
        }
        Ok(())
    }

    /// For a resumed run that is now to take `total_steps`, or to go on without end. Schedules that go by the run's
    /// length are stretched over it, and one with a length of its own must leave a rate to train at.
    pub fn extend(
        &self,
        progress: &mut Progress,
        steps_per_epoch: Option<usize>,
        total_steps: Option<usize>,
    ) -> Result<()> {
        let Some(first_total) = progress.total_steps else { return Ok(()) };
        let end = total_steps.unwrap_or(first_total.saturating_mul(2));
        if end <= first_total || first_total == 0 {
            return Ok(());
        }
        let epoch_at =
            |step: usize| steps_per_epoch.map_or(progress.epoch, |steps| step / steps.max(1));
        let factor = |schedule: &dyn Schedule, step, total| {
            schedule.factor(&Timeline {
                step,
                epoch: epoch_at(step),
                steps_per_epoch,
                total_steps: Some(total),
            })
        };
        let new_total = total_steps.unwrap_or(first_total);
        let steps = [first_total / 2, first_total, first_total.midpoint(end), end - 1];
        let mut is_stretched = false;
        for optimizer in &self.optimizers {
            let [rate, decay] = optimizer.schedules();
            for (schedule, step) in
                [rate, decay].into_iter().flat_map(|one| steps.map(|step| (one, step)))
            {
                is_stretched |=
                    factor(schedule, step, first_total)? != factor(schedule, step, new_total)?;
            }
            let has_run_out = factor(rate, first_total.max(end - 2), new_total)? == 0.
                && factor(rate, end - 1, new_total)? == 0.;
            ensure_config!(
                !has_run_out,
                "the schedule comes down to a rate of 0 before the run ends, so the updates after that would change \
             nothing; set scheduler.total_steps to the run's new length, or choose another scheduler"
            );
        }
        if is_stretched {
            console::info(format_args!(
                "The schedule is stretched from {first_total} to {new_total} updates."
            ));
            progress.total_steps = total_steps;
        }
        Ok(())
    }

    pub fn forget_scores(&mut self) {
        self.optimizers
            .iter_mut()
            .flat_map(ScheduledOptimizer::schedules_mut)
            .for_each(|schedule| schedule.forget_scores());
    }

    pub fn override_lr(&mut self, lr: Option<f64>) {
        for optimizer in &mut self.optimizers {
            optimizer.override_lr(lr);
        }
    }

    /// The metrics that schedules watch.
    pub fn watched_metrics(&self) -> BTreeSet<String> {
        let schedules = self.optimizers.iter().flat_map(ScheduledOptimizer::schedules);
        schedules.filter_map(|schedule| schedule.watches()).map(String::from).collect()
    }

    /// Shows a metric to the schedules that watch it.
    pub fn observe(&mut self, metric: &str, value: f64) {
        for schedule in self.optimizers.iter_mut().flat_map(ScheduledOptimizer::schedules_mut) {
            if schedule.watches() == Some(metric) {
                schedule.observe(value);
            }
        }
    }

    pub fn load_schedules(&mut self, optimizer_idx: usize, saved: &[SavedSchedule]) -> Result<()> {
        self.optimizers[optimizer_idx].load_schedules(saved)
    }
}

impl Run {
    /// Tells schedules the goals of the metrics that they watch, as far as those have been logged.
    pub(crate) fn aim_schedules(&mut self) -> Result<()> {
        for schedule in self.rates.optimizers.iter_mut().flat_map(ScheduledOptimizer::schedules_mut)
        {
            if let Some(goal) = schedule.watches().and_then(|name| self.logs.goals.of(name)) {
                schedule.aim(goal)?;
            }
        }
        Ok(())
    }
}
