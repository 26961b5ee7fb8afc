//! Tying a node into Candle's graph.
//!
//! A scalar token stands for the node there: it is a child of the node's inputs, or of their tokens,
//! and the node's results are its children. Our own backward pass only follows a result to its node.
//! The rest is for `Tensor::backward`, which must keep giving right values on our layers.

use std::sync::{Arc, LazyLock};

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{
    CpuStorage, CudaDevice, CudaStorage, CustomOp1, CustomOp3, DType, Device, Layout, MetalStorage,
    Result, Shape, Storage, Tensor, bail,
};
use parking_lot::Mutex;

use super::node::Node;
use super::{Edge, Gradient, Incoming, Inputs, Origin, Rule, Seed, Sink, WriteBytes, record};
use crate::backend;
use crate::backend::cuda::gpu;
use crate::runtime::context::{self, CheckLog, Checks, Moment};
use crate::runtime::precision;

/// The name of [`Emit`], at an address that no other name has.
pub(super) static OUTPUT: LazyLock<String> = LazyLock::new(|| "candle-lightning".to_owned());

/// The name of the op that marks a gradient from `Tensor::backward`, in a step that is being checked.
pub(crate) const CANDLE_GRADIENT: &str = "Tensor::backward";

/// The result at `origin`, as a tensor of these `values`.
pub(super) fn emit(origin: Origin, values: Storage) -> Result<Tensor> {
    let token = origin.token.to_device(&origin.description().device)?;
    token.apply_op1(Emit { origin, values: Mutex::new(Some(values)) })
}

/// The scalar that stands for `node`. A custom op has three arguments, so further inputs hang on earlier links of a chain.
pub(super) fn make_token(node: &Arc<Node>) -> Result<Tensor> {
    let device = &node.results[0].device;
    let mut waiting = Vec::with_capacity(node.inputs.len());
    for (position, edge) in node.inputs.iter().enumerate() {
        let Some(edge) = edge else { continue };
        let role = match edge {
            Edge::Candle(_) => Role::Input(position),
            Edge::Ours(_) => Role::Token,
        };
        waiting.push(Argument { tensor: edge.in_candle().to_device(device)?, role });
    }
    loop {
        let first = waiting.pop().expect("an input takes a gradient");
        let unused = || Argument { tensor: first.tensor.clone(), role: Role::Unused };
        let second = waiting.pop().unwrap_or_else(unused);
        let third = waiting.pop().unwrap_or_else(unused);
        let roles = [first.role, second.role, third.role];
        let link = Link { node: node.clone(), roles, is_last: waiting.is_empty() };
        let token = first.tensor.apply_op3(&second.tensor, &third.tensor, link)?;
        if waiting.is_empty() {
            return Ok(token);
        }
        waiting.push(Argument { tensor: token, role: Role::Token });
    }
}

struct Argument {
    tensor: Tensor,
    role: Role,
}

#[derive(Clone, Copy)]
enum Role {
    Unused,
    /// It has no gradient of its own, but Candle must visit it.
    Token,
    /// The node's input at this position, which Candle made.
    Input(usize),
}

/// Makes a token of its arguments.
struct Link {
    node: Arc<Node>,
    roles: [Role; 3],
    /// Candle visits the last link of a chain first.
    is_last: bool,
}

/// Makes a result of a token.
pub(super) struct Emit {
    pub origin: Origin,
    values: Mutex<Option<Storage>>,
}

/// Implements the forward method of one of the two custom ops, for one kind of device.
macro_rules! forward {
    (Link, $method:ident, $storage:ty, |$like:ident| $token:expr) => {
        fn $method(
            &self,
            $like: &$storage,
            _: &Layout,
            _: &$storage,
            _: &Layout,
            _: &$storage,
            _: &Layout,
        ) -> Result<($storage, Shape)> {
            Ok(($token?, Shape::from(())))
        }
    };
    (Emit, $method:ident, $storage:ty, $variant:path) => {
        fn $method(&self, _: &$storage, _: &Layout) -> Result<($storage, Shape)> {
            match self.values.lock().take() {
                Some($variant(values)) => Ok((values, self.origin.description().shape.clone())),
                _ => unreachable!("the op is applied once, on the device of its values"),
            }
        }
    };
}

/// A token's value is never read, and setting it would cost a launch.
fn cuda_token(device: &CudaDevice) -> Result<CudaStorage> {
    match gpu::allocate(1, DType::F32, &Device::Cuda(device.clone()))? {
        Storage::Cuda(storage) => Ok(storage),
        _ => unreachable!("it is on the device"),
    }
}

impl CustomOp1 for Emit {
    fn name(&self) -> &'static str {
        &OUTPUT
    }

    forward!(Emit, cpu_fwd, CpuStorage, Storage::Cpu);
    forward!(Emit, cuda_fwd, CudaStorage, Storage::Cuda);
    forward!(Emit, metal_fwd, MetalStorage, Storage::Metal);

    fn bwd(&self, token: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let Origin { node, result, .. } = &self.origin;
        let gradient = Gradient::shared(gradient.detach());
        Gradient::accumulate(slot(&mut node.in_transit.results.lock(), *result), gradient)?;
        token.zeros_like().map(Some)
    }
}

