//! What the classifier takes from a model in the layout of Hugging Face's hub, and gives to an export in it.

use std::path::Path;

use candle_lightning::cli::Invocation;
use candle_lightning::ensure_config;
use candle_lightning::prelude::*;
use candle_lightning::weights::{Export, Pretrained};
use candle_lightning_models::folder;
use candle_lightning_models::vision::VisionConfig;
use serde_json::{Value, json};

use super::{ImageHparams, Preprocessing};

const CONFIG_FILE: &str = "config.json";
const PREPROCESSOR_FILE: &str = "preprocessor_config.json";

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

/// Takes the architecture of `source`, and whatever of its preprocessing and classes has not been given.
pub(super) fn adopt(
    source: &Path,
    hparams: &mut ImageHparams,
    invocation: Invocation,
) -> Result<()> {
    let files = Pretrained::open(source)?;
    let config = folder::json_if_any(&files, CONFIG_FILE)?;
    // Weights that name no other model, such as torchvision's, are a ResNet-18.
    let is_other = config["architecture"].as_str().is_some_and(|name| name != "resnet18")
        || config["model_type"].is_string();
    if !is_other {
        return Ok(());
    }
    let architecture = VisionConfig::read(source)?;
    ensure_config!(
        hparams.width == ImageHparams::default().width,
        "model.width is for a ResNet-18, and {source:?} has its own"
    );
    let settings = folder::json_if_any(&files, PREPROCESSOR_FILE)?;
    let channels = |key: &str| serde_json::from_value::<[f32; 3]>(settings[key].clone()).ok();
    let is_open = |key: &str| !invocation.is_given(&format!("preprocessing.{key}"));
    let Preprocessing { size, crop_fraction, mean, std } = &mut hparams.preprocessing;
    let edge = settings["size"].as_u64().or(settings["size"]["shortest_edge"].as_u64());
    if is_open("size") {
        *size = architecture.image_size().or(edge.map(|edge| edge as usize)).unwrap_or(*size);
    }
    if is_open("crop_fraction") && settings.is_object() {
        *crop_fraction = settings["crop_pct"].as_f64().unwrap_or(1.);
    }
    if is_open("mean") {
        *mean = channels("image_mean").unwrap_or(*mean);
    }
    if is_open("std") {
        *std = channels("image_std").unwrap_or(*std);
    }
    if hparams.classes.is_empty() {
        hparams.classes = classes(source)?;
    }
    hparams.architecture = Some(architecture);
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
    folder::add_json(export, PREPROCESSOR_FILE, &preprocessor(&hparams.preprocessing));
    Ok(())
}

/// Of the processors of `transformers`, this one can resize the shorter side and then crop, as we do.
fn preprocessor(&Preprocessing { size, crop_fraction, mean, std }: &Preprocessing) -> Value {
    const BILINEAR: u8 = 2;
    json!({
        "image_processor_type": "BitImageProcessor",
        "size": { "shortest_edge": (size as f64 / crop_fraction) as usize },
        "resample": BILINEAR,
        "crop_size": { "height": size, "width": size },
        "image_mean": mean,
        "image_std": std,
    })
}
