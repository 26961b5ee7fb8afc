//! A layer under a name, which a scheduler is told of.

pub(super) mod recompute;

use std::ops::Deref;
use std::sync::Arc;

use candle_core::{Module, ModuleT, Result, Tensor};

use crate::params::sharding;
use crate::runtime::context::schedule::{Boundary, Entry, Scheduler, scheduler, with_scheduler};
use crate::runtime::context::{Context, Moment, Observer, Survey, Visit, lease};
use crate::runtime::parallel;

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
    // On one thread, so that the ops report in the same order in every run.
    Survey::record(|| parallel::with_threads(1, || with_scheduler(Arc::new(RunPlainly), forward)))
}

/// Runs `f` with its blocks as plain calls, which no strategy places or recomputes. A pipeline takes a step through its stages
/// once, so this is for a further pass without gradients, such as a teacher's.
pub fn unscheduled<R>(f: impl FnOnce() -> R) -> R {
    Context::with(|context| &mut context.own.scheduler, None, f)
}

/// A layer under a name. It dereferences to the layer, and is a `Module` if the layer is.
#[derive(Debug)]
pub struct Block<L> {
    name: Arc<str>,
    layer: Arc<L>,
    /// Those of its weights that are sharded.
    sharded: Arc<[Tensor]>,
}

impl<L: Send + Sync + 'static> Block<L> {
    /// Names `layer`. Give it the name of the layer's `VarBuilder`, or the end of that, so that a strategy can tell which
    /// weights are the block's.
    ///
    /// # Panics
    ///
    /// If those weights are to be sharded, and a device has no room for its shards.
    pub fn new(name: impl AsRef<str>, layer: L) -> Self {
        let name = name.as_ref();
        let sharded = sharding::shard_block(name)
            .unwrap_or_else(|error| panic!("cannot shard the block {name:?}: {error}"));
        Self { name: name.into(), layer: Arc::new(layer), sharded: sharded.into() }
    }

    /// Runs a layer of any number of tensors. `forward` may be run again for the backward pass, with
    /// the same random numbers.
    pub fn call<const N: usize, const M: usize>(
        &self,
        inputs: [&Tensor; N],
        forward: impl Fn(&L, [&Tensor; N]) -> Result<[Tensor; M]> + Send + Sync + 'static,
    ) -> Result<[Tensor; M]> {
        let Some(scheduler) = scheduler() else {
            return lease::holding(&self.sharded, || forward(&self.layer, inputs));
        };
        let Self { layer, sharded, .. } = self.clone();
        let forward = move |inputs: &[Tensor]| {
            let inputs = std::array::from_fn(|i| &inputs[i]);
            lease::holding(&sharded, || forward(&layer, inputs)).map(Vec::from)
        };
        let outputs = run_scheduled(&*scheduler, &self.name, &inputs, Box::new(forward))?;
        Ok(std::array::from_fn(|i| outputs[i].clone()))
    }
}

pub(super) type Forward = Box<dyn Fn(&[Tensor]) -> Result<Vec<Tensor>> + Send + Sync>;

fn run_scheduled(
    scheduler: &dyn Scheduler,
    name: &Arc<str>,
    inputs: &[&Tensor],
    forward: Forward,
) -> Result<Vec<Tensor>> {
    Observer::surveying(|survey| survey.enter_block(name, inputs));
    let Entry { recompute, on_return } = scheduler.enter(name);
    if let Some(on_return) = on_return {
        let boundary = Boundary { moment: Moment::now(), on_return };
        Context::write(|context| context.own.boundaries.push(boundary));
    }
    let inputs: Vec<_> = inputs.iter().copied().cloned().collect();
    // Blocks inside this one are plain calls.
    let forward: Forward = Box::new(move |inputs| unscheduled(|| forward(inputs)));
    let outputs =
        if recompute { recompute::run(name, &inputs, forward)? } else { forward(&inputs)? };
    Observer::surveying(|survey| survey.leave_block(&outputs));
    Ok(outputs)
}

impl<L> Clone for Block<L> {
    fn clone(&self) -> Self {
        Self { name: self.name.clone(), layer: self.layer.clone(), sharded: self.sharded.clone() }
    }
}

impl<L> Deref for Block<L> {
    type Target = L;

    fn deref(&self) -> &L {
        // If the weights cannot be had, their use fails and says why.
        let _ = lease::need(&*self.sharded);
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
