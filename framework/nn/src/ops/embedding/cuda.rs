use super::Lookup;
use crate::backend::cuda::readings::with_fault_check;
use crate::backend::cuda::{Indices, QUAD, WARP};
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("embedding");

/// Every position searches all others of its launch for its id, so their number is bounded.
const POSITIONS_PER_LAUNCH: usize = 1 << 14;

const POSITIONS_PER_BLOCK: usize = 4;

impl Kernel<Cuda> for Lookup {
    type Saved = Indices;

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Indices)> {
        let table = call.inputs[0];
        let stored = if table.dtype() == DType::F32 { DType::F32 } else { call.dtype() };
        let ids = Indices::new("embedding", &self.ids, table)?;
        Ok((look_up(&copy::dense(table, stored)?, &ids, call.dtype())?, ids))
    }

    fn backward(&self, ids: &Indices, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let (rows, width) = back.shape(0).dims2()?;
        let gradient = table_gradient(dy.peek(), ids, rows, width)?;
        if let Some(row) = self.padding_idx {
            gradient.narrow(0, row, 1)?.zero_set()?;
        }
        back.give(0, || Ok(gradient))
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
        KERNELS.launch(kernel, &y, Grid::of_cells(count, width), &[table, &y, &ids])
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
        KERNELS.launch("add_rows", dy, grid, &[dy, &table, &ids, &start, &end])?;
    }
    Ok(table)
}
