//! The settings of a convolution for each axis, and the functions that take them.

use super::Settings;
use crate::ops::PerAxis;
use crate::ops::prelude::*;
use crate::ops::window::Window;

/// The settings of a convolution over `N` axes. Each is one number for all axes, or a tuple.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConvConfig<const N: usize> {
    /// Their sizes come from the weight.
    windows: [Window; N],
    groups: usize,
}

/// The settings of a transposed convolution over `N` axes. Each is one number for all axes, or a tuple.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConvTransposeConfig<const N: usize> {
    windows: [Window; N],
    groups: usize,
    output_padding: [usize; N],
}

/// What both configs have.
macro_rules! builders {
    ($config:ident { $($field:ident: $default:expr),* }) => {
        impl<const N: usize> Default for $config<N> {
            fn default() -> Self {
                Self { windows: [Window::IDENTITY; N], groups: 1, $($field: $default),* }
            }
        }

        impl<const N: usize> $config<N> {
            /// No padding, one group, and a stride and a dilation of 1.
            pub fn new() -> Self {
                Self::default()
            }

            /// Divides the channels into this many groups, each of which is convolved by itself.
            pub fn groups(self, groups: usize) -> Self {
                Self { groups, ..self }
            }

            builders!(stride, "Sets the distance between the places of the kernel.");
            builders!(dilation, "Sets the distance between the kernel's taps.");
            builders!(padding, "Sets the zeros on each side of the input. A transpose crops its output by as much.");
        }
    };
    ($setting:ident, $doc:literal) => {
        #[doc = $doc]
        pub fn $setting(mut self, $setting: impl PerAxis<N>) -> Self {
            for (window, value) in self.windows.iter_mut().zip($setting.per_axis()) {
                window.$setting = value;
            }
            self
        }
    };
}

builders!(ConvConfig {});
builders!(ConvTransposeConfig { output_padding: [0; N] });

impl<const N: usize> ConvConfig<N> {
    pub(crate) fn settings(&self) -> Settings {
        Settings::new(&self.windows, self.groups)
    }
}

impl<const N: usize> ConvTransposeConfig<N> {
    /// Lengthens the end of the output, by less than the stride or the dilation.
    pub fn output_padding(self, output_padding: impl PerAxis<N>) -> Self {
        Self { output_padding: output_padding.per_axis(), ..self }
    }

    pub(crate) fn settings(&self) -> Settings {
        Settings::new(&self.windows, self.groups).transposed(&self.output_padding)
    }
}

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident($config:ty);)*) => {$(
        $(#[$doc])*
        pub fn $name(
            x: &Tensor,
            weight: &Tensor,
            bias: Option<&Tensor>,
            config: $config,
        ) -> Result<Tensor> {
            config.settings().apply(x.into(), weight, bias)?.into_channels_first()
        }
    )*};
}

functions! {
    /// Convolves (batch, in, length) with a weight of (out, in / groups, size).
    conv1d(ConvConfig<1>);
    /// Convolves (batch, in, height, width) with a weight of (out, in / groups, rows, columns).
    conv2d(ConvConfig<2>);
    /// Convolves (batch, in, depth, height, width) with a weight of (out, in / groups, planes, rows, columns).
    conv3d(ConvConfig<3>);
    /// The transpose of [`conv1d`], with a weight of (in, out / groups, size).
    conv_transpose1d(ConvTransposeConfig<1>);
    /// The transpose of [`conv2d`], with a weight of (in, out / groups, rows, columns).
    conv_transpose2d(ConvTransposeConfig<2>);
    /// The transpose of [`conv3d`], with a weight of (in, out / groups, planes, rows, columns).
    conv_transpose3d(ConvTransposeConfig<3>);
}
