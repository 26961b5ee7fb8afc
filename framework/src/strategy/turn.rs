//! The steps from micro batches to new weights: accumulate, reduce, clip and apply.
//!
//! The gradient is Σ wᵢ·gᵢ / Σ wᵢ over the micro batches, where wᵢ is the weight of micro batch i.

use super::call::{Host, TurnResult, TurnStart};
use super::exchange::{self, Facts};
use super::guards::{self, Trained};
use super::outcome::LossTotal;
use super::{Executor, Outcome, Reduction, Task, Updater};
use crate::distributed::hash_positions;
use crate::nn::Gradients;
use crate::nn::precision::GradientSizes;
use crate::optim::ScheduledOptimizer;
use crate::optim::reduce::{reduce, rescale};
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
    has_accumulated: bool,
    outcomes: Vec<Outcome>,
    /// Known once the processes have exchanged their outcomes.
    facts: Option<Facts>,
    /// The sets of gradients that have been reduced and are fit to apply.
    means: Vec<MeanGradient>,
    is_per_replica: bool,
    /// Whether reducing has found nothing that is fit to apply.
    is_rejected: bool,
    has_changed_weights: bool,
}

#[derive(Clone, Copy)]
struct MeanGradient {
    /// Its index among the executor's sets of gradients.
    set: usize,
    norm: f64,
}

