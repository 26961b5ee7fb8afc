//! Pictures and folders of them, as cameras, phones and people save them.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use candle_lightning::data::{Image, ImageFolder, Splits, Transform};
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;
use image::{ImageFormat, Rgb, RgbImage};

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
