//! From the sums of all replicas and processes to the mean gradient.

use super::{MeanGradient, Turn};
use crate::distributed::hash_positions;
use crate::nn::Gradients;
use crate::nn::internal::gradients;
use crate::optim::reduce::{GradientNorm, reduce, rescale};
use crate::strategy::exchange::{self, Facts};
use crate::strategy::outcome::TotalWeight;
use crate::strategy::{Reduction, Updater};
use crate::{Error, Result};

impl Turn<'_> {
    pub(super) fn reduce_together(&mut self, sets: &mut [Gradients]) -> Result<bool> {
        let norm = if self.updater.instances.count() == 1 {
            self.exchange_facts(Facts::default())?;
            let factor = self.mean_factor(TotalWeight::of(&self.state.outcomes));
            self.sum_sets(sets, |gradients| factor * gradients.weight())?
        } else {
            self.sum_over_processes(sets)?
        };
        self.state.means = vec![MeanGradient { set: 0, norm }];
        self.check(sets)
    }

    /// The total weight is known only after the exchange, so the sums travel in a unit that all
    /// processes know beforehand.
    fn sum_over_processes(&mut self, sets: &mut [Gradients]) -> Result<GradientNorm> {
        let unit = self.unit_weight() / self.state.loss_scale;
        if !matches!(sets, [only] if only.weight() == unit) {
            self.sum_sets(sets, |gradients| gradients.weight() / unit)?;
        }
        let own = self.own_facts(Facts::default());
        let message = exchange::write_message(&self.state.outcomes, own)?;
        let Updater { gradient_sums, instances, stopwatch, .. } = &mut *self.updater;
        let sum = &mut gradient_sums[self.state.start.optimizer_idx];
        let messages = stopwatch.time("all-reduce", || sum.sum(&mut sets[0], &message))?;
        let facts = exchange::read_messages(&messages, instances, &mut self.state.outcomes)?;
        self.accept_facts(facts)?;
        let factor = self.mean_factor(TotalWeight::of(&self.state.outcomes));
        self.updater.stopwatch.time("reduction", || rescale(&mut sets[0], factor * unit, None))
    }

    /// Leaves in the first set the sum of all, each times its factor, and returns the norm of that.
    fn sum_sets(
        &mut self,
        sets: &mut [Gradients],
        factor_of: impl Fn(&Gradients) -> f64,
    ) -> Result<GradientNorm> {
        let factors: Vec<_> = sets.iter().map(factor_of).collect();
        let Updater { parameters, rules, stopwatch, unchecked, .. } = &mut *self.updater;
        if gradients::is_on_cuda(&sets[0]) {
            let on_cuda = || gradients::reduce_on_cuda(sets, &factors, unchecked.latest_norm());
            return Ok(GradientNorm::OnCuda(stopwatch.time("reduction", on_cuda)?));
        }
        let at_once = if rules.options.reduces_separately { 1 } else { parameters.len() };
        let mut squares = 0.;
        for first in (0..parameters.len()).step_by(at_once) {
            squares +=
                stopwatch.time("reduction", || reduce(sets, &factors, first..first + at_once))?;
        }
        Ok(GradientNorm::Known(squares.sqrt()))
    }

    pub(super) fn reduce_apart(&mut self, sets: &mut [Gradients]) -> Result<bool> {
        let rules = &self.updater.rules;
        if !rules.options.independent_replicas || sets.len() != rules.batching.replicas() {
            return Err(Error::other(
                "reduce_per_replica needs independent replicas, and a set of gradients for each",
            ));
        }
        self.state.is_per_replica = true;
        for (replica, gradients) in sets.iter_mut().enumerate() {
            let total = self.total_of(replica);
            if total.weight > 0. {
                let factor = self.mean_factor(total) * gradients.weight();
                let norm = self
                    .updater
                    .stopwatch
                    .time("reduction", || rescale(gradients, factor, None))?;
                self.state.means.push(MeanGradient { set: replica, norm });
            }
        }
        let has_non_finite_gradient = self.first_non_finite_set().is_some();
        let trained = Some(hash_positions(&self.state.trained));
        let mut own = Facts { has_non_finite_gradient, trained, ..Facts::default() };
        if self.updater.first_update_checks.is_due(self.optimizer_idx()) {
            let has_gradient = |position| sets.iter().any(|gradients| gradients.has(position));
            own.has_gradient = (0..self.updater.parameters.len()).map(has_gradient).collect();
        }
        self.exchange_facts(own)?;
        self.check(sets)
    }

    /// What turns Σ wᵢ·gᵢ into the gradient.
    fn mean_factor(&self, total: TotalWeight) -> f64 {
        match self.updater.rules.options.reduction {
            _ if total.weight == 0. => 0.,
            Reduction::Mean => 1. / total.weight,
            Reduction::Sum => total.batches as f64 / total.weight,
        }
    }
}
