//! File names from templates such as `{epoch:02d}-{val_loss:.2f}`.

use crate::{Error, Result, ensure_config};

/// Fills in `template`, labelling each value with its name if `insert_names`. Metrics that are not
/// known yet are 0.
pub(super) fn expand(
    template: &str,
    insert_names: bool,
    mut value_of: impl FnMut(&str) -> Option<f64>,
) -> Result<String> {
    let invalid = |why: &str| Error::Config(format!("checkpoint.filename {template:?} {why}"));
    let (mut name, mut rest) = (String::new(), template);
    while let Some((text, field)) = rest.split_once('{') {
        let field_and_rest = field.split_once('}').ok_or_else(|| invalid("has a { without a }"))?;
        let (key, format) = field_and_rest.0.split_once(':').unwrap_or((field_and_rest.0, ""));
        let value = format_number(value_of(key).unwrap_or(0.), format)
            .ok_or_else(|| invalid("has a format other than 03d, .2f or .2e"))?;
        // A metric called `val/loss` must not make a folder.
        let label = if insert_names { key.replace(['/', '\\'], "_") + "=" } else { String::new() };
        name.extend([text, &label, &value]);
        rest = field_and_rest.1;
    }
    name.push_str(rest);
    let is_plain = !name.is_empty() && !name.contains(['/', '\\']) && name != "last";
    ensure_config!(
        is_plain,
        "checkpoint.filename {template:?} must be a file's name other than \"last\"; folders go in checkpoint.dirpath"
    );
    Ok(name)
}

fn format_number(value: f64, format: &str) -> Option<String> {
    let size = |digits: &str| {
        if digits.is_empty() { Some(0) } else { digits.parse::<u8>().ok().map(usize::from) }
    };
    let Some((digits, kind)) = format.split_at_checked(format.len().wrapping_sub(1)) else {
        return format.is_empty().then(|| value.to_string());
    };
    let (width, decimals) = digits.split_once('.').unwrap_or((digits, "6"));
    let (width, decimals) = (size(width)?, size(decimals)?);
    match kind {
        "d" => Some(format!("{value:0width$.0}")),
        "f" => Some(format!("{value:0width$.decimals$}")),
        "e" => Some(format!("{value:.decimals$e}")),
        _ => None,
    }
}
