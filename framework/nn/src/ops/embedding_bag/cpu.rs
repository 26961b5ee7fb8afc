use super::{BagMode, Bags, NO_WINNER};
use crate::backend::rows::{ROWS_AHEAD, prefetch_row};
use crate::ops::prelude::cpu::*;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Bags {
    /// The [winners](Bags::winners) of a maximum.
    type Saved = Vec<u32>;

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Vec<u32>)> {
        let (table, width) = (&*call.read_wide(0)?, call.inputs[0].dim(1)?);
        let row_of = |member| self.row_of(member, table, width);
        let mut y = unfilled(self.len() * width);
        if self.mode == BagMode::Max {
            let winners = self.winners(width, row_of);
            for_row_runs(&mut y, (width, 4), |first, run| {
                let columns = winners[first * width..].iter().zip((0..width).cycle());
                for (y, (&winner, column)) in run.iter_mut().zip(columns) {
                    let member = self.members.get(winner as usize);
                    *y = member.map_or(T::zero(), |member| table[member.row * width + column]);
                }
            });
            return Ok((y, winners));
        }
        let weights = call.read_optional(1)?;
        let weights = weights.as_deref();
        for_row_runs(&mut y, (width, self.mean_size()), |first, run| {
            run.fill(T::zero());
            simd!(T, |s| for (bag, y) in (first..).zip(run.chunks_exact_mut(width)) {
                for member in self.span(bag) {
                    add_scaled(s, y, row_of(member), self.factor(bag, member, weights));
                }
            });
        });
        Ok((y, Vec::new()))
    }

    fn backward(
        &self,
        winners: &Vec<u32>,
        dy: Gradient,
        back: &mut Backward<Cpu<E>>,
    ) -> Result<()> {
        let (dy, width) = (dy.into_vec::<T>()?, back.shape(0).dim(1)?);
        let dy_of = |bag: usize| &dy[bag * width..][..width];
        if back.wants(1) {
            let (table, len) = (back.read_wide(0)?, back.shape(1).elem_count());
            back.give(1, || self.weight_gradients(len, &table, &dy, width))?;
        }
        let weights = back.optional(1).map(elements::<T>).transpose()?;
        let weights = weights.as_deref();
        let all_members =
            || (0..self.len()).flat_map(|bag| self.span(bag).map(move |at| (bag, at)));
        // The row, the column and the value of each term that a maximum passes on.
        let won = || {
            let columns = winners.iter().zip(&dy).zip((0..width).cycle());
            let filled = columns.filter(|((winner, _), _)| **winner != NO_WINNER);
            filled
                .map(|((&winner, &term), column)| (self.members[winner as usize].row, column, term))
        };
        let is_sparse = back.write_rows(0, |sums, scale| {
            sums.reserve(self.members.len());
            if self.mode == BagMode::Max {
                won().for_each(|(row, column, term)| sums.row(row)[column] += scale * to_f32(term));
                return Ok(());
            }
            for (bag, member) in all_members() {
                let factor = scale * to_f32(self.factor(bag, member, weights));
                sums.add(self.members[member].row, dy_of(bag), factor);
            }
            Ok(())
        })?;
        if is_sparse {
            return Ok(());
        }
        back.write(0, |table: &mut [T], accumulate| {
            // Each task owns some rows, so a row's terms add up in a fixed order.
            for_row_runs(table, (width, 1), |first, run| {
                if !accumulate {
                    run.fill(T::zero());
                }
                let own = first..first + run.len() / width;
                if self.mode == BagMode::Max {
                    for (row, column, term) in won().filter(|(row, ..)| own.contains(row)) {
                        run[(row - first) * width + column] += term;
                    }
                    return;
                }
                simd!(T, |s| for (bag, member) in all_members() {
                    let row = self.members[member].row;
                    if own.contains(&row) {
                        let sum = &mut run[(row - first) * width..][..width];
                        add_scaled(s, sum, dy_of(bag), self.factor(bag, member, weights));
                    }
                });
            });
        })
    }
}

impl Bags {
    /// A `member`'s row of the `table`. It asks for a later one meanwhile.
    #[inline(always)]
    fn row_of<'a, T>(&self, member: usize, table: &'a [T], width: usize) -> &'a [T] {
        if let Some(ahead) = self.members.get(member + ROWS_AHEAD) {
            prefetch_row(table[ahead.row * width..].as_ptr(), width);
        }
        &table[self.members[member].row * width..][..width]
    }

    /// What a `member`'s row is multiplied by in its `bag`'s sum or mean.
    #[inline(always)]
    fn factor<T: Real>(&self, bag: usize, member: usize, weights: Option<&[T]>) -> T {
        match (weights, self.mode) {
            (Some(weights), _) => weights[self.members[member].position],
            (None, BagMode::Mean) => T::one() / T::from_f64(self.span(bag).len() as f64),
            (None, _) => T::one(),
        }
    }

    /// Those of the weights of all `len` ids.
    fn weight_gradients<T: Real>(&self, len: usize, table: &[T], dy: &[T], width: usize) -> Vec<T> {
        let mut gradients = vec![T::zero(); len];
        simd!(T, |s| for (bag, dy) in dy.chunks_exact(width.max(1)).enumerate() {
            for member in self.span(bag) {
                let (row, mut sum) = (self.row_of(member, table, width), Vector::zero(s));
                spans!(s, T, width, |at| sum = at.load(row).mul_add(at.load(dy), sum));
                gradients[self.members[member].position] = sum.sum();
            }
        });
        gradients
    }
}

#[inline(always)]
fn add_scaled<T: Real, S: Simd>(s: S, sum: &mut [T], terms: &[T], factor: T) {
    let factor = Vector::splat(s, factor);
    spans!(s, T, sum.len(), |at| at.add_to(sum, at.load(terms) * factor));
}

fn to_f32(value: impl Real) -> f32 {
    candle_core::WithDType::to_f64(value) as f32
}
