//! Taking the positions of an output layer a part at a time, so that only that part's logits exist.

use candle_core::{DType, Result, Tensor};
use half::bf16;

use super::{CrossEntropy, Reduction};
use crate::autograd::{Grad, requires_grad};
use crate::backend::cuda::product::ALIGNMENT;
use crate::backend::formats::is_quantized;
use crate::backend::{self, cuda, widen};
use crate::graph::{
    Gradient, Incoming, Inputs, Origin, Rule, Seed, edges_of, needs_gradient, record,
};
use crate::layers::block::recompute;
use crate::layers::linear::Linear;
use crate::ops;
use crate::runtime::context::{self, OtherAdapters};
use crate::runtime::{Rng, precision};

/// It is shown each part's logits and labels.
pub(super) type Inspect<'a> = &'a mut dyn FnMut(&Tensor, &Tensor) -> Result<()>;

#[derive(Clone)]
pub(super) struct Head {
    layer: Linear,
    /// The outputs at its end that are no classes.
    padding: usize,
}

impl Head {
    /// A product in 16 bits on a GPU would copy the logits to align their rows. The weight is much smaller.
    pub fn new(layer: &Linear, rows: &Tensor) -> Result<Self> {
        let (_, classes) = layer.affine().features()?;
        let is_half =
            cuda::takes(rows) && (precision::current().is_some() || rows.dtype() != DType::F32);
        // A quantized one would be widened and copied for each part.
        let is_padded =
            is_half && layer.is_plain() && !layer.tensors().into_iter().any(is_quantized);
        let multiple = if is_padded { ALIGNMENT / size_of::<bf16>() } else { 1 };
        Ok(Self { layer: layer.clone(), padding: classes.next_multiple_of(multiple) - classes })
    }

    /// Those that need a gradient.
    pub fn parameters(&self) -> Vec<&Tensor> {
        self.layer.tensors().into_iter().filter(|one| needs_gradient(one)).collect()
    }

    pub fn loss(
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
pub(super) struct Parts {
    pub rows: Tensor,
    labels: Tensor,
    part_len: usize,
    pub head: Head,
    /// `Sum` if the result is the mean, or `None` if it is the loss of each position.
    reduction: Reduction,
    /// These two as they were before the first part, for an adapter of the head.
    rng: Rng,
    adapters: OtherAdapters,
}

impl Parts {
    pub fn new(
        max_rows: usize,
        rows: Tensor,
        labels: Tensor,
        head: &Linear,
        reduction: Reduction,
    ) -> Result<Self> {
        let count = labels.elem_count().max(1);
        Ok(Self {
            part_len: count.div_ceil(count.div_ceil(max_rows.max(1))),
            head: Head::new(head, &rows)?,
            rows,
            labels,
            reduction,
            rng: context::current_rng(),
            adapters: context::other_adapters(),
        })
    }

    /// The first row of each, and its length.
    fn ranges(&self) -> impl Iterator<Item = (usize, usize)> {
        let count = self.labels.elem_count();
        let most = self.part_len;
        (0..count).step_by(most).map(move |first| (first, most.min(count - first)))
    }

    /// Of a `part` that starts at the row `first`.
    pub fn loss(&self, part: &Tensor, first: usize, inspect: Inspect) -> Result<Tensor> {
        self.head.loss(part, &self.labels.narrow(0, first, part.dim(0)?)?, self.reduction, inspect)
    }

    /// The result, with gradients that are taken while each part's logits exist. For a loss of each position the head
    /// must be frozen, since its gradient would depend on how those are weighted later.
    pub fn differentiated_at_once(self, inspect: Inspect) -> Result<Tensor> {
        let head = self.head.clone();
        let (parameters, mut total) = (head.parameters(), Total::default());
        for (first, len) in self.ranges() {
            let mut part = self.rows.detach().narrow(0, first, len)?;
            if needs_gradient(&self.rows) {
                part = requires_grad(&part)?;
            }
            total.add(&self.loss(&part, first, inspect)?, &part, &parameters)?;
        }
        total.finish(self, &parameters)
    }

    /// The loss of each position, whose backward pass computes each part's logits again.
    pub fn recomputed(&self) -> Result<Tensor> {
        let of_part = |(first, len)| {
            let (head, labels) = (self.head.clone(), self.labels.narrow(0, first, len)?);
            let forward = move |part: &[Tensor]| {
                Ok(vec![head.loss(&part[0], &labels, Reduction::None, &mut |_, _| Ok(()))?])
            };
            let part = [self.rows.narrow(0, first, len)?];
            Ok(recompute::run(&"the head".into(), &part, Box::new(forward))?.remove(0))
        };
        Tensor::cat(&self.ranges().map(of_part).collect::<Result<Vec<_>>>()?, 0)
    }
}

/// The parts' losses, and the gradients of their sum.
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

    fn finish(self, parts: Parts, parameters: &[&Tensor]) -> Result<Tensor> {
        let (rows, count) = (&parts.rows, parts.labels.elem_count());
        let result = match parts.reduction {
            Reduction::None => Tensor::cat(&self.losses, 0)?,
            _ => (Tensor::stack(&self.losses, 0)?.sum_all()? / count as f64)?,
        };
        let result = result.to_dtype(precision::scalar_dtype(rows))?;
        let mut inputs = parameters.to_vec();
        let mut of_sum = self.of_parameters;
        if !self.of_rows.is_empty() {
            inputs.push(rows);
            of_sum.push(Tensor::cat(&self.of_rows, 0)?);
        }
        if inputs.is_empty() {
            return Ok(result);
        }
        let edges = edges_of(&inputs);
        let rule = Box::new(KnownGradients { of_sum, parts });
        Ok(record("linear_cross_entropy", edges, vec![backend::copy(&result)?], rule)?.remove(0))
    }
}

struct KnownGradients {
    of_sum: Vec<Tensor>,
    parts: Parts,
}

impl Rule for KnownGradients {
    fn backward(&self, _: &Origin, gradients: Incoming, inputs: &mut dyn Inputs) -> Result<()> {
        let dy = gradients[0].take().expect("the only result has a gradient").into_tensor();
        let Parts { rows, labels, reduction, rng, adapters, .. } = &self.parts;
        let (dy, is_for_each) = (widen(&dy)?, *reduction == Reduction::None);
        let factor =
            if is_for_each { dy.unsqueeze(1)? } else { (&dy / labels.elem_count() as f64)? };
        if inputs.creates_graph() {
            // The gradients need a history, so all logits are computed again and kept.
            let seed = |(first, len)| {
                let tensor =
                    self.parts.loss(&rows.narrow(0, first, len)?, first, &mut |_, _| Ok(()))?;
                let gradient = if is_for_each { dy.narrow(0, first, len)? } else { factor.clone() };
                Ok(Seed { tensor, gradient: Gradient::shared(gradient) })
            };
            let seeds = || self.parts.ranges().map(seed).collect::<Result<_>>();
            let as_before = || context::with_other_adapters(adapters.clone(), seeds);
            return inputs.pull_back(context::with_rng(rng.clone(), as_before)?);
        }
        for (input, of_sum) in self.of_sum.iter().enumerate() {
            let scaled = || widen(of_sum)?.broadcast_mul(&factor)?.to_dtype(of_sum.dtype());
            inputs.give(input, || scaled().map(Gradient::fresh))?;
        }
        Ok(())
    }
}
