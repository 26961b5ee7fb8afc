//! Which devices a run uses.

use candle_core::Device;
use candle_core::utils::{cuda_is_available, metal_is_available};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::builder::TrainerBuilder;
use crate::strategy::Instances;
use crate::{Error, Result, check_count, ensure_config, json};

/// The kind of device to train on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Accelerator {
    /// A GPU if the program was built for one, and else the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// CUDA or Metal, whichever the program was built for.
    Gpu,
    /// It needs the `cuda` feature.
    Cuda,
    /// It needs the `metal` feature.
    #[serde(alias = "mps")]
    Metal,
    /// The `ipu` strategy, which emulates one on the CPU.
    Ipu,
    /// The CPU, treated as a GPU is: composed layers, optimizers of tensor ops, and unshared
    /// parameters. It is slow, and serves to test that path.
    Generic,
}

impl TrainerBuilder {
    /// Lets `accelerator` and `devices` choose the strategy and its replicas, as they do in Lightning.
    pub(super) fn choose_devices(&mut self) -> Result<()> {
        let (devices, kind) = (self.trainer.devices.unwrap_or(1), self.strategy.typetag_name());
        check_count("trainer.devices", devices, 1 << 10)?;
        let wanted = match self.trainer.accelerator {
            Accelerator::Ipu if kind != "ipu" => Some("ipu"),
            _ => (kind == "single_device" && devices > 1).then_some("data_parallel"),
        };
        if let Some(wanted) = wanted {
            ensure_config!(
                kind == "single_device",
                "trainer.accelerator=ipu does not go with strategy.type={kind}"
            );
            let mut strategy = json::to_value(&self.strategy)?;
            strategy["type"] = json!(wanted);
            strategy
                .as_object_mut()
                .into_iter()
                .for_each(|keys| keys.retain(|_, value| *value != false));
            self.strategy = json::from_value(&strategy).map_err(|_| {
                Error::Config(format!("these devices need the {wanted} strategy; give the Trainer one from candle-lightning-strategies"))
            })?;
        }
        self.strategy.use_devices(self.trainer.devices)?;

        let (settings, options) = (&self.trainer, self.strategy.options());
        let cpu_only = [
            ("trainer.stochastic_rounding", settings.stochastic_rounding),
            ("trainer.half_partials", settings.half_partials),
            ("trainer.half_accumulators", settings.half_accumulators),
            ("trainer.half_state", !settings.half_state.is_empty()),
            ("synthetic data", options.training.synthetic_data || options.inference.synthetic_data),
        ];
        match (cpu_only.iter().find(|(_, is_set)| *is_set), self.chosen_accelerator()?) {
            (Some((key, _)), accelerator) if accelerator != Accelerator::Cpu => {
                Err(Error::Config(format!("{key} works only with trainer.accelerator=cpu")))
            }
            _ => Ok(()),
        }
    }

    /// The CPU, CUDA, Metal or generic.
    pub(super) fn chosen_accelerator(&self) -> Result<Accelerator> {
        use Accelerator::*;
        let built_for = [(Cuda, cuda_is_available()), (Metal, metal_is_available())]
            .into_iter()
            .find(|(_, is_built)| *is_built)
            .map(|(gpu, _)| gpu);
        match (self.trainer.accelerator, built_for) {
            (Auto, Some(gpu)) if self.strategy.typetag_name() != "ipu" => Ok(gpu),
            (Auto | Cpu | Ipu, _) => Ok(Cpu),
            (Generic, _) => Ok(Generic),
            (asked, Some(gpu)) if asked == Gpu || asked == gpu => Ok(gpu),
            (asked, _) => Err(Error::Config(format!(
                "this trainer.accelerator needs a build with the `{}` feature",
                if asked == Metal { "metal" } else { "cuda" }
            ))),
        }
    }

    /// Whether each replica needs its own copy of the parameters.
    pub(super) fn has_own_parameters(&self) -> Result<bool> {
        Ok(self.strategy.options().own_parameters || self.chosen_accelerator()? != Accelerator::Cpu)
    }

    /// The processes on one machine take its GPUs in the order of their ranks, one for each replica.
    pub(super) fn device(&self, instances: &Instances, replica: usize) -> Result<Device> {
        let ordinal = instances.local_rank() * self.strategy.batching()?.replicas + replica;
        let opened = match self.chosen_accelerator()? {
            Accelerator::Cuda => Device::new_cuda(ordinal),
            Accelerator::Metal => Device::new_metal(ordinal),
            _ => Ok(Device::Cpu),
        };
        opened.map_err(|error| {
            Error::Config(format!("cannot open GPU {ordinal} for replica {replica}: {error}"))
        })
    }
}
