//! PyTorch's own files of weights: a zip archive with a pickle that describes the tensors, and a file
//! for each storage. Candle parses the pickle, and runs none of its code.
//!
//! Candle's `PthTensors` is not used, since it checks no checksum and allocates whatever the file says.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::path::Path;

use candle_core::pickle::{Object, OpCode, Stack, TensorInfo};
use candle_core::{Device, Tensor, bail};
use zip::ZipArchive;

use crate::error::catch;
use crate::nn::{Stored, memory};
use crate::{Error, Result};

/// A tensor takes about 150 bytes of it.
const MAX_PICKLE_BYTES: u64 = 16 << 20;
/// A tensor within a dictionary is about 10 objects deep.
const MAX_DEPTH: usize = 64;

type Archive = ZipArchive<BufReader<File>>;

/// Whether `torch.save` wrote the file. Its name need not say so.
pub(super) fn is_pickle(path: &Path) -> Result<bool> {
    const ZIP: &[u8] = b"PK\x03\x04";
    const BEFORE_ZIP: &[u8] = b"\x80\x02\x8a\x0a";
    let mut head = Vec::new();
    let read = File::open(path).and_then(|file| file.take(4).read_to_end(&mut head));
    read.map_err(Error::io("open", path))?;
    if head == BEFORE_ZIP {
        let reason =
            "it is in PyTorch's format from before 1.6; load it in PyTorch and save it again";
        return Err(Error::checkpoint(path, reason));
    }
    Ok(head == ZIP)
}

pub(super) fn list(path: &Path) -> Result<BTreeMap<String, Stored>> {
    let unreadable = |error| {
        Error::checkpoint(path, format!("it is damaged, or no PyTorch state_dict: {error}"))
    };
    let tensors = catch(|| Ok(describe(path)?)).map_err(unreadable)?;
    if tensors.is_empty() {
        let reason = "it has no tensors at its top level; save the model's state_dict() alone";
        return Err(Error::checkpoint(path, reason));
    }
    let entry = |info: TensorInfo| {
        let path = path.to_owned();
        let name = info.name.clone();
        let read = move || match read_tensor(&path, &info) {
            Ok(tensor) => Ok(tensor),
            Err(error) => bail!("cannot read {} from {path:?}: {error}", info.name),
        };
        (name, Stored::new(read))
    };
    Ok(tensors.into_iter().map(entry).collect())
}

fn open(path: &Path) -> candle_core::Result<Archive> {
    Ok(ZipArchive::new(BufReader::new(File::open(path)?)).map_err(io::Error::other)?)
}

/// These `bytes` of a file of the archive, or all of them. All are read, since the checksum is of the whole.
fn unpack(
    archive: &mut Archive,
    name: &str,
    bytes: Option<Range<u64>>,
) -> candle_core::Result<Vec<u8>> {
    let mut file = archive.by_name(name).map_err(io::Error::other)?;
    let size = file.size();
    let Range { start, end } = match bytes {
        Some(bytes) if bytes.end > size => bail!("it needs {} bytes, but has {size}", bytes.end),
        None if size > MAX_PICKLE_BYTES => bail!("{name} is larger than 16 MiB"),
        bytes => bytes.unwrap_or(0..size),
    };
    let len = (end - start) as usize;
    if !memory::fits(len) {
        bail!("{}", memory::refusal("it", len))
    }
    io::copy(&mut file.by_ref().take(start), &mut io::sink())?;
    let mut content = vec![0; len];
    file.read_exact(&mut content)?;
    // PyTorch can be told to compute no checksums.
    if file.crc32() != 0 {
        io::copy(&mut file, &mut io::sink())?;
    }
    Ok(content)
}

