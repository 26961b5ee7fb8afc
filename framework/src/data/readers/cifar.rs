use std::path::Path;

use super::bytes::Bytes;
use crate::data::dataset::{check_index, hash_numbers};
use crate::data::inputs::unless_discrete;
use crate::data::{Dataset, Image};
use crate::nn::Rng;
use crate::{Error, Result};

const SIDE: usize = 32;
const PLANE: usize = SIDE * SIDE;
/// A label, then the red, green and blue planes.
const RECORD: usize = 1 + 3 * PLANE;

/// CIFAR-10 in its binary version.
#[derive(Debug)]
pub struct Cifar10 {
    files: Vec<Bytes>,
    fingerprint: u64,
}

impl Cifar10 {
    /// The five training files in `dir`, or in its `cifar-10-batches-bin` folder.
    pub fn train(dir: impl AsRef<Path>) -> Result<Self> {
        Self::in_folder(dir.as_ref(), (1..=5).map(|number| format!("data_batch_{number}.bin")))
    }

    /// The test file in `dir`, or in its `cifar-10-batches-bin` folder.
    pub fn test(dir: impl AsRef<Path>) -> Result<Self> {
        Self::in_folder(dir.as_ref(), ["test_batch.bin".to_owned()].into_iter())
    }

    fn in_folder(dir: &Path, names: impl Iterator<Item = String>) -> Result<Self> {
        let unpacked = dir.join("cifar-10-batches-bin");
        let dir = if unpacked.is_dir() { &unpacked } else { dir };
        let open = |name: String| match Bytes::open(&dir.join(name))? {
            file if file.len > 0 && file.len.is_multiple_of(RECORD as u64) => Ok(file),
            Bytes { path, len, .. } => Err(Error::Data(format!(
                "{path:?} is truncated or not CIFAR-10's binary version: {len} bytes are not whole records of {RECORD}"
            ))),
        };
        let files: Vec<_> = names.map(open).collect::<Result<_>>()?;
        let fingerprint =
            hash_numbers(files.iter().map(|file| file.fingerprint(0)).collect::<Result<Vec<_>>>()?);
        Ok(Self { files, fingerprint })
    }
}

impl Dataset for Cifar10 {
    type Item = (Image, u32);

    fn len(&self) -> usize {
        self.files.iter().map(|file| (file.len / RECORD as u64) as usize).sum()
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Self::Item> {
        check_index(index, self.len())?;
        let (mut file, mut offset) = (0, index as u64 * RECORD as u64);
        while offset >= self.files[file].len {
            offset -= self.files[file].len;
            file += 1;
        }
        let record = self.files[file].read(offset, RECORD)?;
        if record[0] >= 10 {
            let (path, number) = (&self.files[file].path, offset / RECORD as u64);
            return Err(Error::Data(format!(
                "{path:?}: label {} of record {number} is outside the 10 classes",
                record[0]
            )));
        }
        let pixels: Vec<_> = (1..=PLANE)
            .map(|at| [record[at], record[at + PLANE], record[at + 2 * PLANE]])
            .collect();
        Ok((Image::new(pixels.into_flattened(), SIDE, SIDE, 3)?, record[0].into()))
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn whole_hash(&self) -> Option<u64> {
        let hashes: Option<Vec<_>> = self.files.iter().map(|file| file.whole_hash(0)).collect();
        hashes.map(hash_numbers)
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        let of_pixels = self.files.iter().map(|file| file.record_hashes(0, RECORD, 1));
        let by_file = of_pixels.collect::<Result<Option<Vec<_>>>>()?;
        Ok(by_file.and_then(|by_file| unless_discrete(by_file.concat())))
    }
}
