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
use crate::strategy::{Accelerator, Batching, Numerics, Options};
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
    pub numerics: Numerics,
    /// Whether the model may have other weights in training than the strategy publishes.
    pub publishes_weights: bool,
    /// Those of this process, which its replicas take in turn.
    pub gpus: Vec<Device>,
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
            publishes_weights: options.independent_replicas
                || !config.strategy.algorithm().is_null(),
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
        Ok(layout)
    }

    /// The same devices and threads, for a run with this `batching` that knows of no other process.
    pub fn alone(&self, batching: Batching) -> Self {
        Self {
            instances: Instances::default(),
            batching,
            inference_batching: self.inference_batching.over_instances(1),
            ..self.clone()
        }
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

    /// Which copy of the parameters a replica of this process trains. The model's own is the first.
    pub fn parameter_copy_of(&self, replica: usize) -> usize {
        if self.options.independent_replicas {
            replica + 1
        } else if self.options.own_parameters || self.accelerator == Accelerator::Generic {
            replica
        } else {
            replica % self.gpus.len().max(1)
        }
    }

    /// How many copies of the parameters this process holds.
    pub fn parameter_copies(&self) -> usize {
        (0..self.batching.replicas())
            .map(|replica| self.parameter_copy_of(replica))
            .max()
            .unwrap_or(0)
            + 1
    }

    /// Whether some replica trains other parameters than the model's own, or is meant to seem to.
    pub fn has_own_parameters(&self) -> bool {
        self.options.own_parameters
            || self.options.independent_replicas
            || self.accelerator == Accelerator::Generic
            || self.gpus.len() > 1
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

    pub fn new_store(&self, seed: u64) -> ParamStore {
        ParamStore::new(seed).with_device(self.device(0))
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
