use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, TensorId, bail};
use parking_lot::Mutex;
use rand::RngCore;
use rustc_hash::FxHashMap;

use crate::autograd::{Arrival, Pass};
use crate::context;
use crate::data::{self, Data};
use crate::graph::{self, Edge, Gradient, Seed, Sink};
use crate::kernels::{elementwise, strided, unfilled, update};
use crate::params::Parameter;
use crate::precision::{self, Half, Rounding};
use crate::{block, parallel};

/// How [`Gradients`] sums micro batches.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(hidden)]
pub struct Accumulation {
    /// The weight that counts as 1 in the sum. `None` keeps a running mean instead, which never
    /// grows beyond the gradients themselves.
    pub unit: Option<f64>,
    /// What the loss is multiplied by, to keep small gradients within f16's range.
    pub loss_scale: f64,
    /// The format that the sums are rounded to, and whether at random.
    pub rounding: Option<(Half, bool)>,
}

impl Default for Accumulation {
    fn default() -> Self {
        Self { unit: Some(1.), loss_scale: 1., rounding: None }
    }
}

/// Sees the sums of [`Gradients`] grow, so that it can send them on during the backward pass.
#[doc(hidden)]
pub trait SumWatcher: Debug + Send + Sync {
    /// The backward pass has added to the sum at `position`, which is locked meanwhile.
    fn added(&self, position: usize, sum: &[f32]);
}

/// A running sum of gradients for each of a model's parameters, in memory that is reused.
///
/// The backward pass adds to it in place, and it never keeps a graph alive, as Candle's own
/// gradients do. Several threads may add to it at once; the order of the sums is then up to them.
#[derive(Debug, Default)]
pub struct Gradients {
    positions: FxHashMap<TensorId, usize>,
    parameters: Vec<Parameter>,
    sums: Vec<Mutex<Sum>>,
    rule: Accumulation,
    is_on_device: bool,
    /// The total weight so far, under a running mean.
    weight: Mutex<f64>,
    /// It is dropped by any change to the sums that it is not shown.
    watcher: Option<Arc<dyn SumWatcher>>,
}

#[derive(Debug)]
struct Sum {
    parameter: Parameter,
    /// Allocated at the first gradient, so frozen parameters cost nothing.
    values: Vec<f32>,
    is_filled: bool,
    /// Holds the sum instead of `values`, while it is on a device.
    tensor: Option<Tensor>,
}

impl Sum {
    fn write(&mut self, write: impl FnOnce(&mut [f32], bool)) {
        if self.values.is_empty() {
            self.values = unfilled(self.parameter.tensor().elem_count());
        }
        write(&mut self.values, self.is_filled);
        self.is_filled = true;
    }

    /// The values, fetched from the device if they are there.
    fn on_host(&mut self) -> Option<&mut [f32]> {
        if let Some(tensor) = self.tensor.take() {
            self.values = tensor
                .flatten_all()
                .and_then(|flat| flat.to_vec1())
                .expect("a device gives its tensors back");
            self.is_filled = true;
        }
        self.is_filled.then_some(&mut self.values[..])
    }

    fn blend_on_device(&mut self, gradient: Option<Tensor>, [keep, gain]: [f64; 2]) -> Result<()> {
        let scaled = |tensor: Option<Tensor>, factor| {
            tensor.map(|tensor| if factor == 1. { Ok(tensor) } else { tensor * factor }).transpose()
        };
        self.tensor = match (scaled(self.tensor.take(), keep)?, scaled(gradient, gain)?) {
            (Some(sum), Some(gradient)) => Some((sum + gradient)?),
            (sum, gradient) => sum.or(gradient),
        };
        Ok(())
    }

    /// `values = keep · values + gain · gradient`, rounded.
    fn blend(
        &mut self,
        gradient: Option<&[f32]>,
        [keep, gain]: [f64; 2],
        rounding: Option<Rounding>,
    ) {
        self.write(|values, is_filled| {
            let chunk = parallel::items_per_task(values.len(), 3);
            parallel::for_each_part(values.chunks_mut(chunk).enumerate(), |(task, values)| {
                if !is_filled {
                    values.fill(0.);
                } else if keep != 1. {
                    update::sum_and_scale(values, &[], keep);
                }
                gradient.inspect(|gradient| {
                    update::add_scaled(values, &gradient[task * chunk..], gain)
                });
                rounding.map(|rounding| rounding.apply_serial(values, task * chunk));
            });
        });
    }
}

/// Adds gradients to the sums on the host, by their positions.
struct InPlace<'a>(&'a Gradients);

impl InPlace<'_> {
    fn write(&self, position: usize, write: impl FnOnce(&mut [f32], bool)) {
        let mut sum = self.0.sums[position].lock();
        sum.write(write);
        if let Some(watcher) = &self.0.watcher {
            watcher.added(position, &sum.values);
        }
    }
}

