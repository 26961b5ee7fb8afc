//! The gradients of [sparse](crate::Parameter::set_sparse) tables.
//!
//! Lookups add to the rows that they have touched, apart from any dense terms. Before sums are added to each other, all are made
//! *compact* on the same [`Rows`]. From then on they are short vectors, which are scaled, measured and clipped as any other.
//! Whoever asks for all elements has the sum *spread* again, and that remembers its rows.

use std::ops::Range;

use candle_core::{Device, Result, Shape, Tensor};

use super::Gradients;
use super::sum::{Factors, Sum};
use crate::backend::cpu::update;
use crate::backend::device::moved;
use crate::backend::rows::{RowSums, Rows, Run, runs};
use crate::backend::{flat, host};
use crate::runtime::Rounding;

/// What the values of a compact [`Sum`] are of.
#[derive(Clone, Debug)]
pub(super) struct Compact {
    rows: Rows,
    /// Of the rows' vector: all, or those of a share.
    elements: Range<usize>,
    /// That of the sum when it is spread.
    pub spread_shape: Shape,
}

impl Sum {
    pub fn lookups(&mut self) -> &mut RowSums {
        self.lookups.get_or_insert_with(|| RowSums::new(self.width))
    }

    /// [`Self::add_on_host`] for the rows that a micro batch has looked up.
    pub fn add_lookups(
        &mut self,
        terms: Option<&RowSums>,
        factors: Factors,
        rounding: Option<Rounding>,
    ) {
        self.scale_lookups(factors.sum);
        if let Some(terms) = terms {
            let sums = self.lookups();
            terms.iter().for_each(|(id, row)| sums.add(id, row, factors.gradient as f32));
        }
        if let Some((sums, rounding)) = self.lookups.as_mut().zip(rounding) {
            rounding.apply(&mut sums.values);
        }
    }

    pub fn scale_lookups(&mut self, factor: f64) {
        if let Some(sums) = self.lookups.as_mut().filter(|_| factor != 1.) {
            update::sum_and_scale(&mut sums.values, &[], factor);
        }
    }

