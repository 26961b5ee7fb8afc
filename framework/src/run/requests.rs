//! What hooks have asked for. The Trainer does it once all of them have run.

use std::path::{Path, PathBuf};

use crate::checkpoint::writer::Save;
use crate::progress::Blend;

/// A more urgent stop compares greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stop {
    #[default]
    No,
    AfterMinimums,
    Now,
}

/// Changes to the run's checkpoints.
#[derive(Default)]
pub(crate) struct FileChanges {
    pub saves: Vec<Save>,
    /// What those saves replace.
    pub removals: Vec<PathBuf>,
}

#[derive(Default)]
pub(crate) struct Requests {
    stop: Stop,
    blend: Option<Blend>,
    renews_batch_norms: bool,
    files: FileChanges,
}

impl Requests {
    /// A request never makes an earlier one less urgent.
    pub fn ask_to_stop(&mut self, stop: Stop) {
        self.stop = self.stop.max(stop);
    }

    pub fn stop(&self) -> Stop {
        self.stop
    }

    pub fn ask_for_blend(&mut self, blend: Blend) {
        self.blend = Some(blend);
    }

    pub fn take_blend(&mut self) -> Option<Blend> {
        self.blend.take()
    }

    pub fn ask_to_renew_batch_norms(&mut self) {
        self.renews_batch_norms = true;
    }

    pub fn renews_batch_norms(&self) -> bool {
        self.renews_batch_norms
    }

    /// Whole checkpoints go first: a run that resumes from one of them makes up for the rest.
    pub fn ask_to_save(&mut self, save: Save) {
        self.files.saves.push(save);
        self.files.saves.sort_by_key(|save| save.is_weights_only);
    }

    pub fn ask_to_remove(&mut self, paths: Vec<PathBuf>) {
        self.files.removals.extend(paths);
    }

    pub fn will_save(&self, path: &Path) -> bool {
        self.files.saves.iter().any(|save| save.path == path)
    }

    pub fn has_file_changes(&self) -> bool {
        !self.files.saves.is_empty() || !self.files.removals.is_empty()
    }

    pub fn take_file_changes(&mut self) -> FileChanges {
        std::mem::take(&mut self.files)
    }
}
