//! What a run knows of the content of its data, for training and for validation.

use std::cell::{OnceCell, RefCell};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::stand_in::StandIn;
use super::tentative::tentatively;
use crate::checkpoint::Header;
use crate::data::loader::{Loader, Probe};
use crate::nn::ParamStore;
use crate::{Result, json};

/// Data that takes this long for a first probe is waiting for a hook.
const FIRST_PATIENCE: Duration = Duration::from_secs(5);
/// Data that has been probed before may now be on a cold disk.
const LATER_PATIENCE: Duration = Duration::from_secs(120);

/// How far the training data is from that of a saved run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    None,
    /// The losses by which its batches are known. An edit of the module changes those too.
    Losses,
    /// One of the many files that the dataset hashes, as when a damaged one has been replaced.
    OneFile,
    /// As little as one sample.
    Slight,
    /// The dataset's own hashes are the same, but it makes other batches of them.
    Batches,
    Much,
}

/// The `data` of a checkpoint's header.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    training: Content,
    /// A hash of the file that `data.file` names.
    file: Option<String>,
    validation: Vec<ValidationRecord>,
}

#[derive(Serialize, Deserialize)]
struct ValidationRecord {
    /// All else that decides which samples are scored.
    outline: Value,
    content: Content,
}

/// Each part is `None` if it cannot be known.
#[derive(Serialize, Deserialize)]
struct Content {
    whole_hash: Option<String>,
    probe: Option<Probe>,
    /// Of what a [`StandIn`] makes of batches that hide their content.
    losses: Option<Probe>,
}

/// The data of the run that is starting.
pub struct RunData {
    training: DataSet,
    file_hash: Option<String>,
    validation: Vec<DataSet>,
    stand_in: Option<StandIn>,
    record: OnceCell<Value>,
}

struct DataSet {
    loader: Loader,
    /// The dataset's own [hashes](crate::data::Dataset::content_hashes).
    hashes: OnceCell<Vec<String>>,
    whole_hash: OnceCell<Option<String>>,
    /// Whether it may read from a resource, which may be empty until a hook fills it.
    may_be_unready: bool,
    /// Taken before any hook could change the data, as it will be when the run is resumed.
    early_probe: Option<Probe>,
    early_losses: Option<Probe>,
    /// The saved probes that it has been held against, with the changes found. Thousands of files may have the same.
    compared: RefCell<Vec<(Probe, usize)>>,
}

fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}

impl RunData {
    /// A `stand_in` would share the run's resources, and its steps might change them, so a run with any has none.
    pub(super) fn new(
        train: &Loader,
        val: &[Loader],
        stand_in: StandIn,
        has_resources: bool,
    ) -> Self {
        let set = |loader| DataSet::new(loader, has_resources);
        Self {
            training: set(train),
            file_hash: None,
            validation: val.iter().map(set).collect(),
            stand_in: (!has_resources).then_some(stand_in),
            record: OnceCell::new(),
        }
    }

    /// Those that the training set has of its own content.
    pub fn hashes(&self) -> &[String] {
        self.training.hashes()
    }

    pub fn set_file_hash(&mut self, hash: Option<u64>) {
        self.file_hash = hash.map(hex);
    }

    /// Takes over the saved probes that the data has met, or else reads some samples now. A stream waits for the first
    /// save, by when it may have ended. The run's model is in `store`.
    pub fn probe_early(&mut self, store: &ParamStore, resumed: Option<&Header>) -> Result<()> {
        self.stand_in.take_if(|_| !StandIn::is_affordable(store));
        // If hooks have made the data so far, then a resource may hold what is left of it, and will not in a new process.
        let was_unknown = match resumed {
            Some(saved) => !Record::of(saved)?.is_some_and(|record| record.can_tell()),
            None => false,
        };
        for set in std::iter::once(&mut self.training).chain(&mut self.validation) {
            let may_read = set.loader.samples().is_some() && !(set.may_be_unready && was_unknown);
            set.early_probe = set.met(false).or_else(|| may_read.then(|| set.probe())?);
            set.early_losses =
                set.met(true).or_else(|| may_read.then(|| set.losses(self.stand_in.as_ref()?))?);
        }
        Ok(())
    }

