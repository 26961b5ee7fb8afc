//! Reading and writing safetensors files, with or without a checkpoint's header.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytemuck::Pod;
use candle_core::safetensors::Load;
use candle_core::{DType, Device, Tensor, WithDType};
use half::{bf16, f16};
use parking_lot::Mutex;
use safetensors::tensor::{Metadata, TensorInfo, TensorView};
use safetensors::{Dtype, View};
use xxhash_rust::xxh3::Xxh3;

use super::{FORMAT_VERSION, Header, Tensors, migrate};
use crate::nn::internal::prefer_huge_pages;
use crate::tensors::{Deferred, DeferredTensors, defer_all, with_bytes};
use crate::{Error, Result, files, json};

const VERSION_KEY: &str = "format_version";
const HEADER_KEY: &str = "candle_lightning";
pub(crate) const CHECKSUM_KEY: &str = "checksum";
/// What stands in for the checksum while it is computed.
const BLANK_CHECKSUM: &str = "0000000000000000";
/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// Few enough bytes to stay in the cache.
const HASHED_AT_ONCE: usize = 1 << 18;

/// The metadata of a safetensors file.
pub(crate) type Texts = BTreeMap<String, String>;

/// Where the digits of the checksum start in the JSON of a header. Quotes inside other strings are
/// escaped, so the key cannot be mistaken.
fn checksum_offset(json: &[u8]) -> Option<usize> {
    let key = format!("\"{CHECKSUM_KEY}\":\"");
    let start = json.windows(key.len()).position(|window| window == key.as_bytes())? + key.len();
    (start + BLANK_CHECKSUM.len() <= json.len()).then_some(start)
}

/// Writes a checkpoint.
pub(crate) fn write(path: &Path, header: &Header, tensors: Tensors) -> Result<()> {
    let metadata = [
        (VERSION_KEY.into(), FORMAT_VERSION.to_string()),
        (HEADER_KEY.into(), serde_json::to_string(header).map_err(Error::other)?),
    ];
    write_with_checksum(path, metadata.into(), tensors)
}

pub(super) fn write_with_checksum(
    path: &Path,
    mut metadata: Texts,
    tensors: Tensors,
) -> Result<()> {
    metadata.insert(CHECKSUM_KEY.into(), BLANK_CHECKSUM.into());
    write_plain(path, metadata, defer_all(tensors))
}

/// Writes any safetensors file: atomically, a tensor at a time, and the same bytes each time. Each tensor is dropped
/// once it is written. A blank checksum among the `metadata` is filled in.
pub(crate) fn write_plain(
    path: &Path,
    mut metadata: Texts,
    tensors: DeferredTensors,
) -> Result<()> {
    metadata.insert("format".into(), "pt".into());
    // Wider elements first, so that every tensor is aligned.
    let mut ordered: Vec<_> = tensors.into_iter().collect();
    ordered.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype.size_in_bytes()));
    let mut end = 0;
    let mut describe = |(name, tensor): &(String, Deferred)| {
        let start = end;
        end += tensor.bytes();
        let shape = tensor.shape.dims().to_vec();
        (name.clone(), TensorInfo { dtype: tensor.dtype.into(), shape, data_offsets: (start, end) })
    };
    let layout =
        Metadata::new(None, ordered.iter().map(&mut describe).collect()).map_err(Error::other)?;
    let mut layout = serde_json::to_value(&layout).map_err(Error::other)?;
    layout["__metadata__"] = serde_json::json!(metadata);
    let mut json = serde_json::to_vec(&layout).map_err(Error::other)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() as u64 > MAX_HEADER_BYTES {
        return Err(Error::checkpoint(
            path,
            "its header would exceed 100 MB; keep a callback's large state in tensors",
        ));
    }

    files::write_atomically(path, |file| {
        let mut hash = Xxh3::new();
        let mut put = |bytes: &[u8]| {
            hash.update(bytes);
            file.write_all(bytes)
        };
        put(&(json.len() as u64).to_le_bytes())?;
        put(&json)?;
        for (_, tensor) in ordered {
            let written = tensor.read().and_then(|tensor| with_bytes(&tensor, &mut put));
            written.map_err(io::Error::other)??;
        }
        let is_blank = metadata.get(CHECKSUM_KEY).is_some_and(|sum| sum == BLANK_CHECKSUM);
        if let Some(offset) = checksum_offset(&json).filter(|_| is_blank) {
            file.seek(SeekFrom::Start(8 + offset as u64))?;
            write!(file, "{:016x}", hash.digest())?;
        }
        Ok(())
    })
}

