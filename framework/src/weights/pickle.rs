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
use candle_core::{DType, Device, Tensor, bail};
use zip::ZipArchive;

use crate::error::catch;
use crate::nn::internal::Stored;
use crate::nn::memory;
use crate::{Error, Result};

/// A tensor takes about 150 bytes of it.
const MAX_PICKLE_BYTES: u64 = 16 << 20;
/// A tensor within a dictionary is about 10 objects deep.
const MAX_DEPTH: usize = 64;

/// Candle describes no tensor of these types. Where it has no such type, the next wider holds the values.
const OTHER_STORAGES: [(&str, Elements); 4] = [
    ("BoolStorage", Elements::Plain(DType::U8)),
    ("CharStorage", Elements::SignedBytes),
    ("ShortStorage", Elements::Plain(DType::I16)),
    ("IntStorage", Elements::Plain(DType::I32)),
];

#[derive(Clone, Copy)]
enum Elements {
    Plain(DType),
    SignedBytes,
}

impl Elements {
    fn size_in_bytes(self) -> usize {
        match self {
            Self::Plain(dtype) => dtype.size_in_bytes(),
            Self::SignedBytes => 1,
        }
    }
}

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
    let entry = |(info, elements): (TensorInfo, Elements)| {
        let path = path.to_owned();
        let name = info.name.clone();
        let read = move || match read_tensor(&path, &info, elements) {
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

/// The tensors at the top level. Complex and quantized ones are left out; a model that needs one names it as missing.
fn describe(path: &Path) -> candle_core::Result<Vec<(TensorInfo, Elements)>> {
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
    let tensor = |(name, mut value): (Object, Object)| {
        let elements = disguise_as_bytes(&mut value);
        let info = value.into_tensor_info(name, Path::new(&storages)).ok()??;
        let elements = elements.unwrap_or(Elements::Plain(info.dtype));
        Some((info, elements))
    };
    Ok(top.dict().unwrap_or_default().into_iter().filter_map(tensor).collect())
}

/// Makes a `tensor` of one of the [`OTHER_STORAGES`] pass for one of bytes, and returns what it has in truth.
fn disguise_as_bytes(tensor: &mut Object) -> Option<Elements> {
    match tensor {
        Object::Class { class_name, .. } => {
            let (_, elements) = OTHER_STORAGES.into_iter().find(|(name, _)| name == class_name)?;
            *class_name = "ByteStorage".into();
            Some(elements)
        }
        Object::Tuple(items) => items.iter_mut().find_map(disguise_as_bytes),
        Object::Reduce { args: inner, .. } | Object::PersistentLoad(inner) => {
            disguise_as_bytes(inner)
        }
        _ => None,
    }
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
fn read_tensor(path: &Path, info: &TensorInfo, elements: Elements) -> candle_core::Result<Tensor> {
    let (dims, strides) = (info.layout.dims(), info.layout.stride());
    if dims.len() != strides.len() {
        bail!("it has the shape {dims:?} and the strides {strides:?}")
    }
    let mut stored_axes = Vec::from_iter(0..dims.len());
    stored_axes.sort_by_key(|&axis| Reverse(strides[axis]));
    let mut count = 1usize;
    for &axis in stored_axes.iter().rev() {
        if dims[axis] > 1 && strides[axis] != count && !dims.contains(&0) {
            bail!("its shape {dims:?} has the strides {strides:?}; save it contiguous")
        }
        count = count.saturating_mul(dims[axis]);
    }
    // Candle gives this offset in bytes of the type that it was shown.
    let first = info.layout.start_offset() / info.dtype.size_in_bytes();
    let [start, end] = [first, first.saturating_add(count)]
        .map(|at| at.saturating_mul(elements.size_in_bytes()) as u64);
    let bytes = unpack(&mut open(path)?, &info.path, Some(start..end))?;
    let stored_dims: Vec<_> = stored_axes.iter().map(|&axis| dims[axis]).collect();
    let stored = match elements {
        Elements::Plain(dtype) => {
            Tensor::from_raw_buffer(&bytes, dtype, &stored_dims, &Device::Cpu)?
        }
        Elements::SignedBytes => {
            let values = Vec::from_iter(bytes.iter().map(|&byte| i16::from(byte.cast_signed())));
            Tensor::from_vec(values, stored_dims, &Device::Cpu)?
        }
    };
    let mut axes = Vec::from_iter(0..dims.len());
    axes.sort_by_key(|&position| stored_axes[position]);
    stored.permute(axes)?.contiguous()
}