impl CustomOp3 for Link {
    fn name(&self) -> &'static str {
        self.node.name
    }

    forward!(Link, cpu_fwd, CpuStorage, |like| like.device().zeros_impl(&().into(), DType::F32));
    forward!(Link, cuda_fwd, CudaStorage, |like| cuda_token(like.device()));
    forward!(Link, metal_fwd, MetalStorage, |like| like
        .device()
        .zeros_impl(&().into(), DType::F32));

    fn bwd(
        &self,
        first: &Tensor,
        second: &Tensor,
        third: &Tensor,
        token: &Tensor,
        _: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        if self.is_last {
            self.run_rule(token)?;
        }
        Ok((self.gradient(0, first)?, self.gradient(1, second)?, self.gradient(2, third)?))
    }
}

impl Link {
    fn run_rule(&self, token: &Tensor) -> Result<()> {
        if let Some(log) = CheckLog::current() {
            log.candle_backward.get_or_init(Moment::now);
        }
        let mut gradients = std::mem::take(&mut *self.node.in_transit.results.lock());
        if gradients.is_empty() {
            return Ok(());
        }
        gradients.resize(self.node.results.len(), None);
        let own = Origin { token: token.clone(), node: self.node.clone(), result: 0 };
        precision::full(|| {
            self.node.rule.backward(&own, &mut gradients, &mut ForCandle(&self.node))
        })
    }

    fn gradient(&self, position: usize, argument: &Tensor) -> Result<Option<Tensor>> {
        let input = match self.roles[position] {
            Role::Unused => return Ok(None),
            Role::Token => return argument.zeros_like().map(Some),
            Role::Input(input) => input,
        };
        let gradient = self.node.in_transit.inputs.lock().get_mut(input).and_then(Option::take);
        let Some(gradient) = gradient else {
            // Candle panics unless a computed tensor gets a gradient; a variable may go without.
            return (!argument.is_variable()).then(|| argument.zeros_like()).transpose();
        };
        let gradient = gradient.contiguous()?.into_tensor().to_device(argument.device())?;
        if context::checks() == Checks::Values && argument.is_variable() {
            let inputs = vec![Some(Edge::Candle(argument.clone()))];
            let results = vec![backend::copy(&gradient)?];
            return Ok(record(CANDLE_GRADIENT, inputs, results, Box::new(NoGradient))?.pop());
        }
        Ok(Some(gradient))
    }
}

pub(super) struct NoGradient;

impl Rule for NoGradient {
    fn backward(&self, _: &Origin, _: Incoming, _: &mut dyn Inputs) -> Result<()> {
        Ok(())
    }
}

/// The gradients that wait at a node during `Tensor::backward`, which has no place for them.
#[derive(Default)]
pub(crate) struct InTransit {
    results: Mutex<Vec<Option<Gradient>>>,
    inputs: Mutex<Vec<Option<Gradient>>>,
}

fn slot(sums: &mut Vec<Option<Gradient>>, index: usize) -> &mut Option<Gradient> {
    if sums.len() <= index {
        sums.resize(index + 1, None);
    }
    &mut sums[index]
}

/// The inputs of a node during `Tensor::backward`.
struct ForCandle<'a>(&'a Node);

impl ForCandle<'_> {
    fn edge(&self, input: usize) -> &Edge {
        self.0.inputs[input].as_ref().expect("only wanted gradients are given")
    }

    fn with_sum<R>(&self, input: usize, f: impl FnOnce(&mut Option<Gradient>) -> R) -> R {
        match self.edge(input) {
            Edge::Candle(_) => f(slot(&mut self.0.in_transit.inputs.lock(), input)),
            Edge::Ours(origin) => {
                f(slot(&mut origin.node.in_transit.results.lock(), origin.result))
            }
        }
    }
}

impl Sink for ForCandle<'_> {
    fn add(&mut self, input: usize, gradient: Gradient) -> Result<()> {
        let gradient = gradient.into_dtype(self.edge(input).dtype())?;
        self.with_sum(input, |sum| Gradient::accumulate(sum, gradient))
    }

    fn write_bytes(&mut self, input: usize, write: WriteBytes) -> Result<()> {
        let edge = self.edge(input);
        self.with_sum(input, |sum| {
            *sum = Some(Gradient::write_bytes(sum.take(), (edge.shape(), edge.dtype()), write)?);
            Ok(())
        })
    }
}

impl Inputs for ForCandle<'_> {
    fn wants(&self, input: usize) -> bool {
        matches!(self.0.inputs.get(input), Some(Some(_)))
    }

    fn creates_graph(&self) -> bool {
        false
    }

    fn pull_back(&mut self, _: Vec<Seed>) -> Result<()> {
        bail!("a recomputed block needs autograd::backward, not Tensor::backward")
    }
}
