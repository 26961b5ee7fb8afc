//! Backward passes of our own inside Candle's graph.
//!
//! Candle allocates zeros and adds at every edge of its graph, which costs more than most of our
//! kernels. So each of our ops has a scalar *token*, and its output is a child of that token. An op
//! whose input came from another of ours links to that input's token instead of the input, and
//! hands the gradient over in a [`Mailbox`]. Candle still orders the whole pass, and a gradient
//! crosses into its bookkeeping only where one of its own ops consumes or produces the tensor.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use candle_core::{
    CpuStorage, CustomOp1, CustomOp3, Device, Layout, Result, Shape, Tensor, TensorId, bail,
};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;

use crate::block::boundary::{self, Stash};
use crate::data::Data;
use crate::kernels::simd::Real;
use crate::kernels::{elementwise, unfilled};
use crate::precision::{self, Precision};
use crate::{context, gradients, params};

/// Sums the gradients of one tensor until its producer collects them.
struct Mailbox<T>(Mutex<Option<Vec<T>>>);

impl<T: Real> Mailbox<T> {
    fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(None)))
    }

    fn collect(&self, len: usize) -> Vec<T> {
        self.0.lock().take().unwrap_or_else(|| vec![T::zero(); len])
    }
}

/// Where the gradient of an input goes.
struct Edge<T> {
    mailbox: Arc<Mailbox<T>>,
    len: usize,
    /// Set for a variable, whose gradient may go straight to the [`crate::Gradients`] being filled.
    variable: Option<TensorId>,
}

/// What a backward pass writes its inputs' gradients to, by the inputs' positions.
pub(crate) struct Backward<'a, T> {
    edges: &'a [Option<Edge<T>>],
    output: Option<&'a Data<T>>,
    failure: &'a Cell<Option<candle_core::Error>>,
}

impl<'a, T: Real> Backward<'a, T> {
    /// The output of an op recorded with [`record_keeping_output`].
    pub fn output(&self) -> &'a Data<T> {
        self.output.expect("the op keeps its output")
    }

    /// Ends the whole backward pass with `error`.
    pub fn fail(&self, error: candle_core::Error) {
        self.failure.set(Some(error));
    }

    /// If the input wants a gradient, has `write` produce it in place. Its flag says whether to add
    /// to the slice, or else to overwrite it.
    pub fn write(&self, input: usize, write: impl FnOnce(&mut [T], bool)) {
        let Some(Some(edge)) = self.edges.get(input) else { return };
        let Some(write) = gradients::write_if_collecting(edge.variable, write) else { return };
        let mut gradient = edge.mailbox.0.lock();
        let accumulate = gradient.is_some();
        write(gradient.get_or_insert_with(|| unfilled(edge.len)), accumulate);
    }

    /// If the input wants a gradient, computes it and hands it over.
    pub fn give(&self, input: usize, compute: impl FnOnce() -> Vec<T>) {
        let Some(Some(edge)) = self.edges.get(input) else { return };
        let gradient = compute();
        assert_eq!(gradient.len(), edge.len, "gradient of input {input}");
        if edge.variable.is_none()
            && let empty @ None = &mut *edge.mailbox.0.lock()
        {
            *empty = Some(gradient);
            return;
        }
        self.write(input, |to, accumulate| elementwise::add_or_assign(to, &gradient, accumulate));
    }
}

/// A backward pass: it gets the output's gradient to keep or to reuse.
pub(crate) trait Pass<T>: Fn(Vec<T>, Backward<T>) + Send + Sync + 'static {}
impl<T, F: Fn(Vec<T>, Backward<T>) + Send + Sync + 'static> Pass<T> for F {}

struct Node<T> {
    edges: Vec<Option<Edge<T>>>,
    mailbox: Arc<Mailbox<T>>,
    len: usize,
    kept: RwLock<Option<Kept<T>>>,
    precision: Option<Precision>,
}

/// The activations that a backward pass reads.
struct Kept<T> {
    pass: Box<dyn Pass<T>>,
    output: Option<Data<T>>,
}

impl<T: Real> Stash for Node<T> {
    fn release(&self) {
        self.kept.write().take();
    }
}

/// Makes the tensor of an op's result and, if any input needs a gradient, records `pass`.
pub(crate) fn record<T: Real>(
    inputs: &[&Tensor],
    output: Vec<T>,
    shape: impl Into<Shape>,
    pass: impl Fn(Vec<T>, Backward<T>) + Send + Sync + 'static,
) -> Result<Tensor> {
    Ok(attach(inputs, output, shape.into(), Box::new(pass))?.0)
}

