use candle_core::Var;

use super::{GAIN, OverBatch, OverGroups, SHIFT, X};
use crate::backend::cuda::Columns;
use crate::ops::max_pool::cuda::{Winners, max_pool};
use crate::ops::prelude::cuda::*;
use crate::runtime::storage::share_storage;

static KERNELS: Source = source!("channel_norm");

impl Kernel<Cuda> for OverBatch {
    type Saved = (Normalised, Option<Winners>);

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Self::Saved)> {
        let x = call.tensor(X)?;
        let momentum = self.momentum;
        let norm = ChannelNorm {
            matrices: 1,
            rows: self.count,
            channels: self.running_mean.elem_count(),
            group_size: 1,
            removes_mean: self.remove_mean,
            has_relu: self.relu,
            eps: self.eps,
            momentum: momentum.unwrap_or(0.),
        };
        let wide = |running: &Var| running.detach().to_device(x.device())?.to_dtype(DType::F32);
        let running =
            Moments { means: wide(&self.running_mean)?, variances: wide(&self.running_var)? };
        let statistics = match self.train {
            true => Statistics::Own { running: momentum.map(|_| &running) },
            false => Statistics::Given(&running),
        };
        let (y, normalised) = norm.normalise(call, statistics)?;
        for (own, moved) in
            [(&self.running_mean, &running.means), (&self.running_var, &running.variances)]
        {
            // Statistics of another type or device were moved in a copy.
            if momentum.is_some() && !share_storage(own, moved) {
                own.set(&moved.to_dtype(own.dtype())?.to_device(own.device())?)?;
            }
        }
        Ok(match &self.pool {
            Some(pool) => {
                max_pool(pool, &y).map(|(y, winners)| (y, (normalised, Some(winners))))?
            }
            None => (y, (normalised, None)),
        })
    }

    fn backward(
        &self,
        (norm, winners): &Self::Saved,
        dy: Gradient,
        back: &mut Backward<Cuda>,
    ) -> Result<()> {
        match winners {
            Some(winners) => norm.backward(&winners.backward(dy.peek())?, back),
            None => norm.backward(dy.peek(), back),
        }
    }

    fn second_order_from(
        &self,
        (norm, _): &Self::Saved,
        dy: &Tensor,
        back: &mut Backward<Composed>,
    ) -> Result<()> {
        self.differentiate([norm.means.clone(), norm.inverse_stds.recip()?], dy, back)
    }
}

impl Kernel<Cuda> for OverGroups {
    type Saved = Normalised;

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Normalised)> {
        let dims = call.inputs[X].dims();
        let norm = ChannelNorm {
            matrices: dims[0],
            rows: dims[1..dims.len() - 1].iter().product(),
            channels: self.channels,
            group_size: self.size,
            removes_mean: true,
            has_relu: false,
            eps: self.eps,
            momentum: 0.,
        };
        norm.normalise(call, Statistics::Own { running: None })
    }

    fn backward(&self, norm: &Normalised, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        norm.backward(dy.peek(), back)
    }
}

/// A norm whose statistics are over the rows of a matrix and a group of its channels.
#[derive(Clone, Copy)]
struct ChannelNorm {
    matrices: usize,
    rows: usize,
    channels: usize,
    group_size: usize,
    removes_mean: bool,
    has_relu: bool,
    eps: f64,
    /// The share of the batch in any running statistics.
    momentum: f64,
}

impl Argument for ChannelNorm {
    fn write(&self, bytes: &mut Vec<u8>) {
        let sizes = [self.matrices, self.rows, self.channels, self.group_size];
        Struct(&[&&sizes[..], &self.removes_mean, &self.has_relu, &self.eps, &self.momentum])
            .write(bytes);
    }
}

/// In f32, for each channel of each matrix.
struct Moments {
    means: Tensor,
    variances: Tensor,
}

