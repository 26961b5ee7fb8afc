//! Refusing an allocation that cannot succeed, which would otherwise abort the process.

use std::hint::black_box;
use std::path::Path;
use std::sync::LazyLock;

use candle_core::{Result, Tensor, bail};

/// Smaller allocations are not worth the system calls.
const LEAST_CHECKED_BYTES: usize = 64 << 20;

/// What the kernel lets a container or a batch job use before it kills the process.
static GROUP_LIMIT: LazyLock<Option<usize>> = LazyLock::new(|| {
    let mut limits = Vec::new();
    for line in std::fs::read_to_string("/proc/self/cgroup").ok()?.lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("/sys/fs/cgroup", "memory.max", group),
            [_, "memory", group] => ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let text = std::fs::read_to_string(Path::new(mount).join(group).join(file));
            limits.extend(text.ok().and_then(|text| text.trim().parse::<usize>().ok()));
        }
    }
    limits.into_iter().min()
});

/// Whether the process may allocate this many more bytes. The allocator knows of `ulimit` and of the
/// machine's memory, but not of a control group's limit.
pub fn fits(bytes: usize) -> bool {
    if bytes < LEAST_CHECKED_BYTES {
        return true;
    }
    let mut trial = Vec::<u8>::new();
    let is_granted = trial.try_reserve_exact(bytes).is_ok();
    black_box(&trial);
    is_granted && GROUP_LIMIT.is_none_or(|limit| bytes <= limit)
}

/// Says that `what` does not fit.
pub fn refusal(what: impl std::fmt::Display, bytes: usize) -> String {
    format!(
        "{what} takes {:.2} GB, which is more memory than this process may use",
        bytes as f64 / 1e9
    )
}

/// Refuses a layer's result of these `dims`, with the type and the device of `input`, if it cannot fit.
pub(crate) fn check_result(layer: &str, dims: &[usize], input: &Tensor) -> Result<()> {
    let bytes =
        dims.iter().fold(input.dtype().size_in_bytes(), |bytes, &dim| bytes.saturating_mul(dim));
    if input.device().is_cpu() && !fits(bytes) {
        let refusal = refusal(format_args!("its result of {dims:?}"), bytes);
        bail!("{layer}: {refusal}; use a smaller batch or model")
    }
    Ok(())
}

/// The most elements that a layer's result may have; far more than fits in memory.
const MAX_ELEMENTS: usize = 1 << 36;

/// Refuses dimensions that absurd arguments lead to, before they overflow or abort an allocation.
pub(crate) fn check_size(layer: &str, dims: &[usize]) -> Result<()> {
    match dims.iter().try_fold(1usize, |count, &dim| count.checked_mul(dim.max(1))) {
        Some(count) if count <= MAX_ELEMENTS => Ok(()),
        _ => bail!("{layer}: a tensor of {dims:?} would have more than 2^36 elements"),
    }
}
