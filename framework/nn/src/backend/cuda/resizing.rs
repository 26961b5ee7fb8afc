//! Kernels that make channels-last images of another size.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::gpu::{Gpu, empty};
use super::launch::{Argument, Arguments};
use super::work::{Grid, Source};

/// The launch of a kernel that makes each pixel of its result from a range along each axis.
pub(crate) struct Resizing<'a> {
    from: &'a Tensor,
    pub to: Tensor,
    down: Tensor,
    across: Tensor,
    sizes: [usize; 6],
}

impl<'a> Resizing<'a> {
    /// `ranges` has one for each row and for each column of the result.
    pub fn new(from: &'a Tensor, ranges: &[Vec<Range<usize>>; 2]) -> Result<Self> {
        let (samples, height, width, channels) = from.dims4()?;
        let gpu = Gpu::of(from.device())?;
        let table = |ranges: &[Range<usize>]| {
            let bounds = ranges.iter().flat_map(|range| [range.start, range.end]);
            gpu.table(bounds.map(|bound| bound as u32).collect())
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
    pub fn launch(
        &self,
        source: &'static Source,
        kernel: &'static str,
        rest: &[&dyn Argument],
    ) -> Result<Tensor> {
        let channels = self.sizes[1];
        let grid = Grid::of_cells(&self.to, self.to.elem_count() / channels, channels);
        let (tables, sizes): (Arguments, Arguments) =
            (&[self.from, &self.down, &self.across], &[&&self.sizes[..]]);
        source.launch(kernel, &self.to, grid, &[tables, rest, sizes].concat())?;
        Ok(self.to.clone())
    }
}
