//! Where a trained model's files are.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::contents::Contents;
use super::layout::{
    BASE_KEY, CLASS_NAMES_KEY, CONFIG_FILE, HPARAMS_KEY, INDEX_FILE, MODULE_KEY, WEIGHTS_FILE,
    WEIGHTS_FILES,
};
use super::{peft, pickle, search};
use crate::checkpoint::{self, Archive, FrozenReference, Header, Tensors, file};
use crate::files::Bundle;
use crate::json::abridged;
use crate::nn::lora::Adapters;
use crate::tensors::take_group;
use crate::{Error, Result, ensure_config};

/// The extensions of files of weights, in formats that are read or not.
const WEIGHTS_EXTENSIONS: [&str; 10] =
    ["safetensors", "bin", "pth", "pt", "ckpt", "gguf", "h5", "msgpack", "onnx", "npz"];

/// A trained model: a file of safetensors or of PyTorch, a checkpoint, a folder in the layout of Hugging Face's hub,
/// or an id such as `owner/name` or `owner/name@revision` on that hub, which takes the `hub` feature.
///
/// A PEFT adapter stands for its base model with that adapter. The hub's files are fetched as they are asked for, into the cache that Python's tools use.
#[derive(Clone, Debug)]
pub struct Pretrained {
    name: PathBuf,
    place: Place,
    /// Whether it stands for the whole model in its place, without any adapter beside that.
    is_base: bool,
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

/// A model's tensors, of which the later parts take the places of the earlier.
#[derive(Default)]
pub(super) struct Parts {
    pub base: Contents,
    /// What an adapter has of its base's tensors, such as a resized embedding.
    pub replaced: Contents,
    /// What an adapter has trained.
    pub trained: Contents,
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
        Ok(Self { name: name.to_owned(), place, is_base: false })
    }

    fn into_base(self) -> Self {
        Self { is_base: true, ..self }
    }

    /// Gets ready to [find](Self::find) all of these files. The hub is asked for them at once.
    pub fn prefetch(&self, names: &[&str]) -> Result<()> {
        if self.is_local() {
            return Ok(());
        }
        std::thread::scope(|scope| {
            let askers =
                Vec::from_iter(names.iter().map(|name| scope.spawn(|| self.find_own(name))));
            let mut answers = askers.into_iter().map(|asker| asker.join());
            answers.try_for_each(|answer| {
                answer.unwrap_or_else(|panic| resume_unwind(panic)).map(drop)
            })
        })
    }

