//! From typed values to JSON and back.
//!
//! The readers and writers are trait objects here. Otherwise serde would compile each type again for
//! each of them, in this crate and in every program, which takes a good part of a build.

use serde::Serialize;
use serde::de::{DeserializeOwned, Error as _};
use serde_json::Value;
use serde_path_to_error::{Path, Track};

use super::floats;
use crate::error::{Error, Result};

/// Why a value is not of the type that was asked for.
pub(crate) struct Misfit {
    pub path: Path,
    pub message: String,
}

/// Reads a value of some type, and keeps it.
type Read<'a> = &'a mut dyn FnMut(&mut dyn erased_serde::Deserializer) -> erased_serde::Result<()>;

/// A float that is not finite is [spelt out](floats::spell_float).
pub(crate) fn to_value(value: &impl Serialize) -> Result<Value> {
    write(value)
}

fn write(value: &dyn erased_serde::Serialize) -> Result<Value> {
    // Through text, so that an f32 of 0.1 stays 0.1 and does not become 0.10000000149.
    let text = serde_json::to_string(value).map_err(Error::other)?;
    let mut json = serde_json::from_str(&text).map_err(Error::other)?;
    // serde_json writes such a float as null, so a second look is needed to tell which it was.
    if text.contains("null")
        && let Ok(exact) = serde_value::to_value(value)
    {
        floats::spell_out(&mut json, &exact);
    }
    Ok(json)
}

pub(crate) fn from_value<T: DeserializeOwned>(value: &Value) -> Result<T> {
    deserialize(value).map_err(|misfit| Error::other(serde_json::Error::custom(misfit.message)))
}

/// [`from_value`] that says where the fault is.
pub(crate) fn deserialize<T: DeserializeOwned>(value: &Value) -> Result<T, Misfit> {
    let mut result = None;
    read_json(value, &mut |reader| {
        result = Some(erased_serde::deserialize(reader)?);
        Ok(())
    })?;
    Ok(result.expect("the value has been read"))
}

/// The spellings of floats count as such only if the value cannot be read with them as text.
fn read_json(value: &Value, read: Read) -> Result<(), Misfit> {
    let as_text = read_tracked(&mut <dyn erased_serde::Deserializer>::erase(value), read);
    as_text.or_else(|misfit| match floats::with_floats(value) {
        Some(reader) => read_tracked(&mut <dyn erased_serde::Deserializer>::erase(reader), read),
        None => Err(misfit),
    })
}

fn read_tracked(reader: &mut dyn erased_serde::Deserializer, read: Read) -> Result<(), Misfit> {
    let mut track = Track::new();
    let tracked = serde_path_to_error::Deserializer::new(reader, &mut track);
    let result = read(&mut <dyn erased_serde::Deserializer>::erase(tracked));
    result.map_err(|error| Misfit { path: track.path(), message: error.to_string() })
}
