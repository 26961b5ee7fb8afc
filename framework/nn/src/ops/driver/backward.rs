//! What a backward pass reads the op's tensors from, and gives its gradients to.

use std::marker::PhantomData;

use candle_core::{DType, Result, Shape, Tensor};

use super::recorded::{Kept, KeptInput};
use super::{Cpu, Cuda};
use crate::backend::cpu::{Element, Real, unfilled};
use crate::backend::host::{Elements, elements};
use crate::backend::rows::RowSums;
use crate::backend::{widen, widened};
use crate::graph::{Edge, Gradient, Inputs, Origin, Part, Seed, revive};

/// In place of a [`Backend`](super::Backend): tensor ops, whose results can be differentiated again.
pub(crate) struct Composed;

/// Inputs go by their positions. A gradient is computed only if it is wanted, and may have any float type.
pub(crate) struct Backward<'a, B> {
    own: &'a Origin,
    kept: &'a Kept,
    /// The kept inputs, of which none is sharded.
    operands: &'a [KeptInput],
    inputs: &'a mut dyn Inputs,
    backend: PhantomData<B>,
}

impl<'a, B> Backward<'a, B> {
    pub(super) fn new(
        own: &'a Origin,
        kept: &'a Kept,
        operands: &'a [KeptInput],
        inputs: &'a mut dyn Inputs,
    ) -> Self {
        Self { own, kept, operands, inputs, backend: PhantomData }
    }

    pub fn wants(&self, input: usize) -> bool {
        self.inputs.wants(input)
    }

    pub fn shape(&self, input: usize) -> &'a Shape {
        match &self.operands[input] {
            KeptInput::Values(values) | KeptInput::Sharded { weight: values, .. } => values.shape(),
            KeptInput::Shape(shape) => shape,
        }
    }

    /// An input that the op [keeps](super::Op::keeps), as the forward pass read it.
    pub fn tensor(&self, input: usize) -> &'a Tensor {
        match &self.operands[input] {
            KeptInput::Values(values) | KeptInput::Sharded { weight: values, .. } => values,
            KeptInput::Shape(_) => {
                unreachable!("{} does not keep input {input}", self.own.node.name)
            }
        }
    }

    /// [`Self::tensor`] for an input that the call may not have had.
    pub fn optional(&self, input: usize) -> Option<&'a Tensor> {
        (input < self.operands.len()).then(|| self.tensor(input))
    }

    /// The result, if the forward pass has [kept](super::Call::keep_output) it.
    pub fn output(&self) -> &'a Tensor {
        &self.kept.output.get().expect("the kernel keeps its output").0
    }

    /// Hands over a gradient in the input's shape and in any layout.
    pub fn pass_on(
        &mut self,
        input: usize,
        compute: impl FnOnce() -> Result<Gradient>,
    ) -> Result<()> {
        self.inputs.give(input, compute)
    }

    /// Hands over the gradient of a `part` of a wanted input, in any layout.
    pub fn add_to_part(&mut self, input: usize, part: &Part, dy: Gradient) -> Result<()> {
        part.add(dy, input, self.edge(input), self.inputs)
    }

    /// If the gradient of a table is kept by rows, has `write` add to those, each term times the factor. Returns whether it is.
    pub fn write_rows(
        &mut self,
        input: usize,
        mut write: impl FnMut(&mut RowSums, f32) -> Result<()>,
    ) -> Result<bool> {
        Ok(self.wants(input) && self.inputs.write_rows(input, &mut write)?)
    }

    fn edge(&self, input: usize) -> &'a Edge {
        self.own.node.inputs[input].as_ref().expect("the input is wanted")
    }
}

