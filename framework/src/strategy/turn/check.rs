//! Whether a reduced gradient is fit to apply.

use super::Turn;
use crate::metrics::Metric;
use crate::nn::Gradients;
use crate::nn::internal::precision::GradientSizes;
use crate::nn::precision::Half;
use crate::optim::has_kernel;
use crate::optim::reduce::number_of;
use crate::strategy::Updater;
use crate::strategy::guards::{self, BatchLoss, Trained, Update};
use crate::strategy::outcome::mean_loss;
use crate::{Error, Result};

impl Turn<'_> {
    /// Returns whether the reduced gradients are fit to apply, and else forgets them.
    pub(super) fn check(&mut self, sets: &mut [Gradients]) -> Result<bool> {
        let is_fit = self.check_and_show(sets)?;
        if !is_fit {
            self.state.means.clear();
            self.state.is_rejected = true;
        }
        Ok(is_fit)
    }

    /// All processes must come to the same verdict. Teams have norms of their own, so a
    /// reason to skip that depends on those must be among the [`Facts`].
    fn check_and_show(&mut self, sets: &mut [Gradients]) -> Result<bool> {
        let loss = self.report_loss()?;
        if loss.is_some() && self.can_go_unchecked() {
            self.show_to_hooks(sets)?;
            let norm = self.state.means[0].norm.clone();
            self.updater.unchecked.add(self.state.start, &self.state.outcomes, norm);
            return Ok(true);
        }
        self.updater.unchecked.check()?;
        let Some(loss) = loss.and_then(|loss| loss.value()) else { return Ok(false) };
        let is_bad_elsewhere =
            self.state.facts.as_ref().is_some_and(|all| all.has_non_finite_gradient);
        let is_gradient_finite = !is_bad_elsewhere && self.first_non_finite_set().is_none();
        if loss.is_finite() && self.adjust_loss_scale(is_gradient_finite)? {
            return Ok(false);
        }
        if loss.is_finite() && is_gradient_finite {
            self.check_first_update(sets)?;
            self.show_to_hooks(sets)?;
            if self.first_non_finite_set().is_none() {
                return Ok(true);
            }
            if self.state.means[0].pool > 0 && self.updater.instances.count() > 1 {
                // The others have gone on, so this update can no longer be skipped.
                return Err(Error::Training(
                    "a hook has made a replica's gradient not finite".into(),
                ));
            }
        }
        let culprit = &mut sets[self.first_non_finite_set().unwrap_or(0)];
        let parameters = &self.updater.parameters;
        let losses = BatchLoss::of(&self.state.outcomes);
        let what = guards::describe_non_finite(&losses, parameters, culprit);
        self.host.refuse_non_finite(what).map_err(|error| guards::with_remedy(error, &losses))?;
        Ok(false)
    }

    /// Gives the Trainer the mean loss over all processes, unless no micro batch counted.
    pub(super) fn report_loss(&mut self) -> Result<Option<Metric>> {
        let loss = mean_loss(&self.state.outcomes)?;
        if let Some(loss) = &loss {
            self.host.set_loss(loss.clone());
        }
        Ok(loss)
    }

    /// Whether nothing on the host depends on the verdict, and the device can act on it alone.
    fn can_go_unchecked(&self) -> bool {
        let updater = &*self.updater;
        self.state.start.may_go_unchecked
            && matches!(&self.state.means[..], [only] if only.norm.on_cuda().is_some())
            && updater.instances.count() == 1
            && updater.rules.numerics.compute != Some(Half::F16)
            && !updater.first_update_checks.is_due(self.optimizer_idx())
            && !updater.states[0][self.optimizer_idx()].has_whole_tensors()
            && self.host.optimizer().rules().iter().all(|rule| has_kernel(&**rule))
    }

    pub(super) fn first_non_finite_set(&self) -> Option<usize> {
        let mean = self.state.means.iter().find(|mean| !number_of(&mean.norm).value().is_finite());
        mean.map(|mean| mean.sets(&self.updater.pools).start)
    }

    /// Moves an automatic loss scale, and skips the update if its gradient overflowed f16. Returns
    /// whether it did.
    fn adjust_loss_scale(&mut self, is_gradient_finite: bool) -> Result<bool> {
        let numerics = &self.updater.rules.numerics;
        let scale = self.state.loss_scale;
        let has_overflowed = !is_gradient_finite && numerics.can_overflow(scale);
        let mut sizes = GradientSizes::default();
        for outcome in &self.state.outcomes {
            sizes = sizes + outcome.gradient_sizes;
        }
        let next_scale =
            numerics.loss_scaling.next(scale, self.global_step(), sizes, has_overflowed);
        if let Some(next_scale) = next_scale {
            self.host.set_loss_scale(scale, next_scale)?;
        }
        if has_overflowed {
            let warning =
                || format!("a gradient overflowed f16 at a trainer.loss_scale of {scale}");
            self.host.count_skipped(next_scale.is_none().then(warning))?;
        }
        Ok(has_overflowed)
    }

    fn check_first_update(&mut self, sets: &[Gradients]) -> Result<()> {
        let optimizer_idx = self.optimizer_idx();
        let Updater { parameters, first_update_checks, pools, .. } = &mut *self.updater;
        if !first_update_checks.is_due(optimizer_idx) {
            return Ok(());
        }
        let mut trained = Vec::new();
        for &position in &self.state.trained {
            let has_gradient =
                self.state.facts.as_ref().is_some_and(|all| all.has_gradient[position]);
            trained.push(Trained { position, parameter: &parameters[position], has_gradient });
        }
        let mut own = self.state.outcomes.iter().filter(|outcome| !outcome.is_remote);
        first_update_checks.run(&Update {
            optimizer_idx,
            global_step: self.state.start.global_step,
            has_stepped_here: own.any(|outcome| outcome.loss.is_some()),
            trained: &trained,
            sets: if sets[0].share().is_some() { sets } else { &sets[..1] },
            sharers: sets[0].share().map(|_| pools[0].group.processes()),
        })
    }

    fn show_to_hooks(&mut self, sets: &mut [Gradients]) -> Result<()> {
        for index in 0..self.state.means.len() {
            let mean = &self.state.means[index];
            let group = self.updater.pools[mean.pool].group.clone();
            let is_in_shares = sets[0].share().is_some();
            let own = &mut sets[mean.sets(&self.updater.pools)];
            let shown = if is_in_shares { own } else { &mut own[..1] };
            let mut may_have_changed = self.host.show_gradients(shown, number_of(&mean.norm))?;
            if is_in_shares {
                // This also keeps the update from changing a shard while another process's hook is reading it.
                [may_have_changed] = group.processes().any([may_have_changed])?;
            }
            if may_have_changed {
                let norm = self.sum_and_measure(shown, &vec![1.; shown.len()], &group)?;
                let mean = &mut self.state.means[index];
                (mean.devices, mean.norm) = (shown.len(), norm);
            }
        }
        Ok(())
    }
}
