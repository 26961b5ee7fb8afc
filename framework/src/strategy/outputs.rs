//! What a call returns.

use std::ops::Index;

use candle_core::Tensor;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::Outcome;
use crate::Result;
use crate::nn::device;

/// Which micro batches' outputs a call returns, as in PopTorch.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum OutputMode {
    /// Every one's, in the order of the input.
    All,
    /// Each replica's last.
    Final,
    /// Each replica's sum.
    Sum,
    /// All those of every nth device iteration.
    EveryN(usize),
}

/// The outputs of a call, by name: `loss` or `predictions`, and what steps gave to
/// [`Step::output`](crate::Step::output). Those of several micro batches are joined along the first axis,
/// on the device of the first.
#[derive(Clone, Debug, Default)]
pub struct Outputs(IndexMap<String, Tensor>);

impl Outputs {
    /// The output called `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }
}

/// Panics if there is no such output.
impl Index<&str> for Outputs {
    type Output = Tensor;

    fn index(&self, name: &str) -> &Tensor {
        self.get(name)
            .unwrap_or_else(|| panic!("{name:?} is not among the outputs {:?}", self.0.keys()))
    }
}

/// The outputs of the call under way.
pub(crate) struct OutputCollector {
    mode: OutputMode,
    /// By name, and then by replica or in the order of arrival.
    kept: IndexMap<String, IndexMap<usize, Tensor>>,
}

impl OutputCollector {
    pub fn new(mode: OutputMode) -> Self {
        Self { mode, kept: IndexMap::new() }
    }

    /// `iteration` counts from 0 within the call.
    pub fn add(&mut self, iteration: usize, outcome: &mut Outcome) -> Result<()> {
        for (name, tensor) in outcome.outputs.drain(..) {
            let kept = self.kept.entry(name).or_default();
            match self.mode {
                OutputMode::EveryN(n) if !(iteration + 1).is_multiple_of(n) => {}
                OutputMode::All | OutputMode::EveryN(_) => {
                    kept.insert(kept.len(), tensor);
                }
                OutputMode::Final => {
                    kept.insert(outcome.replica, tensor);
                }
                OutputMode::Sum => {
                    let sum = match kept.get(&outcome.replica) {
                        Some(earlier) => (earlier + tensor)?,
                        None => tensor,
                    };
                    kept.insert(outcome.replica, sum);
                }
            }
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        self.kept.clear();
    }

    /// Returns what it has kept, and is then ready for the next call.
    pub fn take(&mut self) -> Result<Outputs> {
        let mut outputs = IndexMap::new();
        for (name, kept) in self.kept.drain(..) {
            let Some(first) = kept.values().next() else { continue };
            // Replicas may be on different GPUs.
            let parts = kept.values().map(|part| device::moved(part, first.device()));
            let parts = parts.collect::<Result<Vec<_>, _>>()?;
            let joined = if first.rank() == 0 && parts.len() > 1 {
                Tensor::stack(&parts, 0)?
            } else {
                Tensor::cat(&parts, 0)?
            };
            outputs.insert(name, joined);
        }
        Ok(Outputs(outputs))
    }
}
