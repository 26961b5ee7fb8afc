//! The hardware's rules.

use candle_lightning::strategy::{OutputMode, Reduction};
use candle_lightning::{Result, check_count, console, ensure_config};

use super::{Execution, Ipu, PerIpu};
use crate::MIN_SHARD_ELEMENTS;

/// The most that one process can drive.
const MAX_IPUS: usize = 64;

/// The settings that training and inference each have, with their defaults filled in.
struct Section {
    /// What their keys start with.
    prefix: &'static str,
    replicas: usize,
    auto_round_num_ipus: bool,
    device_iterations: usize,
    output_mode: Option<OutputMode>,
    is_pipelined: bool,
}

impl Ipu {
    /// Refuses the settings that are wrong whatever the model is.
    pub(super) fn check(&self) -> Result<()> {
        // This comes first, since the sections compute with the number of IPUs.
        self.check_ipus_per_replica()?;
        let training = self.training_section();
        let inference = self.inference_section();
        training.check_total_ipus(self.ipus())?;
        inference.check_total_ipus(self.ipus())?;
        check_count(
            "strategy.inference.device_iterations",
            inference.device_iterations,
            1_000_000,
        )?;
        training.check_output_mode()?;
        inference.check_output_mode()?;

        ensure_config!(
            self.execution != Execution::Phased
                && self.inference.execution != Some(Execution::Phased),
            "phased execution swaps layers through off-chip memory, which a CPU does not have; use sharded"
        );
        ensure_config!(
            self.reduction == Reduction::Mean || self.mean.is_none(),
            "strategy.mean has no effect when strategy.reduction is sum"
        );
        self.check_memory_settings()
    }

    /// Refuses a pipeline that would have too few micro batches to fill its `stages`.
    pub(super) fn check_stages(&self, stages: usize, is_training: bool) -> Result<()> {
        if is_training && self.is_pipelined(true) {
            let backward_stages = stages - 1;
            let slots = stages + backward_stages;
            let accumulation = self.gradient_accumulation;
            ensure_config!(
                accumulation >= slots,
                "a pipeline of {slots} stages ({stages} forward and {backward_stages} backward) needs a \
                 strategy.gradient_accumulation of at least {slots}, got {accumulation}; raise it, or set \
                 strategy.execution to sharded"
            );
        }
        if self.is_pipelined(false) {
            let iterations = self.inference_iterations();
            ensure_config!(
                iterations >= stages,
                "a pipeline of {stages} stages needs strategy.inference.device_iterations of at least {stages}, got {iterations}"
            );
        }
        Ok(())
    }

    /// Says which settings do nothing, and how many IPUs `auto_round_num_ipus` reserves without using them.
    pub(super) fn warn_of_idle_settings(&self) {
        if !self.shard_optimizer_state && self.min_shard_elements != MIN_SHARD_ELEMENTS {
            console::warn_on_first_rank(
                "strategy.min_shard_elements has no effect without strategy.shard_optimizer_state",
            );
        }
        let used = self.ipus() * self.local_replicas();
        if !used.is_power_of_two() {
            let reserved = used.next_power_of_two();
            let idle = reserved - used;
            console::warn_on_first_rank(format_args!(
                "reserving {reserved} IPUs to use {used}, so {idle} will be idle"
            ));
        }
    }

    fn check_ipus_per_replica(&self) -> Result<()> {
        let ipus = self.ipus();
        check_count("strategy.ipus_per_replica", ipus, MAX_IPUS)?;
        if let Some(highest) = self.stages.iter().map(|stage| stage.ipu).max() {
            let placed = highest.saturating_add(1);
            ensure_config!(
                placed == ipus,
                "strategy.stages uses {placed} IPUs, but strategy.ipus_per_replica is {ipus}"
            );
        }
        Ok(())
    }

    fn check_memory_settings(&self) -> Result<()> {
        let ipus = self.ipus();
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
        for ipu in 0..ipus {
            let proportion = self.available_memory_proportion.of(ipu);
            ensure_config!(
                (0.0..=1.0).contains(&proportion),
                "strategy.available_memory_proportion must be within 0..=1, got {proportion}"
            );
        }
        Ok(())
    }

    fn training_section(&self) -> Section {
        Section {
            prefix: "strategy",
            replicas: self.local_replicas(),
            auto_round_num_ipus: self.auto_round_num_ipus,
            device_iterations: self.device_iterations,
            output_mode: self.output_mode,
            is_pipelined: self.is_pipelined(true),
        }
    }

    fn inference_section(&self) -> Section {
        let inference = &self.inference;
        Section {
            prefix: "strategy.inference",
            replicas: self.inference_replicas(),
            auto_round_num_ipus: inference.auto_round_num_ipus.unwrap_or(self.auto_round_num_ipus),
            device_iterations: self.inference_iterations(),
            output_mode: inference.output_mode,
            is_pipelined: self.is_pipelined(false),
        }
    }
}

impl Section {
    fn check_total_ipus(&self, ipus_per_replica: usize) -> Result<()> {
        let Self { prefix, replicas, .. } = *self;
        check_count(&format!("{prefix}.replicas"), replicas, MAX_IPUS)?;
        let total = ipus_per_replica * replicas;
        let needs = format!(
            "{prefix}.replicas = {replicas} with {ipus_per_replica} IPUs each needs {total} IPUs"
        );
        ensure_config!(
            total <= MAX_IPUS,
            "{needs}, but a process has {MAX_IPUS}; use at most {} replicas, or more instances",
            MAX_IPUS / ipus_per_replica
        );
        ensure_config!(
            total.is_power_of_two() || self.auto_round_num_ipus,
            "{needs}, but they come in powers of two; use {} or {} in all, or set {prefix}.auto_round_num_ipus",
            total.next_power_of_two() / 2,
            total.next_power_of_two()
        );
        Ok(())
    }

    fn check_output_mode(&self) -> Result<()> {
        let Some(OutputMode::EveryN(n)) = self.output_mode else { return Ok(()) };
        let Self { prefix, device_iterations, .. } = *self;
        ensure_config!(
            n > 0 && device_iterations.is_multiple_of(n),
            "{prefix}.output_mode.every_n = {n} must divide the {device_iterations} device iterations"
        );
        ensure_config!(
            !self.is_pipelined,
            "{prefix}.output_mode cannot be every_n in a pipeline over several IPUs; use all, final or sum"
        );
        Ok(())
    }
}
