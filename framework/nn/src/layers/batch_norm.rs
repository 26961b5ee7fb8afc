//! Batch normalisation.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let layer = nn::ParamStore::new(0).build(|vb| nn::batch_norm(1, 1e-5, vb))?;
//! Tensor::new(&[[5f32], [15.]], &Device::Cpu)?.apply_t(&layer, true)?;
//! assert_eq!(layer.running_mean().to_vec1::<f32>()?, [1.]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{ModuleT, Result, Tensor, Var, bail};
use candle_nn::VarBuilder;

use crate::backend::widened;
use crate::ops::channel_norm::{OverBatch, blend};
use crate::ops::driver::check_vector;
use crate::ops::image::Image;
use crate::ops::max_pool::MaxPool2d;
use crate::params::{BufferKind, buffer_of_kind, init};
use crate::runtime::context::{BatchStatistic, Context, StatisticsLogger, StepSettings, Tracking};

pub use candle_nn::BatchNormConfig;

/// Normalises each channel of (batch, channels, ...): over the batch in training, and by the
/// running statistics otherwise.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    running_mean: Var,
    running_var: Var,
    weight_and_bias: Option<(Tensor, Tensor)>,
    config: BatchNormConfig,
}

impl BatchNorm {
    /// A layer with a weight and a bias, and a momentum of 0.1.
    pub fn new(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
    ) -> Result<Self> {
        Self::new_with_momentum(num_features, running_mean, running_var, weight, bias, eps, 0.1)
    }

    /// A layer without a weight and a bias, and a momentum of 0.1.
    pub fn new_no_bias(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
    ) -> Result<Self> {
        Self::new_no_bias_with_momentum(num_features, running_mean, running_var, eps, 0.1)
    }

    /// [`Self::new`] with the share that each batch has in the running statistics.
    pub fn new_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        let config = BatchNormConfig { eps, momentum, ..Default::default() };
        Self::checked(num_features, [&running_mean, &running_var], Some((weight, bias)), config)
    }

    /// [`Self::new_no_bias`] with the share that each batch has in the running statistics.
    pub fn new_no_bias_with_momentum(
        num_features: usize,
        running_mean: Tensor,
        running_var: Tensor,
        eps: f64,
        momentum: f64,
    ) -> Result<Self> {
        let config = BatchNormConfig { eps, momentum, ..Default::default() };
        Self::checked(num_features, [&running_mean, &running_var], None, config)
    }

    fn checked(
        channels: usize,
        [mean, var]: [&Tensor; 2],
        weight_and_bias: Option<(Tensor, Tensor)>,
        config: BatchNormConfig,
    ) -> Result<Self> {
        let BatchNormConfig { eps, momentum, .. } = config;
        if !((0.0..).contains(&eps) && (0.0..=1.0).contains(&momentum)) {
            bail!(
                "batch_norm: eps must be at least 0 and momentum within 0..=1, got {eps} and {momentum}"
            )
        }
        let (weight, bias) = weight_and_bias.as_ref().map(|(weight, bias)| (weight, bias)).unzip();
        let names = ["running_mean", "running_var", "weight", "bias"];
        for (name, vector) in names.into_iter().zip([Some(mean), Some(var), weight, bias]) {
            check_vector("batch_norm", name, vector, channels, &[channels])?;
        }
        let running_mean = Var::from_tensor(mean)?;
        let running_var = Var::from_tensor(var)?;
        Ok(Self { running_mean, running_var, weight_and_bias, config })
    }

    /// The running mean of each channel.
    pub fn running_mean(&self) -> &Tensor {
        &self.running_mean
    }

    /// The running unbiased variance of each channel.
    pub fn running_var(&self) -> &Tensor {
        &self.running_var
    }

    /// What is added to the variance.
    pub fn eps(&self) -> f64 {
        self.config.eps
    }

    /// The share that each batch has in the running statistics.
    pub fn momentum(&self) -> f64 {
        self.config.momentum
    }

    /// The learned scale and shift, if the layer has them.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.weight_and_bias.as_ref().map(|(weight, bias)| (weight, bias))
    }

    /// Normalises over the batch, and updates the running statistics.
    pub fn forward_train(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_t(x, true)
    }

    /// Whether a call that asks to `train` does, which the model is then told of. Its group may say otherwise.
    pub(super) fn starts_training(&self, train: bool) -> bool {
        let model = Context::read(|context| context.step.frozen.clone());
        let Some((model, (weight, _))) = model.zip(self.weight_and_bias()) else { return train };
        let train = train && !model.keeps_statistics(weight.id());
        if train {
            model.note_tracking(weight.id());
        }
        train
    }

    /// `None` in a recomputed block, whose batch the running statistics have seen before.
    fn momentum_in(&self, step: &StepSettings) -> Option<f64> {
        (!step.is_recomputing).then(|| step.norm_momentum.unwrap_or(self.config.momentum))
    }

    /// Has the running statistics take in the mean and the variance that another layer gets from `measure`.
    pub(super) fn track(&self, measure: impl FnOnce() -> Result<[Tensor; 2]>) -> Result<()> {
        let step = Context::read(|context| context.step.clone());
        let Some(momentum) = self.momentum_in(&step) else { return Ok(()) };
        let logger = step.statistics.as_deref();
        if let Some(logger) = logger {
            logger.log.lock().tracked.push(self.running_var.id());
        }
        for (running, batch) in [&self.running_mean, &self.running_var].into_iter().zip(measure()?)
        {
            match logger.filter(|logger| logger.tracking == Tracking::Deferred) {
                Some(logger) => {
                    let statistic = BatchStatistic { running: running.clone(), batch, momentum };
                    logger.log.lock().deferred.push(statistic);
                }
                None => blend(running, &batch, momentum, 1.)?,
            }
        }
        Ok(())
    }

    /// This layer, then a ReLU and a pooling if given, as one op.
    pub(crate) fn apply(
        &self,
        x: Image,
        train: bool,
        relu: bool,
        pool: Option<&MaxPool2d>,
    ) -> Result<Image> {
        let dims = x.dims();
        let channels = self.running_mean.elem_count();
        if dims.get(1) != Some(&channels) || channels == 0 {
            bail!(
                "batch_norm: input {dims:?} is not (batch, channels, ...) for statistics of [{channels}]"
            )
        }
        let count = x.tensor().elem_count() / channels;
        // An empty batch has no statistics to go by or to track.
        let train = self.starts_training(train && count > 0);
        if train && count < 2 {
            bail!(
                "batch_norm: input {dims:?} has too few values per channel for a variance; \
                 use a larger batch, or drop a short last one"
            )
        }
        let step = Context::read(|context| context.step.clone());
        let BatchNormConfig { eps, remove_mean, .. } = self.config;
        let norm = OverBatch {
            running_mean: self.running_mean.clone(),
            running_var: self.running_var.clone(),
            train,
            momentum: self.momentum_in(&step).filter(|_| train),
            eps,
            remove_mean,
            count,
            relu,
            pool: pool.map(|pool| pool.plan(&dims)).transpose()?,
        };
        let run = |norm| {
            x.run("batch_norm", norm, self.weight_and_bias().into_iter().flat_map(<[_; 2]>::from))
        };
        match &step.statistics {
            Some(logger) => run_logged(norm, logger, run),
            None => run(norm),
        }
    }
}

