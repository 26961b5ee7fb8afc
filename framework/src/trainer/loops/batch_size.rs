//! A search for the largest micro batch that fits, with the global batch kept as it is.

use std::sync::Arc;

use super::start::fit;
use crate::data::{Batch, DataModule};
use crate::module::LightningModule;
use crate::nn::block::Visit;
use crate::nn::{memory, parallel};
use crate::optim::Constant;
use crate::run::Rates;
use crate::step::Place;
use crate::strategy::Strategy;
use crate::trainer::config::{Layout, TrainerBuilder};
use crate::trainer::persist::initial_model;
use crate::trainer::session::Replicas;
use crate::{Error, Result, check_count, ensure_config, json, settings};

/// The second update is the first that runs beside the optimizer's state.
const TRIAL_STEPS: usize = 2;
/// What an estimate is multiplied by, for the loader and for memory that the allocator holds on to.
const HEADROOM: f64 = 1.25;

settings! {
    /// The settings of [`Trainer::scale_batch_size`](crate::Trainer::scale_batch_size).
    pub struct BatchSearch {
        /// The samples in an update, over all replicas and processes.
        global_batch_size: usize = 0,
        /// On the CPU, the bytes that a process may take; by default what the system allows it.
        max_bytes: Option<usize> => usize = None,
    }
}

/// What [`Trainer::scale_batch_size`](crate::Trainer::scale_batch_size) has found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchFit {
    /// The micro batch size.
    pub batch_size: usize,
    /// What makes that the global batch.
    pub gradient_accumulation: usize,
    /// The Trainer's settings with that accumulation.
    pub builder: TrainerBuilder,
    /// Each larger size, and why it will not do.
    pub refused: Vec<(usize, String)>,
}

impl BatchSearch {
    /// A search that keeps this many samples in an update.
    pub fn new(global_batch_size: usize) -> Self {
        Self::default().global_batch_size(global_batch_size)
    }

    /// Tries the sizes that divide a replica's share of the global batch, from the largest down.
    pub(in crate::trainer) fn run<M: LightningModule, D: DataModule<Batch = M::Batch>>(
        &self,
        config: &TrainerBuilder,
        layout: &Layout,
        hparams: &M::Config,
        data_for: &dyn Fn(usize) -> Result<D>,
    ) -> Result<BatchFit> {
        let share = self.share_of_replica(layout)?;
        // A strategy that cannot accumulate is refused before any data is read.
        drop(with_accumulation(config, 1)?);
        ensure_config!(
            layout.instances.count() == 1 || layout.new_store(0)?.sharder().is_none(),
            "scale_batch_size tries each size in every process alone, which says nothing of a model that they shard"
        );
        layout.instances.once_per_machine(|| data_for(share)?.prepare_data())?;
        // A GPU that is full gives an error, but a process that is too large is killed.
        let is_on_cpu = layout.gpus.is_empty();
        ensure_config!(is_on_cpu || self.max_bytes.is_none(), "max_bytes is only for the CPU");
        let estimate = is_on_cpu.then(|| estimate::<M, D>(config, layout, hparams, data_for));
        let estimate = estimate.transpose()?;

        let mut refused = Vec::new();
        for batch_size in (1..=share).rev().filter(|&size| share.is_multiple_of(size)) {
            let gradient_accumulation = share / batch_size;
            let builder = with_accumulation(config, gradient_accumulation)?;
            let mut objection = estimate
                .as_ref()
                .and_then(|estimate| self.objection(estimate.at(batch_size), layout));
            if objection.is_none() {
                let trial = trial::<M>(&builder, layout, hparams, &data_for(batch_size)?);
                objection = trial.err().map(|error| error.to_string());
            }
            match layout.instances.gather(objection)?.into_iter().flatten().next() {
                Some(why) => refused.push((batch_size, why)),
                None => {
                    return Ok(BatchFit { batch_size, gradient_accumulation, builder, refused });
                }
            }
        }
        let (_, why) = refused.pop().expect("a size of 1 has been tried");
        Err(Error::Training(format!("no batch size will do; with one sample: {why}")))
    }

    fn share_of_replica(&self, layout: &Layout) -> Result<usize> {
        let global = self.global_batch_size;
        let replicas = layout.batching.all_replicas();
        check_count("the search's global_batch_size", global, 1 << 24)?;
        ensure_config!(
            global.is_multiple_of(replicas),
            "a global batch of {global} does not divide among {replicas} replicas"
        );
        Ok(global / replicas)
    }

    fn objection(&self, bytes: usize, layout: &Layout) -> Option<String> {
        if let Some(limit) = self.max_bytes.filter(|&limit| bytes > limit) {
            return Some(format!(
                "by the estimate, training takes {bytes} bytes of memory, and max_bytes is {limit}"
            ));
        }
        let of_machine = bytes.saturating_mul(layout.instances.local_count());
        (!memory::fits(of_machine)).then(|| memory::refusal("by the estimate, training", bytes))
    }
}

