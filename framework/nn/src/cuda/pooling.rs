//! Max pooling and resampling of channels-last images.

use std::ops::Range;

use candle_core::{DType, Result, Tensor};

use super::gpu::{Gpu, empty};
use super::launch::Argument;
use super::work::{Grid, Source};
use crate::kernels::max_pool::MaxPooling;
use crate::kernels::resample::AxisMap;

/// The launch of a kernel that makes each pixel of its result from a range along each axis.
struct Resizing<'a> {
    from: &'a Tensor,
    to: Tensor,
    down: Tensor,
    across: Tensor,
    sizes: [usize; 6],
}

impl<'a> Resizing<'a> {
    /// `ranges` has one for each row and for each column of the result.
    fn new(from: &'a Tensor, ranges: &[Vec<Range<usize>>; 2]) -> Result<Self> {
        let (samples, height, width, channels) = from.dims4()?;
        let gpu = Gpu::of(from.device())?;
        let table = |ranges: &[Range<usize>]| {
            gpu.table(
                ranges.iter().flat_map(|range| [range.start as u32, range.end as u32]).collect(),
            )
        };
        let [down, across] = ranges;
        Ok(Self {
            from,
            to: empty((samples, down.len(), across.len(), channels), from.dtype(), from.device())?,
            down: table(down)?,
            across: table(across)?,
            sizes: [samples, channels, height, width, down.len(), across.len()],
        })
    }

    /// `rest` are the kernel's arguments between the ranges and the sizes.
    fn launch(&self, kernel: &'static str, rest: [&dyn Argument; 2]) -> Result<Tensor> {
        let channels = self.sizes[1];
        Source::Windows.launch(
            kernel,
            &self.to,
            Grid::of_cells(self.to.elem_count() / channels, channels),
            &[self.from, &self.down, &self.across, rest[0], rest[1], &&self.sizes[..]],
        )?;
        Ok(self.to.clone())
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
    let y = resizing.launch("max_pool", [&resizing.to, &pixels])?;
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
        resizing.launch("max_pool_backward", [&self.pixels, &resizing.to])
    }
}

pub(crate) fn resample(x: &Tensor, maps: &[AxisMap; 2]) -> Result<Tensor> {
    let mut terms = Vec::new();
    let ranges = maps.each_ref().map(|map| {
        let add_terms = |sources: &Vec<(usize, f64)>| {
            let start = terms.len();
            terms
                .extend(sources.iter().map(|&(at, weight)| [at as u32, (weight as f32).to_bits()]));
            start..terms.len()
        };
        map.sources.iter().map(add_terms).collect()
    });
    let terms = Gpu::of(x.device())?.table(terms.into_flattened())?;
    let resizing = Resizing::new(x, &ranges)?;
    resizing.launch("resample", [&terms, &resizing.to])
}
