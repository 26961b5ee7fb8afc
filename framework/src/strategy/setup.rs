use std::sync::Arc;

use crate::Result;
use crate::distributed::Instances;
use crate::nn::Parameter;
use crate::nn::block::Visit;
use crate::nn::sharding::Sharder;

/// What a [`Strategy`](super::Strategy) is told of the model that it starts on.
#[non_exhaustive]
pub struct Setup<'a> {
    /// The model's parameters.
    pub parameters: &'a [Parameter],
    /// What keeps their values, if the model was built with a [sharder](super::Strategy::sharder).
    pub sharder: Option<&'a Arc<dyn Sharder>>,
    /// For each parameter, the bytes that training adds to each element.
    pub footprints: Vec<Footprint>,
    /// The bytes of one replica's buffers.
    pub buffer_bytes: usize,
    /// The bytes of one element of an activation: 2 or 4.
    pub activation_bytes: usize,
    /// The number of processes in the job.
    pub instances: usize,
    /// Those processes, for an executor that has exchanges of its own to make.
    pub processes: Instances,
    /// Whether it runs on the CPU.
    pub is_on_cpu: bool,
    /// The GPUs of this process, of which replica r has number r modulo this; 0 on the CPU.
    pub gpus: usize,
    /// False in `validate`, `test` and `predict`.
    pub is_training: bool,
    /// Whether the profiler wants [spans](super::Outcome::add_span).
    pub is_profiling: bool,
    /// Whether the executor must keep a set of gradients for each replica, in their order.
    pub needs_own_gradients: bool,
    pub(crate) probe: &'a dyn Probe,
}

/// The bytes that one element of a parameter takes in the chosen precision.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Footprint {
    /// The weight, and its half-precision copy if it has one.
    pub weight: usize,
    /// Its gradient's accumulator.
    pub gradient: usize,
    /// Its optimizer state.
    pub state: usize,
}

pub(crate) trait Probe {
    fn describe(&self) -> Result<String>;
    fn survey(&self) -> Result<Vec<Vec<Visit>>>;
    fn has_blocks(&self) -> Result<bool>;
}

impl Setup<'_> {
    /// A text that changes with the model, its precision and the shapes of its batches.
    pub fn describe(&self) -> Result<String> {
        let parameters = self.parameters.iter().zip(&self.footprints);
        let parameters: Vec<_> = parameters
            .map(|(parameter, bytes)| (parameter.name(), parameter.shape().dims(), bytes))
            .collect();
        Ok(format!(
            "{} {parameters:?} {} {}",
            self.probe.describe()?,
            self.activation_bytes,
            self.instances
        ))
    }

    /// If `recompute` is asked for, refuses a model without blocks, for which it would do nothing.
    pub fn check_recompute(&self, recompute: bool) -> Result<()> {
        if !recompute || !self.is_training {
            return Ok(());
        }
        crate::ensure_config!(
            self.probe.has_blocks()?,
            "strategy.recompute works on blocks, and this model has none; wrap layers in nn::Block"
        );
        Ok(())
    }

    /// Runs the module's step on the largest batch, once for each optimizer, and measures its blocks.
    /// Weights, buffers and the position in the data stay as they are.
    pub fn survey(&self) -> Result<Vec<Vec<Visit>>> {
        self.probe.survey()
    }
}
