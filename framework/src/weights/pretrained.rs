//! Where a trained model's files are.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::export::{CLASS_NAMES_KEY, CONFIG_FILE, HPARAMS_KEY, MODULE_KEY, WEIGHTS_FILE};
use crate::checkpoint::{self, Tensors, file};
use crate::tensors::take_group;
use crate::{Error, Result, ensure_config};

const INDEX_FILE: &str = "model.safetensors.index.json";

/// A trained model: a safetensors file or a checkpoint, a folder in the layout of Hugging Face's hub,
/// or an id such as `owner/name` or `owner/name@revision` on that hub, which takes the `hub` feature.
///
/// The hub's files are fetched as they are asked for, into the cache that Python's tools use.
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
            let is_file = [".safetensors", ".ckpt", ".json"]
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
        let mut all = Tensors::new();
        for path in self.shards()? {
            let (header, mut tensors) = file::read(&path)?;
            all.append(&mut if header.is_some() {
                take_group(&mut tensors, checkpoint::WEIGHTS)
            } else {
                tensors
            });
        }
        Ok(all)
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
        let (_, metadata) = file::read_metadata(&self.shards()?[0])?;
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
        Ok(match file::read_metadata(path)? {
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
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let is_file = matches!(self.place, Place::File);
        let (folder, index) = if is_file
            && self.name.extension().is_some_and(|extension| extension == "json")
        {
            (&Self { name: self.name.with_file_name("."), place: Place::Folder }, self.name.clone())
        } else if is_file {
            return Ok(vec![self.name.clone()]);
        } else if let Some(whole) = self.find(WEIGHTS_FILE)? {
            return Ok(vec![whole]);
        } else {
            let missing = || {
                Error::checkpoint(
                    &self.name,
                    format!(
                        "it has neither {WEIGHTS_FILE} nor {INDEX_FILE}; other formats are not read"
                    ),
                )
            };
            (self, self.find(INDEX_FILE)?.ok_or_else(missing)?)
        };
        let names: BTreeSet<_> = read_json::<Index>(&index)?.weight_map.into_values().collect();
        if names.is_empty() {
            return Err(Error::checkpoint(&index, "it lists no tensors"));
        }
        names.iter().map(|name| folder.file(name)).collect()
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&crate::files::read_text(path)?)
        .map_err(|error| Error::checkpoint(path, error))
}
