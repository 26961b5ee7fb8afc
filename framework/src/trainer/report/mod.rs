//! What a run tells its user: the progress bar, the profile, predictions and the final report.

mod bar;
pub(super) mod predictions;
mod profiler;
mod summary;

pub(super) use bar::{Bar, Finish};
pub(super) use profiler::{Profiler, times_ops};
pub use summary::{Fitted, Report};
