//! Starting a strategy, which may want to probe the model first.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Instant;

use super::builder::TrainerBuilder;
use super::run::Run;
use super::session::Replicas;
use crate::data::Batch;
use crate::module::Stage;
use crate::nn::block::Visit;
use crate::step::Place;
use crate::strategy::{Executor, Footprint, Probe, Setup};
use crate::{Result, console};

/// What to compile for.
pub(super) struct Target<'a> {
    pub stage: Stage,
    /// The module's name and hyperparameters.
    pub model: String,
    pub largest_batch: &'a dyn Fn() -> Result<Box<dyn Batch>>,
}

struct ModelProbe<'a> {
    target: Target<'a>,
    run: &'a Run,
    replicas: &'a Replicas,
    /// The batch and its shapes, loaded only if the strategy asks.
    batch: OnceCell<(Arc<dyn Batch>, String)>,
}

impl ModelProbe<'_> {
    fn batch(&self) -> Result<&(Arc<dyn Batch>, String)> {
        if let Some(loaded) = self.batch.get() {
            return Ok(loaded);
        }
        let mut batch = (self.target.largest_batch)()?;
        let shapes = format!("{} {:?}", batch.size(), crate::data::shapes(&mut *batch));
        let batch = self.replicas.deliver(batch, 0)?;
        Ok(self.batch.get_or_init(|| (batch, shapes)))
    }
}

impl Probe for ModelProbe<'_> {
    fn describe(&self) -> Result<String> {
        Ok(format!("{} {} {}", self.target.model, self.target.stage.method(), self.batch()?.1))
    }

    fn survey(&self) -> Result<Vec<Vec<Visit>>> {
        let buffers = self.run.copy_buffers(1)?;
        let pass = |optimizer_idx| {
            let place = Place { optimizer_idx, is_compiling: true, ..Place::default() };
            let task = self.replicas.task(
                self.run,
                self.target.stage,
                (place, 0),
                self.batch()?.0.clone(),
            );
            let visits = task.survey();
            buffers.restore().and(visits)
        };
        (0..self.run.updaters.len().max(1)).map(pass).collect()
    }
}

/// Starts the executor, and notes in `run` how long that took.
pub(super) fn start(
    config: &TrainerBuilder,
    run: &mut Run,
    replicas: &Replicas,
    target: Target,
) -> Result<Box<dyn Executor>> {
    let (started, numerics, is_training) =
        (Instant::now(), &replicas.numerics, target.stage == Stage::Train);
    let footprint = |index: usize| {
        let state = run
            .updaters
            .iter()
            .filter_map(|updater| updater.state_bytes(index))
            .reduce(|a, b| a + b);
        let gradient = state.map_or(0, |_| super::numerics::bytes(numerics.accumulators));
        Footprint {
            weight: numerics.weight_bytes(is_training),
            gradient,
            state: state.unwrap_or(0),
        }
    };
    let buffers = run.store.buffers(0);
    let executor = config.strategy.start(&Setup {
        parameters: &run.parameters,
        footprints: (0..run.parameters.len()).map(footprint).collect(),
        buffer_bytes: buffers
            .iter()
            .map(|(_, buffer)| buffer.elem_count() * buffer.dtype().size_in_bytes())
            .sum(),
        activation_bytes: super::numerics::bytes(numerics.compute),
        is_training,
        instances: replicas.instances.count(),
        is_on_cpu: config.chosen_accelerator()? == super::Accelerator::Cpu,
        is_profiling: config.trainer.profiler,
        needs_own_gradients: config.has_own_parameters()? || numerics.accumulators.is_some(),
        probe: &ModelProbe { target, run, replicas, batch: OnceCell::new() },
    })?;
    if let Some(plan) = executor.plan() {
        let time = started.elapsed();
        if config.trainer.enable_model_summary {
            let how = if plan.is_cached { "Read the plan from the cache" } else { "Compiled" };
            console::info(format_args!("{how} in {:.3} s\n{plan}", time.as_secs_f64()));
        }
        run.compiled = Some((plan.clone(), time));
    }
    run.started = Instant::now();
    Ok(executor)
}
