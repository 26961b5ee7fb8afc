//! Steps that run at the same time leave shared buffers as they would one after another.
//!
//! Our norms leave their batch's statistics for later, and those are taken in in the order of the data. Steps
//! that change a buffer in any other way are *chained*: each reads what the one before has left. They run one
//! after another where they have one module, and are refused where they have several.

use std::collections::{HashMap, HashSet};

use candle_core::{TensorId, Var};

use super::{Outcome, Task};
use crate::nn::internal::context::{BatchStatistic, Tracking};
use crate::nn::internal::{BufferKind, Replicated};
use crate::nn::{ParamStore, flat};
use crate::optim::follow_or_plan;
use crate::tensors::{SavedBuffers, set_all, values_of};
use crate::{Error, Result};

/// Batch norms hardly ever chain steps, which is not worth keeping a long accumulation's batches in memory for.
const MAX_KEPT_FOR_NORMS: usize = 64;

/// Runs tasks, and can start over.
pub(crate) trait Runner {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>>;

    /// Forgets what the tasks so far have added up.
    fn start_over(&mut self);
}

/// What is known of whether steps are chained.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Chaining {
    /// They are tried one after another, which is right either way.
    Unknown,
    /// Should they turn out to be after all, they run again.
    NotSoFar,
    Chained,
}

/// The buffers of the modules on which steps run at the same time.
pub(crate) struct SharedBuffers {
    store: ParamStore,
    /// The buffers of all replicas that steps may change, besides the statistics that wait for their turn.
    changeable: Vec<(String, Var)>,
    modules: usize,
    /// The names of the buffers that chain the steps which change them.
    watched: HashSet<String>,
    /// Whether steps in other processes share the buffers too.
    spans_processes: bool,
    /// Where each module's buffers stand among those of the first.
    positions: HashMap<TensorId, usize>,
    first: Vec<(String, Var)>,
}

impl SharedBuffers {
    /// For the training steps of this process's `replicas`, which may share the buffers with other processes.
    pub fn in_training(
        store: &ParamStore,
        replicas: usize,
        modules: usize,
        spans_processes: bool,
    ) -> Self {
        let shared = Self::new(store, replicas, modules, &[BufferKind::Shared]);
        Self { spans_processes, ..shared }
    }

    /// All replicas evaluate with the buffers of the first.
    pub fn in_evaluation(store: &ParamStore) -> Self {
        Self::new(store, 1, 1, &[BufferKind::Shared, BufferKind::PerReplica])
    }

