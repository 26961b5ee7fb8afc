//! Metrics that users define.

use std::any::Any;
use std::fmt::Debug;

use dyn_clone::DynClone;
use serde::{Deserialize, Serialize};

use super::Goal;
use crate::error::catch;
use crate::{Error, Result};

/// What a metric of your own remembers of some samples: sums, counts, or the samples themselves.
///
/// A step logs that of its micro batch. The Trainer merges those of all replicas and processes in the
/// order of the data, and keeps an unfinished epoch's in checkpoints.
///
/// ```
/// use candle_lightning::metrics::{Metric, Statistic};
/// use candle_lightning::{Result, typetag};
///
/// #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
/// struct Median(Vec<f64>);
///
/// #[typetag::serde(name = "median")]
/// impl Statistic for Median {
///     fn merge(&mut self, other: &Self) -> Result<()> {
///         self.0.extend(&other.0);
///         Ok(())
///     }
///
///     fn value(&self) -> Option<f64> {
///         let mut sorted = self.0.clone();
///         sorted.sort_by(f64::total_cmp);
///         sorted.get(sorted.len() / 2).copied()
///     }
/// }
///
/// // In a step: `step.log("median_error", Median(errors))?;`
/// let mut metric = Metric::of(Median(vec![9., 1.]));
/// metric.merge(&Metric::of(Median(vec![2.])))?;
/// assert_eq!(metric.value(), Some(2.));
/// # Ok::<(), candle_lightning::Error>(())
/// ```
#[typetag::serde]
pub trait Statistic: Any + Debug + DynClone + Send + Sync + sealed::MergeAny {
    /// Adds the samples of `other`, which come after its own.
    fn merge(&mut self, other: &Self) -> Result<()>
    where
        Self: Sized;

    /// The number to report, unless these samples define none.
    fn value(&self) -> Option<f64>;

    /// Which values are better. If it does not say, a monitor of it needs a `mode`.
    fn goal(&self) -> Option<Goal> {
        None
    }
}

dyn_clone::clone_trait_object!(Statistic);

mod sealed {
    use super::{Any, Result, Statistic, different_kinds};

    /// [`Statistic::merge`] for trait objects.
    pub trait MergeAny {
        fn merge_any(&mut self, other: &dyn Any) -> Result<()>;
    }

    impl<S: Statistic> MergeAny for S {
        fn merge_any(&mut self, other: &dyn Any) -> Result<()> {
            self.merge(other.downcast_ref().ok_or_else(different_kinds)?)
        }
    }
}

pub(super) fn different_kinds() -> Error {
    Error::other("it is logged as two different kinds of metric")
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct AnyStatistic(pub Box<dyn Statistic>);

impl AnyStatistic {
    pub fn merge(&mut self, other: &Self) -> Result<()> {
        catch(|| self.0.merge_any(&*other.0 as &dyn Any))
    }
}

impl PartialEq for AnyStatistic {
    fn eq(&self, other: &Self) -> bool {
        rmp_serde::to_vec(self).ok() == rmp_serde::to_vec(other).ok()
    }
}
