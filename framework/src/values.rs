//! The kinds of value that the Trainer's settings take.

use std::time::Duration;

use candle_core::DType;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Has a type read and write itself through a JSON value, with one message for what is not valid.
macro_rules! serde_through_value {
    ($type:ty, $expected:literal, $read:expr, $write:expr) => {
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let (value, read): (_, fn(&Value) -> Option<Self>) =
                    (Value::deserialize(deserializer)?, $read);
                read(&value).ok_or_else(|| {
                    serde::de::Error::custom(format!("expected {}, got {value}", $expected))
                })
            }
        }

        impl Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let write: fn(Self) -> Value = $write;
                write(*self).serialize(serializer)
            }
        }
    };
}

fn as_count(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

/// `0.25`, `1.0` or `"25%"`; a whole number is never a share.
fn as_fraction(value: &Value) -> Option<f64> {
    let percent = || Some(value.as_str()?.strip_suffix('%')?.trim().parse::<f64>().ok()? / 100.);
    value
        .as_f64()
        .filter(|_| value.is_f64())
        .or_else(percent)
        .filter(|share| (0.0..=1.0).contains(share))
}

/// A count that may have no limit, which is -1 in a configuration.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Count(Option<usize>);

impl Count {
    /// No limit.
    pub const UNLIMITED: Self = Self(None);

    pub(crate) fn get(self) -> Option<usize> {
        self.0
    }

    pub(crate) fn or_max(self) -> usize {
        self.0.unwrap_or(usize::MAX)
    }
}

impl From<usize> for Count {
    fn from(count: usize) -> Self {
        Self(Some(count))
    }
}

serde_through_value!(
    Count,
    "a whole number, or -1 for no limit",
    |value| if *value == -1 { Some(Count::UNLIMITED) } else { as_count(value).map(Count::from) },
    |count| count.0.map_or(json!(-1), Value::from)
);

/// How much of a loader to use, counted in micro batches over all replicas.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Limit {
    /// At most this many; 0 turns the loop off. In a configuration, a whole number.
    Batches(usize),
    /// This share, rounded down. In a configuration, `0.25` or `25%`.
    Fraction(f64),
}

serde_through_value!(
    Limit,
    "a number of batches, or a share such as 0.25 or 25%",
    |value| as_count(value).map(Limit::Batches).or(as_fraction(value).map(Limit::Fraction)),
    |limit| match limit {
        Limit::Batches(count) => json!(count),
        Limit::Fraction(share) => json!(share),
    }
);

/// A length of time. In a configuration it is `DD:HH:MM:SS`, `HH:MM:SS`, or like `90s` or `2h 30m`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Time(pub Duration);

impl From<Duration> for Time {
    fn from(duration: Duration) -> Self {
        Self(duration)
    }
}

impl Time {
    fn parse(value: &Value) -> Option<Self> {
        let text = value.as_str()?;
        let fields: Option<Vec<u32>> =
            text.split(':').map(|field| field.trim().parse().ok()).collect();
        match fields {
            Some(fields) if matches!(fields.len(), 3 | 4) => {
                let seconds = fields
                    .iter()
                    .rev()
                    .zip([1, 60, 3600, 86400])
                    .map(|(&count, unit)| u64::from(count) * unit);
                Some(Self(Duration::from_secs(seconds.sum())))
            }
            _ => humantime::parse_duration(text).ok().map(Self),
        }
    }

    fn to_value(self) -> Value {
        json!(humantime::format_duration(self.0).to_string())
    }
}

serde_through_value!(
    Time,
    "a time such as 00:12:00:00 (DD:HH:MM:SS), 90s or 2h",
    Time::parse,
    Time::to_value
);

/// How often to validate.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Every {
    /// After each such share of an epoch. In a configuration, `0.25` or `25%`.
    Fraction(f64),
    /// After so many updates. In a configuration, a whole number.
    Steps(usize),
    /// After this much [time](Time).
    Time(Duration),
}

serde_through_value!(
    Every,
    "a number of updates, a share of an epoch such as 0.25, or a time such as 10m",
    |value| {
        let time = || Time::parse(value).map(|time| Every::Time(time.0));
        as_count(value).map(Every::Steps).or(as_fraction(value).map(Every::Fraction)).or_else(time)
    },
    |every| match every {
        Every::Fraction(share) => json!(share),
        Every::Steps(steps) => json!(steps),
        Every::Time(time) => Time(time).to_value(),
    }
);

