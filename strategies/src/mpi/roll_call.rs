//! Finding out which ranks hang.
//!
//! A collective does not say whom it waits for. So a rank that has waited too long tells all others that it is present, and so
//! does each waiting rank that hears of that. The ranks that stay silent are to blame.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use candle_lightning::{Error, console};
use mpi::Rank;
use mpi::request::StaticScope;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Source};

const TIME_TO_ANSWER: Duration = Duration::from_secs(2);

pub(super) struct RollCall(SimpleCommunicator);

impl RollCall {
    pub fn new(world: &SimpleCommunicator) -> Self {
        Self(world.duplicate())
    }

    /// Whether another rank has said that it is present.
    pub fn has_begun(&self) -> bool {
        self.0.any_process().immediate_probe().is_some()
    }

    /// Takes part, and aborts the job with the numbers of the absent ranks.
    pub fn end_job(&self, timeout: Duration) -> ! {
        let absent = self.absent_ranks();
        let is_first_present = (0..self.0.rank()).all(|rank| absent.contains(&rank));
        if !is_first_present {
            // The first speaks for all, and its abort ends this process meanwhile.
            std::thread::sleep(2 * TIME_TO_ANSWER);
        }
        let numbers: Vec<_> = absent.iter().map(Rank::to_string).collect();
        let cause = match &numbers[..] {
            [] => "all ranks wait for each other, and their exchange has not ended".into(),
            [one] => format!("rank {one} has not answered"),
            several => format!("ranks {} have not answered", several.join(", ")),
        };
        let error =
            Error::Training(format!("{cause} within the trainer.instance_timeout of {timeout:?}"));
        console::error(&error);
        self.0.abort(error.exit_code().into())
    }

    fn absent_ranks(&self) -> BTreeSet<Rank> {
        let mut absent: BTreeSet<_> = (0..self.0.size()).collect();
        absent.remove(&self.0.rank());
        for &rank in &absent {
            // A send to a rank that hangs may never complete.
            std::mem::forget(self.0.process_at_rank(rank).immediate_send(StaticScope, &1u8));
        }
        let began = Instant::now();
        while began.elapsed() < TIME_TO_ANSWER {
            if let Some((message, status)) = self.0.any_process().immediate_matched_probe() {
                message.matched_receive::<u8>();
                absent.remove(&status.source_rank());
            }
        }
        absent
    }
}
