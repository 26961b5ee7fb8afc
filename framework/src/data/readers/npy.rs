//! NumPy's arrays, alone in a `.npy` file or several in a `.npz` archive.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use candle_core::{Device, Tensor, WithDType};
use half::f16;
use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use super::bytes::{Bytes, zeros};
use super::precision::{self, Spoiled};
use crate::data::Dataset;
use crate::data::dataset::{check_index, hash_numbers};
use crate::data::inputs::unless_discrete;
use crate::error::catch;
use crate::json::abridged;
use crate::nn::Rng;
use crate::{Error, Result};

const ZIP: &[u8] = b"PK";
/// NumPy itself reads no header of more than 10,000 bytes.
const HEAD_BYTES: usize = 1 << 17;

/// The rows of a NumPy array along its first axis, read from disk as they are loaded.
///
/// Floats become f32 [unless asked otherwise](Self::keep_f64), bytes and booleans u8, and other integers
/// i64. Float64 that f32 would spoil, such as Unix times, is refused instead. An array in Fortran's order is held in memory.
///
/// ```no_run
/// use candle_lightning::data::{DataLoader, Dataset, NpyDataset};
///
/// let inputs = NpyDataset::from_npz("digits.npz", "x")?;
/// let labels = NpyDataset::from_npz("digits.npz", "y")?;
/// let loader = DataLoader::new(inputs.zip(labels)?, 32);
/// # Ok::<(), candle_lightning::Error>(())
/// ```
#[derive(Debug)]
pub struct NpyDataset {
    bytes: Bytes,
    /// Of the elements, within `bytes`.
    start: u64,
    dims: Vec<usize>,
    element: Element,
    fingerprint: u64,
}

/// How the numbers are stored.
#[derive(Clone, Copy, Debug)]
struct Element {
    kind: TypeChar,
    bytes: usize,
    is_big_endian: bool,
    keeps_f64: bool,
    /// What a sample of the array has shown of turning it into f32.
    spoiled: Option<Spoiled>,
}

/// What the start of a file says.
struct Header {
    /// Of the elements.
    start: u64,
    dims: Vec<usize>,
    element: Element,
    order: Order,
}

impl Header {
    /// From the `head` of a file that is `file_len` bytes long.
    fn read(head: &[u8], file_len: u64) -> Result<Self> {
        // The parser would allocate whatever length a header of version 2 or 3 claims.
        if let [0x93, _, _, _, _, _, 2 | 3, _, a, b, c, d, ..] = *head
            && u32::from_le_bytes([a, b, c, d]) as usize > head.len()
        {
            return Err(Error::other("its header is cut short or too long"));
        }
        let mut rest = head;
        let header = catch(|| NpyHeader::from_reader(&mut rest).map_err(Error::other))?;
        let start = (head.len() - rest.len()) as u64;
        let element = Element::of(header.dtype())?;
        let dims: Vec<_> = header.shape().iter().map(|&len| len as usize).collect();
        if dims.is_empty() || dims.contains(&0) {
            return Err(Error::other(format!("an array of {dims:?} has no samples")));
        }
        let len = dims.iter().fold(element.bytes, |len, &dim| len.saturating_mul(dim));
        let found = file_len.saturating_sub(start);
        if len as u64 != found {
            return Err(Error::other(format!(
                "an array of {dims:?} takes {len} bytes, but there are {found}"
            )));
        }
        Ok(Self { start, dims, element, order: header.order() })
    }
}

