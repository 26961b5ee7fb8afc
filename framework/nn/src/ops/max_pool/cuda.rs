use std::ops::Range;

use super::MaxPooling;
use crate::backend::cuda::Resizing;
use crate::ops::pooling::Coverage;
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
    /// For each axis, what [`covering`] gives.
    coverage: [Vec<Range<usize>>; 2],
}

pub(crate) fn max_pool(pooling: &MaxPooling, x: &Tensor) -> Result<(Tensor, Winners)> {
    let resizing = Resizing::new(x, &pooling.axes.each_ref().map(extents))?;
    let pixels = empty(resizing.to.shape(), DType::U32, x.device())?;
    let [down, across] = &pooling.axes;
    let y = resizing.launch(
        &KERNELS,
        "max_pool",
        &[&resizing.to, &pixels, &down.step, &across.step],
    )?;
    Ok((y, Winners { pixels, coverage: pooling.axes.each_ref().map(covering) }))
}

/// For each window, the positions from its first tap to its last.
fn extents(axis: &Coverage) -> Vec<Range<usize>> {
    axis.windows.iter().map(|&taps| taps.first..axis.position(taps, taps.count - 1) + 1).collect()
}

/// For each position of the input, the windows from the first that covers it to the last.
fn covering(axis: &Coverage) -> Vec<Range<usize>> {
    let mut all = vec![0..0; axis.input_len];
    for (place, &taps) in axis.windows.iter().enumerate() {
        for position in axis.positions(taps) {
            let places = &mut all[position];
            *places = if places.end == 0 { place } else { places.start }..place + 1;
        }
    }
    all
}

impl Winners {
    pub fn backward(&self, dy: &Tensor) -> Result<Tensor> {
        let resizing = Resizing::new(dy, &self.coverage)?;
        resizing.launch(&KERNELS, "max_pool_backward", &[&self.pixels, &resizing.to])
    }
}
