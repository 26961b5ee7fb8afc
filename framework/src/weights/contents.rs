//! The tensors that a source of weights offers, before they are read.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use candle_core::{DType, Tensor};
use parking_lot::Mutex;
use xxhash_rust::xxh3::Xxh3;

use super::pickle;
use crate::checkpoint::FrozenReference;
use crate::checkpoint::file::{self, Entry};
use crate::distributed::Instances;
use crate::nn::internal::{Role, Stored};
use crate::tensors::{DeferredTensors, Tensors, hash_tensor, with_bytes};
use crate::{Error, Result};

/// Tensors by name, which are read one by one, so that no model is in memory twice.
#[derive(Clone, Debug, Default)]
pub(crate) struct Contents {
    pub tensors: BTreeMap<String, Offer>,
    /// Where the published ones can be found again. `None` for a checkpoint, which its run may remove.
    pub source: Option<PathBuf>,
    /// The files of the source.
    stamps: Vec<Stamp>,
}

#[derive(Clone, Debug)]
pub(crate) struct Offer {
    pub values: Stored,
    name_in_source: String,
    entry: Option<Entry>,
}

/// A file as it was when it was opened.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Stamp {
    path: PathBuf,
    len: u64,
    modified: SystemTime,
}

impl Stamp {
    fn of(path: &Path) -> std::io::Result<Self> {
        let found = path.metadata()?;
        Ok(Self { path: path.canonicalize()?, len: found.len(), modified: found.modified()? })
    }
}

impl Contents {
    /// The tensors in the `shards` of `source`, which are no checkpoints.
    pub fn of_files(source: PathBuf, shards: &[PathBuf]) -> Result<Self> {
        let mut contents = Self { source: Some(source), ..Self::default() };
        for path in shards {
            contents.stamps.push(Stamp::of(path).map_err(Error::io("open", path))?);
            if pickle::is_pickle(path)? {
                contents.tensors.append(&mut Self::of(pickle::list(path)?).tensors);
                continue;
            }
            for (name, entry) in file::list(path)? {
                let in_file = entry.clone();
                contents.insert(name, Stored::new(move || in_file.read()), Some(entry));
            }
        }
        Ok(contents)
    }

    /// Plain tensors count as published.
    pub fn of(tensors: impl IntoIterator<Item = (String, impl Into<Stored>)>) -> Self {
        let mut contents = Self::default();
        for (name, values) in tensors {
            contents.insert(name, values.into(), None);
        }
        contents
    }

    /// Other `tensors` of the same source.
    pub fn with_only(&self, tensors: BTreeMap<String, Offer>) -> Self {
        Self { tensors, source: self.source.clone(), stamps: self.stamps.clone() }
    }

    /// Those that are published, and those that were trained beside them.
    pub fn split(&self) -> (Self, Self) {
        let offers = self.tensors.clone().into_iter();
        let (published, trained) = offers.partition(|(_, offer)| offer.values.is_published());
        (self.with_only(published), Self { tensors: trained, ..Self::default() })
    }

    /// These, and `tensors` that were trained beside them. If there are no others, a model may freeze those.
    pub fn with_trained(mut self, tensors: DeferredTensors) -> Self {
        if self.tensors.is_empty() {
            return Self::of(tensors);
        }
        for (name, values) in tensors {
            self.insert(name, Stored::from(values).with_role(Role::Trained), None);
        }
        self
    }

    /// These, with the tensors of `other` in the place of any that have their names.
    pub fn overlaid(mut self, mut other: Self) -> Self {
        self.tensors.append(&mut other.tensors);
        self
    }

    /// Whether the two tensors have the same values, if both are there.
    pub fn are_equal(&self, first: &str, second: &str) -> Result<Option<bool>> {
        let (Some(first), Some(second)) = (self.tensors.get(first), self.tensors.get(second))
        else {
            return Ok(None);
        };
        let hash = |offer: &Offer| self.with_only([(String::new(), offer.clone())].into()).hash();
        if hash(first)? == hash(second)? {
            return Ok(Some(true));
        }
        // The same values may be stored in two types.
        let (first, second) = (first.values.read()?, second.values.read()?);
        let widened = |tensor: &Tensor| tensor.to_dtype(DType::F32).map(|wide| hash_tensor(&wide));
        Ok(Some(first.dtype() != second.dtype() && widened(&first)? == widened(&second)?))
    }

