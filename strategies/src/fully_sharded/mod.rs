//! Weights, gradients and optimizer state in shards, as in ZeRO-3 (Rajbhandari et al., 2020) and PyTorch's FSDP.
//!
//! Each device keeps its share of every [block](candle_lightning::nn::Block)'s weights. A block is gathered while its
//! neighbour computes, and released soon after its own turn. Its gradients are summed into shares as the backward pass
//! leaves it. The weights outside all blocks stay whole, with their gradients and their state in shares.

mod blocks;
mod keeper;
mod lease;
mod rounds;
mod state;
mod sums;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use candle_lightning::nn::sharding::Sharder;
use candle_lightning::nn::{Gradients, Parameter};
use candle_lightning::strategy::{
    Batching, Call, Executor, Group, Instances, Outcome, Registration, Setup, Site, Strategy, Task,
    Team,
};
use candle_lightning::{Result, SingleDevice, console, ensure_config, register_strategy, settings};
use keeper::Keeper;
#[cfg(feature = "mpi")]
pub(crate) use rounds::serve_peers;

settings! {
    /// Replicas that each keep a share of the weights, their gradients and the optimizer state, for a model that is too large
    /// for one device. Its type is `fully_sharded`.
    #[must_use]
    pub struct FullySharded {
        /// Those of this process; by default `trainer.devices`, or 1. Those on one device have one share, and take turns.
        replicas: Option<usize> => usize = None,
        /// The micro batches that each replica takes in an update.
        gradient_accumulation: usize = 1,
        /// The updates in a call. It does not change the results.
        device_iterations: usize = 1,
        /// Whether to keep only the inputs of each block, and run it again for the backward pass.
        recompute: bool = false,
    }
}

impl FullySharded {
    /// One replica in each process, and an update for every batch.
    pub fn new() -> Self {
        Self::default()
    }
}

register_strategy!(Registration::new("fully_sharded").spanning_processes());

#[typetag::serde(name = "fully_sharded")]
impl Strategy for FullySharded {
    fn batching(&self) -> Result<Batching> {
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
        vec![Team::of_all(site).copies(site.devices.len()).sharded_state(0)]
    }

    fn sharder(&self, site: &Site) -> Result<Option<Arc<dyn Sharder>>> {
        let group = Group::new(&site.processes, &site.devices)?;
        Ok((group.size() > 1).then(|| Keeper::new(group) as _))
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        ensure_config!(
            setup.footprints.iter().all(|bytes| [0, size_of::<f32>()].contains(&bytes.gradient)),
            "trainer.half_accumulators does not go with fully_sharded, which sums its shares in f32"
        );
        let sharder = setup.sharder.map(|sharder| sharder.clone() as Arc<dyn Any + Send + Sync>);
        let Some(keeper) = sharder.and_then(|sharder| sharder.downcast::<Keeper>().ok()) else {
            // The job has one device, whose share is everything, or the model to evaluate is whole.
            return SingleDevice::new().recompute(self.recompute).start(setup);
        };
        setup.check_recompute(self.recompute)?;
        if setup.is_training && !keeper.has_blocks() {
            console::warn_on_first_rank(
                "this model has no blocks, so every device keeps all of its weights; to shard those too, wrap its layers in \
                 nn::Block, each under the name of its VarBuilder",
            );
        }
        let parameters = setup.parameters.to_vec();
        let shares = keeper.empty_shares(&parameters)?;
        Ok(Box::new(Sharded { keeper, parameters, shares, recompute: self.recompute }))
    }
}

struct Sharded {
    keeper: Arc<Keeper>,
    parameters: Vec<Parameter>,
    /// Of the gradients, by device.
    shares: Vec<Gradients>,
    recompute: bool,
}

impl Sharded {
    fn run_task(&self, task: Task, sums: &Gradients) -> Result<Outcome> {
        let is_training = task.is_training();
        let outcome = task.recomputed(self.recompute).run(sums)?;
        if is_training {
            self.keeper.send_gradients()?;
        }
        Ok(outcome)
    }

    /// Runs the tasks of each device on a thread of their own.
    fn run_on_devices(&self, tasks: Vec<Task>, sums: &[Arc<Gradients>]) -> Result<Vec<Outcome>> {
        let mut by_device: Vec<_> = sums.iter().map(|sums| (sums, Vec::new())).collect();
        for (position, task) in tasks.into_iter().enumerate() {
            // Evaluation has only the first device's module.
            let device = if task.is_training() { task.replica() % sums.len() } else { 0 };
            by_device[device].1.push((position, task));
        }
        let by_device = self.keeper.on_threads(by_device, |(sums, tasks)| {
            let run = |(position, task)| Ok((position, self.run_task(task, sums)?));
            tasks.into_iter().map(run).collect::<Result<Vec<_>>>()
        })?;
        let mut outcomes: Vec<_> = by_device.into_iter().flatten().collect();
        outcomes.sort_by_key(|(position, _)| *position);
        Ok(outcomes.into_iter().map(|(_, outcome)| outcome).collect())
    }
}

impl Executor for Sharded {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        let sums = self.shares.iter().map(|share| Ok(Arc::new(share.whole()?)));
        let sums = sums.collect::<Result<Vec<_>>>()?;
        let outcomes = self.keeper.taking_gradients_from(&sums, || match &sums[..] {
            [only] => tasks.map(|task| self.run_task(task, only)).collect(),
            several => self.run_on_devices(tasks.collect(), several),
        });
        self.shares.iter_mut().zip(&sums).for_each(|(share, whole)| share.add_sparse(whole));
        outcomes
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        &mut self.shares
    }

    fn train(&mut self, call: &mut Call) -> Result<()> {
        while let Some(mut turn) = call.next_turn()? {
            self.keeper.start_sums(self.keeper.empty_shares(&self.parameters)?);
            turn.accumulate(self)?;
            for (share, mut summed) in self.shares.iter_mut().zip(self.keeper.finish_sums()?) {
                share.adopt(&mut summed, 0..self.parameters.len());
            }
            if turn.reduce(self)? {
                turn.clip(self)?;
                turn.apply(self)?;
            }
            // A save or an evaluation can then use their memory.
            for position in 0..self.parameters.len() {
                self.shares.iter().for_each(|share| share.release(position));
            }
        }
        Ok(())
    }
}
