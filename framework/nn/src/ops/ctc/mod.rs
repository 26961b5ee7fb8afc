//! Connectionist temporal classification.
//!
//! A sequence of n labels has 2n + 1 *states*: its labels, with a blank before, between and after them. A path stays in its state
//! for a frame, takes the next, or skips a blank between different labels. The loss sums over all paths that reach the end.

mod cpu;
#[cfg(test)]
mod tests;

use super::cross_entropy::Reduction;
use super::{log_sum_exp, masked_fill, mul, sum_all};
use crate::backend::device::moved;
use crate::backend::host::to_indices;
use crate::ops::prelude::*;
use crate::runtime::precision;

/// It stands for ln 0, and unlike -∞ it can be subtracted from itself.
const NEVER: f64 = -1e30;

/// PyTorch's `CTCLoss`, with the batch first.
#[derive(Clone, Debug, Default)]
pub struct Ctc {
    blank: usize,
    zero_infinity: bool,
    reduction: Reduction,
}

impl Ctc {
    /// With class 0 as the blank. It gives the mean over the batch of each loss divided by its number of labels.
    pub fn new() -> Self {
        Self::default()
    }

    /// The class that stands for no label.
    pub fn blank(self, blank: usize) -> Self {
        Self { blank, ..self }
    }

    /// Whether a sequence with too few frames for its labels has a loss of 0, and not of ∞.
    pub fn zero_infinity(self, zero_infinity: bool) -> Self {
        Self { zero_infinity, ..self }
    }

    /// In place of the mean.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The loss of (batch, frames, classes) `log_probabilities` against (batch, longest) `labels`. The two vectors of lengths say how
    /// much of each is not padding. The host reads the labels and the lengths.
    pub fn forward(
        &self,
        log_probabilities: &Tensor,
        labels: &Tensor,
        frame_lengths: &Tensor,
        label_lengths: &Tensor,
    ) -> Result<Tensor> {
        let x = log_probabilities;
        let sequences = self.sequences(x, labels, [frame_lengths, label_lengths])?;
        let share = |own: &Sequence| 1. / ((own.states.len() / 2).max(1) * sequences.len()) as f64;
        let shares = Tensor::from_iter(sequences.iter().map(share), &Device::Cpu)?;
        let op =
            Paths { sequences, if_impossible: if self.zero_infinity { 0. } else { f64::INFINITY } };
        let reduced = || {
            let losses = driver::run("ctc", op, [&widen(&operand(x))?])?;
            match self.reduction {
                Reduction::None => Ok(losses),
                Reduction::Sum => sum_all(&losses),
                Reduction::Mean => {
                    sum_all(&mul(&losses, &moved(&shares.to_dtype(losses.dtype())?, x.device())?)?)
                }
            }
        };
        precision::full(reduced)?.to_dtype(precision::scalar_dtype(x))
    }

    fn sequences(
        &self,
        x: &Tensor,
        labels: &Tensor,
        lengths: [&Tensor; 2],
    ) -> Result<Vec<Sequence>> {
        let (batch, frames, classes, longest) = match (x.dims(), labels.dims()) {
            (&[batch, frames, classes], &[rows, longest])
                if rows == batch
                    && batch > 0
                    && lengths.iter().all(|own| own.dims() == [batch]) =>
            {
                (batch, frames, classes, longest)
            }
            _ => bail!(
                "ctc: input {:?}, labels {:?} and lengths {:?} must be (batch, frames, classes), (batch, longest) and \
                 twice (batch)",
                x.dims(),
                labels.dims(),
                lengths.map(Tensor::dims)
            ),
        };
        if self.blank >= classes {
            bail!("ctc: the blank {} is not among the {classes} classes", self.blank)
        }
        let [labels, frame_lengths, label_lengths] =
            [labels, lengths[0], lengths[1]].map(|own| to_indices("ctc", own));
        let (labels, frame_lengths, label_lengths) = (labels?, frame_lengths?, label_lengths?);
        let sequence = |row: usize| {
            let checked = |what, len: i64, most: usize| match usize::try_from(len) {
                Ok(len) if len <= most => Ok(len),
                _ => bail!(
                    "ctc: sequence {row} is said to have {len} {what}, but has room for {most}"
                ),
            };
            let mut states = vec![self.blank];
            for &label in
                &labels[row * longest..][..checked("labels", label_lengths[row], longest)?]
            {
                if !(0..classes as i64).contains(&label) || label as usize == self.blank {
                    bail!(
                        "ctc: label {label} of sequence {row} is the blank, or not among the {classes} classes"
                    )
                }
                states.extend([label as usize, self.blank]);
            }
            Ok(Sequence { frames: checked("frames", frame_lengths[row], frames)?, states })
        };
        (0..batch).map(sequence).collect()
    }
}