impl TurnState {
    pub fn new(start: TurnStart, optimizer: &ScheduledOptimizer, updater: &Updater) -> Self {
        let parameters = &updater.parameters;
        let is_trained = |&at: &usize| optimizer.owns(at) && parameters[at].is_trainable();
        Self {
            start,
            loss_scale: updater.rules.numerics.loss_scaling.current(start.loss_scale),
            trained: (0..parameters.len()).filter(is_trained).collect(),
            has_accumulated: false,
            outcomes: Vec::new(),
            facts: None,
            means: Vec::new(),
            is_per_replica: false,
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
        self.total_of(replica).weight
    }

    /// For [independent replicas](super::Options::independent_replicas): whether hooks or a
    /// checkpoint may have changed the model's weights since this was last asked.
    pub fn take_weight_changes(&mut self) -> bool {
        self.updater.rules.options.independent_replicas && self.host.take_weight_changes()
    }

    /// Empties the executor's gradients, and has it [run](Executor::run) this process's micro batches.
    pub fn accumulate(&mut self, executor: &mut (impl Executor + ?Sized)) -> Result<()> {
        self.prepare(executor.gradients())?;
        self.run_tasks(&mut |tasks| executor.run(tasks))
    }

    /// Leaves the mean gradient over all replicas and processes in the executor's first set, checks
    /// it, and shows it to the hooks. Returns false if there is nothing to apply: no micro batch
    /// counted, or the update is skipped because it is not finite.
    pub fn reduce(&mut self, executor: &mut (impl Executor + ?Sized)) -> Result<bool> {
        self.reduce_together(executor.gradients())
    }

    /// [`Self::accumulate`] and [`Self::reduce`]. Between processes it is faster than the two apart,
    /// since the first gradients leave while the backward pass computes the rest.
    pub fn accumulate_and_reduce(
        &mut self,
        executor: &mut (impl Executor + ?Sized),
    ) -> Result<bool> {
        self.prepare(executor.gradients())?;
        // Several sets must be summed here first, when the backward passes are over.
        if let [only] = executor.gradients()
            && self.updater.instances.count() > 1
        {
            self.updater.gradient_sums[self.state.start.optimizer_idx].send_early(only);
        }
        self.run_tasks(&mut |tasks| executor.run(tasks))?;
        self.reduce_together(executor.gradients())
    }

    /// [`Self::reduce`] for [independent replicas](super::Options::independent_replicas): each set
    /// gets the mean of its own replica's micro batches, and the hooks see each in turn. Processes
    /// exchange only what they have logged. If one replica is not finite, none is updated.
    ///
    /// A replica without a micro batch has no gradient to show, so `on_before_optimizer_step` may run
    /// more often in one process than in another.
    pub fn reduce_per_replica(&mut self, executor: &mut (impl Executor + ?Sized)) -> Result<bool> {
        self.reduce_apart(executor.gradients())
    }

    /// Limits each reduced gradient by `trainer.gradient_clip_val`, going by the norm that reducing found.
    pub fn clip(&mut self, executor: &mut (impl Executor + ?Sized)) -> Result<()> {
        let Some(clipping) = self.updater.rules.clipping else { return Ok(()) };
        for mean in &self.state.means {
            let gradients = &mut executor.gradients()[mean.set];
            self.updater.stopwatch.time("clipping", || clipping.apply(gradients, mean.norm))?;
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
            self.report_loss();
        }
        self.host.end_turn(TurnResult {
            outcomes: std::mem::take(&mut self.state.outcomes),
            has_more_data: self.state.facts.as_ref().is_some_and(|facts| facts.has_more_data),
            has_changed_weights: self.state.has_changed_weights,
            timed: self.updater.stopwatch.take(),
        })
    }
}

/// An executor's `run`.
type RunTasks<'a> = &'a mut dyn FnMut(&mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>>;

/// Accumulating.
impl Turn<'_> {
    fn prepare(&mut self, sets: &mut [Gradients]) -> Result<()> {
        if std::mem::replace(&mut self.state.has_accumulated, true) {
            return Err(Error::other("the strategy must accumulate only once in a turn"));
        }
        self.align_copies()?;
        let numerics = &self.updater.rules.numerics;
        let rule = numerics.accumulation(self.unit_weight(), self.state.loss_scale);
        for gradients in sets {
            gradients.restart(rule);
        }
        if self.updater.instances.count() > 1 {
            let sum = &mut self.updater.gradient_sums[self.state.start.optimizer_idx];
            sum.select(&self.updater.parameters, &self.state.trained);
        }
        Ok(())
    }

    /// The parameters of other optimizers are frozen meanwhile, so that they get no gradient.
    fn run_tasks(&mut self, run: RunTasks) -> Result<()> {
        let mut resting = Vec::new();
        for (position, parameter) in self.updater.parameters.iter().enumerate() {
            if parameter.is_trainable() && self.state.trained.binary_search(&position).is_err() {
                parameter.set_trainable(false);
                resting.push(parameter);
            }
        }
        let mut tasks = Tasks { host: self.host, end: None };
        let outcomes = run(&mut tasks);
        for parameter in resting {
            parameter.set_trainable(true);
        }
        tasks.end.transpose()?;
        self.state.outcomes = outcomes?;
        Ok(())
    }

    fn unit_weight(&self) -> f64 {
        let rules = &self.updater.rules;
        rules.numerics.unit_weight(rules.batch_size, rules.batching.batches_per_update())
    }

    fn total_of(&self, replica: usize) -> LossTotal {
        let is_own = |outcome: &&Outcome| !outcome.is_remote && outcome.replica == replica;
        LossTotal::of(self.state.outcomes.iter().filter(is_own))
    }

    fn align_copies(&mut self) -> Result<()> {
        if self.updater.has_equal_copies && self.host.take_weight_changes() {
            self.updater.align_copies()?;
        }
        Ok(())
    }
}

/// The tasks of a turn as an iterator, which ends at the first error and keeps it.
struct Tasks<'a> {
    host: &'a mut dyn Host,
    end: Option<Result<()>>,
}

impl Iterator for Tasks<'_> {
    type Item = Task;

    fn next(&mut self) -> Option<Task> {
        if self.end.is_none() {
            match self.host.next_task() {
                Ok(Some(task)) => return Some(task),
                Ok(None) => self.end = Some(Ok(())),
                Err(error) => self.end = Some(Err(error)),
            }
        }
        None
    }
}

