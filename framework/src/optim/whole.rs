//! What an optimizer works with if it needs all of a parameter at once.

use std::collections::BTreeMap;

use candle_core::Tensor;

/// A whole parameter, in its own shape and in f32, on its device. An optimizer replaces the weights and
/// the state with new tensors.
#[derive(Debug)]
#[non_exhaustive]
pub struct WholeTensor<'a> {
    /// The parameter's dotted name.
    pub name: &'a str,
    /// The weights.
    pub weights: Tensor,
    /// The reduced and clipped gradient.
    pub gradient: Tensor,
    /// What the optimizer keeps for this parameter. It starts with zeros in the parameter's shape for
    /// each of the [state's names](super::Optimizer::state_names_for), and takes others of any shape.
    pub state: &'a mut BTreeMap<String, Tensor>,
}
