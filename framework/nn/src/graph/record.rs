//! Recording an op whose forward pass and backward rule are CPU kernels, or whose rule is made of ops.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use candle_core::{Device, Error, Result, Shape, Storage, Tensor, bail};

use super::link::{self, InTransit};
use super::node::{Description, Edge, Inputs, Node, Origin, Rule, Seed};
use super::{Gradient, edge_of, leads_to_variable};
use crate::context::{self, Mode, Moment, Scope};
use crate::data::{Data, widen};
use crate::kernels::elementwise;
use crate::kernels::simd::Real;
use crate::precision::{self, Precision};

/// The inputs of one call of an op.
pub(crate) struct Operands<'a> {
    /// What the user called.
    pub name: &'static str,
    pub tensors: &'a [&'a Tensor],
}

impl<'a> Deref for Operands<'a> {
    type Target = [&'a Tensor];

    fn deref(&self) -> &Self::Target {
        self.tensors
    }
}

/// False for a constant, a frozen parameter, and what was computed under `no_grad`.
pub(crate) fn takes_gradient(x: &Tensor) -> bool {
    let is_live = |scope: &Scope| {
        if x.is_variable() {
            scope.frozen.as_ref().is_none_or(|frozen| !frozen.is_frozen(x.id()))
        } else {
            scope.timeline.mode_at(Moment::of(x)) != Mode::Disabled
                && scope
                    .trace
                    .as_ref()
                    .is_none_or(|trace| leads_to_variable(x, &mut trace.leads_to_variable.lock()))
        }
    };
    x.track_op() && Scope::read(is_live)
}

/// Whether an op that runs now must record a way back to `input`. If not, its history ends here, and is
/// left for the checks.
pub(crate) fn needs_gradient(input: &Tensor) -> bool {
    let is_needed = context::is_grad_enabled() && takes_gradient(input);
    if !is_needed {
        context::leave_for_checks(input);
    }
    is_needed
}

/// `x` for Candle's ops: without its history, unless it needs a gradient.
pub(crate) fn operand(x: &Tensor) -> Tensor {
    if needs_gradient(x) { x.clone() } else { x.detach() }
}

/// Whether `x` is known to be in half precision already.
pub(crate) fn is_rounded(x: &Tensor) -> bool {
    match super::op_of(x) {
        Some(candle_core::op::Op::Reshape(original)) => is_rounded(original),
        _ => matches!(edge_of(x), Edge::Ours(origin) if origin.description().is_rounded),
    }
}

/// Makes the tensor of an op's result and, if any input needs a gradient, records `pass`. That gets
/// the result's gradient to keep or to reuse.
pub(crate) fn record<T: Real>(
    inputs: &Operands,
    output: Vec<T>,
    shape: impl Into<Shape>,
    pass: impl Fn(Vec<T>, &Backward<T>) + Send + Sync + 'static,
) -> Result<Tensor> {
    Recording::of(inputs).finish(output, shape, pass)
}

/// [`record`] for an op that keeps nothing, and whose one `rule` serves for derivatives of any order.
pub(crate) fn record_rule<T: Real>(
    inputs: &Operands,
    output: Vec<T>,
    shape: impl Into<Shape>,
    rule: impl Fn(Gradient, &mut dyn Inputs) -> Result<()> + Send + Sync + 'static,
) -> Result<Tensor> {
    let results = vec![Values { values: output, shape: shape.into() }];
    Ok(attach(inputs, results, AnyOrder(rule))?.remove(0))
}

/// A copy of an f32 tensor, rounded to the current precision as its gradient will be.
pub(crate) fn relay(x: &Tensor) -> Result<Tensor> {
    let input = Operands { name: "rounding", tensors: &[x] };
    let copy = elementwise::copy(&Data::<f32>::of(x)?.read());
    record_rule(&input, copy, x.shape(), |gradient, inputs| inputs.give(0, || Ok(gradient)))
}

struct AnyOrder<F>(F);

impl<F: Fn(Gradient, &mut dyn Inputs) -> Result<()> + Send + Sync + 'static> Rule for AnyOrder<F> {
    fn backward(
        &self,
        _: &Origin,
        gradients: &mut [Option<Gradient>],
        inputs: &mut dyn Inputs,
    ) -> Result<()> {
        self.0(gradients[0].take().expect("the only result has a gradient"), inputs)
    }
}

pub(super) type SecondOrderRule = dyn Fn(&Tensor, &mut SecondOrder) -> Result<()> + Send + Sync;

/// [`record`] with options.
pub(crate) struct Recording<'a> {
    inputs: &'a Operands<'a>,
    pub(super) keeps_output: bool,
    pub(super) second_order: Option<Box<SecondOrderRule>>,
}

impl<'a> Recording<'a> {
    pub fn of(inputs: &'a Operands<'a>) -> Self {
        Self { inputs, keeps_output: false, second_order: None }
    }

    /// Lets the rules read the op's result.
    pub fn keep_output(self) -> Self {
        Self { keeps_output: true, ..self }
    }