/// Reducing.
impl Turn<'_> {
    fn reduce_together(&mut self, sets: &mut [Gradients]) -> Result<bool> {
        let norm = if self.updater.instances.count() == 1 {
            self.exchange_facts(Facts::default())?;
            let factor = self.mean_factor(LossTotal::of(&self.state.outcomes));
            self.sum_sets(sets, |gradients| factor * gradients.worth())?
        } else {
            self.sum_over_processes(sets)?
        };
        self.state.means = vec![MeanGradient { set: 0, norm }];
        self.check(sets)
    }

    /// The total weight is known only after the exchange, so the sums travel in a unit that all
    /// processes know beforehand.
    fn sum_over_processes(&mut self, sets: &mut [Gradients]) -> Result<f64> {
        let unit = self.unit_weight() / self.state.loss_scale;
        if !matches!(sets, [only] if only.worth() == unit) {
            self.sum_sets(sets, |gradients| gradients.worth() / unit)?;
        }
        let own = Facts { has_more_data: self.host.has_more_data(), ..Facts::default() };
        let message = exchange::write_message(&self.state.outcomes, own)?;
        let Updater { gradient_sums, instances, stopwatch, .. } = &mut *self.updater;
        let sum = &mut gradient_sums[self.state.start.optimizer_idx];
        let messages = stopwatch.time("all-reduce", || sum.sum(&mut sets[0], &message))?;
        let facts = exchange::read_messages(&messages, instances, &mut self.state.outcomes)?;
        self.state.facts = Some(facts);
        let factor = self.mean_factor(LossTotal::of(&self.state.outcomes));
        self.updater.stopwatch.time("reduction", || rescale(&mut sets[0], factor * unit))
    }

    /// Leaves in the first set the sum of all, each times its factor, and returns the norm of that.
    fn sum_sets(
        &mut self,
        sets: &mut [Gradients],
        factor_of: impl Fn(&Gradients) -> f64,
    ) -> Result<f64> {
        let factors: Vec<_> = sets.iter().map(factor_of).collect();
        let Updater { parameters, rules, stopwatch, .. } = &mut *self.updater;
        let at_once = if rules.options.reduces_separately { 1 } else { parameters.len() };
        let mut squares = 0.;
        for first in (0..parameters.len()).step_by(at_once) {
            squares +=
                stopwatch.time("reduction", || reduce(sets, &factors, first..first + at_once))?;
        }
        Ok(squares.sqrt())
    }

    fn reduce_apart(&mut self, sets: &mut [Gradients]) -> Result<bool> {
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
                let factor = self.mean_factor(total) * gradients.worth();
                let norm =
                    self.updater.stopwatch.time("reduction", || rescale(gradients, factor))?;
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
    fn mean_factor(&self, total: LossTotal) -> f64 {
        match self.updater.rules.options.reduction {
            _ if total.weight == 0. => 0.,
            Reduction::Mean => 1. / total.weight,
            Reduction::Sum => total.batches as f64 / total.weight,
        }
    }

    /// Also brings in the other processes' outcomes.
    fn exchange_facts(&mut self, own: Facts) -> Result<()> {
        let own = Facts { has_more_data: self.host.has_more_data(), ..own };
        let Updater { instances, stopwatch, .. } = &mut *self.updater;
        let outcomes = &mut self.state.outcomes;
        self.state.facts = Some(match instances.count() {
            1 => own,
            _ => stopwatch.time("exchange", || exchange::share(instances, outcomes, own))?,
        });
        Ok(())
    }
}

