//! Where a trained model's files are.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::contents::{Contents, Offer};
use super::export::{CLASS_NAMES_KEY, CONFIG_FILE, HPARAMS_KEY, MODULE_KEY, WEIGHTS_FILE};
use super::{peft, pickle};
use crate::checkpoint::{self, Checkpoint, FrozenReference, Header, Tensors, file};
use crate::nn::Stored;
use crate::nn::lora::Adapters;
use crate::tensors::take_group;
use crate::{Error, Result, ensure_config};

const INDEX_FILE: &str = "model.safetensors.index.json";
const PICKLE_FILE: &str = "pytorch_model.bin";
const PICKLE_INDEX_FILE: &str = "pytorch_model.bin.index.json";

/// A trained model: a file of safetensors or of PyTorch, a checkpoint, a folder in the layout of Hugging Face's hub,
/// or an id such as `owner/name` or `owner/name@revision` on that hub, which takes the `hub` feature.
///
/// A PEFT adapter stands for its base model with that adapter. The hub's files are fetched as they are asked for, into the cache that Python's tools use.
#[derive(Clone, Debug)]
pub struct Pretrained {
    name: PathBuf,
    place: Place,
}

#[derive(Clone, Debug)]
enum Place {
    File,
    Folder,
    #[cfg(feature = "hub")]
    Hub(super::hub::Repository),
}

struct Adapter {
    config: peft::Config,
    base: Pretrained,
}

/// A mistyped path should not become a request. So the owner may not be a folder here, and a name
/// without one, as the first models have, may not have an extension.
fn as_hub_id(name: &Path) -> Option<(&str, &str)> {
    let text = name.to_str()?;
    let (id, revision) = text.split_once('@').unwrap_or((text, "main"));
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_id = match id.split_once('/') {
        Some((owner, model)) => {
            let is_file = [".safetensors", ".ckpt", ".json", ".bin", ".pth"]
                .iter()
                .any(|extension| model.ends_with(extension));
            is_word(owner) && is_word(model) && !is_file && !Path::new(owner).is_dir()
        }
        None => is_word(id) && !id.contains('.'),
    };
    (is_id && revision.split('/').all(is_word)).then_some((id, revision))
}

impl Pretrained {
    /// Decides what `name` is; what exists on this machine comes first.
    pub fn open(name: impl AsRef<Path>) -> Result<Self> {
        let name = name.as_ref();
        let place = match (name.metadata(), as_hub_id(name)) {
            (Ok(found), _) if found.is_dir() => Place::Folder,
            (Ok(_), _) => Place::File,
            #[cfg(feature = "hub")]
            (Err(_), Some((id, revision))) => Place::Hub(super::hub::Repository::new(id, revision)),
            #[cfg(not(feature = "hub"))]
            (Err(_), Some(_)) => {
                return Err(Error::Config(format!(
                    "there is no {name:?} here; to fetch it from the hub, build candle-lightning with its `hub` feature"
                )));
            }
            (Err(error), None) => {
                return Err(Error::checkpoint(
                    name,
                    format!(
                        "{error}; give a file, a folder, or a hub id: owner/name, with no folder here called as the owner is"
                    ),
                ));
            }
        };
        Ok(Self { name: name.to_owned(), place })
    }

