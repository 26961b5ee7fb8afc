use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Callback;
use crate::console::{self, number};
use crate::{Result, Run};

/// Prints a line for each logged update, and one on the whole run at its end: for a job's log file,
/// in place of the progress bar. Its type is `step_log`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepLog {
    /// Of this process: at its start, after its first update, and after its latest.
    #[serde(skip)]
    readings: [Reading; 3],
}

#[derive(Clone, Copy, Debug, Default)]
struct Reading {
    step: usize,
    samples: usize,
    time: Duration,
}

impl Reading {
    fn of(run: &Run) -> Self {
        Self { step: run.global_step(), samples: run.samples(), time: run.training_time() }
    }

    fn speed_since(self, earlier: Self) -> String {
        format!(
            "{:.1} samples/s",
            (self.samples - earlier.samples) as f64 / (self.time - earlier.time).as_secs_f64()
        )
    }
}

impl StepLog {
    /// Prints as often as the Trainer logs.
    pub fn new() -> Self {
        Self::default()
    }
}

#[typetag::serde(name = "step_log")]
impl Callback for StepLog {
    fn changes_weights(&self) -> bool {
        false
    }

    fn on_train_start(&mut self, run: &mut Run) -> Result<()> {
        self.readings = [Reading::of(run); 3];
        Ok(())
    }

    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        let (now, [start, first, latest]) = (Reading::of(run), &mut self.readings);
        if run.is_logging_step() {
            let (lr, loss) =
                (number(run.learning_rates()[0].1), run.loss().map_or("none".into(), number));
            console::info(format_args!(
                "epoch {}  step {}  lr {lr}  loss {loss}  throughput {}",
                run.current_epoch(),
                now.step,
                now.speed_since(*latest)
            ));
        }
        (*first, *latest) = (if now.step == start.step + 1 { now } else { *first }, now);
        Ok(())
    }

    /// The first update warms caches up, so it counts only if it is the only one.
    fn on_fit_end(&mut self, run: &mut Run) -> Result<()> {
        let [start, first, latest] = self.readings;
        let throughput = match latest.step - start.step {
            0 => "none".into(),
            1 => latest.speed_since(start),
            _ => latest.speed_since(first),
        };
        console::info(format_args!(
            "global batch {}  device iterations {}  steps {}  time {:.1} s  throughput {throughput}",
            run.global_batch_size(),
            run.device_iterations(),
            latest.step - start.step,
            latest.time.as_secs_f64()
        ));
        Ok(())
    }
}
