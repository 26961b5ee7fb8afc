//! Our ops in the graph, and what their backward rules are given.

use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor};

use super::link::InTransit;
use super::{Gradient, WriteBytes};
use crate::backend::cpu::Real;
use crate::backend::rows::RowSums;
use crate::runtime::context::Moment;

/// One call of one of our ops.
pub(crate) struct Node {
    pub name: &'static str,
    /// `None` for an input that takes no gradient.
    pub inputs: Vec<Option<Edge>>,
    pub results: Vec<Description>,

    pub rule: Box<dyn Rule>,
    pub in_transit: InTransit,
}

/// All about a result but its values.
pub(crate) struct Description {
    pub shape: Shape,
    pub dtype: DType,
    pub device: Device,
}

/// One result of a node.
#[derive(Clone)]
pub(crate) struct Origin {
    /// A scalar that stands for the node in Candle's graph.
    pub token: Tensor,
    pub node: Arc<Node>,
    pub result: usize,
}

/// A value that a gradient can flow to.
#[derive(Clone)]
pub(crate) enum Edge {
    /// A variable, or the result of one of Candle's ops.
    Candle(Tensor),
    Ours(Origin),
}

impl Edge {
    /// What stands for it in Candle's graph.
    pub fn in_candle(&self) -> &Tensor {
        match self {
            Self::Candle(tensor) => tensor,
            Self::Ours(origin) => &origin.token,
        }
    }

    /// When its op ran, which also identifies that.
    pub fn moment(&self) -> Moment {
        Moment::of(self.in_candle())
    }

    /// Which of its op's results it is.
    pub fn result(&self) -> usize {
        match self {
            Self::Candle(_) => 0,
            Self::Ours(origin) => origin.result,
        }
    }

    pub fn shape(&self) -> &Shape {
        match self {
            Self::Candle(tensor) => tensor.shape(),
            Self::Ours(origin) => &origin.description().shape,
        }
    }

    pub fn dtype(&self) -> DType {
        match self {
            Self::Candle(tensor) => tensor.dtype(),
            Self::Ours(origin) => origin.description().dtype,
        }
    }
}

impl Origin {
    pub fn description(&self) -> &Description {
        &self.node.results[self.result]
    }
}

/// The gradient of each of an op's results. At least one is set, and the rule may take them.
pub(crate) type Incoming<'a> = &'a mut [Option<Gradient>];

/// How an op turns the gradients of its results into those of its inputs.
pub(crate) trait Rule: Send + Sync + 'static {
    fn backward(&self, own: &Origin, gradients: Incoming, inputs: &mut dyn Inputs) -> Result<()>;

    /// Whether the op's results have been rounded to half precision.
    fn has_rounded_results(&self) -> bool {
        false
    }

    /// Set if a user wrote the rule, so that it can be checked.
    fn as_user_op(&self) -> Option<&dyn UserOp> {
        None
    }
}

/// An op of a user's, with the operands that it had.
pub(crate) trait UserOp {
    fn operands(&self) -> &[Tensor];

    fn run_on(&self, operands: &[Tensor]) -> Result<Tensor>;
}

/// Adds to the rows of a sparse gradient, each term times the factor.
pub(crate) type WriteRows<'a> = &'a mut dyn FnMut(&mut RowSums, f32) -> Result<()>;

/// Numbered sums of gradients.
pub(crate) trait Sink {
    fn add(&mut self, index: usize, gradient: Gradient) -> Result<()>;

    /// Lends `write` the bytes of a sum of f32 or f64 on the CPU.
    fn write_bytes(&mut self, index: usize, write: WriteBytes) -> Result<()>;

    /// Lends `write` the rows of a sum if that is sparse, and returns whether it is.
    fn write_rows(&mut self, _index: usize, _write: WriteRows) -> Result<bool> {
        Ok(false)
    }

    /// Takes away a sum on a GPU, if it is at hand, for a kernel to add to in place. It is then added back.
    fn take_sum(&mut self, _index: usize) -> Option<Gradient> {
        None
    }
}

/// Where a rule puts the gradients of its op's inputs, by their positions. Only those that are
/// wanted may be given. Each is converted to the type of its input.
pub(crate) trait Inputs: Sink {
    fn wants(&self, input: usize) -> bool;

    /// Whether the gradients must have a history, to be differentiated again.
    fn creates_graph(&self) -> bool;

    /// For a rule that has computed its results again from its inputs: sends their
    /// gradients back through that graph.
    fn pull_back(&mut self, seeds: Vec<Seed>) -> Result<()>;
}

/// A tensor at which a backward pass starts, and its gradient.
pub(crate) struct Seed {
    pub tensor: Tensor,
    pub gradient: Gradient,
}

impl dyn Inputs + '_ {
    /// If the input wants a gradient, computes it and hands it over.
    pub fn give(&mut self, input: usize, compute: impl FnOnce() -> Result<Gradient>) -> Result<()> {
        if self.wants(input) { self.add(input, compute()?) } else { Ok(()) }
    }

    /// [`Self::give`] for a tensor that others may hold too.
    pub fn give_tensor(
        &mut self,
        input: usize,
        compute: impl FnOnce() -> Result<Tensor>,
    ) -> Result<()> {
        self.give(input, || compute().map(Gradient::shared))
    }

    /// If the input wants a gradient, has `write` produce it in place. Its flag says whether to add
    /// to the slice, or else to overwrite it.
    pub fn write<T: Real>(
        &mut self,
        input: usize,
        write: impl FnOnce(&mut [T], bool),
    ) -> Result<()> {
        if !self.wants(input) {
            return Ok(());
        }
        let mut write = Some(write);
        self.write_bytes(input, &mut |bytes, accumulate| {
            let write = write.take().expect("a sink lends its bytes once");
            write(bytemuck::cast_slice_mut(bytes), accumulate);
        })
    }
}
