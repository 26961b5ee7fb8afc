//! From labels as people write them to classes.

use std::collections::{BTreeMap, HashMap};

use candle_lightning::prelude::*;
use unicode_normalization::UnicodeNormalization;

use crate::table::Entry;

/// A soft hyphen, a zero-width space, direction marks, a word joiner and a byte order mark.
const INVISIBLE: [char; 6] = ['\u{ad}', '\u{200b}', '\u{200e}', '\u{200f}', '\u{2060}', '\u{feff}'];

/// How R, pandas, spreadsheets and databases write a missing value, in lower case.
const MISSING: [&str; 8] = ["na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"];

/// More fractions than half stars have are scores.
const MOST_FRACTIONS: usize = 10;

const REMEDY: &str = "if it is a class, list them all in model.classes";

/// The same for all spellings of one value, such as `1` and `1.0`, or `é` in one character and in two.
fn value_of(label: &str) -> String {
    let visible: String = label.nfc().filter(|character| !INVISIBLE.contains(character)).collect();
    let value = visible.split_whitespace().collect::<Vec<_>>().join(" ");
    let whole = [".0", ".00", ",0", ",00"].iter().find_map(|zeros| value.strip_suffix(zeros));
    whole.unwrap_or(&value).parse::<i64>().map_or(value, |number| number.to_string())
}

fn as_number(value: &str) -> Option<f64> {
    value.replace(',', ".").parse().ok().filter(|number: &f64| number.is_finite())
}

/// A model's classes, by name.
pub(crate) struct Labels<'a> {
    classes: &'a [String],
    by_name: HashMap<&'a str, u32>,
    by_value: HashMap<String, u32>,
}

impl<'a> Labels<'a> {
    pub fn new(classes: &'a [String]) -> Self {
        let numbered = || (0..).zip(classes);
        Self {
            classes,
            by_name: numbered().map(|(label, class)| (class.as_str(), label)).collect(),
            by_value: numbered().map(|(label, class)| (value_of(class), label)).collect(),
        }
    }

    /// A model whose classes are 0, 1 and so on has them in the order in which a file has `listed` their names.
    pub fn or_numbered(mut self, listed: &'a [String]) -> Self {
        let numbers = (0..listed.len()).map(|number| number.to_string());
        let has_names = listed.iter().all(|name| self.find(name).is_ok());
        if !has_names && numbers.eq(self.classes.iter().cloned()) {
            self.by_name = (0..).zip(listed).map(|(label, name)| (name.trim(), label)).collect();
        }
        self
    }

    /// The number of the class called `name`, or else what is wrong.
    pub fn find(&self, name: &str) -> Result<u32, String> {
        let found = self.by_name.get(name).or_else(|| self.by_value.get(&value_of(name)));
        found.copied().ok_or_else(|| {
            let count = self.classes.len();
            format!(
                "{name:.60?} is not among the model's {count} classes, such as {:?}",
                &self.classes[..count.min(5)]
            )
        })
    }
}

/// A value among the labels of a table.
struct Class<'a> {
    /// Its shortest spelling.
    name: &'a str,
    first_row: &'a Entry,
}

/// The classes that these rows and their labels have. Whole numbers are in their own order, so that a
/// label is its class's number. What may not be meant as a class is refused.
pub(crate) fn classes_in(labelled: &[(&Entry, String)]) -> Result<Vec<String>> {
    let mut classes = BTreeMap::new();
    for (row, name) in labelled {
        let class = classes.entry(value_of(name)).or_insert(Class { name, first_row: row });
        if name.len() < class.name.len() {
            class.name = name;
        }
    }
    refuse_missing(&classes)?;
    refuse_scores(&classes, labelled.len())?;
    refuse_lookalikes(&classes)?;
    let mut names: Vec<_> = classes.into_values().map(|class| class.name.to_owned()).collect();
    names.sort_by_cached_key(|name| {
        (name.parse::<i64>().ok(), name.trim_end_matches('.').to_lowercase())
    });
    Ok(names)
}

fn refuse_missing(classes: &BTreeMap<String, Class>) -> Result<()> {
    let words = classes.keys().filter(|value| as_number(value).is_none()).count();
    // Published datasets number their classes from 0, and give -1 to the rows that have none.
    let counts_from_zero = classes.contains_key("0") && !classes.contains_key("-2");
    for (value, Class { name, first_row }) in classes {
        let is_missing = MISSING.contains(&value.to_lowercase().as_str())
            || (value == "None" && words == 1)
            || (value == "-1" && counts_from_zero);
        if is_missing {
            return Err(first_row.error(format!(
                "the label {name:?} usually means that there is none; remove such rows or, {REMEDY}"
            )));
        }
    }
    Ok(())
}

fn refuse_scores(classes: &BTreeMap<String, Class>, rows: usize) -> Result<()> {
    let is_fraction = |value: &str| as_number(value).is_some_and(|number| number.fract() != 0.);
    let fractions: Vec<_> =
        classes.iter().filter(|(value, _)| is_fraction(value)).map(|(_, class)| class).collect();
    let are_scores = fractions.len() > MOST_FRACTIONS || 2 * fractions.len() > rows;
    match fractions.iter().min_by_key(|class| class.first_row.line()).filter(|_| are_scores) {
        Some(Class { name, first_row }) => Err(first_row.error(format!(
            "the label {name:?} is one of {} fractions, so it looks like a score; {REMEDY}",
            fractions.len()
        ))),
        None => Ok(()),
    }
}

/// Those that differ in case, in a final stop, or in letters of other scripts that look the same.
fn refuse_lookalikes(classes: &BTreeMap<String, Class>) -> Result<()> {
    let mut in_order: Vec<_> = classes.iter().collect();
    in_order.sort_by_key(|(_, class)| class.first_row.line());
    let mut by_letters = HashMap::new();
    let mut by_look = HashMap::new();
    for (value, class) in in_order {
        let letters = value.trim_end_matches('.').nfkc().collect::<String>().to_lowercase();
        let look: String = unicode_security::skeleton(&letters).collect();
        // Within ASCII, `1` and `l` or `rn` and `m` are told apart.
        let twin = by_look
            .insert(look, class.name)
            .filter(|twin| !(twin.is_ascii() && class.name.is_ascii()));
        if let Some(earlier) = by_letters.insert(letters, class.name).or(twin) {
            let [label, earlier] =
                [class.name, earlier].map(|name| format!("\"{}\"", name.escape_default()));
            return Err(class.first_row.error(format!(
                "the label {label} is also spelled {earlier}; use one spelling, or list both in model.classes"
            )));
        }
    }
    Ok(())
}