/// A file whose header has been read.
struct Opened {
    reader: BufReader<File>,
    json: Vec<u8>,
    layout: Metadata,
    header: Option<Header>,
}

fn open(path: &Path) -> Result<Opened> {
    let refuse = |reason: String| Error::checkpoint(path, reason);
    let file = File::open(path).map_err(Error::io("open", path))?;
    let (len, mut reader) =
        (file.metadata().map_err(Error::io("open", path))?.len(), BufReader::new(file));
    let mut prefix = [0; 8];
    reader
        .read_exact(&mut prefix)
        .map_err(|error| refuse(format!("it is truncated or not a safetensors file: {error}")))?;
    let json_len = u64::from_le_bytes(prefix);
    if json_len > MAX_HEADER_BYTES.min(len.saturating_sub(8)) {
        return Err(refuse(format!(
            "it is truncated or not a safetensors file: it has {len} bytes and claims a header of {json_len}"
        )));
    }
    let mut json = vec![0; json_len as usize];
    reader.read_exact(&mut json).map_err(Error::io("read", path))?;
    let layout: Metadata = serde_json::from_slice(&json)
        .map_err(|error| refuse(format!("its header is damaged: {error}")))?;
    let expected = (8 + json_len).saturating_add(layout.data_len() as u64);
    if len != expected {
        return Err(refuse(format!(
            "it is truncated or damaged: it has {len} bytes instead of {expected}"
        )));
    }
    let entry = |key| layout.metadata().as_ref().and_then(|metadata| metadata.get(key));
    let mut header = match (
        entry(VERSION_KEY).and_then(|version| version.parse::<u32>().ok()),
        entry(HEADER_KEY),
    ) {
        (Some(version), Some(_)) if version > FORMAT_VERSION => {
            return Err(refuse(format!(
                "it has format version {version}, newer than this release's {FORMAT_VERSION}; upgrade candle-lightning"
            )));
        }
        (Some(version), Some(header)) => Some(
            migrate::read_header(header, version)
                .map_err(|error| refuse(format!("its header is damaged: {error}")))?,
        ),
        (None, Some(_)) => {
            return Err(refuse("its header is damaged: it has no format version".into()));
        }
        (Some(_), None) if entry(CHECKSUM_KEY).is_some() => {
            return Err(refuse("its header is damaged: the run's state is missing".into()));
        }
        (_, None) => None,
    };
    // It is compared with a section that is redacted, and older files have it as it was given.
    if let Some(data) = header.as_mut().and_then(|header| header.config.get_mut("data")) {
        *data = json::redacted(data);
    }
    Ok(Opened { reader, json, layout, header })
}

/// The header alone, which is quick but does not verify the checksum.
pub(crate) fn read_header(path: &Path) -> Result<Option<Header>> {
    // To open a pipe would wait for a writer.
    if path.metadata().is_ok_and(|found| !found.is_file()) {
        return Ok(None);
    }
    open(path).map(|opened| opened.header)
}

/// [`read_header`], and the metadata.
pub(crate) fn read_metadata(path: &Path) -> Result<(Option<Header>, Texts)> {
    open(path).map(|Opened { header, layout, .. }| {
        (header, layout.metadata().clone().into_iter().flatten().collect())
    })
}

/// What is checked beyond a file's header and length.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verify {
    Checksum,
    Nothing,
}

/// The header, if it is a checkpoint, and the tensors of that or of a shard.
pub(super) fn read(path: &Path, verify: Verify) -> Result<(Option<Header>, DeferredTensors)> {
    let mut opened = open(path)?;
    let is_ours = opened.header.is_some() || checksum_offset(&opened.json).is_some();
    if verify == Verify::Checksum
        && is_ours
        && !opened.has_its_checksum().map_err(Error::io("read", path))?
    {
        return Err(Error::checkpoint(
            path,
            "it is damaged: its checksum does not match its content",
        ));
    }
    let header = opened.header.take();
    let defer = |(name, entry): (String, Entry)| Ok((name, entry.deferred(path)?));
    Ok((header, opened.entries().into_iter().map(defer).collect::<Result<_>>()?))
}

impl Opened {
    fn has_its_checksum(&mut self) -> io::Result<bool> {
        let mut json = self.json.clone();
        let Some(at) = checksum_offset(&json) else { return Ok(false) };
        let recorded: Vec<_> =
            json.splice(at..at + BLANK_CHECKSUM.len(), BLANK_CHECKSUM.bytes()).collect();
        let mut hash = Xxh3::new();
        hash.update(&(json.len() as u64).to_le_bytes());
        hash.update(&json);
        hash_next(&mut self.reader, self.layout.data_len(), &mut hash)?;
        Ok(recorded == format!("{:016x}", hash.digest()).into_bytes())
    }

