//! Convolutions in one to three dimensions, and their transposes.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let layer = nn::ParamStore::new(0).build(|vb| nn::conv2d(3, 8, 3, Default::default(), vb))?;
//! let x = Tensor::ones((2, 3, 10, 10), DType::F32, &Device::Cpu)?;
//! assert_eq!(x.apply(&layer)?.dims(), [2, 8, 8, 8]);
//!
//! let config = nn::ConvConfig::new().padding((0, 3)).stride((2, 1));
//! let wide = nn::ParamStore::new(0).build(|vb| nn::conv2d_per_axis(3, 8, (1, 7), config, vb))?;
//! assert_eq!(x.apply(&wide)?.dims(), [2, 8, 5, 10]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::batch_norm::BatchNorm;
use super::parametrizations::HasWeight;
use crate::ops::PerAxis;
use crate::ops::convolution::Settings;
use crate::ops::image::Image;
use crate::params::init;

pub use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};

pub use crate::ops::{ConvConfig, ConvTransposeConfig};

/// A convolution, or a transposed one, whose kind follows from its config `C`.
#[derive(Clone, Debug)]
pub struct Conv<C> {
    weight: Tensor,
    bias: Option<Tensor>,
    config: C,
    settings: Settings,
}

impl<C> Conv<C> {
    /// Padding, stride and the like.
    pub fn config(&self) -> &C {
        &self.config
    }

    /// The filters.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    pub(crate) fn apply(&self, x: Image) -> Result<Image> {
        self.settings.apply(x, &self.weight, self.bias())
    }
}

impl<C> Module for Conv<C> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.apply(x.into())?.into_channels_first()
    }
}

impl<C: Clone> HasWeight for Conv<C> {
    fn with_weight(&self, weight: Tensor) -> Result<Self> {
        Ok(Self { weight, ..self.clone() })
    }

    fn output_axis(&self) -> usize {
        self.settings.is_transposed().into()
    }
}

/// Defines a layer over some spatial `axes` and its two constructors, given how its config makes [`Settings`].
macro_rules! convolution {
    (
        $(#[$doc:meta])* $layer:ident($config:ty, axes = $axes:literal),
        $new:ident, $new_no_bias:ident, $settings:expr
    ) => {
        $(#[$doc])*
        pub type $layer = Conv<$config>;

        impl $layer {
            /// A layer with the given weight and bias.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                Self { weight, bias, config, settings: $settings(&config) }
            }
        }

        #[doc = concat!("A [`", stringify!($layer), "`] with a bias.")]
        pub fn $new(
            in_channels: usize,
            out_channels: usize,
            kernel_size: impl PerAxis<$axes>,
            config: $config,
            vb: VarBuilder,
        ) -> Result<$layer> {
            let dims = $settings(&config).weight_dims(in_channels, out_channels, &kernel_size.per_axis())?;
            let (weight, bias) = init::weight_and_bias(&vb, &dims, Some(out_channels))?;
            Ok($layer::new(weight, bias, config))
        }

        #[doc = concat!("A [`", stringify!($layer), "`] without a bias.")]
        pub fn $new_no_bias(
            in_channels: usize,
            out_channels: usize,
            kernel_size: impl PerAxis<$axes>,
            config: $config,
            vb: VarBuilder,
        ) -> Result<$layer> {
            let dims = $settings(&config).weight_dims(in_channels, out_channels, &kernel_size.per_axis())?;
            Ok($layer::new(init::weight_and_bias(&vb, &dims, None)?.0, None, config))
        }
    };
}

fn of_conv1d(config: &Conv1dConfig) -> Settings {
    Settings::uniform(1, [config.padding, config.stride, config.dilation], config.groups)
}

fn of_conv2d(config: &Conv2dConfig) -> Settings {
    Settings::uniform(2, [config.padding, config.stride, config.dilation], config.groups)
}

fn of_transpose1d(config: &ConvTranspose1dConfig) -> Settings {
    Settings::uniform(1, [config.padding, config.stride, config.dilation], config.groups)
        .transposed(&[config.output_padding])
}

fn of_transpose2d(config: &ConvTranspose2dConfig) -> Settings {
    Settings::uniform(2, [config.padding, config.stride, config.dilation], 1)
        .transposed(&[config.output_padding])
}

convolution! {
    /// Convolves (batch, in, length) with a weight of (out, in / groups, size).
    Conv1d(Conv1dConfig, axes = 1), conv1d, conv1d_no_bias, of_conv1d
}

convolution! {
    /// Convolves (batch, in, height, width) with a weight of (out, in / groups, rows, columns).
    Conv2d(Conv2dConfig, axes = 2), conv2d, conv2d_no_bias, of_conv2d
}

convolution! {
    /// [`Conv2d`] with a stride, a padding and a dilation for each axis.
    Conv2dPerAxis(ConvConfig<2>, axes = 2),
    conv2d_per_axis, conv2d_per_axis_no_bias, ConvConfig::settings
}

convolution! {
    /// Convolves (batch, in, depth, height, width) with a weight of (out, in / groups, planes, rows, columns).
    Conv3d(ConvConfig<3>, axes = 3), conv3d, conv3d_no_bias, ConvConfig::settings
}

convolution! {
    /// The transpose of [`Conv1d`], with a weight of (in, out / groups, size).
    ConvTranspose1d(ConvTranspose1dConfig, axes = 1),
    conv_transpose1d, conv_transpose1d_no_bias, of_transpose1d
}

convolution! {
    /// The transpose of [`Conv2d`], with a weight of (in, out, rows, columns).
    ConvTranspose2d(ConvTranspose2dConfig, axes = 2),
    conv_transpose2d, conv_transpose2d_no_bias, of_transpose2d
}

convolution! {
    /// The transpose of [`Conv2dPerAxis`], with a weight of (in, out / groups, rows, columns).
    ConvTranspose2dPerAxis(ConvTransposeConfig<2>, axes = 2),
    conv_transpose2d_per_axis, conv_transpose2d_per_axis_no_bias, ConvTransposeConfig::settings
}

convolution! {
    /// The transpose of [`Conv3d`], with a weight of (in, out / groups, planes, rows, columns).
    ConvTranspose3d(ConvTransposeConfig<3>, axes = 3),
    conv_transpose3d, conv_transpose3d_no_bias, ConvTransposeConfig::settings
}

impl Conv2d {
    /// One convolution that equals this one followed by `norm` in evaluation mode.
    pub fn absorb_bn(&self, norm: &BatchNorm) -> Result<Self> {
        let Some((gain, shift)) = norm.weight_and_bias() else {
            bail!("absorb_bn: the batch norm has no weight and bias")
        };
        let scale = gain.div(&(norm.running_var().detach() + norm.eps())?.sqrt()?)?;
        let centred = match &self.bias {
            Some(bias) => bias.sub(&norm.running_mean().detach())?,
            None => norm.running_mean().detach().neg()?,
        };
        let weight = self.weight.broadcast_mul(&scale.reshape(((), 1, 1, 1))?)?;
        Ok(Self::new(weight, Some(centred.mul(&scale)?.add(shift)?), self.config))
    }
}
