//! The files that give a model's weights their meaning, which a run keeps as its own.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use candle_lightning::cli::{Command, Invocation};
use candle_lightning::data::Seen;
use candle_lightning::weights::{Export, Pretrained};
use candle_lightning::{Error, Result, ensure_config, files};
use serde_json::{Value, json};
use tokenizers::Tokenizer;
use xxhash_rust::xxh3::Xxh3;

use super::template::source as templates;
use super::tokenizer::{add_markers, files_with_markers};
use super::{Formatter, tokenizer_of};
use crate::config;
use crate::folder::{self, GENERATION_FILE, TOKENIZER_FILES};

/// Within a run's folder.
const OWN_FOLDER: &str = "model_files";

/// Those that decide a text's tokens. The others say the same in older formats.
const HASHED_FILES: [&str; 6] = [
    "added_tokens.json",
    templates::FILE,
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
];

/// The names under which published models have further templates.
const OTHER_TEMPLATE_FILES: [&str; 2] =
    [templates::TOOL_USE_FILE, "additional_chat_templates/rag.jinja"];

/// Where a model's files are: its hyperparameters `pretrained`, `tokenizer`, `chat_template` and `added_tokens`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sources {
    /// A hub id or a folder.
    pub model: PathBuf,
    /// One with another tokenizer.
    pub tokenizer: Option<PathBuf>,
    /// A Jinja file, or a model with another chat template.
    pub chat_template: Option<PathBuf>,
    /// Special tokens that the tokenizer gets if it lacks them.
    pub added_tokens: Vec<String>,
}

impl Sources {
    /// With all files in one place.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        Self { model: model.into(), tokenizer: None, chat_template: None, added_tokens: Vec::new() }
    }

    /// The tokenizer with the chat template.
    pub fn formatter(&self) -> Result<Formatter> {
        Formatter::with_template(self.tokenizer(), self.chat_template.as_deref())?
            .with_added_tokens(&self.added_tokens)
    }

    fn tokenizer(&self) -> &Path {
        self.tokenizer.as_ref().unwrap_or(&self.model)
    }

    /// Anyone may have written an export, so the paths that it has recorded give way to its own files.
    fn confine_to(&mut self, export: &Path, is_recorded: impl Fn(&str) -> bool) -> Result<()> {
        if is_recorded("pretrained") {
            self.model = export.to_owned();
            if export.is_file() {
                self.model =
                    export.parent().filter(|dir| *dir != "").unwrap_or(".".as_ref()).into();
                ensure_config!(
                    Pretrained::open(&self.model)?.find(config::FILE)?.is_some(),
                    "{export:?} has no config.json beside it; give its whole folder, or model.pretrained"
                );
            }
        }
        self.tokenizer.take_if(|_| is_recorded("tokenizer"));
        self.chat_template.take_if(|_| is_recorded("chat_template"));
        Ok(())
    }

    /// For a checkpoint from elsewhere, of which nothing says that the paths in it are the user's.
    fn refuse_recorded(&self, invocation: Invocation) -> Result<()> {
        for (key, path) in [("tokenizer", &self.tokenizer), ("chat_template", &self.chat_template)]
        {
            if let Some(path) = path.as_ref().filter(|_| invocation.is_recorded(key)) {
                return Err(Error::Config(format!(
                    "the checkpoint names {path:?} as its {key}, but has no hash of it; if it was trained with \
                     that, give it as model.{key}"
                )));
            }
        }
        Ok(())
    }
}

/// A model's configuration, tokenizer, chat template and generation settings, as they were when it was read.
///
/// A run keeps a copy in its folder, and their hash in the hyperparameter `files_hash`. So a checkpoint is
/// used with the files that it was trained with, whatever has become of the published ones.
pub struct ModelFiles {
    sources: Sources,
    contents: BTreeMap<&'static str, Vec<u8>>,
}

