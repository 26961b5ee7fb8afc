//! Named parts of a model, which a strategy can place on devices or compute again.
//!
//! A block is a plain call unless a [`Scheduler`] says otherwise. What follows a block, up to the
//! next one, runs where that block does. Blocks inside a block are always plain calls.
//!
//! ```
//! use candle_lightning_nn::{self as nn, Block, Module, candle::*};
//!
//! let block = nn::ParamStore::new(0).build(|vb| nn::linear(4, 2, vb).map(|fc| Block::new("head", fc)))?;
//! let x = Tensor::ones((3, 4), DType::F32, &Device::Cpu)?;
//! assert_eq!(block.forward(&x)?.dims(), [3, 2]);
//!
//! let [sum] = block.call([&x, &x], |fc, [a, b]| Ok([(fc.forward(a)? + fc.forward(b)?)?]))?;
//! assert_eq!(sum.dims(), [3, 2]);
//! # Ok::<(), Error>(())
//! ```

mod recompute;

use std::cell::Cell;
use std::ops::Deref;
use std::sync::Arc;

use candle_core::{Module, ModuleT, Result, Tensor};
pub use recompute::is_recomputing;

use crate::context::{BACKEND, Backend, Moment, Scope, peek, scoped, with_backend};
pub use crate::survey::Visit;
use crate::{parallel, survey};

/// Decides what happens as a forward pass enters each block.
pub trait Scheduler: Send + Sync {
    /// Called on the pass's own thread, which it may keep waiting.
    fn enter(&self, block: &str) -> Entry;

    /// Called before the forward pass.
    fn start(&self) {}

    /// Called at the end of the backward pass, before the last gradients are added to their sums.
    fn end_backward(&self) {}
}

/// A [`Scheduler`]'s decision.
#[derive(Default)]
pub struct Entry {
    /// Keeps only the block's inputs, and runs it again for the backward pass.
    pub recompute: bool,
    /// Called when the backward pass is done with this block and all that follows it, and has yet to
    /// start on what precedes it.
    pub on_return: Option<Arc<dyn Fn() + Send + Sync>>,
}

/// Recomputes every block, which is also called activation checkpointing.
#[derive(Clone, Copy, Debug)]
pub struct RecomputeAll;

impl Scheduler for RecomputeAll {
    fn enter(&self, _: &str) -> Entry {
        Entry { recompute: true, on_return: None }
    }
}

/// Where the forward pass went from one stage to the next. The graph stays whole, since cutting it
/// would lose the gradients of skip connections.
pub(crate) struct Boundary {
    pub moment: Moment,
    pub on_return: Arc<dyn Fn() + Send + Sync>,
}

thread_local! {
    static SCHEDULER: Cell<Option<Arc<dyn Scheduler>>> = const { Cell::new(None) };
    /// Set during a scheduled forward pass.
    static BOUNDARIES: Cell<Option<Vec<Boundary>>> = const { Cell::new(None) };
}

/// Runs `f` with `scheduler` in charge of its blocks.
pub fn with_scheduler<R>(scheduler: Arc<dyn Scheduler>, f: impl FnOnce() -> R) -> R {
    let scheduled = || {
        scheduler.start();
        scoped(&BOUNDARIES, Some(Vec::new()), || scoped(&SCHEDULER, Some(scheduler), f))
    };
    let scope = Scope { is_side_task: false, ..Scope::current() };
    with_backend(|backend| &mut backend.scratch_limit, None, || scope.run(scheduled))
}

/// Runs `forward`, which returns its loss if it has one, and measures its blocks in the order in
/// which they ran. The first visit is what precedes them. Sizes are those of f32.
pub fn survey<E>(
    forward: impl FnOnce() -> std::result::Result<Option<Tensor>, E>,
) -> std::result::Result<Vec<Visit>, E> {
    struct RunPlainly;
    impl Scheduler for RunPlainly {
        fn enter(&self, _: &str) -> Entry {
            Entry::default()
        }
    }
    // On one thread, so that every kernel reports to this thread's survey.
    survey::record(|| parallel::with_threads(1, || with_scheduler(Arc::new(RunPlainly), forward)))
}

/// The scheduler in charge here. The parallel tasks of a step have none, or it would matter which
/// of them happen to run on the step's own thread.
fn scheduler() -> Option<Arc<dyn Scheduler>> {
    let scheduler = peek(&SCHEDULER, |scheduler| scheduler.clone())?;
    let is_side_task = Scope::read(|scope| scope.is_side_task);
    if is_side_task { None } else { Some(scheduler) }
}

