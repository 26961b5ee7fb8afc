//! An output layer and its cross-entropy together, for vocabularies whose logits would fill memory.

use candle_core::{D, DType, Device, Module, Result, Tensor, bail};

use super::Reduction;
use super::parts::{Head, Inspect, Parts};
use crate::backend;
use crate::backend::host::to_indices;
use crate::graph::needs_gradient;
use crate::layers::embedding::Embedding;
use crate::layers::linear::Linear;
use crate::ops;

const IGNORED: i64 = -100;

/// How many logits exist at a time, unless they would be those of too few positions.
struct Budget {
    logits: usize,
    /// With fewer, a product spends much of its time reading the weight.
    min_rows: usize,
}

const ON_GPU: Budget = Budget { logits: 1 << 27, min_rows: 256 };

/// Each part makes a gradient of the whole weight, so they are few.
const TRAINED_ON_CPU: Budget = Budget { logits: 1 << 25, min_rows: 256 };

/// The allocator reuses buffers below 32 MiB, and has the system map and clear larger ones each time.
const FROZEN_ON_CPU: Budget = Budget { logits: 8_000_000, min_rows: 128 };

/// The mean cross-entropy of `head` applied to `hidden`, which has an axis more than `labels`.
///
/// Positions with a label of -100 or `u32::MAX` cost nothing, and the logits of the others exist only
/// a part at a time. Labels are read on the host, so keep them there if the model is on a GPU.
pub fn linear_cross_entropy(hidden: &Tensor, head: &Linear, labels: &Tensor) -> Result<Tensor> {
    linear_cross_entropy_with(hidden, head, labels, |_, _| Ok(()))
}

/// [`linear_cross_entropy`] that shows each part of the logits, with its labels, to `inspect`: for an accuracy, say.
pub fn linear_cross_entropy_with(
    hidden: &Tensor,
    head: &Linear,
    labels: &Tensor,
    mut inspect: impl FnMut(&Tensor, &Tensor) -> Result<()>,
) -> Result<Tensor> {
    mean_loss(usual_rows(hidden, head)?, hidden, head, labels, &mut inspect)
}

fn usual_rows(hidden: &Tensor, head: &Linear) -> Result<usize> {
    let Budget { logits, min_rows } = match hidden.device().is_cpu() {
        false => ON_GPU,
        true if needs_gradient(head.affine().weight) => TRAINED_ON_CPU,
        true => FROZEN_ON_CPU,
    };
    let (_, classes) = head.affine().features()?;
    Ok((logits / classes.max(1)).max(min_rows))
}

/// [`linear_cross_entropy`] with the logits of at most `max_rows` positions at a time. If that covers all, labels that are on a
/// GPU stay there.
pub fn linear_cross_entropy_by(
    max_rows: usize,
    hidden: &Tensor,
    head: &Linear,
    labels: &Tensor,
) -> Result<Tensor> {
    mean_loss(max_rows, hidden, head, labels, &mut |_, _| Ok(()))
}

/// The log-probability that `head` gives each of the `labels`, in their shape, and 0 for those that are ignored. As in
/// [`linear_cross_entropy`], the logits exist only a part at a time. A head that trains computes them again for the backward pass.
pub fn linear_log_probabilities(hidden: &Tensor, head: &Linear, labels: &Tensor) -> Result<Tensor> {
    linear_log_probabilities_by(usual_rows(hidden, head)?, hidden, head, labels)
}

/// [`linear_log_probabilities`] with the logits of at most `max_rows` positions at a time.
pub fn linear_log_probabilities_by(
    max_rows: usize,
    hidden: &Tensor,
    head: &Linear,
    labels: &Tensor,
) -> Result<Tensor> {
    let (rows, counted, places) = counted_rows(as_rows(hidden, labels)?, labels)?;
    let parts = Parts::new(max_rows, rows, counted, head, Reduction::None)?;
    let losses = if places.len() <= max_rows {
        parts.loss(&parts.rows, 0, &mut |_, _| Ok(()))?
    } else if parts.head.parameters().is_empty() {
        parts.differentiated_at_once(&mut |_, _| Ok(()))?
    } else {
        parts.recomputed()?
    };
    // A position that does not count takes the zero after the others.
    let mut sources = vec![places.len() as u32; labels.elem_count()];
    (0..).zip(places).for_each(|(source, place)| sources[place as usize] = source);
    let sources = backend::device::moved(&Tensor::new(sources, &Device::Cpu)?, hidden.device())?;
    losses.neg()?.pad_with_zeros(0, 0, 1)?.index_select(&sources, 0)?.reshape(labels.shape())
}

/// A row for each of the `labels`.
fn as_rows(hidden: &Tensor, labels: &Tensor) -> Result<Tensor> {
    if hidden.dims().split_last().is_none_or(|(_, leading)| leading != labels.dims()) {
        bail!(
            "linear_cross_entropy: input {:?} does not have a vector for each of the labels {:?}",
            hidden.dims(),
            labels.dims()
        )
    }
    ops::reshape(hidden, (labels.elem_count(), hidden.dim(D::Minus1)?))
}

fn mean_loss(
    max_rows: usize,
    hidden: &Tensor,
    head: &Linear,
    labels: &Tensor,
    inspect: Inspect,
) -> Result<Tensor> {
    let rows = as_rows(hidden, labels)?;
    let (rows, labels, _) = match labels.device().is_cuda() && labels.elem_count() <= max_rows {
        true => (rows, labels.flatten_all()?, Vec::new()),
        false => counted_rows(rows, labels)?,
    };
    if labels.elem_count() <= max_rows {
        return Head::new(head, &rows)?.loss(&rows, &labels, Reduction::Mean, inspect);
    }
    Parts::new(max_rows, rows, labels, head, Reduction::Sum)?.differentiated_at_once(inspect)
}

/// Those of the `rows` that count, their labels, and their places among all.
fn counted_rows(mut rows: Tensor, labels: &Tensor) -> Result<(Tensor, Tensor, Vec<u32>)> {
    let ignored = if labels.dtype() == DType::U32 { u32::MAX.into() } else { IGNORED };
    let all = (0u32..).zip(to_indices("linear_cross_entropy", labels)?);
    let (places, counted): (Vec<_>, Vec<_>) = all.filter(|&(_, label)| label != ignored).unzip();
    let width = rows.dim(1)?;
    if places.len() < labels.elem_count() {
        rows = Embedding::new(rows, width).forward(&Tensor::new(&places[..], &Device::Cpu)?)?;
    }
    Ok((rows, Tensor::new(counted, &Device::Cpu)?, places))
}