    /// Adds the backward rule in terms of tensors, for gradients that are differentiated again.
    pub fn second_order(
        self,
        rule: impl Fn(&Tensor, &mut SecondOrder) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { second_order: Some(Box::new(rule)), ..self }
    }

    /// [`Self::second_order`] by way of an op's `composed` form, on the `kept` values of all its inputs.
    pub fn second_order_through(
        self,
        kept: Vec<Tensor>,
        composed: impl Fn(&[&Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.second_order(move |dy, again| again.through(&kept, dy, &composed))
    }

    pub fn finish<T: Real>(
        self,
        output: Vec<T>,
        shape: impl Into<Shape>,
        pass: impl Fn(Vec<T>, &Backward<T>) + Send + Sync + 'static,
    ) -> Result<Tensor> {
        self.finish_in_any_layout(output, shape, move |gradient, back| {
            pass(gradient.into_vec()?, back);
            Ok(())
        })
    }

    /// [`Self::finish`] for a pass that takes the gradient as it comes.
    pub fn finish_in_any_layout<T: Real>(
        self,
        output: Vec<T>,
        shape: impl Into<Shape>,
        pass: impl Fn(Gradient, &Backward<T>) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let result = Values { values: output, shape: shape.into() };
        let pass = move |gradients: &mut [Option<Gradient>], back: &Backward<T>| {
            pass(gradients[0].take().expect("the only result has a gradient"), back)
        };
        Ok(self.attach(vec![result], Box::new(pass))?.remove(0))
    }

    /// [`Self::finish`] for several results of one shape, of which some may get no gradient.
    pub fn finish_several<T: Real>(
        self,
        outputs: Vec<Vec<T>>,
        shape: &Shape,
        pass: impl Fn(&[Option<Vec<T>>], &Backward<T>) + Send + Sync + 'static,
    ) -> Result<Vec<Tensor>> {
        let results = outputs.into_iter().map(|values| Values { values, shape: shape.clone() });
        let pass = move |gradients: &mut [Option<Gradient>], back: &Backward<T>| {
            let to_vec =
                |slot: &mut Option<Gradient>| slot.take().map(Gradient::into_vec).transpose();
            pass(&gradients.iter_mut().map(to_vec).collect::<Result<Vec<_>>>()?, back);
            Ok(())
        };
        self.attach(results.collect(), Box::new(pass))
    }

    fn attach<T: Real>(self, results: Vec<Values<T>>, pass: Box<Pass<T>>) -> Result<Vec<Tensor>> {
        let outputs = self.keeps_output.then(Arc::default);
        let rule = Kernel { pass, second_order: self.second_order, outputs: outputs.clone() };
        let tensors = attach(self.inputs, results, rule)?;
        if let Some(outputs) = outputs.filter(|_| tensors[0].track_op()) {
            let kept = tensors.iter().map(Data::of).collect::<Result<_>>()?;
            outputs.get_or_init(|| kept);
        }
        Ok(tensors)
    }
}

/// `None` for an input that needs no gradient.
pub(super) fn edges_of(inputs: &Operands) -> Vec<Option<Edge>> {
    inputs.iter().map(|input| needs_gradient(input).then(|| edge_of(input))).collect()
}

struct Values<T> {
    values: Vec<T>,
    shape: Shape,
}

fn attach<T: Real>(
    inputs: &Operands,
    mut results: Vec<Values<T>>,
    rule: impl Rule,
) -> Result<Vec<Tensor>> {
    let precision = precision::draw::<T>();
    for result in &mut results {
        assert_eq!(result.values.len(), result.shape.elem_count());
        if let Some(precision) = precision {
            let rounding = precision.rounding.forked(Precision::OUTPUT_STREAM);
            rounding.apply(bytemuck::cast_slice_mut(&mut result.values));
        }
    }
    let edges = edges_of(inputs);
    if edges.iter().all(Option::is_none) {
        let constant =
            |result: Values<T>| Tensor::from_vec(result.values, result.shape, &Device::Cpu);
        return results.into_iter().map(constant).collect();
    }
    let describe = |result: &Values<T>| Description {
        shape: result.shape.clone(),
        dtype: T::DTYPE,
        device: Device::Cpu,
        is_rounded: precision.is_some(),
    };
    let node = Node {
        name: inputs.name,
        inputs: edges,
        results: results.iter().map(describe).collect(),
        precision,
        rule: Box::new(rule),
        in_transit: InTransit::default(),
    };
    let storage = |result: Values<T>| Storage::Cpu(T::to_cpu_storage_owned(result.values));
    link::attach(node, results.into_iter().map(storage))
}

type Pass<T> = dyn Fn(&mut [Option<Gradient>], &Backward<T>) -> Result<()> + Send + Sync;

struct Kernel<T> {
    pass: Box<Pass<T>>,
    second_order: Option<Box<SecondOrderRule>>,
    /// Filled once the results exist, if they are kept.
    outputs: Option<Arc<OnceLock<Vec<Data<T>>>>>,
}

impl<T: Real> Rule for Kernel<T> {
    fn backward(
        &self,
        own: &Origin,
        gradients: &mut [Option<Gradient>],
        inputs: &mut dyn Inputs,
    ) -> Result<()> {
        let outputs = self.outputs.as_ref().and_then(|kept| kept.get()).map_or(&[][..], |all| all);
        if inputs.creates_graph() {
            let output = outputs.first().map(Data::tensor);
            return differentiate_again(
                self.second_order.as_deref(),
                own,
                output,
                gradients,
                inputs,
            );
        }
        let back = Backward {
            edges: &own.node.inputs,
            outputs,
            inputs: RefCell::new(inputs),
            failure: RefCell::new(None),
        };
        (self.pass)(gradients, &back)?;
        back.failure.into_inner().map_or(Ok(()), Err)
    }
}

/// What a kernel's backward pass writes its inputs' gradients to, by the inputs' positions.
pub(crate) struct Backward<'a, T> {
    edges: &'a [Option<Edge>],
    outputs: &'a [Data<T>],
    inputs: RefCell<&'a mut dyn Inputs>,
    failure: RefCell<Option<Error>>,
}

impl<'a, T: Real> Backward<'a, T> {
    /// The results of an op recorded with [`Recording::keep_output`].
    pub fn outputs(&self) -> &'a [Data<T>] {
        self.outputs
    }