    /// Moves the values among the lookups. Of a dense term, only rows that are not all zeros count as touched.
    fn collect_rows(&mut self) {
        if self.on_host().is_none() {
            return;
        }
        let sums = self.lookups.get_or_insert_with(|| RowSums::new(self.width));
        let compact = self.compact.take();
        let first = compact.as_ref().map_or(self.first, |compact| compact.elements.start);
        let mut rest = &self.values[..];
        for Run { row, columns } in runs(first..first + rest.len(), self.width) {
            let terms = rest.split_off(..columns.len()).expect("the runs cover the values");
            let id = match &compact {
                Some(compact) => compact.rows.ids()[row],
                None if terms.iter().all(|&term| term == 0.) => continue,
                None => row,
            };
            sums.row(id)[columns].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
        if let Some(compact) = compact {
            self.shape = compact.spread_shape;
        }
        self.is_filled = false;
    }

    /// Readies it for a dense term.
    pub fn undo_compact(&mut self) {
        if self.compact.is_some() {
            self.collect_rows();
        }
    }

    /// Gives it a value for each of its elements.
    pub fn spread(&mut self) {
        self.undo_compact();
        let Some(mut sums) = self.lookups.take() else { return };
        let (first, width) = (self.first, self.width);
        self.on_host();
        self.write(|values, is_filled| {
            if !is_filled {
                values.fill(0.);
            }
            for (id, row) in sums.iter() {
                for (element, term) in (id * width..).zip(row) {
                    if let Some(value) =
                        element.checked_sub(first).and_then(|at| values.get_mut(at))
                    {
                        *value += term;
                    }
                }
            }
        });
        sums.values.fill(0.);
        self.lookups = Some(sums);
    }

    /// Its rows, if it is compact and has had no term since.
    fn rows(&self) -> Option<&Rows> {
        self.compact.as_ref().filter(|_| self.lookups.is_none()).map(|compact| &compact.rows)
    }

    /// Empties it, and lends `write` the memory for these `elements` of the `rows`.
    fn make_compact(
        &mut self,
        rows: &Rows,
        elements: Range<usize>,
        write: impl FnOnce(&mut [f32]),
    ) {
        self.clear();
        let spread_shape = std::mem::replace(&mut self.shape, elements.len().into());
        self.compact = Some(Compact { rows: rows.clone(), elements, spread_shape });
        self.write(|values, _| write(values));
    }

    /// Makes a sum that exists compact on these `rows`, which include its own.
    fn select(&mut self, rows: &Rows) {
        if self.rows() == Some(rows) {
            return;
        }
        self.collect_rows();
        let Some(sums) = self.lookups.take() else { return };
        let width = self.width;
        self.make_compact(rows, 0..rows.elem_count(), |values| {
            for (values, &id) in values.chunks_exact_mut(width).zip(rows.ids()) {
                match sums.get(id) {
                    Some(row) => values.copy_from_slice(row),
                    None => values.fill(0.),
                }
            }
        });
    }
}

impl Gradients {
    /// Adds to the sums of sparse tables those of `whole`, which weighs its micro batches alike. [Shares](Self::of_share) get
    /// all rows this way, and each keeps its own once they have been reduced.
    pub fn add_sparse(&mut self, whole: &Self) {
        for position in (0..self.len()).filter(|&at| whole.parameters[at].is_sparse()) {
            let mut terms = whole.sums[position].lock();
            terms.collect_rows();
            let once = Factors { sum: 1., gradient: 1. };
            self.sums[position].get_mut().add_lookups(terms.lookups.as_ref(), once, None);
        }
    }
}

/// Makes the sums at `position` compact on all rows that any of the `sets` has touched. Returns those, if one has a gradient.
pub fn align_rows(sets: &mut [Gradients], position: usize) -> Option<Rows> {
    let mut sums: Vec<_> = sets.iter_mut().map(|set| set.sums[position].get_mut()).collect();
    if !sums.iter().any(|sum| sum.exists()) {
        return None;
    }
    if let Some(rows) = sums[0].rows()
        && sums.iter().all(|sum| sum.rows() == Some(rows))
    {
        return Some(rows.clone());
    }
    let mut ids = Vec::new();
    for sum in &mut sums {
        sum.collect_rows();
        ids.extend(sum.lookups().iter().map(|(id, _)| id));
    }
    let rows = Rows::new(ids, sums[0].width);
    sums.iter_mut().for_each(|sum| sum.select(&rows));
    Some(rows)
}

/// The rows of the sum at `position`, if that is compact.
pub fn rows_of(gradients: &Gradients, position: usize) -> Option<Rows> {
    gradients.sums[position].lock().rows().cloned()
}

/// What the sum at `position` holds now: its [elements](Gradients::elements), or some of the compact vector.
pub fn stored_elements(gradients: &Gradients, position: usize) -> Range<usize> {
    let compact = gradients.sums[position].lock().compact.as_ref().map(|one| one.elements.clone());
    compact.unwrap_or_else(|| gradients.elements(position))
}

/// The compact vector of these `rows` of the sum at `position`, which include its own, on `device`.
pub fn take_rows(
    gradients: &mut Gradients,
    position: usize,
    rows: &Rows,
    device: &Device,
) -> Result<Option<Tensor>> {
    let sum = gradients.sums[position].get_mut();
    // That of a share may be compact on the same rows, and lack some of their elements.
    sum.collect_rows();
    sum.select(rows);
    sum.on_host().map(|values| flat::from_host(values.to_vec(), device)).transpose()
}

/// Replaces the sum at `position` with its own part of the `compact` vector of these `rows`.
pub fn set_rows(
    gradients: &mut Gradients,
    position: usize,
    rows: &Rows,
    compact: &Tensor,
) -> Result<()> {
    let own = rows.compact(gradients.elements(position));
    let sum = gradients.sums[position].get_mut();
    host::with_slice::<f32, _>(&moved(compact, &Device::Cpu)?, |all| {
        sum.make_compact(rows, own.clone(), |values| values.copy_from_slice(&all[own]));
    })
}
