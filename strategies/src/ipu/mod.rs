//! An emulation of Graphcore's IPU: `placement` and `memory` compile a plan, and `pipeline` runs it.
//!
//! ```
//! use candle_lightning_strategies::Ipu;
//!
//! // Two stages, which start at the blocks with these names.
//! let ipu = Ipu::new().gradient_accumulation(3).stage(0, ["conv1"]).stage(1, ["fc1"]);
//! candle_lightning::Trainer::builder().strategy(ipu).build()?;
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod cache;
mod checks;
mod executor;
mod memory;
mod options;
mod pipeline;
mod placement;

use std::path::PathBuf;
use std::time::Duration;

use candle_lightning::strategy::{
    Accelerator, Batching, DefaultFor, Executor, Instances, Mean, Options, OutputMode, Reduction,
    Registration, Setup, Site, Strategy, Team,
};
use candle_lightning::{Result, ensure_config, register_strategy, settings};
pub use options::{AutoStage, Execution, Inference, PerIpu, Stage, UpdateSchedule};

use crate::MIN_SHARD_ELEMENTS;

settings! {
    /// Emulates what PopTorch's options mean, on CPU threads. Its type is `ipu`.
    ///
    /// It reproduces their semantics and numerics, and says nothing of an IPU's speed.
    #[must_use]
    pub struct Ipu {
        /// The copies of the model in this process; by default as many as `trainer.devices` has room for, or 1.
        replicas: Option<usize> => usize = None,
        /// The micro batches that each replica takes in an update.
        gradient_accumulation: usize = 1,
        /// The updates in a call. Unless [strict](Self::strict), it does not change the results.
        device_iterations: usize = 1,
        /// Follows PopTorch where that changes results or loses data: the updates of a call share one
        /// learning rate, what does not fill a call is dropped from the epoch, the first batch fixes all
        /// shapes, and half-precision accumulators force the running mean.
        strict: bool = false,
        /// Allows any number of IPUs, by reserving the next power of two and idling the rest.
        auto_round_num_ipus: bool = false,
        /// Without [stages](Self::stage), the blocks are spread over this many IPUs by their cost.
        ipus_per_replica: Option<usize> => usize = None,
        /// Blocks and their IPUs. A block that is not listed stays with the one before it.
        stages: Vec<Stage> = Vec::new(),
        /// Whether a pass may come back to an IPU.
        auto_stage: AutoStage = AutoStage::SameAsIpu,
        /// Whether a replica's IPUs work at the same time.
        execution: Execution = Execution::Pipelined,
        /// Whether blocks keep only their inputs, and run again for the backward pass. By default all
        /// but the last stage of a pipeline do.
        recompute: Option<bool> => bool = None,
        /// Of the gradients, over accumulation and replicas.
        reduction: Reduction = Reduction::Mean,
        /// How a mean is accumulated; by default running with half-precision accumulators, else post.
        mean: Option<Mean> => Mean = None,
        /// Takes the place of the Trainer's seed.
        seed: Option<u64> => u64 = None,
        /// What a training call returns; by default each replica's final outputs.
        output_mode: Option<OutputMode> => OutputMode = None,
        /// Whether to train on one batch of noise, without loading any more.
        synthetic_data: bool = false,
        /// Whether the replicas use one copy of the parameters and of the optimizer state, as by
        /// default, or each their own, as on the hardware. The plan is the same.
        share_parameters: bool = true,
        /// Whether each replica keeps and updates only its share of the optimizer state.
        shard_optimizer_state: bool = false,
        /// If it is sharded, the state of smaller parameters stays whole; 8,192 by default.
        min_shard_elements: usize = MIN_SHARD_ELEMENTS,
        /// Whether the optimizer state counts towards an IPU's memory, or else only the tensor being updated.
        optimizer_state_on_chip: bool = true,
        /// Whether gradients are summed over the replicas together, as by default, or one by one.
        merge_all_reduce: bool = true,
        /// Whether a replica's IPUs update their weights in turn or at once.
        update_schedule: UpdateSchedule = UpdateSchedule::Serial,
        /// The memory of an IPU, in millions of bytes; 900 by default.
        memory_mb: f64 = 900.,
        /// The share of it that one matrix product or convolution may take as scratch; 0.6 by default.
        available_memory_proportion: PerIpu = PerIpu::All(0.6),
        /// The folder in which plans are kept.
        cache_dir: Option<PathBuf> => impl Into<PathBuf> = None,
        /// The options of validation, testing and prediction.
        inference: Inference = Inference::default(),
    }
}

