//! The tensors that a source of weights offers, before they are read.

use std::collections::BTreeMap;
use std::path::PathBuf;

use candle_core::Tensor;
use safetensors::View;
use xxhash_rust::xxh3::Xxh3;

use crate::Result;
use crate::checkpoint::FrozenReference;
use crate::distributed::Instances;
use crate::nn::Stored;
use crate::tensors::Tensors;

/// Tensors by name, which are read one by one, so that no model is in memory twice.
#[derive(Clone, Debug, Default)]
pub(crate) struct Contents {
    pub tensors: BTreeMap<String, Offer>,
    /// Where the published ones can be found again. `None` for a checkpoint, which its run may remove.
    pub source: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub(crate) struct Offer {
    pub values: Stored,
    pub name_in_source: String,
}

impl Contents {
    pub fn published(tensors: impl IntoIterator<Item = (String, impl Into<Stored>)>) -> Self {
        let mut contents = Self::default();
        for (name, values) in tensors {
            contents.insert(name, values.into());
        }
        contents
    }

    /// These, and `tensors` that were trained beside them. If there are no others, a model may freeze those.
    pub fn with_trained(mut self, tensors: Tensors) -> Self {
        if self.tensors.is_empty() {
            return Self::published(tensors);
        }
        for (name, values) in tensors {
            self.insert(name, Stored::from(values).trained());
        }
        self
    }

    fn insert(&mut self, name: String, values: Stored) {
        self.tensors.insert(name.clone(), Offer { values, name_in_source: name });
    }

    pub fn read(&self, name: &str) -> Result<Option<Tensor>> {
        Ok(self.tensors.get(name).map(|offer| offer.values.read()).transpose()?)
    }

    pub fn read_all(&self) -> Result<Tensors> {
        let read = |(name, offer): (&String, &Offer)| Ok((name.clone(), offer.values.read()?));
        self.tensors.iter().map(read).collect()
    }

    /// The first instance's tensors, on every instance. The others may not have its files.
    pub fn shared_among(&self, instances: &Instances) -> Result<BTreeMap<String, Stored>> {
        let own = self.tensors.iter().map(|(name, offer)| (name.clone(), offer.values.clone()));
        if instances.count() == 1 {
            return Ok(own.collect());
        }
        let trained = own.filter(|(_, values)| !values.is_published()).map(|(name, _)| name);
        let trained: Vec<String> = instances.from_first(|| Ok(trained.collect()))?;
        let mut shared = BTreeMap::new();
        for (name, values) in instances.tensors_from_first(self.read_all()?)? {
            let values = Stored::from(values);
            let values = if trained.contains(&name) { values.trained() } else { values };
            shared.insert(name, values);
        }
        Ok(shared)
    }

    /// What a checkpoint can hold in place of these tensors, if their source lasts.
    pub fn reference(&self) -> Result<Option<FrozenReference>> {
        let Some(source) = self.source.clone().filter(|_| !self.tensors.is_empty()) else {
            return Ok(None);
        };
        let mut hash = Xxh3::new();
        let mut names = BTreeMap::new();
        for (name, offer) in &self.tensors {
            hash.update(&offer.values.read()?.data());
            names.insert(name.clone(), offer.name_in_source.clone());
        }
        Ok(Some(FrozenReference { source, names, hash: format!("{:016x}", hash.digest()) }))
    }
}
