//! Where and how a run computes: its processes, devices, threads and number formats.

use candle_core::Device;

use super::builder::TrainerBuilder;
use super::{devices, gpus, numerics};
use crate::distributed::Instances;
use crate::nn::internal::device;
use crate::nn::parallel::ThreadPool;
use crate::nn::precision::Half;
use crate::nn::{ParamStore, context};
use crate::run::Arithmetic;
use crate::strategy::{
    Accelerator, Batching, Numerics, Options, Site, Strategy, Team, check_teams,
};
use crate::values::Seed;
use crate::{Error, Result, console, ensure_config};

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
    /// Those of this process's replicas.
    pub teams: Vec<Team>,
    /// Whether the model may have other weights in training than the strategy publishes.
    pub publishes_weights: bool,
    pub numerics: Numerics,
    /// Those of this process, which its replicas take in turn.
    pub gpus: Vec<Device>,
    strategy: Box<dyn Strategy>,
    allows_tf32: bool,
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
        let accelerator = devices::chosen_accelerator(config)?;
        let gpus = match accelerator {
            Accelerator::Cuda | Accelerator::Metal => {
                gpus::open(config.trainer.devices, batching.replicas(), &instances)?
            }
            _ => Vec::new(),
        };
        let layout = Self {
            strategy: config.strategy.clone(),
            teams: Vec::new(),
            publishes_weights: false,
            accelerator,
            gpus,
            allows_tf32: config.trainer.tf32,
            batching: batching.over_instances(instances.count()),
            inference_batching: inference_batching.over_instances(instances.count()),
            options,
            numerics: numerics::resolve(config)?,
            seed: config.chosen_seed(),
            threads: config.trainer.threads,
            instances,
        };
        layout.check_tensor_cores()?;
        layout.with_teams()
    }

    fn with_teams(self) -> Result<Self> {
        let teams = self.strategy.teams(&self.site());
        check_teams(&teams, &self.site())?;
        let publishes_weights = !teams[0].trains_model() || !self.strategy.algorithm().is_null();
        Ok(Self { teams, publishes_weights, ..self })
    }

    pub fn site(&self) -> Site {
        Site {
            processes: self.instances.clone(),
            replicas: self.batching.replicas(),
            devices: (0..self.gpus.len().max(1)).map(|replica| self.device(replica)).collect(),
            simulates_devices: self.accelerator == Accelerator::Generic,
        }
    }

    /// The same devices and threads, for a run with this `batching` that knows of no other process.
    pub fn alone(&self, batching: Batching) -> Result<Self> {
        Self {
            instances: Instances::default(),
            batching,
            inference_batching: self.inference_batching.over_instances(1),
            ..self.clone()
        }
        .with_teams()
    }

    /// Of the products.
    pub fn arithmetic(&self) -> Arithmetic {
        match self.numerics.compute {
            Some(half) => Arithmetic::Half(half),
            None if self.allows_tf32 => Arithmetic::Tf32,
            None => Arithmetic::F32,
        }
    }

    fn cuda_devices(&self) -> impl Iterator<Item = &Device> {
        self.gpus.iter().filter(|gpu| gpu.is_cuda())
    }

    fn check_tensor_cores(&self) -> Result<()> {
        const AMPERE: usize = 80;
        if self.allows_tf32 || self.numerics.compute == Some(Half::Bf16) {
            for gpu in self.cuda_devices() {
                ensure_config!(
                    device::Gpu::of(gpu)?.properties().compute_capability >= AMPERE,
                    "bf16 and TF32 need a GPU of compute capability 8.0 or more; use trainer.precision=16-mixed"
                );
            }
        }
        Ok(())
    }

    /// For each replica of this process, which copy of the parameters it trains. The model's own is the first.
    pub fn parameter_copies(&self) -> Vec<usize> {
        self.teams.iter().flat_map(|team| team.copies.clone()).collect()
    }

    pub fn device(&self, replica: usize) -> Device {
        match self.gpus.len() {
            0 => Device::Cpu,
            count => self.gpus[replica % count].clone(),
        }
    }

    /// Waits for the GPUs, and returns any bad label or id that they have met as an error.
    pub fn check_faults(&self) -> Result<()> {
        self.cuda_devices()
            .try_for_each(device::check_faults)
            .map_err(|fault| Error::Data(fault.to_string()))
    }

    /// All processes must call it.
    pub fn new_store(&self, seed: u64) -> Result<ParamStore> {
        let sharder = self.strategy.sharder(&self.site())?;
        Ok(ParamStore::new(seed).with_device(self.device(0)).with_sharder(sharder))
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
    pub fn enter<T>(&self, pool: &ThreadPool, job: impl FnOnce() -> Result<T>) -> Result<T> {
        let result = match self.accelerator {
            Accelerator::Generic => pool.enter(|| context::composed(job)),
            _ if self.allows_tf32 => pool.enter(|| device::with_tf32(job)),
            _ => pool.enter(job),
        };
        result.map_err(|error| gpus::explain(error, &self.gpus))
    }
}
