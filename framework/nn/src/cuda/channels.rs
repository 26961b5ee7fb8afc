//! Sums over rows, and the batch and group norms of channels-last images.

use candle_core::{DType, Result, Tensor};

use super::gpu::{empty, empty_like};
use super::launch::{Argument, Columns, Struct};
use super::work::{Grid, Source};

/// `factor` times the sums over the middle axis of `x` as (matrices, rows, cols), in f32.
pub(crate) fn column_sums(x: &Tensor, dims: [usize; 3], factor: f64) -> Result<Tensor> {
    let columns = Columns::new(x, dims)?;
    let y = empty((dims[0], dims[2]), DType::F32, x.device())?;
    Source::Channels.launch("column_sums", x, columns.grid, &[x, &y, &factor, &columns])?;
    Ok(y)
}

/// The gradient of a vector of `len` that was added to every row of a tensor with the gradient `dy`.
pub(crate) fn bias_gradient(dy: &Tensor, len: usize) -> Result<Tensor> {
    let rows = dy.elem_count().checked_div(len).unwrap_or(0);
    column_sums(dy, [1, rows, len], 1.)
}

/// A norm whose statistics are over the rows of a matrix and a group of its channels.
#[derive(Clone, Copy)]
pub(crate) struct ChannelNorm {
    pub matrices: usize,
    pub rows: usize,
    pub channels: usize,
    pub group_size: usize,
    pub removes_mean: bool,
    pub has_relu: bool,
    pub eps: f64,
    /// The share of the batch in any running statistics.
    pub momentum: f64,
}

impl Argument for ChannelNorm {
    fn write(&self, bytes: &mut Vec<u8>) {
        let sizes = [self.matrices, self.rows, self.channels, self.group_size];
        Struct(&[&&sizes[..], &self.removes_mean, &self.has_relu, &self.eps, &self.momentum])
            .write(bytes);
    }
}

/// In f32, for each channel of each matrix.
pub(crate) struct Moments {
    pub means: Tensor,
    pub variances: Tensor,
}

/// Where a norm's statistics come from.
pub(crate) enum Statistics<'a> {
    /// From its input. They are blended into the `running` ones.
    Own {
        running: Option<&'a Moments>,
    },
    Given(&'a Moments),
}

/// What the backward pass needs.
pub(crate) struct Normalised {
    norm: ChannelNorm,
    x: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    gain: Option<Tensor>,
    shift: Option<Tensor>,
    has_own_statistics: bool,
}

/// Its tables.
impl Argument for Normalised {
    fn write(&self, bytes: &mut Vec<u8>) {
        Struct(&[&self.means, &self.inverse_stds, &self.gain.as_ref(), &self.shift.as_ref()])
            .write(bytes);
    }
}

impl ChannelNorm {
    fn new_table(&self, like: &Tensor) -> Result<Tensor> {
        empty((self.matrices, self.channels), DType::F32, like.device())
    }

    fn columns(&self, x: &Tensor) -> Result<Columns> {
        Columns::new(x, [self.matrices, self.rows, self.channels])
    }

    fn over_tables(&self) -> Grid {
        Grid::of_threads(self.matrices * self.channels)
    }

    fn over_elements(&self) -> Grid {
        Grid::of_cells(self.matrices * self.rows, self.channels)
    }

    fn moments(&self, x: &Tensor) -> Result<Moments> {
        let columns = self.columns(x)?;
        let means = self.new_table(x)?;
        let variances = self.new_table(x)?;
        Source::Channels.launch(
            "channel_moments",
            x,
            columns.grid,
            &[x, &means, &variances, &columns],
        )?;
        Ok(Moments { means, variances })
    }

    /// The gain and the shift are f32.
    pub fn forward(
        self,
        x: Tensor,
        gain: Option<Tensor>,
        shift: Option<Tensor>,
        statistics: Statistics,
    ) -> Result<(Tensor, Normalised)> {
        let has_own_statistics = matches!(statistics, Statistics::Own { .. });
        let (moments, running) = match statistics {
            Statistics::Own { running } => (&self.moments(&x)?, running),
            Statistics::Given(moments) => (moments, None),
        };
        // A given mean is always subtracted.
        let norm = Self { removes_mean: self.removes_mean || !has_own_statistics, ..self };
        let means = self.new_table(&x)?;
        let inverse_stds = self.new_table(&x)?;
        Source::Channels.launch(
            "group_statistics",
            &x,
            self.over_tables(),
            &[
                &moments.means,
                &moments.variances,
                &means,
                &inverse_stds,
                &running.map(|running| &running.means),
                &running.map(|running| &running.variances),
                &norm,
            ],
        )?;
        let y = empty_like(&x)?;
        let kept = Normalised { norm, x, means, inverse_stds, gain, shift, has_own_statistics };
        Source::Channels.launch(
            "normalise",
            &y,
            self.over_elements(),
            &[&kept.x, &y, &kept, &norm],
        )?;
        Ok((y, kept))
    }
}

/// For each channel of each matrix, the sum of the gradient, and of its product with the standardised input.
pub(crate) struct GradientSums {
    totals: Tensor,
    moments: Tensor,
}

impl GradientSums {
    pub fn gain_gradient(&self) -> Result<Tensor> {
        over_matrices(&self.moments)
    }

    pub fn shift_gradient(&self) -> Result<Tensor> {
        over_matrices(&self.totals)
    }
}

fn over_matrices(table: &Tensor) -> Result<Tensor> {
    match table.dims2()? {
        (1, _) => Ok(table.clone()),
        (_, channels) => bias_gradient(table, channels),
    }
}

impl Normalised {
    pub fn gradient_sums(&self, dy: &Tensor) -> Result<GradientSums> {
        let columns = self.norm.columns(dy)?;
        let totals = self.norm.new_table(dy)?;
        let moments = self.norm.new_table(dy)?;
        Source::Channels.launch(
            "channel_gradients",
            dy,
            columns.grid,
            &[&self.x, dy, &totals, &moments, self, &self.norm, &columns],
        )?;
        Ok(GradientSums { totals, moments })
    }

    pub fn input_gradient(&self, dy: &Tensor, sums: &GradientSums) -> Result<Tensor> {
        let norm = &self.norm;
        let new_table = || self.has_own_statistics.then(|| norm.new_table(dy)).transpose();
        let offsets = new_table()?;
        let slopes = new_table()?;
        if self.has_own_statistics {
            Source::Channels.launch(
                "group_gradients",
                dy,
                norm.over_tables(),
                &[
                    &sums.totals,
                    &sums.moments,
                    &self.gain.as_ref(),
                    &offsets.as_ref(),
                    &slopes.as_ref(),
                    norm,
                ],
            )?;
        }
        let dx = empty_like(dy)?;
        Source::Channels.launch(
            "normalise_backward",
            dy,
            norm.over_elements(),
            &[&self.x, dy, &offsets.as_ref(), &slopes.as_ref(), &dx, self, norm],
        )?;
        Ok(dx)
    }
}
