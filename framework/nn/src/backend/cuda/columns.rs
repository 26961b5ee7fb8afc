//! Sums down the columns of a stack of matrices.

use candle_core::{DType, Result, Tensor};

use super::gpu::{self, Gpu, empty};
use super::launch::{Argument, Struct, THREADS, WARP, pack_len};
use super::source;
use super::work::{Grid, Source};

static KERNELS: Source = source!("columns");

/// `factor` times the sums over the middle axis of `x` as (matrices, rows, cols), in f32.
pub(crate) fn column_sums(x: &Tensor, dims: [usize; 3], factor: f64) -> Result<Tensor> {
    let columns = Columns::new(x, dims)?;
    let y = empty((dims[0], dims[2]), DType::F32, x.device())?;
    KERNELS.launch("column_sums", x, columns.grid, &[x, &y, &factor, &columns])?;
    Ok(y)
}

/// The gradient of a vector of `len` that was added to every row of a tensor with the gradient `dy`.
pub(crate) fn bias_gradient(dy: &Tensor, len: usize) -> Result<Tensor> {
    let rows = dy.elem_count().checked_div(len).unwrap_or(0);
    column_sums(dy, [1, rows, len], 1.)
}

/// The launch of a kernel that sums down the columns of a stack of matrices.
pub(crate) struct Columns {
    pub grid: Grid,
    rows: usize,
    cols: usize,
    partials: Option<Tensor>,
    arrivals: &'static Tensor,
}

impl Columns {
    /// Enough to hide the latency of memory.
    const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
    /// Fewer are not worth a block, whose partial sums must be added too.
    const MIN_ROWS_PER_THREAD: usize = 4;
    /// The most sums that a kernel makes of a column.
    const SUMS: usize = 2;

    /// For matrices of the type and on the device of `like`, with dimensions of (matrices, rows, cols).
    pub fn new(like: &Tensor, [matrices, rows, cols]: [usize; 3]) -> Result<Self> {
        let gpu = Gpu::of(like.device())?;
        let wanted_blocks = Self::BLOCKS_PER_MULTIPROCESSOR * gpu.properties().multiprocessors;
        let pack = pack_len(like.dtype());
        let across = cols.div_ceil(pack).next_power_of_two().min(WARP);
        let down = rows.next_power_of_two().min(THREADS / across);
        let strips = matrices * cols.div_ceil(pack * across);
        let worthwhile = rows / (down * Self::MIN_ROWS_PER_THREAD);
        let splits = (wanted_blocks / strips.max(1)).min(worthwhile).max(1);
        let partials = strips * splits * across * pack * Self::SUMS;
        if gpu.arrivals.get().is_none() {
            let zeros = Tensor::zeros(wanted_blocks, DType::U32, &gpu.device)?;
            gpu.arrivals.get_or_init(|| zeros);
        }
        Ok(Self {
            grid: Grid { blocks: [strips, splits], threads: [across, down], shared_bytes: 0 },
            rows,
            cols,
            partials: (splits > 1)
                .then(|| gpu::empty(partials, DType::F32, &gpu.device))
                .transpose()?,
            arrivals: gpu.arrivals.get().expect("they have just been made"),
        })
    }
}

impl Argument for Columns {
    fn write(&self, bytes: &mut Vec<u8>) {
        Struct(&[&self.partials.as_ref(), self.arrivals, &self.rows, &self.cols]).write(bytes);
    }
}
