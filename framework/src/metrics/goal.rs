//! Which way a metric is better.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Which values of a metric are better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    /// Lower ones.
    #[default]
    Min,
    /// Higher ones.
    Max,
}

impl Goal {
    /// Whether `value` beats `other` by more than `margin`. NaN is worse than anything.
    pub fn improves(self, value: f64, other: f64, margin: f64) -> bool {
        let beats = if self == Self::Min { value < other - margin } else { value > other + margin };
        beats || (other.is_nan() && !value.is_nan())
    }

    /// The goal of a monitor of `name`, from the one that the metric was logged with and the monitor's `mode`.
    pub(crate) fn of_monitor(name: &str, own: Option<Self>, mode: Option<Self>) -> Result<Self> {
        if let (Some(own), Some(mode)) = (own, mode)
            && own != mode
        {
            let (better, mode) =
                if own == Self::Max { ("higher", "min") } else { ("lower", "max") };
            return Err(Error::Config(format!(
                "{name:?} is better when {better}, but it is monitored with the mode {mode}, which would \
                 prefer the worst model; leave the mode out, or set it to null"
            )));
        }
        own.or(mode).or(is_named_a_loss(name).then_some(Self::Min)).ok_or_else(|| {
            Error::Config(format!(
                "{name:?} is monitored, but it is not known whether lower or higher is better; give its monitor \
                 a mode of min or max, or log it with `.goal(..)`"
            ))
        })
    }
}

/// A loss is a tensor like any other, so its name is how a program says that it is one.
fn is_named_a_loss(name: &str) -> bool {
    let name = name.to_lowercase();
    let words = || name.split(|letter: char| !letter.is_alphabetic());
    words().any(|word| word == "loss") && !words().any(|word| matches!(word, "neg" | "negative"))
}
