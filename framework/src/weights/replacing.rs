//! An export takes the place of an earlier export, and of nothing else.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::layout::{FILES_KEY, HPARAMS_KEY, MODULE_KEY, WEIGHTS_FILE, WEIGHTS_FILES};
use crate::checkpoint::file::read_metadata;
use crate::files::would_replace;
use crate::{Error, Result, ensure_config};

/// The files that an export is about to write.
pub(super) struct Footprint {
    pub weights: PathBuf,
    pub is_gguf: bool,
    /// The names of the files beside the weights.
    pub companions: BTreeSet<PathBuf>,
    /// Files that readers would take for this model's, if it has none of those names itself.
    pub misleading: BTreeSet<PathBuf>,
}

/// An export that is there already.
struct Earlier {
    /// `None` if it has not listed them.
    companions: Option<BTreeSet<PathBuf>>,
}

impl Footprint {
    pub fn check(&self) -> Result<()> {
        let folder = self.weights.parent().unwrap_or(Path::new(""));
        let foreign = |path: &Path| {
            Error::Config(format!(
                "{path:?} is no part of an earlier export, and would be overwritten; remove it, or choose another export"
            ))
        };
        let earlier = would_replace(&self.weights)
            .then(|| self.earlier().ok_or_else(|| foreign(&self.weights)))
            .transpose()?;
        for name in &self.companions {
            let is_ours = earlier.as_ref().is_some_and(|earlier| {
                earlier.companions.as_ref().is_none_or(|names| names.contains(name))
            });
            if !is_ours && would_replace(&folder.join(name)) {
                return Err(foreign(&folder.join(name)));
            }
        }

        let mut leftovers = self.misleading.clone();
        match earlier {
            Some(earlier) => leftovers.extend(earlier.companions.into_iter().flatten()),
            // These would be passed over in favour of ours.
            None if self.weights.ends_with(WEIGHTS_FILE) => {
                leftovers.extend(WEIGHTS_FILES[1..].iter().map(PathBuf::from));
            }
            None => {}
        }
        // Weights that were copied out of their folder under another name have left their files behind.
        let is_in_its_folder = !self.companions.is_empty() || self.weights.ends_with(WEIGHTS_FILE);
        for name in leftovers.difference(&self.companions).filter(|_| is_in_its_folder) {
            ensure_config!(
                !folder.join(name).exists(),
                "{folder:?} holds the {name:?} of another model; remove that, or choose another export"
            );
        }
        Ok(())
    }

    fn earlier(&self) -> Option<Earlier> {
        if self.is_gguf {
            return is_exported_gguf(&self.weights).then_some(Earlier { companions: None });
        }
        let (_, metadata) = read_metadata(&self.weights).ok()?;
        let companions = metadata.get(FILES_KEY).and_then(|list| serde_json::from_str(list).ok());
        let is_export = metadata.contains_key(MODULE_KEY) && metadata.contains_key(HPARAMS_KEY);
        is_export.then_some(Earlier { companions })
    }
}

/// llama.cpp's converters give every model a name, as one of the first keys. An export has none.
fn is_exported_gguf(path: &Path) -> bool {
    const NAME_KEY: &[u8] = b"general.name";
    let mut head = Vec::new();
    File::open(path).and_then(|file| file.take(1 << 14).read_to_end(&mut head)).is_ok()
        && head.starts_with(b"GGUF")
        && !head.windows(NAME_KEY.len()).any(|bytes| bytes == NAME_KEY)
}
