//! The kind of GPU that the stand-in plays.

use std::sync::LazyLock;

#[derive(Clone, Copy)]
pub struct Model {
    /// Such as 86 for 8.6.
    pub capability: i32,
    pub multiprocessors: i32,
    pub clock_khz: i32,
    /// The most that a block can ask for.
    pub shared_bytes: usize,
}

/// A T4, an A100, an RTX 3090, an RTX 4090 and an H100 SXM.
const MODELS: [Model; 5] = [
    Model { capability: 75, multiprocessors: 40, clock_khz: 1_590_000, shared_bytes: 64 << 10 },
    Model { capability: 80, multiprocessors: 108, clock_khz: 1_410_000, shared_bytes: 163 << 10 },
    Model { capability: 86, multiprocessors: 82, clock_khz: 1_695_000, shared_bytes: 99 << 10 },
    Model { capability: 89, multiprocessors: 128, clock_khz: 2_520_000, shared_bytes: 99 << 10 },
    Model { capability: 90, multiprocessors: 132, clock_khz: 1_980_000, shared_bytes: 227 << 10 },
];

/// The one that the build is for.
pub static MODEL: LazyLock<Model> = LazyLock::new(|| {
    let wanted = std::env::var("CUDA_COMPUTE_CAP").unwrap_or("90".into());
    let model = MODELS.into_iter().find(|model| model.capability.to_string() == wanted);
    model.unwrap_or_else(|| fault!("CUDA_COMPUTE_CAP is {wanted:?}, and not 75, 80, 86, 89 or 90"))
});
