//! Pictures with masks, against PyTorch, torchvision and Pillow.

use candle_lightning::data::{Collate, Image, Mask, Transform};
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;

use crate::support::*;

fn pair(name: &str) -> Result<(Image, Mask)> {
    let all = fixture("segmentation");
    let pixels = &all[&format!("{name}/image")];
    let labels = all[&format!("{name}/mask")].to_dtype(DType::U32)?;
    let (height, width) = labels.dims2()?;
    let image = Image::new(pixels.flatten_all()?.to_vec1()?, height, width, 3)?;
    Ok((image, Mask::new(labels.flatten_all()?.to_vec1()?, height, width)?.fill(255)))
}

fn jitter(brightness: f64, contrast: f64, saturation: f64, hue: f64) -> Transform {
    Transform::ColorJitter {
        brightness: (brightness, brightness),
        contrast: (contrast, contrast),
        saturation: (saturation, saturation),
        hue: (hue, hue),
        probability: 1.,
    }
}

#[test]
fn cross_entropy_takes_a_label_for_each_pixel() -> Result<()> {
    super::portable::assert_pixel_loss_is_pytorchs(CPU)
}

#[test]
fn transforms_give_torchvisions_pictures_and_masks() -> Result<()> {
    let blur = Transform::GaussianBlur { kernel_size: 5, sigma: (1.3, 1.3), probability: 1. };
    // Where pixels are computed, the last of their eight bits depends on rounding.
    let cases = [
        ("smaller", Transform::Resize(7, 9), 1),
        ("bicubic", Transform::BicubicResize(21, 11), 1),
        ("bicubic shorter", Transform::BicubicResizeShorter(7), 1),
        ("cropped", Transform::CenterCrop(17, 9), 0),
        ("rotated", Transform::RandomRotation { degrees: (25., 25.) }, 0),
        ("blurred", blur, 1),
        ("brightness", jitter(1.3, 1., 1., 0.), 1),
        ("contrast", jitter(1., 0.6, 1., 0.), 1),
        ("saturation", jitter(1., 1., 1.7, 0.), 1),
        ("hue", jitter(1., 1., 1., -0.2), 1),
        ("grey", Transform::RandomGrayscale { probability: 1. }, 1),
    ];
    for (name, transform, tolerance) in cases {
        let (image, mask) = pair("original")?;
        let (image, mask) = image.transform_with_mask(mask, &[transform], &mut Rng::new(0))?;
        let (expected_image, expected_mask) = pair(name)?;
        assert_eq!(mask, expected_mask, "{name}");
        let pixels = image.pixels().iter().zip(expected_image.pixels());
        let error = pixels.map(|(found, expected)| found.abs_diff(*expected)).max().unwrap();
        assert!(image.dims() == expected_image.dims() && error <= tolerance, "{name}: {error}");
    }
    Ok(())
}

#[test]
fn half_of_the_pairs_are_turned_upside_down() -> Result<()> {
    let original = pair("original")?;
    let upside_down = pair("upside down")?;
    let mut flipped = 0;
    for seed in 0..100 {
        let (image, mask) = original.clone();
        let steps = [Transform::RandomVerticalFlip];
        let found = image.transform_with_mask(mask, &steps, &mut Rng::new(seed))?;
        assert!(found == original || found == upside_down);
        flipped += usize::from(found == upside_down);
    }
    assert!((35..=65).contains(&flipped), "{flipped}");
    Ok(())
}

#[test]
fn random_transforms_keep_a_mask_on_its_picture() -> Result<()> {
    let is_inside = |at: usize| (20..50).contains(&(at / 80)) && (10..35).contains(&(at % 80));
    let image = Image::new((0..6400).map(|at| 255 * u8::from(is_inside(at))).collect(), 80, 80, 1)?;
    let mask = Mask::new((0..6400).map(|at| 7 * u32::from(is_inside(at))).collect(), 80, 80)?;
    let steps = [
        Transform::RandomResizedCrop { size: (64, 64), scale: (0.6, 1.) },
        Transform::RandomHorizontalFlip,
        Transform::RandomRotation { degrees: (-40., 40.) },
        Transform::RandomCrop { size: (64, 64), padding: 6 },
    ];
    for seed in 0..20 {
        let (moved, mask) =
            image.clone().transform_with_mask(mask.clone(), &steps, &mut Rng::new(seed))?;
        assert!(mask.labels().contains(&7));
        for (&pixel, label) in moved.pixels().iter().zip(mask.labels()) {
            assert!(matches!((pixel, label), (1.., 7) | (..255, 0)), "{pixel} has label {label}");
        }
        assert_eq!(moved, image.clone().transform(&steps, &mut Rng::new(seed))?);
    }
    Ok(())
}

#[test]
fn masks_are_read_as_their_indices() -> Result<()> {
    let open = |name: &str| Mask::open(fixture_path(&format!("masks/{name}.png")));
    let expected = Mask::new((0..15).map(|position| position % 4).collect(), 3, 5)?;
    for name in ["palette", "palette-2-bits", "grey-as-colours", "turned"] {
        assert_eq!(open(name)?, expected, "{name}");
    }
    assert_eq!(open("16-bits")?, expected.clone().map(|label| 300 * label));
    assert_eq!(open("1-bit")?, expected.clone().map(|label| label % 2));
    assert_fails(open("colours"), &["colours.png", "colours and no palette"]);
    assert_fails(Mask::open(fixture_path("generate.py")), &["not a mask in a PNG file"]);

    let batch = Mask::collate(vec![expected.clone(), expected])?;
    assert_eq!((batch.dims(), batch.dtype()), (&[2, 3, 5][..], DType::U32));
    Ok(())
}

#[test]
fn a_saved_mask_has_its_labels_as_grey_values() -> Result<()> {
    let dir = temp_dir();
    let path = dir.path().join("mask.png");
    let mask = Mask::new(vec![0, 1, 2, 255, 300, 65_535], 2, 3)?;
    mask.save(&path)?;
    let picture = image::open(&path).unwrap().into_luma16();
    assert_eq!(picture.dimensions(), (3, 2));
    assert_eq!(picture.into_raw(), [0, 1, 2, 255, 300, 65_535]);
    assert_fails(mask.map(|label| label + 1).save(&path), &["65536 is too large"]);
    Ok(())
}

#[test]
fn senseless_transforms_are_refused() -> Result<()> {
    let (image, _) = pair("original")?;
    let apply = |transform: Transform| transform.apply(image.clone(), &mut Rng::new(0));
    let blur =
        |kernel_size| Transform::GaussianBlur { kernel_size, sigma: (1., 2.), probability: 1. };
    assert_fails(apply(blur(4)), &["must be odd"]);
    assert_fails(apply(blur(27)), &["too small for a blur"]);
    assert_fails(apply(Transform::color_jitter(0., 0., 0., 0.6)), &["hue"]);
    assert_fails(apply(Transform::RandomRotation { degrees: (9., f64::NAN) }), &["degrees"]);
    assert_fails(apply(Transform::RandomGrayscale { probability: 20. }), &["probability"]);
    let small = Mask::new(vec![0; 6], 2, 3)?;
    assert_fails(image.transform_with_mask(small, &[], &mut Rng::new(0)), &["13 × 17", "2 × 3"]);
    Ok(())
}
