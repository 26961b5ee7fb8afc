//! Recording an op whose forward pass and backward rule are CUDA kernels.
//!
//! An op computes in one type, whatever types its inputs and its result have. The conversions are
//! part of the op, so an f32 weight gets an f32 gradient straight from a product in 16 bits.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};

use candle_core::{DType, Result, Shape, Tensor};

use super::link::{self, InTransit};
use super::node::{Description, Edge, Inputs, Node, Origin, Rule};
use super::record::{Operands, Recording, SecondOrderRule, differentiate_again, edges_of};
use super::{Gradient, needs_gradient};
use crate::context::{Fingerprint, Scope};
use crate::cuda::{copy, gpu};

/// One call of an op on CUDA.
pub(crate) struct CudaCall<'a> {
    pub operands: &'a Operands<'a>,
    /// What its kernels read and write.
    pub compute: DType,
    pub result: DType,
    /// Let a step that is being checked notice a change in place before the backward pass.
    fingerprints: RefCell<Vec<Arc<Fingerprint>>>,
}

impl<'a> CudaCall<'a> {
    pub fn new(operands: &'a Operands<'a>, compute: DType, result: DType) -> Self {
        Self { operands, compute, result, fingerprints: RefCell::default() }
    }

    /// The same call with a result of another type.
    pub fn giving(&self, result: DType) -> Self {
        Self { result, fingerprints: self.fingerprints.take().into(), ..*self }
    }

    /// The input at `position`, contiguous and in the type of the kernels.
    pub fn input(&self, position: usize) -> Result<Tensor> {
        copy::dense(self.operands[position], self.compute)
    }

    /// [`Self::input`] for one that the backward pass reads too.
    pub fn kept(&self, position: usize) -> Result<Tensor> {
        let input = self.input(position)?;
        let operand = self.operands[position];
        // What an op has computed is rarely changed in place, and would take long to fetch.
        if operand.is_variable() || !operand.track_op() {
            let fingerprint = Scope::read(|scope| scope.observer.as_ref()?.watch(&input));
            self.fingerprints.borrow_mut().extend(fingerprint);
        }
        Ok(input)
    }

    /// The input at `position` in f32, as kernels take gains and biases, if there is one.
    pub fn parameter(&self, position: usize) -> Result<Option<Tensor>> {
        self.operands.get(position).map(|input| copy::dense(input, DType::F32)).transpose()
    }

    pub fn needs_gradient(&self, position: usize) -> bool {
        self.operands.get(position).is_some_and(|input| needs_gradient(input))
    }
}

impl Recording<'_> {
    /// Makes the op's result of a fresh `output`, and records `pass` if any input needs a gradient. That
    /// gets the result's gradient, contiguous and in the type of `output`.
    pub fn finish_on_cuda(
        self,
        call: &CudaCall,
        output: Tensor,
        shape: impl Into<Shape>,
        pass: impl Fn(Gradient, &mut CudaBackward) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Option<Tensor>> {
        let shape = shape.into();
        let dtype = output.dtype();
        let output = copy::dense(&output, call.result)?.reshape(&shape)?;
        let inputs = edges_of(call.operands);
        if inputs.iter().all(Option::is_none) {
            return Ok(Some(output));
        }
        let kept_output = Arc::<OnceLock<Tensor>>::default();
        let rule = CudaRule {
            pass,
            dtype,
            second_order: self.second_order,
            output: kept_output.clone(),
            _fingerprints: call.fingerprints.take(),
        };
        let device = output.device().clone();
        let node = Node {
            name: call.operands.name,
            inputs,
            results: vec![Description { shape, dtype: call.result, device, is_rounded: false }],
            precision: None,
            rule: Box::new(rule),
            in_transit: InTransit::default(),
        };
        let result = link::attach(node, [gpu::into_storage(output)?])?.remove(0);
        if self.keeps_output {
            kept_output.get_or_init(|| result.detach());
        }
        Ok(Some(result))
    }
}

struct CudaRule<F> {
    pass: F,
    /// What the pass computes in.
    dtype: DType,
    second_order: Option<Box<SecondOrderRule>>,
    output: Arc<OnceLock<Tensor>>,
    _fingerprints: Vec<Arc<Fingerprint>>,
}

