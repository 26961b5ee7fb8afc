//! Knowing batches that do not show their content by what a module makes of them.

use candle_core::{DType, Device, Tensor};
use serde_json::Value;

use super::tentative::quietly;
use crate::data::Batch;
use crate::data::loader::Loader;
use crate::error::catch;
use crate::model::Model;
use crate::module::LightningModule;
use crate::nn::internal::context;
use crate::nn::{ParamStore, Parameter, Rng};
use crate::step::{Place, Stage, Step, Steps};
use crate::{Result, json, metrics};

/// A larger model is not built a second time.
const MAX_ELEMENTS: usize = 1 << 27;

/// Builds a throwaway module on the CPU, whose weights depend on the hyperparameters alone: not on the run's seed,
/// device or files, and not on how far it has come.
pub(super) struct StandIn {
    hparams: Value,
    optimizers: usize,
    losses: fn(&Self, &Loader) -> Result<Loader>,
}

impl StandIn {
    pub fn new<M: LightningModule>(hparams: &M::Config, optimizers: usize) -> Result<Self> {
        Ok(Self { hparams: json::to_value(hparams)?, optimizers, losses: Self::losses_under::<M> })
    }

    /// Whether a second model like the one in `store` is affordable.
    pub fn is_affordable(store: &ParamStore) -> bool {
        let variables = store.named_tensors().into_iter().map(|(_, tensor)| tensor.elem_count());
        let constants = store.constants().into_iter().map(|(_, tensor)| tensor.elem_count());
        store.sharder().is_none() && variables.chain(constants).sum::<usize>() <= MAX_ELEMENTS
    }

    /// A loader that gives a new module's training losses, one for each optimizer, in place of each batch.
    pub fn losses_of(&self, loader: &Loader) -> Result<Loader> {
        quietly(|| (self.losses)(self, loader))
    }

    fn losses_under<M: LightningModule>(&self, loader: &Loader) -> Result<Loader> {
        let model = Model::<M>::build(
            &json::from_value(&self.hparams)?,
            ParamStore::new(0),
            &Default::default(),
        )?;
        let mut rng = Rng::new(0);
        // A layer that starts at zero would hide the input.
        for weights in model.store.parameters().iter().map(Parameter::tensor) {
            if metrics::scalar("a sum", &weights.detach().abs()?.sum_all()?)? == 0. {
                let noise = (rng.randn(weights.shape(), &Device::Cpu)? * 0.1)?;
                weights.set(&noise.to_dtype(weights.dtype())?)?;
            }
        }
        let optimizers = 0..self.optimizers.max(1);
        Ok(loader.map_batches(move |batch| {
            let losses = optimizers.clone().map(|index| loss(&*model.module, batch, index));
            Ok(Tensor::stack(&quietly(|| losses.collect::<Result<Vec<_>>>())?, 0)?)
        }))
    }
}

/// Gradients stay on, since the step may take some itself.
fn loss(module: &dyn Steps, batch: &dyn Batch, optimizer_idx: usize) -> Result<Tensor> {
    let place = Place { optimizer_idx, is_compiling: true, ..Place::default() };
    let mut step = Step::new(place, batch.size(), true);
    let forward = || {
        let loss = module.step(Stage::Train, batch, &mut step)?.expect("training gives a loss");
        match step.features.take() {
            Some(features) => module.global_loss(&features, &mut step),
            None => Ok(loss),
        }
    };
    let loss = catch(|| context::with_rng(Rng::new(0), || context::step(true, forward)))?;
    Ok(loss.detach().to_dtype(DType::F32)?.sum_all()?)
}
