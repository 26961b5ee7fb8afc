//! How a published model wants its pictures.

use std::path::Path;

use candle_lightning::data::Transform;
use candle_lightning::weights::Pretrained;
use candle_lightning::{Error, Result, ensure_config};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::config::{self, Keys};
use crate::folder;

/// From this size on, the processor of ResNets and ConvNeXt squeezes the whole picture in.
const UNCROPPED_SIZE: usize = 384;

/// From a picture to a model's input: it is resized to `size / crop_fraction`, the middle is cut out, and RGB
/// values from 0 to 1 are normalised. The default is torchvision's way, with ImageNet's colours.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Preprocessing {
    /// The height and the width.
    pub size: usize,
    /// The share of the shorter side that is kept.
    pub crop_fraction: f64,
    /// By channel.
    pub mean: [f32; 3],
    /// By channel.
    pub std: [f32; 3],
    /// The filter of the resizing.
    pub resample: Resample,
    /// Whether it is the shorter side that is resized, or else both, to a square.
    pub keeps_proportions: bool,
    /// Whether the crop starts where that of `transformers` does, which may be a pixel before torchvision's.
    pub rounds_crop_down: bool,
}

/// A filter for resizing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Resample {
    /// A triangle, which Pillow numbers 2.
    Bilinear = 2,
    /// A cubic, which Pillow numbers 3.
    Bicubic = 3,
}

impl Default for Preprocessing {
    fn default() -> Self {
        Self {
            size: 224,
            crop_fraction: 0.95,
            mean: [0.485, 0.456, 0.406],
            std: [0.229, 0.224, 0.225],
            resample: Resample::Bilinear,
            keeps_proportions: true,
            rounds_crop_down: false,
        }
    }
}

/// The keys of a `preprocessor_config.json`.
#[derive(Deserialize)]
struct Processor {
    size: Value,
    /// What a `size` that is one number stands for.
    default_to_square: bool,
    do_center_crop: bool,
    crop_size: Value,
    crop_pct: f64,
    resample: u8,
    do_normalize: bool,
    image_mean: [f32; 3],
    image_std: [f32; 3],
}

/// The `pretrained_cfg` in timm's `config.json`.
#[derive(Deserialize)]
struct Timm {
    input_size: [usize; 3],
    crop_pct: f64,
    interpolation: Resample,
    crop_mode: CropMode,
    mean: [f32; 3],
    std: [f32; 3],
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum CropMode {
    Center,
    Squash,
}

impl Preprocessing {
    /// Where a model of `transformers` has it.
    pub const FILE: &str = "preprocessor_config.json";

    /// That of a folder or a hub id of `transformers` or timm, if it says. A key that asks for anything else
    /// than this can do is refused.
    pub fn read(source: impl AsRef<Path>) -> Result<Option<Self>> {
        let source = source.as_ref();
        let files = Pretrained::open(source)?;
        let config = folder::json_if_any(&files, config::FILE)?;
        let (file, read) = match &config["pretrained_cfg"] {
            Value::Object(keys) => (config::FILE, Self::of_timm(keys.clone())),
            _ => match folder::json_if_any(&files, Self::FILE)? {
                Value::Object(keys) => (Self::FILE, Self::of_processor(keys, &config)),
                _ => return Ok(None),
            },
        };
        read.map(Some).map_err(|error| Error::Config(format!("the {file} of {source:?}: {error}")))
    }

    fn of_timm(keys: Keys) -> Result<Self> {
        let Self { mean, std, .. } = Self::default();
        let defaults = json!({
            "input_size": [3, 224, 224], "crop_pct": 0.875, "interpolation": "bicubic", "crop_mode": "center",
            "mean": mean, "std": std,
        });
        let Timm { input_size, crop_pct, interpolation, crop_mode, mean, std } =
            config::parse(keys, defaults)?;
        let [channels, size, width] = input_size;
        ensure_config!(
            channels == 3 && width == size,
            "input_size is {input_size:?}, but only squares of 3 channels are supported"
        );
        Ok(Self {
            size,
            crop_fraction: crop_pct,
            mean,
            std,
            resample: interpolation,
            keeps_proportions: crop_mode == CropMode::Center,
            rounds_crop_down: false,
        })
    }

    fn of_processor(mut keys: Keys, config: &Value) -> Result<Self> {
        keys.retain(|_, value| !value.is_null());
        config::refuse_other_than(
            &keys,
            json!({ "do_resize": true, "do_rescale": true, "rescale_factor": 1. / 255., "do_pad": false }),
        )?;
        let family = family_of(&keys, config);
        let processor: Processor = config::parse(keys, defaults_of(&family)?)?;
        let resample = [Resample::Bilinear, Resample::Bicubic]
            .into_iter()
            .find(|&filter| filter as u8 == processor.resample)
            .ok_or_else(|| {
                let found = processor.resample;
                Error::Config(format!(
                    "resample is {found}, but only 2 (bilinear) and 3 (bicubic) are supported"
                ))
            })?;
        let (side, is_square) = side_of("size", &processor.size, processor.default_to_square)?;
        let (size, crop_fraction, keeps_proportions) = if family == "ConvNext" {
            ensure_config!(
                !is_square && !processor.do_center_crop,
                "its processor takes a shortest_edge as its size, and no do_center_crop"
            );
            if side < UNCROPPED_SIZE { (side, processor.crop_pct, true) } else { (side, 1., false) }
        } else if processor.do_center_crop {
            let (size, _) = side_of("crop_size", &processor.crop_size, true)?;
            ensure_config!(
                size <= side,
                "crop_size is {size}, which is more than the size of {side}"
            );
            (size, fraction_of(size, side), !is_square)
        } else {
            ensure_config!(
                is_square,
                "size is a shortest_edge, so only do_center_crop would give a square"
            );
            (side, 1., false)
        };
        let (mean, std) = if processor.do_normalize {
            (processor.image_mean, processor.image_std)
        } else {
            ([0.; 3], [1.; 3])
        };
        Ok(Self {
            size,
            crop_fraction,
            mean,
            std,
            resample,
            keeps_proportions,
            rounds_crop_down: true,
        })
    }

