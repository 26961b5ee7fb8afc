//! From the sums of some replicas, in any number of processes, to their mean gradient.

use std::ops::Range;

use super::{MeanGradient, Turn};
use crate::Result;
use crate::distributed::{Group, TouchedRows, hash_positions};
use crate::nn::Gradients;
use crate::nn::flat::{Blend, Exchange};
use crate::nn::internal::flat::{self, Norm};
use crate::nn::internal::gradients::rows_of;
use crate::nn::sharding::Member;
use crate::optim::reduce::{reduce_on_devices, reduce_on_host};
use crate::strategy::exchange::Facts;
use crate::strategy::outcome::TotalWeight;
use crate::strategy::{Reduction, Updater};

impl Turn<'_> {
    /// Finds the mean of each of these `pools`, and tells the other processes what came of the turn. That is the only time
    /// that a GPU is waited for.
    pub(super) fn reduce_pools(
        &mut self,
        pools: Range<usize>,
        sets: &mut [Gradients],
    ) -> Result<bool> {
        for pool in pools {
            let own_sets = &mut sets[self.updater.pools[pool].sets.clone()];
            let mean = self.mean_of(pool, own_sets)?;
            self.state.means.extend(mean);
        }
        let mut own = Facts::default();
        if self.updater.instances.count() > 1 {
            own.has_non_finite_gradient = self.first_non_finite_set().is_some();
            own.trained = Some(hash_positions(&self.state.trained));
        }
        if self.updater.first_update_checks.is_due(self.optimizer_idx()) {
            let has_gradient = |position| sets.iter().any(|gradients| gradients.has(position));
            own.has_gradient = (0..self.updater.parameters.len()).map(has_gradient).collect();
        }
        self.exchange_facts(own)?;
        self.check(sets)
    }

    /// `None` if none of the pool's micro batches counts.
    fn mean_of(&mut self, pool: usize, sets: &mut [Gradients]) -> Result<Option<MeanGradient>> {
        let group = self.updater.pools[pool].group.clone();
        let devices = group.devices().len();
        let mut total = self.total_of(self.updater.pools[pool].replicas.clone());
        let mut factors: Vec<_> = sets.iter().map(Gradients::weight).collect();
        let touched = TouchedRows::align(sets, &self.state.sparse);
        if sets[0].share().is_some() {
            // The executor has summed the dense ones over the group.
            let all = group.processes().gather_packed((total, touched))?;
            total = self.sum_rows_and_weights(all, sets, &group)?;
        } else if group.size() > 1 {
            // The total weight is known only after the exchange, so the sums travel in a unit that all know beforehand.
            let unit = self.unit_weight() / self.state.loss_scale;
            if sets.len() > devices || factors.iter().any(|&weight| weight != unit) {
                self.sum_sets(sets, &Vec::from_iter(factors.iter().map(|one| one / unit)), &group)?;
            }
            let Updater { pools, stopwatch, .. } = &mut *self.updater;
            let sum = &mut pools[pool].sums[self.state.start.optimizer_idx];
            let sum = || sum.sum(&mut sets[..devices], &self.state.dense, (total, touched));
            let all = stopwatch.time("all-reduce", sum)?;
            total = self.sum_rows_and_weights(all, &mut sets[..devices], &group)?;
            factors = vec![unit; devices];
        }
        if total.weight == 0. {
            return Ok(None);
        }
        let to_mean = match self.updater.rules.options.reduction {
            Reduction::Mean => 1. / total.weight,
            Reduction::Sum => total.batches as f64 / total.weight,
        };
        let factors: Vec<_> = factors.iter().map(|weight| to_mean * weight).collect();
        let norm = self.sum_and_measure(&mut sets[..factors.len()], &factors, &group)?;
        Ok(Some(MeanGradient { pool, devices, norm }))
    }

    /// Sums the sparse gradients over the `group`, and returns the weight of `all` its processes.
    fn sum_rows_and_weights(
        &mut self,
        all: Vec<(TotalWeight, TouchedRows)>,
        sets: &mut [Gradients],
        group: &Group,
    ) -> Result<TotalWeight> {
        let (weights, touched): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        if !touched.iter().all(TouchedRows::is_empty) {
            self.updater.stopwatch.time("all-reduce", || TouchedRows::sum(touched, sets, group))?;
        }
        Ok(TotalWeight::sum(weights))
    }

    /// Makes the reduced gradients of sparse tables compact again, if a hook or the executor has asked for all their elements.
    pub(super) fn restore_rows(&self, sets: &mut [Gradients]) -> Result<()> {
        let tables = &self.state.sparse;
        for mean in self.state.means.iter().filter(|_| !tables.is_empty()) {
            let sets = &mut sets[mean.sets(&self.updater.pools)];
            if sets[0].share().is_none() {
                TouchedRows::align(sets, tables);
                continue;
            }
            let group = &self.updater.pools[mean.pool].group;
            let is_spread = |set: &Gradients| {
                tables.iter().any(|&table| set.has(table) && rows_of(set, table).is_none())
            };
            if group.processes().any([sets.iter().any(is_spread)])? == [true] {
                // The shares do not overlap, so their sum is the same gradient on rows that all agree on.
                let all = group.processes().gather_packed(TouchedRows::align(sets, tables))?;
                TouchedRows::sum(all, sets, group)?;
            }
        }
        Ok(())
    }

    /// [`Self::sum_sets`], and the norm of the whole gradient.
    pub(super) fn sum_and_measure(
        &mut self,
        sets: &mut [Gradients],
        factors: &[f64],
        group: &Group,
    ) -> Result<Norm> {
        let mut norms = self.sum_sets(sets, factors, group)?;
        if sets[0].share().is_none() {
            return Ok(norms.swap_remove(0));
        }
        // The norm of the members' norms, which stay on their devices.
        let row_len = Member::share_len(1, 1);
        let own = |local: usize| {
            Ok(Some(norms[local].to_buffer(&group.devices()[local])?.pad_with_zeros(
                0,
                0,
                row_len - 1,
            )?))
        };
        let all = group.exchange_vector(Exchange::AllGather, row_len * group.size(), own)?;
        Ok(flat::blend_and_measure(&[Blend::scale(&all[0], 1.)], None, &group.devices()[0])?)
    }

    /// Leaves in the first set of each device the sum of that device's `sets` times their `factors`, and returns the norms of
    /// those.
    fn sum_sets(
        &mut self,
        sets: &mut [Gradients],
        factors: &[f64],
        group: &Group,
    ) -> Result<Vec<Norm>> {
        let Updater { parameters, rules, stopwatch, unchecked, .. } = &mut *self.updater;
        if sets[0].is_on_device() {
            let devices = &group.devices()[..sets.len().min(group.devices().len())];
            let reduce = || reduce_on_devices(sets, factors, devices, unchecked.latest_norm());
            return stopwatch.time("reduction", reduce);
        }
        let at_once = if rules.options.reduces_separately { 1 } else { parameters.len() };
        let mut squares = 0.;
        for first in (0..parameters.len()).step_by(at_once) {
            squares += stopwatch
                .time("reduction", || reduce_on_host(sets, factors, first..first + at_once));
        }
        Ok(vec![Norm::Known(squares.sqrt())])
    }
}
