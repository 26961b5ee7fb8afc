//! Refusing an allocation that cannot succeed, which would otherwise abort the process.

use std::fs::read_to_string;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use candle_core::{Result, Tensor, bail};

/// Smaller allocations are not worth the system calls.
const LEAST_CHECKED_BYTES: usize = 64 << 20;

/// A control group, whose processes the kernel kills when they use more than its limit.
struct Group {
    limit: usize,
    statistics: PathBuf,
    /// The statistic that counts what the kernel cannot take back.
    used_key: &'static str,
}

/// The tightest group of a container or a batch job.
static GROUP: LazyLock<Option<Group>> = LazyLock::new(|| {
    let mut groups = Vec::new();
    for line in read_to_string("/proc/self/cgroup").ok()?.lines() {
        let (mount, file, used_key, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => ("/sys/fs/cgroup", "memory.max", "anon", path),
            [_, "memory", path] => {
                ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss", path)
            }
            _ => continue,
        };
        for path in Path::new(path.trim_start_matches('/')).ancestors() {
            let folder = Path::new(mount).join(path);
            if let Ok(Ok(limit)) = read_to_string(folder.join(file)).map(|text| text.trim().parse())
            {
                groups.push(Group { limit, statistics: folder.join("memory.stat"), used_key });
            }
        }
    }
    groups.into_iter().min_by_key(|group| group.limit)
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
    is_granted && GROUP.as_ref().is_none_or(|group| bytes <= group.limit)
}

/// Whether this many bytes are at most half of the memory that stays free when the process is at its peak again. On
/// systems other than Linux it only asks whether they [fit](fits).
pub fn can_spare(bytes: usize) -> bool {
    bytes < LEAST_CHECKED_BYTES
        || fits(bytes) && free_at_peak().is_none_or(|free| bytes <= free / 2)
}

fn free_at_peak() -> Option<usize> {
    let own = |key| statistic("/proc/self/status", key);
    let below_peak = own("VmHWM:")?.saturating_sub(own("VmRSS:")?) << 10;
    let mut free = statistic("/proc/meminfo", "MemAvailable:")? << 10;
    if let Some(Group { limit, statistics, used_key }) = &*GROUP {
        free = free.min(limit.saturating_sub(statistic(statistics, used_key).unwrap_or(*limit)));
    }
    Some(free.saturating_sub(below_peak))
}

/// The number after `key` in one of the kernel's files. Those under /proc count in KiB.
fn statistic(file: impl AsRef<Path>, key: &str) -> Option<usize> {
    read_to_string(file)
        .ok()?
        .split_whitespace()
        .skip_while(|&word| word != key)
        .nth(1)?
        .parse()
        .ok()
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