fn with_accumulation(config: &TrainerBuilder, accumulation: usize) -> Result<TrainerBuilder> {
    let mut strategy = json::to_value(&config.strategy)?;
    let Some(key) = strategy.get_mut("gradient_accumulation") else {
        return Err(Error::Config(format!(
            "the {} strategy has no gradient_accumulation to keep the global batch with",
            config.strategy.typetag_name()
        )));
    };
    *key = accumulation.into();
    Ok(config.clone().strategy(json::from_value::<Box<dyn Strategy>>(&strategy)?))
}

/// Each process tries alone, since one that fails among others would end the job.
fn trial<M: LightningModule>(
    config: &TrainerBuilder,
    layout: &Layout,
    hparams: &M::Config,
    data: &impl DataModule<Batch = M::Batch>,
) -> Result<()> {
    let mut optimizers = config.optimizers_for::<M>(hparams);
    for optimizer in &mut optimizers.0 {
        optimizer.scheduler = Box::new(Constant::new());
        optimizer.weight_decay_scheduler = Box::new(Constant::new());
    }
    let config = config
        .side_run(TRIAL_STEPS)
        .optimizers(optimizers)
        .loggers(Vec::new())
        .profiler(false)
        .handle_signals(false)
        .enable_progress_bar(false);
    let layout = layout.alone(config.strategy.batching()?)?;
    fit::<M>(&config, &layout, hparams, data).map(drop)
}

/// The bytes that training takes on the CPU.
struct Estimate {
    fixed: usize,
    per_sample: usize,
}

impl Estimate {
    fn at(&self, batch_size: usize) -> usize {
        ((self.fixed as f64 + self.per_sample as f64 * batch_size as f64) * HEADROOM) as usize
    }
}

/// Measures the step on two small batches, and draws a line through them.
fn estimate<M: LightningModule, D: DataModule<Batch = M::Batch>>(
    config: &TrainerBuilder,
    layout: &Layout,
    hparams: &M::Config,
    data_for: &dyn Fn(usize) -> Result<D>,
) -> Result<Estimate> {
    const SMALL: usize = 2;
    let model = initial_model::<M>(config, layout, hparams, 0)?;
    let replicas = Replicas::for_evaluation(&config.trainer, layout, &model, 0);
    let parameters = model.store.parameters();
    let rates = Rates::new(&config.optimizers_for::<M>(hparams), &parameters, 1)?;
    let at_once = layout.batching.replicas().min(parallel::threads());
    let recomputes = json::to_value(&config.strategy)?["recompute"] == true;

    let activations_at = |batch_size| -> Result<usize> {
        let data = data_for(batch_size)?;
        let batch: Arc<dyn Batch> = match data.largest_batch()? {
            Some(batch) => Arc::new(batch),
            None => data.train_dataloader()?.inner.first_batch()?.into(),
        };
        let mut most = 0;
        for optimizer_idx in 0..rates.optimizers().len() {
            let place = Place { optimizer_idx, is_compiling: true, ..Place::default() };
            let visits = replicas.model_training_task(place, batch.clone()).survey()?;
            most = most.max(activation_bytes(&visits, recomputes));
        }
        Ok(most * at_once)
    };
    let at_small = activations_at(SMALL)?;
    let per_sample = activations_at(2 * SMALL)?.saturating_sub(at_small) / SMALL;

    let mut fixed = at_small.saturating_sub(SMALL * per_sample);
    for (_, constant) in model.store.constants() {
        fixed += constant.elem_count() * constant.dtype().size_in_bytes();
    }
    let weight_copies = 1 + layout.parameter_copies().into_iter().max().unwrap_or(0);
    for (position, parameter) in parameters.iter().enumerate() {
        let mut copies = weight_copies;
        if parameter.is_trainable() {
            let rules = rates.optimizers().iter().filter_map(|one| one.rule_of(position));
            copies *= 1 + rules.map(|rule| rule.state_names_for(parameter).len()).sum::<usize>();
            copies += at_once.max(weight_copies);
        }
        fixed += copies * parameter.shape().elem_count() * size_of::<f32>();
    }
    Ok(Estimate { fixed, per_sample })
}

/// What one micro batch keeps for its backward pass, and the gradients in flight during that.
fn activation_bytes(visits: &[Visit], recomputes: bool) -> usize {
    let sum = |bytes: fn(&Visit) -> usize| visits.iter().map(bytes).sum::<usize>();
    let max = |bytes: fn(&Visit) -> usize| visits.iter().map(bytes).max().unwrap_or(0);
    let in_blocks = if recomputes {
        sum(|visit| visit.inputs) + max(|visit| visit.kept_inside)
    } else {
        sum(|visit| visit.kept_inside)
    };
    in_blocks + sum(|visit| visit.kept_after) + max(|visit| visit.largest_op + visit.scratch)
}