impl Ipu {
    /// One IPU, and a call for every batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Places these blocks on this IPU of each replica.
    pub fn stage(mut self, ipu: usize, blocks: impl IntoIterator<Item: Into<String>>) -> Self {
        self.stages.push(Stage { ipu, blocks: blocks.into_iter().map(Into::into).collect() });
        self
    }

    /// Of one replica.
    fn ipus(&self) -> usize {
        let placed = self.stages.iter().map(|stage| stage.ipu.saturating_add(1)).max();
        self.ipus_per_replica.or(placed).unwrap_or(1)
    }

    fn local_replicas(&self) -> usize {
        self.replicas.unwrap_or(1)
    }

    fn inference_replicas(&self) -> usize {
        self.inference.replicas.unwrap_or(self.local_replicas())
    }

    fn is_pipelined(&self, is_training: bool) -> bool {
        let execution = self.inference.execution.filter(|_| !is_training).unwrap_or(self.execution);
        execution == Execution::Pipelined && self.ipus() > 1
    }

    /// By default enough to keep a pipeline busy for four fifths of the time.
    fn inference_iterations(&self) -> usize {
        let filling =
            if self.is_pipelined(false) { 4 * self.ipus().max(self.stages.len()) } else { 1 };
        self.inference.device_iterations.unwrap_or(filling)
    }

    fn capacity(&self) -> usize {
        (self.memory_mb * 1e6) as usize
    }

    fn scratch_limit(&self, ipu: usize) -> usize {
        (self.available_memory_proportion.of(ipu) * self.capacity() as f64) as usize
    }

    fn recomputes(&self, stage: usize, stages: usize) -> bool {
        // The last stage's backward pass follows its forward pass at once, so it has nothing to gain.
        self.recompute.unwrap_or(self.is_pipelined(true) && stage + 1 < stages)
    }
}

register_strategy!(
    Registration::new("ipu")
        .spanning_processes()
        .default_for(DefaultFor::Accelerator(Accelerator::Ipu))
);

#[typetag::serde(name = "ipu")]
impl Strategy for Ipu {
    fn batching(&self) -> Result<Batching> {
        self.check()?;
        Batching::new(self.gradient_accumulation, self.local_replicas())?
            .with_calls(self.device_iterations, self.strict)
    }

    fn use_devices(&mut self, devices: Option<usize>) -> Result<()> {
        let each = self.ipus().max(1);
        let devices = devices.filter(|_| self.replicas.is_none());
        ensure_config!(
            devices.is_none_or(|devices| devices.is_multiple_of(each)),
            "trainer.devices must be a multiple of the {each} IPUs of a replica"
        );
        self.replicas.get_or_insert(devices.map_or(1, |devices| devices / each));
        Ok(())
    }

    fn connect(&self, timeout: Duration) -> Result<Instances> {
        crate::connect(timeout)
    }

    fn accelerator(&self) -> Option<Accelerator> {
        Some(Accelerator::Ipu)
    }

    fn teams(&self, site: &Site) -> Vec<Team> {
        let min_shard_elements = self.shard_optimizer_state.then_some(self.min_shard_elements);
        crate::one_team(site, self.share_parameters, min_shard_elements)
    }

    fn options(&self) -> Options {
        let mut options = Options::default();
        options.training.seed = self.seed;
        options.training.output_mode = self.output_mode;
        options.training.synthetic_data = self.synthetic_data;
        options.inference.seed = self.inference.seed;
        options.inference.output_mode = self.inference.output_mode;
        options.inference.synthetic_data = self.inference.synthetic_data;
        // Counts that are out of range have been refused by `batching`.
        options.inference_batching = Batching::new(1, self.inference_replicas())
            .and_then(|batching| batching.with_calls(self.inference_iterations(), false))
            .ok();
        options.reduction = self.reduction;
        options.mean = self.mean;
        options.reduces_separately = !self.merge_all_reduce;
        options
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        ensure_config!(
            setup.is_on_cpu || self.ipus() == 1,
            "the stages of a replica cannot be placed on several GPUs; use one IPU for each replica, or the CPU"
        );
        self.warn_of_idle_settings();
        let compiled = cache::read_or_compile(self, setup, || {
            let passes = setup.survey()?;
            let placement = placement::place(self, setup, &passes)?;
            Ok(Compiled { memory: memory::plan(self, setup, &passes, &placement), placement })
        })?;
        self.check_stages(compiled.placement.stages.len(), setup.is_training)?;
        memory::check(self, &compiled.memory)?;
        Ok(Box::new(executor::Emulator::new(self, setup, compiled)?))
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Compiled {
    placement: placement::Placement,
    memory: candle_lightning::strategy::MemoryPlan,
}
