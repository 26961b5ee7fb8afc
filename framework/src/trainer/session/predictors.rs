//! The replicas of `Wrapped::infer`, each with buffers of its own to carry state from call to call.

use std::sync::Arc;

use super::replicas::Replicas;
use crate::Result;
use crate::error::catch;
use crate::module::{AnyModule, LightningModule};
use crate::nn::ParamStore;
use crate::strategy::Task;
use crate::tensors::{SavedBuffers, set_all, values_of};

pub struct Predictors {
    store: ParamStore,
    /// Those after the first, which is the model itself. A model without buffers needs none.
    further: Vec<Predictor>,
    /// While they predict, the buffers that they had in training.
    training_buffers: Option<SavedBuffers>,
}

struct Predictor {
    module: Arc<dyn AnyModule>,
    /// The number under which the store has its buffers.
    buffers: usize,
}

impl Predictors {
    /// Uses the training replicas where it can, and builds the rest.
    pub fn new<M: LightningModule>(
        hparams: &M::Config,
        replicas: &Replicas,
        store: &ParamStore,
    ) -> Result<Self> {
        let layout = replicas.layout();
        let count =
            if store.buffers(0).is_empty() { 1 } else { layout.inference_batching.replicas() };
        let mut built = layout.batching.replicas();
        let mut further = Vec::new();
        for replica in 1..count {
            if let Some(module) = replicas.sharing_module(replica) {
                further.push(Predictor { module, buffers: replica });
            } else {
                let module = Arc::new(store.build(|vb| catch(|| M::new(hparams, vb)))?);
                further.push(Predictor { module, buffers: built });
                built += 1;
            }
        }
        Ok(Self { store: store.clone(), further, training_buffers: None })
    }

    /// After training, all start from the model's buffers, such as its running statistics.
    pub fn start_predicting(&mut self) -> Result<()> {
        if self.training_buffers.is_none() {
            let numbers = self.further.iter().map(|predictor| predictor.buffers);
            self.training_buffers = Some(SavedBuffers::copy(&self.store, numbers.clone())?);
            let first = values_of(self.store.buffers(0));
            for number in numbers {
                set_all(self.store.buffers(number), &first)?;
            }
        }
        Ok(())
    }

    pub fn stop_predicting(&mut self) -> Result<()> {
        self.training_buffers.take().map_or(Ok(()), |saved| saved.restore())
    }

    /// Has the task run on its own replica's module.
    pub fn assign(&self, task: Task) -> Task {
        match task.replica().checked_sub(1).and_then(|index| self.further.get(index)) {
            Some(predictor) => Task { module: predictor.module.clone(), ..task },
            None => task,
        }
    }
}
