use crate::Result;

/// How processes talk. All of them make the same calls in the same order, from one thread.
pub trait Collective: Send + Sync {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// For each rank, a number that is the same for those on one machine.
    fn machines(&self) -> &[usize];

    /// Writes the elementwise sum of everyone's `values` to `sums`: the same bits everywhere.
    fn sum(&self, values: &[f32], sums: &mut [f32]) -> Result<()>;

    /// Whether [`Self::start_sum`] returns at once. If so, those sums must keep an order of their
    /// own: one process may start a sum before another call that its peers make first.
    fn sums_in_background(&self) -> bool {
        false
    }

    /// Starts a [sum](Self::sum). By default it also waits for it.
    fn start_sum(&self, values: Vec<f32>) -> Result<Box<dyn PendingSum>> {
        let mut sums = vec![0.; values.len()];
        self.sum(&values, &mut sums)?;
        Ok(Box::new(FinishedSum(sums)))
    }

    /// Everyone's bytes, by rank.
    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Replaces `bytes` with those of rank 0.
    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()>;

    /// Ends every process at once.
    fn abort(&self, exit_code: u8) -> !;
}

/// A sum over the processes that is under way. It is used on the thread that started it.
pub trait PendingSum: Send {
    /// Moves it along, without waiting.
    fn poll(&mut self);

    /// Waits for the sums.
    fn finish(self: Box<Self>) -> Result<Vec<f32>>;
}

pub(super) struct FinishedSum(pub Vec<f32>);

impl PendingSum for FinishedSum {
    fn poll(&mut self) {}

    fn finish(self: Box<Self>) -> Result<Vec<f32>> {
        Ok(self.0)
    }
}
