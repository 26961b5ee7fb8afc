//! What a run tells its user: the progress bar, the profile, predictions and the final report.

mod bar;
mod opening;
pub(super) mod predictions;
mod profiler;
mod summary;
mod table;

pub(super) use bar::{Bar, Finish};
pub(super) use opening::{say_what_is_evaluated, say_what_was_read};
pub(super) use profiler::{Profiler, times_ops};
pub use summary::{Fitted, Report};
pub(super) use table::Table;
