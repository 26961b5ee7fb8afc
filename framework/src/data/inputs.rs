//! Hashes of the inputs of samples, by which a split knows copies.

use std::any::Any;
use std::collections::HashSet;
use std::hash::Hash;

use candle_core::Tensor;
use safetensors::View;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{Image, Sequence};
use crate::Result;
use crate::tensors::hash_tensor;

/// Rows are hashed in blocks of about this size, so that no copy of them all is made.
pub(super) const BLOCK_BYTES: usize = 1 << 20;
/// Inputs are discrete if there are at most this many different ones, each there this often on average.
const DISCRETE_INPUTS: usize = 256;
const DISCRETE_REPEATS: usize = 16;

/// The `hashes`, unless they are those of a few discrete features. Such inputs repeat by nature, also in the
/// data to come, and to hold out all of one would take a whole case away from training.
pub(super) fn unless_discrete(hashes: Vec<u64>) -> Option<Vec<u64>> {
    let most = (hashes.len() / DISCRETE_REPEATS).clamp(1, DISCRETE_INPUTS);
    let mut different = HashSet::new();
    let has_more = hashes.iter().any(|&hash| different.insert(hash) && different.len() > most);
    has_more.then_some(hashes)
}

/// A hash for each index along the first axis.
pub(super) fn of_rows(tensor: &Tensor) -> Result<Vec<u64>> {
    let rows = tensor.dim(0)?;
    if tensor.elem_count() == 0 {
        return Ok(vec![0; rows]);
    }
    let row_bytes = tensor.elem_count() / rows * tensor.dtype().size_in_bytes();
    let block_rows = BLOCK_BYTES.div_ceil(row_bytes);
    let mut hashes = Vec::with_capacity(rows);
    for first in (0..rows).step_by(block_rows) {
        let block = tensor.narrow(0, first, block_rows.min(rows - first))?;
        hashes.extend(block.data().chunks(row_bytes).map(xxh3_64));
    }
    Ok(hashes)
}

/// A hash for each of a `Vec` of `samples` that are inputs, or pairs of an input and a target. A generic type cannot be
/// asked for its content, so the usual ones are known by their types. A bare integer is an id, and is not among them.
pub(super) fn of_usual_samples(samples: &dyn Any) -> Option<Vec<u64>> {
    macro_rules! first_of {
        ($($input:ty),+) => { None$(.or_else(|| with_any_target::<$input>(samples)))+ };
    }
    macro_rules! first_of_arrays {
        ($($len:literal)+) => { first_of!($([f32; $len]),+) };
    }
    first_of!(Tensor, Image, Sequence, String, f32, f64)
        .or_else(|| first_of!(Vec<f32>, Vec<f64>, Vec<u8>, Vec<u32>, Vec<i64>))
        .or_else(|| first_of_arrays!(1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16))
}

fn with_any_target<I: Input>(samples: &dyn Any) -> Option<Vec<u64>> {
    macro_rules! hash_pairs {
        ($($target:ty),+) => {$(
            if let Some(pairs) = samples.downcast_ref::<Vec<(I, $target)>>() {
                return Some(hash_each(pairs.len(), &|index| &pairs[index].0));
            }
        )+};
    }
    hash_pairs!(u8, u32, i64, usize, f32, f64, [f32; 1], Vec<f32>, Tensor, String, Sequence);
    let inputs = samples.downcast_ref::<Vec<I>>()?;
    Some(hash_each(inputs.len(), &|index| &inputs[index]))
}

/// Not generic, since it would be compiled for hundreds of types.
fn hash_each<'a>(len: usize, input: &dyn Fn(usize) -> &'a dyn Input) -> Vec<u64> {
    (0..len).map(|index| input(index).content_hash()).collect()
}

trait Input: Any {
    fn content_hash(&self) -> u64;
}

macro_rules! impl_input {
    ($($input:ty),+ => $hash:expr) => {$(
        impl Input for $input {
            fn content_hash(&self) -> u64 {
                let hash: fn(&Self) -> u64 = $hash;
                hash(self)
            }
        }
    )+};
}
impl_input!(Tensor => hash_tensor);
impl_input!(Image => |image| hash_of(&(image.dims(), image.pixels())));
impl_input!(Sequence, String, Vec<u8>, Vec<u32>, Vec<i64> => hash_of);
impl_input!(f32, f64 => |number| xxh3_64(&number.to_le_bytes()));
impl_input!(Vec<f32>, Vec<f64> => |numbers| xxh3_64(bytemuck::cast_slice(numbers)));

impl<const N: usize> Input for [f32; N] {
    fn content_hash(&self) -> u64 {
        xxh3_64(bytemuck::cast_slice(self))
    }
}

pub(super) fn hash_of(value: &(impl Hash + ?Sized)) -> u64 {
    let mut hash = Xxh3::new();
    value.hash(&mut hash);
    hash.digest()
}