/// [`record`] for a pass that reads [`Backward::output`].
pub(crate) fn record_keeping_output<T: Real>(
    inputs: &[&Tensor],
    output: Vec<T>,
    shape: impl Into<Shape>,
    pass: impl Fn(Vec<T>, Backward<T>) + Send + Sync + 'static,
) -> Result<Tensor> {
    let (output, node) = attach(inputs, output, shape.into(), Box::new(pass))?;
    if let Some(node) = node
        && let Some(kept) = &mut *node.kept.write()
    {
        kept.output = Some(Data::of(&output)?);
    }
    Ok(output)
}

/// A copy of an f32 tensor, as an op of ours.
pub(crate) fn relay(x: &Tensor) -> Result<Tensor> {
    record(&[x], elementwise::copy(&Data::<f32>::of(x)?.read()), x.shape(), |dy, back| {
        back.give(0, || dy)
    })
}

/// What stands for `x` in the graph.
pub(crate) fn node_of(x: &Tensor) -> Tensor {
    origin_of::<f32>(x).map_or_else(|| x.clone(), |origin| origin.token.clone())
}

pub(crate) fn needs_gradient(input: &Tensor) -> bool {
    input.track_op() && context::is_grad_enabled() && !params::is_frozen(input)
}

type Attached<T> = (Tensor, Option<Arc<Node<T>>>);

fn attach<T: Real>(
    inputs: &[&Tensor],
    mut output: Vec<T>,
    shape: Shape,
    pass: Box<dyn Pass<T>>,
) -> Result<Attached<T>> {
    assert_eq!(output.len(), shape.elem_count());
    let precision = precision::draw::<T>().inspect(|precision| precision.round_output(&mut output));
    let mut parents = Vec::with_capacity(inputs.len());
    let mut connect = |(position, &input): (usize, &&Tensor)| {
        let (mailbox, parent) = match origin_of::<T>(input) {
            Some(origin) => (origin.mailbox.clone(), (origin.token.clone(), Parent::Token)),
            None => (Mailbox::new(), (input.clone(), Parent::Input(position))),
        };
        parents.push(parent);
        Edge { mailbox, len: input.elem_count(), variable: input.is_variable().then(|| input.id()) }
    };
    let edges =
        inputs.iter().enumerate().map(|input| needs_gradient(input.1).then(|| connect(input)));
    let edges: Vec<_> = edges.collect();
    if parents.is_empty() {
        return Ok((Tensor::from_vec(output, shape, &Device::Cpu)?, None));
    }
    let (mailbox, len) = (Mailbox::new(), output.len());
    let kept = RwLock::new(Some(Kept { pass, output: None }));
    let node = Arc::new(Node { edges, mailbox: mailbox.clone(), len, kept, precision });

    // A custom op has three arguments, so further parents hang on earlier links of a chain.
    let token = loop {
        let mut next = || parents.pop().unwrap_or_else(|| (signal(), Parent::Unused));
        let [a, b, c] = [next(), next(), next()];
        let link =
            Link { node: node.clone(), parents: [a.1, b.1, c.1], is_last: parents.is_empty() };
        let token = a.0.apply_op3(&b.0, &c.0, link)?;
        if parents.is_empty() {
            break token;
        }
        parents.push((token, Parent::Token));
    };
    boundary::note_op(&token, &node);
    let origin = Arc::new(Origin {
        token: token.clone(),
        mailbox,
        channels_last: OnceLock::new(),
        is_rounded: precision.is_some().into(),
    });
    let weak = Arc::downgrade(&origin);
    let output = token.apply_op1(Emit { origin, output: Mutex::new(Some((output, shape))) })?;
    remember(&output, weak);
    Ok((output, Some(node)))
}

/// The value of a token's gradient, which says only that its mailbox is ready.
pub(crate) fn signal() -> Tensor {
    thread_local! {
        static SIGNAL: Tensor = Tensor::new(0f32, &Device::Cpu).expect("a scalar fits");
    }
    SIGNAL.with(Tensor::clone)
}

#[derive(Clone, Copy)]
enum Parent {
    Unused,
    Token,
    /// An input that Candle produced, or a variable.
    Input(usize),
}

/// Makes a token of its parents. Candle visits the last link of a chain first.
struct Link<T> {
    node: Arc<Node<T>>,
    parents: [Parent; 3],
    is_last: bool,
}

