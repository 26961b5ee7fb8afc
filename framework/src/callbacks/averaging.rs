//! Averages of the weights over time.

use std::collections::btree_map::{BTreeMap, Entry};
use std::f64::consts::PI;

use candle_core::{DType, Var};

use super::{Callback, CallbackState};
use crate::nn::{device, flat};
use crate::optim::follow_or_plan;
use crate::tensors::{Tensors, kept_of, kept_weights};
use crate::{Error, Result, Run, ensure_config, settings};

/// A second set of the parameters and buffers, which can trade places with the model's. It leaves out
/// parameters that have never been trained, since each of those is its own average. Of a sharded parameter, it has
/// this process's shards.
#[derive(Clone, Debug, Default)]
struct Average {
    /// The average, or the trained weights while the average is in the model.
    other: Tensors,
    is_in_model: bool,
    count: u64,
}

impl Average {
    /// Before an update, takes in the parameters that have been thawed since averaging began.
    fn admit_thawed(&mut self, run: &Run) -> Result<()> {
        if self.count == 0 {
            return Ok(());
        }
        for (name, weights) in kept_parameters(run, |position| run.trains(position)) {
            if let Entry::Vacant(average) = self.other.entry(name) {
                average.insert(weights.detach().copy()?);
            }
        }
        Ok(())
    }

    /// Keeps `momentum` of the average; the first call copies.
    fn add(&mut self, run: &Run, momentum: f64) -> Result<()> {
        let mut blends = Vec::new();
        let frozen = BTreeMap::from_iter(kept_parameters(run, |position| !run.trains(position)));
        for (name, weights) in kept_weights(run.store()) {
            let is_frozen = frozen.contains_key(&name);
            match self.other.get_mut(&name) {
                Some(average) if weights.dtype() == DType::F32 => {
                    // A checkpoint gives it back on the CPU.
                    *average = device::moved(average, weights.device())?;
                    blends.extend(follow_or_plan(average, &weights, momentum)?);
                }
                None if is_frozen => {}
                _ => {
                    self.other.insert(name, weights.detach().copy()?);
                }
            }
        }
        flat::blend_all(&blends)?;
        self.count += 1;
        Ok(())
    }

    fn put_in_model(&mut self, run: &Run, wanted: bool) -> Result<()> {
        if self.count == 0 || self.is_in_model == wanted {
            return Ok(());
        }
        self.is_in_model = wanted;
        if run.store().sharder().is_some() {
            // Another process's hook may still be asking for the shards.
            run.instances().barrier()?;
        }
        for (name, weights) in kept_weights(run.store()) {
            if let Some(other) = self.other.get_mut(&name) {
                let own = weights.detach().copy()?;
                weights.set(&other.to_device(weights.device())?)?;
                *other = own;
            }
        }
        Ok(())
    }

    /// Leaves the average as the checkpoint's weights if `as_weights`, and else the trained ones.
    fn save(&self, state: &mut CallbackState, as_weights: bool) -> Result<()> {
        let as_weights = as_weights && self.count > 0;
        state.tensors = self.other.clone();
        if as_weights != self.is_in_model {
            trade_with_weights(state);
        }
        state.set(&(self.count, as_weights))
    }

    fn load(state: &mut CallbackState) -> Result<Self> {
        let (count, as_weights) = state.get()?;
        if as_weights {
            trade_with_weights(state);
        }
        Ok(Self { other: std::mem::take(&mut state.tensors), is_in_model: false, count })
    }
}

/// What this process keeps of the parameters at the positions that are wanted.
fn kept_parameters(run: &Run, is_wanted: impl Fn(usize) -> bool) -> Vec<(String, Var)> {
    let wanted = run.parameters().iter().enumerate().filter(|(position, _)| is_wanted(*position));
    wanted.flat_map(|(_, one)| kept_of(run.store(), one.name(), one.variable())).collect()
}

fn trade_with_weights(state: &mut CallbackState) {
    for (name, own) in &mut state.tensors {
        if let Some(weights) = state.weights.get_mut(name) {
            std::mem::swap(own, weights);
        }
    }
}

settings! {
    /// An exponential moving average of the weights and buffers. Validation uses it, checkpoints
    /// hold it as their weights, and it replaces the weights at the end. Its type is `ema`.
    pub struct Ema {
        /// The share of the average that each update keeps; 0.999 by default.
        decay: f64 = 0.999,
        /// The first update that is averaged.
        start_step: usize = 0,
        ;
        average: Average,
    }
}

