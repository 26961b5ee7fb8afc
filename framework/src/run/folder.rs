//! A run's folder: `ROOT/lightning_logs/version_N`.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::checkpoint::RunId;
use crate::files::Lock;
use crate::{Error, Result, files, json};

/// Holds the run's id.
const ID_FILE: &str = ".run_id";
/// Is locked while a process works on the run. On Windows no one else could then read the id in it.
const LOCK_FILE: &str = if cfg!(windows) { ".run_lock" } else { ID_FILE };

pub(crate) struct RunFolder {
    dir: PathBuf,
    run: RunId,
    _lock: Lock,
}

/// A run's folder, by its number.
pub(crate) struct Version {
    number: u64,
    pub dir: PathBuf,
}

/// The run folders under `root`.
pub(crate) fn versions(root: &Path) -> Vec<Version> {
    let entries = fs::read_dir(root.join("lightning_logs")).into_iter().flatten().flatten();
    let version = |entry: fs::DirEntry| {
        let number = entry.file_name().to_str()?.strip_prefix("version_")?.parse().ok()?;
        Some(Version { number, dir: entry.path() })
    };
    entries.filter_map(version).collect()
}

/// The folder of the `run` that wrote `checkpoint`, if it is around that file or under `root`.
pub(crate) fn find_folder(root: &Path, checkpoint: &Path, run: &RunId) -> Option<PathBuf> {
    let around = checkpoint.ancestors().nth(2).map(Path::to_owned);
    let under_root = versions(root).into_iter().map(|version| version.dir);
    let has_id = |dir: &PathBuf| fs::read_to_string(dir.join(ID_FILE)).is_ok_and(|id| id == run.id);
    around.into_iter().chain(under_root).find(has_id)
}

impl RunFolder {
    /// Makes the next version, even if other processes are doing the same.
    pub fn create(root: &Path) -> Result<Self> {
        let logs = root.join("lightning_logs");
        fs::create_dir_all(&logs).map_err(Error::io("create the log folder", &logs))?;
        let successors = versions(root).into_iter().map(|known| known.number.wrapping_add(1));
        let mut version = successors.max().unwrap_or(0);
        loop {
            let dir = logs.join(format!("version_{version}"));
            match fs::create_dir(&dir) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    version = version.wrapping_add(1)
                }
                created => {
                    created.map_err(Error::io("create the log folder", &dir))?;
                    let id = format!("{:016x}", rand::random::<u64>());
                    files::write_text(&dir.join(ID_FILE), &id)?;
                    return Self::lock(dir, RunId { id, version });
                }
            }
        }
    }

    /// Takes over the [folder](find_folder) of the run that wrote `checkpoint`.
    pub fn reopen(root: &Path, checkpoint: &Path, run: &RunId) -> Result<Option<Self>> {
        let Some(dir) = find_folder(root, checkpoint, run) else { return Ok(None) };
        // Loggers put the id into the names of files.
        if !run.id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            return Ok(None);
        }
        let folder = Self::lock(dir, run.clone())?;
        files::remove_all_partial_files(&folder.dir);
        files::remove_all_partial_files(&folder.dir.join("checkpoints"));
        Ok(Some(folder))
    }

    fn lock(dir: PathBuf, run: RunId) -> Result<Self> {
        let path = dir.join(LOCK_FILE);
        let opened =
            File::options().read(true).write(true).create(true).truncate(false).open(&path);
        let file = opened.map_err(Error::io("open", &path))?;
        // Some network file systems have no locks, which is no reason not to train.
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                Err(Error::Training(format!("another process is training the run in {dir:?}")))
            }
            _ => Ok(Self { dir, run, _lock: Lock(file) }),
        }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn run(&self) -> &RunId {
        &self.run
    }

    /// Writes the run's configuration, and its hyperparameters on their own.
    pub fn record(&self, config: &Value) -> Result<()> {
        files::write_text(&self.dir.join("hparams.yaml"), &json::to_yaml(&config["model"])?)?;
        files::write_text(&self.dir.join("config.yaml"), &json::to_yaml(config)?)
    }
}
