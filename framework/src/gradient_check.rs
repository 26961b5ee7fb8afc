//! Checking a whole model's gradients against finite differences.

use candle_core::{DType, Device, Tensor};

use crate::data::Batch;
use crate::error::catch;
use crate::json::abridged;
use crate::nn::context::Checks;
use crate::nn::internal::autograd::Diagnosis;
use crate::nn::internal::{autograd, context};
use crate::nn::parallel::{ThreadPool, threads};
use crate::nn::{ParamStore, Parameter, Rng};
use crate::optim::{Optimizers, ScheduledOptimizer};
use crate::rollouts::RolloutSlot;
use crate::step::Place;
use crate::tensors::SavedBuffers;
use crate::{Error, LightningModule, Model, Result, Step, console, metrics};

/// Compares the gradients of `training_step` on `batch` with finite differences, and returns an
/// error that names the parameters for which they disagree.
///
/// It builds a model of its own, in f64 if the module and the batch allow that. Where the model
/// computes in f32, only errors above 5% show. It takes two or more forward passes for each parameter
/// tensor. A `detach` or `no_grad` that cuts a part of a gradient is taken to be meant, and only noted.
pub fn check_gradients<M: LightningModule>(config: &M::Config, batch: M::Batch) -> Result<()> {
    let pool = ThreadPool::new(threads()).map_err(Error::other)?;
    let optimizers = M::configure_optimizers(config);
    let verdict = pool.enter(|| check::<M>(config, &optimizers, batch, Checks::Values))?;
    if verdict != AGREED {
        console::info(verdict);
    }
    Ok(())
}

const AGREED: &str = "The gradients agree with finite differences.";

/// How finely a precision can tell.
struct Precision {
    /// Tried in turn: a long step may cross a kink, and a short one drowns in rounding.
    steps: [f64; 4],
    tolerance: f64,
    rounding: f64,
}

const DOUBLE: Precision =
    Precision { steps: [1e-5, 1e-6, 1e-7, 1e-8], tolerance: 1e-4, rounding: 1e-14 };
const SINGLE: Precision =
    Precision { steps: [1e-2, 3e-3, 1e-3, 3e-4], tolerance: 5e-2, rounding: 2e-7 };

/// What came of comparing.
#[derive(Default)]
struct Findings {
    /// The parameters that disagree, each with both slopes.
    disagreeing: Vec<String>,
    /// Why that cannot be put down to a deliberate cut.
    faults: Vec<String>,
    /// A type in the model that is too coarse for finite differences.
    too_coarse: Option<DType>,
}

/// Returns what to tell the user, if nothing is wrong.
pub(crate) fn check<M: LightningModule>(
    config: &M::Config,
    optimizers: &Optimizers,
    mut batch: M::Batch,
    checks: Checks,
) -> Result<String> {
    let originals: Vec<Tensor> =
        batch.tensors_mut().into_iter().map(|tensor| tensor.clone()).collect();
    for tensor in batch.tensors_mut().into_iter().filter(|tensor| tensor.dtype() == DType::F32) {
        *tensor = tensor.to_dtype(DType::F64)?;
    }
    let compare_in = |dtype, batch: &M::Batch| {
        catch(|| context::step(true, || compare::<M>(config, optimizers, batch, dtype, checks)))
    };
    let findings = compare_in(DType::F64, &batch).or_else(|_| {
        for (tensor, original) in batch.tensors_mut().into_iter().zip(originals) {
            *tensor = original;
        }
        compare_in(DType::F32, &batch)
    })?;
    let count = findings.disagreeing.len();
    let parameters = abridged(&findings.disagreeing, ", ");
    if !findings.faults.is_empty() {
        return Err(Error::Training(format!(
            "the gradients of {count} parameters disagree with finite differences: {parameters}. {}",
            findings.faults.join(". ")
        )));
    }
    Ok(match findings.too_coarse {
        Some(dtype) => {
            format!("The model computes in {dtype:?}, which is too coarse to check its gradients.")
        }
        None if count == 0 => AGREED.to_owned(),
        None => format!(
            "A part of the gradient is cut for {count} parameters, as by `detach` or `no_grad`: {parameters}. \
             The others agree with finite differences."
        ),
    })
}

