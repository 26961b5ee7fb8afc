//! Plans on disk, in `strategy.cache_dir`.
//!
//! A file is named after the hash of its key. It holds a checksum on one line, and then a
//! [`CachedPlan`] as JSON.

use std::io::Write;
use std::path::Path;

use candle_lightning::strategy::Setup;
use candle_lightning::{Error, Result, console, files};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Compiled, Ipu};

#[derive(Serialize, Deserialize)]
struct CachedPlan {
    /// The model, its shapes and the options.
    key: String,
    /// The build of the program. The key cannot tell whether the model's code has changed.
    program: String,
    compiled: Compiled,
}

/// The cached plan if there is one for this model and this build, or else what `compile` makes.
pub(super) fn read_or_compile(
    settings: &Ipu,
    setup: &Setup,
    compile: impl FnOnce() -> Result<Compiled>,
) -> Result<Compiled> {
    let Some(dir) = &settings.cache_dir else { return compile() };
    let key = cache_key(settings, setup)?;
    let program = files::program_version().unwrap_or_default();
    let path = dir.join(format!("{}.plan", hash(&key)));

    if let Some(mut cached) = read(&path) {
        if cached.key == key && cached.program == program {
            cached.compiled.memory.is_cached = true;
            return Ok(cached.compiled);
        }
    } else if path.exists() {
        console::warn(format_args!("the cached plan {path:?} is damaged; compiling again"));
    }

    let fresh = CachedPlan { key, program, compiled: compile()? };
    write(&path, &fresh)?;
    Ok(fresh.compiled)
}

fn cache_key(settings: &Ipu, setup: &Setup) -> Result<String> {
    // Neither of these changes the plan.
    let relevant = Ipu { cache_dir: None, seed: None, ..settings.clone() };
    Ok(format!("{} {relevant:?}", setup.describe()?))
}

/// `None` if the file is missing or damaged.
fn read(path: &Path) -> Option<CachedPlan> {
    let text = std::fs::read_to_string(path).ok()?;
    let (checksum, json) = text.split_once('\n')?;
    if checksum != hash(json) {
        return None;
    }
    serde_json::from_str(json).ok()
}

fn write(path: &Path, plan: &CachedPlan) -> Result<()> {
    let json = serde_json::to_string(plan).map_err(Error::other)?;
    files::write_atomically(path, |file| write!(file, "{}\n{json}", hash(&json)))
}

fn hash(text: &str) -> String {
    format!("{:016x}", xxh3_64(text.as_bytes()))
}
