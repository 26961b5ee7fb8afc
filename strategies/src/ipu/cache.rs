//! Plans on disk.

use std::io::Write;
use std::path::Path;

use candle_lightning::strategy::Setup;
use candle_lightning::{Error, Result, console, files};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Compiled, Ipu};

#[derive(Serialize, Deserialize)]
struct Entry {
    /// The model, its shapes and the options.
    key: String,
    /// The build of the program, whose model may have changed.
    program: String,
    compiled: Compiled,
}

fn program() -> String {
    let metadata = std::env::current_exe().and_then(std::fs::metadata);
    format!("{:?}", metadata.map(|metadata| (metadata.len(), metadata.modified().ok())).ok())
}

/// The file is the hash of the entry on one line, and the entry's JSON.
fn read(path: &Path) -> Option<Entry> {
    let text = std::fs::read_to_string(path).ok()?;
    let (checksum, json) = text.split_once('\n')?;
    (checksum == hash(json)).then(|| serde_json::from_str(json).ok())?
}

fn hash(text: &str) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))
}

pub(super) fn read_or_compile(
    ipu: &Ipu,
    setup: &Setup,
    compile: impl FnOnce() -> Result<Compiled>,
) -> Result<Compiled> {
    let Some(dir) = &ipu.cache_dir else { return compile() };
    let key =
        format!("{} {:?}", setup.describe()?, Ipu { cache_dir: None, seed: None, ..ipu.clone() });
    let path = dir.join(format!("{}.plan", hash(&key)));
    match read(&path) {
        Some(mut entry) if entry.key == key && entry.program == program() => {
            entry.compiled.memory.is_cached = true;
            return Ok(entry.compiled);
        }
        None if path.exists() => {
            console::warn(format_args!("the cached plan {path:?} is damaged; compiling again"))
        }
        _ => {}
    }
    let entry = Entry { key, program: program(), compiled: compile()? };
    let json = serde_json::to_string(&entry).map_err(Error::other)?;
    files::write_atomically(&path, |file| write!(file, "{}\n{json}", hash(&json)))?;
    Ok(entry.compiled)
}
