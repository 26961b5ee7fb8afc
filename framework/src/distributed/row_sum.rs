//! Summing the gradients of sparse tables over a group. Only the rows that some member has touched travel.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Group;
use crate::Result;
use crate::nn::Gradients;
use crate::nn::flat::Exchange;
use crate::nn::internal::gradients::{self, Rows};

/// The rows that a process has touched in each table that has a gradient there, by the table's position.
#[derive(Serialize, Deserialize)]
pub(crate) struct TouchedRows(BTreeMap<usize, Vec<usize>>);

impl TouchedRows {
    /// Gives the sums of these `tables` the same rows in all `sets`, so that they can be added.
    pub fn align(sets: &mut [Gradients], tables: &[usize]) -> Self {
        let align =
            |&table: &usize| Some((table, gradients::align_rows(sets, table)?.ids().into()));
        Self(tables.iter().filter_map(align).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Replaces the tables' gradients in the set of each device with their sums, given the rows of `all` processes.
    pub fn sum(all: Vec<Self>, sets: &mut [Gradients], group: &Group) -> Result<()> {
        let mut together = BTreeMap::<usize, Vec<usize>>::new();
        for (table, ids) in all.into_iter().flat_map(|process| process.0) {
            together.entry(table).or_default().extend(ids);
        }
        for (table, ids) in together {
            let rows = Rows::new(ids, sets[0].parameter(table).shape().dims()[1]);
            let mut terms = Vec::new();
            for (set, device) in sets.iter_mut().zip(group.devices()) {
                terms.push(gradients::take_rows(set, table, &rows, device)?);
            }
            let own = |local: usize| Ok(terms[local].clone());
            let sums = group.exchange_vector(Exchange::AllReduce, rows.elem_count(), own)?;
            for (set, sum) in sets.iter_mut().zip(sums) {
                gradients::set_rows(set, table, &rows, &sum)?;
            }
        }
        Ok(())
    }
}
