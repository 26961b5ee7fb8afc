//! What the steps of a turn keep from one update to the next.

use std::ops::Range;

use super::guards::FirstUpdateChecks;
use super::stopwatch::Stopwatch;
use super::unchecked::UncheckedUpdates;
use super::{Batching, Numerics, Options, Seating, SharedBuffers, Site, Team};
use crate::Result;
use crate::distributed::{GradientSum, Group, Instances};
use crate::nn::internal::flat::Limit;
use crate::nn::{ParamStore, Parameter, device};
use crate::optim::ScheduledOptimizer;
use crate::optim::state::{OptimizerState, Sharding};

/// The settings that bear on an update.
pub(crate) struct UpdateRules {
    pub site: Site,
    pub teams: Vec<Team>,
    pub batching: Batching,
    pub options: Options,
    pub seating: Seating,
    pub numerics: Numerics,
    /// The samples that a micro batch is expected to have.
    pub batch_size: usize,
    pub clipping: Option<Limit>,
    pub allows_unused_parameters: bool,
    /// Whether the first updates are checked; a resumed run has passed those checks before.
    pub checks_first_update: bool,
    /// The updates of the whole run, if that is known.
    pub total_steps: Option<usize>,
    pub has_global_loss: bool,
    pub is_profiling: bool,
    pub seed: u64,
}

impl UpdateRules {
    /// Whether a loss may span several micro batches.
    pub(super) fn takes_two_passes(&self) -> bool {
        let Team { replicas, processes, .. } = &self.teams[0];
        let batches = self.batching.gradient_accumulation() * replicas.len() * processes.count();
        self.has_global_loss && batches > 1
    }

    /// Whether the replicas train the model's own weights, and not copies that the executor merges into those.
    pub(super) fn trains_model(&self) -> bool {
        self.teams[0].trains_model()
    }

    /// A group of the devices of the first `count` of these `replicas`, in each of the `processes`.
    fn group(&self, processes: &Instances, replicas: &Range<usize>, count: usize) -> Result<Group> {
        let devices = self.site.devices.iter().cycle().skip(replicas.start).take(count);
        Group::new(processes, &Vec::from_iter(devices.cloned()))
    }
}

/// Replicas whose gradients become one mean.
pub(super) struct Pool {
    /// Those of this process.
    pub replicas: Range<usize>,
    /// Those of the executor's sets of gradients that they add to. The sets take the group's devices in turn.
    pub sets: Range<usize>,
    pub group: Group,
    /// By optimizer.
    pub sums: Vec<GradientSum>,
}

/// The optimizers' state, and all else that a [`Turn`](super::Turn) works with.
pub(crate) struct Updater {
    pub(super) rules: UpdateRules,
    pub(super) instances: Instances,
    pub(super) store: ParamStore,
    pub(super) parameters: Vec<Parameter>,
    /// `None` if one replica has the buffers to itself.
    pub(super) shared_buffers: Option<SharedBuffers>,
    /// By team, and then by optimizer.
    pub(super) states: Vec<Vec<OptimizerState>>,
    /// The first has all replicas. If each is a team of its own, their pools follow.
    pub(super) pools: Vec<Pool>,
    pub(super) first_update_checks: FirstUpdateChecks,
    pub(super) unchecked: UncheckedUpdates,
    pub(super) stopwatch: Stopwatch,
}

impl Updater {
    /// For an executor with this many `sets` of gradients. All processes must call it.
    pub fn new(
        rules: UpdateRules,
        optimizers: &[ScheduledOptimizer],
        store: &ParamStore,
        sets: usize,
    ) -> Result<Self> {
        let Site { processes: instances, replicas, devices, .. } = rules.site.clone();
        let parameters = store.parameters();
        let new_pool =
            |processes: &Instances, replicas: Range<usize>, sets: Range<usize>| -> Result<_> {
                let devices = if sets.len() >= devices.len() { devices.len() } else { 1 };
                let group = rules.group(processes, &replicas, devices)?;
                let new_sum = |_| GradientSum::new(group.clone(), rules.options.reduces_separately);
                Ok(Pool { sums: optimizers.iter().map(new_sum).collect(), replicas, sets, group })
            };
        let mut pools = vec![new_pool(&instances, 0..replicas, 0..sets)?];
        let mut states = Vec::new();
        for team in &rules.teams {
            let Team { processes, replicas, .. } = team;
            if !team.trains_model() {
                pools.push(new_pool(processes, replicas.clone(), replicas.clone())?);
            }
            let copies = team.distinct_copies();
            let mut sharding = None;
            if let Some(min_elements) = team.min_sharded_elements {
                let group = rules.group(processes, replicas, copies.len())?;
                sharding = (group.size() > 1).then_some(Sharding { group, min_elements });
            }
            let storage = rules.numerics.storage(sharding, rules.seed);
            let state = |one| OptimizerState::new(one, &parameters, copies, storage.clone());
            states.push(optimizers.iter().map(state).collect::<Result<_>>()?);
        }
        let spans_processes = rules.teams[0].processes.count() > 1;
        let shared_buffers = (replicas > 1 || spans_processes).then(|| {
            SharedBuffers::in_training(store, replicas, rules.seating.modules, spans_processes)
        });
        Ok(Self {
            instances,
            store: store.clone(),
            shared_buffers,
            states,
            pools,
            first_update_checks: FirstUpdateChecks::new(
                store,
                vec![rules.checks_first_update; optimizers.len()],
                rules.allows_unused_parameters,
                rules.total_steps,
            ),
            unchecked: UncheckedUpdates::new(&parameters),
            stopwatch: Stopwatch::new(rules.is_profiling),
            parameters,
            rules,
        })
    }

    /// By team, and then by optimizer.
    pub fn states_mut(&mut self) -> &mut [Vec<OptimizerState>] {
        &mut self.states
    }

    /// Waits for any GPUs, and returns the error of an update that they have held back.
    pub fn check_devices(&mut self) -> Result<()> {
        self.unchecked.check()
    }

    /// Whether several copies of the model's weights must be kept equal.
    pub(super) fn has_equal_copies(&self) -> bool {
        self.rules.trains_model() && self.rules.teams[0].distinct_copies().len() > 1
    }

    /// Hooks and checkpoints reach only the first copy of a whole parameter, so the others take it over.
    pub(super) fn align_copies(&self) -> Result<()> {
        for parameter in self.parameters.iter().filter(|one| one.shards().is_empty()) {
            let first = parameter.variable().detach();
            for copy in &parameter.copies()[1..] {
                copy.set(&device::moved(&first, copy.device())?)?;
            }
        }
        self.align_buffers()
    }

    pub(super) fn align_buffers(&self) -> Result<()> {
        self.shared_buffers.as_ref().map_or(Ok(()), SharedBuffers::align_modules)
    }
}
