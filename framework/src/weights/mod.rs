//! Weights that come from elsewhere, and weights that go elsewhere.
//!
//! ```
//! use candle_lightning::weights::Weights;
//!
//! // What a module's `pretrained` returns: a backbone under a new name, and a new head.
//! let weights = Weights::new("timm/resnet18.a1_in1k").rename("", "backbone.").unused(["backbone.fc"]).fresh(["head"]);
//! ```

mod contents;
mod export;
#[cfg(feature = "hub")]
mod hub;
mod layout;
mod peft;
mod pickle;
mod pretrained;
mod replacing;
mod search;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use candle_core::Tensor;
pub(crate) use contents::Contents;
pub use export::Export;
pub(crate) use export::format_for;
use pretrained::Parts;
pub use pretrained::Pretrained;
pub(crate) use pretrained::{classes_of, frozen_weights};
pub(crate) use search::Places;
use serde::{Deserialize, Serialize};

use crate::optim::matches_name;
use crate::tensors::{Tensors, hash_tensor};
use crate::{Result, ensure_config};

/// The weights to start from, and how their names become the model's. All names must then match,
/// but for those declared [fresh](Self::fresh) or [unused](Self::unused).
#[derive(Clone, Debug)]
#[must_use]
pub struct Weights {
    source: PathBuf,
    renames: Vec<(String, String)>,
    suffix_renames: Vec<(String, String)>,
    ties: Vec<[String; 2]>,
    fresh: Vec<String>,
    unused: Vec<String>,
}

/// What some weights are, and where they were found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Provenance {
    pub hash: String,
    pub source: PathBuf,
    pub is_local: bool,
    /// Where the published ones are, which for an adapter or a checkpoint is another place.
    pub base: Option<PathBuf>,
}

impl Weights {
    /// Those of a [`Pretrained`]: a file, a folder or a hub id.
    pub fn new(source: impl Into<PathBuf>) -> Self {
        Self {
            source: source.into(),
            renames: Vec::new(),
            suffix_renames: Vec::new(),
            ties: Vec::new(),
            fresh: Vec::new(),
            unused: Vec::new(),
        }
    }

    /// Replaces this `prefix` of names. The first rule that fits a name is the one applied to it.
    pub fn rename(mut self, prefix: impl Into<String>, replacement: impl Into<String>) -> Self {
        self.renames.push((prefix.into(), replacement.into()));
        self
    }

    /// [`Self::rename`] for the ends of names, such as the `gamma` of old norms. It applies after that.
    pub fn rename_suffix(
        mut self,
        suffix: impl Into<String>,
        replacement: impl Into<String>,
    ) -> Self {
        self.suffix_renames.push((suffix.into(), replacement.into()));
        self
    }

    /// If the source has only one of these two tensors, after renaming, that is the other too. A layer that an adapter
    /// has trained in full is no longer tied.
    pub fn tied(mut self, first: impl Into<String>, second: impl Into<String>) -> Self {
        self.ties.push([first.into(), second.into()]);
        self
    }