    /// Reads the datasets that could not be read before the first hooks, which have left them alone.
    pub fn probe_rest(&mut self) {
        for set in std::iter::once(&mut self.training).chain(&mut self.validation) {
            if set.early_probe.is_none() && set.loader.samples().is_some() {
                set.may_be_unready = false;
                set.early_probe = set.probe();
            }
        }
    }

    /// What checkpoints hold. If the module `may_make_data`, a resumed run would not find its stream as it is now.
    pub fn record(&self, may_make_data: bool) -> Result<Value> {
        if let Some(record) = self.record.get() {
            return Ok(record.clone());
        }
        let content = |set: &DataSet| set.content(may_make_data, self.stand_in.as_ref());
        let describe = |set| ValidationRecord { content: content(set), outline: set.outline() };
        let record = json::to_value(&Record {
            training: content(&self.training),
            file: self.file_hash.clone(),
            validation: self.validation.iter().map(describe).collect(),
        })?;
        Ok(self.record.get_or_init(|| record).clone())
    }

    /// The change that the dataset's own hashes show, given those of a saved run.
    pub(super) fn change_of_hashes(&self, saved: &[Value]) -> Change {
        match saved.iter().zip(self.hashes()).filter(|(then, now)| then != now).count() {
            0 => Change::None,
            1 if self.hashes().len() > 2 => Change::OneFile,
            _ => Change::Much,
        }
    }

    /// `saved_hashes` are the dataset's own, as the `saved` run had them.
    pub(super) fn change_since(
        &self,
        saved: Option<&Record>,
        saved_hashes: &[Value],
    ) -> Result<Change> {
        let by_hashes = self.change_of_hashes(saved_hashes);
        let Some(Record { training, file, .. }) = saved.filter(|_| by_hashes != Change::Much)
        else {
            return Ok(by_hashes);
        };
        let has_other_bytes = differ(file, &self.file_hash)
            || differ(&training.whole_hash, self.training.whole_hash());
        let by_bytes = if has_other_bytes { Change::Slight } else { by_hashes };
        let changes = self.changes_since(&self.training, &training.probe)?;
        Ok(match &training.probe {
            Some(probe) if changes > 0 && probe.is_small_part(changes) => Change::Slight,
            _ if changes > 0 && by_bytes == Change::None => Change::Batches,
            _ if changes > 0 => Change::Much,
            _ if by_bytes != Change::None => by_bytes,
            _ if self.changes_since(&self.training, &training.losses)? > 0 => Change::Losses,
            _ => Change::None,
        })
    }