impl Sink for InPlace<'_> {
    fn add(&mut self, position: usize, gradient: Gradient) -> Result<()> {
        data::with_strided(gradient.peek(), |term| {
            self.write(position, |sum, accumulate| strided::write_dense(sum, term, accumulate));
        })
    }

    fn write_bytes(
        &mut self,
        position: usize,
        write: &mut dyn FnMut(&mut [u8], bool),
    ) -> Result<()> {
        self.write(position, |sum, accumulate| write(bytemuck::cast_slice_mut(sum), accumulate));
        Ok(())
    }
}

impl Gradients {
    /// Empty sums for `parameters`, which must be f32.
    pub fn new(parameters: &[Parameter]) -> Result<Self> {
        let mut gradients = Self { parameters: parameters.to_vec(), ..Self::default() };
        for (position, parameter) in parameters.iter().enumerate() {
            let tensor = parameter.tensor();
            if tensor.dtype() != DType::F32 {
                bail!(
                    "parameter {} is {:?}; build the model in f32, and choose a precision for the run",
                    parameter.name(),
                    tensor.dtype()
                )
            }
            gradients.is_on_device |= !context::is_tuned(tensor.device());
            gradients.positions.extend(parameter.copies().iter().map(|copy| (copy.id(), position)));
            gradients.sums.push(Mutex::new(Sum {
                parameter: parameter.clone(),
                values: Vec::new(),
                is_filled: false,
                tensor: None,
            }));
        }
        Ok(gradients)
    }

    /// Adds the gradients of `loss`, with this `weight`, to the sums of the trainable parameters.
    pub fn backward(&self, loss: &Tensor, weight: f64) -> Result<()> {
        self.add_gradients(loss.clone(), weight, true)
    }

    /// [`Self::backward`], which frees each op as soon as it is done with it.
    pub fn backward_and_free(&self, loss: Tensor, weight: f64) -> Result<()> {
        self.add_gradients(loss, weight, false)
    }

    fn add_gradients(&self, loss: Tensor, weight: f64, is_borrowed: bool) -> Result<()> {
        let Accumulation { unit, loss_scale, rounding } = self.rule;
        // In half precision the weight must not reach the backward pass, whose range it would shift.
        let in_place = unit
            .filter(|_| rounding.is_none() && precision::current().is_none() && !self.is_on_device);
        let scale = loss_scale * in_place.map_or(1., |unit| weight / unit);
        let gradient = Gradient::fresh(loss.ones_like()?.affine(scale, 0.)?);
        let mut sums = InPlace(self);
        let sink = in_place.map(|_| &mut sums as &mut dyn Sink);
        let arrivals = self.differentiate(Seed { tensor: loss, gradient }, sink, is_borrowed)?;
        block::end_backward();
        if in_place.is_some() {
            return arrivals.into_iter().try_for_each(|own| sums.add(own.target, own.gradient));
        }
        let mut held = vec![None; self.sums.len()];
        for Arrival { target, gradient } in arrivals {
            Gradient::accumulate(&mut held[target], gradient.contiguous()?)?;
        }
        self.blend(held.into_iter().map(|sum| sum.map(Gradient::into_tensor)), weight)
    }

    /// The position of a variable that is a trainable parameter.
    fn trained_position(&self, variable: TensorId) -> Option<usize> {
        let position = self.positions.get(&variable).copied();
        position.filter(|&position| self.parameters[position].is_trainable())
    }

    /// The parameters' gradients, but for those that have gone to `sink`.
    fn differentiate(
        &self,
        seed: Seed,
        sink: Option<&mut dyn Sink>,
        is_borrowed: bool,
    ) -> Result<Vec<Arrival>> {
        if !graph::is_readable() {
            let store = (seed.tensor * seed.gradient.peek())?.backward()?;
            let arrival = |&id: &TensorId| {
                let gradient = Gradient::shared(store.get_id(id)?.detach());
                Some(Arrival { target: self.trained_position(id)?, gradient })
            };
            return Ok(store.get_ids().filter_map(arrival).collect());
        }
        let mut find_parameter = |edge: &Edge, _| self.trained_position(edge.in_candle().id());
        let pass = Pass {
            sink: sink.map(|sink| sink as _),
            boundaries: block::take_boundaries(),
            is_borrowed,
            ..Pass::to(&mut find_parameter)
        };
        pass.run(vec![seed])
    }

