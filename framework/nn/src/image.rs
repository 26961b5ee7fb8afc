//! Activations with a channel axis, in whichever order the last layer left them.

use candle_core::{DType, Result, Tensor};

use crate::autograd;
use crate::data::Data;
use crate::kernels::simd::Real;
use crate::kernels::transpose::transpose_each;
use crate::op::{self, Op};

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
            Self::ChannelsLast(tensor) => Move::ChannelsToFront.dims(tensor.dims()),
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
            Self::ChannelsLast(tensor) => op::run("transpose", &Move::ChannelsToFront, [&tensor]),
        }
    }

    pub fn into_channels_last(self, layer: &str) -> Result<Tensor> {
        match self {
            Self::ChannelsFirst(tensor) => channels_last(layer, &tensor),
            Self::ChannelsLast(tensor) => Ok(tensor),
        }
    }

    /// Runs an op whose tuned form has channels last and whose composed form has them first.
    pub fn run<'a>(
        self,
        name: &str,
        op: &impl Op,
        parameters: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Self> {
        let run = |x: &Tensor| {
            let mut inputs = vec![x];
            parameters.into_iter().for_each(|parameter| inputs.push(parameter));
            op::run(name, op, inputs)
        };
        match self {
            image if !op::is_tuned(image.tensor().device()) => {
                run(&image.into_channels_first()?).map(Self::ChannelsFirst)
            }
            image => run(&image.into_channels_last(name)?).map(Self::ChannelsLast),
        }
    }
}

fn channels_last(layer: &str, x: &Tensor) -> Result<Tensor> {
    let known = match x.dtype() {
        DType::F32 => autograd::channels_last_of::<f32>(x),
        _ => autograd::channels_last_of::<f64>(x),
    };
    match known.filter(|known| Move::ChannelsToFront.dims(known.dims()) == x.dims()) {
        Some(known) => Ok(known),
        None => op::run(layer, &Move::ChannelsToBack, [x]),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Move {
    ChannelsToFront,
    ChannelsToBack,
}

impl Move {
    fn dims(self, dims: &[usize]) -> Vec<usize> {
        let mut dims = dims.to_vec();
        match self {
            Self::ChannelsToFront => dims[1..].rotate_right(1),
            Self::ChannelsToBack => dims[1..].rotate_left(1),
        }
        dims
    }
}

impl Op for Move {
    const ONLY_MOVES: bool = true;

    fn tuned<T: Real>(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (x, dims) = (inputs[0], inputs[0].dims());
        let split = if *self == Self::ChannelsToBack { 2 } else { dims.len() - 1 };
        let (rows, cols) = (dims[1..split].iter().product(), dims[split..].iter().product());
        if rows == 1 || cols == 1 {
            return crate::ops::reshape(x, self.dims(dims));
        }
        let y = transpose_each(&Data::<T>::of(x)?.read(), rows, cols);
        let y = autograd::record(inputs, y, self.dims(dims), move |dy, back| {
            back.give(0, || transpose_each(&dy, cols, rows));
        })?;
        if *self == Self::ChannelsToFront {
            autograd::set_channels_last::<T>(&y, x);
        }
        Ok(y)
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let axes: Vec<_> = (0..inputs[0].rank()).collect();
        inputs[0].permute(self.dims(&axes))?.contiguous()
    }
}
