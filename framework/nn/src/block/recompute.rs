//! Trading time for memory: a block as one node of the graph, whose backward pass runs it again.

use std::cell::Cell;
use std::sync::{Arc, LazyLock};

use candle_core::{DType, Device, Result, Tensor, Var};
use parking_lot::Mutex;

use super::Forward;
use crate::autograd::{self, record};
use crate::context::{self, scoped};
use crate::data::Data;
use crate::kernels::elementwise::copy;
use crate::precision::{self, Precision};
use crate::{Rng, gradients};

thread_local! {
    static IS_RECOMPUTING: Cell<bool> = const { Cell::new(false) };
}

/// Candle visits only nodes that depend on a variable, which a block on plain data would not.
static ANCHOR: LazyLock<Var> =
    LazyLock::new(|| Var::new(0f32, &Device::Cpu).expect("a scalar fits"));

/// Whether this is a block's second run, in which a layer must leave its buffers alone.
pub fn is_recomputing() -> bool {
    IS_RECOMPUTING.get()
}

/// A gradient for each of several tensors, on its way from one node to another.
type Slots = Arc<Mutex<Vec<Option<Vec<f32>>>>>;

fn slots(count: usize) -> Slots {
    Arc::new(Mutex::new(vec![None; count]))
}

/// A copy of `values` that is a child of `parent`, and whose gradient goes to one of the `slots`.
fn port(
    values: &Tensor,
    is_rounded: bool,
    parent: &Tensor,
    (slots, slot): (&Slots, usize),
) -> Result<Tensor> {
    let slots = slots.clone();
    let pass = move |dy, _: autograd::Backward<f32>| slots.lock()[slot] = Some(dy);
    let copied = copy(&Data::<f32>::of(&on_host(&values.detach())?)?.read());
    let port = precision::full(|| record(&[parent], copied, values.shape(), pass))?;
    autograd::mark_rounded(&port, is_rounded);
    port.to_device(values.device())?.to_dtype(values.dtype())
}

/// Our own nodes hold f32 on the CPU.
fn on_host(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(DType::F32)?.to_device(&Device::Cpu)
}

/// What it takes to run a block again.
struct Replay {
    forward: Forward,
    /// Each without its history, with whether it takes a gradient and whether it has been rounded.
    inputs: Vec<(Tensor, bool, bool)>,
    rng: Rng,
    precision: Option<Precision>,
}

pub(super) fn run(inputs: &[Tensor], forward: Forward) -> Result<Vec<Tensor>> {
    let kept =
        inputs.iter().map(|x| (x.detach(), autograd::needs_gradient(x), autograd::is_rounded(x)));
    let replay = Replay {
        inputs: kept.collect(),
        rng: context::current_rng(),
        precision: precision::current(),
        forward,
    };
    // The graph of this run says which outputs have gradients, and is dropped on return.
    let outputs = (replay.forward)(inputs)?;
    if !outputs.iter().any(autograd::needs_gradient) {
        return Ok(outputs);
    }
    let widened =
        inputs.iter().map(|x| if autograd::needs_gradient(x) { on_host(x) } else { Ok(x.clone()) });
    let widened = widened.collect::<Result<Vec<_>>>()?;
    let parents: Vec<_> = widened.iter().chain([ANCHOR.as_tensor()]).collect();
    let received = slots(outputs.len());
    let to_collect = received.clone();
    let pass = move |_, back: autograd::Backward<f32>| match replay.backward(&to_collect) {
        Ok(gradients) => (0..).zip(gradients).for_each(|(input, gradient)| {
            gradient.into_iter().for_each(|gradient| back.give(input, || gradient))
        }),
        Err(error) => back.fail(error),
    };
    let node = precision::full(|| record(&parents, vec![0f32], (), pass))?;
    let hang = |(slot, y): (usize, &Tensor)| match autograd::needs_gradient(y) {
        true => port(y, autograd::is_rounded(y), &node, (&received, slot)),
        false => Ok(y.clone()),
    };
    outputs.iter().enumerate().map(hang).collect()
}

impl Replay {
    /// From the outputs' gradients to the inputs'. Parameters' go to whoever is collecting them.
    fn backward(&self, received: &Slots) -> Result<Vec<Option<Vec<f32>>>> {
        let to_return = slots(self.inputs.len());
        let revive = |(slot, (x, needs_gradient, is_rounded)): (usize, &(Tensor, bool, bool))| {
            match needs_gradient {
                true => port(x, *is_rounded, &ANCHOR, (&to_return, slot)),
                false => Ok(x.clone()),
            }
        };
        let inputs = self.inputs.iter().enumerate().map(revive).collect::<Result<Vec<_>>>()?;
        let forward = || precision::set(self.precision, || (self.forward)(&inputs));
        let outputs =
            scoped(&IS_RECOMPUTING, true, || context::with_rng(self.rng.clone(), forward))?;
        let outputs = outputs
            .into_iter()
            .map(|y| if y.track_op() { on_host(&y) } else { Ok(y) })
            .collect::<Result<Vec<_>>>()?;

        let received = received.clone();
        let pass = move |_, back: autograd::Backward<f32>| {
            for (output, gradient) in received.lock().iter_mut().enumerate() {
                gradient.take().into_iter().for_each(|gradient| back.give(output, || gradient));
            }
        };
        let root =
            precision::full(|| record(&outputs.iter().collect::<Vec<_>>(), vec![0f32], (), pass))?;
        drop((inputs, outputs));
        gradients::collect(root.backward()?)?;
        Ok(std::mem::take(&mut to_return.lock()))
    }
}
