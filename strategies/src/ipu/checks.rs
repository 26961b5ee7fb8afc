//! The hardware's rules.

use candle_lightning::strategy::{OutputMode, Reduction};
use candle_lightning::{Result, check_count, console, ensure_config};

use super::{Execution, Ipu, PerIpu};

/// The most that one process can drive.
const MAX_IPUS: usize = 64;

impl Ipu {
    /// What can be told without the model.
    pub(super) fn check(&self) -> Result<()> {
        let ipus = self.ipus();
        check_count("strategy.ipus_per_replica", ipus, MAX_IPUS)?;
        let placed =
            self.stages.iter().map(|stage| stage.ipu.saturating_add(1)).max().unwrap_or(ipus);
        ensure_config!(
            placed == ipus,
            "strategy.stages uses {placed} IPUs, but strategy.ipus_per_replica is {ipus}"
        );
        self.check_ipu_count("strategy", self.local_replicas(), self.auto_round_num_ipus)?;
        self.check_ipu_count(
            "strategy.inference",
            self.inference_replicas(),
            self.inference.auto_round_num_ipus.unwrap_or(self.auto_round_num_ipus),
        )?;
        check_count(
            "strategy.inference.device_iterations",
            self.inference_iterations(),
            1_000_000,
        )?;
        self.check_outputs(
            "strategy",
            self.output_mode,
            self.device_iterations,
            self.is_pipelined(true),
        )?;
        self.check_outputs(
            "strategy.inference",
            self.inference.output_mode,
            self.inference_iterations(),
            self.is_pipelined(false),
        )?;

        ensure_config!(
            self.execution != Execution::Phased
                && self.inference.execution != Some(Execution::Phased),
            "phased execution swaps layers through off-chip memory, which a CPU does not have; use sharded"
        );
        ensure_config!(
            self.reduction == Reduction::Mean || self.mean.is_none(),
            "strategy.mean has no effect when strategy.reduction is sum"
        );
        ensure_config!(
            self.memory_mb > 0.,
            "strategy.memory_mb must be above 0, got {}",
            self.memory_mb
        );
        if let PerIpu::Each(values) = &self.available_memory_proportion {
            ensure_config!(
                values.len() == ipus,
                "strategy.available_memory_proportion has {} values for {ipus} IPUs",
                values.len()
            );
        }
        for proportion in (0..ipus).map(|ipu| self.available_memory_proportion.of(ipu)) {
            ensure_config!(
                (0.0..=1.0).contains(&proportion),
                "strategy.available_memory_proportion must be within 0..=1, got {proportion}"
            );
        }
        Ok(())
    }

    fn check_ipu_count(&self, section: &str, replicas: usize, rounds_up: bool) -> Result<()> {
        check_count(&format!("{section}.replicas"), replicas, MAX_IPUS)?;
        let (each, total) = (self.ipus(), self.ipus() * replicas);
        let needs =
            format!("{section}.replicas = {replicas} with {each} IPUs each needs {total} IPUs");
        ensure_config!(
            total <= MAX_IPUS,
            "{needs}, but a process has {MAX_IPUS}; use at most {} replicas, or more instances",
            MAX_IPUS / each
        );
        ensure_config!(
            total.is_power_of_two() || rounds_up,
            "{needs}, but they come in powers of two; use {} or {} in all, or set {section}.auto_round_num_ipus",
            total.next_power_of_two() / 2,
            total.next_power_of_two()
        );
        Ok(())
    }

    fn check_outputs(
        &self,
        section: &str,
        mode: Option<OutputMode>,
        iterations: usize,
        is_pipelined: bool,
    ) -> Result<()> {
        let Some(OutputMode::EveryN(n)) = mode else { return Ok(()) };
        ensure_config!(
            n > 0 && iterations.is_multiple_of(n),
            "{section}.output_mode.every_n = {n} must divide the {iterations} device iterations"
        );
        ensure_config!(
            !is_pipelined,
            "{section}.output_mode cannot be every_n in a pipeline over several IPUs; use all, final or sum"
        );
        Ok(())
    }

    pub(super) fn check_stages(&self, stages: usize, is_training: bool) -> Result<()> {
        let (least, accumulation) = (2 * stages - 1, self.gradient_accumulation);
        ensure_config!(
            !(is_training && self.is_pipelined(true)) || accumulation >= least,
            "a pipeline of {least} stages ({stages} forward and {} backward) needs a strategy.gradient_accumulation of at least \
             {least}, got {accumulation}; raise it, or set strategy.execution to sharded",
            stages - 1
        );
        ensure_config!(
            !self.is_pipelined(false) || self.inference_iterations() >= stages,
            "a pipeline of {stages} stages needs strategy.inference.device_iterations of at least {stages}, got {}",
            self.inference_iterations()
        );
        Ok(())
    }

    pub(super) fn warn_of_idle_ipus(&self) {
        let used = self.ipus() * self.local_replicas();
        if !used.is_power_of_two() {
            let reserved = used.next_power_of_two();
            console::warn(format_args!(
                "reserving {reserved} IPUs to use {used}, so {} will be idle",
                reserved - used
            ));
        }
    }
}
