//! Noticing numbers that an f32 cannot keep apart.
//!
//! Nearly every float64 is rounded, and prices or populations lose nothing by that. Harm is done to large
//! numbers that lie close together, as times do. So a column is judged by a sample of its large numbers.

use std::fmt;

/// From here on, f32s are an eighth or more apart.
const LARGE: f64 = (1 << 20) as f64;

/// The large numbers of a column that are looked at.
pub(super) const SAMPLE_LEN: usize = 1024;

/// Among so many numbers, one pair may become equal by chance.
const NUMBERS_PER_ACCIDENT: usize = 50;

pub(super) fn is_large(number: f64) -> bool {
    number.is_finite() && number.abs() >= LARGE
}

/// How numbers would be spoiled as f32.
#[derive(Clone, Copy, Debug)]
pub(super) enum Spoiled {
    Merged(f64, f64),
    Infinite(f64),
}

impl Spoiled {
    /// From the first numbers of a column.
    pub fn among(numbers: impl IntoIterator<Item = f64>) -> Option<Self> {
        let large = numbers.into_iter().filter(|&number| is_large(number));
        let mut sorted: Vec<_> = large.take(SAMPLE_LEN).collect();
        sorted.sort_by(f64::total_cmp);
        // What differs by a float64's own rounding is one number.
        sorted.dedup_by(|next, kept| *next - *kept <= 4. * f64::EPSILON * kept.abs());
        let merged: Vec<_> =
            sorted.windows(2).filter(|pair| pair[0] as f32 == pair[1] as f32).collect();
        let first = merged.first().filter(|_| merged.len() * NUMBERS_PER_ACCIDENT > sorted.len());
        first.map(|pair| Self::Merged(pair[0], pair[1]))
    }

    fn by_overflow(number: f64) -> Option<Self> {
        (number.is_finite() && (number as f32).is_infinite()).then_some(Self::Infinite(number))
    }
}

/// `number` as an f32, unless it is large and is spoiled, alone or in its `column`.
pub(super) fn to_f32(
    number: f64,
    column: impl FnOnce() -> Option<Spoiled>,
) -> Result<f32, Spoiled> {
    let spoiled = is_large(number).then(|| Spoiled::by_overflow(number).or_else(column));
    spoiled.flatten().map_or(Ok(number as f32), Err)
}

impl fmt::Display for Spoiled {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Merged(first, second) => {
                write!(f, "{first} and {second} would be one number as f32, which has seven digits")
            }
            Self::Infinite(number) => write!(f, "{number:e} is too large for an f32"),
        }
    }
}

/// What to tell the user of a table whose `column` is spoiled.
pub(super) fn in_column(column: &str, spoiled: Spoiled) -> String {
    format!(
        "in {column:?}, {spoiled}; read it with `number`, and shift or scale it before you convert it"
    )
}
