use candle_core::Device;

use crate::data::dataset::check_index;
use crate::data::image::pixel_count;
use crate::data::{Dataset, Image};
use crate::nn::Rng;
use crate::{Result, check_count};

/// One image of noise, repeated, with labels that go round all classes: data that costs nothing to
/// read but is still transformed, batched and transferred. To leave those out as well, see
/// [`DataLoader::repeating`](crate::data::DataLoader::repeating).
#[derive(Clone, Debug)]
pub struct SyntheticImages {
    image: Image,
    len: usize,
    classes: usize,
}

impl SyntheticImages {
    /// `len` samples of (channels, height, width). Pixels are normal with a mean of 127 and a
    /// deviation of 60, cut off at two deviations.
    pub fn new(len: usize, [channels, height, width]: [usize; 3], classes: usize) -> Result<Self> {
        check_count("the channels of synthetic images", channels, 3)?;
        check_count("the classes of synthetic images", classes, u32::MAX as usize)?;
        let (count, mut rng) = (pixel_count(height, width)? * channels, Rng::new(0));
        let mut pixels = Vec::with_capacity(count);
        while pixels.len() < count {
            let draws = rng.randn(count - pixels.len(), &Device::Cpu)?.to_vec1::<f32>()?;
            pixels.extend(
                draws.into_iter().filter(|z| z.abs() <= 2.).map(|z| (127. + 60. * z).round() as u8),
            );
        }
        Ok(Self { image: Image::new(pixels, height, width, channels)?, len, classes })
    }
}

impl Dataset for SyntheticImages {
    type Item = (Image, u32);

    fn len(&self) -> usize {
        self.len
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Self::Item> {
        check_index(index, self.len).map(|()| (self.image.clone(), (index % self.classes) as u32))
    }
}
