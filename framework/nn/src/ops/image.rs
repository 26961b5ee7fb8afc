//! Activations with a channel axis, in whichever order the last layer left them.

use super::driver::HasKernels;
use super::permute::permute;
use crate::backend;
use crate::ops::prelude::*;

/// Users see (batch, channels, ...). The kernels vectorise over channels and so want them last.
#[derive(Clone)]
pub(crate) enum Image {
    ChannelsFirst(Tensor),
    ChannelsLast(Tensor),
}

impl From<&Tensor> for Image {
    fn from(tensor: &Tensor) -> Self {
        Self::ChannelsFirst(tensor.clone())
    }
}

impl Image {
    /// The dimensions as users see them.
    pub fn dims(&self) -> Vec<usize> {
        match self {
            Self::ChannelsFirst(tensor) => tensor.dims().to_vec(),
            Self::ChannelsLast(tensor) => {
                channels_to_front(tensor.rank()).iter().map(|&axis| tensor.dims()[axis]).collect()
            }
        }
    }

    pub fn tensor(&self) -> &Tensor {
        let (Self::ChannelsFirst(tensor) | Self::ChannelsLast(tensor)) = self;
        tensor
    }

    /// Applies a function for which the order of the axes makes no difference.
    pub fn map(self, f: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(match self {
            Self::ChannelsFirst(tensor) => Self::ChannelsFirst(f(&tensor)?),
            Self::ChannelsLast(tensor) => Self::ChannelsLast(f(&tensor)?),
        })
    }

    pub fn into_channels_first(self) -> Result<Tensor> {
        match self {
            Self::ChannelsFirst(tensor) => Ok(tensor),
            Self::ChannelsLast(tensor) => {
                permute("transpose", &tensor, channels_to_front(tensor.rank()))
            }
        }
    }

    /// [`Self::into_channels_first`] without a copy, and so perhaps strided.
    pub fn channels_first_view(self) -> Result<Tensor> {
        match self {
            Self::ChannelsFirst(tensor) => Ok(tensor),
            Self::ChannelsLast(tensor) => tensor.permute(channels_to_front(tensor.rank())),
        }
    }

    /// With its channels last, if there are kernels for it. The composed forms are better served as they are.
    pub fn for_kernels(self, layer: &str) -> Result<Self> {
        if !backend::has_kernels(self.tensor()) {
            return Ok(self);
        }
        self.into_channels_last(layer).map(Self::ChannelsLast)
    }

    /// What ops take: with the channels last, and a view if there are no kernels for it.
    pub fn operand(self, layer: &str) -> Result<Tensor> {
        match self.for_kernels(layer)? {
            Self::ChannelsFirst(tensor) => {
                operand(&tensor).permute(channels_to_back(tensor.rank()))
            }
            Self::ChannelsLast(tensor) => Ok(tensor),
        }
    }

    /// Runs an `op` that takes and gives an image with its channels last.
    pub fn run<'a>(
        self,
        name: &'static str,
        op: impl HasKernels,
        parameters: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Self> {
        let x = self.operand(name)?;
        let parameters: Vec<_> = parameters.into_iter().collect();
        let y = Self::ChannelsLast(driver::run(name, op, std::iter::once(&x).chain(parameters))?);
        if backend::has_kernels(&x) {
            Ok(y)
        } else {
            y.into_channels_first().map(Self::ChannelsFirst)
        }
    }

    pub fn into_channels_last(self, layer: &str) -> Result<Tensor> {
        match self {
            Self::ChannelsFirst(tensor) => permute(layer, &tensor, channels_to_back(tensor.rank())),
            Self::ChannelsLast(tensor) => Ok(tensor),
        }
    }
}

/// Lets a composed `form` see `x` with the channels first, as Candle's ops want them. Nothing is copied.
pub(crate) fn with_channels_first(
    x: &Tensor,
    form: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    form(&x.permute(channels_to_front(x.rank()))?)?.permute(channels_to_back(x.rank()))
}

fn channels_to_front(rank: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..rank).collect();
    order[1..].rotate_right(1);
    order
}

fn channels_to_back(rank: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..rank).collect();
    order[1..].rotate_left(1);
    order
}

/// Implements `Module` for layers with an `apply` that takes and gives an [`Image`].
macro_rules! image_modules {
    ($($layer:ty),*) => {$(
        impl candle_core::Module for $layer {
            fn forward(&self, x: &candle_core::Tensor) -> Result<candle_core::Tensor> {
                self.apply(x.into())?.into_channels_first()
            }
        }
    )*};
}
pub(crate) use image_modules;