impl Ema {
    /// An average with this decay.
    pub fn new(decay: f64) -> Self {
        Self::default().decay(decay)
    }
}

#[typetag::serde(name = "ema")]
impl Callback for Ema {
    fn setup(&mut self, _: &mut Run) -> Result<()> {
        ensure_config!(
            (0.0..=1.0).contains(&self.decay),
            "the EMA's decay must be within 0..=1, got {}",
            self.decay
        );
        Ok(())
    }

    fn on_before_optimizer_step(&mut self, run: &mut Run) -> Result<()> {
        self.average.admit_thawed(run)
    }

    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        let is_due = run.global_step() >= self.start_step && !run.was_skipped();
        if is_due { self.average.add(run, self.decay) } else { Ok(()) }
    }

    fn on_validation_start(&mut self, run: &mut Run) -> Result<()> {
        self.average.put_in_model(run, true)
    }

    fn on_validation_end(&mut self, run: &mut Run) -> Result<()> {
        self.average.put_in_model(run, false)
    }

    fn on_train_end(&mut self, run: &mut Run) -> Result<()> {
        self.average.put_in_model(run, true)
    }

    fn on_save_checkpoint(&self, state: &mut CallbackState) -> Result<()> {
        self.average.save(state, true)
    }

    fn on_load_checkpoint(&mut self, state: &mut CallbackState) -> Result<()> {
        Average::load(state).map(|average| self.average = average)
    }
}

settings! {
    /// Stochastic weight averaging: late in the run, the rate moves to a constant and the weights
    /// are averaged at each epoch's end. When training ends the average replaces them, and one more
    /// pass over the data renews the batch norms' statistics. Its type is `swa`.
    pub struct Swa {
        /// The rate to move to.
        lr: f64 = 0.01,
        /// The first epoch of averaging; below 1, a share of the run's epochs. 0.8 by default.
        epoch_start: f64 = 0.8,
        /// The epochs over which the rate moves, along a cosine; 10 by default.
        annealing_epochs: usize = 10,
        ;
        average: Average,
    }
}

impl Swa {
    /// Averages over the last fifth of the epochs, at this rate.
    pub fn new(lr: f64) -> Self {
        Self::default().lr(lr)
    }

    /// The epochs since averaging started, if it has.
    fn epochs_in(&self, run: &Run) -> Result<Option<usize>> {
        ensure_config!(
            self.epoch_start >= 0. && self.lr >= 0.,
            "SWA's lr and epoch_start must be at least 0"
        );
        let unknown = || {
            Error::Config(
                "SWA's epoch_start is a share of a run of unknown length; give an epoch".into(),
            )
        };
        let is_share = 0. < self.epoch_start && self.epoch_start < 1.;
        let scale = if is_share { run.total_epochs().ok_or_else(unknown)? as f64 } else { 1. };
        Ok(run.current_epoch().checked_sub((self.epoch_start * scale) as usize))
    }
}

#[typetag::serde(name = "swa")]
impl Callback for Swa {
    fn on_train_batch_start(&mut self, run: &mut Run) -> Result<()> {
        if let Some(epochs) = self.epochs_in(run)? {
            let done = if epochs >= self.annealing_epochs {
                1.
            } else {
                epochs as f64 / self.annealing_epochs as f64
            };
            run.blend_lr(self.lr, 0.5 * (1. - (PI * done).cos()));
        }
        Ok(())
    }

    fn on_before_optimizer_step(&mut self, run: &mut Run) -> Result<()> {
        self.average.admit_thawed(run)
    }

    fn on_train_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        let count = self.average.count as f64;
        self.epochs_in(run)?.map_or(Ok(()), |_| self.average.add(run, count / (count + 1.)))
    }

    fn on_train_end(&mut self, run: &mut Run) -> Result<()> {
        if self.average.count > 0 {
            run.renew_batch_norms();
        }
        self.average.put_in_model(run, true)
    }

    fn on_save_checkpoint(&self, state: &mut CallbackState) -> Result<()> {
        self.average.save(state, self.average.is_in_model)
    }

    fn on_load_checkpoint(&mut self, state: &mut CallbackState) -> Result<()> {
        Average::load(state).map(|average| self.average = average)
    }
}
