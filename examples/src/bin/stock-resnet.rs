//! `stock-resnet EXPORT PICTURE` prints the class and the logits that an export of `image-classifier`
//! gives a picture. It uses stock Candle and nothing of candle-lightning.

use std::error::Error;

use candle_core::{D, DType, Device, Tensor};
use candle_nn::{Conv2d, Conv2dConfig, VarBuilder};
use image::imageops::FilterType;
use serde::Deserialize;

#[derive(Deserialize)]
struct Preprocessing {
    size: u32,
    crop_fraction: f64,
    mean: [f32; 3],
    std: [f32; 3],
    resample: Option<String>,
    keeps_proportions: Option<bool>,
}

impl Preprocessing {
    fn apply(&self, picture: &str) -> Result<Tensor, Box<dyn Error>> {
        let (shorter, size) = ((f64::from(self.size) / self.crop_fraction) as u32, self.size);
        let is_bicubic = self.resample.as_deref() == Some("bicubic");
        let filter = if is_bicubic { FilterType::CatmullRom } else { FilterType::Triangle };
        let resized = match self.keeps_proportions {
            Some(false) => image::open(picture)?.resize_exact(shorter, shorter, filter),
            _ => image::open(picture)?.resize_to_fill(shorter, shorter, filter),
        };
        let pixels = resized
            .crop_imm((shorter - size) / 2, (shorter - size) / 2, size, size)
            .into_rgb8()
            .into_raw();
        let unit = (Tensor::from_vec(pixels, (1, size as usize, size as usize, 3), &Device::Cpu)?
            .to_dtype(DType::F32)?
            / 255.)?;
        let (mean, std) =
            (Tensor::new(&self.mean, &Device::Cpu)?, Tensor::new(&self.std, &Device::Cpu)?);
        Ok(unit.broadcast_sub(&mean)?.broadcast_div(&std)?.permute((0, 3, 1, 2))?.contiguous()?)
    }
}

fn normed_conv(
    x: &Tensor,
    stride: usize,
    conv: VarBuilder,
    norm: VarBuilder,
) -> candle_core::Result<Tensor> {
    let weight = conv.get_unchecked("weight")?;
    let (channels, padding) = (weight.dim(0)?, weight.dim(2)? / 2);
    let y = x.apply(&Conv2d::new(
        weight,
        None,
        Conv2dConfig { stride, padding, ..Default::default() },
    ))?;
    y.apply_t(&candle_nn::batch_norm(channels, 1e-5, norm)?, false)
}

fn resnet18(x: &Tensor, classes: usize, vb: &VarBuilder) -> candle_core::Result<Tensor> {
    let x = normed_conv(x, 2, vb.pp("conv1"), vb.pp("bn1"))?.relu()?;
    let mut x = x.pad_with_zeros(2, 1, 1)?.pad_with_zeros(3, 1, 1)?.max_pool2d_with_stride(3, 2)?;
    for block in 0..8 {
        let vb = vb.pp(format!("layer{}.{}", block / 2 + 1, block % 2));
        let (stride, shortcut) = match vb.contains_tensor("downsample.0.weight") {
            true => (2, normed_conv(&x, 2, vb.pp("downsample.0"), vb.pp("downsample.1"))?),
            false => (1, x.clone()),
        };
        let hidden = normed_conv(&x, stride, vb.pp("conv1"), vb.pp("bn1"))?.relu()?;
        x = (normed_conv(&hidden, 1, vb.pp("conv2"), vb.pp("bn2"))? + shortcut)?.relu()?;
    }
    x.flatten_from(2)?
        .mean(D::Minus1)?
        .apply(&candle_nn::linear(x.dim(1)?, classes, vb.pp("fc"))?)?
        .squeeze(0)
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [export, picture] = &arguments[..] else {
        return Err("usage: stock-resnet EXPORT PICTURE".into());
    };
    let bytes = std::fs::read(export)?;
    let metadata =
        safetensors::SafeTensors::read_metadata(&bytes)?.1.metadata().clone().unwrap_or_default();
    let recorded = |key| metadata.get(key).ok_or(format!("{export:?} records no {key}"));
    let classes: Vec<String> = serde_json::from_str(recorded("class_names")?)?;
    let input =
        serde_json::from_str::<Preprocessing>(recorded("preprocessing")?)?.apply(picture)?;
    let logits = resnet18(
        &input,
        classes.len(),
        &VarBuilder::from_buffered_safetensors(bytes, DType::F32, &Device::Cpu)?,
    )?;
    let class = &classes[logits.argmax(0)?.to_scalar::<u32>()? as usize];
    println!("{}", serde_json::json!({ "class": class, "logits": logits.to_vec1::<f32>()? }));
    Ok(())
}
