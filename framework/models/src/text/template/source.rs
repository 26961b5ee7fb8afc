//! Where a model keeps its chat templates.

use std::path::{Path, PathBuf};

use candle_lightning::weights::Pretrained;
use candle_lightning::{Error, Result, files};
use serde_json::Value;

/// The file of the default template.
pub(crate) const FILE: &str = "chat_template.jinja";
/// That of the one for chats with tools, if it is another.
pub(crate) const TOOL_USE_FILE: &str = "additional_chat_templates/tool_use.jinja";
const SETTINGS_FILE: &str = "tokenizer_config.json";

/// The text of a template, and the file that has it.
pub(in crate::text) struct Jinja {
    pub text: String,
    pub path: PathBuf,
}

/// A model's templates.
pub(in crate::text) struct Sources {
    pub default: Jinja,
    pub tool_use: Option<Jinja>,
}

impl Jinja {
    fn read(path: PathBuf) -> Result<Self> {
        Ok(Self { text: files::read_text(&path)?, path })
    }
}

impl Sources {
    /// Those of a Jinja file, or of a model that must have one.
    pub fn at(source: &Path) -> Result<Self> {
        if source.is_file() {
            return Ok(Self { default: Jinja::read(source.into())?, tool_use: None });
        }
        Self::of(&Pretrained::open(source)?)?
            .ok_or_else(|| Error::Config(format!("{source:?} has no chat template")))
    }

    /// As in `transformers`, files take the place of what the tokenizer's settings have.
    pub fn of(model: &Pretrained) -> Result<Option<Self>> {
        if let Some(default) = model.find(FILE)? {
            let tool_use = model.find(TOOL_USE_FILE)?.map(Jinja::read).transpose()?;
            return Ok(Some(Self { default: Jinja::read(default)?, tool_use }));
        }
        let Some(path) = model.find(SETTINGS_FILE)? else { return Ok(None) };
        let settings: Value = model.json(SETTINGS_FILE)?;
        let templates = &settings["chat_template"];
        let jinja = |text: &Value| Some(Jinja { text: text.as_str()?.into(), path: path.clone() });
        let named = |name: &str| {
            let entry = templates.as_array()?.iter().find(|entry| entry["name"] == name)?;
            jinja(&entry["template"])
        };
        let default = jinja(templates).or_else(|| named("default"));
        Ok(default.map(|default| Self { default, tool_use: named("tool_use") }))
    }
}
