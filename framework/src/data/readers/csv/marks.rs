//! What the commas and points in a table's numbers mean.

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
pub(super) fn has_decimal_comma(cell: &str) -> bool {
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
pub(super) fn could_be_grouped(cell: &str, mark: char) -> bool {
    cell.trim_start_matches(['-', '+']).split_once(mark).is_some_and(|(before, after)| {
        after.len() == 3
            && (1..=3).contains(&before.len())
            && !before.starts_with('0')
            && before.bytes().chain(after.bytes()).all(|byte| byte.is_ascii_digit())
    })
}
