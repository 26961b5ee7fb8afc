use std::cell::Cell;

use candle_core::{DType, Result, Tensor, TensorId, bail};
use rustc_hash::FxHashMap;

use crate::context::{peek, scoped};
use crate::data::Data;
use crate::kernels::simd::Real;
use crate::kernels::{elementwise, unfilled};
use crate::params::Parameter;

thread_local! {
    static COLLECTING: Cell<Option<Gradients>> = const { Cell::new(None) };
}

/// A running sum of gradients for each of a model's parameters, in memory that is reused.
///
/// This crate's layers add to it in place, and it never keeps a graph alive, as Candle's own
/// gradients do.
#[derive(Debug, Default)]
pub struct Gradients {
    positions: FxHashMap<TensorId, usize>,
    sums: Vec<Sum>,
}

#[derive(Debug)]
struct Sum {
    parameter: Parameter,
    /// Allocated at the first gradient, so frozen parameters cost nothing.
    values: Vec<f32>,
    is_filled: bool,
}

impl Sum {
    fn write(&mut self, write: impl FnOnce(&mut [f32], bool)) {
        if self.values.is_empty() {
            self.values = unfilled(self.parameter.tensor().elem_count());
        }
        write(&mut self.values, self.is_filled);
        self.is_filled = true;
    }
}

impl Gradients {
    /// Empty sums for `parameters`, which must be f32 and on the CPU.
    pub fn new(parameters: &[Parameter]) -> Result<Self> {
        let mut gradients = Self::default();
        for (position, parameter) in parameters.iter().enumerate() {
            let tensor = parameter.tensor();
            if tensor.dtype() != DType::F32 || !tensor.device().is_cpu() {
                bail!(
                    "parameter {} is {:?} on {:?}; only f32 on the CPU can be trained",
                    parameter.name(),
                    tensor.dtype(),
                    tensor.device()
                )
            }
            gradients.positions.insert(tensor.id(), position);
            gradients.sums.push(Sum {
                parameter: parameter.clone(),
                values: Vec::new(),
                is_filled: false,
            });
        }
        Ok(gradients)
    }

    /// Adds the gradients of `weight * loss` to the sums of the trainable parameters.
    pub fn backward(&mut self, loss: &Tensor, weight: f64) -> Result<()> {
        let weighted = loss.affine(weight, 0.)?;
        let from_candle = scoped(&COLLECTING, Some(std::mem::take(self)), || {
            let from_candle = weighted.backward();
            *self = COLLECTING.take().unwrap_or_default();
            from_candle
        })?;
        for sum in self.sums.iter_mut().filter(|sum| sum.parameter.is_trainable()) {
            if let Some(gradient) = from_candle.get(sum.parameter.tensor()) {
                let gradient = Data::of(gradient)?;
                sum.write(|to, accumulate| {
                    elementwise::add_or_assign(to, &gradient.read(), accumulate)
                });
            }
        }
        Ok(())
    }

    /// Each parameter's sum, or `None` if no gradient has reached it since [`Self::clear`].
    pub fn iter_mut(&mut self) -> impl Iterator<Item = Option<&mut [f32]>> {
        self.sums.iter_mut().map(|sum| sum.is_filled.then_some(&mut sum.values[..]))
    }

    /// Takes over those of `other`'s sums that are empty here.
    pub fn adopt(&mut self, other: &mut Self) {
        for (here, there) in self.sums.iter_mut().zip(&mut other.sums) {
            if there.is_filled && !here.is_filled {
                std::mem::swap(here, there);
            }
        }
    }

    /// Forgets the sums and keeps their memory.
    pub fn clear(&mut self) {
        self.sums.iter_mut().for_each(|sum| sum.is_filled = false);
    }
}

/// Runs `write` on the sum of `variable` if this thread is collecting it, and else returns it.
pub(crate) fn write_if_collecting<T: Real, F: FnOnce(&mut [T], bool)>(
    variable: Option<TensorId>,
    write: F,
) -> Option<F> {
    let Some(variable) = variable else { return Some(write) };
    peek(&COLLECTING, |gradients| {
        let Some(gradients) = gradients else { return Some(write) };
        let Some(&position) = gradients.positions.get(&variable) else { return Some(write) };
        // `new` admits only f32 parameters, so the cast changes nothing.
        gradients.sums[position]
            .write(|to, accumulate| write(bytemuck::cast_slice_mut(to), accumulate));
        None
    })
}
