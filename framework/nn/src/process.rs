//! Process-wide settings without which Candle trains two to three times slower.
#![allow(unsafe_code)]

use std::sync::Once;

const UNOPTIMISED: &str = "warning: the layers were built without optimisation, and will be a hundred times slower; \
    use --release, or set opt-level = 3 under [profile.dev.package.\"*\"] in Cargo.toml";

/// The largest threshold that glibc accepts.
#[cfg(target_os = "linux")]
const MAPPED_FROM: i32 = 32 << 20;

/// Tunes the allocator and Candle's thread pools for training, once per process. The Trainer
/// calls it unless told not to; call it first thing in `main` if you write your own loop.
///
/// - glibc keeps freed memory instead of returning it to the kernel after every step, so resident
///   memory stays at its peak.
/// - Candle's elementwise ops run on the calling thread. Their process-wide pool would make
///   replicas queue, and its spinning workers would compete with ours.
/// - `RAYON_NUM_THREADS` is set to the core count, which Candle otherwise reads from `/proc` at
///   every matmul.
///
/// The last two need the environment, so they apply only while the process has a single thread.
/// Any of these that the user has set through the environment is left alone.
pub fn tune_process() {
    static TUNED: Once = Once::new();
    TUNED.call_once(|| {
        if env!("OPT_LEVEL") == "0" {
            eprintln!("{UNOPTIMISED}");
        }
        keep_freed_memory();
        if cfg!(windows) || num_threads::is_single_threaded() == Some(true) {
            configure_candle_pools();
        }
    });
}

fn is_unset(variable: &str) -> bool {
    std::env::var_os(variable).is_none()
}

#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn keep_freed_memory() {
    let settings = [
        ("MALLOC_MMAP_THRESHOLD_", libc::M_MMAP_THRESHOLD, MAPPED_FROM),
        ("MALLOC_TRIM_THRESHOLD_", libc::M_TRIM_THRESHOLD, i32::MAX),
        // Other threads' arenas unmap their 64 MiB heaps unless the padding covers one.
        ("MALLOC_TOP_PAD_", libc::M_TOP_PAD, 64 << 20),
    ];
    for (_, parameter, value) in settings.into_iter().filter(|setting| is_unset(setting.0)) {
        // SAFETY: mallopt takes the allocator's lock and only changes its policy.
        unsafe { libc::mallopt(parameter, value) };
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn keep_freed_memory() {}

fn configure_candle_pools() {
    if is_unset("CANDLE_NUM_THREADS") {
        // SAFETY: no other thread exists to read the environment, and a pool of one starts none.
        unsafe {
            std::env::set_var("CANDLE_NUM_THREADS", "1");
            candle_core::utils::barrier_pool();
            std::env::remove_var("CANDLE_NUM_THREADS");
        }
    }
    if is_unset("RAYON_NUM_THREADS") {
        let cores = candle_core::utils::get_num_threads().min(crate::parallel::available_cores());
        // SAFETY: as above.
        unsafe { std::env::set_var("RAYON_NUM_THREADS", cores.to_string()) };
    }
}

/// The allocator maps buffers this large anew each time, and small pages would fault one by one.
pub(crate) fn prefer_huge_pages<T>(buffer: &mut [T]) {
    #[cfg(target_os = "linux")]
    if size_of_val(buffer) >= MAPPED_FROM as usize {
        const HUGE_PAGE: usize = 2 << 20;
        let skip = buffer.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        let (first, len) = (
            buffer.as_mut_ptr().wrapping_byte_add(skip),
            (size_of_val(buffer) - skip) / HUGE_PAGE * HUGE_PAGE,
        );
        // SAFETY: the range lies in the buffer, and the advice changes none of its content.
        unsafe { libc::madvise(first.cast(), len, libc::MADV_HUGEPAGE) };
    }
    #[cfg(not(target_os = "linux"))]
    let _ = buffer;
}
