//! The sums of a model's gradients over the micro batches of an update.

pub(crate) mod on_device;
pub(crate) mod packing;
mod sinks;
pub(crate) mod sparse;
mod sum;

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, TensorId, bail};
use parking_lot::Mutex;
use rand::RngCore;
use rustc_hash::FxHashMap;

use self::sinks::{MicroBatch, Summing};
use self::sum::{Factors, Sum};
use super::parameter::Parameter;
use super::sharding::Member;
use crate::autograd::{Arrival, BackwardPass};
use crate::backend::cpu::{self, elementwise};
use crate::backend::cuda;
use crate::backend::device::moved;
use crate::backend::host::{self, elements};
use crate::graph::{Edge, Gradient, Seed, Sink};
use crate::runtime::context::{self, CheckLog, Context, schedule};
use crate::runtime::{Half, Precision, Rounding, precision};

/// How [`Gradients`] sums micro batches.
#[derive(Clone, Copy, Debug, PartialEq)]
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
pub trait SumWatcher: Debug + Send + Sync {
    /// The backward pass has added to the sum at `position` of these `gradients`.
    fn added(&self, gradients: &Gradients, position: usize);
}

/// Shows `watcher` what the backward pass adds to `gradients` as it goes. Sums that are rounded get nothing until it ends.
pub fn watch(gradients: &mut Gradients, watcher: Arc<dyn SumWatcher>) {
    gradients.watcher = Some(watcher);
}

/// Ends [`watch`]. Returns false if the sums may have been changed in another way meanwhile.
pub fn unwatch(gradients: &mut Gradients) -> bool {
    gradients.watcher.take().is_some()
}

/// The sums at these `positions` as they are stored, and so compact if they are. They are fetched from any device.
pub fn stored(
    gradients: &mut Gradients,
    positions: Range<usize>,
) -> impl Iterator<Item = Option<&mut [f32]>> {
    gradients.watcher = None;
    gradients.sums[positions].iter_mut().map(|sum| sum.get_mut().on_host())
}

/// A running sum of gradients for each of a model's parameters, in memory that is reused.
///
/// The backward pass adds to it in place, and it never keeps a graph alive, as Candle's own
/// gradients do. Several threads may add to it at once; the order of the sums is then up to them.
#[derive(Debug, Default)]
pub struct Gradients {
    /// The position of each parameter, by the ids of all its copies.
    positions: FxHashMap<TensorId, usize>,
    parameters: Vec<Parameter>,
    sums: Vec<Mutex<Sum>>,
    rule: Accumulation,
    is_on_device: bool,
    /// Whose share of each parameter the sums are of, unless they are whole.
    share: Option<Member>,
    /// The total weight so far, under a running mean.
    total_weight: Mutex<f64>,
    /// Removed by every `&mut self` method that may change the sums, since it would miss that change.
    watcher: Option<Arc<dyn SumWatcher>>,
}

impl Gradients {
    /// Empty sums for `parameters`, which must be f32.
    pub fn new(parameters: &[Parameter]) -> Result<Self> {
        let mut gradients = Self { parameters: parameters.to_vec(), ..Self::default() };
        for (position, parameter) in parameters.iter().enumerate() {
            let tensor = parameter.variable();
            if tensor.dtype() != DType::F32 {
                bail!(
                    "parameter {} is {:?}; build the model in f32, and choose a precision for the run",
                    parameter.name(),
                    tensor.dtype()
                )
            }
            gradients.is_on_device |= !cpu::has_kernels(tensor.device());
            for copy in parameter.copies() {
                gradients.positions.insert(copy.id(), position);
            }
            gradients.sums.push(Mutex::new(Sum::empty(parameter.shape().clone())));
        }
        Ok(gradients)
    }

    /// Empty sums for a `member`'s share of each of the `parameters`, as vectors. No backward pass adds to those: they
    /// [get](Self::add_packed) the sums over the member's whole group.
    pub fn of_share(parameters: &[Parameter], member: Member) -> Result<Self> {
        let mut gradients = Self { share: Some(member), ..Self::new(parameters)? };
        for sum in gradients.sums_mut() {
            let share = member.share(sum.shape.elem_count());
            (sum.first, sum.shape) = (share.start, share.len().into());
        }
        Ok(gradients)
    }

    /// Empty sums for the whole parameters, which weigh micro batches as these do.
    pub fn whole(&self) -> Result<Self> {
        Ok(Self { rule: self.rule, ..Self::new(&self.parameters)? })
    }

    /// Whose share of each parameter the sums are of, unless they are whole.
    pub fn share(&self) -> Option<Member> {
        self.share
    }