/// Where a norm's statistics come from.
enum Statistics<'a> {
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

    fn over_elements(&self, like: &Tensor) -> Grid {
        Grid::of_cells(like, self.matrices * self.rows, self.channels)
    }

    fn moments(&self, x: &Tensor) -> Result<Moments> {
        let columns = self.columns(x)?;
        let means = self.new_table(x)?;
        let variances = self.new_table(x)?;
        KERNELS.launch("channel_moments", x, columns.grid, &[x, &means, &variances, &columns])?;
        Ok(Moments { means, variances })
    }

    fn normalise(self, call: &Call<Cuda>, statistics: Statistics) -> Result<(Tensor, Normalised)> {
        let x = call.tensor(X)?.clone();
        let (gain, shift) = (call.wide_tensor(GAIN)?.cloned(), call.wide_tensor(SHIFT)?.cloned());
        let has_own_statistics = matches!(statistics, Statistics::Own { .. });
        let (moments, running) = match statistics {
            Statistics::Own { running } => (&self.moments(&x)?, running),
            Statistics::Given(moments) => (moments, None),
        };
        // A given mean is always subtracted.
        let norm = Self { removes_mean: self.removes_mean || !has_own_statistics, ..self };
        let means = self.new_table(&x)?;
        let inverse_stds = self.new_table(&x)?;
        let moved = running.map(|running| (&running.means, &running.variances)).unzip();
        let (mean, variance) = (&moments.means, &moments.variances);
        let arguments: Arguments =
            &[mean, variance, &means, &inverse_stds, &moved.0, &moved.1, &norm];
        KERNELS.launch("group_statistics", &x, self.over_tables(), arguments)?;
        let y = empty_like(&x)?;
        let kept = Normalised { norm, x, means, inverse_stds, gain, shift, has_own_statistics };
        KERNELS.launch("normalise", &y, self.over_elements(&y), &[&kept.x, &y, &kept, &norm])?;
        Ok((y, kept))
    }
}

fn over_matrices(table: &Tensor) -> Result<Tensor> {
    match table.dims2()? {
        (1, _) => Ok(table.clone()),
        (_, channels) => bias_gradient(table, channels),
    }
}

impl Normalised {
    fn backward(&self, dy: &Tensor, back: &mut Backward<Cuda>) -> Result<()> {
        let columns = self.norm.columns(dy)?;
        // For each channel of each matrix, the sum of the gradient, and of its product with the standardised input.
        let totals = self.norm.new_table(dy)?;
        let moments = self.norm.new_table(dy)?;
        let arguments: Arguments = &[&self.x, dy, &totals, &moments, self, &self.norm, &columns];
        KERNELS.launch("channel_gradients", dy, columns.grid, arguments)?;
        // The input's comes first, since whoever gets the others may change the sums in place.
        back.give(X, || self.input_gradient(dy, &totals, &moments))?;
        back.give(GAIN, || over_matrices(&moments))?;
        back.give(SHIFT, || over_matrices(&totals))
    }

    fn input_gradient(&self, dy: &Tensor, totals: &Tensor, moments: &Tensor) -> Result<Tensor> {
        let norm = &self.norm;
        let new_table = || self.has_own_statistics.then(|| norm.new_table(dy)).transpose();
        let offsets = new_table()?;
        let slopes = new_table()?;
        if self.has_own_statistics {
            let grid = norm.over_tables();
            let arguments: Arguments =
                &[totals, moments, &self.gain.as_ref(), &offsets.as_ref(), &slopes.as_ref(), norm];
            KERNELS.launch("group_gradients", dy, grid, arguments)?;
        }
        let dx = empty_like(dy)?;
        let grid = norm.over_elements(&dx);
        let arguments: Arguments =
            &[&self.x, dy, &offsets.as_ref(), &slopes.as_ref(), &dx, self, norm];
        KERNELS.launch("normalise_backward", dy, grid, arguments)?;
        Ok(dx)
    }
}
