//! A weight that is divided by its largest singular value.

use candle_core::{Device, ModuleT, Result, Tensor, Var, bail};
use candle_nn::VarBuilder;

use super::{HasWeight, PREFIX, build_renamed};
use crate::ops::weight_norm::{SingularVectors, as_matrix};
use crate::params::{BufferKind, Request, get_starting_from, snapshot};
use crate::runtime::context::{BatchStatistic, Context};
use crate::runtime::{Rng, precision};

const NAME: &str = "spectral_norm";

/// Those of the power iteration that a new layer starts with, as in PyTorch.
const FIRST_STEPS: usize = 15;

/// The options of a [`SpectralNorm`], with PyTorch's defaults.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SpectralNormConfig {
    /// The steps of the power iteration in each update.
    pub n_power_iterations: usize,
    /// The least norm that a vector is divided by.
    pub eps: f64,
}

impl Default for SpectralNormConfig {
    fn default() -> Self {
        Self { n_power_iterations: 1, eps: 1e-12 }
    }
}

/// A layer whose weight, as a matrix with a row for each output, has a largest singular value of about 1.
///
/// Training refines the singular vectors, the buffers `_u` and `_v`. Under a Trainer they move once in each optimizer's
/// turn of an update, since they depend on the weight alone: all calls of that turn have the same weight, however its
/// micro batches are spread. Elsewhere they move with each call, as in PyTorch.
#[derive(Clone, Debug)]
pub struct SpectralNorm<L> {
    layer: L,
    weight: Estimated,
}

impl<L: HasWeight> SpectralNorm<L> {
    /// The plain layer with the present weight, whose gradient reaches the parameter. It counts as a call.
    pub fn layer(&self, train: bool) -> Result<L> {
        self.layer.with_weight(self.weight.normalised(train)?)
    }
}

impl<L: HasWeight> ModuleT for SpectralNorm<L> {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.layer(train)?.forward(x)
    }
}

/// The layer that `build` makes, with its weight divided by its spectral norm.
pub fn spectral_norm<L: HasWeight>(
    config: SpectralNormConfig,
    vb: VarBuilder,
    build: impl FnOnce(VarBuilder) -> Result<L>,
) -> Result<SpectralNorm<L>> {
    let (layer, original) = build_renamed(NAME, "original", &vb, build)?;
    let weight = Estimated::new(original, layer.output_axis(), config, &vb.pp(PREFIX).pp(0))?;
    Ok(SpectralNorm { layer, weight })
}

/// A weight, and the estimates of its first singular vectors.
#[derive(Clone, Debug)]
struct Estimated {
    original: Tensor,
    dim: usize,
    left: Var,
    right: Var,
    config: SpectralNormConfig,
}

/// Takes a number of `steps` of the power iteration, and at least one.
fn iterate(matrix: &Tensor, right: &Tensor, steps: usize, eps: f64) -> Result<SingularVectors> {
    let first = SingularVectors::refined(matrix, right, eps)?;
    (1..steps).try_fold(first, |last, _| SingularVectors::refined(matrix, &last.right, eps))
}

impl Estimated {
    fn new(
        original: Tensor,
        dim: usize,
        config: SpectralNormConfig,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let SpectralNormConfig { n_power_iterations, eps } = config;
        if n_power_iterations == 0 || !(0.0..).contains(&eps) {
            bail!(
                "{NAME}: n_power_iterations must be at least 1 and eps at least 0, got {n_power_iterations} and {eps}"
            )
        }
        let SingularVectors { left, right } = precision::full(|| {
            let matrix = as_matrix(NAME, &original, dim)?;
            // The seed has its effect through the weight.
            let noise =
                Rng::keyed(0, &vb.prefix(), [0, 0]).randn((1, matrix.dim(1)?), &Device::Cpu)?;
            let noise = noise.to_dtype(matrix.dtype())?.to_device(matrix.device())?;
            iterate(&matrix, &noise, FIRST_STEPS, eps)
        })?;
        let buffer = |name, start: Tensor| {
            let get = || get_starting_from(&vb.to_dtype(start.dtype()), name, start.squeeze(0)?);
            Var::from_tensor(&Request::Buffer(BufferKind::Statistic).make(get)?)
        };
        Ok(Self { original, dim, left: buffer("_u", left)?, right: buffer("_v", right)?, config })
    }

    fn normalised(&self, train: bool) -> Result<Tensor> {
        precision::full(|| {
            let matrix = as_matrix(NAME, &self.original, self.dim)?;
            self.vectors(&matrix, train)?.normalise(&self.original, &matrix)
        })
    }

    /// Those that this call goes by.
    fn vectors(&self, matrix: &Tensor, train: bool) -> Result<SingularVectors> {
        let step = Context::read(|context| context.step.clone());
        let right = snapshot(&self.right)?.unsqueeze(0)?;
        // Without a log, the first run of a recomputed block has left its vectors in the buffers.
        if !train || (step.is_recomputing && step.statistics.is_none()) {
            return Ok(SingularVectors { left: snapshot(&self.left)?.unsqueeze(0)?, right });
        }
        let found = iterate(matrix, &right, self.config.n_power_iterations, self.config.eps)?;
        for (buffer, row) in [(&self.left, &found.left), (&self.right, &found.right)] {
            let batch = row.squeeze(0)?;
            match &step.statistics {
                None => buffer.set(&batch)?,
                Some(logger) if step.is_training_step && !step.is_recomputing => {
                    let statistic = BatchStatistic { running: buffer.clone(), batch, momentum: 1. };
                    logger.log.lock().deferred.push(statistic);
                }
                Some(_) => {}
            }
        }
        Ok(found)
    }
}