impl<T: Real> Link<T> {
    fn gradient(&self, parent: Parent, argument: &Tensor) -> Result<Option<Tensor>> {
        let edge = match parent {
            Parent::Unused => return Ok(None),
            Parent::Token => return Ok(Some(signal())),
            Parent::Input(position) => {
                self.node.edges[position].as_ref().expect("a parent has an edge")
            }
        };
        // Candle panics unless a computed tensor gets a gradient; a variable may go without.
        if edge.variable.is_some() && edge.mailbox.0.lock().is_none() {
            return Ok(None);
        }
        Tensor::from_vec(edge.mailbox.collect(edge.len), argument.shape(), &Device::Cpu).map(Some)
    }
}

impl<T: Real> CustomOp3 for Link<T> {
    fn name(&self) -> &'static str {
        "link"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.]), Shape::from(())))
    }

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        _: &Tensor,
        _: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        if self.is_last {
            let Node { edges, mailbox, len, kept, precision } = &*self.node;
            let kept = kept.read();
            let Some(Kept { pass, output }) = &*kept else {
                bail!(
                    "a step uses a tensor from an earlier step of a pipeline; keep its `detach()`"
                )
            };
            let (mut gradient, failure) = (mailbox.collect(*len), Cell::new(None));
            precision.inspect(|precision| precision.round_gradient(&mut gradient));
            precision::set(*precision, || {
                pass(gradient, Backward { edges, output: output.as_ref(), failure: &failure })
            });
            failure.into_inner().map_or(Ok(()), Err)?;
        }
        let [first, second, third] = self.parents;
        Ok((self.gradient(first, a)?, self.gradient(second, b)?, self.gradient(third, c)?))
    }
}

/// How to reach the op that produced a tensor. The tensor keeps it alive.
struct Origin<T> {
    token: Tensor,
    mailbox: Arc<Mailbox<T>>,
    channels_last: OnceLock<Tensor>,
    is_rounded: AtomicBool,
}

/// Makes the output of a token, and posts the gradient that Candle's own ops give it.
struct Emit<T> {
    origin: Arc<Origin<T>>,
    output: Mutex<Option<(Vec<T>, Shape)>>,
}

impl<T: Real> CustomOp1 for Emit<T> {
    fn name(&self) -> &'static str {
        "emit"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let (output, shape) = self.output.lock().take().expect("an op is applied once");
        Ok((T::to_cpu_storage_owned(output), shape))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let gradient = Data::<T>::of(gradient)?;
        match &mut *self.origin.mailbox.0.lock() {
            Some(sum) => elementwise::add(sum, &gradient.read()),
            empty => *empty = Some(elementwise::copy(&gradient.read())),
        }
        Ok(Some(signal()))
    }
}

type AnyOrigin = Weak<dyn Any + Send + Sync>;

thread_local! {
    /// A tensor that is missing here, as on another thread, takes Candle's slower way.
    static ORIGINS: RefCell<FxHashMap<TensorId, AnyOrigin>> = RefCell::default();
}

fn remember(tensor: &Tensor, origin: AnyOrigin) {
    ORIGINS.with_borrow_mut(|origins| {
        if origins.len() == origins.capacity() {
            origins.retain(|_, origin| origin.strong_count() > 0);
            origins.reserve(origins.len());
        }
        origins.insert(tensor.id(), origin);
    });
}

fn any_origin_of(tensor: &Tensor) -> Option<AnyOrigin> {
    ORIGINS.with_borrow(|origins| origins.get(&tensor.id()).cloned())
}

fn origin_of<T: Real>(tensor: &Tensor) -> Option<Arc<Origin<T>>> {
    any_origin_of(tensor)?.upgrade()?.downcast().ok()
}

/// Lets our ops pass the gradient of `view`, a reshaped `original`, straight to the latter.
pub(crate) fn alias(view: &Tensor, original: &Tensor) {
    if let Some(origin) = any_origin_of(original) {
        remember(view, origin);
    }
}

/// Notes that `image` was transposed from `channels_last`, so that the next layer can use that.
pub(crate) fn set_channels_last<T: Real>(image: &Tensor, channels_last: &Tensor) {
    if let Some(origin) = origin_of::<T>(image) {
        origin.channels_last.get_or_init(|| channels_last.clone());
    }
}

pub(crate) fn channels_last_of<T: Real>(image: &Tensor) -> Option<Tensor> {
    origin_of::<T>(image)?.channels_last.get().cloned()
}

/// Whether `x` is known to be in half precision already.
pub(crate) fn is_rounded(x: &Tensor) -> bool {
    origin_of::<f32>(x).is_some_and(|origin| origin.is_rounded.load(Ordering::Relaxed))
}

pub(crate) fn mark_rounded(x: &Tensor, is_rounded: bool) {
    origin_of::<f32>(x).inspect(|origin| origin.is_rounded.store(is_rounded, Ordering::Relaxed));
}
