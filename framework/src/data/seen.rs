//! What a model has been trained on, so that it is not scored on that.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::dataset::{hash_numbers, hash_of};
use crate::weights::{Export, Pretrained};
use crate::{Error, Result, console, files};

const FILE: &str = "trained_on.json";
const EXPORT_KEY: &str = "trained_on";

/// The inputs that a model has been trained on, each known by a hash.
///
/// A run's folder keeps all of the hashes. With those anyone could test whether a text was among the data, so
/// an export keeps only a hash of each whole dataset, and which of its inputs were held out. By that an
/// export finds its run's record again. Without the record it knows its own data in any order, but not a part of it.
///
/// ```
/// use candle_lightning::data::Seen;
///
/// let [fine, dull, new] = ["fine", "dull", "new"].map(Seen::hash_of);
/// let mut seen = Seen::default();
/// seen.add(&[fine, dull], &[0]);
/// assert_eq!(seen.unseen(&[new, fine, dull], 0..3, "test.csv".as_ref())?, [0, 2]);
/// # Ok::<(), candle_lightning::Error>(())
/// ```
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seen {
    inputs: BTreeSet<u64>,
    datasets: Vec<Division>,
}

/// How a dataset was divided.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Division {
    /// Of the hashes of its different inputs, in rising order.
    hash: u64,
    /// The positions among those of the ones that were not trained on.
    held_out: BTreeSet<usize>,
}

impl Seen {
    /// The hash by which an input is known.
    pub fn hash_of(input: &(impl Hash + ?Sized)) -> u64 {
        hash_of(input)
    }

    /// What is recorded in a run's folder; maybe nothing.
    pub fn of_run(dir: &Path) -> Result<Self> {
        let file = dir.join(FILE);
        if !file.is_file() {
            return Ok(Self::default());
        }
        serde_json::from_str(&files::read_text(&file)?)
            .map_err(|error| Error::Data(format!("{file:?} is damaged: {error}")))
    }

    /// What is recorded with `weights`, or the fuller record of the run that exported them, if that is among `runs`.
    pub(crate) fn of_export(
        weights: &Path,
        runs: impl IntoIterator<Item = PathBuf>,
    ) -> Result<Self> {
        let Some(datasets) = Pretrained::open(weights)?.recorded(EXPORT_KEY)? else {
            return Ok(Self::default());
        };
        let mut records = runs.into_iter().filter_map(|dir| Self::of_run(&dir).ok());
        let own = records.find(|record| record.datasets == datasets);
        Ok(own.unwrap_or(Self { datasets, ..Self::default() }))
    }

    /// Whether nothing is recorded.
    pub fn is_empty(&self) -> bool {
        self.datasets.is_empty()
    }

    /// Whether the input with this `hash` has been trained on, as a dataset of its own or within one.
    pub fn contains(&self, hash: u64) -> bool {
        !self.among(&[hash]).is_empty()
    }

    /// If the dataset whose inputs have these `hashes` is one that an export has recorded, what was trained on
    /// in it is from now on known in other datasets too.
    pub fn recognise(&mut self, hashes: &[u64]) {
        self.inputs.extend(self.among(hashes));
    }

    /// Records inputs that make up no dataset, such as passages of a text. Exports say nothing of them.
    pub fn extend(&mut self, hashes: impl IntoIterator<Item = u64>) {
        self.inputs.extend(hashes);
    }

    /// Records that of a dataset whose inputs have these `hashes`, those at the `trained` indices are trained on.
    pub fn add(&mut self, hashes: &[u64], trained: &[usize]) {
        self.recognise(hashes);
        self.inputs.extend(trained.iter().map(|&index| hashes[index]));
        let all = BTreeSet::from_iter(hashes.iter().copied());
        let held_out = all.iter().enumerate().filter(|(_, input)| !self.inputs.contains(input));
        let held_out = held_out.map(|(position, _)| position).collect();
        let hash = hash_numbers(all);
        self.datasets.retain(|earlier| earlier.hash != hash);
        self.datasets.push(Division { hash, held_out });
    }

    /// Those of the `indices` whose inputs have not been trained on, in the dataset at `path` whose inputs
    /// have these `hashes`. It is an error if that leaves none.
    pub fn unseen(
        &self,
        hashes: &[u64],
        indices: impl IntoIterator<Item = usize>,
        path: &Path,
    ) -> Result<Vec<usize>> {
        let trained = self.among(hashes);
        let (seen, unseen): (Vec<_>, Vec<_>) =
            indices.into_iter().partition(|&index| trained.contains(&hashes[index]));
        let (left_out, left) = (seen.len(), unseen.len());
        if left_out > 0 && left == 0 {
            return Err(Error::Data(format!(
                "the model is trained on all {left_out} samples that {path:?} has to score it, so the score would \
                 mean nothing; give other data"
            )));
        }
        if left_out > 0 {
            console::info(format_args!(
                "The model is trained on {left_out} of the samples in {path:?}, so it is scored on the other {left}."
            ));
        }
        Ok(unseen)
    }

    /// Those that have been trained on, of a dataset's inputs with these `hashes`.
    pub fn among(&self, hashes: &[u64]) -> BTreeSet<u64> {
        let all = BTreeSet::from_iter(hashes.iter().copied());
        let hash = hash_numbers(all.iter().copied());
        let division = self.datasets.iter().find(|division| division.hash == hash);
        let is_trained = |&(position, input): &(usize, u64)| {
            self.inputs.contains(&input)
                || division.is_some_and(|division| !division.held_out.contains(&position))
        };
        all.into_iter().enumerate().filter(is_trained).map(|(_, input)| input).collect()
    }

    /// For [`DataModule::save_beside_run`](super::DataModule::save_beside_run).
    pub fn save_beside_run(&self, dir: &Path) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        files::write_text(&dir.join(FILE), &serde_json::to_string(self).map_err(Error::other)?)
    }

    /// For [`DataModule::on_export`](super::DataModule::on_export).
    pub fn on_export(&self, export: &mut Export) -> Result<()> {
        if self.is_empty() { Ok(()) } else { export.record(EXPORT_KEY, &self.datasets) }
    }
}