    /// The elements of the parameter at `position` that its sum is of.
    pub fn elements(&self, position: usize) -> Range<usize> {
        self.share.unwrap_or(Member::SOLE).share(self.parameters[position].shape().elem_count())
    }

    /// Adds the gradients of `loss`, with this `weight`, to the sums of the trainable parameters.
    pub fn backward(&self, loss: &Tensor, weight: f64) -> Result<()> {
        self.add_gradients(loss.clone(), weight, true)
    }

    /// [`Self::backward`], which frees each op as soon as it is done with it.
    pub fn backward_and_free(&self, loss: Tensor, weight: f64) -> Result<()> {
        self.add_gradients(loss, weight, false)
    }

    /// `is_borrowed` says that the caller keeps the loss, and so the graph must stay whole.
    fn add_gradients(&self, loss: Tensor, weight: f64, is_borrowed: bool) -> Result<()> {
        let is_plain_sum = self.rule.unit.is_some() && self.rule.rounding.is_none();
        if !is_plain_sum && !self.is_on_device {
            return self.add_after_backward(loss, weight, is_borrowed);
        }
        let factors = self.factors(weight, &mut self.total_weight.lock());
        for sum in self.sums.iter().filter(|_| factors.sum != 1.) {
            let mut sum = sum.lock();
            if sum.is_filled {
                sum.on_device(loss.device())?;
            }
            sum.scale *= factors.sum;
            sum.scale_lookups(factors.sum);
        }
        // With the weight in its seed, the backward pass can write straight into the sums. But where it rounds its
        // gradients, that would shift their range.
        let is_in_f32 =
            !self.is_on_device && precision::current().is_none_or(Precision::is_native_on_cpu);
        let (in_seed, factor) =
            if is_in_f32 { (factors.gradient, 1.) } else { (1., factors.gradient) };
        let seed = scaled_seed(loss, self.rule.loss_scale * in_seed)?;
        self.differentiate(seed, &mut Summing { gradients: self, factor }, is_borrowed)
    }

    /// Computes each parameter's whole gradient first, and then weighs and adds it.
    fn add_after_backward(&self, loss: Tensor, weight: f64, is_borrowed: bool) -> Result<()> {
        let seed = scaled_seed(loss, self.rule.loss_scale)?;
        let mut batch = MicroBatch::new(&self.parameters);
        self.differentiate(seed, &mut batch, is_borrowed)?;
        self.add_weighted(batch, weight)
    }

    /// The position of a variable that is a trainable parameter.
    fn trained_position(&self, variable: TensorId) -> Option<usize> {
        let position = self.positions.get(&variable).copied();
        position.filter(|&position| self.parameters[position].is_trainable())
    }

    /// Runs the backward pass, which adds the parameters' gradients to `sink`.
    fn differentiate(&self, seed: Seed, sink: &mut dyn Sink, is_borrowed: bool) -> Result<()> {
        let mut unreached = CheckLog::current()
            .map(|log| std::mem::take(&mut *log.variables.lock()))
            .unwrap_or_default();
        let mut find_parameter = |edge: &Edge, _| {
            let position = self.trained_position(edge.in_candle().id())?;
            unreached.remove(&edge.in_candle().id());
            Some(position)
        };
        let pass = BackwardPass {
            sink: Some(&mut *sink),
            boundaries: Context::write(|context| std::mem::take(&mut context.own.boundaries)),
            is_borrowed,
            ..BackwardPass::to(&mut find_parameter)
        };
        let arrivals = pass.run(vec![seed])?;
        for position in unreached.into_iter().filter_map(|id| self.trained_position(id)) {
            self.parameters[position].note_cut_off();
        }
        if let Some(scheduler) = schedule::scheduler() {
            scheduler.end_backward();
        }
        arrivals.into_iter().try_for_each(|Arrival { target, gradient }| sink.add(target, gradient))
    }

    /// How a micro batch of this `weight` enters the sums. It is added to their `total_weight`.
    fn factors(&self, weight: f64, total_weight: &mut f64) -> Factors {
        *total_weight += weight;
        match self.rule.unit {
            Some(unit) => Factors { sum: 1., gradient: weight / unit },
            None => {
                let share = weight / *total_weight;
                Factors { sum: 1. - share, gradient: share }
            }
        }
    }

