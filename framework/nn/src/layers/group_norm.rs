//! Group normalisation.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let layer = nn::ParamStore::new(0).build(|vb| nn::group_norm(1, 2, 0., vb))?;
//! let x = Tensor::new(&[[[1f32], [3.]]], &Device::Cpu)?;
//! assert_eq!(x.apply(&layer)?.to_vec3::<f32>()?, [[[-1.], [1.]]]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;

use crate::ops::channel_norm::OverGroups;
use crate::ops::driver::check_vector;
use crate::ops::image::{Image, image_modules};
use crate::params::init;

/// Normalises groups of channels within each sample of (batch, channels, ...), then scales and
/// shifts each channel.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    weight: Tensor,
    bias: Tensor,
    groups: OverGroups,
}

impl GroupNorm {
    /// A layer with the given scale and shift.
    pub fn new(
        weight: Tensor,
        bias: Tensor,
        num_channels: usize,
        num_groups: usize,
        eps: f64,
    ) -> Result<Self> {
        if num_channels == 0 || !num_channels.is_multiple_of(num_groups) {
            bail!("group_norm: {num_channels} channels do not divide into {num_groups} groups")
        }
        let groups = OverGroups { channels: num_channels, size: num_channels / num_groups, eps };
        Ok(Self { weight, bias, groups })
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        let dims = x.dims();
        let channels = self.groups.channels;
        if dims.get(1) != Some(&channels) || dims[1..].contains(&0) {
            bail!(
                "group_norm: input {dims:?} is not (batch, channels, ...) for a weight of [{channels}]"
            )
        }
        check_vector("group_norm", "weight", Some(&self.weight), channels, &dims)?;
        check_vector("group_norm", "bias", Some(&self.bias), channels, &dims)?;
        x.run("group_norm", self.groups, [&self.weight, &self.bias])
    }
}

image_modules!(GroupNorm);

/// A group norm.
pub fn group_norm(
    num_groups: usize,
    num_channels: usize,
    eps: f64,
    vb: VarBuilder,
) -> Result<GroupNorm> {
    let (weight, bias) = init::gain_and_shift(&vb, num_channels)?;
    GroupNorm::new(weight, bias, num_channels, num_groups, eps)
}
