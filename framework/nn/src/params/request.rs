//! What a layer tells the store about a tensor that it asks for.

use candle_core::{Result, Shape, Tensor, Var};
use candle_nn::VarBuilder;

use super::buffer::BufferKind;
use super::building::Building;
use super::pretrained::{Role, Stored};
use super::resize;

/// The role of a requested tensor, which decides how it is stored.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Request {
    #[default]
    Other,
    Buffer(BufferKind),
    /// A bias, or the trained rows of a weight.
    LinearPart,
    /// A factor of an adapter.
    Factor(Layout),
    /// This and the next may be kept in 16 bits, or quantized, if they are frozen.
    LinearWeight,
    EmbeddingTable,
}

/// The kind of an adapted layer. Its adapter's factors are stored the way round that its weight is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// A weight of (outputs, inputs).
    Linear,
    /// A weight of (inputs, outputs).
    Transposed,
    /// A table of (ids, outputs).
    Embedding,
}

impl Layout {
    /// Whether the inputs come first.
    pub fn is_transposed(self) -> bool {
        self != Self::Linear
    }
}

/// Runs `get`, whose tensor starts from these `values` unless it is loaded.
pub(crate) fn starting_from<R>(values: Tensor, get: impl FnOnce() -> R) -> R {
    Building::with(|building| &mut building.start, Some(values), get)
}

/// Gets a tensor that starts from these `values` unless it is loaded, from a store's `vb` or any other.
pub(crate) fn get_starting_from(vb: &VarBuilder, name: &str, values: Tensor) -> Result<Tensor> {
    // Only a store looks at the starting values, and a `VarMap` makes what it lacks from the `Init`.
    let is_ignored =
        Building::access(|building| building.uses.is_none()) && !vb.contains_tensor(name);
    let get = || vb.get_with_hints(values.shape(), name, candle_nn::init::ONE);
    let tensor = starting_from(values.clone(), get)?;
    if is_ignored {
        Var::from_tensor(&tensor)?.set(&values)?;
    }
    Ok(tensor)
}

impl Request {
    /// Has `get` ask a `VarBuilder` for a tensor in this role.
    pub fn make(self, get: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        Building::with(|building| &mut building.request, self, get)
    }

    /// The `stored` values, turned or resized if that is how they are to get this `shape`.
    pub(super) fn fit(self, stored: &Stored, shape: &Shape) -> Result<Tensor> {
        let values = stored.read()?;
        match (self, stored.role()) {
            (Self::Factor(layout), Role::Factor { is_transposed })
                if layout.is_transposed() != is_transposed =>
            {
                values.t()?.contiguous()
            }
            (Self::LinearWeight | Self::EmbeddingTable, _) => resize::resized(values, shape.dims()),
            _ => Ok(values),
        }
    }
}
