//! How a module is run: on which replicas and threads, and how its gradients become an update.
//!
//! A [`Strategy`] is configuration, and the [`Executor`] that it starts is live. The Trainer hands the
//! executor a [`Call`] of one or more updates. For each [`Turn`] of that call, the executor runs the
//! micro batches as [`Task`]s, and then reduces, clips and applies their gradients.
//!
//! ```
//! use candle_lightning::{SingleDevice, Trainer};
//!
//! let trainer = Trainer::builder().strategy(SingleDevice::new().gradient_accumulation(4)).build()?;
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod accelerator;
mod batching;
mod call;
mod exchange;
mod executor;
mod global_loss;
mod guards;
mod loss_scale;
mod memory;
mod numerics;
mod options;
mod outcome;
mod outputs;
mod registry;
mod seating;
mod setup;
mod shared_buffers;
mod single_device;
mod stopwatch;
mod task;
mod team;
mod turn;
mod unchecked;
mod updater;

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

pub use accelerator::Accelerator;
pub use batching::Batching;
pub use call::Call;
pub(crate) use call::{Host, TurnResult, TurnStart};
use dyn_clone::DynClone;
pub(crate) use exchange::{share_outcomes, share_predictions};
pub use executor::Executor;
pub(crate) use global_loss::Pass;
pub(crate) use guards::{CheckPolicy, non_finite_error};
pub(crate) use loss_scale::LossScaling;
pub use memory::{DeviceMemory, MemoryPlan};
pub(crate) use numerics::{Numerics, element_bytes};
pub use options::{Mean, Options, PassOptions, Reduction};
pub use outcome::{Outcome, Span};
pub(crate) use outputs::OutputCollector;
pub use outputs::{OutputMode, Outputs};
pub use registry::{DefaultFor, Registration};
pub(crate) use seating::{OwnTensor, Seating};
use serde_json::Value;
pub(crate) use setup::Probe;
pub use setup::{Footprint, Setup};
pub(crate) use shared_buffers::{Chaining, Runner, SharedBuffers, chained_by_buffer};
pub use single_device::SingleDevice;
pub(crate) use stopwatch::Timed;
pub use task::Task;
pub(crate) use team::check_teams;
pub use team::{Site, Team};
pub use turn::Turn;
pub(crate) use turn::{is_of_one_batch, word_of_failure};
pub(crate) use updater::{UpdateRules, Updater};

pub use crate::distributed::{Bucket, Collective, Group, Instances, Pending, PendingExchange};
use crate::nn::sharding::Sharder;
use crate::{Result, ensure_config};

/// A way to run a module.
#[typetag::serde(tag = "type")]
pub trait Strategy: Debug + DynClone + Send + Sync {
    /// Checks the settings, and says how they group micro batches.
    fn batching(&self) -> Result<Batching>;

    /// Takes `trainer.devices`, before anything else is asked of it. By default it must be the number of replicas.
    fn use_devices(&mut self, devices: Option<usize>) -> Result<()> {
        let replicas = self.batching()?.replicas();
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
            "the {} strategy runs in one process; use {}",
            self.typetag_name(),
            Registration::list(|known| known.spans_processes)
        ))
    }

    /// Whether it runs one step at a time, in a process that has its cores to itself. Only then do
    /// Candle's elementwise ops get several threads, since all steps would queue for one pool.
    fn runs_alone(&self) -> bool {
        false
    }

    /// The only accelerator that it is meant for, if there is one. `auto` then chooses that.
    fn accelerator(&self) -> Option<Accelerator> {
        None
    }

    /// Which of the replicas at a `site` train which weights together. By default all train the model.
    fn teams(&self, site: &Site) -> Vec<Team> {
        vec![Team::of_all(site)]
    }

    /// What is to keep the weights of a model that is about to be built there, unless each device is to have all of them.
    /// All processes call it.
    fn sharder(&self, _site: &Site) -> Result<Option<Arc<dyn Sharder>>> {
        Ok(None)
    }

    /// How it wants the steps of a [`Turn`] carried out.
    fn options(&self) -> Options {
        Options::default()
    }

    /// Null for synchronous training, which gives the same weights on every strategy. Another
    /// algorithm returns its name and the settings that its results depend on. A checkpoint continues
    /// its run, with the executor's [state](Executor::load_state), only if this is unchanged.
    fn algorithm(&self) -> Value {
        Value::Null
    }

    /// Starts work on a model. It is called on the Trainer's
    /// [thread pool](crate::nn::parallel), as the executor is.
    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>>;
}

dyn_clone::clone_trait_object!(Strategy);

impl<S: Strategy + 'static> From<S> for Box<dyn Strategy> {
    fn from(strategy: S) -> Self {
        Box::new(strategy)
    }
}
