use std::time::Duration;

use candle_lightning::nn::Gradients;
use candle_lightning::strategy::{
    Batching, DefaultFor, Executor, Instances, Outcome, Registration, Setup, Site, Strategy, Task,
    Team,
};
use candle_lightning::{Result, ensure_config, register_strategy, settings};

use crate::MIN_SHARD_ELEMENTS;
use crate::lanes::{Lanes, Rounds};

settings! {
    /// Replicas that take their micro batches at the same time, on threads. Its type is `data_parallel`.
    #[must_use]
    pub struct DataParallel {
        /// Those of this process, which may outnumber its cores; by default `trainer.devices`, or 1.
        replicas: Option<usize> => usize = None,
        /// The micro batches that each replica takes in an update.
        gradient_accumulation: usize = 1,
        /// The updates in a call. It does not change the results.
        device_iterations: usize = 1,
        /// Whether to keep only the inputs of each block, and run it again for the backward pass.
        recompute: bool = false,
        /// Whether the replicas use one copy of the parameters and of the optimizer state, as by
        /// default, or each their own, as on separate devices.
        share_parameters: bool = true,
        /// Whether each replica keeps and updates only its share of the optimizer state.
        shard_optimizer_state: bool = false,
        /// The state of smaller parameters stays whole; 8,192 by default.
        min_shard_elements: usize = MIN_SHARD_ELEMENTS,
    }
}

impl DataParallel {
    /// One replica, and an update for every batch.
    pub fn new() -> Self {
        Self::default()
    }
}

register_strategy!(
    Registration::new("data_parallel").spanning_processes().default_for(DefaultFor::SeveralDevices)
);

#[typetag::serde(name = "data_parallel")]
impl Strategy for DataParallel {
    fn batching(&self) -> Result<Batching> {
        ensure_config!(
            self.shard_optimizer_state || self.min_shard_elements == MIN_SHARD_ELEMENTS,
            "strategy.min_shard_elements needs strategy.shard_optimizer_state"
        );
        Batching::new(self.gradient_accumulation, self.replicas.unwrap_or(1))?
            .with_calls(self.device_iterations, false)
    }

    fn use_devices(&mut self, devices: Option<usize>) -> Result<()> {
        crate::settle_replicas(&mut self.replicas, devices)
    }

    fn connect(&self, timeout: Duration) -> Result<Instances> {
        crate::connect(timeout)
    }

    fn teams(&self, site: &Site) -> Vec<Team> {
        let min_shard_elements = self.shard_optimizer_state.then_some(self.min_shard_elements);
        crate::one_team(site, self.share_parameters, min_shard_elements)
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        setup.check_recompute(self.recompute)?;
        let lanes = Lanes::new(self.replicas.unwrap_or(1), 1, setup);
        let gradients = lanes.new_gradients(setup)?;
        Ok(Box::new(Replicated { lanes, gradients, recompute: self.recompute }))
    }
}

struct Replicated {
    lanes: Lanes,
    gradients: Vec<Gradients>,
    recompute: bool,
}

impl Executor for Replicated {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        let run_in_order = |tasks: Vec<Task>, gradients: &Gradients| {
            tasks.into_iter().map(|task| task.recomputed(self.recompute).run(gradients)).collect()
        };
        self.lanes.run(tasks, Rounds::Short, &self.gradients, &run_in_order)
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        &mut self.gradients
    }
}
