//! NaN and infinity, which JSON does not have.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_value::{Value as Exact, ValueDeserializer};

/// YAML's spellings, which hardly any text of a user's is.
const SPELLINGS: [(&str, f64); 3] =
    [(".inf", f64::INFINITY), ("-.inf", f64::NEG_INFINITY), (".nan", f64::NAN)];

/// The text that stands for a float, if it is not finite.
pub(crate) fn spell_float(float: f64) -> Option<&'static str> {
    let is_same = |special: f64| special == float || (special.is_nan() && float.is_nan());
    SPELLINGS.iter().find(|(_, special)| is_same(*special)).map(|(text, _)| *text)
}

pub(super) fn read_float(text: &str) -> Option<f64> {
    SPELLINGS.iter().find(|(spelling, _)| *spelling == text).map(|(_, float)| *float)
}

/// Replaces those nulls of `json` that are floats in `exact`, which is the same value.
pub(super) fn spell_out(json: &mut Value, exact: &Exact) {
    match (json, exact) {
        (json, Exact::Option(Some(inner)) | Exact::Newtype(inner)) => spell_out(json, inner),
        (json @ Value::Null, Exact::F32(float)) => *json = spell_float(f64::from(*float)).into(),
        (json @ Value::Null, Exact::F64(float)) => *json = spell_float(*float).into(),
        (Value::Array(items), Exact::Seq(exact_items)) => {
            for (item, exact) in items.iter_mut().zip(exact_items) {
                spell_out(item, exact);
            }
        }
        (Value::Object(entries), Exact::Map(exact_entries)) => {
            for (key, exact) in exact_entries {
                if let Exact::String(key) = key
                    && let Some(entry) = entries.get_mut(key)
                {
                    spell_out(entry, exact);
                }
            }
        }
        _ => {}
    }
}

/// A reader of `json` that takes the spellings for floats, if it has any.
pub(super) fn with_floats(json: &Value) -> Option<ValueDeserializer<serde_json::Error>> {
    let mut exact = serde_value::to_value(json).ok()?;
    read_floats(&mut exact).then(|| ValueDeserializer::new(exact))
}

/// Returns whether there were any.
fn read_floats(value: &mut Exact) -> bool {
    let read_all = |values: &mut dyn Iterator<Item = &mut Exact>| {
        values.map(read_floats).filter(|&has_any| has_any).count() > 0
    };
    match value {
        Exact::String(text) => read_float(text).map(|float| *value = Exact::F64(float)).is_some(),
        Exact::Seq(items) => read_all(&mut items.iter_mut()),
        Exact::Map(entries) => read_all(&mut entries.values_mut()),
        _ => false,
    }
}

/// A float that is [spelt out](spell_float) whatever writes it, and read back wherever it stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "NumberOrText", try_from = "NumberOrText")]
pub(crate) struct Float(pub f64);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum NumberOrText {
    Number(f64),
    Text(String),
}

impl From<Float> for NumberOrText {
    fn from(Float(value): Float) -> Self {
        spell_float(value).map_or(Self::Number(value), |text| Self::Text(text.into()))
    }
}

impl TryFrom<NumberOrText> for Float {
    type Error = std::num::ParseFloatError;

    fn try_from(value: NumberOrText) -> Result<Self, Self::Error> {
        match value {
            NumberOrText::Number(value) => Ok(Self(value)),
            // Checkpoints of formats 1 and 2 may have Rust's `inf` and `NaN`.
            NumberOrText::Text(text) => {
                read_float(&text).map_or_else(|| text.parse(), Ok).map(Self)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_float_has_the_spelling_of_a_configuration_and_reads_what_checkpoints_hold() {
        let floats = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY, 0.5];
        let written = serde_json::to_value(floats.map(Float)).unwrap();
        assert_eq!(written, crate::json::to_value(&floats).unwrap());
        for json in [written, serde_json::json!(["NaN", "inf", "-inf", 0.5])] {
            let read: [Float; 4] = serde_json::from_value(json).unwrap();
            assert_eq!(format!("{:?}", read.map(|Float(value)| value)), format!("{floats:?}"));
        }
    }
}
