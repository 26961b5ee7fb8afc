//! Combining the elements that have the same index.

mod cpu;
#[cfg(test)]
mod tests;

use candle_core::shape::Dim;

use super::activation::functions::exp;
use super::binary::{div, sub};
use super::embedding::index_select;
use super::reshape;
use crate::backend::device::moved;
use crate::backend::host::{to_f64, to_indices};
use crate::ops::prelude::*;
use crate::runtime::precision;

/// How [`scatter_reduce`] combines elements.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Combine {
    /// Their sum.
    Sum,
    /// Their mean.
    Mean,
    /// The largest, or a NaN. Equals share the gradient.
    Max,
    /// The smallest, likewise.
    Min,
}

/// `base`, with each element of `source` combined into the one whose position along `dim` its index names. A `base` element that
/// gets any takes part itself only with `include_self`.
///
/// `source` differs from `base` only along `dim`. The `indices` have its shape or, which is faster, are a vector along `dim`. The
/// host reads them, so leave them on the CPU.
pub fn scatter_reduce(
    base: &Tensor,
    indices: &Tensor,
    source: &Tensor,
    dim: impl Dim,
    combine: Combine,
    include_self: bool,
) -> Result<Tensor> {
    let dim = dim.to_index(base.shape(), "scatter_reduce")?;
    let rows = Rows::new("scatter_reduce", base.dims(), indices, source.dims(), dim)?;
    Scatter { rows, combine, include_self }.run(base, source)
}

/// The softmax over those rows of `x` that are in the same segment, as attention over a node's edges needs. `indices` has each
/// row's segment, a number below `segments`, in any order.
pub fn segment_softmax(x: &Tensor, indices: &Tensor, segments: usize) -> Result<Tensor> {
    if indices.rank() != 1 || x.rank() == 0 {
        bail!(
            "segment_softmax: input {:?} needs an index for each row, got {:?}",
            x.dims(),
            indices.dims()
        )
    }
    let dims = [&[segments], &x.dims()[1..]].concat();
    crate::runtime::memory::check_size("segment_softmax", &dims)?;
    let rows = Rows::new("segment_softmax", &dims, indices, x.dims(), 0)?;
    let terms = widen(&operand(x))?;
    let zeros = Tensor::zeros(dims, terms.dtype(), x.device())?;
    let of_own_segment = |combine, values: &Tensor| {
        let op = Scatter { rows: rows.clone(), combine, include_self: false };
        index_select(&op.run(&zeros, values)?, indices, 0)
    };
    precision::full(|| {
        let exponentials = exp(&sub(&terms, &of_own_segment(Combine::Max, &terms.detach())?)?)?;
        div(&exponentials, &of_own_segment(Combine::Sum, &exponentials)?)?.to_dtype(x.dtype())
    })
}

/// The base and the source as matrices, of which whole rows are combined.
#[derive(Clone)]
struct Rows {
    /// For each of the source's, the base's row.
    targets: Vec<u32>,
    /// For each of the base's, how many it gets.
    counts: Vec<u32>,
    width: usize,
}

impl Rows {
    fn new(
        name: &str,
        base: &[usize],
        indices: &Tensor,
        source: &[usize],
        dim: usize,
    ) -> Result<Self> {
        let is_alike = source.len() == base.len()
            && (0..base.len()).all(|axis| axis == dim || source[axis] == base[axis]);
        if !is_alike || (indices.dims() != source && indices.dims() != [source[dim]]) {
            bail!(
                "{name}: cannot put {source:?} into {base:?} along axis {dim} with indices {:?}; those must be a \
                 vector along that axis, or have the source's shape",
                indices.dims()
            )
        }
        let (len, ids) = (base[dim], to_indices(name, indices)?);
        if let Some(id) = ids.iter().find(|&&id| !(0..len as i64).contains(&id)) {
            bail!("{name}: index {id} is not below {len}, the length of axis {dim} of {base:?}")
        }
        let [outer, inner] =
            [&base[..dim], &base[dim + 1..]].map(|dims| dims.iter().product::<usize>());
        let is_vector = indices.rank() == 1;
        // With an index for each element, a row is one element.
        let (width, across) = if is_vector { (inner, 1) } else { (1, inner) };
        if u32::try_from(outer * len * across).is_err() {
            bail!("{name}: {base:?} has more than 2^32 places")
        }
        let mut targets = Vec::with_capacity(outer * source[dim] * across);
        for matrix in 0..outer {
            let own =
                if is_vector { &ids[..] } else { &ids[targets.len()..][..source[dim] * across] };
            let places = own.iter().zip((0..across).cycle());
            targets.extend(
                places.map(|(&id, column)| ((matrix * len + id as usize) * across + column) as u32),
            );
        }
        let mut counts = vec![0; outer * len * across];
        targets.iter().for_each(|&target| counts[target as usize] += 1);
        Ok(Self { targets, counts, width })
    }

    fn targets_on(&self, device: &Device) -> Result<Tensor> {
        moved(&Tensor::new(&self.targets[..], &Device::Cpu)?, device)
    }
}

struct Scatter {
    rows: Rows,
    combine: Combine,
    include_self: bool,
}

impl Scatter {
    fn run(self, base: &Tensor, source: &Tensor) -> Result<Tensor> {
        driver::run("scatter_reduce", self, [base, source])
    }

    fn chooses(&self) -> bool {
        matches!(self.combine, Combine::Max | Combine::Min)
    }
}

impl Op for Scatter {
    /// Each kind is a weighted sum, once the host has found the weights.
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let (base, source) = (inputs[0], inputs[1]);
        if source.elem_count() == 0 {
            return base.contiguous();
        }
        let mut terms = [Vec::new(), Vec::new()];
        if self.chooses() {
            terms = [to_f64(&base.flatten_all()?)?, to_f64(&source.flatten_all()?)?];
        }
        let [of_base, of_source] =
            self.gradients(&terms[0], &terms[1], vec![1.; base.elem_count()]);
        let weighted = |x: &Tensor, weights: Vec<f64>| {
            let x = reshape(x, ((), self.rows.width))?;
            let weights =
                Tensor::from_vec(weights, x.shape(), &Device::Cpu)?.to_dtype(x.dtype())?;
            let weights = moved(&weights, x.device())?;
            // An infinite term that does not count would make a NaN.
            weights.ne(0.)?.where_cond(&(x * &weights)?, &weights)
        };
        let targets = self.rows.targets_on(base.device())?;
        let sums =
            weighted(base, of_base)?.index_add(&targets, &weighted(source, of_source)?, 0)?;
        sums.reshape(base.shape())
    }

    fn keeps(&self, _: usize, _: &Wanted) -> bool {
        self.chooses()
    }
}

impl ComposedOnCuda for Scatter {}
