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

mod op;

use candle_core::{ModuleT, Result, Tensor, Var, bail};
pub use candle_nn::BatchNormConfig;
use candle_nn::VarBuilder;

pub(crate) use self::op::give_norm_gradients;
use crate::context::{self, BatchStatistic, Scope, Tracking};
use crate::image::Image;
use crate::init;
use crate::op::{check_vector, widened};
use crate::params::{BufferKind, buffer_of_kind};
use crate::pool::MaxPool2d;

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
        for (name, vector) in [
            ("running_mean", Some(mean)),
            ("running_var", Some(var)),
            ("weight", weight),
            ("bias", bias),
        ] {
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
        let train = train && count > 0 && !self.keeps_statistics();
        if train && count < 2 {
            bail!(
                "batch_norm: input {dims:?} has too few values per channel for a variance; \
                 use a larger batch, or drop a short last one"
            )
        }
        if let Some((weight, _)) = self.weight_and_bias().filter(|_| train) {
            Scope::read(|scope| {
                scope.frozen.iter().for_each(|model| model.note_tracking(weight.id()))
            });
        }
        let pool = pool.map(|pool| pool.plan(&dims)).transpose()?;
        let run = |layer: &Self| {
            let norm = op::Norm { layer, train, count, relu, pool };
            x.run("batch_norm", &norm, self.weight_and_bias().into_iter().flat_map(<[_; 2]>::from))
        };
        self.with_logged_statistics(train, run)
    }

    /// Has `run` apply this layer, and tells any [logger](context::logging_statistics) what that does.
    fn with_logged_statistics(
        &self,
        train: bool,
        run: impl FnOnce(&Self) -> Result<Image>,
    ) -> Result<Image> {
        let Some(logger) = Scope::read(|scope| scope.statistics.clone()) else { return run(self) };
        if !train {
            logger.log.lock().read.push(self.running_var.id());
            return run(self);
        }
        let Some(momentum) = self.momentum_to_track() else { return run(self) };
        logger.log.lock().tracked.push(self.running_var.id());
        if logger.tracking == Tracking::AtOnce {
            return run(self);
        }
        // At a momentum of 1, every form of the op leaves just the batch's statistics in the stand-ins.
        let blank = |like: &Var| Var::zeros(like.shape(), like.dtype(), like.device());
        let stand_in = Self {
            running_mean: blank(&self.running_mean)?,
            running_var: blank(&self.running_var)?,
            ..self.clone()
        };
        let y = context::with_batch_norm_momentum(1., || run(&stand_in))?;
        let mean = self.config.remove_mean.then_some((&self.running_mean, &stand_in.running_mean));
        for (running, batch) in mean.into_iter().chain([(&self.running_var, &stand_in.running_var)])
        {
            let statistic =
                BatchStatistic { running: running.clone(), batch: batch.detach(), momentum };
            logger.log.lock().deferred.push(statistic);
        }
        Ok(y)
    }

    fn keeps_statistics(&self) -> bool {
        let Some((weight, _)) = self.weight_and_bias() else { return false };
        Scope::read(|scope| {
            scope.frozen.as_ref().is_some_and(|frozen| frozen.keeps_statistics(weight.id()))
        })
    }

    /// The share of this batch in the running statistics, unless they have seen it before.
    fn momentum_to_track(&self) -> Option<f64> {
        let momentum = Scope::read(|scope| scope.norm_momentum);
        (!crate::block::is_recomputing()).then(|| momentum.unwrap_or(self.config.momentum))
    }

    /// Moves the running statistics towards a batch's mean and biased variance over `count` values.
    fn track(&self, mean: &Tensor, variance: &Tensor, count: usize) -> Result<()> {
        let Some(momentum) = self.momentum_to_track() else { return Ok(()) };
        let blend = |running: &Var, batch: &Tensor, factor: f64| {
            let kept = (running.detach().to_dtype(batch.dtype())? * (1. - momentum))?;
            running
                .set(&(kept + (batch.detach() * (momentum * factor))?)?.to_dtype(running.dtype())?)
        };
        if self.config.remove_mean {
            blend(&self.running_mean, mean, 1.)?;
        }
        blend(&self.running_var, variance, count as f64 / (count - 1) as f64)
    }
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