    /// The path of one of the model's files, such as `tokenizer.json` or `1_Pooling/config.json`, if it has that one.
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
        let is_name = |part: &str| Path::new(part).file_name().is_some_and(|whole| whole == part);
        ensure_config!(
            name.split('/').all(is_name),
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

    /// Whether there are weights, and not only a configuration. Weights under a name that is not read
    /// are an error.
    pub fn has_weights(&self) -> Result<bool> {
        if self.find_shards()?.is_empty() && self.other_weights().is_empty() {
            return Ok(false);
        }
        self.shards().map(|_| true)
    }

    /// The files of a folder that seem to be weights, whatever they are called.
    fn other_weights(&self) -> Vec<String> {
        let paths =
            std::fs::read_dir(&self.name).into_iter().flatten().flatten().map(|entry| entry.path());
        let are_weights = |path: &PathBuf| {
            let extension = path.extension().unwrap_or_default();
            WEIGHTS_EXTENSIONS.iter().any(|known| extension == *known)
        };
        let names = paths
            .filter(are_weights)
            .filter_map(|path| Some(path.file_name()?.display().to_string()));
        names.collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The settings of the adapters, if this is a PEFT adapter.
    pub fn adapters(&self) -> Result<Option<Adapters>> {
        let Some(Adapter { config, .. }) = self.adapter()? else { return Ok(None) };
        Ok(Some(config.adapters(&self.own_contents()?.tensors.into_keys().collect::<Vec<_>>())))
    }

    /// The configuration of its adapter, if it has one. Beside a whole model, that file alone is a leftover.
    fn adapter_config(&self) -> Result<Option<PathBuf>> {
        if self.is_base {
            return Ok(None);
        }
        let Some(path) = self.find_own(peft::CONFIG_FILE)? else { return Ok(None) };
        let is_leftover =
            self.first_of(&peft::WEIGHTS_FILES)?.is_none() && self.find_own(CONFIG_FILE)?.is_some();
        Ok((!is_leftover).then_some(path))
    }

    fn first_of(&self, names: &[&str]) -> Result<Option<PathBuf>> {
        names.iter().find_map(|name| self.find_own(name).transpose()).transpose()
    }

    fn adapter(&self) -> Result<Option<Adapter>> {
        let Some(path) = self.adapter_config()? else { return Ok(None) };
        let config: peft::Config = read_json(&path)?;
        config.check().map_err(|why| self.error(why))?;
        // As in `transformers`, a whole model beside it is its base, whichever it names.
        if self.find_own(CONFIG_FILE)?.is_some() && self.first_of(&WEIGHTS_FILES)?.is_some() {
            return Ok(Some(Adapter { config, base: self.clone().into_base() }));
        }
        let base = self.locate_base(config.base().map_err(|why| self.error(why))?)?;
        let base = Self::open(base).map(Self::into_base).map_err(|error| {
            self.error(format!(
                "the base model that its {} names is not there: {error}",
                peft::CONFIG_FILE
            ))
        })?;
        Ok(Some(Adapter { config, base }))
    }

    /// Where the base is that an adapter's configuration has `named`. An export knows it by its hash,
    /// unless someone has since named another.
    fn locate_base(&self, named: PathBuf) -> Result<PathBuf> {
        let Some(weights) = self.find_own(peft::WEIGHTS_FILE)? else { return Ok(named) };
        let reference = recorded_in::<FrozenReference>(&weights, BASE_KEY)?;
        let Some(reference) = reference.filter(|reference| reference.source == named) else {
            return Ok(named);
        };
        let found = search::find(&reference, &self.name, |place| {
            Self::open(place)?.into_base().plain_contents()
        })
        .map_err(|problem| self.error(format!("its base model is {problem}")))?;
        Ok(found.source.unwrap_or(named))
    }

    pub(crate) fn contents(&self) -> Result<Contents> {
        let Parts { base, replaced, trained } = self.parts()?;
        Ok(base.overlaid(replaced).overlaid(trained))
    }

    pub(super) fn parts(&self) -> Result<Parts> {
        let own = self.own_contents()?;
        let Some(Adapter { config, base }) = self.adapter()? else {
            return Ok(Parts { base: own, ..Parts::default() });
        };
        let peft::Imported { replaced, trained } = config.import(own.read_all()?)?;
        Ok(Parts {
            base: base.own_contents()?,
            replaced: Contents::of(replaced),
            trained: Contents::of(trained),
        })
    }

    fn own_contents(&self) -> Result<Contents> {
        let path = &self.shards()?[0];
        if read_metadata(path)?.0.is_none() {
            return self.plain_contents();
        }
        let mut saved = Archive::open(path)?;
        let frozen = frozen_weights(&mut saved)?;
        Ok(frozen.with_trained(take_group(&mut saved.tensors, checkpoint::WEIGHTS)))
    }

    /// The tensors of its files, under the names that they have there.
    fn plain_contents(&self) -> Result<Contents> {
        let shards = self.shards()?;
        Contents::of_files(self.lasting_name(&shards[0]), &shards)
    }

    /// The header and the checksum, if this is a checkpoint.
    pub(super) fn as_checkpoint(&self) -> Result<Option<(Header, String)>> {
        let (header, mut metadata) = read_metadata(&self.shards()?[0])?;
        Ok(header.zip(metadata.remove(file::CHECKSUM_KEY)))
    }

    pub(super) fn is_local(&self) -> bool {
        matches!(self.place, Place::File | Place::Folder)
    }

    /// A branch of the hub moves on, so this names the commit of which `shard` is a file.
    fn lasting_name(&self, shard: &Path) -> PathBuf {
        let commit = shard.parent().and_then(Path::file_name);
        match (as_hub_id(&self.name), commit) {
            (Some((id, _)), Some(commit)) if !self.is_local() => {
                format!("{id}@{}", commit.display()).into()
            }
            _ => self.name.clone(),
        }
    }

    /// What is wrong with these weights, as an error that names them.
    pub(crate) fn error(&self, reason: String) -> Error {
        Error::checkpoint(&self.name, reason)
    }

    /// The classes that an export or a checkpoint has recorded.
    pub fn class_names(&self) -> Result<Option<Vec<String>>> {
        match self.as_checkpoint()? {
            Some((header, _)) => Ok(classes_of(&header)),
            None => self.recorded(CLASS_NAMES_KEY),
        }
    }

    /// What the configuration of a model of `transformers` calls its outputs.
    pub(crate) fn published_labels(&self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Head {
            id2label: BTreeMap<usize, String>,
        }
        // The file may be another library's.
        let head = self.find(CONFIG_FILE)?.and_then(|path| read_json::<Head>(&path).ok());
        Ok(head.map(|head| head.id2label.into_values().collect()).unwrap_or_default())
    }

    /// What an export has [recorded](super::Export::record) under `key`, if that is a `T`.
    pub fn recorded<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        recorded_in(&self.shards()?[0], key)
    }

    /// The files that make up the model called `name`, if it is on this machine.
    pub(crate) fn local_files(name: &Path) -> Vec<PathBuf> {
        let Some(Ok(model)) = name.exists().then(|| Self::open(name)) else { return Vec::new() };
        let companions = [CONFIG_FILE, INDEX_FILE, "tokenizer.json", "tokenizer_config.json"];
        let companions = companions.into_iter().filter_map(|name| model.find(name).ok()?);
        let shards = [model.shards(), model.clone().into_base().shards()];
        companions.chain(shards.into_iter().flatten().flatten()).chain([name.to_owned()]).collect()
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
        if !shards.is_empty() {
            return Ok(shards);
        }
        let others = self.other_weights();
        let remedy = if others.is_empty() {
            "other formats are not read".into()
        } else {
            let others = abridged(&others, ", ");
            format!(
                "no other name is read. If this model's tensors are in {others}, rename that or give it as `weights`"
            )
        };
        let names = match self.adapter_config()? {
            Some(_) => peft::WEIGHTS_FILES.join(", "),
            None => WEIGHTS_FILES.join(", "),
        };
        Err(self.error(format!("it has none of {names}; {remedy}")))
    }

    fn find_shards(&self) -> Result<Vec<PathBuf>> {
        let is_index = |path: &Path| path.extension().is_some_and(|extension| extension == "json");
        if matches!(self.place, Place::File) {
            let folder =
                Self { name: self.name.with_file_name("."), place: Place::Folder, is_base: true };
            return match is_index(&self.name) {
                true => folder.shards_in(&self.name),
                false => Ok(vec![self.name.clone()]),
            };
        }
        for keystone in [WEIGHTS_FILE, peft::WEIGHTS_FILE] {
            if let Some(rest) = (Bundle { folder: &self.name, keystone }).unfinished() {
                return Err(self.error(format!(
                    "an export into it was stopped; export again, or move the files of {rest:?} into it"
                )));
            }
        }
        let whole = self.first_of(&WEIGHTS_FILES)?;
        let is_adapter = self.adapter_config()?.is_some();
        match if is_adapter { self.first_of(&peft::WEIGHTS_FILES)? } else { whole } {
            Some(index) if is_index(&index) => self.shards_in(&index),
            weights => Ok(Vec::from_iter(weights)),
        }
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
pub(crate) fn frozen_weights(saved: &mut Archive) -> Result<Contents> {
    let Some(reference) = &saved.header.frozen else {
        return Ok(Contents::of(take_group(&mut saved.tensors, checkpoint::FROZEN)));
    };
    find_frozen(reference, &saved.path)
}

pub(super) fn find_frozen(reference: &FrozenReference, checkpoint: &Path) -> Result<Contents> {
    let open = |place: &Path| {
        let model = Pretrained::open(place)?;
        model.adapter()?.map_or(model, |adapter| adapter.base).plain_contents()
    };
    search::find(reference, checkpoint, open).map_err(|problem| {
        Error::checkpoint(checkpoint, format!("its frozen weights are those of {problem}"))
    })
}

/// The classes of the module that saved a checkpoint, if it recorded any.
pub(crate) fn classes_of(saved: &Header) -> Option<Vec<String>> {
    Vec::deserialize(&saved.recipe["weights classes"]).ok().filter(|names| !names.is_empty())
}

fn recorded_in<T: DeserializeOwned>(path: &Path, key: &str) -> Result<Option<T>> {
    let (_, metadata) = read_metadata(path)?;
    Ok(metadata.get(key).and_then(|text| serde_json::from_str(text).ok()))
}

fn read_metadata(path: &Path) -> Result<(Option<Header>, file::Texts)> {
    if pickle::is_pickle(path)? { Ok(Default::default()) } else { file::read_metadata(path) }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&crate::files::read_text(path)?)
        .map_err(|error| Error::checkpoint(path, error))
}