    /// The path of one of the model's files, such as `tokenizer.json`, if it has that one.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.find_own(name)? {
            return Ok(Some(path));
        }
        match self.adapter()? {
            Some(adapter) => adapter.base.find_own(name),
            None => Ok(None),
        }
    }

    fn find_own(&self, name: &str) -> Result<Option<PathBuf>> {
        ensure_config!(
            Path::new(name).file_name().is_some_and(|whole| whole == name),
            "{name:?} is not the name of a file in {:?}",
            self.name
        );
        match &self.place {
            Place::File => Ok(None),
            Place::Folder => Ok(Some(self.name.join(name)).filter(|path| path.is_file())),
            #[cfg(feature = "hub")]
            Place::Hub(repository) => repository.fetch(name),
        }
    }

    /// [`Self::find`] for a file that must be there.
    pub fn file(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?.ok_or_else(|| Error::checkpoint(&self.name, format!("it has no {name}")))
    }

    /// The content of a JSON file, such as `config.json`.
    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        read_json(&self.file(name)?)
    }

    /// The weights, as they are stored.
    pub fn tensors(&self) -> Result<Tensors> {
        self.contents()?.read_all()
    }

    /// The names of the weights.
    pub fn names(&self) -> Result<Vec<String>> {
        Ok(self.contents()?.tensors.into_keys().collect())
    }

    /// Whether there are weights, and not only a configuration.
    pub fn has_weights(&self) -> Result<bool> {
        Ok(!self.find_shards()?.is_empty())
    }

    /// The settings of the adapters, if this is a PEFT adapter.
    pub fn adapters(&self) -> Result<Option<Adapters>> {
        let Some(Adapter { config, .. }) = self.adapter()? else { return Ok(None) };
        Ok(Some(config.adapters(&config.import(self.own_contents()?.read_all()?)?)))
    }

    fn adapter(&self) -> Result<Option<Adapter>> {
        if self.find_own(CONFIG_FILE)?.is_some() {
            return Ok(None);
        }
        let Some(path) = self.find_own(peft::CONFIG_FILE)? else { return Ok(None) };
        let config: peft::Config = read_json(&path)?;
        let base = Self::open(config.base().map_err(|why| self.error(why))?)
            .map_err(|error| self.error(format!("its base model is not there: {error}")))?;
        Ok(Some(Adapter { config, base }))
    }

    pub(crate) fn contents(&self) -> Result<Contents> {
        let own = self.own_contents()?;
        let is_adapter = self.shards()?[0].file_stem().is_some_and(|stem| stem == "adapter_model");
        let adapter = if is_adapter { self.adapter()? } else { None };
        let Some(Adapter { config, base }) = adapter else { return Ok(own) };
        Ok(base.own_contents()?.with_trained(config.import(own.read_all()?)?))
    }

    fn own_contents(&self) -> Result<Contents> {
        let shards = self.shards()?;
        let mut tensors = BTreeMap::<String, Stored>::new();
        for path in &shards {
            if pickle::is_pickle(path)? {
                tensors.append(&mut pickle::list(path)?);
            } else if file::read_metadata(path)?.0.is_none() {
                tensors.append(&mut file::list(path)?);
            } else {
                let mut saved = Checkpoint::read(path)?;
                let frozen = frozen_weights(&mut saved)?;
                return Ok(frozen.with_trained(take_group(&mut saved.tensors, checkpoint::WEIGHTS)));
            }
        }
        Ok(Contents { source: Some(self.lasting_name(&shards[0])), ..Contents::published(tensors) })
    }

    /// A branch of the hub moves on, so this names the commit of which `shard` is a file.
    fn lasting_name(&self, shard: &Path) -> PathBuf {
        let is_local = matches!(self.place, Place::File | Place::Folder);
        let commit = shard.parent().and_then(Path::file_name);
        match (as_hub_id(&self.name), commit) {
            (Some((id, _)), Some(commit)) if !is_local => {
                format!("{id}@{}", commit.display()).into()
            }
            _ => self.name.clone(),
        }
    }

    /// What is wrong with these weights, as an error that names them.
    pub(crate) fn error(&self, reason: String) -> Error {
        Error::checkpoint(&self.name, reason)
    }

    /// The classes that an export has recorded.
    pub fn class_names(&self) -> Result<Option<Vec<String>>> {
        self.recorded(CLASS_NAMES_KEY)
    }

    /// What an export has [recorded](super::Export::record) under `key`, if that is a `T`.
    pub fn recorded<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let (_, metadata) = read_metadata(&self.shards()?[0])?;
        Ok(metadata.get(key).and_then(|text| serde_json::from_str(text).ok()))
    }

    /// The files that make up the model called `name`, if it is on this machine.
    pub(crate) fn local_files(name: &Path) -> Vec<PathBuf> {
        let Some(Ok(model)) = name.exists().then(|| Self::open(name)) else { return Vec::new() };
        let companions = [CONFIG_FILE, INDEX_FILE, "tokenizer.json", "tokenizer_config.json"];
        let companions = companions.into_iter().filter_map(|name| model.find(name).ok()?);
        companions.chain(model.shards().unwrap_or_default()).chain([name.to_owned()]).collect()
    }

    pub(crate) fn hparams_of(&self, module: &str) -> Result<Option<Value>> {
        let path = &self.shards()?[0];
        Ok(match read_metadata(path)? {
            (Some(header), _) => {
                (header.recipe["module"] == module).then(|| header.config["model"].clone())
            }
            (None, metadata) => {
                let hparams = metadata
                    .get(HPARAMS_KEY)
                    .filter(|_| metadata.get(MODULE_KEY).is_some_and(|saved| saved == module));
                let damaged = |error| {
                    Error::checkpoint(path, format!("its hyperparameters are damaged: {error}"))
                };
                hparams.map(|text| serde_json::from_str(text)).transpose().map_err(damaged)?
            }
        })
    }

    /// At least one.
    fn shards(&self) -> Result<Vec<PathBuf>> {
        let shards = self.find_shards()?;
        if shards.is_empty() {
            return Err(self.error(format!(
                "it has neither {WEIGHTS_FILE} nor {INDEX_FILE} nor {PICKLE_FILE}; other formats are not read"
            )));
        }
        Ok(shards)
    }

    fn find_shards(&self) -> Result<Vec<PathBuf>> {
        let is_index = |path: &Path| path.extension().is_some_and(|extension| extension == "json");
        if matches!(self.place, Place::File) {
            let folder = Self { name: self.name.with_file_name("."), place: Place::Folder };
            return match is_index(&self.name) {
                true => folder.shards_in(&self.name),
                false => Ok(vec![self.name.clone()]),
            };
        }
        let models = [WEIGHTS_FILE, INDEX_FILE, PICKLE_FILE, PICKLE_INDEX_FILE];
        for name in models.into_iter().chain([peft::WEIGHTS_FILE, peft::PICKLE_FILE]) {
            if let Some(path) = self.find_own(name)? {
                return if is_index(&path) { self.shards_in(&path) } else { Ok(vec![path]) };
            }
        }
        Ok(Vec::new())
    }

    fn shards_in(&self, index: &Path) -> Result<Vec<PathBuf>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let names: BTreeSet<_> = read_json::<Index>(index)?.weight_map.into_values().collect();
        if names.is_empty() {
            return Err(Error::checkpoint(index, "it lists no tensors"));
        }
        names.iter().map(|name| self.file(name)).collect()
    }
}

