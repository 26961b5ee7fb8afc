//! What a kernel's forward pass reads its inputs from.

use std::cell::{Cell, OnceCell};
use std::marker::PhantomData;

use candle_core::{DType, Device, Result, Shape, Tensor};

use super::recorded::Kept;
use super::{Types, rounding};
use crate::backend::cpu::Element;
use crate::backend::host::{Elements, elements};
use crate::backend::{dense, widened};
use crate::graph::{Edge, Rule, edges_of, record};
use crate::runtime::Precision;

/// Where a kernel runs.
pub(crate) trait Backend: Send + Sync + 'static {
    /// What a kernel makes: the elements of a tensor in row-major order, in memory of their own.
    type Values;

    /// The tensor of a forward pass's `values`, and the half precision that a CPU has made them in.
    fn finish(values: Self::Values, shape: Shape) -> Result<(Tensor, Option<Precision>)>;
}

/// The CPU, for operands that are stored as `E`.
pub(crate) struct Cpu<E>(PhantomData<E>);

pub(crate) struct Cuda;

impl<E: Element> Backend for Cpu<E> {
    type Values = Vec<E::Sum>;

    fn finish(mut values: Self::Values, shape: Shape) -> Result<(Tensor, Option<Precision>)> {
        assert_eq!(values.len(), shape.elem_count());
        let precision = rounding::round_result(&mut values);
        Ok((Tensor::from_vec(values, shape, &Device::Cpu)?, precision))
    }
}

impl Backend for Cuda {
    type Values = Tensor;

    fn finish(values: Tensor, shape: Shape) -> Result<(Tensor, Option<Precision>)> {
        Ok((values.reshape(shape)?, None))
    }
}

/// The inputs of a call that need a gradient.
pub(crate) struct Wanted(Vec<Option<Edge>>);

impl Wanted {
    pub fn has(&self, input: usize) -> bool {
        matches!(self.0.get(input), Some(Some(_)))
    }

    pub fn any(&self) -> bool {
        self.0.iter().any(Option::is_some)
    }
}

/// One call of an op.
pub(crate) struct Call<'a, B> {
    /// What the user called.
    pub name: &'static str,
    /// As they were given, in any layout.
    pub inputs: &'a [&'a Tensor],
    pub wanted: Wanted,
    pub(super) types: Types,
    /// Each input as the kernel has read it, which is also how it is kept.
    pub(super) prepared: Vec<OnceCell<Tensor>>,
    pub(super) keeps_output: Cell<bool>,
    backend: PhantomData<B>,
}

impl<'a, B> Call<'a, B> {
    pub(super) fn new(name: &'static str, inputs: &'a [&'a Tensor], types: Types) -> Self {
        Self {
            name,
            inputs,
            wanted: Wanted(edges_of(inputs)),
            types,
            prepared: vec![OnceCell::new(); inputs.len()],
            keeps_output: Cell::new(false),
            backend: PhantomData,
        }
    }

    /// The type that the kernel reads its large operands as.
    pub fn dtype(&self) -> DType {
        self.types.storage
    }

    /// The `input` as `prepare` gives it: with the same shape and values, no history, and no gaps in memory.
    pub fn prepare(
        &self,
        input: usize,
        prepare: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<&Tensor> {
        if let Some(prepared) = self.prepared[input].get() {
            return Ok(prepared);
        }
        let prepared = prepare(self.inputs[input])?;
        Ok(self.prepared[input].get_or_init(|| prepared))
    }

    /// The `input`, contiguous and in [`Self::dtype`].
    pub fn tensor(&self, input: usize) -> Result<&Tensor> {
        self.prepare(input, |x| dense(x, self.dtype()))
    }

    /// The `input`, contiguous and in the type of the sums, if the call has one at this position.
    pub fn wide_tensor(&self, input: usize) -> Result<Option<&Tensor>> {
        let prepare = |_| self.prepare(input, |x| dense(x, widened(self.dtype())));
        self.inputs.get(input).map(prepare).transpose()
    }

    /// Lets the backward pass read the result.
    pub fn keep_output(&self) {
        self.keeps_output.set(true);
    }

    /// Records a node whose `rule` reads what is `kept`, and returns the kernel's `output` with that history.
    pub(super) fn record(self, output: Tensor, kept: &Kept, rule: Box<dyn Rule>) -> Result<Tensor> {
        let values = dense(&output, self.types.result)?;
        let result = record(self.name, self.wanted.0, vec![values], rule)?.remove(0);
        if self.keeps_output.get() {
            // Unless it was converted, the output has given its memory to the result.
            kept.set_output(if output.dtype() == result.dtype() {
                result.detach()
            } else {
                output
            });
        }
        Ok(result)
    }
}

impl<E: Element> Call<'_, Cpu<E>> {
    /// The elements of a large operand.
    pub fn read(&self, input: usize) -> Result<Elements<'_, E>> {
        elements(self.tensor(input)?)
    }

    /// The elements of a weight or a table, in the type of the sums.
    pub fn read_wide(&self, input: usize) -> Result<Elements<'_, E::Sum>> {
        Ok(self.read_optional(input)?.expect("the op has this input"))
    }

    /// [`Self::read_wide`] for an input that the call may not have, such as a bias.
    pub fn read_optional(&self, input: usize) -> Result<Option<Elements<'_, E::Sum>>> {
        self.wide_tensor(input)?.map(elements).transpose()
    }
}