/// The seed of everything.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Seed {
    /// This one.
    Fixed(u64),
    /// One that is drawn when the run first starts, and recorded with it.
    Random,
}

impl From<u64> for Seed {
    fn from(seed: u64) -> Self {
        Self::Fixed(seed)
    }
}

serde_through_value!(
    Seed,
    "a whole number from 0 up, or random",
    |value| if value == "random" { Some(Seed::Random) } else { value.as_u64().map(Seed::Fixed) },
    |seed| match seed {
        Seed::Fixed(seed) => json!(seed),
        Seed::Random => json!("random"),
    }
);

/// The updates of a trial run; `true` is 1 and `false` is 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TrialSteps(pub usize);

serde_through_value!(
    TrialSteps,
    "true, false or a number of updates",
    |value| value.as_bool().map(usize::from).or(as_count(value)).map(TrialSteps),
    |steps| if steps.0 == 0 { json!(false) } else { json!(steps.0) }
);

/// The number formats of computing and of updating.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Precision {
    /// f32 for both: `32.32`, `32` or `32-true`.
    Full,
    /// f16 on f32 weights: `16.32`, `16` or `16-mixed`.
    F16Mixed,
    /// f16 for both: `16.16` or `16-true`.
    F16,
    /// bf16 on f32 weights: `bf16.32`, `bf16` or `bf16-mixed`.
    Bf16Mixed,
    /// bf16 for both: `bf16.bf16` or `bf16-true`.
    Bf16,
}

const PRECISIONS: [(Precision, &[&str]); 5] = [
    (Precision::Full, &["32.32", "32", "32-true"]),
    (Precision::F16Mixed, &["16.32", "16", "16-mixed"]),
    (Precision::F16, &["16.16", "16-true"]),
    (Precision::Bf16Mixed, &["bf16.32", "bf16", "bf16-mixed"]),
    (Precision::Bf16, &["bf16.bf16", "bf16-true"]),
];

serde_through_value!(
    Precision,
    "32.32, 16.32, 16.16, bf16.32 or bf16.bf16, or Lightning's name for one of those",
    |value| PRECISIONS
        .iter()
        .find(|(_, names)| names.contains(&value.to_string().trim_matches('"')))
        .map(|known| known.0),
    |precision| json!(
        PRECISIONS.iter().find(|known| known.0 == precision).map(|(_, names)| names[0])
    )
);

/// What to do about a loss or gradient that is NaN or infinite. It never reaches the weights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NonFinite {
    /// End the run with an error.
    Error,
    /// Skip that update, and count it in the metric `skipped_updates`.
    Skip,
}

/// The checkpoint to start from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Resume {
    /// The newest one of this same run under the root; `fit` starts afresh if there is none.
    Last,
    /// The one that that run ranked best.
    Best,
    /// This file.
    #[serde(untagged)]
    Path(std::path::PathBuf),
}

impl<P: AsRef<std::path::Path>> From<P> for Resume {
    fn from(path: P) -> Self {
        match path.as_ref().to_str() {
            Some("last") => Self::Last,
            Some("best") => Self::Best,
            _ => Self::Path(path.as_ref().to_owned()),
        }
    }
}

/// Which weights `export` writes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ExportFrom {
    /// Those that the run ends with.
    #[default]
    Last,
    /// Those of the checkpoint that the monitor ranked best.
    Best,
}

/// What an export is made for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ExportAs {
    /// The whole model in safetensors, with any adapters merged.
    #[default]
    Merged,
    /// A folder for `peft`, with the adapters and any other layers that were trained.
    Adapter,
    /// A file for llama.cpp, if the module can write one.
    Gguf,
}

/// The type of exported weights.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ExportDtype {
    /// 32 bits.
    F32,
    /// 16 bits with the range of f32.
    Bf16,
    /// 16 bits with more precision.
    F16,
}

impl ExportDtype {
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::Bf16 => DType::BF16,
            Self::F16 => DType::F16,
        }
    }
}
