use super::{Batching, Executor, Outcome, Strategy, Task};
use crate::Result;
use crate::nn::{Gradients, Parameter};
use crate::settings::settings;

settings! {
    /// One replica on the caller's thread, whose kernels use every core. Its type is
    /// `single_device`.
    pub struct SingleDevice {
        /// The micro batches in each update.
        gradient_accumulation: usize = 1,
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
        Batching::new(self.gradient_accumulation, 1)
    }

    fn start(&self, parameters: &[Parameter]) -> Result<Box<dyn Executor>> {
        Ok(Box::new(InOrder(Gradients::new(parameters)?)))
    }
}

struct InOrder(Gradients);

impl Executor for InOrder {
    fn run(&mut self, tasks: &mut dyn Iterator<Item = Task>) -> Result<Vec<Outcome>> {
        tasks.map(|task| task.run(&mut self.0)).collect()
    }

    fn gradients(&mut self) -> &mut [Gradients] {
        std::slice::from_mut(&mut self.0)
    }
}
