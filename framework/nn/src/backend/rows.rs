//! Some rows of a table, which is all that a sparse gradient has.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};
use rustc_hash::FxHashMap;

use super::cpu::{self, Real, prefetch};
use super::device::moved;
use super::{cuda, dense, flat, host};
use crate::runtime::parallel;

/// How many rows ahead of their use those of a table are asked for, since they are rarely in the cache.
pub(crate) const ROWS_AHEAD: usize = 8;

/// Asks for the start of a row. The processor fetches the rest of a long one by itself.
#[inline(always)]
pub(crate) fn prefetch_row<T>(first: *const T, width: usize) {
    prefetch(first, width.min(64));
}

/// Sums for those rows of a table that have had a term.
#[derive(Clone, Debug)]
pub(crate) struct RowSums {
    width: usize,
    /// Where each row starts in `values`.
    starts: FxHashMap<usize, usize>,
    pub values: Vec<f32>,
}

impl RowSums {
    pub fn new(width: usize) -> Self {
        Self { width, starts: FxHashMap::default(), values: Vec::new() }
    }

    /// Makes room for this many further `rows`.
    pub fn reserve(&mut self, rows: usize) {
        self.starts.reserve(rows);
        self.values.reserve(rows * self.width);
    }

    /// The sum of a row, which starts at zero.
    pub fn row(&mut self, id: usize) -> &mut [f32] {
        let start = *self.starts.entry(id).or_insert_with(|| {
            self.values.resize(self.values.len() + self.width, 0.);
            self.values.len() - self.width
        });
        &mut self.values[start..][..self.width]
    }

    /// Adds `factor · terms` to a row.
    pub fn add(&mut self, id: usize, terms: &[impl Real], factor: f32) {
        for (sum, term) in self.row(id).iter_mut().zip(terms) {
            *sum += factor * candle_core::WithDType::to_f64(*term) as f32;
        }
    }

    /// Adds `factor` times each row of `terms`, from any device, to the row that its id names. Ids that are `None` are skipped.
    pub fn add_all(
        &mut self,
        ids: impl ExactSizeIterator<Item = Option<usize>>,
        terms: &Tensor,
        factor: f32,
    ) -> Result<()> {
        self.reserve(ids.len());
        host::with_slice::<f32, _>(&moved(&dense(terms, DType::F32)?, &Device::Cpu)?, |terms| {
            for (id, terms) in ids.zip(terms.chunks_exact(self.width)) {
                if let Some(id) = id {
                    self.add(id, terms, factor);
                }
            }
        })
    }

    pub fn get(&self, id: usize) -> Option<&[f32]> {
        Some(&self.values[*self.starts.get(&id)?..][..self.width])
    }

    /// Each row with its id, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &[f32])> {
        self.starts.iter().map(|(&id, &start)| (id, &self.values[start..][..self.width]))
    }
}

/// Some rows of a table, in rising order. Side by side they make a vector, which is called *compact*.
#[derive(Clone, Debug, PartialEq)]
pub struct Rows {
    ids: Arc<[usize]>,
    width: usize,
}

/// Elements that lie together in one row.
pub(crate) struct Run {
    pub row: usize,
    pub columns: Range<usize>,
}

