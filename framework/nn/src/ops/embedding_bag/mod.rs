//! Looking up bags of rows, and reducing each bag to one row.

mod cpu;
#[cfg(test)]
mod tests;

use std::ops::Range;

use super::binary::mul;
use super::embedding::Lookup;
use super::scatter::{Combine, scatter_reduce};
use crate::backend::cpu::{Real, for_row_runs, simd};
use crate::backend::device::moved;
use crate::backend::host::{to_f64, to_indices};
use crate::ops::prelude::*;

/// How the rows of a bag become one. An empty bag gives zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum BagMode {
    /// Their sum, which may be weighted.
    Sum,
    /// Their mean.
    #[default]
    Mean,
    /// The largest of each column, or a NaN. The first of equals gets the gradient.
    Max,
}

/// Its inputs are the table, and any weight for each id.
pub(crate) struct Bags {
    mode: BagMode,
    /// The rows of all bags, without the padding.
    members: Vec<Member>,
    /// Where each bag starts among those, and where the last ends.
    bounds: Vec<usize>,
}

#[derive(Clone, Copy)]
struct Member {
    row: usize,
    /// Among the ids that were given, and so among the weights.
    position: usize,
}

/// Marks the columns of an empty bag.
const NO_WINNER: u32 = u32::MAX;

impl Bags {
    /// The bags of a `lookup` in a table of these `dims`: a row of ids each, or else what the `offsets` cut a vector into.
    pub fn new(
        mode: BagMode,
        lookup: &Lookup,
        offsets: Option<&Tensor>,
        dims: &[usize],
    ) -> Result<Self> {
        let mut starts = match (lookup.ids.dims(), offsets) {
            (&[bags, len], None) => (0..bags).map(|bag| (bag * len) as i64).collect(),
            ([_], Some(offsets)) if offsets.rank() == 1 => to_indices("embedding_bag", offsets)?,
            (ids, offsets) => bail!(
                "embedding_bag: needs ids of (bags, length), or a vector of ids and one of offsets; got ids {ids:?} and \
                 offsets {:?}",
                offsets.map(Tensor::dims)
            ),
        };
        let rows = lookup.rows(dims)?;
        starts.push(rows.len() as i64);
        if starts[0] != 0 || !starts.is_sorted() || rows.len() >= NO_WINNER as usize {
            bail!(
                "embedding_bag: the offsets must start at 0, never fall, and end within the {} ids, of which there must be \
                 fewer than 2^32",
                rows.len()
            )
        }
        let mut bags = Self { mode, members: Vec::with_capacity(rows.len()), bounds: vec![0] };
        for bag in starts.windows(2) {
            let all =
                (bag[0] as usize..bag[1] as usize).map(|at| Member { row: rows[at], position: at });
            bags.members.extend(all.filter(|member| Some(member.row) != lookup.padding_idx));
            bags.bounds.push(bags.members.len());
        }
        Ok(bags)
    }

    fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    /// Where a `bag`'s members are.
    fn span(&self, bag: usize) -> Range<usize> {
        self.bounds[bag]..self.bounds[bag + 1]
    }

    /// The cost of a column of a bag, for cutting up the work.
    fn mean_size(&self) -> usize {
        1 + self.members.len() / self.len().max(1)
    }

    /// For each column of each bag, the member that has the largest value. `row_of` gives a member's values.
    fn winners<'a, T: Real>(
        &self,
        width: usize,
        row_of: impl Fn(usize) -> &'a [T] + Sync,
    ) -> Vec<u32> {
        let mut winners = vec![NO_WINNER; self.len() * width];
        for_row_runs(&mut winners, (width, 2 * self.mean_size()), |first, run| {
            let mut largest = vec![T::zero(); width];
            simd!(T, |_s| for (bag, winners) in (first..).zip(run.chunks_exact_mut(width)) {
                for member in self.span(bag) {
                    let columns = winners.iter_mut().zip(&mut largest).zip(row_of(member));
                    for ((winner, largest), &value) in columns {
                        let wins = (*winner == NO_WINNER) | (value > *largest) | value.is_nan();
                        *largest = if wins { value } else { *largest };
                        *winner = if wins { member as u32 } else { *winner };
                    }
                }
            });
        });
        winners
    }
}

impl Op for Bags {
    /// Rounding its operands would take a pass over the whole table.
    const ONLY_MOVES: bool = true;

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (table, device) = (inputs[0], inputs[0].device());
        let numbers =
            |all: Vec<usize>| Tensor::from_iter(all.into_iter().map(|at| at as i64), &Device::Cpu);
        let ids = numbers(self.members.iter().map(|member| member.row).collect())?;
        let rows = driver::run("embedding", Lookup { ids, padding_idx: None }, [table])?;
        let zeros = Tensor::zeros(self.shape(inputs), rows.dtype(), device)?;
        if zeros.elem_count() == 0 || self.members.is_empty() {
            // This keeps the table in the graph, which so gets a gradient of zeros.
            return zeros.broadcast_add(&rows.sum_all()?);
        }
        if self.mode == BagMode::Max {
            let (values, width) = (to_f64(&rows.flatten_all()?)?, rows.dim(1)?);
            let winners = self.winners(width, |member| &values[member * width..][..width]);
            // Empty bags take a row of zeros, after all others.
            let places = winners.into_iter().map(|member| member.min(self.members.len() as u32));
            let places = Tensor::from_iter(places, &Device::Cpu)?.reshape(zeros.shape())?;
            return rows.pad_with_zeros(0, 0, 1)?.gather(&moved(&places, device)?, 0);
        }
        let rows = match inputs.get(1) {
            None => rows,
            Some(weights) => {
                let positions =
                    numbers(self.members.iter().map(|member| member.position).collect())?;
                let weights = weights.flatten_all()?.contiguous()?;
                mul(&rows, &weights.index_select(&moved(&positions, device)?, 0)?.unsqueeze(1)?)?
            }
        };
        let owners =
            numbers((0..self.len()).flat_map(|bag| self.span(bag).map(move |_| bag)).collect())?;
        let combine = if self.mode == BagMode::Sum { Combine::Sum } else { Combine::Mean };
        scatter_reduce(&zeros, &owners, &rows, 0, combine, false)
    }

    fn shape(&self, inputs: &[&Tensor]) -> Shape {
        (self.len(), inputs[0].dims()[1]).into()
    }

    fn keeps(&self, input: usize, wanted: &Wanted) -> bool {
        // A second derivative of the maximum finds the winners again.
        input == 1 || wanted.has(1) || self.mode == BagMode::Max
    }
}

impl ComposedOnCuda for Bags {}
