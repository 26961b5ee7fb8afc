//! What an op implements.

use std::convert::Infallible;

use candle_core::{Result, Shape, Tensor};
use half::bf16;

use super::{Backend, Backward, Call, Composed, Cpu, Cuda, Wanted};
use crate::graph::Gradient;
use crate::runtime::context::Footprint;

/// An operation on float tensors, whose shapes its function has checked.
///
/// It has a *composed* form, which defines it, and a [`Kernel`] for each [`Backend`].
pub(crate) trait Op: Sized + Send + Sync + 'static {
    /// Whether it only moves values, so that rounding its result is as good as rounding its operands.
    const ONLY_MOVES: bool = false;

    /// The op on any device, from those of Candle's ops that `Tensor::backward` gets right too.
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor>;

    /// The shape of the result.
    fn shape(&self, inputs: &[&Tensor]) -> Shape {
        inputs[0].shape().clone()
    }

    fn casting(&self) -> Casting {
        Casting::None
    }

    /// Whether mixed precision on a CPU gives its kernel bf16, which is then also what it keeps.
    fn reads_bf16(&self) -> bool {
        matches!(self.casting(), Casting::Product)
    }

    /// Whether the `wanted` gradients depend on the values of this `input`, which is then kept for them.
    fn keeps(&self, _input: usize, _wanted: &Wanted) -> bool {
        true
    }

    /// A frozen weight that both passes read, and that is not among the inputs.
    fn constant(&self) -> Option<&Tensor> {
        None
    }

    /// The backward pass for gradients that are differentiated again. An op needs one of its own if it reads
    /// its result in place of an input, or if its composed form is slow.
    fn second_order(&self, dy: &Tensor, back: &mut Backward<Composed>) -> Result<()> {
        back.differentiate(dy, |inputs| self.composed(inputs))
    }
}

/// An op's forward and backward pass on one backend.
pub(crate) trait Kernel<B: Backend>: Op {
    /// What the backward pass needs besides the inputs that the op [keeps](Op::keeps).
    type Saved: Send + Sync + 'static;

    /// Whether it handles this call. If not, the composed form runs.
    fn supports(&self, _call: &Call<B>) -> bool {
        true
    }

    fn forward(&self, call: &Call<B>) -> Result<(B::Values, Self::Saved)>;

    /// `dy` is in the type of the values that the forward pass gave. On CUDA it is contiguous.
    fn backward(&self, saved: &Self::Saved, dy: Gradient, back: &mut Backward<B>) -> Result<()>;

    /// [`Op::second_order`] for an op that needs what was `saved` there.
    fn second_order_from(
        &self,
        _saved: &Self::Saved,
        dy: &Tensor,
        back: &mut Backward<Composed>,
    ) -> Result<()> {
        self.second_order(dy, back)
    }

    /// Its cost, which `block::survey` reports to strategies that plan their memory.
    fn footprint(&self, _saved: &Self::Saved) -> Footprint {
        Footprint::default()
    }
}

/// An op with a [`Kernel`] for every backend.
pub(crate) trait HasKernels:
    Kernel<Cpu<f32>> + Kernel<Cpu<f64>> + Kernel<Cpu<bf16>> + Kernel<Cuda>
{
}

impl<O: Kernel<Cpu<f32>> + Kernel<Cpu<f64>> + Kernel<Cpu<bf16>> + Kernel<Cuda>> HasKernels for O {}

/// What mixed precision does to an op on CUDA.
#[derive(Clone, Copy)]
pub(crate) enum Casting {
    /// It keeps the type of its first input.
    None,
    /// Its operands are cast to 16 bits, for the tensor cores. Its result has the type of activations.
    Product,
    /// It reads a table, and its result has the type of activations.
    Lookup,
    /// It gives a loss, or a number that may become one, in f32.
    Scalar,
}

/// An op without a CUDA kernel.
pub(crate) trait ComposedOnCuda: Op {}

impl<O: ComposedOnCuda> Kernel<Cuda> for O {
    type Saved = Infallible;

    fn supports(&self, _: &Call<Cuda>) -> bool {
        false
    }

    fn forward(&self, _: &Call<Cuda>) -> Result<(Tensor, Infallible)> {
        unreachable!("it supports no call")
    }

    fn backward(&self, saved: &Infallible, _: Gradient, _: &mut Backward<Cuda>) -> Result<()> {
        match *saved {}
    }
}
