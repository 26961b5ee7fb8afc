//! One parameter's sum of gradients, on the host or on a device.

use candle_core::{DType, Device, Result, Tensor};

use crate::backend::cpu::{unfilled, update};
use crate::backend::cuda::{copy, gpu};
use crate::graph::Gradient;
use crate::params::parameter::Parameter;
use crate::runtime::{Rounding, parallel};

#[derive(Debug)]
pub(super) struct Sum {
    pub parameter: Parameter,
    /// Allocated at the first gradient, so frozen parameters cost nothing.
    pub values: Vec<f32>,
    /// Whether `values` holds a sum. If not, it is only memory to reuse.
    pub is_filled: bool,
    /// Holds the sum instead of `values`, while it is on a device.
    pub tensor: Option<Tensor>,
    /// What `tensor` has yet to be multiplied by. On CUDA that waits for a pass over all parameters.
    pub scale: f64,
}

/// How a gradient enters a sum: `sum = self.sum · sum + self.gradient · gradient`.
#[derive(Clone, Copy)]
pub(super) struct Factors {
    pub sum: f64,
    pub gradient: f64,
}

impl Sum {
    pub fn empty(parameter: Parameter) -> Self {
        Self { parameter, values: Vec::new(), is_filled: false, tensor: None, scale: 1. }
    }

    /// Forgets the sum, and keeps its memory on the host.
    pub fn clear(&mut self) {
        (self.is_filled, self.tensor, self.scale) = (false, None, 1.);
    }

    /// Lends `write` the values. Its flag says whether to add to them, or else to overwrite them.
    pub fn write(&mut self, write: impl FnOnce(&mut [f32], bool)) {
        if self.values.is_empty() {
            self.values = unfilled(self.parameter.tensor().elem_count());
        }
        write(&mut self.values, self.is_filled);
        self.is_filled = true;
    }

    /// The values, fetched from the device if they are there.
    pub fn on_host(&mut self) -> Option<&mut [f32]> {
        if let Some(tensor) = self.tensor.take() {
            let values = tensor.flatten_all().and_then(|flat| flat.to_vec1());
            self.values = values.expect("a device gives its tensors back");
            update::sum_and_scale(&mut self.values, &[], std::mem::replace(&mut self.scale, 1.));
            self.is_filled = true;
        }
        self.is_filled.then_some(&mut self.values[..])
    }

    /// Puts the sum on a `device`, if it is on the host or on another.
    pub fn move_to(&mut self, device: &Device) -> Result<()> {
        if std::mem::take(&mut self.is_filled) {
            let shape = self.parameter.tensor().shape();
            self.tensor = Some(Tensor::from_slice(&self.values, shape, device)?);
        }
        if let Some(tensor) = &mut self.tensor {
            *tensor = gpu::bring(tensor, device)?;
        }
        Ok(())
    }

    /// Adds `factor · gradient` in place. The first gradient becomes the sum, if no one else has it.
    pub fn add_on_cuda(&mut self, gradient: Gradient, factor: f64) -> Result<()> {
        let device = gradient.peek().device().clone();
        if self.is_filled
            || self.tensor.as_ref().is_some_and(|sum| !sum.device().same_device(&device))
        {
            self.move_to(&device)?;
        }
        match &self.tensor {
            Some(sum) if self.scale != 0. => {
                return copy::write(gradient.peek(), sum, factor / self.scale, copy::Write::Add);
            }
            _ if gradient.is_exclusive() => {
                self.tensor = Some(gradient.contiguous()?.into_tensor())
            }
            _ => self.tensor = Some(copy::scaled(gradient.peek(), 1., DType::F32)?),
        }
        self.scale = factor;
        Ok(())
    }

    pub fn add_on_device(&mut self, gradient: Option<Tensor>, factors: Factors) -> Result<()> {
        let scale = |tensor: Option<Tensor>, factor: f64| match tensor {
            Some(tensor) if factor != 1. => (tensor * factor).map(Some),
            unchanged => Ok(unchanged),
        };
        let sum = scale(self.tensor.take(), factors.sum)?;
        let gradient = scale(gradient, factors.gradient)?;
        self.tensor = match (sum, gradient) {
            (Some(sum), Some(gradient)) => Some((sum + gradient)?),
            (sum, gradient) => sum.or(gradient),
        };
        Ok(())
    }

    /// Without a `gradient`, the sum is still scaled and rounded.
    pub fn add_on_host(
        &mut self,
        gradient: Option<&[f32]>,
        factors: Factors,
        rounding: Option<Rounding>,
    ) {
        self.write(|values, is_filled| {
            let chunk = parallel::items_per_task(values.len(), 3);
            parallel::for_each_part(values.chunks_mut(chunk).enumerate(), |(task, values)| {
                let first = task * chunk;
                if !is_filled {
                    values.fill(0.);
                } else if factors.sum != 1. {
                    update::sum_and_scale(values, &[], factors.sum);
                }
                if let Some(gradient) = gradient {
                    update::add_scaled(values, &gradient[first..], factors.gradient);
                }
                if let Some(rounding) = rounding {
                    rounding.apply_serial(values, first);
                }
            });
        });
    }
}
