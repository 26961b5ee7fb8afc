//! Sharded tensors among others, by name.
//!
//! A *piece* is a vector of a tensor's elements. It is called `NAME@START[DIMS]`, such as `fc.weight@256[32, 16]`, so whatever
//! keeps tensors by name can keep pieces.

use std::collections::BTreeMap;
use std::ops::Range;

use candle_core::{Shape, Tensor, Var};

use super::deferred::{Deferred, DeferredTensors, defer_all};
use super::{Tensors, misfit};
use crate::nn::ParamStore;
use crate::nn::sharding::Shard;
use crate::{Error, Result};

/// The name of the piece with these `elements` of a tensor. An empty piece is needed only for an empty tensor.
pub(crate) fn name_of_piece(name: &str, elements: &Range<usize>, whole: &Shape) -> Option<String> {
    let is_needed = !elements.is_empty() || whole.elem_count() == 0;
    is_needed.then(|| format!("{name}@{}{:?}", elements.start, whole.dims()))
}

struct PieceName<'a> {
    tensor: &'a str,
    start: usize,
    shape: Shape,
}

fn parse(name: &str) -> Option<PieceName<'_>> {
    let (tensor, place) = name.rsplit_once('@')?;
    let (start, dims) = place.split_at(place.find('[')?);
    let dims: Vec<usize> = serde_json::from_str(dims).ok()?;
    Some(PieceName { tensor, start: start.parse().ok()?, shape: dims.into() })
}

/// Removes and returns those of the `tensors` that are pieces.
pub(crate) fn take_pieces(tensors: &mut Tensors) -> Tensors {
    tensors.extract_if(.., |name, _| parse(name).is_some()).collect()
}

/// This process's shards of a tensor in `store` by their names as pieces, or `None` if it is whole.
fn shards_of(store: &ParamStore, name: &str, whole: &Shape) -> Option<Vec<(String, Shard)>> {
    let shards = store.shards(name);
    let named = |shard: &Shard| Some((name_of_piece(name, &shard.elements, whole)?, shard.clone()));
    (!shards.is_empty()).then(|| shards.iter().filter_map(named).collect())
}

/// What this process keeps of a `variable` in `store`: all of it, or some pieces.
pub(crate) fn kept_of(store: &ParamStore, name: &str, variable: &Var) -> Vec<(String, Var)> {
    match shards_of(store, name, variable.shape()) {
        Some(shards) => shards.into_iter().map(|(name, shard)| (name, shard.values)).collect(),
        None => vec![(name.into(), variable.clone())],
    }
}

/// [`kept_of`] each parameter, and the first replica's buffers.
pub(crate) fn kept_weights(store: &ParamStore) -> Vec<(String, Var)> {
    let all = store.named_tensors();
    all.iter().flat_map(|(name, variable)| kept_of(store, name, variable)).collect()
}

/// What this process keeps of each constant.
pub(crate) fn kept_constants(store: &ParamStore) -> Tensors {
    let mut kept = Tensors::new();
    for (name, constant) in store.constants() {
        match shards_of(store, &name, constant.shape()) {
            Some(shards) => {
                kept.extend(shards.into_iter().map(|(name, one)| (name, one.values.detach())))
            }
            None => kept.extend([(name, constant)]),
        }
    }
    kept
}

/// Of `saved` tensors that have the names of those in `store`, reads what this process keeps of those.
pub(crate) fn read_kept(store: &ParamStore, saved: &DeferredTensors) -> Result<Tensors> {
    let variables = BTreeMap::from_iter(store.named_tensors());
    let mut kept = Tensors::new();
    for (name, saved) in saved {
        let Some(shards) = shards_of(store, name, &saved.shape) else {
            kept.insert(name.clone(), saved.read()?);
            continue;
        };
        if let Some(variable) = variables.get(name).filter(|own| *own.shape() != saved.shape) {
            return Err(misfit(name, Some(saved.shape.dims()), variable));
        }
        for (name, shard) in shards {
            kept.insert(name, saved.read_range(shard.elements)?);
        }
    }
    Ok(kept)
}

/// Where `weights` has a whole tensor that is sharded in `store`, puts this process's pieces of that in its place.
pub(crate) fn cut_into_pieces(store: &ParamStore, weights: &mut Tensors) -> Result<()> {
    let whole = weights.extract_if(.., |name, _| !store.shards(name).is_empty()).collect();
    weights.extend(read_kept(store, &defer_all(whole))?);
    Ok(())
}

/// The tensors that the `pieces` make up, unless some are missing.
pub(crate) fn join_pieces(pieces: DeferredTensors) -> Result<DeferredTensors> {
    let mut by_tensor = BTreeMap::<String, (Shape, BTreeMap<usize, Deferred>)>::new();
    for (name, piece) in pieces {
        let PieceName { tensor, start, shape } = parse(&name)
            .ok_or_else(|| Error::other(format!("{name:?} is no piece of a tensor")))?;
        by_tensor.entry(tensor.into()).or_insert((shape, BTreeMap::new())).1.insert(start, piece);
    }
    let mut tensors = DeferredTensors::new();
    for (name, (shape, by_start)) in by_tensor {
        let end = by_start.iter().try_fold(0, |end, (&start, piece)| {
            (start == end).then(|| end + piece.shape.elem_count())
        });
        if end != Some(shape.elem_count()) {
            return Err(Error::other(format!("the pieces of {name:?} do not make it up")));
        }
        let dtype = by_start[&0].dtype;
        let mut joined =
            Deferred::in_ranges(dtype, shape, move |elements| read_across(&by_start, elements));
        joined.is_joined = true;
        tensors.insert(name, joined);
    }
    Ok(tensors)
}

fn read_across(by_start: &BTreeMap<usize, Deferred>, elements: Range<usize>) -> Result<Tensor> {
    let mut parts = Vec::new();
    for (&start, piece) in by_start.range(..elements.end) {
        let end = piece.shape.elem_count().min(elements.end - start);
        let own = elements.start.saturating_sub(start)..end;
        if !own.is_empty() {
            parts.push(piece.read_range(own)?);
        }
    }
    if parts.is_empty() { by_start[&0].read_range(0..0) } else { Ok(Tensor::cat(&parts, 0)?) }
}
