//! What a strategy that compiles reports.

use std::fmt;

use indicatif::DecimalBytes;
use serde::{Deserialize, Serialize};

use crate::{console, json};

/// Where a replica's blocks go, and what they take there. It prints as a table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// For each of a replica's devices.
    pub devices: Vec<DeviceMemory>,
    /// The stages of the forward pass.
    pub stages: usize,
    /// The share of the time that a device is busy, if the stages take equally long.
    pub utilisation: f64,
    /// Whether the plan was read from the cache.
    #[serde(skip)]
    pub is_cached: bool,
}

/// One device's part of a [`MemoryPlan`], in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceMemory {
    /// The names of its blocks.
    pub blocks: Vec<String>,
    /// Parameters and buffers.
    pub weights: usize,
    /// The gradients' accumulators.
    pub gradients: usize,
    /// What the optimizer keeps on the device.
    pub optimizer_state: usize,
    /// Activations kept for the backward passes of the micro batches in flight.
    pub stash: usize,
    /// What the work on one block takes meanwhile.
    pub scratch: usize,
}

impl DeviceMemory {
    /// All its bytes.
    pub fn total(&self) -> usize {
        self.weights + self.gradients + self.optimizer_state + self.stash + self.scratch
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let header =
            ["IPU", "Weights", "Gradients", "Optimizer", "Stash", "Scratch", "Total", "Blocks"];
        let mut rows = vec![header.map(String::from).to_vec()];
        for (index, device) in self.devices.iter().enumerate() {
            let bytes = [
                device.weights,
                device.gradients,
                device.optimizer_state,
                device.stash,
                device.scratch,
                device.total(),
            ];
            let mut row = vec![index.to_string()];
            row.extend(bytes.map(|bytes| DecimalBytes(bytes as u64).to_string()));
            row.push(json::abridged(&device.blocks, " "));
            rows.push(row);
        }
        f.write_str(&console::table(&rows))?;
        if self.stages > 1 {
            write!(f, "\n{} stages, {:.0}% utilisation", self.stages, 100. * self.utilisation)?;
        }
        Ok(())
    }
}