    /// Whether the scores of the `saved` run are of other data than this run's will be.
    pub fn has_other_validation(&self, saved: &Header) -> Result<bool> {
        let Some(Record { validation, .. }) = Record::of(saved)? else { return Ok(false) };
        // A run without validation has no scores to compete, on either side.
        if validation.len() != self.validation.len() {
            return Ok(!validation.is_empty() && !self.validation.is_empty());
        }
        for (ValidationRecord { outline, content }, set) in
            validation.into_iter().zip(&self.validation)
        {
            if outline != set.outline()
                || differ(&content.whole_hash, set.whole_hash())
                || self.changes_since(set, &content.probe)? > 0
                || self.changes_since(set, &content.losses)? > 0
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// How many digests of the `saved` probe the `set` no longer gives.
    fn changes_since(&self, set: &DataSet, saved: &Option<Probe>) -> Result<usize> {
        let Some(saved) = saved else { return Ok(0) };
        let mut compared = set.compared.borrow_mut();
        if let Some((_, changes)) = compared.iter().find(|(known, _)| known == saved) {
            return Ok(*changes);
        }
        let Some(loader) = set.loader_for(saved, self.stand_in.as_ref())? else { return Ok(0) };
        let changes = if set.may_be_unready && cfg!(panic = "unwind") {
            // The saved run may have found its resource filled by an earlier one of its process.
            let saved = saved.clone();
            set.read(LATER_PATIENCE, move || saved.changes_in(&loader).ok()).unwrap_or(0)
        } else {
            saved.changes_in(&loader)?
        };
        compared.push((saved.clone(), changes));
        Ok(changes)
    }
}

fn differ(then: &Option<String>, now: &Option<String>) -> bool {
    then.is_some() && now.is_some() && then != now
}

impl Record {
    pub fn of(saved: &Header) -> Result<Option<Self>> {
        json::from_value(&saved.data)
    }

    /// Whether it has anything by which other training data would show.
    pub fn can_tell(&self) -> bool {
        self.training.probe.is_some() || self.training.losses.is_some()
    }
}

impl DataSet {
    fn new(loader: &Loader, may_be_unready: bool) -> Self {
        Self {
            loader: loader.clone(),
            hashes: OnceCell::new(),
            whole_hash: OnceCell::new(),
            may_be_unready,
            early_probe: None,
            early_losses: None,
            compared: RefCell::default(),
        }
    }

    fn hashes(&self) -> &[String] {
        self.hashes.get_or_init(|| self.loader.content_hashes().into_iter().map(hex).collect())
    }

    /// Runs a `job` that reads the data, with care if that may not be there.
    fn read<T: Send + 'static>(
        &self,
        patience: Duration,
        job: impl FnOnce() -> Option<T> + Send + 'static,
    ) -> Option<T> {
        if self.may_be_unready { tentatively(patience, job)? } else { job() }
    }

    fn probe(&self) -> Option<Probe> {
        let (loader, is_hashed) = (self.loader.clone(), !self.hashes().is_empty());
        self.read(FIRST_PATIENCE, move || Probe::of(&loader, is_hashed))
    }

    fn losses(&self, stand_in: &StandIn) -> Option<Probe> {
        let losses = self.loader.hides_content().then(|| stand_in.losses_of(&self.loader))?;
        Probe::of_losses(&losses.ok()?)
    }

    /// A saved probe that it has turned out to meet.
    fn met(&self, is_of_losses: bool) -> Option<Probe> {
        let compared = self.compared.borrow();
        let mut met = compared.iter().filter(|(_, changes)| *changes == 0).map(|(probe, _)| probe);
        met.find(|probe| probe.is_of_losses == is_of_losses).cloned()
    }

    /// What the `probe` is to be held against, if that can be had.
    fn loader_for(&self, probe: &Probe, stand_in: Option<&StandIn>) -> Result<Option<Loader>> {
        if probe.is_of_losses {
            stand_in.map(|stand_in| stand_in.losses_of(&self.loader)).transpose()
        } else {
            Ok(Some(self.loader.clone()))
        }
    }

    fn whole_hash(&self) -> &Option<String> {
        self.whole_hash.get_or_init(|| self.loader.whole_hash().map(hex))
    }

    fn outline(&self) -> Value {
        let loader = &self.loader;
        let by_limit = loader.len().unwrap_or(loader.limit).saturating_mul(loader.batch_size);
        json!({
            "samples": loader.samples(),
            "scored samples": by_limit.min(loader.samples().unwrap_or(u32::MAX as usize)),
            "fingerprint": loader.identity()["fingerprint"],
            "hashes": self.hashes(),
        })
    }

    /// A probe counts only if the data gives the same again: a hook may fill it, or it may draw unseeded numbers.
    fn content(&self, may_make_data: bool, stand_in: Option<&StandIn>) -> Content {
        let if_repeated = |probe: Probe| {
            let loader = self.loader_for(&probe, stand_in).ok()??;
            self.read(LATER_PATIENCE, move || {
                (probe.changes_in(&loader).ok()? == 0).then_some(probe)
            })
        };
        let may_read_late = self.loader.samples().is_none() && !may_make_data;
        let probe = self.early_probe.clone().or_else(|| may_read_late.then(|| self.probe())?);
        let losses =
            self.early_losses.clone().or_else(|| may_read_late.then(|| self.losses(stand_in?))?);
        Content {
            whole_hash: self.whole_hash().clone(),
            probe: probe.and_then(if_repeated),
            losses: losses.and_then(if_repeated),
        }
    }
}
