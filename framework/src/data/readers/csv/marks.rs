//! What the commas and points in a table's numbers mean.

/// What spreadsheets, pandas, R, databases and the UCI repository write for a missing value, in any case.
const MISSING: [&str; 10] = ["", "NA", "N/A", "#N/A", "<NA>", "NaN", "null", "None", "?", "\\N"];

/// How a table writes numbers. Its errors say what is wrong with a cell.
#[derive(Clone, Copy, Debug)]
pub(in crate::data::readers) struct Notation {
    pub(super) delimiter: u8,
    pub(super) marks: Marks,
}

impl Notation {
    pub fn optional_number(self, text: &str) -> Result<Option<f64>, &'static str> {
        let is_missing = MISSING.iter().any(|spelling| text.eq_ignore_ascii_case(spelling));
        if is_missing { Ok(None) } else { self.number(text).map(Some) }
    }

    pub fn number(self, text: &str) -> Result<f64, &'static str> {
        if let Some(flag) =
            ["false", "true"].iter().position(|word| text.eq_ignore_ascii_case(word))
        {
            return Ok(flag as f64);
        }
        let has_semicolons = self.delimiter == b';';
        let by_point =
            (has_semicolons || self.marks.has_decimal_comma) && could_be_grouped(text, '.');
        let by_comma = !has_semicolons && could_be_grouped(text, ',');
        if by_point || by_comma {
            return Err(
                "could have decimals or a thousands separator; save plain numbers, with commas between cells",
            );
        }
        if !has_semicolons && self.marks.has_trusted_point && has_decimal_comma(text) {
            return Err(
                "has a decimal comma, so the point in a number such as 1.234 above it may have been a thousands \
                 separator; save plain numbers",
            );
        }
        let respelled = |_| text.replace(',', ".").replace('\u{2212}', "-").parse();
        let number = text.parse::<f64>().or_else(respelled).ok();
        number.filter(|number| number.is_finite()).ok_or("is not a plain number, such as -1234.5")
    }
}

/// What has been seen of them in one pass over a file. So a row is read alike in every epoch.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Marks {
    /// A number such as `85,5`.
    pub has_decimal_comma: bool,
    /// One such as `1.234` before any of those, whose point has been taken as decimal.
    pub has_trusted_point: bool,
}

impl Marks {
    pub fn note(&mut self, cells: &[String]) {
        let cells = || cells.iter().map(|cell| cell.trim());
        self.has_decimal_comma = self.has_decimal_comma || cells().any(has_decimal_comma);
        if !self.has_decimal_comma && !self.has_trusted_point {
            self.has_trusted_point = cells().any(|cell| could_be_grouped(cell, '.'));
        }
    }
}

/// Such as `85,5`. With three digits after it, a comma may be grouping instead.
fn has_decimal_comma(cell: &str) -> bool {
    let number = cell.strip_prefix('-').unwrap_or(cell).as_bytes();
    let whole = number.iter().take_while(|byte| byte.is_ascii_digit() || **byte == b'.').count();
    match &number[whole..] {
        [b',', decimals @ ..] => {
            whole > 0 && !matches!(decimals.len(), 0 | 3) && decimals.iter().all(u8::is_ascii_digit)
        }
        _ => false,
    }
}

/// Whether the `mark` in a cell such as `1.234` could as well separate thousands.
fn could_be_grouped(cell: &str, mark: char) -> bool {
    cell.trim_start_matches(['-', '+']).split_once(mark).is_some_and(|(before, after)| {
        after.len() == 3
            && (1..=3).contains(&before.len())
            && !before.starts_with('0')
            && before.bytes().chain(after.bytes()).all(|byte| byte.is_ascii_digit())
    })
}