    /// Adds a micro batch's whole gradient for each parameter, by the rule.
    fn blend(&self, held: impl Iterator<Item = Option<Tensor>>, weight: f64) -> Result<()> {
        let Accumulation { unit, rounding, .. } = self.rule;
        let mut total = self.weight.lock();
        *total += weight;
        let factors =
            unit.map_or([1. - weight / *total, weight / *total], |unit| [1., weight / unit]);
        let rounding = rounding.map(|(format, is_random)| Rounding {
            format,
            key: is_random.then(|| context::fork_rng().next_u64()),
        });
        for ((sum, gradient), stream) in self.sums.iter().zip(held).zip(0..) {
            if self.is_on_device {
                sum.lock().blend_on_device(gradient, factors)?;
                continue;
            }
            let (mut sum, gradient) = (sum.lock(), Data::optional(gradient.as_ref().as_ref())?);
            if gradient.is_some() || sum.is_filled {
                sum.blend(
                    gradient.as_ref().map(Data::read).as_deref(),
                    factors,
                    rounding.map(|rounding| rounding.forked(stream)),
                );
            }
        }
        Ok(())
    }

    fn sums_mut(&mut self) -> impl Iterator<Item = &mut Sum> {
        self.watcher = None;
        self.sums.iter_mut().map(Mutex::get_mut)
    }

    /// What to multiply the sums by to get Σ weight · gradient.
    pub fn worth(&self) -> f64 {
        self.rule.unit.unwrap_or_else(|| *self.weight.lock()) / self.rule.loss_scale
    }

    /// Whether the sums are tensors on a device. They can still be read as slices, at the cost of a copy.
    pub fn is_on_device(&self) -> bool {
        self.is_on_device
    }

    /// The number of parameters.
    #[allow(clippy::len_without_is_empty, reason = "that would suggest that there are no sums")]
    pub fn len(&self) -> usize {
        self.sums.len()
    }

    /// The parameter at `position`.
    pub fn parameter(&self, position: usize) -> Parameter {
        self.parameters[position].clone()
    }

    /// Whether a gradient has reached the parameter at `position`.
    pub fn has(&self, position: usize) -> bool {
        let sum = self.sums[position].lock();
        sum.is_filled || sum.tensor.is_some()
    }

    /// The sum at `position` as a tensor on `device`.
    pub fn tensor(&self, position: usize, device: &Device) -> Result<Option<Tensor>> {
        let sum = self.sums[position].lock();
        let from_host = || {
            sum.is_filled
                .then(|| Tensor::from_slice(&sum.values, sum.parameter.tensor().shape(), device))
        };
        sum.tensor.as_ref().map(|tensor| tensor.to_device(device)).or_else(from_host).transpose()
    }

    /// Replaces the sum at `position`.
    pub fn set(&mut self, position: usize, values: &Tensor) -> Result<()> {
        self.watcher = None;
        let sum = self.sums[position].get_mut();
        if values.shape() != sum.parameter.tensor().shape() || values.dtype() != DType::F32 {
            bail!(
                "{:?} of {:?} is no gradient of {}",
                values.dims(),
                values.dtype(),
                sum.parameter.name()
            )
        }
        (sum.tensor, sum.is_filled) = (Some(values.detach()), false);
        Ok(())
    }

    /// Each parameter's sum, or `None` if no gradient has reached it since [`Self::restart`].
    pub fn iter_mut(&mut self) -> impl Iterator<Item = Option<&mut [f32]>> {
        self.range_mut(0..self.sums.len())
    }

    /// [`Self::iter_mut`] for the parameters at these positions.
    pub fn range_mut(
        &mut self,
        positions: Range<usize>,
    ) -> impl Iterator<Item = Option<&mut [f32]>> {
        self.watcher = None;
        let sums = self.sums[positions].iter_mut().map(Mutex::get_mut);
        sums.map(Sum::on_host)
    }

    /// Takes over those of `other`'s sums at these positions that are empty here.
    pub fn adopt(&mut self, other: &mut Self, positions: Range<usize>) {
        self.watcher = None;
        other.watcher = None;
        for position in positions {
            let (here, there) = (self.sums[position].get_mut(), other.sums[position].get_mut());
            if there.is_filled && !here.is_filled {
                std::mem::swap(here, there);
            }
        }
    }

    /// Makes the sums here equal to `other`'s.
    pub fn copy_from(&mut self, other: &mut Self) {
        for (here, there) in self.sums_mut().zip(other.iter_mut()) {
            here.is_filled = false;
            there.inspect(|there| here.write(|values, _| elementwise::assign(values, there)));
        }
    }

    /// Shows `watcher` what the backward pass adds in place, which it does for f32 on the CPU.
    #[doc(hidden)]
    pub fn watch(&mut self, watcher: Arc<dyn SumWatcher>) {
        self.watcher = Some(watcher);
    }

    /// Ends [`Self::watch`]. Returns false if the sums may have been changed in another way meanwhile.
    #[doc(hidden)]
    pub fn unwatch(&mut self) -> bool {
        self.watcher.take().is_some()
    }

    /// Forgets the sums, keeps their memory, and sums by `rule` from now on.
    pub fn restart(&mut self, rule: Accumulation) {
        self.sums_mut().for_each(|sum| (sum.is_filled, sum.tensor) = (false, None));
        self.rule = rule;
        *self.weight.get_mut() = 0.;
    }
}