/// Has `run` apply the `norm`, and tells the `logger` what that does with the running statistics.
fn run_logged(
    mut norm: OverBatch,
    logger: &StatisticsLogger,
    run: impl FnOnce(OverBatch) -> Result<Image>,
) -> Result<Image> {
    if !norm.train {
        logger.log.lock().read.push(norm.running_var.id());
    }
    let Some(momentum) = norm.momentum else { return run(norm) };
    logger.log.lock().tracked.push(norm.running_var.id());
    if logger.tracking == Tracking::AtOnce {
        return run(norm);
    }
    // At a momentum of 1, every form of the op leaves just the batch's statistics in blank ones.
    norm.momentum = Some(1.);
    let defer = |place: &mut Var| {
        let running =
            std::mem::replace(place, Var::zeros(place.shape(), place.dtype(), place.device())?);
        Ok::<_, candle_core::Error>(BatchStatistic { running, batch: place.detach(), momentum })
    };
    let mean = norm.remove_mean.then(|| defer(&mut norm.running_mean)).transpose()?;
    let variance = defer(&mut norm.running_var)?;
    let y = run(norm)?;
    logger.log.lock().deferred.extend(mean.into_iter().chain([variance]));
    Ok(y)
}

impl ModuleT for BatchNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.apply(x.into(), train, false, None)?.into_channels_first()
    }
}

/// A batch norm whose running statistics are [buffers](crate::buffer), in at least f32.
pub fn batch_norm<C: Into<BatchNormConfig>>(
    num_features: usize,
    config: C,
    vb: VarBuilder,
) -> Result<BatchNorm> {
    let config = config.into();
    let wide = vb.to_dtype(widened(vb.dtype()));
    let statistic =
        |name, init| buffer_of_kind(BufferKind::Statistic, &wide, num_features, name, init);
    let mean = statistic("running_mean", init::ZERO)?;
    let var = statistic("running_var", init::ONE)?;
    let affine = config.affine.then(|| init::gain_and_shift(&vb, num_features)).transpose()?;
    BatchNorm::checked(num_features, [&mean, &var], affine, config)
}
