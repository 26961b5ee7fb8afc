//! Updates that a GPU has been told to make before the host knows whether they were finite.
//!
//! The device holds back the first that is not, and all after it. The host finds out at its next wait.

use candle_core::Device;

use super::Outcome;
use super::call::TurnStart;
use super::guards::{BatchLoss, describe_losses, non_finite_error, with_remedy};
use crate::nn::Parameter;
use crate::nn::internal::device;
use crate::nn::internal::flat::Norm;
use crate::{Error, Result};

pub(super) struct UncheckedUpdates {
    /// Those with a copy of the parameters, if they are CUDA devices.
    devices: Vec<Device>,
    turns: Vec<UncheckedTurn>,
}

struct UncheckedTurn {
    start: TurnStart,
    losses: Vec<BatchLoss>,
    norm: Norm,
}

impl UncheckedUpdates {
    pub fn new(parameters: &[Parameter]) -> Self {
        let copies = parameters.first().map(Parameter::copies).unwrap_or_default();
        let devices = copies.iter().map(|copy| copy.device().clone()).filter(Device::is_cuda);
        Self { devices: devices.collect(), turns: Vec::new() }
    }

    /// The norm of the latest, which is NaN if any of them is not finite.
    pub fn latest_norm(&self) -> Option<&Norm> {
        self.turns.last().map(|turn| &turn.norm)
    }

    pub fn add(&mut self, start: TurnStart, outcomes: &[Outcome], norm: Norm) {
        self.turns.push(UncheckedTurn { start, losses: BatchLoss::of(outcomes), norm });
    }

    /// Waits for the devices. It is an error if they have held an update back, or met a bad label or id.
    pub fn check(&mut self) -> Result<()> {
        let turns = std::mem::take(&mut self.turns);
        let mut faults = Ok(());
        for device in &self.devices {
            faults = faults.and(device::check_faults(device));
        }
        for UncheckedTurn { start, losses, norm } in turns {
            if norm.on_cuda().map_or(Ok(0.), |norm| norm.reading.get())?.is_finite() {
                continue;
            }
            // The run has counted updates that were not made, so the error is of a kind that saves nothing.
            let place = format!("in epoch {}, at step {}", start.epoch, start.global_step);
            if let Err(fault) = faults {
                return Err(Error::Training(format!("{fault} {place}")));
            }
            let what = describe_losses(&losses).unwrap_or_else(|| {
                "a gradient (which strategy.device_iterations=1 would name) is not finite".into()
            });
            let outcome = "the optimizer has not changed the weights from then on";
            return Err(with_remedy(
                non_finite_error(&format!("{what} {place}"), outcome),
                &losses,
            ));
        }
        faults.map_err(|fault| Error::Data(fault.to_string()))
    }
}