/// The constants of the model in a checkpoint: taken out of it, or found where it says they are.
pub(crate) fn frozen_weights(saved: &mut Checkpoint) -> Result<Contents> {
    let Some(reference) = &saved.header.frozen else {
        return Ok(Contents::published(take_group(&mut saved.tensors, checkpoint::FROZEN)));
    };
    find_frozen(reference).map_err(|problem| {
        let source = &reference.source;
        let reason = format!(
            "its frozen weights are those of {source:?}, which {problem}; put the original back there"
        );
        Error::checkpoint(&saved.path, reason)
    })
}

fn find_frozen(reference: &FrozenReference) -> Result<Contents, String> {
    let gone = |error: Error| format!("is gone or unreadable ({error})");
    let all = Pretrained::open(&reference.source).and_then(|source| source.own_contents());
    let all = all.map_err(gone)?;
    let mut frozen = Contents { source: Some(reference.source.clone()), ..Contents::default() };
    for (name, in_source) in &reference.names {
        let offer: &Offer =
            all.tensors.get(in_source).ok_or(format!("has changed, and lacks {in_source}"))?;
        frozen.tensors.insert(name.clone(), offer.clone());
    }
    match frozen.reference().map_err(gone)? {
        Some(found) if found.hash == reference.hash => Ok(frozen),
        _ => Err("has changed since the checkpoint was saved".into()),
    }
}

fn read_metadata(path: &Path) -> Result<(Option<Header>, file::Texts)> {
    if pickle::is_pickle(path)? { Ok(Default::default()) } else { file::read_metadata(path) }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&crate::files::read_text(path)?)
        .map_err(|error| Error::checkpoint(path, error))
}
