use super::Lookup;
use crate::backend::cuda::readings::with_fault_check;
use crate::backend::cuda::{Indices, WARP, pack_len};
use crate::backend::rows::RowSums;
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
        let table = back.shape(0).dims();
        let add_on_host = |sums: &mut RowSums, factor| {
            sums.add_all(self.but_padding(&self.rows(table)?), dy.peek(), factor)
        };
        if back.write_rows(0, add_on_host)? {
            return Ok(());
        }
        // A head that shares the table has left its gradient there.
        let sum = match back.take_sum(0, DType::F32)? {
            Some(sum) => sum.into_writable()?,
            None => Gradient::fresh(Tensor::zeros(back.shape(0), DType::F32, dy.peek().device())?),
        };
        add_rows(sum.peek(), dy.peek(), ids, self.padding_idx)?;
        back.pass_on(0, || Ok(sum))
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
        KERNELS.launch(kernel, &y, Grid::of_cells(&y, count, width), &[table, &y, &ids])
    })?;
    Ok(y)
}

/// Adds each row of `dy` to the row of an f32 `table` that its id names. Ids outside the table are skipped too.
pub(crate) fn add_rows(
    table: &Tensor,
    dy: &Tensor,
    ids: &Indices,
    skipped: Option<usize>,
) -> Result<()> {
    let (width, skipped) = (table.dim(1)?, skipped.map_or(-1, |id| id as i64));
    let count = ids.values.elem_count();
    for start in (0..count).step_by(POSITIONS_PER_LAUNCH) {
        let end = count.min(start + POSITIONS_PER_LAUNCH);
        let grid = Grid {
            blocks: [
                (end - start).div_ceil(POSITIONS_PER_BLOCK),
                width.div_ceil(pack_len(dy.dtype()) * WARP),
            ],
            threads: [WARP, POSITIONS_PER_BLOCK],
            shared_bytes: 0,
        };
        let ids = Ids { ids, fault: None, table };
        KERNELS.launch("add_rows", dy, grid, &[dy, table, &ids, &skipped, &start, &end])?;
    }
    Ok(())
}
