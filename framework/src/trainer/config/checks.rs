//! What can be refused before any model or data is seen.

use super::builder::{Settings, TrainerBuilder};
use super::{devices, numerics};
use crate::callbacks::{ModelCheckpoint, of_type};
use crate::nn::internal::{Workload, tune_process_for};
use crate::optim::ClipAlgorithm;
use crate::values::{Every, ExportAs, ExportFrom, Resume, Seed};
use crate::{Result, check_count, console, ensure_config};

/// Fills in what follows from the settings, checks them, and tunes the process for them.
pub fn settle(mut config: TrainerBuilder) -> Result<TrainerBuilder> {
    devices::choose_strategy(&mut config)?;
    // A trial is a new run, of which there is no last checkpoint.
    if config.trainer.is_trial() && config.resume == Some(Resume::Last) {
        config.resume = None;
    }
    config.strategy.batching()?;
    numerics::resolve(&config)?;
    check_seed(&config)?;
    check_settings(&config.trainer)?;
    check_checkpoints(&config)?;
    if config.trainer.tune_process {
        tune_process(&config)?;
    }
    Ok(config)
}

fn check_seed(config: &TrainerBuilder) -> Result<()> {
    let given = config.trainer.seed;
    ensure_config!(
        given == Seed::Fixed(0) || given == config.chosen_seed(),
        "strategy.seed and trainer.seed differ; give one of them"
    );
    Ok(())
}

fn check_settings(settings: &Settings) -> Result<()> {
    if let Some(threads) = settings.threads {
        check_count("trainer.threads", threads, 1024)?;
    }
    check_count("trainer.log_every_n_steps", settings.log_every_n_steps, u32::MAX as usize)?;
    if let Some(epochs) = settings.check_val_every_n_epoch {
        check_count("trainer.check_val_every_n_epoch", epochs, u32::MAX as usize)?;
    }
    let clip = settings.gradient_clip_val.unwrap_or(0.);
    ensure_config!(clip >= 0., "trainer.gradient_clip_val must be at least 0, got {clip}");
    if clip == 0. && settings.gradient_clip_algorithm != ClipAlgorithm::Norm {
        console::warn_on_first_rank(
            "trainer.gradient_clip_algorithm has no effect without a trainer.gradient_clip_val",
        );
    }
    let is_interval = match settings.val_check_interval {
        Every::Fraction(share) => 0. < share && share <= 1.,
        Every::Steps(steps) => steps > 0,
        Every::Time(time) => !time.is_zero(),
    };
    ensure_config!(
        is_interval,
        "trainer.val_check_interval must be above 0; to turn validation off, set limit_val_batches to 0"
    );
    ensure_config!(
        !settings.slurm_requeue || (settings.handle_signals && settings.enable_checkpointing),
        "trainer.slurm_requeue needs trainer.handle_signals and trainer.enable_checkpointing"
    );
    Ok(())
}

fn check_checkpoints(config: &TrainerBuilder) -> Result<()> {
    let settings = &config.trainer;
    for checkpoint in config.checkpoints() {
        checkpoint.validate()?;
    }
    let has_monitor = config.checkpoints().any(|checkpoint| checkpoint.monitor.is_some());
    ensure_config!(
        config.export_from == ExportFrom::Last || (config.export.is_some() && has_monitor),
        "export_from=best needs an `export` to write, and a checkpoint.monitor to say which is best"
    );
    ensure_config!(
        config.export.is_some()
            || (config.export_as == ExportAs::Merged && config.export_dtype.is_none()),
        "export_as and export_dtype need an `export` to write"
    );
    ensure_config!(
        !settings.is_trial() || config.resume.is_none(),
        "trainer.fast_dev_run cannot resume"
    );
    let has_callback = of_type::<ModelCheckpoint>(&settings.callbacks).next().is_some();
    ensure_config!(
        settings.enable_checkpointing
            || !(has_callback
                || config.has_custom_checkpoint()?
                || settings.checkpoint_frozen_weights),
        "checkpoints are configured, but trainer.enable_checkpointing is off"
    );
    Ok(())
}

fn tune_process(config: &TrainerBuilder) -> Result<()> {
    let threads = config.trainer.threads;
    let candles_threads = tune_process_for(Workload {
        threads,
        replicas: config.strategy.batching()?.replicas(),
        has_cores_to_itself: config.strategy.runs_alone(),
    });
    if let Some(threads) = threads.filter(|&threads| threads < candles_threads) {
        console::warn(format_args!(
            "trainer.threads is {threads}, but Tensor methods keep the {candles_threads} threads that they \
             were given earlier in this process"
        ));
    }
    Ok(())
}