    fn entries(self) -> BTreeMap<String, Entry> {
        let Self { reader, json, layout, .. } = self;
        let file = Arc::new(Mutex::new(reader.into_inner()));
        let entry = |(name, info): (String, &TensorInfo)| {
            let start = (8 + json.len() + info.data_offsets.0) as u64;
            (name.clone(), Entry { file: file.clone(), name, info: info.clone(), start })
        };
        layout.tensors().into_iter().map(entry).collect()
    }
}

fn hash_next(reader: &mut impl Read, len: usize, hash: &mut Xxh3) -> io::Result<()> {
    let mut buffer = vec![0; len.min(HASHED_AT_ONCE)];
    for offset in (0..len).step_by(HASHED_AT_ONCE) {
        let piece = &mut buffer[..(len - offset).min(HASHED_AT_ONCE)];
        reader.read_exact(piece)?;
        hash.update(piece);
    }
    Ok(())
}

/// A tensor that is still in its file.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// It stays open, so the tensors belong together even if the file is replaced meanwhile.
    file: Arc<Mutex<File>>,
    name: String,
    info: TensorInfo,
    start: u64,
}

impl Entry {
    pub fn read(&self) -> candle_core::Result<Tensor> {
        let mut file = self.file.lock();
        file.seek(SeekFrom::Start(self.start))?;
        match self.info.dtype {
            Dtype::F32 => read_in_place::<f32>(&mut file, &self.info.shape),
            Dtype::BF16 => read_in_place::<bf16>(&mut file, &self.info.shape),
            Dtype::F16 => read_in_place::<f16>(&mut file, &self.info.shape),
            _ => {
                let bytes = read_bytes(&mut *file, &self.info)?;
                to_tensor(&self.name, &self.info, &bytes).map_err(candle_core::Error::Msg)
            }
        }
    }

    /// Gives `hash` the bytes of the tensor, without the copies that it takes to make one.
    pub fn hash_into(&self, hash: &mut Xxh3) -> candle_core::Result<()> {
        // The one type that Candle converts as it loads.
        if self.info.dtype == Dtype::U16 {
            hash.update(&self.read()?.data());
            return Ok(());
        }
        let mut file = self.file.lock();
        file.seek(SeekFrom::Start(self.start))?;
        let (start, end) = self.info.data_offsets;
        Ok(hash_next(&mut *file, end - start, hash)?)
    }

    /// It was written to `path` by this crate, and so has one of Candle's types.
    fn deferred(self, path: &Path) -> Result<Deferred> {
        let dtype = DType::try_from(self.info.dtype).map_err(|why| Error::checkpoint(path, why))?;
        let (shape, path) = (self.info.shape.clone().into(), path.to_owned());
        Ok(Deferred::in_ranges(dtype, shape, move |elements: Range<usize>| {
            let size = dtype.size_in_bytes();
            let part = Self {
                info: TensorInfo {
                    dtype: self.info.dtype,
                    shape: vec![elements.len()],
                    data_offsets: (0, elements.len() * size),
                },
                start: self.start + (elements.start * size) as u64,
                ..self.clone()
            };
            part.read().map_err(|why| Error::checkpoint(&path, why))
        }))
    }
}

/// The tensors of a file that is no checkpoint, to be read later.
pub(crate) fn list(path: &Path) -> Result<BTreeMap<String, Entry>> {
    open(path).map(Opened::entries)
}

/// Reads into the tensor's own memory. Candle's loader would copy the bytes once more.
fn read_in_place<T: WithDType + Pod>(
    file: &mut File,
    dims: &[usize],
) -> candle_core::Result<Tensor> {
    let mut values = bytemuck::zeroed_vec::<T>(dims.iter().product());
    prefer_huge_pages(&mut values);
    file.read_exact(bytemuck::cast_slice_mut(&mut values))?;
    Tensor::from_vec(values, dims, &Device::Cpu)
}

fn read_bytes(reader: &mut impl Read, info: &TensorInfo) -> io::Result<Vec<u8>> {
    let (start, end) = info.data_offsets;
    let mut bytes = vec![0; end.saturating_sub(start)];
    reader.read_exact(&mut bytes).map(|()| bytes)
}

fn to_tensor(name: &str, info: &TensorInfo, bytes: &[u8]) -> Result<Tensor, String> {
    let view = TensorView::new(info.dtype, info.shape.clone(), bytes).map_err(io::Error::other);
    let tensor = view.and_then(|view| view.load(&Device::Cpu).map_err(io::Error::other));
    tensor.map_err(|error| format!("tensor {name:?} is unreadable: {error}"))
}