    /// The content of a [`Self::FILE`] for it. Of the processors of `transformers`, this one can do all that we can.
    pub fn to_processor(&self) -> Value {
        let (side, size) = (self.resized_side(), self.size);
        json!({
            "image_processor_type": "BitImageProcessor",
            "size": if self.keeps_proportions {
                json!({ "shortest_edge": side })
            } else {
                json!({ "height": side, "width": side })
            },
            "resample": self.resample as u8,
            "crop_size": { "height": size, "width": size },
            "image_mean": self.mean,
            "image_std": self.std,
        })
    }

    fn resized_side(&self) -> usize {
        (self.size as f64 / self.crop_fraction) as usize
    }

    /// The resizing and the crop. Normalising is left to [`Normalize`](candle_lightning::data::Normalize).
    pub fn steps(&self) -> [Transform; 2] {
        let (side, size) = (self.resized_side(), self.size);
        let resize = match (self.resample, self.keeps_proportions) {
            (Resample::Bilinear, true) => Transform::ResizeShorter(side),
            (Resample::Bilinear, false) => Transform::Resize(side, side),
            (Resample::Bicubic, true) => Transform::BicubicResizeShorter(side),
            (Resample::Bicubic, false) => Transform::BicubicResize(side, side),
        };
        if self.rounds_crop_down {
            [resize, Transform::CenterCropRoundedDown(size, size)]
        } else {
            [resize, Transform::CenterCrop(size, size)]
        }
    }

    /// For training, a random crop with a share of the area in the range `scale`, resized with the same filter.
    pub fn random_crop(&self, scale: (f64, f64)) -> Transform {
        let size = (self.size, self.size);
        match self.resample {
            Resample::Bilinear => Transform::RandomResizedCrop { size, scale },
            Resample::Bicubic => Transform::BicubicRandomResizedCrop { size, scale },
        }
    }
}

/// How the name of the processor's class starts. If the file names none, the model's type decides.
fn family_of(keys: &Keys, config: &Value) -> String {
    let named = ["image_processor_type", "feature_extractor_type"].iter();
    let by_model = if config["model_type"] == "resnet" { "ConvNext" } else { "ViT" };
    let class = named.filter_map(|key| keys.get(*key)?.as_str()).next().unwrap_or(by_model);
    let end = class.find("ImageProcessor").or(class.find("FeatureExtractor"));
    class[..end.unwrap_or(class.len())].to_owned()
}

/// Those of `transformers`.
fn defaults_of(family: &str) -> Result<Value> {
    let mut defaults = json!({
        "size": 224, "default_to_square": true, "do_center_crop": false, "crop_size": 224, "crop_pct": 0.875,
        "resample": 3, "do_normalize": true, "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5],
    });
    let own = match family {
        "ViT" => json!({ "resample": 2 }),
        "DeiT" => json!({ "size": 256, "do_center_crop": true }),
        "ConvNext" => json!({ "size": 384, "default_to_square": false }),
        "Bit" | "CLIP" => json!({
            "default_to_square": false, "do_center_crop": true,
            "image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711],
        }),
        other => {
            return Err(Error::Config(format!(
                "its image_processor_type is that of {other:?}, but only those of ViT, DeiT, ConvNext, Bit and CLIP are supported"
            )));
        }
    };
    for (key, value) in own.as_object().into_iter().flatten() {
        defaults[key] = value.clone();
    }
    Ok(defaults)
}

/// The length that the `size` under `key` gives, and whether it is that of both sides or of the shorter.
fn side_of(key: &str, size: &Value, is_number_a_square: bool) -> Result<(usize, bool)> {
    let number = size.as_u64().map(|side| (side, is_number_a_square));
    let square = size["height"].as_u64().filter(|_| size["height"] == size["width"]);
    let shorter = size["shortest_edge"].as_u64().filter(|_| size["longest_edge"].is_null());
    let side = number.or(square.map(|side| (side, true))).or(shorter.map(|side| (side, false)));
    side.map(|(side, is_square)| (side as usize, is_square)).ok_or_else(|| {
        Error::Config(format!("{key} is {size}, but only a square or a shortest_edge is supported"))
    })
}

/// The fraction from which [`Preprocessing::resized_side`] gets back to `side`, however the division rounds.
fn fraction_of(size: usize, side: usize) -> f64 {
    let fraction = size as f64 / side as f64;
    if size as f64 / fraction < side as f64 { fraction.next_down() } else { fraction }
}
