//! The steps from micro batches to new weights: accumulate, reduce, clip and apply.
//!
//! The gradient is Σ wᵢ·gᵢ / Σ wᵢ over the micro batches, where wᵢ is the weight of micro batch i.

mod accumulate;
mod apply;
mod check;
mod facts;
mod reduce;
mod two_passes;

pub(crate) use facts::{is_of_one_batch, word_of_failure};

use std::ops::Range;

use super::call::{Host, TurnResult, TurnStart};
use super::exchange::{Facts, SentStatistic};
use super::updater::Pool;
use super::{Chaining, Executor, Outcome, Updater};
use crate::nn::internal::device::Readings;
use crate::nn::internal::flat::Norm;
use crate::optim::ScheduledOptimizer;
use crate::optim::reduce::clip;
use crate::{Error, Result};

/// One optimizer's part of an update.
///
/// An executor must [accumulate](Self::accumulate) once. The other steps are there to be used, in
/// their order and on all processes alike, but it may do their work in its own way.
pub struct Turn<'a> {
    host: &'a mut dyn Host,
    updater: &'a mut Updater,
    state: &'a mut TurnState,
}

/// How far a turn has come.
pub(super) struct TurnState {
    start: TurnStart,
    loss_scale: f64,
    /// The positions of the parameters that this optimizer trains.
    trained: Vec<usize>,
    /// Those of them whose gradients are sparse, and the others.
    sparse: Vec<usize>,
    dense: Vec<usize>,
    has_accumulated: bool,
    outcomes: Vec<Outcome>,
    /// Those of this process's micro batches, until the exchange. A GPU's have no values before that has read them.
    statistics: Vec<(SentStatistic, Option<Readings>)>,
    /// What went wrong with them. It waits for the exchange, so that all processes end together and can save.
    failure: Option<Error>,
    /// Known once the processes have exchanged their outcomes.
    facts: Option<Facts>,
    /// The gradients that have been reduced and are fit to apply.
    means: Vec<MeanGradient>,
    /// Whether reducing has found nothing that is fit to apply.
    is_rejected: bool,
    has_changed_weights: bool,
}

struct MeanGradient {
    /// The position of its pool among the updater's.
    pool: usize,
    /// How many of the pool's devices have it, or a share of it, in their first set.
    devices: usize,
    norm: Norm,
}

impl MeanGradient {
    /// Where it is among the executor's sets of gradients.
    fn sets(&self, pools: &[Pool]) -> Range<usize> {
        let first = pools[self.pool].sets.start;
        first..first + self.devices
    }
}

impl TurnState {
    pub fn new(start: TurnStart, optimizer: &ScheduledOptimizer, updater: &Updater) -> Self {
        let parameters = &updater.parameters;
        let is_trained = |&at: &usize| optimizer.owns(at) && parameters[at].is_trainable();
        let trained: Vec<_> = (0..parameters.len()).filter(is_trained).collect();
        for &position in &trained {
            parameters[position].set_sparse(optimizer.takes_rows(position, &parameters[position]));
        }
        let (sparse, dense) = trained.iter().partition(|&&at| parameters[at].is_sparse());
        Self {
            start,
            loss_scale: updater.rules.numerics.loss_scaling.current(start.loss_scale),
            trained,
            sparse,
            dense,
            has_accumulated: false,
            outcomes: Vec::new(),
            statistics: Vec::new(),
            failure: None,
            facts: None,
            means: Vec::new(),
            is_rejected: false,
            has_changed_weights: false,
        }
    }
}

impl<'a> Turn<'a> {
    pub(super) fn new(
        host: &'a mut dyn Host,
        updater: &'a mut Updater,
        state: &'a mut TurnState,
    ) -> Self {
        Self { host, updater, state }
    }

    /// The updates before this one.
    pub fn global_step(&self) -> usize {
        self.state.start.global_step
    }

    /// Whose turn it is, among several optimizers.
    pub fn optimizer_idx(&self) -> usize {
        self.state.start.optimizer_idx
    }

    /// Whether it is the last turn of its update.
    pub fn ends_update(&self) -> bool {
        self.state.start.ends_update
    }

    /// The positions, among the [parameters](super::Setup::parameters), of those that this turn trains.
    pub fn trained_parameters(&self) -> &[usize] {
        &self.state.trained
    }

    /// The learning rate of the parameter at `position`, if it is one of this optimizer's.
    pub fn learning_rate(&self, position: usize) -> Option<f64> {
        Some(self.host.optimizer().step(position, 0)?.lr)
    }

    /// The total weight of the micro batches that a replica of this process has accumulated.
    pub fn weight_of(&self, replica: usize) -> f64 {
        self.total_of(replica..replica + 1).weight
    }

