//! Tensors by name, as checkpoints, exports and exchanges between processes hold them.

mod deferred;
mod pieces;

use std::collections::BTreeMap;
use std::hash::Hash;

use bytemuck::cast_slice;
use candle_core::{DType, Device, Tensor, Var};
pub(crate) use deferred::{
    Deferred, DeferredTensors, constants_of, defer_all, read_all, weights_of,
};
use half::{bf16, f16};
pub(crate) use pieces::{
    cut_into_pieces, join_pieces, kept_constants, kept_of, kept_weights, name_of_piece, read_kept,
    take_pieces,
};
use safetensors::View;
use xxhash_rust::xxh3::Xxh3;

use crate::nn::internal::device;
use crate::nn::{ParamStore, with_slice};
use crate::{Error, Result};

/// Tensors by name.
pub type Tensors = BTreeMap<String, Tensor>;

/// Removes and returns the tensors named `GROUP/NAME`, under `NAME`.
pub(crate) fn take_group<T>(tensors: &mut BTreeMap<String, T>, group: &str) -> BTreeMap<String, T> {
    // '0' is the character after '/', so this range holds exactly the names with the prefix.
    let names = format!("{group}/")..format!("{group}0");
    let prefix_len = names.start.len();
    let members = tensors.extract_if(names, |_, _| true);
    members.map(|(name, tensor)| (name[prefix_len..].to_owned(), tensor)).collect()
}

/// Adds `members` under the names `GROUP/NAME`.
pub(crate) fn put_group(tensors: &mut Tensors, group: &str, members: Tensors) {
    for (name, tensor) in members {
        tensors.insert(format!("{group}/{name}"), tensor);
    }
}

/// A name for each of these `kinds` of thing, with repeats numbered: `adam`, `adam#2`.
pub(crate) fn unique_names<'a>(kinds: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut counts = BTreeMap::new();
    let mut names = Vec::new();
    for kind in kinds {
        let count = counts.entry(kind).or_insert(0);
        *count += 1;
        names.push(if *count == 1 { kind.to_owned() } else { format!("{kind}#{count}") });
    }
    names
}

/// The values of these variables, not copied.
pub(crate) fn values_of(variables: Vec<(String, Var)>) -> Tensors {
    variables.into_iter().map(|(name, variable)| (name, variable.detach())).collect()
}

/// Lends `f` the bytes of `tensor` in row-major order. Those of weights on the CPU are not copied.
pub(crate) fn with_bytes<R>(tensor: &Tensor, f: impl FnOnce(&[u8]) -> R) -> Result<R> {
    Ok(match (tensor.device(), tensor.dtype()) {
        (Device::Cpu, DType::F32) => with_slice::<f32, _>(tensor, |all| f(cast_slice(all)))?,
        (Device::Cpu, DType::BF16) => with_slice::<bf16, _>(tensor, |all| f(cast_slice(all)))?,
        (Device::Cpu, DType::F16) => with_slice::<f16, _>(tensor, |all| f(cast_slice(all)))?,
        _ => f(&tensor.data()),
    })
}

/// A hash of the tensors' values.
pub(crate) fn hash_values(tensors: &DeferredTensors) -> Result<u64> {
    let mut hash = Xxh3::new();
    for tensor in tensors.values() {
        with_bytes(&tensor.read()?, |bytes| hash.update(bytes))?;
    }
    Ok(hash.digest())
}

/// A hash of a tensor's shape and values.
pub(crate) fn hash_tensor(tensor: &Tensor) -> u64 {
    let mut hash = Xxh3::new();
    tensor.dims().hash(&mut hash);
    hash.update(&tensor.data());
    hash.digest()
}

/// Gives each variable the values of its name, which must have its shape.
pub(crate) fn set_all(variables: Vec<(String, Var)>, saved: &Tensors) -> Result<()> {
    for (name, variable) in variables {
        let found = saved.get(&name);
        let Some(values) = found.filter(|values| values.dims() == variable.dims()) else {
            return Err(misfit(&name, found.map(Tensor::dims), &variable));
        };
        variable.set(&device::moved(&values.to_dtype(variable.dtype())?, variable.device())?)?;
    }
    Ok(())
}

fn misfit(name: &str, saved: Option<&[usize]>, variable: &Var) -> Error {
    Error::other(format!("{name} was {saved:?} and is now {:?}", variable.dims()))
}

/// A copy of some replicas' buffers, to undo what steps do to them.
#[derive(Default)]
pub(crate) struct SavedBuffers(Vec<SavedBuffer>);

struct SavedBuffer {
    name: String,
    buffer: Var,
    values: Tensor,
}

impl SavedBuffers {
    pub fn copy(store: &ParamStore, replicas: impl IntoIterator<Item = usize>) -> Result<Self> {
        Self::of(replicas.into_iter().flat_map(|replica| store.buffers(replica)).collect())
    }

    pub fn of(buffers: Vec<(String, Var)>) -> Result<Self> {
        let values: Vec<_> = buffers.iter().map(|(_, buffer)| buffer.detach()).collect();
        let copies = buffers.into_iter().zip(device::snapshots(&values)?);
        Ok(Self(
            copies.map(|((name, buffer), values)| SavedBuffer { name, buffer, values }).collect(),
        ))
    }

    pub fn restore(&self) -> Result<()> {
        for saved in &self.0 {
            saved.buffer.set(&saved.values)?;
        }
        Ok(())
    }

    /// The name of one of the `wanted` buffers that has changed since it was copied.
    pub fn find_changed(&self, wanted: impl Fn(&str) -> bool) -> Result<Option<&str>> {
        for saved in self.0.iter().filter(|saved| wanted(&saved.name)) {
            if !are_same(&saved.buffer.detach(), &saved.values)? {
                return Ok(Some(&saved.name));
            }
        }
        Ok(None)
    }
}

/// A NaN is the same as a NaN.
fn are_same(first: &Tensor, second: &Tensor) -> Result<bool> {
    if first.elem_count() == 0 {
        return Ok(true);
    }
    if first.device().is_cpu() && first.dtype() == DType::F32 {
        // Without an early exit this runs on vectors.
        let differing_bits = |first: &[f32], second: &[f32]| {
            first.iter().zip(second).fold(0, |bits, (a, b)| bits | (a.to_bits() ^ b.to_bits()))
        };
        let bits =
            with_slice(first, |first| with_slice(second, |second| differing_bits(first, second)));
        return Ok(bits?? == 0);
    }
    let has_number = first.eq(first)?.maximum(&second.eq(second)?)?;
    Ok(first.ne(second)?.minimum(&has_number)?.flatten_all()?.max(0)?.to_scalar::<u8>()? == 0)
}