    /// If the input wants a gradient, has `write` produce it in place. Its flag says whether to add
    /// to the slice, or else to overwrite it.
    pub fn write(&self, input: usize, write: impl FnOnce(&mut [T], bool)) {
        self.note(self.inputs.borrow_mut().write(input, write));
    }

    /// If the input wants a gradient, computes it and hands it over.
    pub fn give(&self, input: usize, compute: impl FnOnce() -> Vec<T>) {
        let Some(Some(edge)) = self.edges.get(input) else { return };
        let gradient = || Gradient::from_vec(compute(), edge.shape());
        self.note(self.inputs.borrow_mut().give(input, gradient));
    }

    /// Hands over a gradient of any layout, if the input wants it.
    pub fn pass_on(&self, input: usize, gradient: Gradient) -> Result<()> {
        self.inputs.borrow_mut().give(input, || Ok(gradient))
    }

    fn note(&self, result: Result<()>) {
        if let Err(error) = result {
            self.failure.borrow_mut().get_or_insert(error);
        }
    }
}

/// Runs an op's second-order `rule`, or says that it has none.
pub(super) fn differentiate_again(
    rule: Option<&SecondOrderRule>,
    own: &Origin,
    output: Option<&Tensor>,
    gradients: &[Option<Gradient>],
    inputs: &mut dyn Inputs,
) -> Result<()> {
    let (Some(rule), [Some(gradient)]) = (rule, gradients) else {
        bail!(
            "{} has no second derivative; write it with Tensor methods, or leave create_graph off",
            own.node.name
        )
    };
    rule(&widen(&gradient.clone().into_tensor())?, &mut SecondOrder { own, output, inputs })
}

/// What a second-order rule reads its op's tensors from, with their history and in at least f32, and
/// gives gradients to.
pub(crate) struct SecondOrder<'a> {
    own: &'a Origin,
    output: Option<&'a Tensor>,
    inputs: &'a mut dyn Inputs,
}

impl SecondOrder<'_> {
    /// The input at `position`, of which the op has kept the `values`.
    pub fn input(&self, position: usize, values: &Tensor) -> Result<Tensor> {
        widen(&match &self.own.node.inputs[position] {
            None => values.clone(),
            Some(Edge::Candle(tensor)) => tensor.clone(),
            Some(Edge::Ours(origin)) => {
                link::revive(origin, &values.to_dtype(origin.description().dtype)?)?
            }
        })
    }

    /// The result of an op recorded with [`Recording::keep_output`].
    pub fn output(&self) -> Result<Tensor> {
        widen(&link::revive(self.own, self.output.expect("the op keeps its output"))?)
    }

    /// If the input wants a gradient, computes it and hands it over.
    pub fn give(
        &mut self,
        input: usize,
        compute: impl FnOnce(&Self) -> Result<Tensor>,
    ) -> Result<()> {
        if !self.inputs.wants(input) {
            return Ok(());
        }
        let gradient = compute(self)?;
        self.inputs.add(input, Gradient::shared(gradient))
    }

    /// Differentiates the op's `composed` form, on all of its inputs.
    pub fn through(
        &mut self,
        kept: &[Tensor],
        gradient: &Tensor,
        composed: impl FnOnce(&[&Tensor]) -> Result<Tensor>,
    ) -> Result<()> {
        let revive = |(position, values)| self.input(position, values);
        let inputs = kept.iter().enumerate().map(revive).collect::<Result<Vec<_>>>()?;
        let tensor = composed(&inputs.iter().collect::<Vec<_>>())?;
        let seed = Seed { tensor, gradient: Gradient::shared(gradient.clone()) };
        self.inputs.pull_back(vec![seed])
    }
}