/// Checking.
impl Turn<'_> {
    /// Returns whether the reduced gradients are fit to apply, and else forgets them.
    fn check(&mut self, sets: &mut [Gradients]) -> Result<bool> {
        let is_fit = self.check_and_show(sets)?;
        if !is_fit {
            self.state.means.clear();
            self.state.is_rejected = true;
        }
        Ok(is_fit)
    }

    /// All processes must come to the same verdict. Independent replicas have norms of their own, so a
    /// reason to skip that depends on those must be among the [`Facts`].
    fn check_and_show(&mut self, sets: &mut [Gradients]) -> Result<bool> {
        let Some(loss) = self.report_loss() else { return Ok(false) };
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
            if self.state.is_per_replica && self.updater.instances.count() > 1 {
                // The others have gone on, so this update can no longer be skipped.
                return Err(Error::Training(
                    "a hook has made a replica's gradient not finite".into(),
                ));
            }
        }
        let culprit = &mut sets[self.first_non_finite_set().unwrap_or(0)];
        let parameters = &self.updater.parameters;
        let what = guards::describe_non_finite(&self.state.outcomes, parameters, culprit);
        self.host.refuse_non_finite(what)?;
        Ok(false)
    }

    /// Gives the Trainer the mean loss over all processes, unless no micro batch counted.
    fn report_loss(&mut self) -> Option<f64> {
        let total = LossTotal::of(&self.state.outcomes);
        let loss = (total.weight > 0.).then(|| total.weighted_sum / total.weight)?;
        self.host.set_loss(loss);
        Some(loss)
    }

    fn first_non_finite_set(&self) -> Option<usize> {
        self.state.means.iter().find(|mean| !mean.norm.is_finite()).map(|mean| mean.set)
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
        let Updater { parameters, first_update_checks, .. } = &mut *self.updater;
        if !first_update_checks.is_due(optimizer_idx) {
            return Ok(());
        }
        let mut trained = Vec::new();
        for &position in &self.state.trained {
            let has_gradient = match &self.state.facts {
                Some(facts) if self.state.is_per_replica => facts.has_gradient[position],
                _ => sets[0].has(position),
            };
            trained.push(Trained { parameter: &parameters[position], has_gradient });
        }
        first_update_checks.run(optimizer_idx, &trained, &sets[0])
    }

    fn show_to_hooks(&mut self, sets: &mut [Gradients]) -> Result<()> {
        for mean in &mut self.state.means {
            if self.host.show_gradients(&mut sets[mean.set])? {
                mean.norm = rescale(&mut sets[mean.set], 1.)?;
            }
        }
        Ok(())
    }
}

/// Applying.
impl Turn<'_> {
    fn apply_in_groups(&mut self, sets: &mut [Gradients], groups: Option<&[usize]>) -> Result<()> {
        if self.state.facts.is_none() {
            return Err(Error::other(
                "the strategy must reduce the gradients before it applies them",
            ));
        }
        if self.state.is_rejected {
            return Ok(());
        }
        self.align_copies()?;
        self.hand_out_mean(sets);
        let trained = std::mem::take(&mut self.state.trained);
        match groups {
            None => self.update(sets, &trained)?,
            Some(groups) => {
                for group in 0..=groups.iter().copied().max().unwrap_or(0) {
                    let mut members = trained.clone();
                    members.retain(|&position| groups[position] == group);
                    self.update(sets, &members)?;
                }
            }
        }
        self.state.trained = trained;
        self.state.has_changed_weights = true;
        Ok(())
    }

    /// An optimizer may overwrite its gradient, so on the CPU each copy of the weights needs its own.
    fn hand_out_mean(&mut self, sets: &mut [Gradients]) {
        let Updater { rules, has_equal_copies, stopwatch, .. } = &mut *self.updater;
        let has_copies = *has_equal_copies || rules.options.independent_replicas;
        let Some((first, others)) = sets.split_first_mut() else { return };
        if has_copies && !self.state.is_per_replica && !first.is_on_device() {
            stopwatch.time("reduction", || {
                for other in others {
                    other.copy_from(first);
                }
            });
        }
    }

    /// Updates the parameters at these `positions`, in every replica that has a gradient.
    fn update(&mut self, sets: &mut [Gradients], positions: &[usize]) -> Result<()> {
        let TurnStart { optimizer_idx, global_step, .. } = self.state.start;
        let optimizer = self.host.optimizer();
        let Updater { states, stopwatch, .. } = &mut *self.updater;
        for (replica, states) in states.iter_mut().enumerate() {
            let shares_first_set = !self.state.is_per_replica && sets[0].is_on_device();
            let own_sets = &mut sets[if shares_first_set { 0 } else { replica }..];
            let state = &mut states[optimizer_idx];
            stopwatch
                .time("update", || state.update(optimizer, positions, own_sets, global_step))?;
        }
        Ok(())
    }
}
