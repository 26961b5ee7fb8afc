//! The null fields that a table adds to the objects within its cells.
//!
//! Arrow gives each object all the fields that any in its place has, and `datasets` and polars write those to JSON
//! too. A tool call then has the arguments of all other tools. A null that the user wrote must stay, so they are
//! removed only from a file that bears both marks of this: all objects in one place have the same keys, and
//! some key is null in one of them and not in another.

use serde_json::Value;

use super::json::Fields;

/// What has been seen in one place of the records.
#[derive(Default)]
struct Shape {
    fields: Option<Vec<(String, Shape)>>,
    item: Option<Box<Shape>>,
    has_null: bool,
    has_value: bool,
}

impl Shape {
    /// Returns whether each object in `value` has the keys of the earlier ones in its place.
    fn note(&mut self, value: &Value) -> bool {
        self.has_null |= value.is_null();
        self.has_value |= !value.is_null();
        match value {
            Value::Array(items) => {
                items.iter().all(|item| self.item.get_or_insert_default().note(item))
            }
            Value::Object(fields) => {
                let first = || fields.keys().map(|key| (key.clone(), Self::default())).collect();
                let known = self.fields.get_or_insert_with(first);
                known.iter().map(|(key, _)| key).eq(fields.keys())
                    && known.iter_mut().zip(fields.values()).all(|(known, new)| known.1.note(new))
            }
            _ => true,
        }
    }

    fn field_shapes(&self) -> impl Iterator<Item = &Self> {
        self.fields.iter().flatten().map(|(_, shape)| shape)
    }

    fn has_optional_field(&self) -> bool {
        self.field_shapes().any(|field| field.has_null && field.has_value)
            || self.field_shapes().chain(self.item.as_deref()).any(Self::has_optional_field)
    }
}

/// Whether a file with these `records` is padded.
pub(super) fn is_padded(mut records: impl Iterator<Item = Fields>) -> bool {
    let mut shape = Shape::default();
    records.all(|fields| shape.note(&fields.into()))
        && shape.field_shapes().any(Shape::has_optional_field)
}

pub(super) fn has_null_field(value: &Value) -> bool {
    match value {
        Value::Object(fields) => {
            fields.values().any(|field| field.is_null() || has_null_field(field))
        }
        Value::Array(items) => items.iter().any(has_null_field),
        _ => false,
    }
}

pub(super) fn remove_null_fields(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(remove_null_fields);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_null_fields),
        _ => {}
    }
}
