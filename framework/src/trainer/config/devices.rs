//! What `trainer.accelerator` and `trainer.devices` choose.

use candle_core::utils::{cuda_is_available, metal_is_available};
use serde_json::{Value, json};

use super::builder::TrainerBuilder;
use crate::strategy::{Accelerator, DefaultFor, Registration, SingleDevice, Strategy};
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
    config.strategy.use_devices(config.trainer.devices)?;
    check_cpu_only_settings(config)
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

fn check_cpu_only_settings(config: &TrainerBuilder) -> Result<()> {
    if chosen_accelerator(config)? == Accelerator::Cpu {
        return Ok(());
    }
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
    let gpu = if cuda_is_available() {
        Some(Accelerator::Cuda)
    } else if metal_is_available() {
        Some(Accelerator::Metal)
    } else {
        None
    };
    let asked = match config.trainer.accelerator {
        Accelerator::Auto => config.strategy.accelerator().unwrap_or(Accelerator::Auto),
        given => given,
    };
    match asked {
        Accelerator::Auto => Ok(gpu.unwrap_or(Accelerator::Cpu)),
        Accelerator::Cpu | Accelerator::Ipu => Ok(Accelerator::Cpu),
        Accelerator::Generic => Ok(Accelerator::Generic),
        Accelerator::Gpu | Accelerator::Cuda | Accelerator::Metal => {
            let feature = if asked == Accelerator::Metal { "metal" } else { "cuda" };
            gpu.filter(|&gpu| asked == Accelerator::Gpu || asked == gpu).ok_or_else(|| {
                Error::Config(format!(
                    "this trainer.accelerator needs a build with the `{feature}` feature"
                ))
            })
        }
    }
}
