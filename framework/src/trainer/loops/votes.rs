//! What any one process may want between two updates, and all must then do.

use signal_hook::consts::{SIGINT, SIGTERM};

use crate::Result;
use crate::run::Stop;
use crate::trainer::session::Session;
use crate::trainer::session::signals::SIGHUP;

pub(super) struct Votes {
    /// The signal that asks to save and stop.
    pub stop_signal: Option<i32>,
    /// Whether a signal asks to save and go on.
    pub wants_save: bool,
    /// Whether hooks have checkpoints to write or to remove.
    pub has_file_changes: bool,
    pub is_time_to_validate: bool,
}

impl Votes {
    /// Asks all processes, in one exchange. A stop that one has asked for becomes everyone's request.
    /// `is_time_to_validate` goes by this process's clock.
    pub fn take(session: &mut Session, is_time_to_validate: bool) -> Result<Self> {
        let Session { run, signals, .. } = session;
        let own = [
            run.requests.stop() == Stop::Now,
            run.requests.stop() == Stop::AfterMinimums,
            signals.stop() == Some(SIGINT),
            signals.stop() == Some(SIGTERM),
            signals.stop() == Some(SIGHUP),
            signals.take_save_request(),
            run.requests.has_file_changes(),
            is_time_to_validate,
        ];
        let [
            stops_now,
            stops_after_minimums,
            is_interrupted,
            is_terminated,
            is_hung_up,
            wants_save,
            has_file_changes,
            is_time_to_validate,
        ] = run.instances().any(own)?;
        if stops_now {
            run.requests.ask_to_stop(Stop::Now);
        } else if stops_after_minimums {
            run.requests.ask_to_stop(Stop::AfterMinimums);
        }
        let heard = [(SIGINT, is_interrupted), (SIGTERM, is_terminated), (SIGHUP, is_hung_up)];
        let stop_signal =
            heard.into_iter().find_map(|(signal, is_heard)| is_heard.then_some(signal));
        Ok(Self { stop_signal, wants_save, has_file_changes, is_time_to_validate })
    }

    pub fn has_signal(&self) -> bool {
        self.stop_signal.is_some() || self.wants_save
    }
}