    fn add_weighted(&self, batch: MicroBatch, weight: f64) -> Result<()> {
        // The lock is held to the end, so that each step of a running mean is taken whole.
        let mut total_weight = self.total_weight.lock();
        let factors = self.factors(weight, &mut total_weight);
        let rounding = self.rule.rounding.map(|(format, is_random)| Rounding {
            format,
            key: is_random.then(|| context::fork_rng().next_u64()),
        });
        for (position, (dense, lookups)) in batch.dense.into_iter().zip(batch.lookups).enumerate() {
            let dense = dense.map(Gradient::contiguous).transpose()?.map(Gradient::into_tensor);
            let rounding = rounding.map(|rounding| rounding.forked(position as u64));
            let mut sum = self.sums[position].lock();
            sum.undo_compact();
            sum.add_lookups(lookups.as_ref(), factors, rounding);
            if dense.is_some() || sum.is_filled {
                let values = dense.as_ref().map(elements).transpose()?;
                sum.add_on_host(values.as_deref(), factors, rounding);
            }
        }
        Ok(())
    }

    fn sums_mut(&mut self) -> impl Iterator<Item = &mut Sum> {
        self.watcher = None;
        self.sums.iter_mut().map(Mutex::get_mut)
    }

    /// The weight of the sums: what to multiply them by to get Σ weight · gradient over the micro batches.
    pub fn weight(&self) -> f64 {
        self.rule.unit.unwrap_or_else(|| *self.total_weight.lock()) / self.rule.loss_scale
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
        self.sums[position].lock().exists()
    }

    /// The sum at `position` as a tensor on `device`.
    pub fn tensor(&self, position: usize, device: &Device) -> Result<Option<Tensor>> {
        let sum = self.sums[position].lock();
        if sum.lookups.is_none() && sum.compact.is_none() {
            return sum.to_tensor(device);
        }
        let mut copy = sum.clone();
        copy.spread();
        copy.to_tensor(device)
    }

    /// Replaces the sum at `position`.
    pub fn set(&mut self, position: usize, values: &Tensor) -> Result<()> {
        self.watcher = None;
        let sum = self.sums[position].get_mut();
        sum.spread();
        if *values.shape() != sum.shape || values.dtype() != DType::F32 {
            bail!(
                "{:?} of {:?} is no gradient of {}",
                values.dims(),
                values.dtype(),
                self.parameters[position].name()
            )
        }
        // The rows that have been looked up stay touched.
        let lookups = sum.lookups.take();
        sum.clear();
        sum.lookups = lookups;
        if self.is_on_device {
            let device = self.parameters[position].variable().device();
            sum.tensor = Some(moved(&values.detach(), device)?.force_contiguous()?);
            return Ok(());
        }
        let values = moved(values, &Device::Cpu)?;
        host::with_slice::<f32, _>(&values, |values| {
            sum.write(|own, _| elementwise::assign(own, values))
        })
    }

    /// Each parameter's sum, or `None` if no gradient has reached it since [`Self::restart`]. That of a sparse table has all of its
    /// elements here too.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = Option<&mut [f32]>> {
        self.sums_mut().map(|sum| {
            sum.spread();
            sum.on_host()
        })
    }

    /// Takes over those of `other`'s sums at these positions that are empty here.
    pub fn adopt(&mut self, other: &mut Self, positions: Range<usize>) {
        self.watcher = None;
        other.watcher = None;
        for position in positions {
            let here = self.sums[position].get_mut();
            let there = other.sums[position].get_mut();
            if there.exists() && !here.exists() {
                std::mem::swap(here, there);
            }
        }
    }

    /// Makes the sums here equal to `other`'s.
    pub fn copy_from(&mut self, other: &mut Self) {
        for (here, there) in self.sums_mut().zip(other.sums_mut()) {
            here.clear();
            here.shape = there.shape.clone();
            (here.lookups, here.compact) = (there.lookups.clone(), there.compact.clone());
            if let Some(there) = there.on_host() {
                here.write(|values, _| elementwise::assign(values, there));
            }
        }
    }

    /// Forgets the sums, keeps their memory, and sums by `rule` from now on.
    pub fn restart(&mut self, rule: Accumulation) {
        self.sums_mut().for_each(Sum::clear);
        self.rule = rule;
        *self.total_weight.get_mut() = 0.;
    }
}

/// Where the backward pass of `scale · loss` starts. A GPU makes that NaN if the loss is not finite.
fn scaled_seed(loss: Tensor, scale: f64) -> Result<Seed> {
    let has_kernel = cuda::takes(&loss) && loss.dtype() == DType::F32 && loss.elem_count() == 1;
    let gradient = match has_kernel {
        true => cuda::update::seed(&loss, scale)?,
        false => loss.ones_like()?.affine(scale, 0.)?,
    };
    Ok(Seed { tensor: loss, gradient: Gradient::fresh(gradient) })
}
