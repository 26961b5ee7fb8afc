//! Looking up the rows of a table, and the table's gradient.

use candle_core::{DType, Result, Tensor, bail};

use super::gpu::{self, empty};
use super::launch::{Argument, QUAD, Struct, WARP};
use super::readings::with_fault_check;
use super::work::{Grid, Source};

/// Every position searches all others of its launch for its id, so their number is bounded.
const POSITIONS_PER_LAUNCH: usize = 1 << 14;
const POSITIONS_PER_BLOCK: usize = 4;

/// Labels or ids on a device, which kernels read in whatever integer type they have.
#[derive(Clone)]
pub(crate) struct Indices {
    pub(super) values: Tensor,
    /// In the order of the kernels' `IndexType`.
    pub(super) type_number: usize,
}

impl Indices {
    /// Brings the `indices` of a `layer` to the device of `like`.
    pub fn new(layer: &str, indices: &Tensor, like: &Tensor) -> Result<Self> {
        let types = [DType::U8, DType::U32, DType::I16, DType::I32, DType::I64];
        let Some(type_number) = types.iter().position(|&dtype| dtype == indices.dtype()) else {
            bail!("{layer}: indices {:?} are {:?}, not integers", indices.dims(), indices.dtype())
        };
        Ok(Self { values: gpu::bring(indices, like.device())?, type_number })
    }
}

/// The kernels' `Ids`.
struct Ids<'a> {
    ids: &'a Indices,
    fault: Option<&'a Tensor>,
    table: &'a Tensor,
}

impl Argument for Ids<'_> {
    fn write(&self, bytes: &mut Vec<u8>) {
        let Indices { values, type_number } = self.ids;
        Struct(&[values, &self.fault, type_number, &values.elem_count(), &self.table.dims()])
            .write(bytes);
    }
}

/// A row for each id, in `dtype`. The table has that type too, or is f32.
pub(crate) fn look_up(table: &Tensor, ids: &Indices, dtype: DType) -> Result<Tensor> {
    let count = ids.values.elem_count();
    let width = table.dim(1)?;
    let y = empty((count, width), dtype, table.device())?;
    let kernel = if table.dtype() == DType::F32 { "look_up_in_f32" } else { "look_up_in_same" };
    with_fault_check(table.device(), |fault| {
        let ids = Ids { ids, fault: Some(fault), table };
        Source::Embedding.launch(kernel, &y, Grid::of_cells(count, width), &[table, &y, &ids])
    })?;
    Ok(y)
}

/// The f32 gradient of a table of (`rows`, `width`). Ids outside it are skipped.
pub(crate) fn table_gradient(
    dy: &Tensor,
    ids: &Indices,
    rows: usize,
    width: usize,
) -> Result<Tensor> {
    let table = Tensor::zeros((rows, width), DType::F32, dy.device())?;
    let count = ids.values.elem_count();
    for start in (0..count).step_by(POSITIONS_PER_LAUNCH) {
        let end = count.min(start + POSITIONS_PER_LAUNCH);
        let grid = Grid {
            blocks: [(end - start).div_ceil(POSITIONS_PER_BLOCK), width.div_ceil(QUAD * WARP)],
            threads: [WARP, POSITIONS_PER_BLOCK],
            shared_bytes: 0,
        };
        let ids = Ids { ids, fault: None, table: &table };
        Source::Embedding.launch("add_rows", dy, grid, &[dy, &table, &ids, &start, &end])?;
    }
    Ok(table)
}
