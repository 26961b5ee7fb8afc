//! candle-nn's trait of optimizers, on our backward pass.

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor, Var};

use crate::autograd;

/// candle-nn's trait, but on [our backward pass](autograd::backward). Whatever implements that trait
/// implements this one.
pub trait Optimizer: Sized {
    /// Its hyperparameters.
    type Config: Sized;

    /// An optimizer of `vars`.
    fn new(vars: Vec<Var>, config: Self::Config) -> Result<Self>;

    /// Updates the variables from their gradients.
    fn step(&mut self, grads: &GradStore) -> Result<()>;

    /// The present rate.
    fn learning_rate(&self) -> f64;

    /// Sets the rate of the next steps.
    fn set_learning_rate(&mut self, lr: f64);

    /// An optimizer of no variables.
    fn empty(config: Self::Config) -> Result<Self> {
        Self::new(Vec::new(), config)
    }

    /// [`Self::new`] for borrowed variables.
    fn from_slice(vars: &[&Var], config: Self::Config) -> Result<Self> {
        Self::new(vars.iter().copied().cloned().collect(), config)
    }

    /// Differentiates `loss`, and takes a step.
    fn backward_step(&mut self, loss: &Tensor) -> Result<()> {
        self.step(&autograd::backward(loss)?)
    }
}

impl<T: candle_nn::Optimizer> Optimizer for T {
    type Config = T::Config;

    fn new(vars: Vec<Var>, config: Self::Config) -> Result<Self> {
        candle_nn::Optimizer::new(vars, config)
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        candle_nn::Optimizer::step(self, grads)
    }

    fn learning_rate(&self) -> f64 {
        candle_nn::Optimizer::learning_rate(self)
    }

    fn set_learning_rate(&mut self, lr: f64) {
        candle_nn::Optimizer::set_learning_rate(self, lr);
    }
}