    /// For replicas that train [alone](super::Team::alone): whether hooks or a checkpoint may have changed the model's
    /// weights since this was last asked.
    pub fn take_weight_changes(&mut self) -> bool {
        !self.updater.rules.trains_model() && self.host.take_weight_changes()
    }

    /// Empties the executor's gradients, and has it [run](Executor::run) this process's micro batches.
    pub fn accumulate(&mut self, executor: &mut (impl Executor + ?Sized)) -> Result<()> {
        self.prepare(executor.gradients())?;
        self.run_tasks(executor)
    }

    /// Leaves the mean gradient over all replicas and processes in the executor's first set, checks
    /// it, and shows it to the hooks. Returns false if there is nothing to apply: no micro batch
    /// counted, or the update is skipped because it is not finite.
    ///
    /// A GPU may not have shown that yet. If its gradient turns out not to be finite, [`Self::apply`] has changed nothing
    /// from then on, and the call ends with an error.
    ///
    /// If the sets are [of shares](crate::nn::Gradients::of_share), each gets its share of the mean.
    pub fn reduce(&mut self, executor: &mut (impl Executor + ?Sized)) -> Result<bool> {
        self.reduce_pools(0..1, executor.gradients())
    }

    /// [`Self::accumulate`] and [`Self::reduce`]. Between devices it is faster than the two apart,
    /// since the first gradients leave while the backward pass computes the rest.
    pub fn accumulate_and_reduce(
        &mut self,
        executor: &mut (impl Executor + ?Sized),
    ) -> Result<bool> {
        self.prepare(executor.gradients())?;
        // Several sets of one device must be summed there first, when the backward passes are over. And nothing may be
        // under way while the processes exchange features.
        let sets = executor.gradients();
        let may_send = sets[0].share().is_none() && !self.updater.rules.takes_two_passes();
        let Pool { group, sums, .. } = &mut self.updater.pools[0];
        if may_send && group.size() > 1 && sets.len() == group.devices().len() {
            sums[self.state.start.optimizer_idx].send_early(sets, &self.state.dense);
        }
        self.run_tasks(executor)?;
        self.reduce_pools(0..1, executor.gradients())
    }

    /// [`Self::reduce`] for replicas that train [alone](super::Team::alone): each set
    /// gets the mean of its own replica's micro batches, and the hooks see each in turn. Processes
    /// exchange only what they have logged. If one replica is not finite, none is updated.
    ///
    /// A replica without a micro batch has no gradient to show, so `on_before_optimizer_step` may run
    /// more often in one process than in another.
    pub fn reduce_per_replica(&mut self, executor: &mut (impl Executor + ?Sized)) -> Result<bool> {
        let (sets, pools) = (executor.gradients(), 1..self.updater.pools.len());
        if pools.len() != sets.len() {
            return Err(Error::other(
                "reduce_per_replica needs each replica to be a team of its own, with a set of gradients",
            ));
        }
        self.reduce_pools(pools, sets)
    }

    /// Limits each reduced gradient by `trainer.gradient_clip_val`, going by the norm that reducing found.
    pub fn clip(&mut self, executor: &mut (impl Executor + ?Sized)) -> Result<()> {
        let Updater { rules, pools, stopwatch, .. } = &mut *self.updater;
        let Some(limit) = rules.clipping else { return Ok(()) };
        for mean in &self.state.means {
            let sets = &mut executor.gradients()[mean.sets(pools)];
            for (set, device) in sets.iter_mut().zip(pools[mean.pool].group.devices()) {
                stopwatch.time("clipping", || clip(set, device, limit, &mean.norm))?;
            }
        }
        Ok(())
    }

    /// Has the optimizer update the weights from each reduced gradient.
    pub fn apply(&mut self, executor: &mut (impl Executor + ?Sized)) -> Result<()> {
        let groups = executor.update_groups();
        self.apply_in_groups(executor.gradients(), groups.as_deref())
    }

    /// In place of [`Self::apply`], says that the executor has changed the weights itself.
    pub fn mark_applied(&mut self) {
        self.state.has_changed_weights = true;
    }

    /// Hands the results to the Trainer.
    pub(super) fn end(mut self) -> Result<()> {
        if !self.state.has_accumulated {
            return Err(Error::other("the strategy must accumulate in every turn"));
        }
        if self.state.facts.is_none() {
            self.exchange_facts(Facts::default())?;
            self.report_loss()?;
        }
        self.host.end_turn(TurnResult {
            outcomes: std::mem::take(&mut self.state.outcomes),
            has_more_data: self.state.facts.as_ref().is_some_and(|facts| facts.has_more_data),
            has_changed_weights: self.state.has_changed_weights,
            are_steps_chained: self.state.start.chaining == Chaining::Chained,
            timed: self.updater.stopwatch.take(),
        })
    }
}