impl ModelFiles {
    /// Those that are there now.
    pub fn read(sources: Sources) -> Result<Self> {
        let model = config::open(&sources.model)?;
        let tokenizer = Pretrained::open(sources.tokenizer())?;
        let mut paths = BTreeMap::from([(config::FILE, Some(model.file(config::FILE)?))]);
        // The first file of a model on the hub settles the commit of the others.
        tokenizer.find("tokenizer_config.json")?;
        tokenizer.prefetch(&TOKENIZER_FILES)?;
        for name in TOKENIZER_FILES {
            let source = if name == GENERATION_FILE { &model } else { &tokenizer };
            paths.insert(name, source.find(name)?);
        }
        for name in OTHER_TEMPLATE_FILES {
            let is_used = sources.chat_template.is_none() && paths[templates::FILE].is_some();
            paths.insert(name, if is_used { tokenizer.find(name)? } else { None });
        }
        let mut contents = BTreeMap::new();
        for (name, path) in paths {
            if let Some(path) = path {
                contents.insert(name, std::fs::read(&path).map_err(Error::io("read", &path))?);
            }
        }
        if !sources.added_tokens.is_empty() {
            contents.extend(files_with_markers(sources.tokenizer(), &sources.added_tokens)?);
        }
        if let Some(source) = &sources.chat_template {
            let templates::Sources { default, tool_use } = templates::Sources::at(source)?;
            contents.insert(templates::FILE, default.text.into());
            contents.extend(tool_use.map(|jinja| (templates::TOOL_USE_FILE, jinja.text.into())));
        }
        Ok(Self { sources, contents })
    }

    /// For a [`Link`](candle_lightning::cli::Link): those of the export or the checkpoint that the model comes
    /// from, or else those at `sources`. It brings `sources` and the `files_hash` up to date.
    pub fn for_run(
        sources: &mut Sources,
        files_hash: &mut Option<String>,
        invocation: Invocation,
    ) -> Result<Self> {
        let weights = invocation.weights.filter(|_| !invocation.is_from_checkpoint);
        // An export stands for a whole model. It has all that its published one had, and needs no network.
        let is_whole = |folder: &&Path| {
            [config::FILE, folder::ADAPTER_FILE].iter().any(|name| folder.join(name).is_file())
        };
        if let Some(folder) = weights.filter(is_whole) {
            sources.model = folder.to_owned();
        }
        let files = if invocation.trained_on.is_some() {
            Self::of_checkpoint(sources, files_hash.as_deref(), invocation)?
        } else {
            if let Some(export) = weights {
                sources.confine_to(export, |key| invocation.is_recorded(key))?;
            }
            Self::read(sources.clone())?
        };
        *files_hash = Some(files.hash());
        Ok(files)
    }

    /// The run's own copies, or else the published files if they have the `saved_hash`.
    fn of_checkpoint(
        sources: &Sources,
        saved_hash: Option<&str>,
        invocation: Invocation,
    ) -> Result<Self> {
        if saved_hash.is_none() && invocation.run_dir.is_none() {
            sources.refuse_recorded(invocation)?;
        }
        let given =
            |key, path: &Option<PathBuf>| path.clone().filter(|_| !invocation.is_recorded(key));
        let tokenizer = given("tokenizer", &sources.tokenizer);
        let chat_template = given("chat_template", &sources.chat_template);
        // `weights` may be given other files, and a new run has no saved hash. `resume` is the run as it was.
        let is_own_choice =
            invocation.command == Command::Fit || tokenizer.is_some() || chat_template.is_some();
        let expected = saved_hash.filter(|_| invocation.is_from_checkpoint || !is_own_choice);

        if let Some(model) =
            invocation.run_dir.map(|dir| dir.join(OWN_FOLDER)).filter(|own| own.is_dir())
        {
            let chat_template =
                chat_template.or(sources.chat_template.as_ref().map(|_| model.clone()));
            let own = Self::read(Sources { model, tokenizer, chat_template, ..sources.clone() })?;
            if own.check(expected).is_ok() {
                return Ok(own);
            }
        }
        let published = Self::read(sources.clone())?;
        published.check(expected)?;
        Ok(published)
    }

