//! An output layer and its cross-entropy together, for vocabularies whose logits would fill memory.

use candle_core::{D, DType, Device, Module, Result, Tensor, bail};
use half::bf16;

use super::{CrossEntropy, Reduction};
use crate::autograd::{Grad, requires_grad};
use crate::backend::cuda::product::ALIGNMENT;
use crate::backend::host::to_indices;
use crate::backend::{self, cuda, widen};
use crate::graph::{
    Gradient, Incoming, Inputs, Origin, Rule, Seed, edges_of, needs_gradient, record,
};
use crate::layers::embedding::Embedding;
use crate::layers::linear::Linear;
use crate::ops;
use crate::runtime::{Rng, context, precision};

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
    let Budget { logits, min_rows } = match hidden.device().is_cpu() {
        false => ON_GPU,
        true if needs_gradient(head.affine().weight) => TRAINED_ON_CPU,
        true => FROZEN_ON_CPU,
    };
    let (_, classes) = head.affine().features()?;
    in_parts((logits / classes.max(1)).max(min_rows), hidden, head, labels, &mut inspect)
}

/// [`linear_cross_entropy`] with the logits of at most `max_rows` positions at a time. If that covers all, labels that are on a
/// GPU stay there.
pub fn linear_cross_entropy_by(
    max_rows: usize,
    hidden: &Tensor,
    head: &Linear,
    labels: &Tensor,
) -> Result<Tensor> {
    in_parts(max_rows, hidden, head, labels, &mut |_, _| Ok(()))
}

type Inspect<'a> = &'a mut dyn FnMut(&Tensor, &Tensor) -> Result<()>;

fn in_parts(
    max_rows: usize,
    hidden: &Tensor,
    head: &Linear,
    labels: &Tensor,
    inspect: Inspect,
) -> Result<Tensor> {
    if hidden.dims().split_last().is_none_or(|(_, leading)| leading != labels.dims()) {
        bail!(
            "linear_cross_entropy: input {:?} does not have a vector for each of the labels {:?}",
            hidden.dims(),
            labels.dims()
        )
    }
    let rows = ops::reshape(hidden, (labels.elem_count(), hidden.dim(D::Minus1)?))?;
    let (rows, labels) = match labels.device().is_cuda() && labels.elem_count() <= max_rows {
        true => (rows, labels.flatten_all()?),
        false => counted_rows(rows, labels)?,
    };
    let (count, head) = (labels.elem_count(), Head::new(head, &rows)?);
    if count <= max_rows {
        return head.loss(&rows, &labels, Reduction::Mean, inspect);
    }
    let part_len = count.div_ceil(count.div_ceil(max_rows.max(1)));
    let parts = Parts { rows, labels, part_len, head: head.clone(), rng: context::current_rng() };
    let parameters: Vec<_> =
        head.layer.tensors().into_iter().filter(|one| needs_gradient(one)).collect();
    let mut total = Total::default();
    for (first, len) in parts.ranges() {
        let mut part = parts.rows.detach().narrow(0, first, len)?;
        if needs_gradient(&parts.rows) {
            part = requires_grad(&part)?;
        }
        total.add(&parts.loss(&part, first, inspect)?, &part, &parameters)?;
    }
    total.into_mean(parts, &parameters)
}

#[derive(Clone)]
struct Head {
    layer: Linear,
    /// The outputs at its end that are no classes.
    padding: usize,
}

impl Head {
    /// A product in 16 bits on a GPU would copy the logits to align their rows. The weight is much smaller.
    fn new(layer: &Linear, rows: &Tensor) -> Result<Self> {
        let (_, classes) = layer.affine().features()?;
        let is_half =
            cuda::takes(rows) && (precision::current().is_some() || rows.dtype() != DType::F32);
        let multiple = if is_half && layer.is_plain() { ALIGNMENT / size_of::<bf16>() } else { 1 };
        Ok(Self { layer: layer.clone(), padding: classes.next_multiple_of(multiple) - classes })
    }

    fn loss(
        &self,
        rows: &Tensor,
        labels: &Tensor,
        reduction: Reduction,
        inspect: Inspect,
    ) -> Result<Tensor> {
        let logits = self.layer.padded(rows, self.padding)?;
        inspect(&logits.detach().narrow(1, 0, logits.dim(1)? - self.padding)?, labels)?;
        CrossEntropy::new().reduction(reduction).of_head(self.padding).forward(&logits, labels)
    }
}

/// The positions that count, which the head takes `part_len` at a time.
struct Parts {
    rows: Tensor,
    labels: Tensor,
    part_len: usize,
    head: Head,
    /// As it was before the first part, for the dropout of an adapter.
    rng: Rng,
}

