use std::ops::Range;

use super::MaxPooling;
use crate::backend::cuda::Resizing;
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("max_pool");

impl Kernel<Cuda> for MaxPooling {
    type Saved = Winners;

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Winners)> {
        max_pool(self, call.tensor(0)?)
    }

    fn backward(&self, winners: &Winners, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        back.give(0, || winners.backward(dy.peek()))
    }

    fn second_order_from(
        &self,
        winners: &Winners,
        dy: &Tensor,
        back: &mut Backward<Composed>,
    ) -> Result<()> {
        self.scatter_composed(&winners.pixels, dy, back)
    }
}

/// Which pixel won each window.
pub(crate) struct Winners {
    pixels: Tensor,
    /// For each axis, the windows that cover each position of the input.
    coverage: [Vec<Range<usize>>; 2],
}

pub(crate) fn max_pool(pooling: &MaxPooling, x: &Tensor) -> Result<(Tensor, Winners)> {
    let resizing = Resizing::new(x, &pooling.windows)?;
    let pixels = empty(resizing.to.shape(), DType::U32, x.device())?;
    let y = resizing.launch(&KERNELS, "max_pool", [&resizing.to, &pixels])?;
    // Neither the starts nor the ends of the windows ever fall.
    let coverage = [0, 1].map(|axis| {
        let windows = &pooling.windows[axis];
        let covering = |position| {
            windows.partition_point(|window| window.end <= position)
                ..windows.partition_point(|window| window.start <= position)
        };
        (0..pooling.input[axis]).map(covering).collect()
    });
    Ok((y, Winners { pixels, coverage }))
}

impl Winners {
    pub fn backward(&self, dy: &Tensor) -> Result<Tensor> {
        let resizing = Resizing::new(dy, &self.coverage)?;
        resizing.launch(&KERNELS, "max_pool_backward", [&self.pixels, &resizing.to])
    }
}
