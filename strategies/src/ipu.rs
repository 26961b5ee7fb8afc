use candle_lightning::nn::Parameter;
use candle_lightning::strategy::{Batching, Executor, Strategy};
use candle_lightning::{Result, console, ensure_config};
use serde::{Deserialize, Serialize};

use crate::lanes::Lanes;

/// The most that one process can drive.
const MAX_IPUS: usize = 64;

/// Emulates PopTorch's batching on CPU threads: device iterations, replication and accumulation,
/// with one IPU for each replica. Its type is `ipu`.
///
/// It reproduces what the options mean, and says nothing of an IPU's speed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[must_use]
pub struct Ipu {
    replicas: usize,
    gradient_accumulation: usize,
    device_iterations: usize,
    strict: bool,
    auto_round_num_ipus: bool,
}

impl Default for Ipu {
    fn default() -> Self {
        Self {
            replicas: 1,
            gradient_accumulation: 1,
            device_iterations: 1,
            strict: false,
            auto_round_num_ipus: false,
        }
    }
}

impl Ipu {
    /// One IPU, and a call for every batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of replicas: as on the hardware, a power of two up to 64.
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    /// The micro batches that each replica takes in an update.
    pub fn gradient_accumulation(self, gradient_accumulation: usize) -> Self {
        Self { gradient_accumulation, ..self }
    }

    /// The updates in a call. The loader prepares a call's batches together, memory allowing.
    /// Unless [strict](Self::strict), it does not change the results.
    pub fn device_iterations(self, device_iterations: usize) -> Self {
        Self { device_iterations, ..self }
    }

    /// Follows PopTorch where that changes results or loses data: the updates of a call share one
    /// learning rate, what does not fill a call is dropped from the epoch, and the first batch
    /// fixes all shapes.
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Allows any number of replicas, by reserving the next power of two and idling the rest.
    pub fn auto_round_num_ipus(self, auto_round_num_ipus: bool) -> Self {
        Self { auto_round_num_ipus, ..self }
    }
}

#[typetag::serde(name = "ipu")]
impl Strategy for Ipu {
    fn batching(&self) -> Result<Batching> {
        let ipus = self.replicas;
        candle_lightning::check_count("strategy.replicas", ipus, MAX_IPUS)?;
        ensure_config!(
            ipus.is_power_of_two() || self.auto_round_num_ipus,
            "strategy.replicas = {ipus} needs {ipus} IPUs, but they come in powers of two; use {} or {}, or set \
             strategy.auto_round_num_ipus",
            ipus.next_power_of_two() / 2,
            ipus.next_power_of_two()
        );
        Batching::new(self.gradient_accumulation, ipus)?
            .with_calls(self.device_iterations, self.strict)
    }

    fn start(&self, parameters: &[Parameter]) -> Result<Box<dyn Executor>> {
        let (used, reserved) = (self.replicas, self.replicas.next_power_of_two());
        if reserved > used {
            console::warn(format_args!(
                "reserving {reserved} IPUs for {used} replicas, so {} will be idle",
                reserved - used
            ));
        }
        Ok(Box::new(Lanes::new(used, parameters)?))
    }
}