impl Parts {
    /// The first row of each, and its length.
    fn ranges(&self) -> impl Iterator<Item = (usize, usize)> {
        let count = self.labels.elem_count();
        let most = self.part_len;
        (0..count).step_by(most).map(move |first| (first, most.min(count - first)))
    }

    /// The sum of the losses of a `part` that starts at the row `first`.
    fn loss(&self, part: &Tensor, first: usize, inspect: Inspect) -> Result<Tensor> {
        self.head.loss(part, &self.labels.narrow(0, first, part.dim(0)?)?, Reduction::Sum, inspect)
    }
}

/// Those of the `rows` that count, and their labels.
fn counted_rows(mut rows: Tensor, labels: &Tensor) -> Result<(Tensor, Tensor)> {
    let ignored = if labels.dtype() == DType::U32 { u32::MAX.into() } else { IGNORED };
    let all = (0u32..).zip(to_indices("linear_cross_entropy", labels)?);
    let (places, counted): (Vec<_>, Vec<_>) = all.filter(|&(_, label)| label != ignored).unzip();
    let width = rows.dim(1)?;
    if places.len() < labels.elem_count() {
        rows = Embedding::new(rows, width).forward(&Tensor::new(places, &Device::Cpu)?)?;
    }
    Ok((rows, Tensor::new(counted, &Device::Cpu)?))
}

/// The sum of the parts' losses, and its gradients. Those are taken while the logits exist, which
/// saves computing them again.
#[derive(Default)]
struct Total {
    losses: Vec<Tensor>,
    /// A matrix for each part, if the rows need a gradient.
    of_rows: Vec<Tensor>,
    of_parameters: Vec<Tensor>,
}

impl Total {
    fn add(&mut self, loss: &Tensor, rows: &Tensor, parameters: &[&Tensor]) -> Result<()> {
        self.losses.push(widen(&loss.detach())?);
        if !needs_gradient(loss) {
            return Ok(());
        }
        let mut inputs = parameters.to_vec();
        inputs.extend(Some(rows).filter(|rows| needs_gradient(rows)));
        let mut gradients = Grad::of(loss).wrt_all(&inputs)?;
        self.of_rows.extend(gradients.split_off(parameters.len()));
        for (gradient, earlier) in gradients.iter_mut().zip(self.of_parameters.drain(..)) {
            *gradient = precision::full(|| ops::add(gradient, &earlier))?;
        }
        self.of_parameters = gradients;
        Ok(())
    }

    fn into_mean(self, parts: Parts, parameters: &[&Tensor]) -> Result<Tensor> {
        let (rows, count) = (&parts.rows, parts.labels.elem_count());
        let mean = (Tensor::stack(&self.losses, 0)?.sum_all()? / count as f64)?;
        let mean = mean.to_dtype(precision::scalar_dtype(rows))?;
        let mut inputs = parameters.to_vec();
        let mut of_sum = self.of_parameters;
        if !self.of_rows.is_empty() {
            inputs.push(rows);
            of_sum.push(Tensor::cat(&self.of_rows, 0)?);
        }
        if inputs.is_empty() {
            return Ok(mean);
        }
        let edges = edges_of(&inputs);
        let rule = Box::new(KnownGradients { of_sum, parts });
        Ok(record("linear_cross_entropy", edges, vec![backend::copy(&mean)?], rule)?.remove(0))
    }
}

struct KnownGradients {
    of_sum: Vec<Tensor>,
    parts: Parts,
}

impl Rule for KnownGradients {
    fn backward(&self, _: &Origin, gradients: Incoming, inputs: &mut dyn Inputs) -> Result<()> {
        let dy = gradients[0].take().expect("the only result has a gradient").into_tensor();
        let factor = (widen(&dy)? / self.parts.labels.elem_count() as f64)?;
        if inputs.creates_graph() {
            // The gradients need a history, so all logits are computed again and kept.
            let seed = |(first, len)| {
                let part = self.parts.rows.narrow(0, first, len)?;
                let tensor = self.parts.loss(&part, first, &mut |_, _| Ok(()))?;
                Ok(Seed { tensor, gradient: Gradient::shared(factor.clone()) })
            };
            let seeds = || self.parts.ranges().map(seed).collect::<Result<_>>();
            return inputs.pull_back(context::with_rng(self.parts.rng.clone(), seeds)?);
        }
        for (input, of_sum) in self.of_sum.iter().enumerate() {
            let scaled = || widen(of_sum)?.broadcast_mul(&factor)?.to_dtype(of_sum.dtype());
            inputs.give(input, || scaled().map(Gradient::fresh))?;
        }
        Ok(())
    }
}
