use serde::{Deserialize, Serialize};

/// The kind of device to train on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Accelerator {
    /// A GPU if the program was built for one and the machine has one, and else the CPU.
    /// The IPU emulation stays on the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// CUDA or Metal, whichever the program was built for.
    Gpu,
    /// It needs the `cuda` feature.
    Cuda,
    /// It needs the `metal` feature.
    #[serde(alias = "mps")]
    Metal,
    /// An IPU, which a strategy emulates on the CPU.
    Ipu,
    /// The CPU, treated as Metal is: composed layers, optimizers of tensor ops, and unshared
    /// parameters. It is slow, and serves to test that path.
    Generic,
}
