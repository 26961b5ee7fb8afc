//! A run's optimizers, with the rates that their schedules have come to.

use std::collections::BTreeSet;

use crate::nn::Parameter;
use crate::optim::{Optimizers, SavedSchedule, ScheduledOptimizer, Timeline};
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

    /// A schedule keeps the length that its run was first started with, so a longer run outlives it.
    pub fn warn_of_outlived_schedules(
        &self,
        progress: &Progress,
        steps_per_epoch: Option<usize>,
        total_steps: usize,
    ) {
        let Some(first_total) = progress.total_steps.filter(|&first| first < total_steps) else {
            return;
        };
        let step = total_steps - 1;
        let epoch = steps_per_epoch.map_or(progress.epoch, |steps| step / steps.max(1));
        for optimizer in &self.optimizers {
            let [schedule, _] = optimizer.schedules();
            let factor = |total| {
                schedule
                    .factor(&Timeline { step, epoch, steps_per_epoch, total_steps: Some(total) })
                    .ok()
            };
            if let Some(last) =
                factor(first_total).filter(|&last| Some(last) != factor(total_steps))
            {
                console::warn_on_first_rank(format_args!(
                    "the schedule ends at step {first_total}, as the run was first planned to, and then stays at {} \
                     times the rate; to stretch it over all {total_steps} updates, set scheduler.total_steps",
                    console::number(last)
                ));
            }
        }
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
