//! Gradients, by a backward pass of our own over Candle's graph.
//!
//! It has a right rule for each of Candle's ops, which `Tensor::backward` does not, and it is what the
//! Trainer uses. [`backward`] differentiates a loss with respect to all variables, and [`grad`] with
//! respect to chosen tensors. [`Function`] adds an op of your own.
//!
//! ```
//! use candle_lightning_nn::{autograd, candle::*};
//!
//! let x = autograd::requires_grad(&Tensor::new(&[1f32, 2.], &Device::Cpu)?)?;
//! let [slope] = autograd::Grad::of(&x.powf(3.)?).create_graph(true).wrt([&x])?;
//! let [curvature] = autograd::grad(&slope, [&x])?;
//! assert_eq!(slope.to_vec1::<f32>()?, [3., 12.]);
//! assert_eq!(curvature.to_vec1::<f32>()?, [6., 12.]);
//! # Ok::<(), Error>(())
//! ```

pub(crate) mod diagnosis;
mod engine;
mod function;
mod grad;
pub(crate) mod optim;
mod reach;
mod rules;

pub(crate) use engine::{Arrival, BackwardPass};
pub use function::{Function, apply};
pub use grad::{Grad, backward, free, grad, requires_grad};
