use std::sync::Arc;

use candle_core::{D, DType, Device, Result, Tensor, bail};

use crate::cuda::embedding::Indices;
use crate::cuda::gpu;
use crate::cuda::labels::{self, Total};
use crate::data::{Data, to_f64, to_indices};
use crate::graph::{CudaCall, Operands, Recording};
use crate::kernels::elementwise::for_row_runs;
use crate::kernels::simd::{Real, Vector, simd, spans};
use crate::kernels::softmax::log_sum_exp;
use crate::kernels::unfilled;
use crate::op::{self, Op};
use crate::{ops, parallel, precision};

/// The mean cross-entropy of (samples, classes) logits against (samples) integer labels, or of
/// (samples, classes, height, width) against (samples, height, width). Labels of -100, or of `u32::MAX`,
/// are left out. [`CrossEntropy`] has more options.
pub fn cross_entropy(logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    CrossEntropy::new().forward(logits, labels)
}

/// [`cross_entropy`] for inputs that are log probabilities already.
pub fn nll(log_probabilities: &Tensor, labels: &Tensor) -> Result<Tensor> {
    CrossEntropy::new().nll(log_probabilities, labels)
}

/// What becomes of the losses of a batch's samples.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum divided by the total weight of the labels that count; NaN if none does.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// They are returned in the shape of the labels.
    None,
}

/// Cross-entropy with PyTorch's options.
#[derive(Clone, Debug)]
pub struct CrossEntropy {
    ignore_index: i64,
    label_smoothing: f64,
    class_weights: Option<Tensor>,
    reduction: Reduction,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self {
            ignore_index: -100,
            label_smoothing: 0.,
            class_weights: None,
            reduction: Reduction::Mean,
        }
    }
}

impl CrossEntropy {
    /// The options of [`cross_entropy`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves out this label instead of -100.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { ignore_index, ..self }
    }

    /// Spreads this share of each target evenly over all classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// Weights each class. The weights get no gradient.
    pub fn class_weights(self, weights: &Tensor) -> Self {
        Self { class_weights: Some(weights.clone()), ..self }
    }

    /// Chooses what becomes of the samples' losses.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The loss of (samples, classes) logits against (samples) labels, with any further axes in both.
    pub fn forward(&self, logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
        self.run("cross_entropy", logits, labels, true)
    }

    /// [`Self::forward`] for log probabilities.
    pub fn nll(&self, log_probabilities: &Tensor, labels: &Tensor) -> Result<Tensor> {
        self.run("nll", log_probabilities, labels, false)
    }

    fn run(
        &self,
        name: &'static str,
        input: &Tensor,
        labels: &Tensor,
        from_logits: bool,
    ) -> Result<Tensor> {
        let dims = input.dims();
        let smoothing = self.label_smoothing;
        let classes = match dims {
            [samples, classes, pixels @ ..]
                if *classes > 0 && labels.dims() == [&[*samples], pixels].concat() =>
            {
                *classes
            }
            _ => bail!(
                "{name}: input {dims:?} and labels {:?} are not (samples, classes) and (samples), with any further \
                 axes in both; if the classes come last, flatten the other axes into the first",
                labels.dims()
            ),
        };
        if dims.len() > 2 {
            let by_pixel = ops::transpose(&ops::flatten_from(input, 2)?)?;
            let rows = ops::reshape(&by_pixel, (labels.elem_count(), classes))?;
            let loss = self.run(name, &rows, &labels.flatten_all()?, from_logits)?;
            let is_per_pixel = self.reduction == Reduction::None;
            return if is_per_pixel { ops::reshape(&loss, labels.dims()) } else { Ok(loss) };
        }
        if !(0.0..=1.0).contains(&smoothing) {
            bail!("{name}: label smoothing must be within 0..=1, got {smoothing}")
        }
        op::check_vector(name, "class weight", self.class_weights.as_ref(), classes, dims)?;
        let loss = Loss { name, options: self.clone(), labels: labels.clone(), from_logits };
        precision::full(|| op::run(name, &loss, [input]))
    }
}

