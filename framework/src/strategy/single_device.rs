use super::{Batching, Executor, Outcome, Setup, Strategy, Task};
use crate::Result;
use crate::nn::Gradients;
use crate::settings;

settings! {
    /// One replica on the caller's thread, whose kernels use every core. Its type is
    /// `single_device`.
    pub struct SingleDevice {
        /// The micro batches in each update.
        gradient_accumulation: usize = 1,
        /// The updates in a [call](super::Call). It does not change the results.
        device_iterations: usize = 1,
        /// Whether to keep only the inputs of each [block](crate::nn::Block), and run it again for the backward pass.
        recompute: bool = false,
    }
}

impl SingleDevice {
    /// An update for every batch.
    pub fn new() -> Self {
        Self::default()
    }
}

#[typetag::serde(name = "single_device")]
impl Strategy for SingleDevice {
    fn batching(&self) -> Result<Batching> {
        Batching::new(self.gradient_accumulation, 1)?.with_calls(self.device_iterations, false)
    }

    fn runs_alone(&self) -> bool {
        true
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        setup.check_recompute(self.recompute)?;
        Ok(Box::new(InOrder {
            gradients: Gradients::new(setup.parameters)?,
            recompute: self.recompute,
        }))
    }
}

struct InOrder {
    gradients: Gradients,
    recompute: bool,
}

impl Executor for InOrder {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        tasks.map(|task| task.recomputed(self.recompute).run(&self.gradients)).collect()
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        std::slice::from_mut(&mut self.gradients)
    }
}
