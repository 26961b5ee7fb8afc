//! Where and how a run computes: its processes, devices, threads and number formats.

use candle_core::Device;

use super::builder::TrainerBuilder;
use super::{devices, numerics};
use crate::distributed::Instances;
use crate::nn::parallel::ThreadPool;
use crate::nn::{ParamStore, context};
use crate::strategy::{Accelerator, Batching, Numerics, Options};
use crate::values::Seed;
use crate::{Error, Result, console};

/// It is resolved once, when a run starts, and never changes.
#[derive(Clone)]
pub(crate) struct Layout {
    pub instances: Instances,
    /// The CPU, CUDA, Metal or generic.
    pub accelerator: Accelerator,
    /// Over all instances.
    pub batching: Batching,
    /// Over all instances.
    pub inference_batching: Batching,
    pub options: Options,
    pub numerics: Numerics,
    seed: Seed,
    threads: Option<usize>,
}

impl Layout {
    /// Joins any other processes of the job.
    pub fn resolve(config: &TrainerBuilder) -> Result<Self> {
        let instances = config.strategy.connect(config.trainer.instance_timeout.0)?;
        let batching = config.strategy.batching()?;
        let options = config.strategy.options();
        let inference_batching = match options.inference_batching {
            Some(own) => own,
            None => Batching::new(1, batching.replicas())?,
        };
        Ok(Self {
            accelerator: devices::chosen_accelerator(config)?,
            batching: batching.over_instances(instances.count()),
            inference_batching: inference_batching.over_instances(instances.count()),
            options,
            numerics: numerics::resolve(config)?,
            seed: config.chosen_seed(),
            threads: config.trainer.threads,
            instances,
        })
    }

    /// Whether each replica needs its own copy of the parameters.
    pub fn has_own_parameters(&self) -> bool {
        self.options.own_parameters
            || self.options.independent_replicas
            || self.accelerator != Accelerator::Cpu
    }

    pub fn device(&self, replica: usize) -> Result<Device> {
        let ordinal = self.instances.gpu_ordinal(replica, self.batching.replicas());
        let opened = match self.accelerator {
            Accelerator::Cuda => Device::new_cuda(ordinal),
            Accelerator::Metal => Device::new_metal(ordinal),
            _ => Ok(Device::Cpu),
        };
        opened.map_err(|error| {
            Error::Config(format!("cannot open GPU {ordinal} for replica {replica}: {error}"))
        })
    }

    pub fn new_store(&self, seed: u64) -> Result<ParamStore> {
        Ok(ParamStore::new(seed).with_device(self.device(0)?))
    }

    /// The same on all ranks.
    pub fn draw_seed(&self) -> Result<u64> {
        match self.seed {
            Seed::Fixed(seed) => Ok(seed),
            // Small enough to type, and for tools that read numbers as floats.
            Seed::Random => self.instances.from_first(|| Ok(rand::random::<u32>().into())),
        }
    }

    pub fn new_thread_pool(&self) -> Result<ThreadPool> {
        // All ranks take part in counting the cores, also those that have been told their threads.
        let cores = self.instances.cores()?;
        let threads = self.threads.unwrap_or(cores);
        let replicas = self.batching.replicas();
        if self.instances.count() > 1 && self.accelerator == Accelerator::Cpu && replicas > cores {
            console::warn_on_first_rank(format_args!(
                "each rank has {replicas} replicas but may use only {cores} of the cores; if it should have more, start \
                 mpirun with --bind-to none, or srun with --cpus-per-task"
            ));
        }
        ThreadPool::new(threads)
            .map_err(|error| Error::Config(format!("cannot start {threads} threads: {error}")))
    }

    /// Runs `job` with the threads of `pool`, and with the ops of the accelerator.
    pub fn enter<T>(&self, pool: &ThreadPool, job: impl FnOnce() -> T) -> T {
        match self.accelerator {
            Accelerator::Generic => pool.enter(|| context::composed(job)),
            _ => pool.enter(job),
        }
    }
}
