//! What a run knows of the content of its data, for training and for validation.

use std::cell::{OnceCell, RefCell};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::checkpoint::Header;
use crate::data::loader::{Loader, Probe};
use crate::{Result, json};

/// How far the training data is from that of a saved run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Change {
    None,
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
struct Record {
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
}

/// The data of the run that is starting.
pub struct RunData {
    training: DataSet,

    file_hash: Option<String>,
    validation: Vec<DataSet>,
    record: OnceCell<Value>,
}

struct DataSet {
    loader: Loader,
    /// The dataset's own [hashes](crate::data::Dataset::content_hashes).
    hashes: OnceCell<Vec<String>>,
    whole_hash: OnceCell<Option<String>>,
    /// Taken before any hook could change the data, as it will be when the run is resumed.
    early_probe: Option<Probe>,
    /// The saved probes that it has been held against, with the changes found. Thousands of files may have the same.
    compared: RefCell<Vec<(Probe, usize)>>,
}

fn hex(hash: u64) -> String {
    format!("{hash:016x}")
}

impl RunData {
    pub fn new(train: &Loader, val: &[Loader]) -> Self {
        Self {
            training: DataSet::new(train),
            file_hash: None,
            validation: val.iter().map(DataSet::new).collect(),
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

    /// Takes over the saved probes that the data has met or else, if it `may_read`, reads some samples now. A stream
    /// waits for the first save, by when it may have ended.
    pub fn probe_early(&mut self, may_read: bool) {
        for set in std::iter::once(&mut self.training).chain(&mut self.validation) {
            let met = set
                .compared
                .get_mut()
                .iter()
                .find(|(_, changes)| *changes == 0)
                .map(|(probe, _)| probe.clone());
            set.early_probe = met
                .or_else(|| (may_read && set.loader.samples().is_some()).then(|| set.probe())?);
        }
    }

    /// What checkpoints hold. If the module `may_make_data`, a resumed run would not find its stream as it is now.
    pub fn record(&self, may_make_data: bool) -> Result<Value> {
        if let Some(record) = self.record.get() {
            return Ok(record.clone());
        }
        let describe = |set: &DataSet| ValidationRecord {
            outline: set.outline(),
            content: set.content(may_make_data),
        };
        let record = json::to_value(&Record {
            training: self.training.content(may_make_data),
            file: self.file_hash.clone(),
            validation: self.validation.iter().map(describe).collect(),
        })?;
        Ok(self.record.get_or_init(|| record).clone())
    }

    /// `saved_hashes` are the dataset's own, as the `saved` run had them.
    pub(super) fn change_since(&self, saved: &Header, saved_hashes: &[Value]) -> Result<Change> {
        let changed_hashes =
            saved_hashes.iter().zip(self.hashes()).filter(|(then, now)| then != now).count();
        let by_hashes = match changed_hashes {
            0 => Change::None,
            1 if self.hashes().len() > 2 => Change::OneFile,
            _ => return Ok(Change::Much),
        };
        let Some(Record { training, file, .. }) = Record::of(saved)? else { return Ok(by_hashes) };
        let has_other_bytes = differ(&file, &self.file_hash)
            || differ(&training.whole_hash, self.training.whole_hash());
        let by_bytes = if has_other_bytes { Change::Slight } else { by_hashes };
        let Some(probe) = training.probe else { return Ok(by_bytes) };
        Ok(match self.training.changes_since(&probe)? {
            0 => by_bytes,
            changes if probe.is_small_part(changes) => Change::Slight,
            _ if by_bytes == Change::None => Change::Batches,
            _ => Change::Much,
        })
    }

    /// Whether the `saved` run has recorded anything by which other training data would show.
    pub fn can_tell(&self, saved: &Header) -> Result<bool> {
        Ok(Record::of(saved)?.is_some_and(|record| record.training.probe.is_some()))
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
                || content.probe.map_or(Ok(0), |probe| set.changes_since(&probe))? > 0
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn differ(then: &Option<String>, now: &Option<String>) -> bool {
    then.is_some() && now.is_some() && then != now
}

impl Record {
    fn of(saved: &Header) -> Result<Option<Self>> {
        json::from_value(&saved.data)
    }
}

impl DataSet {
    fn new(loader: &Loader) -> Self {
        Self {
            loader: loader.clone(),
            hashes: OnceCell::new(),
            whole_hash: OnceCell::new(),
            early_probe: None,
            compared: RefCell::default(),
        }
    }

    fn hashes(&self) -> &[String] {
        self.hashes.get_or_init(|| self.loader.content_hashes().into_iter().map(hex).collect())
    }

    fn probe(&self) -> Option<Probe> {
        Probe::of(&self.loader, !self.hashes().is_empty())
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
    fn content(&self, may_make_data: bool) -> Content {
        let may_read_late = self.loader.samples().is_none() && !may_make_data;
        let probe = self.early_probe.clone().or_else(|| may_read_late.then(|| self.probe())?);
        let probe =
            probe.filter(|probe| probe.changes_in(&self.loader).is_ok_and(|changes| changes == 0));
        Content { whole_hash: self.whole_hash().clone(), probe }
    }

    fn changes_since(&self, saved: &Probe) -> Result<usize> {
        let mut compared = self.compared.borrow_mut();
        if let Some((_, changes)) = compared.iter().find(|(known, _)| known == saved) {
            return Ok(*changes);
        }
        let changes = saved.changes_in(&self.loader)?;
        compared.push((saved.clone(), changes));
        Ok(changes)
    }
}
