use std::time::Duration;

use candle_lightning::nn::Gradients;
use candle_lightning::strategy::{
    Batching, Executor, Instances, Options, Outcome, Setup, Strategy, Task,
};
use candle_lightning::{Result, ensure_config, settings};

use crate::MIN_SHARD_ELEMENTS;
use crate::lanes::Lanes;

settings! {
    /// Replicas that take their micro batches at the same time, on threads. Its type is `data_parallel`.
    #[must_use]
    pub struct DataParallel {
        /// Those of this process, which may outnumber its cores; by default `trainer.devices`, or 1.
        replicas: Option<usize> => usize = None,
        /// The micro batches that each replica takes in an update.
        gradient_accumulation: usize = 1,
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

#[typetag::serde(name = "data_parallel")]
impl Strategy for DataParallel {
    fn batching(&self) -> Result<Batching> {
        ensure_config!(
            self.shard_optimizer_state || self.min_shard_elements == MIN_SHARD_ELEMENTS,
            "strategy.min_shard_elements needs strategy.shard_optimizer_state"
        );
        Batching::new(self.gradient_accumulation, self.replicas.unwrap_or(1))
    }

    fn use_devices(&mut self, devices: Option<usize>) -> Result<()> {
        let replicas = *self.replicas.get_or_insert(devices.unwrap_or(1));
        ensure_config!(
            devices.is_none_or(|devices| devices == replicas),
            "strategy.replicas = {replicas} differs from trainer.devices; give one of them"
        );
        Ok(())
    }

    fn connect(&self, timeout: Duration) -> Result<Instances> {
        crate::connect(timeout)
    }

    fn options(&self) -> Options {
        let mut options = Options::default();
        options.own_parameters = !self.share_parameters;
        options.shard_state_from = self.shard_optimizer_state.then_some(self.min_shard_elements);
        options
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        setup.check_recompute(self.recompute)?;
        let lanes = Lanes::new(self.replicas.unwrap_or(1), 1);
        Ok(Box::new(Replicated {
            lanes,
            gradients: lanes.new_gradients(self.replicas.unwrap_or(1), setup)?,
            recompute: self.recompute,
        }))
    }
}

struct Replicated {
    lanes: Lanes,
    gradients: Vec<Gradients>,
    recompute: bool,
}

impl Executor for Replicated {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        self.lanes.run(tasks, false, &self.gradients, &|tasks, gradients| {
            tasks.into_iter().map(|task| task.recomputed(self.recompute).run(gradients)).collect()
        })
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        &mut self.gradients
    }
}
