//! Updating some rows of a table: they are copied out with their state, updated as a small parameter, and copied back.

use super::slot::{Part, Slot};
use super::storage::Sharding;
use crate::Result;
use crate::nn::flat::{self, Exchange};
use crate::nn::internal::gradients::Rows;

pub(super) struct Excerpt {
    rows: Rows,
    /// The elements of its parts are those of the rows' compact vector.
    pub slot: Slot,
}

impl Excerpt {
    pub fn of(table: &Slot, rows: Rows) -> Result<Self> {
        let mut parts = Vec::new();
        for part in &table.parts {
            let take = |tensor| rows.take(tensor, part.elements.start);
            parts.push(Part {
                copy: part.copy.clone(),
                elements: rows.compact(part.elements.clone()),
                weights: take(&part.weights)?,
                state: part.state.iter().map(take).collect::<Result<_, _>>()?,
            });
        }
        let (parameter, state_names) = (table.parameter.clone(), table.state_names.clone());
        Ok(Self { rows, slot: Slot { parameter, state_names, parts, ..*table } })
    }

    pub fn put_back(self, table: &Slot, sharding: Option<&Sharding>) -> Result<()> {
        let Self { rows, slot } = self;
        for (own, part) in slot.parts.iter().zip(&table.parts) {
            for (values, whole) in own.tensors().zip(part.tensors()) {
                rows.put(values, whole, part.elements.start)?;
            }
        }
        let len = rows.elem_count();
        let Some(Sharding { group, .. }) =
            sharding.filter(|_| table.is_updated_in_shares() && len > 0)
        else {
            return Ok(());
        };
        // Each member has updated as many elements as its share happens to have, and brings zeros for the others.
        let updated = group.exchange_vector(Exchange::AllReduce, len, |local| {
            let Part { weights, elements, .. } = &slot.parts[local];
            let padded = || weights.pad_with_zeros(0, elements.start, len - elements.end);
            Ok((!elements.is_empty()).then(padded).transpose()?)
        })?;
        for (weights, part) in updated.iter().zip(&table.parts) {
            rows.put(weights, &flat::view(&part.copy, 0..part.copy.elem_count())?, 0)?;
        }
        Ok(())
    }
}