impl NpyDataset {
    /// The array in a `.npy` file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let bytes = Bytes::open(path)?;
        if bytes.read(0, ZIP.len()).is_ok_and(|head| head == ZIP) {
            return Err(Error::Data(format!(
                "{path:?} is an archive; choose one of its arrays with NpyDataset::from_npz"
            )));
        }
        Self::read(bytes).map_err(|error| Error::Data(format!("cannot read {path:?}: {error}")))
    }

    /// The array called `name` in a `.npz` file, compressed or not. A large one is unpacked into a
    /// temporary file.
    pub fn from_npz(path: impl AsRef<Path>, name: &str) -> Result<Self> {
        let path = path.as_ref();
        let file = File::open(path).map_err(Error::io("open", path))?;
        let mut archive = zip::ZipArchive::new(BufReader::new(file))
            .map_err(|error| Error::Data(format!("{path:?} is not a whole .npz file: {error}")))?;
        let Some(index) = archive.index_for_name(&format!("{name}.npy")) else {
            let members: Vec<_> = archive.file_names().flatten().collect();
            let names: Vec<_> = members.iter().filter_map(|one| one.strip_suffix(".npy")).collect();
            return Err(Error::Data(format!(
                "{path:?} has no array {name:?}, only [{}]",
                abridged(&names, ", ")
            )));
        };
        let mut read = || {
            let mut member = archive.by_index(index).map_err(Error::other)?;
            let len = member.size();
            // What is no array is refused before gigabytes of it are unpacked.
            let mut head = Vec::new();
            (&mut member).take(HEAD_BYTES as u64).read_to_end(&mut head).map_err(Error::other)?;
            Header::read(&head, len)?;
            // Its checksum is tested only by reading past its end.
            Self::read(Bytes::unpack(path, head.chain(member), len.saturating_add(1))?)
        };
        read().map_err(|error| Error::Data(format!("cannot read {name:?} of {path:?}: {error}")))
    }

    fn read(mut bytes: Bytes) -> Result<Self> {
        let head = bytes.read_at_most(0, HEAD_BYTES)?;
        let Header { mut start, dims, mut element, order } = Header::read(&head, bytes.len)?;
        if order == Order::Fortran {
            let by_column = bytes.read_at_most(start, usize::MAX)?;
            let by_row = to_row_major(&by_column, &dims, element.bytes).map_err(Error::other)?;
            bytes = Bytes::in_memory(&bytes.path, by_row);
            start = 0;
        }
        element.spoiled = element.find_spoiled(&bytes, start)?;
        let shape = dims.iter().map(|&len| len as u64);
        let fingerprint = hash_numbers(shape.chain([bytes.fingerprint(start)?]));
        Ok(Self { bytes, start, dims, element, fingerprint })
    }

    /// Gives float64 as f64. An f32 has seven digits, which is too few for the likes of Unix times: subtract
    /// their start first, and then convert them.
    pub fn keep_f64(mut self) -> Self {
        self.element.keeps_f64 = true;
        self
    }

    /// The array's shape.
    pub fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// All of the array: to take its mean, say, or to cut windows out of a series.
    pub fn to_tensor(&self) -> Result<Tensor> {
        self.elements(0, &self.dims)
    }

    /// A tensor of these `dims`, from the element at `first` on.
    fn elements(&self, first: usize, dims: &[usize]) -> Result<Tensor> {
        let size = self.element.bytes;
        let len = dims.iter().product::<usize>() * size;
        let bytes = self.bytes.read(self.start + (first * size) as u64, len)?;
        let tensor = self.element.decode(bytes);
        let tensor =
            tensor.map_err(|error| Error::Data(format!("{:?}: {error}", self.bytes.path)))?;
        Ok(tensor.reshape(dims)?)
    }
}

impl Element {
    fn of(dtype: DType) -> Result<Self> {
        if let DType::Plain(plain) = &dtype
            && let (TypeChar::Float, 2 | 4 | 8)
            | (TypeChar::Int | TypeChar::Uint, 1 | 2 | 4 | 8)
            | (TypeChar::Bool, 1) = (plain.type_char(), plain.size_field())
        {
            return Ok(Self {
                kind: plain.type_char(),
                bytes: plain.size_field() as usize,
                is_big_endian: plain.endianness() == Endianness::Big,
                keeps_f64: false,
                spoiled: None,
            });
        }
        let remedy = match &dtype {
            DType::Plain(plain) if plain.type_char() == TypeChar::Object => {
                "pad arrays of different lengths into one, and save their lengths beside it"
            }
            DType::Plain(plain) if plain.type_char() == TypeChar::Complex => {
                "save its real and its imaginary part"
            }
            DType::Plain(_) => "save it after astype(\"float32\") or astype(\"int64\")",
            _ => "save each of its fields as an array",
        };
        Err(Error::other(format!(
            "its elements are {}, and not plain numbers; {remedy}",
            dtype.descr()
        )))
    }

