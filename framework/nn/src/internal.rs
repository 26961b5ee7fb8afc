//! What the other crates of candle-lightning need beyond the public API. It may change in any release.
//!
//! A module here has the items of the public one of its name too.

pub use crate::backend::copy;
pub use crate::backend::cpu::update;
pub use crate::params::parameter::Usage;
pub use crate::params::replicas::Replicated;
pub use crate::params::{BufferKind, Role, Stored};
pub use crate::runtime::process::{Workload, prefer_huge_pages, tune_process_for};

pub mod autograd {
    pub use crate::autograd::diagnosis::{Diagnosis, diagnose, sums_in_half};
    pub use crate::autograd::*;
    pub use crate::inspect::audit::{audit, check_forward, hidden_nan, nan_origin, traced_input};
}

pub mod context {
    pub use crate::runtime::context::lease::{ABSENT, is_about_absent_weight, need};
    pub use crate::runtime::context::*;
}

pub mod device {
    pub use crate::backend::cuda::copy::scale_pixels;
    pub use crate::backend::cuda::gpu::{Gpu, MemoryUse, Properties};
    pub use crate::backend::cuda::nccl::{InFlight, Nccl};
    pub use crate::backend::cuda::readings::{Reading, Readings, check_faults};
    pub use crate::backend::cuda::update::{FusedRule, Trained, optimize};
    pub use crate::backend::cuda::{has_kernels as has_cuda_kernels, takes as cuda_takes};
    pub use crate::backend::device::*;
    pub use crate::ops::cross_entropy::cuda::top_k_hits;
}

pub mod flat {
    pub use crate::backend::flat::*;
}

pub mod frozen {
    pub use crate::backend::formats::quantized_shape;
    pub use crate::params::frozen::*;
}

pub mod gradients {
    pub use crate::backend::rows::Rows;
    pub use crate::params::gradients::on_device::*;
    pub use crate::params::gradients::sparse::*;
    pub use crate::params::gradients::{Accumulation, SumWatcher, stored, unwatch, watch};
}

pub mod lora {
    pub use crate::layers::linear::rows::ids_in;
    pub use crate::layers::lora::*;
    pub use crate::params::Layout;
    pub use crate::params::adapters::{Adapters, LoraConfig};
}

pub mod parallel {
    pub use crate::runtime::parallel::*;
}

pub mod precision {
    pub use crate::runtime::precision::*;
    pub use crate::runtime::{GradientSizes, Half, Precision, Rounding};
}