/// The boundaries that the forward pass has crossed, for its backward pass.
pub(crate) fn take_boundaries() -> Vec<Boundary> {
    peek(&BOUNDARIES, |crossed| crossed.as_mut().map(std::mem::take).unwrap_or_default())
}

/// For a [`Scheduler`]: from now until [`with_scheduler`] returns, matrix products and convolutions
/// split their work so that their scratch memory stays within about this many bytes.
pub fn limit_scratch(bytes: usize) {
    BACKEND.set(Backend { scratch_limit: Some(bytes), ..BACKEND.get() });
}

/// Tells the scheduler, if there is one, that the backward pass is at its end.
pub(crate) fn end_backward() {
    if let Some(scheduler) = scheduler() {
        scheduler.end_backward();
    }
}

/// Whether a block is a plain call here.
pub(crate) fn is_plain() -> bool {
    scheduler().is_none()
}

/// A layer under a name. It dereferences to the layer, and is a `Module` if the layer is.
#[derive(Debug)]
pub struct Block<L> {
    name: Arc<str>,
    layer: Arc<L>,
}

impl<L: Send + Sync + 'static> Block<L> {
    /// Names `layer`.
    pub fn new(name: impl AsRef<str>, layer: L) -> Self {
        Self { name: name.as_ref().into(), layer: Arc::new(layer) }
    }

    /// Runs a layer of any number of tensors. `forward` may be run again for the backward pass, with
    /// the same random numbers.
    pub fn call<const N: usize, const M: usize>(
        &self,
        inputs: [&Tensor; N],
        forward: impl Fn(&L, [&Tensor; N]) -> Result<[Tensor; M]> + Send + Sync + 'static,
    ) -> Result<[Tensor; M]> {
        let Some(scheduler) = scheduler() else {
            return forward(&self.layer, inputs);
        };
        let layer = self.layer.clone();
        let forward = move |inputs: &[Tensor]| {
            forward(&layer, std::array::from_fn(|i| &inputs[i])).map(Vec::from)
        };
        let outputs = run_scheduled(&*scheduler, &self.name, &inputs, Box::new(forward))?;
        Ok(std::array::from_fn(|i| outputs[i].clone()))
    }
}

type Forward = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

fn run_scheduled(
    scheduler: &dyn Scheduler,
    name: &Arc<str>,
    inputs: &[&Tensor],
    forward: Forward,
) -> Result<Vec<Tensor>> {
    survey::enter(name, inputs);
    let Entry { recompute, on_return } = scheduler.enter(name);
    if let Some(on_return) = on_return {
        let boundary = Boundary { moment: Moment::now(), on_return };
        peek(&BOUNDARIES, |crossed| crossed.get_or_insert_default().push(boundary));
    }
    let inputs: Vec<_> = inputs.iter().copied().cloned().collect();
    // Blocks inside this one are plain calls.
    let forward: Forward = Box::new(move |inputs| scoped(&SCHEDULER, None, || forward(inputs)));
    let outputs =
        if recompute { recompute::run(name, &inputs, forward)? } else { forward(&inputs)? };
    survey::leave(&outputs);
    Ok(outputs)
}

impl<L> Clone for Block<L> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), layer: self.layer.clone() }
    }
}

impl<L> Deref for Block<L> {
    type Target = L;

    fn deref(&self) -> &L {
        &self.layer
    }
}

impl<L: Module + Send + Sync + 'static> Module for Block<L> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let [y] = self.call([x], |layer, [x]| Ok([layer.forward(x)?]))?;
        Ok(y)
    }
}

/// A [`Block`] for a layer that behaves differently in training.
#[derive(Clone, Debug)]
pub struct BlockT<L>(pub(crate) Block<L>);

impl<L: ModuleT + Send + Sync + 'static> BlockT<L> {
    /// Names `layer`.
    pub fn new(name: impl AsRef<str>, layer: L) -> Self {
        Self(Block::new(name, layer))
    }
}

impl<L: ModuleT + Send + Sync + 'static> ModuleT for BlockT<L> {
    fn forward_t(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        let [y] = self.0.call([x], move |layer, [x]| Ok([layer.forward_t(x, train)?]))?;
        Ok(y)
    }
}
