//! Strategies for candle-lightning: data parallelism, full sharding, local SGD, and an emulation of Graphcore's IPU.
//!
//! The weights that a run ends with depend on its seed, its micro batch size and the number of micro
//! batches in an update, and not on which strategy spreads them out. Only [`LocalSgd`] differs: it is
//! another algorithm.
//!
//! ```
//! use candle_lightning::Trainer;
//! use candle_lightning_strategies::{DataParallel, Ipu, SingleDevice};
//!
//! // Three ways to the same weights.
//! Trainer::builder().strategy(SingleDevice::new().gradient_accumulation(4)).build()?;
//! Trainer::builder().strategy(DataParallel::new().replicas(4)).build()?;
//! Trainer::builder().strategy(Ipu::new().replicas(2).gradient_accumulation(2).device_iterations(50)).build()?;
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod data_parallel;
mod fully_sharded;
pub mod ipu;
mod lanes;
mod local_sgd;
#[cfg(feature = "mpi")]
mod mpi;

pub use candle_lightning::SingleDevice;
use candle_lightning::strategy::{Instances, Site, Team};
use candle_lightning::{Result, ensure_config};
pub use data_parallel::DataParallel;
pub use fully_sharded::FullySharded;
pub use ipu::Ipu;
pub use local_sgd::LocalSgd;

/// PopTorch's default: smaller tensors gain too little from being divided.
const MIN_SHARD_ELEMENTS: usize = 8192;

/// Joins the other processes that `mpirun` or `srun` has started, if there are any, and from then on
/// waits up to `timeout` for them. The Trainer does this itself.
pub fn connect(timeout: std::time::Duration) -> Result<Instances> {
    #[cfg(feature = "mpi")]
    if Instances::launched() > 1 {
        return mpi::connect(timeout);
    }
    let _ = timeout;
    Instances::alone(
        "this program was built without the `mpi` feature; build it with --features mpi",
    )
}

/// All replicas as one team. They take turns on a copy of the weights for each device if they `share_parameters`. The optimizer
/// state of parameters is divided among the copies if those have at least `min_shard_elements`.
fn one_team(site: &Site, share_parameters: bool, min_shard_elements: Option<usize>) -> Vec<Team> {
    let mut team = Team::of_all(site);
    if !share_parameters {
        team = team.copies(site.replicas);
    }
    vec![min_shard_elements.into_iter().fold(team, Team::sharded_state)]
}

/// Where each replica has a device, `trainer.devices` is another way to give their number.
fn settle_replicas(replicas: &mut Option<usize>, devices: Option<usize>) -> Result<()> {
    let replicas = *replicas.get_or_insert(devices.unwrap_or(1));
    ensure_config!(
        devices.is_none_or(|devices| devices == replicas),
        "strategy.replicas = {replicas} differs from trainer.devices; give one of them"
    );
    Ok(())
}
