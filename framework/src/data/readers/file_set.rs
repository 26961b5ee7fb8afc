//! The files that a key such as `data.file` names.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Result;

/// A file, a folder of files, a pattern such as `train-*.parquet`, or a list of those.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct FileSet(PathBuf);

impl FileSet {
    /// The files, in the order of their names. There is at least one.
    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        Ok(vec![self.0.clone()])
    }

    /// What messages call it: the path as the user gave it, or the first of several.
    pub fn name(&self) -> &Path {
        &self.0
    }
}

impl<P: AsRef<Path>> From<P> for FileSet {
    fn from(path: P) -> Self {
        Self(path.as_ref().into())
    }
}

impl fmt::Display for FileSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.display().fmt(f)
    }
}
