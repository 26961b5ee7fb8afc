//! Instance normalisation.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let config = nn::InstanceNormConfig { eps: 0., ..Default::default() };
//! let layer = nn::ParamStore::new(0).build(|vb| nn::instance_norm1d(1, config, vb))?;
//! let x = Tensor::new(&[[[1f32, 3.]]], &Device::Cpu)?;
//! assert_eq!(x.apply_t(&layer, true)?.to_vec3::<f32>()?, [[[-1., 1.]]]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{ModuleT, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::batch_norm::{BatchNorm, BatchNormConfig, batch_norm};
use crate::ops::image::Image;
use crate::ops::instance_norm::{mean_statistics, normalise};
use crate::params::init;

/// The options of an [`InstanceNorm`], with PyTorch's defaults.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InstanceNormConfig {
    /// What is added to the variance.
    pub eps: f64,
    /// Whether it learns a `weight` and a `bias` for each channel.
    pub affine: bool,
    /// Whether it keeps a `running_mean` and a `running_var` as a batch norm does, and goes by those outside training.
    pub track_running_stats: bool,
    /// The share that each batch has in those.
    pub momentum: f64,
}

impl Default for InstanceNormConfig {
    fn default() -> Self {
        Self { eps: 1e-5, affine: false, track_running_stats: false, momentum: 0.1 }
    }
}

/// Normalises each channel of each sample of (batch, channels, ...).
#[derive(Clone, Debug)]
pub struct InstanceNorm {
    axes: usize,
    channels: usize,
    eps: f64,
    weight_and_bias: Option<(Tensor, Tensor)>,
    /// What it is outside training, if it has running statistics.
    running: Option<BatchNorm>,
}

impl InstanceNorm {
    fn new(
        axes: usize,
        channels: usize,
        config: InstanceNormConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let InstanceNormConfig { eps, affine, track_running_stats, momentum } = config;
        if !((0.0..).contains(&eps) && (0.0..=1.0).contains(&momentum)) {
            bail!(
                "instance_norm{axes}d: eps must be at least 0 and momentum within 0..=1, got {eps} and {momentum}"
            )
        }
        let config = BatchNormConfig { eps, affine, momentum, remove_mean: true };
        let running =
            track_running_stats.then(|| batch_norm(channels, config, vb.clone())).transpose()?;
        let weight_and_bias = match &running {
            Some(norm) => {
                norm.weight_and_bias().map(|(weight, bias)| (weight.clone(), bias.clone()))
            }
            None => affine.then(|| init::gain_and_shift(&vb, channels)).transpose()?,
        };
        Ok(Self { axes, channels, eps, weight_and_bias, running })
    }

    /// The learned scale and shift, if the layer has them.
    pub fn weight_and_bias(&self) -> Option<(&Tensor, &Tensor)> {
        self.weight_and_bias.as_ref().map(|(weight, bias)| (weight, bias))
    }

    /// The running mean and unbiased variance of each channel, if the layer tracks them.
    pub fn running_mean_and_var(&self) -> Option<(&Tensor, &Tensor)> {
        self.running.as_ref().map(|norm| (norm.running_mean(), norm.running_var()))
    }

    pub(crate) fn apply(&self, x: Image, train: bool) -> Result<Image> {
        let (Self { axes, channels, .. }, dims) = (self, x.dims());
        if dims.len() != axes + 2 || dims[1] != *channels {
            bail!(
                "instance_norm{axes}d: input {dims:?} is not (batch, channels) and {axes} more dimensions, with \
                 {channels} channels"
            )
        }
        let Some(running) = &self.running else {
            return normalise(x, self.weight_and_bias(), self.eps);
        };
        // An empty batch has no statistics to track.
        if !running.starts_training(train && dims[0] > 0) {
            return running.apply(x, false, false, None);
        }
        let y = normalise(x.clone(), self.weight_and_bias(), self.eps)?;
        running.track(|| mean_statistics(&x))?;
        Ok(y)
    }
}

impl ModuleT for InstanceNorm {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        self.apply(x.into(), train)?.into_channels_first()
    }
}

/// An instance norm of (batch, channels, length).
pub fn instance_norm1d(
    channels: usize,
    config: InstanceNormConfig,
    vb: VarBuilder,
) -> Result<InstanceNorm> {
    InstanceNorm::new(1, channels, config, vb)
}

/// An instance norm of (batch, channels, height, width).
pub fn instance_norm2d(
    channels: usize,
    config: InstanceNormConfig,
    vb: VarBuilder,
) -> Result<InstanceNorm> {
    InstanceNorm::new(2, channels, config, vb)
}

/// An instance norm of (batch, channels, depth, height, width).
pub fn instance_norm3d(
    channels: usize,
    config: InstanceNormConfig,
    vb: VarBuilder,
) -> Result<InstanceNorm> {
    InstanceNorm::new(3, channels, config, vb)
}
