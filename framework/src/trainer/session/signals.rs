//! SIGINT, SIGTERM and SIGHUP save and stop; SIGUSR1 saves.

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
    listeners: Mutex<usize>,
}

/// The same number on all systems that have it.
pub const SIGHUP: i32 = 1;

/// Once installed it stays, so that the signal never ends the process. One that comes before training
/// starts is answered then.
static WANTS_SAVE: LazyLock<std::io::Result<Arc<AtomicBool>>> = LazyLock::new(|| {
    let wants_save = Arc::<AtomicBool>::default();
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGUSR1, wants_save.clone())?;
    Ok(wants_save)
});

static FLAGS: LazyLock<std::io::Result<Flags>> = LazyLock::new(|| {
    let flags = Flags::default();
    // Actions run in this order, so only a second signal finds `is_stopping` set.
    for signal in [SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, flags.is_idle.clone())?;
        flag::register_conditional_shutdown(signal, 128 + signal, flags.is_stopping.clone())?;
        flag::register_usize(signal, flags.stop_signal.clone(), signal as usize)?;
        flag::register(signal, flags.is_stopping.clone())?;
    }
    // A terminal that closes may send this twice, so a second one does not end the process.
    #[cfg(unix)]
    if !is_ignored(SIGHUP) {
        flag::register_conditional_default(SIGHUP, flags.is_idle.clone())?;
        flag::register_usize(SIGHUP, flags.stop_signal.clone(), SIGHUP as usize)?;
    }
    Ok(flags)
});

/// Whether the process was started to ignore `signal`, as by `nohup`. signal-hook cannot tell.
#[cfg(unix)]
#[allow(unsafe_code)]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only reads the present one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

fn installed<T>(handler: &'static std::io::Result<T>) -> Result<&'static T> {
    handler.as_ref().map_err(|error| Error::other(format!("cannot handle signals: {error}")))
}

pub fn accept_save_requests() -> Result<()> {
    installed(&WANTS_SAVE).map(drop)
}

/// Listens for as long as it lives. The default one never hears anything.
#[derive(Default)]
pub struct Signals {
    flags: Option<&'static Flags>,
    wants_save: Option<&'static AtomicBool>,
}

impl Signals {
    pub fn listen() -> Result<Self> {
        let wants_save = installed(&WANTS_SAVE)?;
        let flags = installed(&FLAGS)?;
        let mut listeners = flags.listeners.lock();
        if *listeners == 0 {
            flags.stop_signal.store(0, SeqCst);
            flags.is_stopping.store(false, SeqCst);
            flags.is_idle.store(false, SeqCst);
        }
        *listeners += 1;
        Ok(Self { flags: Some(flags), wants_save: Some(wants_save) })
    }

    /// The signal that asked to stop, if one has.
    pub fn stop(&self) -> Option<i32> {
        self.flags.map(|flags| flags.stop_signal.load(SeqCst) as i32).filter(|&signal| signal != 0)
    }

    /// Where [`Self::stop`] finds that signal.
    pub fn stop_flag(&self) -> Option<Arc<AtomicUsize>> {
        self.flags.map(|flags| flags.stop_signal.clone())
    }

    pub fn is_pending(&self) -> bool {
        self.stop().is_some() || self.wants_save.is_some_and(|wants_save| wants_save.load(SeqCst))
    }

    pub fn take_save_request(&self) -> bool {
        self.wants_save.is_some_and(|wants_save| wants_save.swap(false, SeqCst))
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        if let Some(flags) = self.flags {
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