    /// For `on_export` of a model that no command line has built, and so has no files yet.
    pub fn for_export(
        mut sources: Sources,
        mut files_hash: Option<&str>,
        export: &Export,
    ) -> Result<Self> {
        if let Some(weights) = export.source()
            && let Some(recorded) = Pretrained::open(weights)?.recorded::<Value>("hparams")?
        {
            let paths = json!({
                "pretrained": sources.model.to_str(),
                "tokenizer": sources.tokenizer.as_deref().map(Path::to_str),
                "chat_template": sources.chat_template.as_deref().map(Path::to_str),
            });
            sources.confine_to(weights, |key| paths[key] == recorded[key])?;
            files_hash = None;
        }
        let files = Self::read(sources)?;
        files.check(files_hash)?;
        Ok(files)
    }

    /// The files that a module already `held`, or else those of [`Self::for_export`].
    pub fn held_or_for_export(
        held: Option<&Arc<Self>>,
        model: &Path,
        files_hash: Option<&str>,
        export: &Export,
    ) -> Result<Arc<Self>> {
        match held {
            Some(files) => Ok(Arc::clone(files)),
            None => Self::for_export(Sources::new(model), files_hash, export).map(Arc::new),
        }
    }

    fn hash(&self) -> String {
        let mut hash = Xxh3::new();
        for name in HASHED_FILES {
            let content = self.contents.get(name).map_or(&[][..], Vec::as_slice);
            hash.update(&(content.len() as u64).to_le_bytes());
            hash.update(content);
        }
        hash.update(self.contents.get(templates::TOOL_USE_FILE).map_or(&[], Vec::as_slice));
        format!("{:016x}", hash.digest())
    }

    /// Of every file.
    pub(crate) fn whole_hash(&self) -> u64 {
        Seen::hash_of(&self.contents)
    }

    fn check(&self, expected: Option<&str>) -> Result<()> {
        let Some(expected) = expected else { return Ok(()) };
        let found = self.hash();
        let template = self.sources.chat_template.as_ref();
        ensure_config!(
            found == expected,
            "the tokenizer of {:?} or {} has changed since the model was trained: model.files_hash was {expected} and \
             is {found}; put the originals back, or keep the checkpoint in its run's folder, which has copies in \
             {OWN_FOLDER}",
            self.sources.tokenizer(),
            template
                .map_or("its chat template".into(), |path| format!("the chat template {path:?}"))
        );
        Ok(())
    }

    /// The hub id or the folder that has the `config.json`.
    pub fn model(&self) -> &Path {
        &self.sources.model
    }

    /// Without padding or truncation.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let mut tokenizer = tokenizer_of(self.sources.tokenizer())?;
        add_markers(&mut tokenizer, &self.sources.added_tokens)?;
        Ok(tokenizer)
    }

    /// The tokenizer with the chat template.
    pub fn formatter(&self) -> Result<Formatter> {
        self.sources.formatter()
    }

    /// For [`DataModule::save_beside_run`](candle_lightning::data::DataModule::save_beside_run). A run that is
    /// resumed keeps those that it started with.
    pub fn save_beside_run(&self, dir: &Path) -> Result<()> {
        for (name, content) in &self.contents {
            let path = dir.join(OWN_FOLDER).join(name);
            if !path.is_file() {
                files::write_atomically(&path, |file| file.write_all(content))?;
            }
        }
        Ok(())
    }

    /// Makes `export` a folder that `transformers` loads as `class`, with these `changes` to its `config.json`.
    pub fn add_to(&self, export: &mut Export, class: &str, changes: Value) -> Result<()> {
        export.refuse_leftovers(&TOKENIZER_FILES);
        export.refuse_leftovers(&OTHER_TEMPLATE_FILES);
        for (name, content) in &self.contents {
            export.add_file(name, content.clone());
        }
        folder::add_config(export, self.model(), class, changes)
    }
}

impl fmt::Debug for ModelFiles {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ModelFiles").field("sources", &self.sources).finish_non_exhaustive()
    }
}
