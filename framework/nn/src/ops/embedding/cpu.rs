use super::Lookup;
use crate::backend::cpu::scatter::{self, Lanes};
use crate::backend::rows::{ROWS_AHEAD, prefetch_row};
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Lookup {
    /// The row of each id.
    type Saved = Vec<usize>;

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Vec<usize>)> {
        let (rows, width) = (self.rows(call.inputs[0].dims())?, call.inputs[0].dim(1)?);
        let table = &*call.read(0)?;
        let mut y = unfilled(rows.len() * width);
        for_row_runs(&mut y, (width, 1), |first, run| {
            for (at, y) in (first..).zip(run.chunks_exact_mut(width)) {
                if let Some(&ahead) = rows.get(at + ROWS_AHEAD) {
                    prefetch_row(table.as_ptr().wrapping_add(ahead * width), width);
                }
                elementwise::assign_serial(y, &table[rows[at] * width..][..width]);
            }
        });
        Ok((y, rows))
    }

    fn backward(&self, rows: &Vec<usize>, dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        if back
            .write_rows(0, |sums, factor| sums.add_all(self.but_padding(rows), dy.peek(), factor))?
        {
            return Ok(());
        }
        let (len, width) = back.shape(0).dims2()?;
        let mut dy = dy.into_vec::<T>()?;
        for (dy, &row) in dy.chunks_exact_mut(width.max(1)).zip(rows) {
            if Some(row) == self.padding_idx {
                dy.fill(T::zero());
            }
        }
        let lanes = Lanes { len, picked: rows.len(), inner: width };
        back.write(0, |table, accumulate| scatter::add_rows(table, lanes, rows, &dy, accumulate))
    }
}
