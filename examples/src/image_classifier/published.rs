//! What the classifier takes from a model in the layout of Hugging Face's hub, and gives to an export in it.

use std::path::Path;

use candle_lightning::cli::Invocation;
use candle_lightning::ensure_config;
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Pretrained};
use candle_lightning_models::folder;
use candle_lightning_models::vision::{Preprocessing, VisionConfig};

use super::ImageHparams;

const CONFIG_FILE: &str = "config.json";

fn has_config(source: &Path) -> Result<bool> {
    Ok(Pretrained::open(source)?.find(CONFIG_FILE)?.is_some())
}

/// The classes of the head that `source` has, if it names them.
pub(super) fn classes(source: &Path) -> Result<Vec<String>> {
    match Pretrained::open(source)?.class_names()? {
        None if has_config(source)? => folder::published_labels(source, "ForImageClassification"),
        recorded => Ok(recorded.unwrap_or_default()),
    }
}

/// That of `source`. One that we cannot follow is an error, unless the user gives another.
fn preprocessing(source: &Path, invocation: Invocation) -> Result<Option<Preprocessing>> {
    const KEYS: [&str; 4] = ["size", "crop_fraction", "mean", "std"];
    let is_given = KEYS.iter().all(|key| invocation.is_given(&format!("preprocessing.{key}")));
    match Preprocessing::read(source) {
        Err(Error::Config(_)) if is_given => Ok(None),
        Err(Error::Config(why)) => Err(Error::Config(format!(
            "{why}; to prepare the pictures in another way, give model.preprocessing its {}",
            KEYS.join(", ")
        ))),
        read => read,
    }
}

/// Takes the architecture of `source`, and whatever of its preprocessing and classes has not been given.
pub(super) fn adopt(
    source: &Path,
    hparams: &mut ImageHparams,
    invocation: Invocation,
) -> Result<()> {
    let config = folder::json_if_any(&Pretrained::open(source)?, CONFIG_FILE)?;
    // Weights that name no other model, such as torchvision's, are a ResNet-18.
    let is_other = config["architecture"].as_str().is_some_and(|name| name != "resnet18")
        || config["model_type"].is_string();
    let architecture = is_other.then(|| VisionConfig::read(source)).transpose()?;
    let default = Preprocessing::default();
    let size = architecture.as_ref().and_then(VisionConfig::image_size).unwrap_or(default.size);
    let published = preprocessing(source, invocation)?.unwrap_or(Preprocessing { size, ..default });
    hparams.adopt_preprocessing(published, invocation)?;
    if !is_other {
        return Ok(());
    }
    ensure_config!(
        hparams.width == ImageHparams::default().width,
        "model.width is for a ResNet-18, and {source:?} has its own"
    );
    if hparams.classes.is_empty() {
        hparams.classes = classes(source)?;
    }
    hparams.architecture = architecture;
    Ok(())
}

/// Makes the export of one of the models of `transformers` a folder for it.
pub(super) fn describe(export: &mut Export, hparams: &ImageHparams) -> Result<()> {
    let Some(class) = hparams.architecture()?.class() else { return Ok(()) };
    let Some(source) = &hparams.pretrained else { return Ok(()) };
    if !has_config(source)? {
        return Ok(());
    }
    folder::add_config(export, source, class, folder::label_keys(&hparams.classes))?;
    folder::add_json(export, Preprocessing::FILE, &hparams.preprocessing.to_processor());
    Ok(())
}
