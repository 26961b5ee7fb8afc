//! What serde says of a configuration, as data.

use std::path::PathBuf;

use serde::de::value::{Error as PlainError, MapDeserializer};
use serde::de::{self, DeserializeOwned, Error as _};
use serde_json::Value;
use serde_path_to_error::Segment;

use crate::json::{self, Misfit};

/// Why a value is not of the type that it should have.
pub(super) struct Problem {
    pub kind: Kind,
    /// The keys and list indices that lead to the fault, as far as they are known.
    pub path: Vec<String>,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    UnknownKey,
    /// A required key other than `type` has not been given.
    MissingKey,
    /// A name is none of an enum's variants, or of the registered types.
    UnknownName,
    BadValue,
}

impl Problem {
    pub fn new(kind: Kind, path: &[String], message: impl ToString) -> Self {
        Self { kind, path: path.to_vec(), message: message.to_string() }
    }

    /// Whether it is what serde says when it is given `false` for a path.
    pub fn wants_path(&self) -> bool {
        serde_json::from_value::<PathBuf>(false.into())
            .is_err_and(|error| error.to_string() == self.message)
    }
}

pub(super) fn deserialize<T: DeserializeOwned>(value: &Value) -> Result<T, Problem> {
    json::deserialize(value).map_err(Problem::from)
}

impl From<Misfit> for Problem {
    fn from(Misfit { path, message }: Misfit) -> Self {
        let path = path.iter().map_while(|segment| match segment {
            Segment::Seq { index } => Some(index.to_string()),
            Segment::Map { key } | Segment::Enum { variant: key } => Some(key.clone()),
            Segment::Unknown => None,
        });
        Self { kind: kind_of(&message), path: path.collect(), message }
    }
}

/// An error's kind survives only in its text: typetag turns all that goes wrong inside a strategy
/// or a callback into a custom error. The path cannot tell either, since an unknown key and a bad
/// value have the same one. So the text is compared with serde's own wording of each kind.
fn kind_of(message: &str) -> Kind {
    const ANY_NAME: &str = "\0";
    let starts_like = |sample: PlainError| {
        let sample = sample.to_string();
        sample.split_once(ANY_NAME).is_some_and(|(start, _)| message.starts_with(start))
    };
    let lacks_type = message == PlainError::missing_field("type").to_string();
    if starts_like(PlainError::unknown_field(ANY_NAME, &[])) {
        Kind::UnknownKey
    } else if starts_like(PlainError::unknown_variant(ANY_NAME, &[])) {
        Kind::UnknownName
    } else if starts_like(PlainError::missing_field(ANY_NAME)) && !lacks_type {
        Kind::MissingKey
    } else {
        Kind::BadValue
    }
}

/// The names that `type` can have in a `T`, such as a `Box<dyn Strategy>`, in this program.
///
/// typetag lists its registry only when it refuses a name.
pub(super) fn registered_types<T: DeserializeOwned>() -> &'static [&'static str] {
    let nameless = MapDeserializer::new([("type", "")].into_iter());
    match T::deserialize(nameless) {
        Err(ExpectedNames(names)) => names,
        Ok(_) => &[],
    }
}

/// An error that keeps nothing but the names that would have been accepted.
#[derive(Debug)]
struct ExpectedNames(&'static [&'static str]);

impl de::Error for ExpectedNames {
    fn custom<T: std::fmt::Display>(_: T) -> Self {
        Self(&[])
    }

    fn unknown_variant(_: &str, expected: &'static [&'static str]) -> Self {
        Self(expected)
    }
}

impl std::fmt::Display for ExpectedNames {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "expected one of {:?}", self.0)
    }
}

impl std::error::Error for ExpectedNames {}