/// One batch's labels, and how to score them.
#[derive(Clone)]
struct Loss {
    name: &'static str,
    options: CrossEntropy,
    labels: Tensor,
    from_logits: bool,
}

impl Loss {
    /// Reads the labels on the host, and checks them against the `input`.
    fn targets(&self, input: &Tensor) -> Result<Targets> {
        let Self { name, ref options, ref labels, from_logits } = *self;
        let dims = input.dims();
        let classes = dims[1];
        let smoothing = options.label_smoothing;
        let weights = options.class_weights.as_ref().map_or(Ok(vec![1.; classes]), to_f64)?;
        let is_ignored = |label| {
            label == options.ignore_index
                || (labels.dtype() == DType::U32 && label == i64::from(u32::MAX))
        };
        let check = |(sample, label): (usize, i64)| match usize::try_from(label) {
            _ if is_ignored(label) => Ok(None),
            Ok(class) if class < classes => Ok(Some(class)),
            _ => bail!(
                "{name}: label {label} of sample {sample} is outside the {classes} classes of input {dims:?}"
            ),
        };
        let labels: Vec<_> =
            to_indices(name, labels)?.into_iter().enumerate().map(check).collect::<Result<_>>()?;
        let divisor = match options.reduction {
            Reduction::Mean => Some(labels.iter().flatten().map(|&class| weights[class]).sum()),
            Reduction::Sum => Some(1.),
            Reduction::None => None,
        };
        Ok(Targets {
            labels: labels
                .iter()
                .map(|label| label.map(|class| (class, weights[class] * (1. - smoothing))))
                .collect(),
            spread: (smoothing > 0.)
                .then(|| weights.iter().map(|w| w * smoothing / classes as f64).collect()),
            divisor,
            from_logits,
        })
    }
}

/// A sample's loss is -Σ target · log probability. Its target is `spread` plus a peak at its label.
#[derive(Clone)]
struct Targets {
    /// The class and the height of its peak; `None` for a sample that is left out.
    labels: Vec<Option<(usize, f64)>>,
    spread: Option<Vec<f64>>,
    /// Of the sum; `None` keeps the samples apart.
    divisor: Option<f64>,
    from_logits: bool,
}

impl Targets {
    /// The sample's loss, and the two terms that turn its row into log probabilities.
    fn sample_loss<T: Real>(&self, row: &[T], label: Option<(usize, f64)>) -> (f64, (T, T)) {
        let none = (T::zero(), T::zero());
        let Some((class, peak)) = label else { return (0., none) };
        let (max, rest) = if self.from_logits { simd!(T, |s| log_sum_exp(s, row)) } else { none };
        let surprise = |x: T| (rest - (x - max)).to_f64();
        let spread: f64 =
            self.spread.iter().flatten().zip(row).map(|(target, &x)| target * surprise(x)).sum();
        (peak * surprise(row[class]) + spread, (max, rest))
    }
}

