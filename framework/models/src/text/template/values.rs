//! The values that pass between a template and our code.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, Rest, Serde, ValueOrKwargs};
use minijinja::{Error, ErrorKind, Value, tests};
use serde_json::Value as Json;

pub(super) fn refusal(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, why.into())
}

/// A filter's `options`, with the positional ones under these `names`, as Python binds them.
pub(super) fn named(options: Rest<ValueOrKwargs>, names: &[&str]) -> Result<Kwargs, Error> {
    let mut positional = options.into_values();
    let given = Kwargs::try_from(positional.pop_if(|last| last.is_kwargs()).unwrap_or_default())?;
    if positional.len() > names.len() {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let by_name = given.args().map(|name| Ok((name, given.peek(name)?)));
    names.iter().copied().zip(positional).map(Ok).chain(by_name).collect()
}

pub(super) fn to_jinja(json: &Json) -> Value {
    match json {
        Json::Array(items) => items.iter().map(to_jinja).collect(),
        Json::Object(fields) => {
            Value::from_pairs(fields.iter().map(|(key, value)| (key.as_str(), to_jinja(value))))
        }
        Json::Number(number) if number.is_f64() => {
            Float(number.as_f64().unwrap_or_default()).into()
        }
        plain => Serde(plain).into(),
    }
}

/// A float that is printed as Python prints it, such as `1e-05`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Float(f64);

impl Float {
    pub fn of(value: &Value) -> Option<Self> {
        if tests::is_float(value) {
            return f64::try_from(value.clone()).ok().map(Self);
        }
        value.downcast_object_ref().copied()
    }
}

impl fmt::Display for Float {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // Rust takes to an exponent at the same sizes, but gives it neither a plus nor two digits.
        let text = format!("{:?}", self.0).to_lowercase();
        match text.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
            Some((digits, Ok(power))) => write!(f, "{digits}e{power:+03}"),
            _ => f.write_str(&text),
        }
    }
}

/// minijinja has no hook for printing a float within a list or a concatenation. So one with an exponent becomes an
/// object that prints itself.
impl From<Float> for Value {
    fn from(float: Float) -> Self {
        if float.to_string().contains('e') { Self::from_object(float) } else { float.0.into() }
    }
}

impl Object for Float {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{self}")
    }
}