    fn new(store: &ParamStore, replicas: usize, modules: usize, watched: &[BufferKind]) -> Self {
        let first = store.buffers(0);
        let mut positions = HashMap::new();
        for module in 0..modules {
            positions.extend(store.buffers(module).iter().map(|(_, buffer)| buffer.id()).zip(0..));
        }
        let kinds = [BufferKind::Shared, BufferKind::PerReplica];
        let changeable = (0..replicas)
            .flat_map(|replica| kinds.map(|kind| Replicated(store).buffers_of_kind(replica, kind)))
            .flatten()
            .collect();
        let watched = watched.iter().flat_map(|&kind| Replicated(store).buffers_of_kind(0, kind));
        let watched = watched.map(|(name, _)| name).collect();
        Self {
            store: store.clone(),
            changeable,
            modules,
            watched,
            spans_processes: false,
            positions,
            first,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.first.is_empty()
    }

    pub fn spans_processes(&self) -> bool {
        self.spans_processes
    }

    /// Whether all steps that share the buffers run on one module, and so could run one after another.
    fn can_chain(&self) -> bool {
        self.modules == 1 && !self.spans_processes
    }

    /// The outcomes hold any statistics that are yet to be [taken in](Self::take_in).
    pub fn run(
        &self,
        chaining: &mut Chaining,
        tasks: &mut dyn Iterator<Item = Task>,
        runner: &mut dyn Runner,
    ) -> Result<Vec<Outcome>> {
        if self.can_chain() && !self.is_empty() && *chaining != Chaining::NotSoFar {
            return self.run_one_by_one(chaining, tasks, runner);
        }
        let before = self.copy()?;
        let mut may_repeat = self.can_chain() && !self.is_empty();
        let mut repeats = Vec::new();
        let outcomes = runner.run(&mut tasks.map(|task| {
            may_repeat &= !self.watched.is_empty() || repeats.len() < MAX_KEPT_FOR_NORMS;
            repeats.extend(may_repeat.then(|| task.again(task.pass.clone())));
            Task { tracking: Tracking::Deferred, ..task }
        }))?;
        let Some(refusal) = self.find_chain(&before, &outcomes)? else { return Ok(outcomes) };
        if !may_repeat {
            return Err(refusal);
        }
        before.restore()?;
        runner.start_over();
        *chaining = Chaining::Chained;
        self.run_one_by_one(chaining, &mut repeats.into_iter(), runner)
    }

    fn run_one_by_one(
        &self,
        chaining: &mut Chaining,
        tasks: &mut dyn Iterator<Item = Task>,
        runner: &mut dyn Runner,
    ) -> Result<Vec<Outcome>> {
        let before =
            if *chaining == Chaining::Unknown { self.copy()? } else { SavedBuffers::default() };
        let mut outcomes = Vec::new();
        for task in tasks {
            let task = Task { tracking: Tracking::AtOnce, ..task };
            outcomes.extend(runner.run(&mut std::iter::once(task))?);
            if *chaining == Chaining::Unknown && self.find_chain(&before, &outcomes)?.is_some() {
                *chaining = Chaining::Chained;
            }
        }
        Ok(outcomes)
    }

    fn copy(&self) -> Result<SavedBuffers> {
        SavedBuffers::of(self.changeable.clone())
    }

    /// What chains the steps that had these `outcomes`, as the reason to refuse them.
    fn find_chain(&self, before: &SavedBuffers, outcomes: &[Outcome]) -> Result<Option<Error>> {
        if let Some(name) = before.find_changed(|name| self.watched.contains(name))? {
            return Ok(Some(chained_by_buffer(name)));
        }
        let read: HashSet<_> =
            outcomes.iter().flat_map(|outcome| &outcome.statistics.read).collect();
        let mut tracked = outcomes.iter().flat_map(|outcome| &outcome.statistics.tracked);
        Ok(tracked.find(|norm| read.contains(norm)).map(|norm| {
            let name = self.positions.get(norm).map_or("running_var", |&position| &self.first[position].0);
            Error::Config(format!(
                "the batch norm with {name} runs both in training and in evaluation mode within an update, so each \
                 micro batch depends on the one before, which replicas that run at the same time cannot give it; \
                 use strategy.gradient_accumulation in place of replicas"
            ))
        }))
    }

    /// The statistic's place among the buffers, which is the same in every process. A norm that was not made from
    /// the model's `VarBuilder` has none.
    pub fn position_of(&self, statistic: &BatchStatistic) -> Option<usize> {
        self.positions.get(&statistic.running.id()).copied()
    }

    /// The first module's buffer at this `position`.
    pub fn at(&self, position: usize) -> Option<&Var> {
        self.first.get(position).map(|(_, buffer)| buffer)
    }

    /// Moves the running statistics by those of some batches, in this order.
    pub fn take_in(&self, statistics: impl IntoIterator<Item = BatchStatistic>) -> Result<()> {
        let mut blends = Vec::new();
        // A GPU makes many blends in one launch, but only one of each tensor.
        let mut blended = HashSet::new();
        let mut statistics = statistics.into_iter().peekable();
        if statistics.peek().is_none() {
            return Ok(());
        }
        for statistic in statistics {
            let running = self
                .position_of(&statistic)
                .and_then(|at| self.at(at))
                .unwrap_or(&statistic.running);
            let Some(blend) = follow_or_plan(running, &statistic.batch, 1. - statistic.momentum)?
            else {
                continue;
            };
            if !blended.insert(running.id()) {
                flat::blend_all(&std::mem::take(&mut blends))?;
                blended = HashSet::from([running.id()]);
            }
            blends.push(blend);
        }
        flat::blend_all(&blends)?;
        self.align(BufferKind::Statistic)
    }

    /// Hooks and checkpoints reach only the first module, so the others take over its buffers.
    pub fn align_modules(&self) -> Result<()> {
        self.align(BufferKind::Shared)?;
        self.align(BufferKind::Statistic)
    }

    fn align(&self, kind: BufferKind) -> Result<()> {
        for module in 1..self.modules {
            set_all(
                Replicated(&self.store).buffers_of_kind(module, kind),
                &values_of(self.first.clone()),
            )?;
        }
        Ok(())
    }
}

/// Refuses steps that change the shared buffer of this `name` on several devices or in several processes.
pub(crate) fn chained_by_buffer(name: &str) -> Error {
    Error::Config(format!(
        "steps change the buffer {name}, so each micro batch depends on the one before, which replicas on several \
         devices or in several processes cannot give it. Train on one device or, to give each replica its own, get \
         the buffer with nn::replica_buffer; for a batch norm, use nn::batch_norm"
    ))
}
