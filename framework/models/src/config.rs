//! Reading a `config.json`.

use std::path::Path;

use candle_lightning::weights::Pretrained;
use candle_lightning::{Error, Result, check_count, ensure_config};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub(crate) const FILE: &str = "config.json";
const MAX_LAYERS: usize = 1024;
pub(crate) const MAX_SIZE: usize = 1 << 24;

pub(crate) type Keys = Map<String, Value>;

/// An entry of `layer_types`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum LayerType {
    #[serde(alias = "attention")]
    FullAttention,
    SlidingAttention,
}

/// A model that can have a `config.json`.
pub(crate) fn open(source: &Path) -> Result<Pretrained> {
    ensure_config!(!source.is_file(), "{source:?} is a file; give the folder that has the {FILE}");
    Pretrained::open(source)
}

/// Reads the `config.json` of `source` with `parse`.
pub(crate) fn read<T>(source: &Path, parse: fn(Keys) -> Result<T>) -> Result<T> {
    let keys: Keys = open(source)?.json(FILE)?;
    // timm's files have the second.
    let has_type = keys.contains_key("model_type") || keys.contains_key("architecture");
    ensure_config!(has_type, "the {FILE} of {source:?} has no model_type");
    parse(keys).map_err(|error| Error::Config(format!("the {FILE} of {source:?}: {error}")))
}

/// Refuses a `config.json`, `found` at `source`, that differs from a model's `own`. They are compared as they
/// are saved, since a checkpoint holds no more.
pub(crate) fn check_same<T: Serialize>(own: &T, found: &T, source: &Path) -> Result<()> {
    let own = serde_json::to_value(own).map_err(Error::other)?;
    let found = serde_json::to_value(found).map_err(Error::other)?;
    for (key, value) in own.as_object().into_iter().flatten() {
        ensure_config!(
            found[key] == *value,
            "the model's {key} is {value}, but the {FILE} of {source:?}, which the export would get, has {}; put the \
             original back",
            found[key]
        );
    }
    Ok(())
}

/// Implements `Deserialize` with the type's `from_keys`, so that every way to it makes the same checks.
macro_rules! deserialize_from_keys {
    ($config:ty) => {
        impl<'de> serde::Deserialize<'de> for $config {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                Self::from_keys(serde::Deserialize::deserialize(from)?)
                    .map_err(serde::de::Error::custom)
            }
        }
    };
}
pub(crate) use deserialize_from_keys;

/// `keys` as a `T`, with the `defaults` of `transformers` for those that are absent.
pub(crate) fn parse<T: DeserializeOwned>(mut keys: Keys, defaults: Value) -> Result<T> {
    refuse_other_than(&keys, json!({ "add_cross_attention": false, "pruned_heads": {} }))?;
    ensure_config!(
        keys.get("quantization_config").is_none_or(Value::is_null),
        "it has a quantization_config; start from the model's unquantized weights"
    );
    fill_in(&mut keys, defaults);
    serde_path_to_error::deserialize(Value::from(keys))
        .map_err(|error| Error::Config(error.to_string()))
}

/// Moves the value under the first of each pair of `names`, if there is one, to the second.
pub(crate) fn rename<'a>(keys: &mut Keys, names: impl IntoIterator<Item = (&'a str, &'a str)>) {
    for (from, to) in names {
        if let Some(value) = keys.remove(from) {
            keys.insert(to.into(), value);
        }
    }
}

/// Gives the `keys` those of the `defaults` that they lack.
pub(crate) fn fill_in(keys: &mut Keys, defaults: Value) {
    for (key, default) in defaults.as_object().into_iter().flatten() {
        keys.entry(key).or_insert(default.clone());
    }
}

/// Gives a key that is absent or null a value for each of the model's layers.
pub(crate) fn fill_in_by_layer<T: Serialize>(
    keys: &mut Keys,
    key: &str,
    of_layer: impl Fn(u64) -> T,
) {
    if keys.get(key).is_none_or(Value::is_null) {
        let layers = keys.get("num_hidden_layers").and_then(Value::as_u64).unwrap_or(0);
        let values = (0..layers.min(MAX_LAYERS as u64)).map(|layer| json!(of_layer(layer)));
        keys.insert(key.into(), values.collect());
    }
}

/// A key that says at which interval some layers differ, or else the `usual` one.
pub(crate) fn interval(keys: &Keys, key: &str, usual: u64) -> Result<u64> {
    let Some(given) = keys.get(key).filter(|given| !given.is_null()) else { return Ok(usual) };
    let refusal = || Error::Config(format!("{key} must be a whole number from 1, got {given}"));
    given.as_u64().filter(|&interval| interval > 0).ok_or_else(refusal)
}

impl LayerType {
    pub fn of(is_windowed: bool) -> Self {
        if is_windowed { Self::SlidingAttention } else { Self::FullAttention }
    }
}

/// Refuses keys that would change the arithmetic, unless they are absent or have the `supported` values.
pub(crate) fn refuse_other_than(keys: &Keys, supported: Value) -> Result<()> {
    for (key, only) in supported.as_object().into_iter().flatten() {
        let Some(found) = keys.get(key).filter(|found| !found.is_null()) else { continue };
        let is_same = found == only || (found.is_number() && found.as_f64() == only.as_f64());
        ensure_config!(is_same, "{key} is {found}, but only {only} is supported");
    }
    Ok(())
}

pub(crate) fn unknown_type(found: &str, kind: &str, known: &str) -> Error {
    Error::Config(format!("its model_type is {found:?}, but {kind} is one of {known}"))
}

/// The sizes that every transformer has.
pub(crate) fn check_sizes(layers: usize, width: usize, heads: usize) -> Result<()> {
    check_count("the number of layers", layers, MAX_LAYERS)?;
    check_count("the width", width, MAX_SIZE)?;
    check_count("the number of heads", heads, width)
}

pub(crate) fn check_divides(heads: usize, whole: usize, what: &str) -> Result<()> {
    ensure_config!(
        heads > 0 && whole.is_multiple_of(heads),
        "{what} is {whole}, which {heads} heads cannot share evenly"
    );
    Ok(())
}

/// The ids under a key such as `eos_token_id`, which has none, one or a list.
pub(crate) fn token_ids(value: &Value) -> Vec<u32> {
    let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect()
}
