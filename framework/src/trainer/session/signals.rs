//! SIGINT and SIGTERM save and stop; SIGUSR1 saves.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::{Error, Result};

/// Handlers cannot be removed, so they are installed once and told whether anyone is listening.
#[derive(Default)]
struct Flags {
    is_idle: Arc<AtomicBool>,
    is_stopping: Arc<AtomicBool>,
    stop_signal: Arc<AtomicUsize>,
    wants_save: Arc<AtomicBool>,
    listeners: Mutex<usize>,
}

static FLAGS: LazyLock<std::io::Result<Flags>> = LazyLock::new(|| {
    let flags = Flags::default();
    // Actions run in this order, so only a second signal finds `is_stopping` set.
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, flags.is_idle.clone())?;
        flag::register_conditional_shutdown(signal, 128 + signal, flags.is_stopping.clone())?;
        flag::register_usize(signal, flags.stop_signal.clone(), signal as usize)?;
        flag::register(signal, flags.is_stopping.clone())?;
    }
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGUSR1, flags.wants_save.clone())?;
    Ok(flags)
});

/// Listens for as long as it lives. The default one never hears anything.
#[derive(Default)]
pub struct Signals(Option<&'static Flags>);

impl Signals {
    pub fn listen() -> Result<Self> {
        let flags = FLAGS
            .as_ref()
            .map_err(|error| Error::other(format!("cannot handle signals: {error}")))?;
        let mut listeners = flags.listeners.lock();
        if *listeners == 0 {
            flags.stop_signal.store(0, SeqCst);
            flags.is_stopping.store(false, SeqCst);
            flags.wants_save.store(false, SeqCst);
            flags.is_idle.store(false, SeqCst);
        }
        *listeners += 1;
        Ok(Self(Some(flags)))
    }

    /// The signal that asked to stop, if one has.
    pub fn stop(&self) -> Option<i32> {
        self.0.map(|flags| flags.stop_signal.load(SeqCst) as i32).filter(|&signal| signal != 0)
    }

    pub fn is_pending(&self) -> bool {
        self.stop().is_some() || self.0.is_some_and(|flags| flags.wants_save.load(SeqCst))
    }

    pub fn take_save_request(&self) -> bool {
        self.0.is_some_and(|flags| flags.wants_save.swap(false, SeqCst))
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        if let Some(flags) = self.0 {
            let mut listeners = flags.listeners.lock();
            *listeners -= 1;
            flags.is_idle.store(*listeners == 0, SeqCst);
        }
    }
}

/// Puts this SLURM job back in its queue. Returns the signal with which SLURM then ends it.
pub fn requeue() -> Result<i32> {
    let number = |name| std::env::var(name).ok().and_then(|value| value.parse::<u64>().ok());
    let in_array = number("SLURM_ARRAY_JOB_ID")
        .zip(number("SLURM_ARRAY_TASK_ID"))
        .map(|(job, task)| format!("{job}_{task}"));
    let Some(job) = in_array.or(number("SLURM_JOB_ID").map(|job| job.to_string())) else {
        return Err(Error::other("SLURM_JOB_ID does not hold a job's number"));
    };
    match std::process::Command::new("scontrol").args(["requeue", &job]).status() {
        Ok(status) if status.success() => Ok(SIGTERM),
        Ok(status) => Err(Error::other(format!("`scontrol requeue {job}` ended with {status}"))),
        Err(error) => Err(Error::other(format!("cannot run scontrol: {error}"))),
    }
}
