//! The checkpoints that a run keeps, in the order of their merit.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::checkpoint::file::read_header;
use crate::json::Float;
use crate::metrics::Goal;

/// From the best, or without scores the newest, on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Ranking(Vec<Kept>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Kept {
    pub path: PathBuf,
    pub step: usize,
    pub score: Option<Float>,
    /// What the template gave, to which the path may add a version.
    #[serde(default)]
    pub name: String,
}

impl Kept {
    /// Whether its file is there, of its step, and has its score for this `monitor`.
    pub fn is_true(&self, monitor: Option<&str>) -> bool {
        let Ok(Some(header)) = read_header(&self.path) else { return false };
        let bits = |score: f64| if score.is_nan() { f64::NAN } else { score }.to_bits();
        let recorded = monitor.map(|name| header.metrics.get(name).map(bits));
        header.progress.global_step == self.step
            && recorded == self.score.map(|Float(score)| Some(bits(score)))
    }
}

impl Ranking {
    pub fn best(&self) -> Option<&Kept> {
        self.0.first()
    }

    pub fn at_step(&self, step: usize) -> Option<&Kept> {
        self.0.iter().find(|kept| kept.step == step)
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.0.iter().any(|kept| kept.path == path)
    }

    /// Whether the file at `path` is of the step that is recorded for it.
    pub fn holds_file_at(&self, path: &Path) -> bool {
        let Ok(Some(header)) = read_header(path) else { return false };
        self.0.iter().any(|kept| kept.path == path && kept.step == header.progress.global_step)
    }

    pub fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.0.iter_mut().map(|kept| &mut kept.path)
    }

    /// Forgets those that are not `wanted`, and leaves their files alone.
    pub fn retain(&mut self, wanted: impl FnMut(&Kept) -> bool) {
        self.0.retain(wanted);
    }

    /// The place, from 0, that a new checkpoint would take. A tie keeps the older one ahead.
    pub fn place_of(&self, score: Option<f64>, goal: Goal) -> usize {
        let is_beaten = |kept: &Kept| match (score, kept.score) {
            (Some(new), Some(Float(old))) => goal.improves(new, old, 0.),
            _ => true,
        };
        self.0.iter().position(is_beaten).unwrap_or(self.0.len())
    }

    pub fn insert(&mut self, kept: Kept, goal: Goal) {
        let place = self.place_of(kept.score.map(|Float(score)| score), goal);
        self.0.insert(place, kept);
    }

    /// Drops all but the best `count`, and returns their paths.
    pub fn truncate(&mut self, count: usize) -> Vec<PathBuf> {
        self.0.drain(count.min(self.0.len())..).map(|kept| kept.path).collect()
    }
}