impl Op for Loss {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        self.targets(inputs[0])?.tuned::<T>(inputs)
    }

    fn cuda(&self, call: &CudaCall) -> Result<Option<Tensor>> {
        let options = &self.options;
        let scores = call.kept(0)?;
        let on_device =
            |weights: &Tensor| gpu::bring(&weights.to_dtype(DType::F32)?, scores.device());
        let loss = labels::CrossEntropy {
            scores: scores.clone(),
            class_weights: options.class_weights.as_ref().map(on_device).transpose()?,
            smoothing: options.label_smoothing,
            from_logits: self.from_logits,
            total: match options.reduction {
                Reduction::Mean => Total::Mean,
                Reduction::Sum => Total::Sum,
                Reduction::None => Total::None,
            },
        };
        let labels = Indices::new(self.name, &self.labels, &scores)?;
        let (y, scored) = loss.forward(&labels, options.ignore_index)?;
        let call = call.giving(precision::scalar_dtype(&scores));
        let own = self.clone();
        let recording = Recording::of(call.operands)
            .second_order_through(vec![scores], move |x| own.composed(x));
        let shape = y.shape().clone();
        recording.finish_on_cuda(&call, y, shape, move |dy, back| {
            back.give(0, || scored.backward(dy.peek()))
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        self.targets(inputs[0])?.composed(inputs)
    }
}

impl Op for Targets {
    fn tuned<T: Real>(&self, inputs: &Operands) -> Result<Tensor> {
        let x = Data::<T>::of(inputs[0])?;
        let (samples, classes) = inputs[0].dims2()?;
        let targets = Arc::new(self.clone());
        let rows = parallel::items_per_task(samples, 4 * classes);
        let runs = parallel::map_parts(
            x.read().chunks(rows * classes).zip(self.labels.chunks(rows)),
            |(x, labels)| {
                x.chunks(classes)
                    .zip(labels)
                    .map(|(row, &label)| self.sample_loss(row, label))
                    .collect::<Vec<_>>()
            },
        );
        let (losses, normalisers): (Vec<_>, Vec<_>) = runs.into_iter().flatten().unzip();
        let (y, shape) = match self.divisor {
            Some(divisor) => (vec![T::from_f64(losses.iter().sum::<f64>() / divisor)], Vec::new()),
            None => (losses.into_iter().map(T::from_f64).collect(), vec![samples]),
        };
        let kept = vec![x.tensor().clone()];
        let op = targets.clone();
        let recording = Recording::of(inputs).second_order_through(kept, move |x| op.composed(x));
        recording.finish(y, shape, move |dy, back| {
            let x = &*x.read();
            let mut dx = unfilled(samples * classes);
            let total_spread: f64 = targets.spread.iter().flatten().sum();
            for_row_runs(&mut dx, (classes, 4), |first, run| {
                for (sample, dx) in (first..).zip(run.chunks_exact_mut(classes)) {
                    let Some((class, peak)) = targets.labels[sample] else {
                        dx.fill(T::zero());
                        continue;
                    };
                    let dy = targets
                        .divisor
                        .map_or_else(|| dy[sample].to_f64(), |by| dy[0].to_f64() / by);
                    let row = &x[sample * classes..];
                    let (max, rest) = normalisers[sample];
                    if targets.from_logits {
                        simd!(T, |s| spans!(s, T, classes, |at| {
                            let log_probability =
                                at.load(row) - Vector::splat(s, max) - Vector::splat(s, rest);
                            at.store(
                                dx,
                                log_probability.exp_of_negative() * (dy * (peak + total_spread)),
                            );
                        }));
                    } else {
                        dx.fill(T::zero());
                    }
                    for (dx, t) in dx.iter_mut().zip(targets.spread.iter().flatten()) {
                        *dx -= T::from_f64(dy * t);
                    }
                    dx[class] -= T::from_f64(dy * peak);
                }
            });
            back.give(0, || dx);
        })
    }

    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let x = inputs[0];
        let log_probabilities =
            if self.from_logits { ops::log_softmax(x, D::Minus1)? } else { x.contiguous()? };
        let constant = |values: Vec<f64>| {
            Tensor::new(values, &Device::Cpu)?.to_dtype(x.dtype())?.to_device(x.device())
        };
        let (classes, peaks): (Vec<_>, Vec<_>) = self
            .labels
            .iter()
            .map(|label| label.map_or((0, 0.), |(class, peak)| (class as u32, peak)))
            .unzip();
        let picked = log_probabilities
            .gather(&Tensor::new(classes, x.device())?.unsqueeze(1)?, 1)?
            .squeeze(1)?;
        let mut gains = (picked * constant(peaks)?)?;
        if let Some(spread) = &self.spread {
            gains =
                (gains + log_probabilities.broadcast_mul(&constant(spread.clone())?)?.sum(1)?)?;
        }
        let counts = Tensor::from_iter(
            self.labels.iter().map(|label| u8::from(label.is_some())),
            x.device(),
        )?;
        let losses = counts.where_cond(&gains.neg()?, &gains.zeros_like()?)?;
        self.divisor.map_or(Ok(losses.clone()), |divisor| losses.sum_all()? / divisor)
    }
}
