//! The module, built for each replica, and the tasks that run its steps.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use candle_core::Device;

use crate::Result;
use crate::data::{self, Batch};
use crate::error::catch;
use crate::model::Model;
use crate::module::{AnyModule, LightningModule};
use crate::nn::context::Checks;
use crate::nn::{ParamStore, Rng};
use crate::step::{Place, Stage};
use crate::strategy::{Pass, Task};
use crate::trainer::config::{Layout, Settings};
use crate::trainer::report::times_ops;

#[derive(Clone)]
pub struct Replicas {
    layout: Layout,
    store: ParamStore,
    /// What is evaluated, and has its hooks called.
    model: Arc<dyn AnyModule>,
    /// What is trained. The first is the model itself, unless replicas are independent.
    trained: Vec<Replica>,
    seed: u64,
    has_half_activations: Arc<AtomicBool>,
    checks_forward: bool,
    is_profiled: bool,
}

#[derive(Clone)]
struct Replica {
    module: Arc<dyn AnyModule>,
    device: Device,
}

impl Replicas {
    /// Evaluation runs the model's own module on all threads, so that it sees one set of buffers.
    pub fn for_evaluation<M: LightningModule>(
        settings: &Settings,
        layout: &Layout,
        model: &Model<M>,
        seed: u64,
    ) -> Self {
        let first = Replica { module: model.module.clone(), device: model.store.device().clone() };
        Self {
            layout: layout.clone(),
            store: model.store.clone(),
            model: model.module.clone(),
            trained: vec![first],
            seed,
            has_half_activations: Arc::default(),
            checks_forward: settings.check_forward,
            is_profiled: settings.profiler,
        }
    }

    /// Builds the further modules that training needs.
    pub fn replicate<M: LightningModule>(mut self, hparams: &M::Config) -> Result<Self> {
        let new = |vb| catch(|| M::new(hparams, vb));
        if self.layout.options.independent_replicas {
            self.trained[0].module = Arc::new(self.store.build_first_unshared(new)?);
        }
        for replica in 1..self.layout.batching.replicas() {
            let device = self.layout.device(replica);
            let copies = self.layout.parameter_copies();
            let module = if replica < copies {
                self.store.build_unshared(&device, new)?
            } else {
                self.store.build_sharing(replica % copies, &device, new)?
            };
            self.trained.push(Replica { module: Arc::new(module), device });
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
        &*self.model
    }

    /// Lets the other replicas copy what a hook has changed in the model. Returns false if there are
    /// any and the module does not provide for that.
    pub fn follow_model(&self) -> Result<bool> {
        let mut have_followed = true;
        for replica in
            self.trained.iter().filter(|replica| !Arc::ptr_eq(&replica.module, &self.model))
        {
            have_followed &= replica.module.follow_first(&*self.model)?;
        }
        Ok(have_followed)
    }

    /// The module of a replica that trains on the model's own parameters, if there is such a replica.
    pub fn sharing_module(&self, replica: usize) -> Option<Arc<dyn AnyModule>> {
        let replica = self.trained.get(replica).filter(|_| !self.layout.has_own_parameters())?;
        Some(replica.module.clone())
    }

    /// Moves a batch to the device of a replica of this process.
    pub fn deliver(&self, batch: Box<dyn Batch>, replica: usize) -> Result<Arc<dyn Batch>> {
        let device = &self.trained[replica].device;
        Ok(if device.is_cpu() { batch } else { data::deliver(batch, device)? }.into())
    }

    /// From now on, layers on CUDA hand each other 16 bits in training steps.
    pub fn use_half_activations(&self) {
        self.has_half_activations.store(true, Ordering::Relaxed);
    }

    /// `position` is the micro batch's number within its update, over all replicas.
    pub fn training_task(&self, place: Place, position: usize, batch: Arc<dyn Batch>) -> Task {
        let replica = place.replica % self.trained.len();
        let key = [place.global_step as u64, position as u64 | (place.optimizer_idx as u64) << 32];
        let is_replicas_first =
            place.global_step == 0 && position < self.layout.batching.all_replicas();
        Task {
            module: self.trained[replica].module.clone(),
            store: self.store.clone(),
            batch,
            stage: Stage::Train,
            place,
            replica,
            rng: Rng::keyed(self.seed, "train", key),
            precision: self.layout.numerics.precision(|| Rng::keyed(self.seed, "round", key)),
            has_half_activations: self.has_half_activations.load(Ordering::Relaxed),
            scheduler: None,
            pass: Pass::Only,
            checks: self.checks(if is_replicas_first { Checks::Values } else { Checks::Layouts }),
            is_timed: self.is_profiled,
            times_ops: self.is_profiled && times_ops(place.global_step),
        }
    }

    /// A training step on the model's own weights, for what it does besides training.
    pub fn model_training_task(&self, place: Place, batch: Arc<dyn Batch>) -> Task {
        Task { module: self.model.clone(), ..self.training_task(place, place.batch_idx, batch) }
    }

    pub fn evaluation_task(&self, stage: Stage, place: Place, batch: Arc<dyn Batch>) -> Task {
        let seed = self.layout.options.inference.seed.unwrap_or(self.seed);
        let key = [place.dataloader_idx as u64, place.batch_idx as u64];
        Task {
            module: self.model.clone(),
            store: self.store.clone(),
            batch,
            stage,
            place,
            replica: place.replica % self.layout.inference_batching.replicas(),
            rng: Rng::keyed(seed, "evaluate", key),
            precision: self.layout.numerics.precision(|| Rng::keyed(seed, "round", key)),
            // No trial has shown that this step can take them, and it keeps few activations anyway.
            has_half_activations: false,
            scheduler: None,
            pass: Pass::Only,
            checks: self.checks(Checks::Layouts),
            is_timed: self.is_profiled,
            times_ops: false,
        }
    }

    fn checks(&self, wanted: Checks) -> Checks {
        if self.checks_forward { wanted } else { Checks::None }
    }
}
