//! Where a backward pass leaves the gradients of parameters.

use candle_core::{DType, Result};

use super::Gradients;
use super::sum::{Factors, Sum};
use crate::backend::cpu::strided;
use crate::backend::host;
use crate::backend::rows::RowSums;
use crate::graph::{Gradient, Sink, WriteBytes, WriteRows};
use crate::params::Parameter;

/// Adds each gradient to its sum as it arises, so that it is freed at once.
pub(super) struct Summing<'a> {
    pub gradients: &'a Gradients,
    pub factor: f64,
}

impl Summing<'_> {
    fn change(&self, position: usize, change: impl FnOnce(&mut Sum) -> Result<()>) -> Result<()> {
        let mut sum = self.gradients.sums[position].lock();
        sum.undo_compact();
        change(&mut sum)?;
        drop(sum);
        if let Some(watcher) = &self.gradients.watcher {
            watcher.added(self.gradients, position);
        }
        Ok(())
    }
}

impl Sink for Summing<'_> {
    fn add(&mut self, position: usize, gradient: Gradient) -> Result<()> {
        self.change(position, |sum| match self.factor {
            factor if self.gradients.is_on_device => sum.add_on_device(gradient, factor),
            1. => host::with_strided(gradient.peek(), |term| {
                sum.write(|sum, accumulate| strided::write_dense(sum, term, accumulate));
            }),
            factor => host::with_slice(gradient.peek(), |term| {
                sum.add_on_host(Some(term), Factors { sum: 1., gradient: factor }, None);
            }),
        })
    }

    fn write_bytes(&mut self, position: usize, write: WriteBytes) -> Result<()> {
        if self.factor != 1. || self.gradients.is_on_device {
            let shape = self.gradients.parameters[position].shape();
            return self.add(position, Gradient::write_bytes(None, (shape, DType::F32), write)?);
        }
        self.change(position, |sum| {
            sum.write(|sum, accumulate| write(bytemuck::cast_slice_mut(sum), accumulate));
            Ok(())
        })
    }

    fn write_rows(&mut self, position: usize, write: WriteRows) -> Result<bool> {
        let is_sparse = self.gradients.parameters[position].is_sparse();
        if is_sparse {
            self.change(position, |sum| write(sum.lookups(), self.factor as f32))?;
        }
        Ok(is_sparse)
    }

    fn take_sum(&mut self, position: usize) -> Option<Gradient> {
        let mut sum = self.gradients.sums[position].lock();
        sum.undo_compact();
        // What is added in place gets the sum's pending scale.
        let weighs_the_same = sum.scale == self.factor;
        sum.tensor.take_if(|_| weighs_the_same).map(Gradient::fresh)
    }
}

/// Keeps the gradients of one micro batch whole, for a rule that weighs or rounds them as that. All go by position.
pub(super) struct MicroBatch<'a> {
    parameters: &'a [Parameter],
    pub dense: Vec<Option<Gradient>>,
    pub lookups: Vec<Option<RowSums>>,
}

impl<'a> MicroBatch<'a> {
    pub fn new(parameters: &'a [Parameter]) -> Self {
        Self {
            parameters,
            dense: vec![None; parameters.len()],
            lookups: vec![None; parameters.len()],
        }
    }
}

impl Sink for MicroBatch<'_> {
    fn add(&mut self, position: usize, gradient: Gradient) -> Result<()> {
        Gradient::accumulate(&mut self.dense[position], gradient)
    }

    fn write_bytes(&mut self, position: usize, write: WriteBytes) -> Result<()> {
        let (sum, shape) = (&mut self.dense[position], self.parameters[position].shape());
        *sum = Some(Gradient::write_bytes(sum.take(), (shape, DType::F32), write)?);
        Ok(())
    }

    fn write_rows(&mut self, position: usize, write: WriteRows) -> Result<bool> {
        let table = &self.parameters[position];
        if table.is_sparse() {
            let new = || RowSums::new(table.shape().dims()[1]);
            write(self.lookups[position].get_or_insert_with(new), 1.)?;
        }
        Ok(table.is_sparse())
    }
}
