//! What `trainer.accelerator` and `trainer.devices` choose.

use serde_json::{Value, json};

use super::builder::TrainerBuilder;
use super::gpus;
use crate::strategy::{Accelerator, DefaultFor, Registration, SingleDevice, Strategy};
use crate::values::Precision;
use crate::{Error, Result, check_count, ensure_config, json};

/// Lets the two settings choose the strategy and its replicas, as they do in Lightning.
pub(super) fn choose_strategy(config: &mut TrainerBuilder) -> Result<()> {
    let devices = config.trainer.devices.unwrap_or(1);
    check_count("trainer.devices", devices, 1 << 10)?;
    let kind = config.strategy.typetag_name();
    let is_default = kind == SingleDevice::new().typetag_name();
    let asked = config.trainer.accelerator;
    // No device stands behind this accelerator, so only a strategy can provide it.
    if asked == Accelerator::Ipu && config.strategy.accelerator() != Some(asked) {
        ensure_config!(is_default, "trainer.accelerator=ipu does not go with strategy.type={kind}");
        config.strategy = convert(&*config.strategy, DefaultFor::Accelerator(asked))?;
    } else if is_default && devices > 1 {
        config.strategy = convert(&*config.strategy, DefaultFor::SeveralDevices)?;
    }
    let accelerator = chosen_accelerator(config)?;
    let is_gpu = matches!(accelerator, Accelerator::Cuda | Accelerator::Metal);
    let shares_gpus =
        is_gpu && config.strategy.batching().is_ok_and(|given| given.replicas() > devices);
    config.strategy.use_devices(config.trainer.devices.filter(|_| !shares_gpus))?;
    check_cuda_only_settings(config, accelerator)?;
    if accelerator == Accelerator::Cpu { Ok(()) } else { refuse_cpu_only_settings(config) }
}

/// The strategy that these `settings` choose, with the keys of the one that was `given`.
fn convert(given: &dyn Strategy, settings: DefaultFor) -> Result<Box<dyn Strategy>> {
    let Some(name) = Registration::chosen_by(settings) else {
        return Err(Error::Config(
            "these devices need another strategy; give the Trainer one from candle-lightning-strategies"
                .into(),
        ));
    };
    let mut keys = json::to_value(&given)?;
    keys["type"] = json!(name);
    // A switch that is off is left to the new strategy's default.
    if let Value::Object(keys) = &mut keys {
        keys.retain(|_, value| *value != false);
    }
    json::from_value(&keys).map_err(|error| {
        Error::Config(format!("these devices choose the {name} strategy, but: {error}"))
    })
}

fn check_cuda_only_settings(config: &TrainerBuilder, accelerator: Accelerator) -> Result<()> {
    let settings = &config.trainer;
    let has_activations = settings.half_activations.is_some();
    for (key, is_set) in
        [("trainer.tf32", settings.tf32), ("trainer.half_activations", has_activations)]
    {
        ensure_config!(
            !is_set || accelerator == Accelerator::Cuda,
            "{key} works only on a CUDA device"
        );
    }
    ensure_config!(
        !has_activations || settings.precision != Precision::Full,
        "trainer.half_activations needs a trainer.precision that computes in 16 bits"
    );
    Ok(())
}

fn refuse_cpu_only_settings(config: &TrainerBuilder) -> Result<()> {
    let settings = &config.trainer;
    let options = config.strategy.options();
    for (key, is_set) in [
        ("trainer.stochastic_rounding", settings.stochastic_rounding),
        ("trainer.half_partials", settings.half_partials),
        ("trainer.half_accumulators", settings.half_accumulators),
        ("trainer.half_state", !settings.half_state.is_empty()),
        ("synthetic data", options.training.synthetic_data || options.inference.synthetic_data),
    ] {
        ensure_config!(!is_set, "{key} works only with trainer.accelerator=cpu");
    }
    Ok(())
}

/// The CPU, CUDA, Metal or generic.
pub(super) fn chosen_accelerator(config: &TrainerBuilder) -> Result<Accelerator> {
    let asked = match config.trainer.accelerator {
        Accelerator::Auto => config.strategy.accelerator().unwrap_or(Accelerator::Auto),
        given => given,
    };
    match asked {
        Accelerator::Auto => {
            Ok(gpus::built_for().filter(|_| gpus::count() > 0).unwrap_or(Accelerator::Cpu))
        }
        Accelerator::Cpu | Accelerator::Ipu => Ok(Accelerator::Cpu),
        Accelerator::Generic => Ok(Accelerator::Generic),
        Accelerator::Gpu | Accelerator::Cuda | Accelerator::Metal => {
            let feature = if asked == Accelerator::Metal { "metal" } else { "cuda" };
            let Some(gpu) =
                gpus::built_for().filter(|&gpu| asked == Accelerator::Gpu || asked == gpu)
            else {
                return Err(Error::Config(format!(
                    "this trainer.accelerator needs a build with the `{feature}` feature"
                )));
            };
            ensure_config!(
                gpus::count() > 0,
                "this trainer.accelerator needs a GPU, and this process can use none; check the driver and \
                 CUDA_VISIBLE_DEVICES, or set it to auto"
            );
            Ok(gpu)
        }
    }
}
