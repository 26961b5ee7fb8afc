use candle_lightning::Result;
use candle_lightning::nn::Parameter;
use candle_lightning::strategy::{Batching, Executor, Strategy};
use serde::{Deserialize, Serialize};

use crate::lanes::Lanes;

/// Replicas that take their micro batches at the same time, on threads, and share one set of
/// parameters. Its type is `data_parallel`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct DataParallel {
    replicas: usize,
    gradient_accumulation: usize,
}

impl Default for DataParallel {
    fn default() -> Self {
        Self { replicas: 1, gradient_accumulation: 1 }
    }
}

impl DataParallel {
    /// One replica, and an update for every batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of replicas, which may exceed that of the cores.
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    /// The micro batches that each replica takes in an update.
    pub fn gradient_accumulation(self, gradient_accumulation: usize) -> Self {
        Self { gradient_accumulation, ..self }
    }
}

#[typetag::serde(name = "data_parallel")]
impl Strategy for DataParallel {
    fn batching(&self) -> Result<Batching> {
        Batching::new(self.gradient_accumulation, self.replicas)
    }

    fn start(&self, parameters: &[Parameter]) -> Result<Box<dyn Executor>> {
        Ok(Box::new(Lanes::new(self.replicas, parameters)?))
    }
}
