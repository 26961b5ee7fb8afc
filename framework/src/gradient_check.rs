//! Checking a whole model's gradients against finite differences.

use candle_core::{DType, Device, Tensor};

use crate::data::Batch;
use crate::error::catch;
use crate::json::abridged;
use crate::nn::parallel::{ThreadPool, threads};
use crate::nn::{ParamStore, Parameter, Rng, context};
use crate::optim::Optimizers;
use crate::optim::updater::Updater;
use crate::step::Place;
use crate::{Error, LightningModule, Model, Result, Step, metrics};

/// Compares the gradients of `training_step` on `batch` with finite differences, and returns an
/// error that names the parameters for which they disagree.
///
/// It builds a model of its own, in f64 if the module and the batch allow that, and otherwise in
/// f32, where only errors above 5% show. It takes two or more forward passes for each parameter
/// tensor. A gradient that is cut on purpose, with `detach`, is reported too.
pub fn check_gradients<M: LightningModule>(config: &M::Config, batch: M::Batch) -> Result<()> {
    let pool = ThreadPool::new(threads()).map_err(Error::other)?;
    pool.enter(|| check::<M>(config, &M::configure_optimizers(config), batch))
}

/// How finely a precision can tell.
struct Precision {
    dtype: DType,
    /// Tried in turn: a long step may cross a kink, and a short one drowns in rounding.
    steps: [f64; 4],
    tolerance: f64,
    rounding: f64,
}

const DOUBLE: Precision = Precision {
    dtype: DType::F64,
    steps: [1e-5, 1e-6, 1e-7, 1e-8],
    tolerance: 1e-4,
    rounding: 1e-14,
};
const SINGLE: Precision = Precision {
    dtype: DType::F32,
    steps: [1e-2, 3e-3, 1e-3, 3e-4],
    tolerance: 5e-2,
    rounding: 2e-7,
};

pub(crate) fn check<M: LightningModule>(
    config: &M::Config,
    optimizers: &Optimizers,
    mut batch: M::Batch,
) -> Result<()> {
    let originals: Vec<Tensor> =
        batch.tensors_mut().into_iter().map(|tensor| tensor.clone()).collect();
    for tensor in batch.tensors_mut().into_iter().filter(|tensor| tensor.dtype() == DType::F32) {
        *tensor = tensor.to_dtype(DType::F64)?;
    }
    let wrong =
        catch(|| disagreements::<M>(config, optimizers, &batch, &DOUBLE)).or_else(|_| {
            batch
                .tensors_mut()
                .into_iter()
                .zip(originals)
                .for_each(|(tensor, original)| *tensor = original);
            catch(|| disagreements::<M>(config, optimizers, &batch, &SINGLE))
        })?;
    if wrong.is_empty() {
        return Ok(());
    }
    Err(Error::Training(format!(
        "the gradients of {} parameters disagree with finite differences: {}. Look between the last of them and the \
         loss for a `detach`, a layer of candle-nn, or a Tensor method such as max_pool2d that nn::ops replaces",
        wrong.len(),
        abridged(&wrong, ", ")
    )))
}

fn disagreements<M: LightningModule>(
    config: &M::Config,
    optimizers: &Optimizers,
    batch: &M::Batch,
    precision: &Precision,
) -> Result<Vec<String>> {
    let model = Model::<M>::build(config, ParamStore::new(0).with_dtype(precision.dtype))?;
    let (parameters, mut rng) = (model.store.parameters(), Rng::new(0));
    let mut noise = |like: &Tensor| rng.randn(like.shape(), &Device::Cpu)?.to_dtype(like.dtype());
    // Layers that start at zero would hide whatever is wrong behind them.
    for weights in parameters.iter().map(Parameter::tensor) {
        weights.set(&(weights.detach() + (noise(weights)? * 0.01)?)?)?;
    }
    let buffers =
        model.store.buffers(0).into_iter().map(|(_, buffer)| Ok((buffer.detach().copy()?, buffer)));
    let buffers = buffers.collect::<Result<Vec<_>>>()?;
    let updaters = optimizers
        .0
        .iter()
        .map(|config| Updater::new(config, &parameters, Default::default()))
        .collect::<Result<Vec<_>>>()?;

    let mut wrong = Vec::new();
    for (optimizer_idx, updater) in updaters.iter().enumerate() {
        let loss = || {
            buffers.iter().try_for_each(|(initial, buffer)| buffer.set(initial))?;
            let mut step =
                Step::new(Place { optimizer_idx, ..Place::default() }, batch.size(), true);
            context::with_rng(Rng::new(0), || model.training_step(batch, &mut step))
        };
        let gradients = loss()?.backward()?;
        let trained = parameters
            .iter()
            .enumerate()
            .filter(|(index, parameter)| updater.owns(*index) && parameter.is_trainable());
        for (_, parameter) in trained {
            let weights = parameter.tensor();
            let gradient = gradients
                .get(weights)
                .map_or_else(|| weights.zeros_like(), |gradient| Ok(gradient.detach()))?;
            // Along the gradient the slope is large; the noise finds what the gradient lacks.
            let direction = (unit(&gradient)? + (unit(&noise(weights)?)? * 0.5)?)?;
            let (claimed, original) = (dot(&gradient, &direction)?, weights.detach().copy()?);
            let loss_at = |distance: f64| {
                weights.set(&(&original + (&direction * distance)?)?)?;
                metrics::scalar("the loss", &context::no_grad(loss)?)
            };
            if let Some(measured) = precision.contradict(claimed, loss_at)? {
                wrong.push(format!(
                    "{} (slope {claimed:.3e}, measured {measured:.3e})",
                    parameter.name()
                ));
            }
            weights.set(&original)?;
        }
    }
    Ok(wrong)
}

impl Precision {
    /// The slope that was measured, unless one of the steps confirms the `claimed` one.
    fn contradict(
        &self,
        claimed: f64,
        loss_at: impl Fn(f64) -> Result<f64>,
    ) -> Result<Option<f64>> {
        let mut first = None;
        for step in self.steps {
            let (ahead, behind) = (loss_at(step)?, loss_at(-step)?);
            let (measured, noise) =
                ((ahead - behind) / (2. * step), self.rounding * ahead.abs().max(1.) / step);
            if (measured - claimed).abs()
                <= self.tolerance * measured.abs().max(claimed.abs()) + noise
            {
                return Ok(None);
            }
            first.get_or_insert(measured);
        }
        Ok(first)
    }
}

fn dot(a: &Tensor, b: &Tensor) -> Result<f64> {
    metrics::scalar("a sum", &(a.to_dtype(DType::F64)? * b.to_dtype(DType::F64)?)?.sum_all()?)
}

fn unit(vector: &Tensor) -> Result<Tensor> {
    Ok((vector / dot(vector, vector)?.sqrt().max(1e-30))?)
}
