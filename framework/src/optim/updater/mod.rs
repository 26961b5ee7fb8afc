//! An optimizer at work: its parameters, their state and their current rates.

mod in_place;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::on_device;
use super::slot::Slot;
use super::{
    Optimizer, OptimizerConfig, Schedule, Timeline, UpdateStep, check_non_negative, check_patterns,
    matches_name,
};
use crate::checkpoint::{Tensors, put_group, take_group};
use crate::json::Float;
use crate::nn::precision::{Half, Rounding};
use crate::nn::{Gradients, Parameter};
use crate::strategy::Instances;
use crate::{Error, Result, ensure_config};

pub(crate) struct Updater {
    /// The configured optimizer, then those of groups.
    optimizers: Vec<Box<dyn Optimizer>>,
    /// Of the learning rate and of the weight decay.
    schedules: [Box<dyn Schedule>; 2],
    /// One for each of the model's parameters; `None` for those of other updaters.
    slots: Vec<Option<Slot>>,
    factors: [f64; 2],
    /// A rate that a callback mixes in, and its share.
    blend: Option<(f64, f64)>,
    /// The label and the base rate of the ungrouped parameters and of each group with its own.
    labelled_rates: Vec<(String, f64)>,
    /// Replaces the base rate of the ungrouped parameters.
    own_lr: Option<f64>,
    lr_batch_size: Option<usize>,
    /// What the global batch multiplies all rates by.
    batch_factor: f64,
    storage: Storage,
}

/// How weights and optimizer state are kept.
#[derive(Clone)]
pub(crate) struct Storage {
    pub instances: Instances,
    /// Each instance's replicas that divide the state among them, and the smallest parameter whose state they divide.
    pub shards: Option<(usize, usize)>,
    pub weights: Option<Rounding>,
    /// Of the state with the names in `half_state`.
    pub state: Rounding,
    pub half_state: Vec<String>,
}

impl Default for Storage {
    fn default() -> Self {
        Self {
            instances: Instances::default(),
            shards: None,
            weights: None,
            state: Rounding { format: Half::F16, key: None },
            half_state: Vec::new(),
        }
    }
}

/// What a checkpoint's header holds of an updater.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct UpdaterState {
    counts: BTreeMap<String, u64>,
    schedules: [(String, Value); 2],
}

impl Updater {
    /// Also freezes what the groups say to freeze.
    pub fn new(
        config: &OptimizerConfig,
        parameters: &[Parameter],
        storage: Storage,
    ) -> Result<Self> {
        check_patterns(&config.parameters, parameters)?;
        let mut optimizers = vec![config.optimizer.clone()];
        let (lr, weight_decay) = (config.optimizer.base_lr(), config.optimizer.base_weight_decay());
        let slot = |parameter: &Parameter| {
            let is_own =
                config.parameters.is_empty() || matches_name(&config.parameters, parameter.name());
            is_own.then(|| Slot::new(parameter, (lr, weight_decay), &storage))
        };
        let mut slots: Vec<_> = parameters.iter().map(slot).collect();
        let mut labelled_rates = vec![(String::new(), lr)];
        for (number, group) in config.param_groups.iter().enumerate() {
            check_patterns(&group.names, parameters)?;
            optimizers.extend(group.optimizer.clone());
            let mut group_lr = None;
            for slot in slots.iter_mut().flatten().filter(|slot| group.contains(&slot.parameter)) {
                if let Some(optimizer) = &group.optimizer {
                    slot.optimizer = optimizers.len() - 1;
                    (slot.lr, slot.weight_decay) =
                        (optimizer.base_lr(), optimizer.base_weight_decay());
                }
                slot.lr = group.lr.unwrap_or(slot.lr) * group.lr_scale;
                slot.weight_decay = group.weight_decay.unwrap_or(slot.weight_decay);
                group.frozen.inspect(|frozen| slot.parameter.set_trainable(!frozen));
                group_lr.get_or_insert(slot.lr);
            }
            let has_own_rate =
                group.lr.is_some() || group.lr_scale != 1. || group.optimizer.is_some();
            labelled_rates.extend(
                group_lr.filter(|_| has_own_rate).map(|lr| (format!("/pg{}", number + 1), lr)),
            );
        }
        optimizers.iter().try_for_each(|optimizer| optimizer.validate())?;
        for slot in slots.iter().flatten() {
            check_non_negative("optimizer.lr", slot.lr)?;
            check_non_negative("optimizer.weight_decay", slot.weight_decay)?;
        }
        let schedules = [config.scheduler.clone(), config.weight_decay_scheduler.clone()];
        Ok(Self {
            optimizers,
            schedules,
            slots,
            factors: [1.; 2],
            blend: None,
            labelled_rates,
            own_lr: None,
            lr_batch_size: config.lr_batch_size.map(usize::from),
            batch_factor: 1.,
            storage,
        })
    }