impl<F> Rule for CudaRule<F>
where
    F: Fn(Gradient, &mut CudaBackward) -> Result<()> + Send + Sync + 'static,
{
    fn backward(
        &self,
        own: &Origin,
        gradients: &mut [Option<Gradient>],
        inputs: &mut dyn Inputs,
    ) -> Result<()> {
        let output = self.output.get();
        if inputs.creates_graph() {
            return differentiate_again(
                self.second_order.as_deref(),
                own,
                output,
                gradients,
                inputs,
            );
        }
        let gradient = gradients[0].take().expect("the only result has a gradient");
        let gradient = gradient.into_dtype(self.dtype)?.contiguous()?;
        let mut back = CudaBackward { edges: &own.node.inputs, output, dtype: self.dtype, inputs };
        (self.pass)(gradient, &mut back)
    }
}

/// What a backward pass on CUDA gives its inputs' gradients to, in any float type.
pub(crate) struct CudaBackward<'a> {
    edges: &'a [Option<Edge>],
    output: Option<&'a Tensor>,
    dtype: DType,
    inputs: &'a mut dyn Inputs,
}

impl CudaBackward<'_> {
    /// The result of an op recorded with [`Recording::keep_output`], as its kernels wrote it.
    pub fn output(&self) -> Result<Tensor> {
        copy::dense(self.output.expect("the op keeps its output"), self.dtype)
    }

    pub fn wants(&self, input: usize) -> bool {
        self.inputs.wants(input)
    }

    fn edge(&self, input: usize) -> &Edge {
        self.edges[input].as_ref().expect("only wanted gradients are given")
    }

    /// The type for a product that is the gradient of `input`: its own if cuBLAS can write that.
    pub fn product_dtype(&self, input: usize) -> DType {
        match self.edges.get(input) {
            Some(Some(edge)) if edge.dtype() == self.dtype => self.dtype,
            _ => DType::F32,
        }
    }

    /// If the input wants a gradient, hands over the fresh tensor from `compute`, in the input's shape.
    pub fn give(&mut self, input: usize, compute: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        if !self.wants(input) {
            return Ok(());
        }
        let gradient = Gradient::fresh(compute()?.reshape(self.edge(input).shape())?);
        self.inputs.add(input, gradient)
    }

    /// Hands over a gradient of any layout, if the input wants it.
    pub fn pass_on(&mut self, input: usize, gradient: Gradient) -> Result<()> {
        self.inputs.give(input, || Ok(gradient))
    }

    /// Takes what has reached a wanted `input` so far, contiguous and in the type of the kernels. The
    /// pass must give it back as part of its own gradient.
    pub fn take_sum(&mut self, input: usize) -> Result<Option<Gradient>> {
        if self.edge(input).dtype() != self.dtype {
            return Ok(None);
        }
        self.inputs.take_sum(input).map(Gradient::contiguous).transpose()
    }

    /// Adds `part` to the elements of the input's gradient that `view` selects.
    pub fn add_to_part(
        &mut self,
        input: usize,
        part: &Tensor,
        view: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        if !self.wants(input) {
            return Ok(());
        }
        let edge = self.edge(input).clone();
        add_to_part(self.inputs, input, edge.shape(), edge.dtype(), part, view)
    }
}

/// Adds `part` to some elements of the gradient of an `input` of this shape and type, in place if the
/// pass alone has that. Cutting a tensor into n parts then costs one gradient, and not n.
pub(crate) fn add_to_part(
    inputs: &mut dyn Inputs,
    input: usize,
    shape: &Shape,
    dtype: DType,
    part: &Tensor,
    view: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<()> {
    let sum = match inputs.take_sum(input) {
        Some(sum) if sum.is_exclusive() => sum.contiguous()?,
        Some(sum) => Gradient::fresh(copy::scaled(sum.peek(), 1., dtype)?),
        None => Gradient::fresh(Tensor::zeros(shape, dtype, part.device())?),
    };
    copy::write(part, &view(sum.peek())?, 1., copy::Write::Add)?;
    inputs.add(input, sum)
}
