//! The module, built once for each device, and the tasks that run its steps.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::Var;

use super::twin::Twin;
use crate::Result;
use crate::data::{self, Batch};
use crate::error::catch;
use crate::model::Model;
use crate::module::{AnyModule, LightningModule};
use crate::nn::internal::context::Tracking;
use crate::nn::internal::{BufferKind, Replicated};
use crate::nn::sharding::Access;
use crate::nn::{ParamStore, Rng};
use crate::rollouts::Rollouts;
use crate::run::Hook;
use crate::step::{Place, Stage};
use crate::strategy::{CheckPolicy, OwnTensor, Pass, Seating, Task};
use crate::tensors::{SavedBuffers, set_all, values_of};
use crate::trainer::config::{Layout, Settings};
use crate::trainer::report::times_ops;

#[derive(Clone)]
pub struct Replicas {
    layout: Layout,
    store: ParamStore,
    /// One for each device. The first is the model's, which is evaluated and has its hooks called.
    modules: Vec<Arc<dyn AnyModule>>,
    /// There is one if several GPUs train.
    twin: Option<Arc<Twin>>,
    /// By replica.
    own_tensors: Vec<Vec<OwnTensor>>,
    seed: u64,
    pub rollouts: Rollouts,
    updates_per_rollout: usize,
    has_half_activations: Arc<AtomicBool>,
    checks: CheckPolicy,
    is_profiled: bool,
}

impl Replicas {
    /// Evaluation runs the model's own module on all threads, so that it sees one set of buffers.
    pub fn for_evaluation<M: LightningModule>(
        settings: &Settings,
        layout: &Layout,
        model: &Model<M>,
        seed: u64,
    ) -> Self {
        Self {
            layout: layout.clone(),
            store: model.store.clone(),
            modules: vec![model.module.clone()],
            twin: None,
            own_tensors: vec![Vec::new()],
            seed,
            rollouts: Rollouts::default(),
            updates_per_rollout: 1,
            has_half_activations: Arc::default(),
            checks: CheckPolicy::new(settings.check_forward),
            is_profiled: settings.profiler,
        }
    }

