//! One parameter's sum of gradients, on the host or on a device.

use candle_core::{DType, Device, Result, Shape, Tensor};

use super::sparse::Compact;
use crate::backend::cpu::{unfilled, update};
use crate::backend::cuda::{self, copy};
use crate::backend::device::moved;
use crate::backend::flat::{self, Blend};
use crate::backend::rows::RowSums;
use crate::graph::Gradient;
use crate::runtime::{Rounding, parallel};

#[derive(Clone, Debug)]
pub(super) struct Sum {
    pub shape: Shape,
    /// Where it starts in its parameter, if it is a share.
    pub first: usize,
    /// The length of the parameter's rows.
    pub width: usize,
    /// Allocated at the first gradient, so frozen parameters cost nothing.
    pub values: Vec<f32>,
    /// Whether `values` holds a sum. If not, it is only memory to reuse.
    pub is_filled: bool,
    /// Holds the sum instead of `values`, while it is on a device. It is contiguous, and changed in place.
    pub tensor: Option<Tensor>,
    /// What `tensor` has yet to be multiplied by. That waits for a pass over all parameters.
    pub scale: f64,
    /// What lookups in a sparse table have added besides, for all of the table.
    pub lookups: Option<RowSums>,
    /// Set while the values are only those of some rows.
    pub compact: Option<Compact>,
}

/// How a gradient enters a sum: `sum = self.sum · sum + self.gradient · gradient`.
#[derive(Clone, Copy)]
pub(super) struct Factors {
    pub sum: f64,
    pub gradient: f64,
}

impl Sum {
    pub fn empty(shape: Shape) -> Self {
        Self {
            first: 0,
            width: shape.dims().last().copied().unwrap_or(1),
            shape,
            values: Vec::new(),
            is_filled: false,
            tensor: None,
            scale: 1.,
            lookups: None,
            compact: None,
        }
    }

    pub fn exists(&self) -> bool {
        self.is_filled || self.tensor.is_some() || self.lookups.is_some()
    }

    /// Forgets the sum, and keeps its memory on the host.
    pub fn clear(&mut self) {
        (self.is_filled, self.tensor, self.scale, self.lookups) = (false, None, 1., None);
        if let Some(compact) = self.compact.take() {
            self.shape = compact.spread_shape;
        }
    }

    /// Lends `write` the values. Its flag says whether to add to them, or else to overwrite them.
    pub fn write(&mut self, write: impl FnOnce(&mut [f32], bool)) {
        if self.values.len() != self.shape.elem_count() {
            self.values = unfilled(self.shape.elem_count());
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

    /// A copy of the values on `device`.
    pub fn to_tensor(&self, device: &Device) -> Result<Option<Tensor>> {
        match &self.tensor {
            Some(tensor) => moved(&tensor.affine(self.scale, 0.)?, device).map(Some),
            None if self.is_filled => {
                Tensor::from_slice(&self.values, &self.shape, device).map(Some)
            }
            None => Ok(None),
        }
    }

    /// The sum without its scale, which is put on `device` if it is on the host or on another.
    pub fn on_device(&mut self, device: &Device) -> Result<Option<Tensor>> {
        if std::mem::take(&mut self.is_filled) {
            self.tensor = Some(Tensor::from_slice(&self.values, &self.shape, device)?);
        }
        self.tensor = self.tensor.as_ref().map(|tensor| moved(tensor, device)).transpose()?;
        Ok(self.tensor.clone())
    }

    /// [`Self::on_device`], with memory that holds anything if there is no sum yet.
    pub fn allocated_on(&mut self, device: &Device) -> Result<Tensor> {
        if let Some(sum) = self.on_device(device)? {
            return Ok(sum);
        }
        let fresh =
            flat::empty(self.shape.elem_count(), DType::F32, device)?.reshape(&self.shape)?;
        Ok(self.tensor.insert(fresh).clone())
    }

    /// Adds `factor · gradient` in place. The first gradient becomes the sum, if no one else has it.
    pub fn add_on_device(&mut self, gradient: Gradient, factor: f64) -> Result<()> {
        let term = gradient.peek();
        match self.on_device(term.device())?.filter(|_| self.scale != 0.) {
            Some(sum) if cuda::takes(term) => {
                return copy::write(term, &sum, factor / self.scale, copy::Write::Add);
            }
            Some(sum) => {
                let share = factor / self.scale;
                return flat::blend_all(&[Blend { share, ..Blend::add(term, &sum) }]);
            }
            None if gradient.is_exclusive() => {
                self.tensor = Some(gradient.contiguous()?.into_tensor())
            }
            None if cuda::takes(term) => self.tensor = Some(copy::scaled(term, 1., DType::F32)?),
            None => self.tensor = Some(term.detach().force_contiguous()?),
        }
        self.scale = factor;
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