/// The tensors at the top level. Those of types that Candle does not read are left out, since old files
/// have masks of booleans; a model that needs one names it as missing.
fn describe(path: &Path) -> candle_core::Result<Vec<TensorInfo>> {
    let mut archive = open(path)?;
    let folder_of = |name: &str| name.strip_suffix("/data.pkl").map(String::from);
    let Some(folder) = archive.file_names().flatten().find_map(|name| folder_of(&name)) else {
        bail!("it has no data.pkl")
    };
    let byte_order = format!("{folder}/byteorder");
    if archive.index_for_name(&byte_order).is_some()
        && unpack(&mut archive, &byte_order, None)? != b"little"
    {
        bail!("its numbers are not little-endian")
    }
    let top = match parse(&unpack(&mut archive, &format!("{folder}/data.pkl"), None)?)? {
        // TorchScript saves a module, whose state is the dictionary.
        Object::Build { args, .. } => *args,
        top => top,
    };
    let storages = format!("{folder}/data");
    let tensor = |(name, value): (Object, Object)| {
        value.into_tensor_info(name, Path::new(&storages)).ok().flatten()
    };
    Ok(top.dict().unwrap_or_default().into_iter().filter_map(tensor).collect())
}

/// Candle copies an object each time that the pickle refers to it, so a few bytes could fill the memory or
/// the stack. It is given one instruction at a time, and what that makes is counted.
fn parse(mut pickle: &[u8]) -> candle_core::Result<Object> {
    let mut allowance = (1 << 20) + 16 * pickle.len();
    let mut stack = Stack::empty();
    loop {
        if let Some((&code, rest)) = pickle.split_first()
            && code == OpCode::BinUnicode as u8
            && let Some((len, text)) = rest.split_first_chunk()
            && u32::from_le_bytes(*len) as usize > text.len()
        {
            bail!("a text in it is longer than the pickle")
        }
        if stack.read(&mut pickle)? {
            return stack.finalize();
        }
        let cost = stack.stack().last().map_or(Some(0), |top| count_objects(top, MAX_DEPTH));
        match cost.and_then(|cost| allowance.checked_sub(cost)) {
            Some(rest) => allowance = rest,
            None => bail!("its objects are too many or too deeply nested"),
        }
    }
}

/// A text counts as the objects that would take its memory. `None` if they are nested beyond `depth`.
fn count_objects(object: &Object, depth: usize) -> Option<usize> {
    let depth = depth.checked_sub(1)?;
    let count = |object| count_objects(object, depth);
    let within = match object {
        Object::Unicode(text) => text.len() / size_of::<Object>(),
        Object::Class { module_name, class_name } => {
            (module_name.len() + class_name.len()) / size_of::<Object>()
        }
        Object::Tuple(items) | Object::List(items) => items.iter().map(count).sum::<Option<_>>()?,
        Object::Dict(entries) => {
            entries.iter().flat_map(|(key, value)| [key, value]).map(count).sum::<Option<_>>()?
        }
        Object::Reduce { callable, args } | Object::Build { callable, args } => {
            count(callable)? + count(args)?
        }
        Object::PersistentLoad(id) => count(id)?,
        _ => 0,
    };
    Some(1 + within)
}

/// A tensor that fills a stretch of its storage, with its axes in any order.
fn read_tensor(path: &Path, info: &TensorInfo) -> candle_core::Result<Tensor> {
    let (dims, strides) = (info.layout.dims(), info.layout.stride());
    if dims.len() != strides.len() {
        bail!("it has the shape {dims:?} and the strides {strides:?}")
    }
    let mut stored_axes = Vec::from_iter(0..dims.len());
    stored_axes.sort_by_key(|&axis| Reverse(strides[axis]));
    let mut elements = 1usize;
    for &axis in stored_axes.iter().rev() {
        if dims[axis] > 1 && strides[axis] != elements && !dims.contains(&0) {
            bail!("its shape {dims:?} has the strides {strides:?}; save it contiguous")
        }
        elements = elements.saturating_mul(dims[axis]);
    }
    // Candle gives this offset in bytes.
    let start = info.layout.start_offset() as u64;
    let end = start.saturating_add(elements.saturating_mul(info.dtype.size_in_bytes()) as u64);
    let bytes = unpack(&mut open(path)?, &info.path, Some(start..end))?;
    let stored_dims: Vec<_> = stored_axes.iter().map(|&axis| dims[axis]).collect();
    let stored = Tensor::from_raw_buffer(&bytes, info.dtype, &stored_dims, &Device::Cpu)?;
    let mut axes = Vec::from_iter(0..dims.len());
    axes.sort_by_key(|&position| stored_axes[position]);
    stored.permute(axes)?.contiguous()
}