    /// Builds what training needs besides: a module for each further device, and the replicas' own tensors.
    pub fn replicate<M: LightningModule>(mut self, hparams: &M::Config) -> Result<Self> {
        self.updates_per_rollout = M::updates_per_rollout(hparams);
        let Self { layout, store, modules, own_tensors, .. } = &mut self;
        let devices = layout.gpus.len().max(1);
        own_tensors.clear();
        let copies = layout.parameter_copies();
        for (replica, &copy) in copies.iter().enumerate() {
            let device = layout.device(replica);
            let module = replica % devices;
            let copy_in_module = if module == 0 { 0 } else { copies[module] };
            Replicated(store).make_copy(copy, &device)?;
            let mut own = Vec::new();
            if replica >= devices {
                let in_module = Replicated(store).buffers_of_kind(module, BufferKind::PerReplica);
                let copies = Replicated(store).add_replica(&in_module)?.into_iter().zip(in_module);
                own.extend(copies.map(|((_, own), (_, in_module))| OwnTensor { own, in_module }));
            } else if replica > 0 {
                let new = |vb| catch(|| M::new(hparams, vb));
                let build = || Replicated(store).build_sharing(copy, &device, new);
                modules.push(Arc::new(store.leased(Access::Read, build)??));
            }
            if copy != copy_in_module {
                let pair = |copies: Vec<Var>| OwnTensor {
                    own: copies[copy].clone(),
                    in_module: copies[copy_in_module].clone(),
                };
                own.extend(store.parameters().iter().map(|parameter| pair(parameter.copies())));
            }
            own_tensors.push(own);
        }
        if modules.len() > 1 {
            self.twin = Some(Arc::new(Twin::new::<M>(hparams, store)?));
        }
        Ok(self)
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn seed(&self) -> u64 {
        self.seed
    }

    pub fn model(&self) -> &dyn AnyModule {
        &*self.modules[0]
    }

    /// All that are to hold what a checkpoint has saved of the model.
    pub fn modules(&self) -> Vec<&Arc<dyn AnyModule>> {
        self.modules.iter().chain(self.twin.iter().map(|twin| &twin.module)).collect()
    }

    pub fn seating(&self) -> Seating {
        Seating { modules: self.modules.len(), own_tensors: self.own_tensors.clone() }
    }

    /// Lets the modules on other devices copy what a hook has changed in the model's fields. Returns false if
    /// there are any and the module does not provide for that.
    pub fn follow_model(&self) -> Result<bool> {
        let mut have_followed = true;
        for module in &self.modules[1..] {
            have_followed &= module.follow_first(self.model())?;
        }
        Ok(have_followed)
    }

    /// Runs a hook of the module. What it changes in the first replica's own buffers goes to the other replicas.
    pub fn spreading_own_buffers<T>(&self, hook: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.own_tensors.len() == 1 {
            return hook();
        }
        let own_buffers =
            |replica| Replicated(&self.store).buffers_of_kind(replica, BufferKind::PerReplica);
        let first = own_buffers(0);
        let before = SavedBuffers::of(first.clone())?;
        let result = hook()?;
        let mut changed = values_of(first.clone());
        for (name, _) in &first {
            if before.find_changed(|saved| saved == name)?.is_none() {
                changed.remove(name);
            }
        }
        for replica in (1..self.own_tensors.len()).filter(|_| !changed.is_empty()) {
            let mut buffers = own_buffers(replica);
            buffers.retain(|(name, _)| changed.contains_key(name));
            set_all(buffers, &changed)?;
        }
        Ok(result)
    }

    /// Moves a batch to the device of a replica of this process.
    pub fn deliver(&self, batch: Box<dyn Batch>, replica: usize) -> Result<Arc<dyn Batch>> {
        let device = self.layout.device(replica);
        Ok(if device.is_cpu() { batch } else { data::deliver(batch, &device)? }.into())
    }

    /// From now on, layers on CUDA hand each other 16 bits in training steps.
    pub fn use_half_activations(&self) {
        self.has_half_activations.store(true, Ordering::Relaxed);
    }

    /// Forgets the rollouts, unless the update that follows this many of an epoch trains on them again.
    pub fn drop_spent_rollouts(&self, epoch_steps: usize) {
        if epoch_steps.is_multiple_of(self.updates_per_rollout) {
            self.rollouts.clear();
        }
    }

    /// `position` is the micro batch's number within its update, over all replicas.
    pub fn training_task(&self, place: Place, position: usize, batch: Arc<dyn Batch>) -> Task {
        let replica = place.replica % self.own_tensors.len();
        let key = [place.global_step as u64, position as u64 | (place.optimizer_idx as u64) << 32];
        let is_replicas_first =
            place.global_step == 0 && position < self.layout.batching.all_replicas();
        Task {
            module: self.modules[replica % self.modules.len()].clone(),
            store: self.store.clone(),
            batch,
            stage: Stage::Train,
            place: Place { seed: self.seed, ..place },
            replica,
            rng: Rng::keyed(self.seed, "train", key),
            rollout: Some(self.rollouts.slot(position)),
            precision: self.layout.numerics.precision(|| Rng::keyed(self.seed, "round", key)),
            has_half_activations: self.has_half_activations.load(Ordering::Relaxed),
            scheduler: None,
            pass: Pass::Only,
            checks: self.checks.for_training(is_replicas_first),
            tracking: Tracking::AtOnce,
            is_timed: self.is_profiled,
            times_ops: self.is_profiled && times_ops(place.global_step),
        }
    }

    /// Refuses a `task` of the first GPU that the others would compute differently, since `hook` has not reached them.
    pub fn require_same_step(&self, task: &Task, hook: Hook) -> Result<()> {
        let Some(twin) = &self.twin else { return Ok(()) };
        twin.require_same_step(task, self.modules[0].clone(), hook)
    }

    /// A training step on the model's own weights, for what it does besides training.
    pub fn model_training_task(&self, place: Place, batch: Arc<dyn Batch>) -> Task {
        Task {
            module: self.modules[0].clone(),
            rollout: None,
            ..self.training_task(place, place.batch_idx, batch)
        }
    }

    pub fn evaluation_task(&self, stage: Stage, place: Place, batch: Arc<dyn Batch>) -> Task {
        let seed = self.layout.options.inference.seed.unwrap_or(self.seed);
        let key = [place.dataloader_idx as u64, place.batch_idx as u64];
        Task {
            module: self.modules[0].clone(),
            store: self.store.clone(),
            batch,
            stage,
            place: Place { seed, ..place },
            replica: place.replica % self.layout.inference_batching.replicas(),
            rng: Rng::keyed(seed, "evaluate", key),
            rollout: None,
            precision: self.layout.numerics.precision(|| Rng::keyed(seed, "round", key)),
            // No trial has shown that this step can take them, and it keeps few activations anyway.
            has_half_activations: false,
            scheduler: None,
            pass: Pass::Only,
            checks: self.checks.for_evaluation(stage, &place),
            tracking: Tracking::AtOnce,
            is_timed: self.is_profiled,
            times_ops: false,
        }
    }
}
