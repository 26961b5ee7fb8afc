//! What `transformers` gives its templates, and where minijinja must be told to behave as Jinja does.

use std::fmt::Write;

use chrono::NaiveDate;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value, escape_formatter, tests};

use super::to_json::to_json;
use super::values::{Float, named, refusal};

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    minijinja_contrib::add_to_environment(&mut environment);
    environment.add_function("raise_exception", |why: String| Err::<(), _>(refusal(why)));
    environment.add_filter("tojson", to_json);
    for name in ["escape", "e", "forceescape"] {
        environment.add_filter(name, escape);
    }
    environment.add_filter("center", center);
    environment.add_filter("truncate", truncate);
    environment.add_filter("wordcount", |text: &str| {
        text.split(|mark: char| !mark.is_alphanumeric() && mark != '_')
            .filter(|word| !word.is_empty())
            .count()
    });
    environment.add_test("iterable", |value: &Value| !value.is_none() && tests::is_iterable(value));
    // Jinja asks only whether it has a length and items.
    environment.add_test("sequence", |value: &Value| {
        use ValueKind::{Map, Seq, String, Undefined};
        matches!(value.kind(), Undefined | String | Seq | Map)
    });
    environment.add_test("float", |value: &Value| Float::of(value).is_some());
    // In Python a boolean is an integer.
    environment.add_test("number", |value: &Value| {
        value.is_number() || value.kind() == ValueKind::Bool || Float::of(value).is_some()
    });
    environment.set_formatter(|out, state, value| match Float::of(value) {
        Some(float) => Ok(write!(out, "{float}")?),
        None => escape_formatter(out, state, value),
    });
    Ok(environment)
}

/// The function `strftime_now`, for which it is always the start of this `day`.
pub(super) fn strftime_on(day: NaiveDate) -> Value {
    Value::from_function(move |format: &str| {
        let mut text = String::new();
        write!(text, "{}", day.and_time(Default::default()).format(format))
            .map_err(|_| refusal(format!("strftime_now does not know the format {format:?}")))?;
        Ok::<_, Error>(text)
    })
}

/// With the entities of MarkupSafe.
fn escape(value: &Value) -> String {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("\"", "&#34;"), ("'", "&#39;")];
    entities.iter().fold(value.to_string(), |text, (mark, entity)| text.replace(mark, entity))
}

fn center(value: &Value, width: Option<u16>) -> String {
    let (text, width) = (value.to_string(), usize::from(width.unwrap_or(80)));
    let padding = width.saturating_sub(text.chars().count());
    // Python puts an odd space on the left only if the width is odd too.
    let left = padding / 2 + (padding & width & 1);
    [" ".repeat(left), text, " ".repeat(padding - left)].concat()
}

/// minijinja's own takes its options only by name.
fn truncate(
    state: &mut State,
    value: &Value,
    options: Rest<ValueOrKwargs>,
) -> Result<Value, Error> {
    let options = named(options, &["length", "killwords", "end", "leeway"])?;
    minijinja_contrib::filters::truncate(state, value, options)
}
