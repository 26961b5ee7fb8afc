//! What the steps of a turn keep from one update to the next.

use std::sync::Arc;

use super::guards::FirstUpdateChecks;
use super::stopwatch::Stopwatch;
use super::unchecked::UncheckedUpdates;
use super::{Batching, Numerics, Options, Seating, SharedBuffers};
use crate::distributed::{GradientSum, Instances};
use crate::nn::{ParamStore, Parameter, device};
use crate::optim::ScheduledOptimizer;
use crate::optim::reduce::Clipping;
use crate::optim::state::{OptimizerState, Sharding};
use crate::{Result, ensure_config};

/// The settings that bear on an update.
pub(crate) struct UpdateRules {
    pub batching: Batching,
    pub options: Options,
    pub seating: Seating,
    pub numerics: Numerics,
    /// The samples that a micro batch is expected to have.
    pub batch_size: usize,
    pub clipping: Option<Clipping>,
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
        let batches = if self.options.independent_replicas {
            self.batching.gradient_accumulation()
        } else {
            self.batching.batches_per_update()
        };
        self.has_global_loss && batches > 1
    }
}

/// The optimizers' state, and all else that a [`Turn`](super::Turn) works with.
pub(crate) struct Updater {
    pub(super) rules: UpdateRules,
    pub(super) instances: Instances,
    pub(super) store: ParamStore,
    pub(super) parameters: Vec<Parameter>,
    /// `None` if one replica has the buffers to itself.
    pub(super) shared_buffers: Option<SharedBuffers>,
    /// Whether several copies of the parameters must be kept equal.
    pub(super) has_equal_copies: bool,
    /// By replica, and then by optimizer. Replicas that are not independent have one between them.
    pub(super) states: Vec<Vec<OptimizerState>>,
    /// By optimizer.
    pub(super) gradient_sums: Vec<GradientSum>,
    pub(super) first_update_checks: FirstUpdateChecks,
    pub(super) unchecked: UncheckedUpdates,
    pub(super) stopwatch: Stopwatch,
}

impl Updater {
    pub fn new(
        rules: UpdateRules,
        optimizers: &[ScheduledOptimizer],
        store: &ParamStore,
        instances: &Instances,
    ) -> Result<Self> {
        let options = &rules.options;
        ensure_config!(
            !options.independent_replicas || options.shard_state_from.is_none(),
            "independent replicas cannot share out their optimizer state"
        );
        let parameters = store.parameters();
        let replicas = rules.batching.replicas();
        let copies = parameters.first().map_or(1, |first| first.copies().len());
        let sharding = options.shard_state_from.map(|min_elements| Sharding {
            count: rules.batching.all_replicas(),
            own: instances.rank() * replicas..(instances.rank() + 1) * replicas,
            min_elements,
            keepers: Arc::new(instances.clone()),
        });
        let storage = rules.numerics.storage(sharding, rules.seed);
        let states_for = |copies: std::ops::Range<usize>| {
            let state =
                |one| OptimizerState::new(one, &parameters, copies.clone(), storage.clone());
            optimizers.iter().map(state).collect()
        };
        let states = if options.independent_replicas {
            // The first copy is the model's own, which no replica trains.
            (1..=replicas).map(|copy| states_for(copy..copy + 1)).collect()
        } else {
            vec![states_for(0..copies)]
        };
        let spans_processes = instances.count() > 1 && !options.independent_replicas;
        let shared_buffers = (replicas > 1 || spans_processes).then(|| {
            SharedBuffers::in_training(store, replicas, rules.seating.modules, spans_processes)
        });
        let new_sum = |_| GradientSum::new(instances.clone(), options.reduces_separately);
        let checks_due = vec![rules.checks_first_update; optimizers.len()];
        Ok(Self {
            instances: instances.clone(),
            store: store.clone(),
            shared_buffers,
            has_equal_copies: copies > 1 && !options.independent_replicas,
            states,
            gradient_sums: optimizers.iter().map(new_sum).collect(),
            first_update_checks: FirstUpdateChecks::new(
                store,
                checks_due,
                rules.allows_unused_parameters,
                rules.total_steps,
            ),
            unchecked: UncheckedUpdates::new(&parameters),
            stopwatch: Stopwatch::new(rules.is_profiling),
            parameters,
            rules,
        })
    }

    /// By replica of this process, and then by optimizer. Unless the replicas are independent, there
    /// is one list for all of them.
    pub fn states_mut(&mut self) -> &mut [Vec<OptimizerState>] {
        &mut self.states
    }

    /// Waits for any GPUs, and returns the error of an update that they have held back.
    pub fn check_devices(&mut self) -> Result<()> {
        self.unchecked.check()
    }

    /// Hooks and checkpoints reach only the first copy of the parameters, so the others take it over.
    pub(super) fn align_copies(&self) -> Result<()> {
        for parameter in &self.parameters {
            let first = parameter.tensor().detach();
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
