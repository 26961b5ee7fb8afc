//! A kernel's call as a rule of the graph.

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Result, Shape, Tensor};

use super::{Backend, Backward, Call, Kernel, rounding};
use crate::backend::{dense, widen};
use crate::graph::{Incoming, Inputs, Origin, Rule};
use crate::runtime::context::{Observer, Watch, lease};
use crate::runtime::{Precision, precision};

/// The tensors of a call that its backward pass reads.
pub(super) struct Kept {
    pub inputs: Vec<KeptInput>,
    /// As the kernel wrote it.
    pub output: OnceLock<(Tensor, Watch)>,
    /// The type that the kernel wrote.
    pub output_dtype: DType,
    /// The type that it read.
    pub storage: DType,
    _watches: Vec<Watch>,
}

#[derive(Clone)]
pub(super) enum KeptInput {
    Values(Tensor),
    /// No gradient depends on its values.
    Shape(Shape),
    /// A sharded weight, which the kernel has read as `dtype`. That copy is made again, since keeping those of all blocks
    /// would keep the whole model.
    Sharded {
        weight: Tensor,
        dtype: DType,
    },
}

impl KeptInput {
    fn sharded(&self) -> Option<&Tensor> {
        match self {
            Self::Sharded { weight, .. } => Some(weight),
            _ => None,
        }
    }
}

impl Kept {
    pub fn of<B>(
        call: &Call<B>,
        keeps: &dyn Fn(usize) -> bool,
        output: &Tensor,
        saved: Option<Watch>,
    ) -> Self {
        let mut watches = Vec::from_iter(saved);
        let keep = |(position, given): (usize, &&Tensor)| {
            if !keeps(position) {
                return KeptInput::Shape(given.shape().clone());
            }
            let prepared = call.prepared[position].get();
            if lease::is_sharded(given) {
                let dtype = prepared.unwrap_or(given).dtype();
                return KeptInput::Sharded { weight: given.detach(), dtype };
            }
            let Some(prepared) = prepared else {
                return KeptInput::Values(given.detach());
            };
            // What an op has computed is rarely changed in place, and would take long to fetch from a GPU.
            let is_compared = given.device().is_cpu() || given.is_variable() || !given.track_op();
            watches.push(Observer::watch(prepared, is_compared));
            KeptInput::Values(prepared.clone())
        };
        Self {
            inputs: call.inputs.iter().enumerate().map(keep).collect(),
            output: OnceLock::new(),
            output_dtype: output.dtype(),
            storage: call.dtype(),
            _watches: watches,
        }
    }

    /// Asks for any sharded weights among the inputs, along with the op's `constant`. Returns the inputs as the forward pass
    /// read them, if there are such.
    fn with_whole_weights(&self, constant: Option<&Tensor>) -> Result<Option<Vec<KeptInput>>> {
        let weights = || self.inputs.iter().filter_map(KeptInput::sharded);
        lease::need(weights().chain(constant))?;
        if weights().next().is_none() {
            return Ok(None);
        }
        let whole = |input: &KeptInput| match input {
            KeptInput::Sharded { weight, dtype } => dense(weight, *dtype).map(KeptInput::Values),
            other => Ok(other.clone()),
        };
        self.inputs.iter().map(whole).collect::<Result<_>>().map(Some)
    }

    pub fn set_output(&self, output: Tensor) {
        let watch = Observer::watch(&output, output.device().is_cpu());
        self.output.get_or_init(|| (output, watch));
    }
}

pub(super) struct Recorded<B: Backend, O: Kernel<B>> {
    op: O,
    saved: O::Saved,
    kept: Arc<Kept>,
    /// What a CPU kernel ran in, and its backward pass will.
    precision: Option<Precision>,
}

impl<B: Backend, O: Kernel<B>> Recorded<B, O> {
    pub fn new(op: O, saved: O::Saved, kept: Arc<Kept>, precision: Option<Precision>) -> Self {
        Self { op, saved, kept, precision }
    }
}

impl<B: Backend, O: Kernel<B>> Rule for Recorded<B, O> {
    fn backward(&self, own: &Origin, gradients: Incoming, inputs: &mut dyn Inputs) -> Result<()> {
        let Self { op, saved, kept, precision } = self;
        let dy = gradients[0].take().expect("the only result has a gradient");
        let whole = kept.with_whole_weights(op.constant())?;
        let operands = whole.as_ref().unwrap_or(&kept.inputs);
        if inputs.creates_graph() {
            let dy = widen(&dy.into_tensor())?;
            // Emulated rounding is a kernel's own, and has no counterpart in these ops.
            return precision::set(precision.filter(|half| half.is_native_on_cpu()), || {
                op.second_order_from(saved, &dy, &mut Backward::new(own, kept, operands, inputs))
            });
        }
        let mut dy = rounding::round_gradient(dy.into_dtype(kept.output_dtype)?, *precision)?;
        if dy.peek().device().is_cuda() {
            dy = dy.contiguous()?;
        }
        precision::set(*precision, || {
            op.backward(saved, dy, &mut Backward::new(own, kept, operands, inputs))
        })
    }

    fn has_rounded_results(&self) -> bool {
        self.precision.is_some_and(|half| !half.is_native_on_cpu())
    }
}
