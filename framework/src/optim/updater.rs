//! An optimizer at work: its parameters, their state and their current rates.

use std::collections::BTreeMap;

use candle_core::Tensor;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::reduce::Hands;
use super::{
    Optimizer, OptimizerConfig, Schedule, Shard, Timeline, UpdateStep, check_non_negative,
    check_patterns, matches_name,
};
use crate::checkpoint::Tensors;
use crate::nn::{self, Gradients, Parameter};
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
}

struct Slot {
    parameter: Parameter,
    optimizer: usize,
    lr: f64,
    weight_decay: f64,
    count: u64,
    /// Allocated at the first update, so frozen parameters have none.
    state: Vec<(String, Tensor)>,
}

/// What a checkpoint's header holds of an updater.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct UpdaterState {
    counts: BTreeMap<String, u64>,
    schedules: [(String, Value); 2],
}

impl Updater {
    /// Also freezes what the groups say to freeze.
    pub fn new(config: &OptimizerConfig, parameters: &[Parameter]) -> Result<Self> {
        check_patterns(&config.parameters, parameters)?;
        let mut optimizers = vec![config.optimizer.clone()];
        let (lr, weight_decay) = (config.optimizer.base_lr(), config.optimizer.base_weight_decay());
        let slot = |parameter: &Parameter| {
            let is_own =
                config.parameters.is_empty() || matches_name(&config.parameters, parameter.name());
            is_own.then(|| Slot {
                parameter: parameter.clone(),
                optimizer: 0,
                lr,
                weight_decay,
                count: 0,
                state: Vec::new(),
            })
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
        Ok(Self { optimizers, schedules, slots, factors: [1.; 2], blend: None, labelled_rates })
    }

    pub fn name(&self) -> &'static str {
        self.optimizers[0].typetag_name()
    }

    pub fn owns(&self, parameter: usize) -> bool {
        self.slots[parameter].is_some()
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
        let lr = base_lr * self.factors[0];
        self.blend.map_or(lr, |(target, share)| lr * (1. - share) + target * share)
    }

    /// The current rate of the ungrouped parameters, then of each group with its own, with labels.
    pub fn learning_rates(&self) -> impl Iterator<Item = (&str, f64)> {
        self.labelled_rates.iter().map(|(label, lr)| (label.as_str(), self.scheduled(*lr)))
    }

    /// Updates those of its parameters that have a gradient. As in PyTorch, the others and their
    /// state stay as they are.
    pub fn apply(&mut self, gradients: &mut Gradients) -> Result<()> {
        let state_names: Vec<_> =
            self.optimizers.iter().map(|optimizer| optimizer.state_names()).collect();
        let mut gradients: Vec<_> = gradients.iter_mut().collect();
        for (slot, _) in
            self.slots.iter_mut().zip(&gradients).filter(|(_, gradient)| gradient.is_some())
        {
            slot.iter_mut().try_for_each(|slot| slot.advance(&state_names[slot.optimizer]))?;
        }
        let with_gradients = self.slots.iter().zip(&mut gradients);
        let work: Vec<_> = with_gradients
            .filter_map(|(slot, gradient)| slot.as_ref().zip(gradient.take()))
            .collect();
        let tensors: Vec<&Tensor> = work.iter().flat_map(|(slot, _)| slot.tensors()).collect();
        Ok(nn::with_slices_mut(&tensors, |slices| self.update_slices(work, slices))?)
    }

    fn update_slices<'a>(&self, work: Vec<(&Slot, &'a mut [f32])>, slices: Vec<&'a mut [f32]>) {
        let mut hands =
            Hands::for_elements(2 * work.iter().map(|(_, gradient)| gradient.len()).sum::<usize>());
        let (mut slices, mut rules) = (slices.into_iter(), Vec::with_capacity(work.len()));
        for (slot, gradient) in work {
            let (rule, len) = (rules.len(), hands.piece_len(gradient.len()));
            let step = UpdateStep {
                lr: self.scheduled(slot.lr),
                weight_decay: slot.weight_decay * self.factors[1],
                count: slot.count,
            };
            rules.push((&*self.optimizers[slot.optimizer], step));
            let mut pieces: Vec<_> = slices
                .by_ref()
                .take(1 + slot.state.len())
                .map(|slice| slice.chunks_mut(len))
                .collect();
            hands.deal(gradient.chunks_mut(len).map(|gradient| {
                let mut pieces = pieces.iter_mut().flat_map(Iterator::next);
                (
                    rule,
                    Shard {
                        weights: pieces.next().unwrap_or_default(),
                        gradient,
                        state: pieces.collect(),
                    },
                )
            }));
        }
        let mut totals: Vec<Option<[f64; 2]>> = vec![None; rules.len()];
        for (rule, sums) in hands
            .map(|(rule, shard)| Some(*rule).zip(rules[*rule].0.update(&rules[*rule].1, shard)))
            .flatten()
        {
            let total = totals[rule].get_or_insert_default();
            *total = [total[0] + sums[0], total[1] + sums[1]];
        }
        if totals.iter().any(Option::is_some) {
            let finish = |(rule, shard): &mut (usize, Shard)| {
                totals[*rule]
                    .inspect(|totals| rules[*rule].0.finish(&rules[*rule].1, *totals, shard));
            };
            hands.map(finish).for_each(drop);
        }
    }

    /// The state's tensors are named `PARAMETER/STATE`.
    pub fn save(&self) -> Result<(UpdaterState, Tensors)> {
        let (mut counts, mut tensors) = (BTreeMap::new(), Tensors::new());
        for Slot { parameter, count, state, .. } in self.slots.iter().flatten() {
            counts.insert(parameter.name().to_owned(), *count);
            tensors.extend(
                state
                    .iter()
                    .map(|(name, tensor)| (format!("{}/{name}", parameter.name()), tensor.clone())),
            );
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
            let (name, dims) = (slot.parameter.name(), slot.parameter.tensor().dims());
            slot.count = saved.counts.get(name).copied().unwrap_or(0);
            slot.state = crate::checkpoint::take_group(&mut tensors, name).into_iter().collect();
            if let Some((state, tensor)) =
                slot.state.iter().find(|(_, tensor)| tensor.dims() != dims)
            {
                return Err(Error::other(format!(
                    "{state} of {name} is {:?}, not {dims:?}",
                    tensor.dims()
                )));
            }
        }
        Ok(())
    }
}

impl Slot {
    /// Counts an update, and arranges the state in the order of `names`.
    fn advance(&mut self, names: &[&str]) -> Result<()> {
        self.count += 1;
        if !self.state.iter().map(|(name, _)| name).eq(names) {
            let mut old: BTreeMap<_, _> = self.state.drain(..).collect();
            for &name in names {
                let state =
                    old.remove(name).map_or_else(|| self.parameter.tensor().zeros_like(), Ok)?;
                self.state.push((name.to_owned(), state));
            }
        }
        Ok(())
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        std::iter::once(self.parameter.tensor().as_tensor())
            .chain(self.state.iter().map(|(_, tensor)| tensor))
    }
}
