//! How micro batches are spread over replicas and threads.
//!
//! A [`Strategy`] is configuration, and the [`Executor`] that it starts is live. The Trainer hands
//! the executor each update's micro batches as [`Task`]s, then sums, clips and applies the gradients
//! itself, so every strategy updates in the same way.
//!
//! ```
//! use candle_lightning::{SingleDevice, Trainer};
//!
//! let trainer = Trainer::builder().strategy(SingleDevice::new().gradient_accumulation(4)).build()?;
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod instances;
mod memory;
mod options;
mod outputs;
mod setup;
mod single_device;
mod task;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use dyn_clone::DynClone;
pub use instances::{Collective, Instances};
pub use memory::{DeviceMemory, MemoryPlan};
pub use options::{Mean, Options, PassOptions, Reduction};
pub(crate) use outputs::Collector;
pub use outputs::{OutputMode, Outputs};
pub(crate) use setup::Probe;
pub use setup::{Footprint, Setup};
pub use single_device::SingleDevice;
pub use task::{Outcome, Span, Task};

use crate::nn::Gradients;
use crate::{Result, check_count, ensure_config};

/// A way to run a module.
#[typetag::serde(tag = "type")]
pub trait Strategy: Debug + DynClone + Send + Sync {
    /// Checks the settings, and says how they group micro batches.
    fn batching(&self) -> Result<Batching>;

    /// Takes `trainer.devices`, before anything else is asked of it. By default it must be the number of replicas.
    fn use_devices(&mut self, devices: Option<usize>) -> Result<()> {
        let replicas = self.batching()?.replicas;
        ensure_config!(
            devices.is_none_or(|devices| devices == replicas),
            "trainer.devices does not match the strategy's {replicas} replicas"
        );
        Ok(())
    }

    /// Joins the other processes of the job, for which it waits up to `timeout` from then on. It may be
    /// called any number of times. By default the process runs alone.
    fn connect(&self, _timeout: Duration) -> Result<Instances> {
        Instances::alone(&format!(
            "the {} strategy runs in one process; use data_parallel or ipu",
            self.typetag_name()
        ))
    }

    /// Whether it runs one step at a time, in a process that has its cores to itself. Only then do
    /// Candle's elementwise ops get several threads, since all steps would queue for one pool.
    fn runs_alone(&self) -> bool {
        false
    }

    /// What it asks of the Trainer's part of an update.
    fn options(&self) -> Options {
        Options::default()
    }

    /// Starts work on a model. It is called on the Trainer's
    /// [thread pool](crate::nn::parallel), as the executor is.
    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>>;
}

dyn_clone::clone_trait_object!(Strategy);

/// A strategy at work.
pub trait Executor {
    /// Runs every task and returns their outcomes in the same order, or the first error. Tasks of
    /// one replica must run in order, and a task must add to the same gradients in every run.
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>>;

    /// The gradients that tasks have added to: one set or more, which the Trainer sums in order.
    fn gradients(&mut self) -> &mut [Gradients];

    /// The plan, if it has compiled one.
    fn plan(&self) -> Option<&MemoryPlan> {
        None
    }

    /// A number for each parameter, to update them in groups, one after another.
    fn update_groups(&self) -> Option<Arc<[usize]>> {
        None
    }
}

/// A strategy's batch arithmetic. An update takes G·R micro batches, of which number k goes to
/// replica k mod R, and a call makes D updates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Batching {
    pub(crate) accumulation: usize,
    pub(crate) replicas: usize,
    pub(crate) device_iterations: usize,
    pub(crate) strict: bool,
    /// The processes that each have this many replicas.
    pub(crate) instances: usize,
}

impl Batching {
    /// G of at most 65,536 and R of at most 1,024, with one update in each call.
    pub fn new(gradient_accumulation: usize, replicas: usize) -> Result<Self> {
        check_count("strategy.gradient_accumulation", gradient_accumulation, 1 << 16)?;
        check_count("strategy.replicas", replicas, 1 << 10)?;
        Ok(Self {
            accumulation: gradient_accumulation,
            replicas,
            device_iterations: 1,
            strict: false,
            instances: 1,
        })
    }

    /// Makes D updates, at most a million, in each call. If `strict`, they share one learning rate,
    /// only whole calls run, and all batches must have the shapes of the first.
    pub fn with_calls(self, device_iterations: usize, strict: bool) -> Result<Self> {
        check_count("strategy.device_iterations", device_iterations, 1_000_000)?;
        Ok(Self { device_iterations, strict, ..self })
    }

    /// G·R.
    pub fn batches_per_update(&self) -> usize {
        self.accumulation * self.replicas * self.instances
    }

    /// G·R·D.
    pub fn batches_per_call(&self) -> usize {
        self.batches_per_update().saturating_mul(self.device_iterations)
    }
}