fn compare<M: LightningModule>(
    config: &M::Config,
    optimizers: &Optimizers,
    batch: &M::Batch,
    dtype: DType,
    checks: Checks,
) -> Result<Findings> {
    let model =
        Model::<M>::build(config, ParamStore::new(0).with_dtype(dtype), &Default::default())?;
    let (parameters, mut rng) = (model.store.parameters(), Rng::new(0));
    let mut noise = |like: &Tensor| rng.randn(like.shape(), &Device::Cpu)?.to_dtype(like.dtype());
    // Layers that start at zero would hide whatever is wrong behind them.
    for weights in parameters.iter().map(Parameter::tensor) {
        weights.set(&(weights.detach() + (noise(weights)? * 0.01)?)?)?;
    }
    let buffers = SavedBuffers::copy(&model.store, 0..1)?;
    let schedule = |config| ScheduledOptimizer::new(config, &parameters, batch.size());
    let optimizers = optimizers.0.iter().map(schedule).collect::<Result<Vec<_>>>()?;

    let mut findings = Findings::default();
    let rollout = RolloutSlot::default();
    for (optimizer_idx, optimizer) in optimizers.iter().enumerate() {
        let loss = || {
            buffers.restore()?;
            let mut step =
                Step::new(Place { optimizer_idx, ..Place::default() }, batch.size(), true);
            step.rollout = Some(rollout.clone());
            context::with_rng(Rng::new(0), || {
                let loss = model.training_step(batch, &mut step)?;
                match step.features.take() {
                    Some(features) => model.global_loss(&features, &mut step),
                    None => Ok(loss),
                }
            })
        };
        // Not under `no_grad`, since the step may take gradients of its own.
        let value = || metrics::scalar("the loss", &loss()?);
        check_repeats(value()?, value()?)?;
        let (gradients, diagnosis) = context::with_checks(checks, || -> Result<_> {
            let loss = loss()?;
            autograd::check_forward()?;
            autograd::audit(&loss)?;
            Ok((autograd::backward(&loss)?, autograd::diagnose(&loss)?))
        })?;
        let precision = match diagnosis.narrowest {
            DType::F64 => &DOUBLE,
            DType::F32 => &SINGLE,
            coarse => {
                findings.too_coarse = Some(coarse);
                continue;
            }
        };
        let agreed_so_far = findings.disagreeing.len();
        let mut unreached = Vec::new();
        let trained = parameters
            .iter()
            .enumerate()
            .filter(|(index, parameter)| optimizer.owns(*index) && parameter.is_trainable());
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
                value()
            };
            if let Some(measured) = precision.contradict(claimed, loss_at)? {
                if gradients.get(weights).is_none() {
                    unreached.push(parameter.name());
                }
                findings.disagreeing.push(format!(
                    "{} (slope {claimed:.3e}, measured {measured:.3e})",
                    parameter.name()
                ));
            }
            weights.set(&original)?;
        }
        if findings.disagreeing.len() > agreed_so_far {
            findings.faults.extend(faults(&diagnosis, &unreached));
        }
    }
    Ok(findings)
}

fn check_repeats(first: f64, second: f64) -> Result<()> {
    if first == second || first.is_nan() {
        return Ok(());
    }
    Err(Error::Training(format!(
        "two runs of the step on one batch gave losses of {first} and {second}, so it draws unseeded random \
         numbers or keeps state outside nn::buffer. Tensor::rand, randn and candle-nn's dropout cannot be seeded; \
         use step.rng() and nn::Dropout"
    )))
}

/// The causes of a disagreement that no one intends.
fn faults(diagnosis: &Diagnosis, unreached: &[&str]) -> Vec<String> {
    let mut faults = Vec::new();
    if !unreached.is_empty() {
        faults.push(format!(
            "No gradient at all reaches {}; look for a `detach` or a layer of candle-nn, or freeze them",
            abridged(unreached, ", ")
        ));
    }
    if diagnosis.has_constant_attention {
        faults.push(
            "The attention weights have no gradient; nn replaces candle-nn's softmax_last_dim and rope".to_owned(),
        );
    }
    for op in &diagnosis.wrong_ops {
        faults.push(format!("The backward rule of {op} does not fit its forward pass"));
    }
    faults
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
