use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;

use super::bytes::Bytes;
use crate::data::dataset::{check_index, hash_known, hash_numbers};
use crate::data::image::pixel_count;
use crate::data::inputs::unless_discrete;
use crate::data::{Dataset, Image};
use crate::nn::Rng;
use crate::{Error, Result};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Deflate cannot shrink anything by more.
const MAX_COMPRESSION: u64 = 1032;
const UNSIGNED_BYTES: u8 = 0x08;

/// Grey images and their labels in a pair of IDX files, MNIST's format, gzipped or not.
#[derive(Debug)]
pub struct IdxDataset {
    images: Array,
    labels: Array,
    fingerprint: u64,
}

#[derive(Debug)]
struct Array {
    bytes: Bytes,
    /// Of the elements, within `bytes`.
    start: u64,
    dims: Vec<usize>,
}

impl IdxDataset {
    /// Opens the two files, and checks that they are whole and belong together.
    pub fn open(images: impl AsRef<Path>, labels: impl AsRef<Path>) -> Result<Self> {
        Self::pair(Array::open(images.as_ref(), IMAGES)?, Array::open(labels.as_ref(), LABELS)?)
    }

    /// [`Self::open`] for files that are in memory; errors call them `name`.
    pub fn from_bytes(name: &str, images: &[u8], labels: &[u8]) -> Result<Self> {
        let unpack =
            |bytes: &[u8], kind| Array::unpack(Path::new(name), bytes, bytes.len() as u64, kind);
        Self::pair(unpack(images, IMAGES)?, unpack(labels, LABELS)?)
    }

    fn pair(images: Array, labels: Array) -> Result<Self> {
        if images.dims[0] != labels.dims[0] {
            return Err(Error::Data(format!(
                "{:?} has {} images but {:?} has {} labels",
                images.bytes.path, images.dims[0], labels.bytes.path, labels.dims[0]
            )));
        }
        pixel_count(images.dims[1], images.dims[2])
            .map_err(|error| Error::Data(format!("{:?}: {error}", images.bytes.path)))?;
        let fingerprint = hash_numbers([
            images.bytes.fingerprint(images.start)?,
            labels.bytes.fingerprint(labels.start)?,
        ]);
        Ok(Self { images, labels, fingerprint })
    }

    /// The height and width of the images.
    pub fn image_size(&self) -> (usize, usize) {
        (self.images.dims[1], self.images.dims[2])
    }

    /// Refuses a label that is not below `classes`, now and not in the middle of an epoch.
    pub fn check_labels(&self, classes: usize) -> Result<()> {
        const BLOCK: usize = 1 << 16;
        for first in (0..self.len()).step_by(BLOCK) {
            let labels = self
                .labels
                .bytes
                .read(self.labels.start + first as u64, BLOCK.min(self.len() - first))?;
            if let Some((index, label)) =
                (first..).zip(labels).find(|(_, label)| usize::from(*label) >= classes)
            {
                let path = &self.labels.bytes.path;
                return Err(Error::Data(format!(
                    "{path:?}: label {label} of sample {index} is outside the {classes} classes"
                )));
            }
        }
        Ok(())
    }
}

impl Dataset for IdxDataset {
    type Item = (Image, u32);

    fn len(&self) -> usize {
        self.labels.dims[0]
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Self::Item> {
        check_index(index, self.len())?;
        let (height, width) = self.image_size();
        let record = |array: &Array, len: usize| {
            array.bytes.read(array.start + index as u64 * len as u64, len)
        };
        Ok((
            Image::new(record(&self.images, height * width)?, height, width, 1)?,
            record(&self.labels, 1)?[0].into(),
        ))
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn whole_hash(&self) -> Option<u64> {
        hash_known([&self.images, &self.labels].map(|array| array.bytes.whole_hash(array.start)))
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        let (Array { bytes, start, .. }, (height, width)) = (&self.images, self.image_size());
        Ok(bytes.record_hashes(*start, height * width, 0)?.and_then(unless_discrete))
    }
}

/// What an array holds, and its rank.
type Kind = (&'static str, u8);
const IMAGES: Kind = ("images", 3);
const LABELS: Kind = ("labels", 1);

impl Array {
    fn open(path: &Path, kind: Kind) -> Result<Self> {
        let bytes = Bytes::open(path)?;
        let mut reader =
            BufReader::with_capacity(1 << 16, File::open(path).map_err(Error::io("open", path))?);
        if reader.fill_buf().map_err(Error::io("read", path))?.starts_with(&GZIP_MAGIC) {
            return Self::unpack(path, reader, bytes.len, kind);
        }
        let dims = read_header(path, &mut reader, kind)?;
        Self { bytes, start: 4 + 4 * dims.len() as u64, dims }.checked()
    }

    fn unpack(path: &Path, mut reader: impl BufRead, packed_len: u64, kind: Kind) -> Result<Self> {
        let is_gzip = reader.fill_buf().map_err(Error::io("read", path))?.starts_with(&GZIP_MAGIC);
        let mut reader: Box<dyn Read> =
            if is_gzip { Box::new(MultiGzDecoder::new(reader)) } else { Box::new(reader) };
        let dims = read_header(path, &mut reader, kind)?;
        if element_count(&dims) / MAX_COMPRESSION > packed_len {
            return Err(Error::Data(format!(
                "{path:?} claims a size of {dims:?}, which its {packed_len} bytes cannot hold"
            )));
        }
        // Asking for one byte more finds trailing data, and makes gzip verify its checksum.
        Self { bytes: Bytes::unpack(path, reader, element_count(&dims) + 1)?, start: 0, dims }
            .checked()
    }

    fn checked(self) -> Result<Self> {
        let (path, dims, found) = (&self.bytes.path, &self.dims, self.bytes.len - self.start);
        match element_count(dims) {
            expected if found < expected => Err(Error::Data(format!(
                "{path:?} is truncated: a size of {dims:?} takes {expected} bytes, and it has {found}"
            ))),
            expected if found > expected => {
                Err(Error::Data(format!("{path:?} has more data than its size of {dims:?}")))
            }
            _ => Ok(self),
        }
    }
}

fn element_count(dims: &[usize]) -> u64 {
    dims.iter().fold(1, |count, &dim| count.saturating_mul(dim as u64))
}

fn read_header(path: &Path, reader: &mut impl Read, (content, rank): Kind) -> Result<Vec<usize>> {
    let mut next_word = || {
        let mut word = [0; 4];
        reader
            .read_exact(&mut word)
            .map_err(|error| Error::Data(format!("{path:?} has no whole IDX header: {error}")))?;
        Ok(word)
    };
    let (magic, expected) = (next_word()?, [0, 0, UNSIGNED_BYTES, rank]);
    if magic != expected {
        return Err(Error::Data(format!(
            "{path:?} is not an IDX file of eight-bit {content}: it starts with {magic:02x?}, not {expected:02x?}"
        )));
    }
    (0..rank).map(|_| next_word().map(|word| u32::from_be_bytes(word) as usize)).collect()
}
