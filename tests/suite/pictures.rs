//! Pictures and folders of them, as cameras, phones and people save them.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use candle_lightning::data::{Collate, Image, ImageFolder, Normalize, Splits, Transform};
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;
use candle_lightning_models::vision::Preprocessing;
use image::{ImageFormat, Rgb, RgbImage};
use serde_json::{Value, json};

use crate::support::*;

/// 32 wide and 16 high: black on the left, and white on the right.
fn halves(format: ImageFormat) -> Vec<u8> {
    let picture = RgbImage::from_fn(32, 16, |x, _| Rgb([if x < 16 { 0 } else { 255 }; 3]));
    let mut bytes = Cursor::new(Vec::new());
    picture.write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn write(root: &Path, name: &str, bytes: &[u8]) {
    let path = root.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

fn open(bytes: &[u8]) -> Result<Image> {
    let dir = temp_dir();
    write(dir.path(), "picture.jpg", bytes);
    Image::open(dir.path().join("picture.jpg"))
}

#[test]
fn the_usual_formats_are_read() -> Result<()> {
    let dir = temp_dir();
    let extensions = ["bmp", "gif", "jfif", "jpg", "png", "ppm", "tif", "tiff", "webp"];
    for extension in extensions {
        let format = ImageFormat::from_extension(extension).unwrap();
        write(dir.path(), &format!("cat/x.{extension}"), &halves(format));
    }
    write(dir.path(), "cat/IMG_1.HEIC", b"another format");
    write(dir.path(), "lightning_logs/version_0/config.yaml", b"");
    let folder = ImageFolder::open(dir.path())?;
    assert_eq!(folder.classes(), ["cat"]);
    assert_eq!(folder.len(), extensions.len());
    for index in 0..folder.len() {
        let (image, _) = folder.get(index, &mut Rng::new(0))?;
        let pixels = image.pixels();
        assert!(pixels.len() == 32 * 16 * 3 && pixels[0] < 5 && pixels[31 * 3] > 250, "{index}");
    }
    Ok(())
}

#[test]
fn a_motion_photo_is_whole_and_a_cut_one_is_not() -> Result<()> {
    let photo = halves(ImageFormat::Jpeg);
    let video = b"ftypmp42 \xff\xda and more";
    assert_eq!(open(&[&photo[..], video].concat())?.pixels(), open(&photo)?.pixels());
    assert_fails(open(&photo[..photo.len() - 9]), &["picture.jpg", "cut short"]);
    Ok(())
}

#[test]
fn a_photo_is_turned_upright() -> Result<()> {
    // One Exif entry: the orientation is 6, a quarter turn clockwise.
    let exif =
        b"\xff\xe1\0\x22Exif\0\0MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let photo = halves(ImageFormat::Jpeg);
    let upright = open(&[&photo[..2], exif, &photo[2..]].concat())?;
    let rows: Vec<_> = upright.pixels().chunks(16 * 3).collect();
    assert!(rows[0].iter().all(|&value| value < 5));
    assert!(rows[31].iter().all(|&value| value > 250));
    Ok(())
}

#[test]
fn splits_are_not_classes() {
    let dir = temp_dir();
    for name in ["train/cat/0.png", "Val/cat/0.png"] {
        write(dir.path(), name, &halves(ImageFormat::Png));
    }
    assert_fails(ImageFolder::open(dir.path()), &["splits", "train"]);
    assert_eq!(Splits::find(dir.path()).unwrap().val, Some(dir.path().join("Val")));

    let vehicles = temp_dir();
    for name in ["bus/0.png", "train/0.png"] {
        write(vehicles.path(), name, &halves(ImageFormat::Png));
    }
    assert_eq!(ImageFolder::open(vehicles.path()).unwrap().classes(), ["bus", "train"]);
}

#[test]
fn a_thin_strip_keeps_its_middle() -> Result<()> {
    let is_white = |x: usize| (1990..2010).contains(&x);
    let strip =
        Image::new((0..4000).map(|x| if is_white(x) { 255 } else { 0 }).collect(), 1, 4000, 1)?;
    let steps = [Transform::ResizeShorter(256), Transform::CenterCrop(224, 224)];
    assert_eq!(strip.transform(&steps, &mut Rng::new(0))?.pixels(), [255; 224 * 224]);
    Ok(())
}

fn published_preprocessing(config: Value, processor: &Value) -> Result<Preprocessing> {
    let dir = temp_dir();
    std::fs::write(dir.path().join("config.json"), config.to_string()).unwrap();
    std::fs::write(dir.path().join(Preprocessing::FILE), processor.to_string()).unwrap();
    Preprocessing::read(dir.path()).map(Option::unwrap)
}

#[test]
fn a_published_model_gets_the_pixels_that_transformers_gives_it() -> Result<()> {
    let mut cases = fixture("preprocessing");
    let picture =
        Image::new(cases.remove("picture").unwrap().flatten_all()?.to_vec1()?, 30, 44, 3)?;
    assert_eq!(cases.len(), 4);
    for (case, expected) in cases {
        let (model_type, keys): (String, Value) = serde_json::from_str(&case).unwrap();
        let read = published_preprocessing(json!({ "model_type": model_type }), &keys)?;
        let exported = published_preprocessing(json!({}), &read.to_processor())?;
        for own in [read, exported] {
            let cropped = picture.clone().transform(&own.steps(), &mut Rng::new(0))?;
            let found =
                Normalize::new(&own.mean, &own.std).forward(&Image::collate(vec![cropped])?)?;
            // Pillow may round a pixel the other way.
            let one_level = 1.01 / 255. / f64::from(own.std[1]);
            assert_close(&case, &values(&found), &values(&expected), one_level);
        }
    }
    Ok(())
}

#[test]
fn timms_preprocessing_is_read_and_one_that_we_lack_is_refused_by_its_key() -> Result<()> {
    let of_timm = |keys| published_preprocessing(json!({ "pretrained_cfg": keys }), &Value::Null);
    let keys = json!({ "input_size": [3, 224, 224], "interpolation": "bicubic", "crop_pct": 0.95 });
    assert_eq!(
        of_timm(keys)?.steps(),
        [Transform::BicubicResizeShorter(235), Transform::CenterCrop(224, 224)]
    );
    assert_fails(of_timm(json!({ "crop_mode": "border" })), &["crop_mode", "border"]);

    let of_resnet = |keys: &Value| published_preprocessing(json!({ "model_type": "resnet" }), keys);
    assert_eq!(of_resnet(&json!({ "size": 384 }))?.steps()[0], Transform::BicubicResize(384, 384));
    let refused = json!({
        "resample": 1, "do_rescale": false, "size": { "height": 8, "width": 9 }, "image_mean": "none",
        "image_processor_type": "LevitImageProcessor",
    });
    for (key, value) in refused.as_object().unwrap() {
        assert_fails(of_resnet(&json!({ key: value })), &[Preprocessing::FILE, key]);
    }
    Ok(())
}