impl<'a, T: Real, E: Element<Sum = T>> Backward<'a, Cpu<E>> {
    /// What [`Call::read`](super::Call::read) gave.
    pub fn read(&self, input: usize) -> Result<Elements<'a, E>> {
        elements(self.tensor(input))
    }

    /// What [`Call::read_wide`](super::Call::read_wide) gave.
    pub fn read_wide(&self, input: usize) -> Result<Elements<'a, T>> {
        elements(self.tensor(input))
    }

    /// Hands over a gradient's elements in row-major order.
    pub fn give(&mut self, input: usize, compute: impl FnOnce() -> Vec<T>) -> Result<()> {
        if !self.wants(input) {
            return Ok(());
        }
        self.inputs.add(input, Gradient::from_vec(compute(), self.shape(input))?)
    }

    /// Has `write` produce a gradient in the memory of its sum. Its flag says whether to add to the slice, or
    /// else to overwrite it.
    pub fn write(&mut self, input: usize, write: impl FnOnce(&mut [T], bool)) -> Result<()> {
        if !self.wants(input) || self.edge(input).dtype() == T::DTYPE {
            return self.inputs.write(input, write);
        }
        let mut values = unfilled(self.shape(input).elem_count());
        write(&mut values, false);
        self.give(input, || values)
    }
}

impl Backward<'_, Cuda> {
    /// Hands over a fresh, contiguous tensor with as many elements as the input.
    pub fn give(&mut self, input: usize, compute: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        if !self.wants(input) {
            return Ok(());
        }
        self.inputs.add(input, Gradient::fresh(compute()?.reshape(self.shape(input))?))
    }

    /// Whether a wanted input has the type that the kernel read, so that its gradient needs no conversion.
    pub fn has_storage_type(&self, input: usize) -> bool {
        self.edge(input).dtype() == self.kept.storage
    }

    /// Takes what has reached a wanted `input` so far, contiguous, if that is in `dtype`. The pass must give it
    /// back as part of its own gradient.
    pub fn take_sum(&mut self, input: usize, dtype: DType) -> Result<Option<Gradient>> {
        if self.edge(input).dtype() != dtype {
            return Ok(None);
        }
        self.inputs.take_sum(input).map(Gradient::contiguous).transpose()
    }
}

impl Backward<'_, Composed> {
    /// An input with its history, in at least f32. No gradient depends on the values of one that was not kept,
    /// so zeros stand in for those.
    pub fn input(&self, input: usize) -> Result<Tensor> {
        let values = || match &self.operands[input] {
            KeptInput::Values(values) | KeptInput::Sharded { weight: values, .. } => {
                Ok(values.clone())
            }
            KeptInput::Shape(shape) => {
                Tensor::zeros(shape, widened(self.kept.storage), &self.own.description().device)
            }
        };
        widen(&match &self.own.node.inputs[input] {
            None => values()?,
            Some(Edge::Candle(tensor)) => tensor.clone(),
            Some(Edge::Ours(origin)) => revive(origin, &values()?)?,
        })
    }

    /// [`Self::output`] with its history, in at least f32.
    pub fn result(&self) -> Result<Tensor> {
        let result = revive(self.own, self.output())?;
        if result.dtype() == self.output().dtype() {
            return widen(&result);
        }
        // The kernel wrote more bits than the result has, and they are added back as a constant.
        let lost = (widen(self.output())? - widen(&result.detach())?)?;
        let is_finite = lost.abs()?.lt(f64::INFINITY)?;
        widen(&result)? + is_finite.where_cond(&lost, &lost.zeros_like()?)?
    }

    /// Hands over a gradient in the input's shape.
    pub fn give(
        &mut self,
        input: usize,
        compute: impl FnOnce(&Self) -> Result<Tensor>,
    ) -> Result<()> {
        if !self.wants(input) {
            return Ok(());
        }
        let gradient = compute(self)?;
        self.inputs.add(input, Gradient::shared(gradient))
    }

    /// Gives all gradients, by running the op's `composed` form again and sending `dy` back through that.
    pub fn differentiate(
        &mut self,
        dy: &Tensor,
        composed: impl FnOnce(&[&Tensor]) -> Result<Tensor>,
    ) -> Result<()> {
        let inputs = (0..self.operands.len()).map(|input| self.input(input));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let tensor = composed(&inputs.iter().collect::<Vec<_>>())?;
        self.inputs.pull_back(vec![Seed { tensor, gradient: Gradient::shared(dy.clone()) }])
    }
}