/// Cuts some `elements` of a matrix of this `width` where its rows end.
pub(crate) fn runs(elements: Range<usize>, width: usize) -> impl Iterator<Item = Run> {
    (elements.start / width..elements.end.div_ceil(width)).map(move |row| {
        let first = row * width;
        Run { row, columns: elements.start.saturating_sub(first)..width.min(elements.end - first) }
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    FromTable,
    ToTable,
}

impl Rows {
    /// The rows with these `ids`, which may repeat, of a table of this `width`.
    pub fn new(mut ids: Vec<usize>, width: usize) -> Self {
        ids.sort_unstable();
        ids.dedup();
        Self { ids: ids.into(), width }
    }

    /// Their numbers in the table.
    pub fn ids(&self) -> &[usize] {
        &self.ids
    }

    /// The length of the compact vector.
    pub fn elem_count(&self) -> usize {
        self.ids.len() * self.width
    }

    /// What the compact vector has of some `elements` of the table.
    pub fn compact(&self, elements: Range<usize>) -> Range<usize> {
        let before = |element: usize| match self.ids.binary_search(&(element / self.width)) {
            Ok(place) => place * self.width + element % self.width,
            Err(place) => place * self.width,
        };
        before(elements.start)..before(elements.end)
    }

    /// Where in the table an element of the compact vector belongs.
    fn in_table(&self, element: usize) -> usize {
        self.ids[element / self.width] * self.width + element % self.width
    }

    /// Copies out what a `part` of the table has of these rows. That is an f32 vector, which starts at element `first`.
    pub fn take(&self, part: &Tensor, first: usize) -> Result<Tensor> {
        let len = self.compact(first..first + part.elem_count()).len();
        let values = flat::empty(len, DType::F32, part.device())?;
        self.copy(part, first, &values, Direction::FromTable)?;
        Ok(values)
    }

    /// Undoes [`Self::take`].
    pub fn put(&self, values: &Tensor, part: &Tensor, first: usize) -> Result<()> {
        self.copy(part, first, values, Direction::ToTable)
    }

    fn copy(&self, part: &Tensor, first: usize, values: &Tensor, to: Direction) -> Result<()> {
        let own = self.compact(first..first + part.elem_count());
        let device = part.device();
        let on_device = |numbers: Vec<i64>| moved(&Tensor::new(numbers, &Device::Cpu)?, device);
        if own.is_empty() {
            Ok(())
        } else if cpu::has_kernels(device) {
            host::with_slices_mut(&[part, values], |mut both| {
                let [part, values] = &mut both[..] else { unreachable!("two are locked") };
                self.copy_on_host(part, first, values, own.start, to);
            })
        } else if cuda::has_kernels(device) {
            let start_of = |run: Run| (self.ids[run.row] * self.width) as i64 - first as i64;
            let starts = on_device(runs(own.clone(), self.width).map(start_of).collect())?;
            let columns =
                cuda::update::Columns { width: self.width, first: own.start % self.width };
            cuda::update::copy_rows(part, &starts, columns, values, to == Direction::ToTable)
        } else {
            let places = on_device(own.map(|at| (self.in_table(at) - first) as i64).collect())?;
            match to {
                Direction::FromTable => values.slice_set(&part.index_select(&places, 0)?, 0, 0),
                Direction::ToTable => part.scatter_set(&places, values, 0),
            }
        }
    }

    /// The `part` starts at element `first` of the table, and the `values` at element `start` of the compact vector.
    fn copy_on_host(
        &self,
        mut part: &mut [f32],
        first: usize,
        values: &mut [f32],
        start: usize,
        to: Direction,
    ) {
        let chunk = parallel::items_per_task(values.len(), 4);
        let mut tasks = Vec::new();
        for (task, values) in values.chunks_mut(chunk).enumerate().rev() {
            let start = start + task * chunk;
            let own = part.split_off_mut(self.in_table(start) - first..);
            tasks.push((start, values, own.expect("the rows rise")));
        }
        parallel::for_each_part(tasks.into_iter().rev(), |(start, mut values, part)| {
            let first = self.in_table(start);
            for Run { row, columns } in runs(start..start + values.len(), self.width) {
                if let Some(ahead) = self.ids.get(row + ROWS_AHEAD) {
                    prefetch_row(
                        part.as_ptr().wrapping_add(ahead * self.width - first),
                        self.width,
                    );
                }
                let in_part = self.ids[row] * self.width + columns.start - first;
                let in_part = &mut part[in_part..][..columns.len()];
                let compact = values.split_off_mut(..columns.len()).expect("the runs cover them");
                match to {
                    Direction::FromTable => compact.copy_from_slice(in_part),
                    Direction::ToTable => in_part.copy_from_slice(compact),
                }
            }
        });
    }
}