    fn insert(&mut self, name: String, values: Stored, entry: Option<Entry>) {
        self.tensors.insert(name.clone(), Offer { values, name_in_source: name, entry });
    }

    pub fn read(&self, name: &str) -> Result<Option<Tensor>> {
        Ok(self.tensors.get(name).map(|offer| offer.values.read()).transpose()?)
    }

    pub fn read_all(&self) -> Result<Tensors> {
        let read = |(name, offer): (&String, &Offer)| Ok((name.clone(), offer.values.read()?));
        self.tensors.iter().map(read).collect()
    }

    /// The first instance's tensors, on every instance. The others may not have its files. Each is sent when it is read,
    /// so all must read the same ones in the same order, as they do when they build one model.
    pub fn shared_among(&self, instances: &Instances) -> Result<BTreeMap<String, Stored>> {
        let own = self.tensors.iter().map(|(name, offer)| (name.clone(), offer.values.clone()));
        if instances.count() == 1 {
            return Ok(own.collect());
        }
        let own: BTreeMap<_, _> = own.collect();
        let roles = own.iter().map(|(name, values)| (name.clone(), values.role()));
        let roles: BTreeMap<String, Role> = instances.from_first(|| Ok(roles.collect()))?;
        let share = |(name, role): (String, Role)| {
            let (key, own, instances) = (name.clone(), own.get(&name).cloned(), instances.clone());
            let receive = move || {
                let own = own.as_ref().map(Stored::read).transpose()?;
                let sent = instances
                    .tensors_from_first(own.map(|own| (key.clone(), own)).into_iter().collect());
                let missed =
                    || Error::other(format!("rank 0 has asked for another weight than {key}"));
                sent.and_then(|mut sent| sent.remove(&key).ok_or_else(missed))
                    .map_err(candle_core::Error::wrap)
            };
            (name, Stored::new(receive).with_role(role))
        };
        Ok(roles.into_iter().map(share).collect())
    }

    /// What a checkpoint can hold in place of these tensors, if their source lasts.
    pub fn reference(&self) -> Result<Option<FrozenReference>> {
        let Some(source) = self.source.clone().filter(|_| !self.tensors.is_empty()) else {
            return Ok(None);
        };
        let names =
            self.tensors.iter().map(|(name, offer)| (name.clone(), offer.name_in_source.clone()));
        Ok(Some(FrozenReference { source, names: names.collect(), hash: self.hash()? }))
    }

    /// Of the tensors' bytes. A process reads the same tensors of unchanged files only once for it,
    /// although a start asks several times: to know its run, and to find and refer to the frozen weights.
    pub fn hash(&self) -> Result<String> {
        type Selection = (Vec<Stamp>, Vec<String>);
        static KNOWN: Mutex<BTreeMap<Selection, String>> = Mutex::new(BTreeMap::new());

        let offers = self.tensors.values();
        let is_in_files =
            !self.stamps.is_empty() && offers.clone().all(|offer| offer.values.is_published());
        let names = offers.clone().map(|offer| offer.name_in_source.clone());
        let selection = (self.stamps.clone(), names.collect());
        if is_in_files && let Some(hash) = KNOWN.lock().get(&selection) {
            return Ok(hash.clone());
        }
        let mut hash = Xxh3::new();
        for offer in offers {
            match &offer.entry {
                Some(entry) => entry.hash_into(&mut hash)?,
                None => with_bytes(&offer.values.read()?, |bytes| hash.update(bytes))?,
            }
        }
        let hash = format!("{:016x}", hash.digest());
        if is_in_files {
            KNOWN.lock().insert(selection, hash.clone());
        }
        Ok(hash)
    }
}
