use crate::Result;
use crate::nn::flat::Exchange;

/// How processes talk. All of them make the same calls in the same order, from one thread.
pub trait Collective: Send + Sync {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// For each rank, a number that is the same for those on one machine.
    fn machines(&self) -> &[usize];

    /// Everyone's bytes, by rank.
    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// Replaces `bytes` with those of rank 0.
    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()>;

    /// Whether [`Self::start`] returns at once. If so, those exchanges must keep an order of their own: one process may
    /// start one before another call that its peers make first.
    fn exchanges_in_background(&self) -> bool {
        false
    }

    /// Starts an exchange of `rows`, of which each rank has one. By default it is made at once, by [`Self::gather`].
    fn start(&self, exchange: Exchange, mut rows: Vec<f32>) -> Result<Box<dyn PendingExchange>> {
        let row_len = rows.len() / self.machines().len();
        let all = self.gather(bytemuck::cast_slice(&rows))?;
        rows.fill(0.);
        for (rank, bytes) in all.iter().enumerate() {
            let terms: Vec<f32> = bytemuck::pod_collect_to_vec(bytes);
            let own = rank * row_len..(rank + 1) * row_len;
            match exchange {
                Exchange::AllGather => rows[own.clone()].copy_from_slice(&terms[own]),
                _ => rows.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term),
            }
        }
        Ok(Box::new(Finished(rows)))
    }

    /// Ends every process at once.
    fn abort(&self, exit_code: u8) -> !;
}

/// An exchange between the processes that is under way. It is used on the thread that started it.
pub trait PendingExchange: Send {
    /// Moves it along, without waiting.
    fn poll(&mut self);

    /// Waits for the rows.
    fn finish(self: Box<Self>) -> Result<Vec<f32>>;
}

struct Finished(Vec<f32>);

impl PendingExchange for Finished {
    fn poll(&mut self) {}

    fn finish(self: Box<Self>) -> Result<Vec<f32>> {
        Ok(self.0)
    }
}
