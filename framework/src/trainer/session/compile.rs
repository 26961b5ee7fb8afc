//! Starting a strategy, which may want to probe the model first.

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::replicas::Replicas;
use crate::data::{Batch, shapes};
use crate::nn::block::Visit;
use crate::nn::memory;
use crate::run::Run;
use crate::step::{Place, Stage};
use crate::strategy::{
    Accelerator, Executor, Footprint, MemoryPlan, Numerics, Probe, Setup, Task, element_bytes,
};
use crate::tensors::{SavedBuffers, kept_of};
use crate::trainer::config::TrainerBuilder;
use crate::{Error, Result, console};

/// What to compile for.
pub struct Target<'a> {
    pub stage: Stage,
    /// The module's name and hyperparameters.
    pub model: String,
    pub largest_batch: &'a dyn Fn() -> Result<Box<dyn Batch>>,
}

/// A strategy that has been started.
pub struct Compiled {
    pub executor: Box<dyn Executor>,
    /// Its plan, if it makes one, and how long that took.
    pub plan: Option<(MemoryPlan, Duration)>,
}

pub fn compile(
    config: &TrainerBuilder,
    run: &Run,
    replicas: &Replicas,
    target: Target,
) -> Result<Compiled> {
    let started = Instant::now();
    let layout = replicas.layout();
    let numerics = &layout.numerics;
    let is_training = target.stage == Stage::Train;
    let mut buffer_bytes = 0;
    for (_, buffer) in run.store().buffers(0) {
        buffer_bytes += buffer.elem_count() * buffer.dtype().size_in_bytes();
    }
    let positions = 0..run.parameters().len();
    let footprints: Vec<_> =
        positions.map(|at| footprint(run, numerics, at, is_training)).collect();
    if layout.accelerator == Accelerator::Cpu && is_training {
        check_memory(run, layout.teams[0].min_sharded_elements.is_some())?;
    }
    let probe = ModelProbe { target, run, replicas, sample: OnceCell::new() };
    let has_tensor_cores = layout.accelerator == Accelerator::Cuda && numerics.compute.is_some();
    if is_training
        && has_tensor_cores
        && config.trainer.half_activations.map_or_else(|| probe.takes_half_activations(), Ok)?
    {
        replicas.use_half_activations();
    }
    let has_copies = layout.parameter_copies().into_iter().any(|copy| copy > 0);
    let executor = config.strategy.start(&Setup {
        parameters: run.parameters(),
        sharder: run.store().sharder(),
        footprints,
        buffer_bytes,
        activation_bytes: element_bytes(numerics.compute),
        is_training,
        instances: layout.instances.count(),
        processes: layout.instances.clone(),
        is_on_cpu: layout.accelerator == Accelerator::Cpu,
        gpus: layout.gpus.len(),
        is_profiling: config.trainer.profiler,
        needs_own_gradients: has_copies || numerics.accumulators.is_some(),
        probe: &probe,
    })?;
    let time = started.elapsed();
    if let Some(plan) = executor.plan()
        && config.trainer.enable_model_summary
    {
        let how = if plan.is_cached { "Read the plan from the cache" } else { "Compiled" };
        console::info(format_args!("{how} in {:.3} s\n{plan}", time.as_secs_f64()));
    }
    Ok(Compiled { plan: executor.plan().map(|plan| (plan.clone(), time)), executor })
}

/// Refuses a model whose gradients and optimizer state cannot fit beside its weights.
fn check_memory(run: &Run, is_state_sharded: bool) -> Result<()> {
    let mut elements = 0;
    for (position, parameter) in
        run.parameters().iter().enumerate().filter(|(at, _)| run.trains(*at))
    {
        let optimizers = run.rates.optimizers();
        let is_sparse =
            optimizers.iter().any(|optimizer| optimizer.takes_rows(position, parameter));
        let mut copies = usize::from(!is_sparse);
        for optimizer in optimizers.iter().filter(|_| !is_state_sharded) {
            copies +=
                optimizer.rule_of(position).map_or(0, |rule| rule.state_names_for(parameter).len());
        }
        let kept = kept_of(run.store(), parameter.name(), parameter.variable());
        elements += copies * kept.iter().map(|(_, values)| values.elem_count()).sum::<usize>();
    }
    let bytes = elements * size_of::<f32>();
    let largest = run.parameters().iter().max_by_key(|parameter| parameter.shape().elem_count());
    match largest.filter(|_| !memory::fits(bytes)) {
        Some(largest) => Err(Error::Training(format!(
            "{}; the largest parameter is {} of {:?}",
            memory::refusal("keeping the gradients and the optimizer state", bytes),
            largest.name(),
            largest.shape().dims()
        ))),
        None => Ok(()),
    }
}

