//! Convolutions in one and two dimensions, and their transposes.
//!
//! ```
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let layer = nn::ParamStore::new(0).build(|vb| nn::conv2d(3, 8, 3, Default::default(), vb))?;
//! let x = Tensor::ones((2, 3, 10, 10), DType::F32, &Device::Cpu)?;
//! assert_eq!(x.apply(&layer)?.dims(), [2, 8, 8, 8]);
//! # Ok::<(), Error>(())
//! ```

use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;

use super::batch_norm::BatchNorm;
use crate::ops::convolution::Settings;
use crate::ops::image::{Image, image_modules};
use crate::params::init;

pub use candle_nn::{Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig};

/// Defines a layer over some spatial `axes`, and its two constructors. After those come the [`Settings`] that its
/// config has besides the window.
macro_rules! convolution {
    (
        $(#[$doc:meta])* $layer:ident($config:ident, axes = $axes:literal),
        $new:ident, $new_no_bias:ident $(, $setting:ident)*
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $layer {
            weight: Tensor,
            bias: Option<Tensor>,
            config: $config,
        }

        impl $layer {
            /// A layer with the given weight and bias.
            pub fn new(weight: Tensor, bias: Option<Tensor>, config: $config) -> Self {
                Self { weight, bias, config }
            }

            /// Padding, stride and the like.
            pub fn config(&self) -> &$config {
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

            fn settings(config: $config) -> Settings {
                let window = [config.padding, config.stride, config.dilation];
                let plain = Settings::new(stringify!($new), $axes, window);
                Settings { $($setting: config.$setting.into(),)* ..plain }
            }

            pub(crate) fn apply(&self, x: Image) -> Result<Image> {
                Self::settings(self.config).apply(x, &self.weight, self.bias())
            }
        }

        image_modules!($layer);

        #[doc = concat!("A [`", stringify!($layer), "`] with a bias.")]
        pub fn $new(
            in_channels: usize,
            out_channels: usize,
            kernel_size: usize,
            config: $config,
            vb: VarBuilder,
        ) -> Result<$layer> {
            let dims = $layer::settings(config).weight_dims(in_channels, out_channels, kernel_size)?;
            let (weight, bias) = init::weight_and_bias(&vb, &dims, Some(out_channels))?;
            Ok($layer::new(weight, bias, config))
        }

        #[doc = concat!("A [`", stringify!($layer), "`] without a bias.")]
        pub fn $new_no_bias(
            in_channels: usize,
            out_channels: usize,
            kernel_size: usize,
            config: $config,
            vb: VarBuilder,
        ) -> Result<$layer> {
            let dims = $layer::settings(config).weight_dims(in_channels, out_channels, kernel_size)?;
            Ok($layer::new(init::weight_and_bias(&vb, &dims, None)?.0, None, config))
        }
    };
}

convolution! {
    /// Convolves (batch, in, length) with a weight of (out, in / groups, size).
    Conv1d(Conv1dConfig, axes = 1), conv1d, conv1d_no_bias, groups
}

convolution! {
    /// Convolves (batch, in, height, width) with a weight of (out, in / groups, rows, columns).
    Conv2d(Conv2dConfig, axes = 2), conv2d, conv2d_no_bias, groups
}

convolution! {
    /// The transpose of [`Conv1d`], with a weight of (in, out / groups, size).
    ConvTranspose1d(ConvTranspose1dConfig, axes = 1),
    conv_transpose1d, conv_transpose1d_no_bias, groups, output_padding
}

convolution! {
    /// The transpose of [`Conv2d`], with a weight of (in, out, rows, columns).
    ConvTranspose2d(ConvTranspose2dConfig, axes = 2),
    conv_transpose2d, conv_transpose2d_no_bias, output_padding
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