struct Sequence {
    frames: usize,
    /// The class of each.
    states: Vec<usize>,
}

/// For each of the `states`, what a path adds to get there from two before: 0, or [`NEVER`].
fn skips(states: &[usize]) -> impl Iterator<Item = f64> {
    (0..states.len()).map(|at| if at >= 2 && states[at] != states[at - 2] { 0. } else { NEVER })
}

/// The loss of each sequence.
struct Paths {
    sequences: Vec<Sequence>,
    if_impossible: f64,
}

impl Op for Paths {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let x = inputs[0].contiguous()?;
        let (batch, frames, _) = x.dims3()?;
        let width = self.sequences.iter().map(|own| own.states.len()).max().unwrap_or(1);
        let table = |cols: usize, dtype, cell: &dyn Fn(&Sequence, usize) -> f64| {
            let rows =
                self.sequences.iter().flat_map(|own| (0..cols).map(move |col| cell(own, col)));
            moved(
                &Tensor::from_vec(rows.collect(), (batch, cols), &Device::Cpu)?.to_dtype(dtype)?,
                x.device(),
            )
        };
        let only_where = |cols, is_open: &dyn Fn(&Sequence, usize) -> bool| {
            table(cols, x.dtype(), &|own, at| if is_open(own, at) { 0. } else { NEVER })
        };
        let classes = table(width, DType::U32, &|own, at| {
            *own.states.get(at).unwrap_or(&own.states[0]) as f64
        })?;
        let skipping =
            table(width, x.dtype(), &|own, at| skips(&own.states).nth(at).unwrap_or(NEVER))?;
        let has_ended = table(frames, DType::U8, &|own, frame| f64::from(frame >= own.frames))?;
        let wall = only_where(2, &|_, _| false)?;

        let classes = classes.unsqueeze(1)?.broadcast_as((batch, frames, width))?.contiguous()?;
        let emitted = x.gather(&classes, 2)?;
        let emitted = masked_fill(&emitted, &emitted.lt(NEVER)?, NEVER)?;
        let emitted = masked_fill(&emitted, &has_ended.unsqueeze(2)?, 0.)?;
        let mut reach = only_where(width, &|_, at| at == 0)?;
        for frame in 0..frames {
            let before = Tensor::cat(&[&wall, &reach], 1)?;
            let ways =
                [&reach, &before.narrow(1, 1, width)?, &(before.narrow(1, 0, width)? + &skipping)?];
            let next = (log_sum_exp(&Tensor::stack(&ways, 0)?, 0)?
                + emitted.narrow(1, frame, 1)?.squeeze(1)?)?;
            reach = has_ended
                .narrow(1, frame, 1)?
                .broadcast_as(reach.shape())?
                .where_cond(&reach, &next)?;
        }
        let ends =
            only_where(width, &|own, at| at < own.states.len() && at + 2 >= own.states.len())?;
        let total = log_sum_exp(&(reach + ends)?, 1)?;
        masked_fill(&total.neg()?, &total.lt(NEVER / 2.)?, self.if_impossible)
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        self.sequences.len().into()
    }
}

impl ComposedOnCuda for Paths {}
