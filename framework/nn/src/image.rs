//! Activations with a channel axis, in whichever order the last layer left them.

use candle_core::{Result, Tensor};

use crate::axes::permute;
use crate::op::{self, Op};
use crate::{context, cuda};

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

    pub fn into_channels_last(self, layer: &str) -> Result<Tensor> {
        match self {
            Self::ChannelsFirst(tensor) => permute(layer, &tensor, channels_to_back(tensor.rank())),
            Self::ChannelsLast(tensor) => Ok(tensor),
        }
    }

    /// In the order that ops want on its device.
    pub fn into_working_order(self, layer: &str) -> Result<Self> {
        if context::is_tuned(self.tensor().device()) || cuda::serves(self.tensor()) {
            self.into_channels_last(layer).map(Self::ChannelsLast)
        } else {
            self.into_channels_first().map(Self::ChannelsFirst)
        }
    }

    /// Runs an op whose kernels have channels last and whose composed form has them first.
    pub fn run<'a>(
        self,
        name: &'static str,
        op: &impl Op,
        parameters: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Self> {
        self.into_working_order(name)?.map(|x| {
            let mut inputs = vec![x];
            for parameter in parameters {
                inputs.push(parameter);
            }
            op::run(name, op, inputs)
        })
    }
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
