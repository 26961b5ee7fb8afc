use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_lightning_pixels::to_floats;

use crate::nn;

/// Normalises (samples, channels, height, width) pixels from 0 to 255, usually u8, into f32.
///
/// Apply it in [`DataLoader::map_on_device`](crate::data::DataLoader::map_on_device), which runs it on
/// the loader's workers or on the GPU, or first thing in the model.
#[derive(Clone, Debug, PartialEq)]
pub struct Normalize(Rule);

#[derive(Clone, Debug, PartialEq)]
enum Rule {
    PerChannel { mean: Vec<f32>, std: Vec<f32> },
    PerImage,
}

impl Normalize {
    /// `(pixel / 255 - mean) / std`, with one value for all channels or one for each.
    pub fn new(mean: &[f32], std: &[f32]) -> Self {
        Self(Rule::PerChannel { mean: mean.to_vec(), std: std.to_vec() })
    }

    /// `pixel / 255`.
    pub fn unit() -> Self {
        Self::new(&[0.], &[1.])
    }

    /// With the means and deviations of ImageNet.
    pub fn imagenet() -> Self {
        Self::new(&[0.485, 0.456, 0.406], &[0.229, 0.224, 0.225])
    }

    /// Gives each image a mean of 0 and a deviation of 1. A flat image becomes zeros.
    pub fn per_image() -> Self {
        Self(Rule::PerImage)
    }
}

impl Module for Normalize {
    fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let &[_, channels, height, width] = images.dims() else {
            bail!("normalize: input {:?} is not (samples, channels, height, width)", images.dims())
        };
        let Rule::PerChannel { mean, std } = &self.0 else {
            let pixels = images.to_dtype(DType::F32)?.flatten_from(1)?;
            let ones = Tensor::ones(channels * height * width, DType::F32, images.device())?;
            return nn::LayerNorm::new_no_bias(ones, 1e-5)
                .forward(&pixels)?
                .reshape(images.shape());
        };
        if mean.len() != std.len()
            || ![1, channels].contains(&mean.len())
            || !std.iter().all(|&std| std > 0.)
        {
            bail!(
                "normalize: means {mean:?} and positive deviations {std:?} must fit the channels of {:?}",
                images.dims()
            )
        }
        let constants: Vec<_> =
            mean.iter().zip(std).map(|(mean, std)| [255. * std, mean / std]).collect();
        if nn::internal::device::has_cuda_kernels(images.device()) && images.dtype() == DType::U8 {
            return nn::internal::device::scale_pixels(images, &constants);
        }
        if !images.device().is_cpu() || images.dtype() != DType::U8 {
            let per_channel =
                |values: &[f32]| Tensor::from_slice(values, (values.len(), 1, 1), images.device());
            let unit = (images.to_dtype(DType::F32)? / 255.)?;
            return unit.broadcast_sub(&per_channel(mean)?)?.broadcast_div(&per_channel(std)?);
        }
        let values =
            nn::with_slice(images, |planes| to_floats(planes, height * width, &constants))?;
        Tensor::from_vec(values, images.shape(), &Device::Cpu)
    }
}