    /// The [layers](crate::optim::ParamGroup::named) that keep their initial values, such as a new head.
    pub fn fresh(mut self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.fresh.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// The layers of the source, after renaming, that the model does not have.
    pub fn unused(mut self, patterns: impl IntoIterator<Item: Into<String>>) -> Self {
        self.unused.extend(patterns.into_iter().map(Into::into));
        self
    }

    /// The tensor that the model would get under this `name`, as it is stored.
    pub fn tensor(&self, name: &str) -> Result<Option<Tensor>> {
        self.contents()?.read(name)
    }

    /// [`Self::tensor`] for all names that are `wanted`.
    pub fn tensors(&self, wanted: impl Fn(&str) -> bool) -> Result<Tensors> {
        let mut contents = self.contents()?;
        contents.tensors.retain(|name, _| wanted(name));
        contents.read_all()
    }

    /// Whether the published model has both of these tensors, after renaming, and they differ.
    pub fn differ(&self, first: &str, second: &str) -> Result<bool> {
        let base = self.rename_all(Pretrained::open(&self.source)?.parts()?.base)?;
        Ok(base.are_equal(first, second)? == Some(false))
    }

    /// Those at `source`, which are given in place of a module's `own`. An adapter stands for its base
    /// model too, so there the module's rules for names still apply.
    pub(crate) fn in_place_of(
        source: &Path,
        own: impl FnOnce() -> Result<Option<Self>>,
    ) -> Result<Self> {
        let own = if source.join(peft::CONFIG_FILE).is_file() { own()? } else { None };
        Ok(match own {
            Some(own) => Self { source: source.into(), fresh: Vec::new(), ..own },
            None => Self::new(source),
        })
    }

    pub(crate) fn source(&self) -> &Path {
        &self.source
    }

    pub(crate) fn fresh_layers(&self) -> &[String] {
        &self.fresh
    }

    /// The tensors that the model is to take, under its names.
    pub(crate) fn contents(&self) -> Result<Contents> {
        Ok(self.without_left_out(self.all_contents()?))
    }

    /// [`Self::contents`], with those that it is not to take.
    fn all_contents(&self) -> Result<Contents> {
        let Parts { base, replaced, trained } = Pretrained::open(&self.source)?.parts()?;
        let tied = |part| self.rename_all(part).map(|part| self.tie_all(part));
        Ok(tied(base)?.overlaid(tied(replaced)?).overlaid(self.rename_all(trained)?))
    }

    /// A hash of the source's tensors, wherever they are.
    pub fn hash(&self) -> Result<String> {
        Ok(self.provenance()?.hash)
    }

    pub(crate) fn provenance(&self) -> Result<Provenance> {
        let model = Pretrained::open(&self.source)?;
        let (hash, base) = match model.as_checkpoint()? {
            Some((header, checksum)) => {
                let find = |reference| pretrained::find_frozen(reference, &self.source);
                (
                    checksum,
                    header.frozen.as_ref().map(find).transpose()?.and_then(|frozen| frozen.source),
                )
            }
            None => {
                let (published, trained) = self.contents()?.split();
                let mut hash = published.hash()?;
                if !trained.tensors.is_empty() {
                    hash = format!("{hash}+{}", trained.hash()?);
                }
                (hash, published.source)
            }
        };
        Ok(Provenance { hash, source: self.source.clone(), is_local: model.is_local(), base })
    }

    /// [`Self::contents`] for tensors that are `offered` in place of the source's.
    pub(crate) fn select(&self, offered: Contents) -> Result<Contents> {
        Ok(self.without_left_out(self.rename_all(offered)?))
    }

    fn is_left_out(&self, name: &str) -> bool {
        matches_name(&self.fresh, name) || matches_name(&self.unused, name)
    }

    fn without_left_out(&self, mut contents: Contents) -> Contents {
        contents.tensors.retain(|name, _| !self.is_left_out(name));
        contents
    }

    fn tie_all(&self, mut contents: Contents) -> Contents {
        for names in &self.ties {
            let Some(offer) = names.iter().find_map(|name| contents.tensors.get(name).cloned())
            else {
                continue;
            };
            for name in names {
                contents.tensors.entry(name.clone()).or_insert(offer.clone());
            }
        }
        contents
    }

    /// What an export of the model has only because the published one had it, under the model's names.
    pub(crate) fn carried_names(&self) -> Result<Vec<String>> {
        let names = Pretrained::open(&self.source)?.recorded::<Vec<String>>(layout::CARRIED_KEY)?;
        Ok(names.into_iter().flatten().map(|name| self.renamed(name)).collect())
    }

    /// The tensors that the model does not have. A copy of one that it has is tied to that, and left out.
    fn read_unused(&self) -> Result<Tensors> {
        let carried = self.carried_names()?;
        if self.unused.is_empty() && carried.is_empty() {
            return Ok(Tensors::new());
        }
        let is_unused = |name: &String| matches_name(&self.unused, name) || carried.contains(name);
        let mut used = self.all_contents()?;
        let unused = used.tensors.extract_if(.., |name, _| is_unused(name)).collect();
        let mut unused = used.with_only(unused).read_all()?;
        let hashes = used.tensors.values().map(|offer| Ok(hash_tensor(&offer.values.read()?)));
        if unused.values().any(|tensor| tensor.rank() >= 2) {
            let hashes = hashes.collect::<Result<HashSet<_>>>()?;
            unused.retain(|_, tensor| tensor.rank() < 2 || !hashes.contains(&hash_tensor(tensor)));
        }
        Ok(unused)
    }

    fn renamed(&self, name: String) -> String {
        let rename = |(prefix, replacement): &(String, String)| {
            Some(format!("{replacement}{}", name.strip_prefix(prefix)?))
        };
        let name = self.renames.iter().find_map(rename).unwrap_or(name);
        let rename_suffix = |(suffix, replacement): &(String, String)| {
            Some(format!("{}{replacement}", name.strip_suffix(suffix)?))
        };
        self.suffix_renames.iter().find_map(rename_suffix).unwrap_or(name)
    }

    fn rename_all(&self, offered: Contents) -> Result<Contents> {
        let mut renamed = offered.with_only(BTreeMap::new());
        for (name, offer) in offered.tensors {
            let name = self.renamed(name);
            ensure_config!(
                self.is_left_out(&name) || !renamed.tensors.contains_key(&name),
                "after renaming, two tensors of {:?} are called {name:?}",
                self.source
            );
            renamed.tensors.insert(name, offer);
        }
        Ok(renamed)
    }
}
