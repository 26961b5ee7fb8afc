//! A strategy that is training, with the state of its optimizers.

use candle_core::DType;

use super::replicas::Replicas;
use crate::optim::state::OptimizerState;
use crate::run::Run;
use crate::strategy::{Call, Executor, Host, UpdateRules, Updater};
use crate::tensors::kept_of;
use crate::trainer::config::Settings;
use crate::{Result, ensure_config};

pub struct Learner {
    executor: Box<dyn Executor>,
    updater: Updater,
    has_published_weights: bool,
}

impl Learner {
    /// `batch_size` is that of a whole micro batch.
    pub fn new(
        settings: &Settings,
        run: &Run,
        replicas: &Replicas,
        mut executor: Box<dyn Executor>,
        batch_size: usize,
    ) -> Result<Self> {
        let optimizers = run.rates.optimizers();
        let kept: Vec<_> = optimizers.iter().flat_map(|one| one.state_names()).collect();
        for name in &settings.half_state {
            ensure_config!(
                kept.contains(&name.as_str()),
                "trainer.half_state names {name:?}, but the optimizer keeps {kept:?}"
            );
        }
        let layout = replicas.layout();
        let algorithm = settings.gradient_clip_algorithm;
        let limit = settings.gradient_clip_val.filter(|&limit| limit > 0.);
        let rules = UpdateRules {
            site: layout.site(),
            teams: layout.teams.clone(),
            batching: layout.batching,
            options: layout.options.clone(),
            seating: replicas.seating(),
            numerics: layout.numerics.clone(),
            batch_size,
            clipping: limit.map(|limit| algorithm.at(limit)),
            allows_unused_parameters: settings.allow_unused_parameters,
            checks_first_update: run.global_step() == 0,
            total_steps: run.progress.total_steps,
            has_global_loss: replicas.model().has_global_loss(),
            is_profiling: settings.profiler,
            seed: replicas.seed(),
        };
        let updater = Updater::new(rules, optimizers, run.store(), executor.gradients().len())?;
        Ok(Self { executor, updater, has_published_weights: false })
    }

    pub fn executor(&mut self) -> &mut dyn Executor {
        &mut *self.executor
    }

    /// By team, and then by optimizer.
    pub fn optimizer_states(&mut self) -> &mut [Vec<OptimizerState>] {
        self.updater.states_mut()
    }

    /// Has the executor make one call's updates.
    pub fn train(&mut self, host: &mut dyn Host) -> Result<()> {
        self.withdraw_weights()?;
        let mut call = Call::new(host, &mut self.updater);
        let result = self.executor.train(&mut call).and_then(|()| call.finish());
        // An update that a GPU has held back came before any other error.
        self.updater.check_devices().and(result)
    }

    pub fn has_published_weights(&self) -> bool {
        self.has_published_weights
    }

    /// Has the model hold the weights to evaluate, save and export.
    pub fn publish_weights(&mut self) -> Result<()> {
        if !self.has_published_weights {
            self.executor.publish_weights()?;
            self.has_published_weights = true;
        }
        Ok(())
    }

    pub fn withdraw_weights(&mut self) -> Result<()> {
        if self.has_published_weights {
            self.executor.withdraw_weights()?;
            self.has_published_weights = false;
        }
        Ok(())
    }
}

/// Before the first update, rounds the weights to their format if that has 16 bits.
pub fn round_weights(run: &Run, replicas: &Replicas) -> Result<()> {
    let Some(format) = replicas.layout().numerics.weights else { return Ok(()) };
    let parameters = run.parameters().iter();
    for (_, weights) in parameters.flat_map(|one| kept_of(run.store(), one.name(), one.variable()))
    {
        weights.set(&weights.detach().to_dtype(format.dtype())?.to_dtype(DType::F32)?)?;
    }
    Ok(())
}
