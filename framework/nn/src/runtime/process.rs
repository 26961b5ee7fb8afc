//! Process-wide settings without which Candle trains two to three times slower.

#![allow(unsafe_code)]

use std::sync::OnceLock;

use super::parallel::available_cores;

const UNOPTIMISED: &str = "warning: the layers were built without optimisation, and will be a hundred times slower; \
    use --release, or set opt-level = 3 under [profile.dev.package.\"*\"] in Cargo.toml";

/// The size from which glibc maps each allocation anew. It accepts no larger threshold.
#[cfg(target_os = "linux")]
const MMAP_THRESHOLD: i32 = 32 << 20;

/// Tunes the allocator and Candle's thread pools for training, once per process. The Trainer
/// calls it unless told not to; call it first thing in `main` if you write your own loop.
///
/// - glibc keeps freed memory instead of returning it to the kernel after every step, so resident
///   memory stays at its peak.
/// - Candle's elementwise ops run on the calling thread. Their process-wide pool would make
///   threads queue. The Trainer lets `single_device` use it.
/// - `RAYON_NUM_THREADS` is set to the core count, which Candle otherwise reads from `/proc` at
///   every matmul.
///
/// The last two need the environment, so they apply only while the process has a single thread.
/// Any of these that the user has set through the environment is left alone.
pub fn tune_process() {
    tune_process_for(Workload { threads: None, replicas: 1, has_cores_to_itself: false });
}

/// How the process is going to compute.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// By default, one for each core.
    pub threads: Option<usize>,
    /// They share those threads.
    pub replicas: usize,
    /// Whether one step runs at a time, which Candle's elementwise pool needs.
    pub has_cores_to_itself: bool,
}

/// [`tune_process`] that sizes Candle's pools for `workload`. They cannot be sized twice, so this
/// returns the threads that the first call gave them.
pub fn tune_process_for(workload: Workload) -> usize {
    static THREADS: OnceLock<usize> = OnceLock::new();
    *THREADS.get_or_init(|| {
        if env!("OPT_LEVEL") == "0" {
            eprintln!("{UNOPTIMISED}");
        }
        keep_freed_memory();
        size_candle_pools(workload)
    })
}

fn is_unset(variable: &str) -> bool {
    std::env::var_os(variable).is_none()
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn keep_freed_memory() {
    let set_unless_in_environment = |variable, parameter, value| {
        if is_unset(variable) {
            // SAFETY: mallopt takes the allocator's lock and only changes its policy.
            unsafe { libc::mallopt(parameter, value) };
        }
    };
    set_unless_in_environment("MALLOC_MMAP_THRESHOLD_", libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD);
    set_unless_in_environment("MALLOC_TRIM_THRESHOLD_", libc::M_TRIM_THRESHOLD, i32::MAX);
    // Other threads' arenas unmap their 64 MiB heaps unless the padding covers one.
    set_unless_in_environment("MALLOC_TOP_PAD_", libc::M_TOP_PAD, 64 << 20);
    // Small blocks in the fast bins are merged whenever a tensor is freed, which costs more than the bins save.
    set_unless_in_environment("GLIBC_TUNABLES", libc::M_MXFAST, 0);
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn keep_freed_memory() {}

/// Returns the threads that all replicas have together.
fn size_candle_pools(workload: Workload) -> usize {
    let cores = candle_core::utils::get_num_threads().min(available_cores());
    let threads = workload.threads.map_or(cores, |threads| threads.clamp(1, cores));
    let threads_per_replica = (threads / workload.replicas.max(1)).max(1);
    let sizes_rayon = is_unset("RAYON_NUM_THREADS");
    if cfg!(windows) || num_threads::is_single_threaded() == Some(true) {
        let elementwise = if workload.has_cores_to_itself { threads } else { 1 };
        let settings = [
            ("RAYON_NUM_THREADS", threads_per_replica),
            ("CANDLE_NUM_THREADS", elementwise),
            // Its workers sleep between ops, and leave their cores to ours.
            ("CANDLE_BARRIER_POOL_SPIN_LIMIT", 0),
        ];
        for (variable, value) in settings {
            if is_unset(variable) {
                // SAFETY: no other thread exists to read the environment.
                unsafe { std::env::set_var(variable, value.to_string()) };
            }
        }
    }
    if sizes_rayon && threads_per_replica < cores {
        // A product makes a task for each thread of its replica's share, but all replicas have one
        // pool. If the program has made that pool itself, it stays as it is.
        let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
    }
    threads
}

/// The allocator maps buffers this large anew each time, and small pages would fault one by one.
pub fn prefer_huge_pages<T>(buffer: &mut [T]) {
    #[cfg(target_os = "linux")]
    if size_of_val(buffer) >= MMAP_THRESHOLD as usize {
        const HUGE_PAGE: usize = 2 << 20;
        let skip = buffer.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        let first = buffer.as_mut_ptr().wrapping_byte_add(skip);
        let len = (size_of_val(buffer) - skip) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range lies in the buffer, and the advice changes none of its content.
        unsafe { libc::madvise(first.cast(), len, libc::MADV_HUGEPAGE) };
    }
    #[cfg(not(target_os = "linux"))]
    let _ = buffer;
}