    /// Looks at a few places among the elements, which lie from `start` on.
    fn find_spoiled(self, bytes: &Bytes, start: u64) -> Result<Option<Spoiled>> {
        const PLACES: u64 = 8;
        const PLACE_BYTES: usize = 1 << 16;
        if (self.kind, self.bytes) != (TypeChar::Float, 8) {
            return Ok(None);
        }
        let read = if self.is_big_endian { f64::from_be_bytes } else { f64::from_le_bytes };
        let spacing = ((bytes.len - start) / 8).div_ceil(PLACES) as usize * 8;
        for offset in (start..bytes.len).step_by(spacing.max(PLACE_BYTES)) {
            let place = bytes.read_at_most(offset, PLACE_BYTES)?;
            let spoiled = Spoiled::among(place.as_chunks().0.iter().map(|&one| read(one)));
            if spoiled.is_some() {
                return Ok(spoiled);
            }
        }
        Ok(None)
    }

    /// A flat tensor.
    fn decode(self, mut bytes: Vec<u8>) -> Result<Tensor> {
        fn each<const N: usize, T: WithDType>(
            bytes: &[u8],
            read: impl Fn([u8; N]) -> T,
        ) -> Result<Tensor> {
            let (elements, _) = bytes.as_chunks();
            Ok(Tensor::from_iter(elements.iter().map(|&element| read(element)), &Device::Cpu)?)
        }
        if self.is_big_endian {
            bytes.chunks_mut(self.bytes).for_each(<[u8]>::reverse);
        }
        let bytes = &bytes[..];
        let has_top_bit = |element: &[u8]| element[7] >= 0x80;
        match (self.kind, self.bytes) {
            (TypeChar::Float, 2) => each(bytes, |one| f16::from_le_bytes(one).to_f32()),
            (TypeChar::Float, 4) => each(bytes, f32::from_le_bytes),
            (TypeChar::Float, _) if self.keeps_f64 => each(bytes, f64::from_le_bytes),
            (TypeChar::Float, _) => {
                let numbers = bytes.as_chunks().0.iter().map(|&one| f64::from_le_bytes(one));
                let numbers: Result<Vec<_>, _> =
                    numbers.map(|number| precision::to_f32(number, || self.spoiled)).collect();
                let remedy = "read it with keep_f64, and shift or scale it before you convert it";
                let numbers = numbers.map_err(|why| Error::other(format!("{why}; {remedy}")))?;
                Ok(Tensor::new(numbers, &Device::Cpu)?)
            }
            (TypeChar::Int, 1) => each(bytes, |one| i64::from(i8::from_le_bytes(one))),
            (TypeChar::Int, 2) => each(bytes, |one| i64::from(i16::from_le_bytes(one))),
            (TypeChar::Int, 4) => each(bytes, |one| i64::from(i32::from_le_bytes(one))),
            (_, 1) => each(bytes, u8::from_le_bytes),
            (_, 2) => each(bytes, |one| i64::from(u16::from_le_bytes(one))),
            (_, 4) => each(bytes, |one| i64::from(u32::from_le_bytes(one))),
            (TypeChar::Uint, _) if bytes.chunks(8).any(has_top_bit) => {
                Err(Error::other("one of its integers is too large for an i64"))
            }
            _ => each(bytes, i64::from_le_bytes),
        }
    }
}

/// Reorders elements of this `size` whose first axis varies fastest, so that their last one does.
fn to_row_major(by_column: &[u8], dims: &[usize], size: usize) -> io::Result<Vec<u8>> {
    let mut by_row = zeros(by_column.len())?;
    for (position, element) in by_row.chunks_mut(size).enumerate() {
        let mut rest = position;
        let mut source = 0;
        for &len in dims.iter().rev() {
            source = source * len + rest % len;
            rest /= len;
        }
        element.copy_from_slice(&by_column[source * size..][..size]);
    }
    Ok(by_row)
}

impl Dataset for NpyDataset {
    type Item = Tensor;

    fn len(&self) -> usize {
        self.dims[0]
    }

    fn get(&self, index: usize, _: &mut Rng) -> Result<Tensor> {
        check_index(index, self.len())?;
        let row = &self.dims[1..];
        self.elements(index * row.iter().product::<usize>(), row)
    }

    fn fingerprint(&self) -> u64 {
        self.fingerprint
    }

    fn whole_hash(&self) -> Option<u64> {
        self.bytes.whole_hash(self.start)
    }

    fn sample_hashes(&self) -> Result<Option<Vec<u64>>> {
        let row_bytes = self.dims[1..].iter().product::<usize>() * self.element.bytes;
        Ok(self.bytes.record_hashes(self.start, row_bytes, 0)?.and_then(unless_discrete))
    }
}
