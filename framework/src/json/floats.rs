//! NaN and infinity, which JSON does not have.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_value::{Value as Exact, ValueDeserializer};

/// YAML's spellings, which hardly any text of a user's is.
const SPELLINGS: [(&str, f64); 3] =
    [(".inf", f64::INFINITY), ("-.inf", f64::NEG_INFINITY), (".nan", f64::NAN)];

/// The text that stands for a float in a configuration, if it is not finite.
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

/// A float that survives JSON, which has no NaN or infinity, by writing those as text.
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
        if value.is_finite() { Self::Number(value) } else { Self::Text(value.to_string()) }
    }
}

impl TryFrom<NumberOrText> for Float {
    type Error = std::num::ParseFloatError;

    fn try_from(value: NumberOrText) -> Result<Self, Self::Error> {
        match value {
            NumberOrText::Number(value) => Ok(Self(value)),
            NumberOrText::Text(text) => text.parse().map(Self),
        }
    }
}