    pub fn name(&self) -> &'static str {
        self.optimizers[0].typetag_name()
    }

    pub fn owns(&self, parameter: usize) -> bool {
        self.slots[parameter].is_some()
    }

    pub fn state_names(&self) -> impl Iterator<Item = &'static str> {
        self.optimizers.iter().flat_map(|optimizer| optimizer.state_names())
    }

    /// For each element of a parameter, if this updater trains it.
    pub fn state_bytes(&self, parameter: usize) -> Option<usize> {
        let slot = self.slots[parameter].as_ref().filter(|slot| slot.parameter.is_trainable())?;
        let bytes =
            |name| if self.storage.half_state.iter().any(|half| half == name) { 2 } else { 4 };
        Some(self.optimizers[slot.optimizer].state_names().into_iter().map(bytes).sum())
    }

    pub fn scale_for(&mut self, global_batch_size: usize) {
        self.batch_factor =
            self.lr_batch_size.map_or(1., |meant| global_batch_size as f64 / meant as f64);
    }

    pub fn set_lr(&mut self, lr: Option<f64>) {
        self.own_lr = lr;
    }

    pub fn schedules_mut(&mut self) -> &mut [Box<dyn Schedule>; 2] {
        &mut self.schedules
    }

    /// Sets the rates of the coming update.
    pub fn schedule(&mut self, now: &Timeline, blend: Option<(f64, f64)>) -> Result<()> {
        self.blend = blend;
        for (factor, schedule) in self.factors.iter_mut().zip(&self.schedules) {
            *factor = schedule.factor(now)?;
            ensure_config!(
                factor.is_finite() && *factor >= 0.,
                "the scheduler gives {factor} at step {}",
                now.step
            );
        }
        let Some(scheduled) = self.schedules[0].momentum(now)? else { return Ok(()) };
        for optimizer in &mut self.optimizers {
            let name = optimizer.typetag_name();
            let missing = || {
                Error::Config(format!("the scheduler sets a momentum, which {name} does not have"))
            };
            *optimizer.momentum_mut().ok_or_else(missing)? = scheduled;
        }
        Ok(())
    }

    fn scheduled(&self, base_lr: f64) -> f64 {
        let ungrouped = self.labelled_rates[0].1;
        let in_proportion = |lr: f64| if ungrouped > 0. { lr * (base_lr / ungrouped) } else { lr };
        let lr = self.own_lr.map_or(base_lr * self.batch_factor, in_proportion) * self.factors[0];
        self.blend.map_or(lr, |(target, share)| lr * (1. - share) + target * share)
    }

    /// The current rate of the ungrouped parameters, then of each group with its own, with labels.
    pub fn learning_rates(&self) -> impl Iterator<Item = (&str, f64)> {
        self.labelled_rates.iter().map(|(label, lr)| (label.as_str(), self.scheduled(*lr)))
    }

    /// Updates those of its parameters that are `wanted` and have a gradient. As in PyTorch, the others
    /// and their state stay as they are. Each copy of the weights has its own set of `gradients`.
    pub fn apply(
        &mut self,
        gradients: &mut [Gradients],
        wanted: &dyn Fn(usize) -> bool,
        global_step: usize,
    ) -> Result<()> {
        let state_names: Vec<_> =
            self.optimizers.iter().map(|optimizer| optimizer.state_names()).collect();
        let due: Vec<_> = (0..self.slots.len())
            .filter(|&index| self.owns(index) && gradients[0].has(index) && wanted(index))
            .collect();
        for &index in &due {
            self.slots[index]
                .iter_mut()
                .try_for_each(|slot| slot.advance(&state_names[slot.optimizer]))?;
        }
        if gradients[0].is_on_device() {
            due.iter().try_for_each(|&index| self.apply_on_device(index, &gradients[0]))?;
        } else {
            self.apply_in_place(&due, gradients, global_step)?;
        }
        self.share_shards(&due)
    }

    fn slots<'a>(&'a self, indices: &[usize]) -> impl Iterator<Item = (usize, &'a Slot)> {
        indices.iter().filter_map(|&index| Some((index, self.slots[index].as_ref()?)))
    }

    fn step(&self, slot: &Slot) -> UpdateStep {
        UpdateStep {
            lr: self.scheduled(slot.lr),
            weight_decay: slot.weight_decay * self.factors[1],
            count: slot.count,
        }
    }

    fn apply_on_device(&mut self, index: usize, gradients: &Gradients) -> Result<()> {
        let Some((step, slot)) =
            self.slots[index].as_ref().map(|slot| self.step(slot)).zip(self.slots[index].as_mut())
        else {
            return Ok(());
        };
        let Some(gradient) = gradients.tensor(index, slot.parameter.tensor().device())? else {
            return Ok(());
        };
        let total = |sums| Ok(self.storage.add_up(vec![sums])?[0]);
        on_device::update(
            slot,
            (&*self.optimizers[slot.optimizer], step),
            &gradient,
            self.storage.weights,
            total,
        )
    }

    /// Gives every copy of a parameter the shards that the others have updated, in one exchange.
    fn share_shards(&self, due: &[usize]) -> Result<()> {
        let (instances, mut own) = (&self.storage.instances, Tensors::new());
        for (index, slot) in self.slots(due) {
            own.extend(slot.updated_shards(instances)?.map(|shards| (index.to_string(), shards)));
        }
        if own.is_empty() {
            return Ok(());
        }
        let all = instances.gather_tensors(own)?;
        let shared = self
            .slots(due)
            .map(|(index, slot)| (index.to_string(), slot))
            .filter(|(key, _)| all[0].contains_key(key));
        shared
            .into_iter()
            .try_for_each(|(key, slot)| slot.set_shards(all.iter().map(|own| &own[&key])))
    }

    /// The state's tensors are named `PARAMETER/STATE`.
    pub fn save(&self) -> Result<(UpdaterState, Tensors)> {
        let (mut counts, mut tensors) = (BTreeMap::new(), Tensors::new());
        for slot in self.slots.iter().flatten() {
            counts.insert(slot.parameter.name().to_owned(), slot.count);
            put_group(&mut tensors, slot.parameter.name(), slot.save(&self.storage.instances)?);
        }
        let [first, second] = self.schedules.each_ref().map(|schedule| {
            Ok::<_, Error>((schedule.typetag_name().to_owned(), schedule.state()?))
        });
        Ok((UpdaterState { counts, schedules: [first?, second?] }, tensors))
    }

    pub fn load(&mut self, saved: &UpdaterState, mut tensors: Tensors) -> Result<()> {
        for (schedule, (kind, state)) in self.schedules.iter_mut().zip(&saved.schedules) {
            if schedule.typetag_name() == kind {
                schedule.load_state(state)?;
            }
        }
        for slot in self.slots.iter_mut().flatten() {
            slot.count = saved.counts.get(slot.parameter.name()).copied().unwrap_or(0);
            slot.load(take_group(&mut tensors, slot.parameter.name()))?;
        }
        Ok(())
    }
}

impl Storage {
    /// The sums of each pair over the instances.
    fn add_up(&self, pairs: Vec<[f64; 2]>) -> Result<Vec<[f64; 2]>> {
        let all = self
            .instances
            .gather(pairs.into_iter().map(|pair| pair.map(Float)).collect::<Vec<_>>())?;
        Ok((0..all[0].len())
            .map(|at| [0, 1].map(|term| all.iter().map(|own| own[at][term].0).sum()))
            .collect())
    }
}