fn footprint(run: &Run, numerics: &Numerics, position: usize, is_training: bool) -> Footprint {
    let mut bytes = Footprint { weight: numerics.weight_bytes(is_training), gradient: 0, state: 0 };
    if !run.parameters()[position].is_trainable() {
        return bytes;
    }
    for optimizer in run.rates.optimizers() {
        let Some(rule) = optimizer.rule_of(position) else { continue };
        bytes.gradient = element_bytes(numerics.accumulators);
        for name in rule.state_names_for(&run.parameters()[position]) {
            bytes.state += numerics.state_bytes(name);
        }
    }
    bytes
}

struct ModelProbe<'a> {
    target: Target<'a>,
    run: &'a Run,
    replicas: &'a Replicas,
    /// It is loaded only if the strategy asks.
    sample: OnceCell<Sample>,
}

struct Sample {
    batch: Arc<dyn Batch>,
    shapes: String,
}

impl ModelProbe<'_> {
    /// Has `trial` run the step of each optimizer, and undoes what that does to the buffers.
    fn try_each_pass<T>(&self, trial: impl Fn(Task) -> Result<T>) -> Result<Vec<T>> {
        let buffers = SavedBuffers::copy(self.run.store(), 0..1)?;
        let mut results = Vec::new();
        for optimizer_idx in 0..self.run.rates.optimizers().len().max(1) {
            let place = Place { optimizer_idx, is_compiling: true, ..Place::default() };
            let batch = self.sample()?.batch.clone();
            let result = trial(match self.target.stage {
                Stage::Train => self.replicas.model_training_task(place, batch),
                stage => self.replicas.evaluation_task(stage, place, batch),
            });
            buffers.restore()?;
            results.push(result?);
        }
        Ok(results)
    }

    /// Whether the step works with 16 bits between its layers. If not, it says how to get there.
    fn takes_half_activations(&self) -> Result<bool> {
        let objections = self.try_each_pass(Task::objection_to_half_activations)?;
        let Some(objection) = objections.into_iter().flatten().next() else { return Ok(true) };
        console::warn_on_first_rank(format_args!(
            "the step cannot take 16-bit activations ({objection}), so layers hand each other f32, which takes more \
             time and memory. For the faster way, convert your own tensors with to_dtype(x.dtype()), and sum with \
             nn::ops or nn::loss; to keep this one without a warning, set trainer.half_activations=false"
        ));
        Ok(false)
    }

    fn sample(&self) -> Result<&Sample> {
        if let Some(loaded) = self.sample.get() {
            return Ok(loaded);
        }
        let mut batch = (self.target.largest_batch)()?;
        let shapes = format!("{} {:?}", batch.size(), shapes(&mut *batch));
        let batch = self.replicas.deliver(batch, 0)?;
        Ok(self.sample.get_or_init(|| Sample { batch, shapes }))
    }
}

impl Probe for ModelProbe<'_> {
    fn describe(&self) -> Result<String> {
        let Target { model, stage, .. } = &self.target;
        Ok(format!("{model} {} {}", stage.method(), self.sample()?.shapes))
    }

    fn survey(&self) -> Result<Vec<Vec<Visit>>> {
        self.try_each_pass(Task::survey)
    }

    fn has_blocks(&self) -> Result<bool> {
        Ok(self.try_each_pass(Task::enters_block)?.contains(&true))
    }
}
