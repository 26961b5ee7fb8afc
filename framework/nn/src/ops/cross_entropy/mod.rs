//! Cross-entropy against integer labels.

mod cpu;
pub(crate) mod cuda;
#[cfg(test)]
mod tests;

use super::{flatten_from, log_softmax, reshape, transpose};
use crate::backend::host::{to_f64, to_indices};
use crate::ops::prelude::*;
use crate::runtime::precision;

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
    /// Set for the logits of a fused head: the columns at their end that are no classes.
    head_padding: Option<usize>,
}

impl Default for CrossEntropy {
    fn default() -> Self {
        Self {
            ignore_index: -100,
            label_smoothing: 0.,
            class_weights: None,
            reduction: Reduction::Mean,
            head_padding: None,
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

    pub(crate) fn of_head(self, padding: usize) -> Self {
        Self { head_padding: Some(padding), ..self }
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
            let by_pixel = transpose(&flatten_from(input, 2)?)?;
            let rows = reshape(&by_pixel, (labels.elem_count(), classes))?;
            let loss = self.run(name, &rows, &labels.flatten_all()?, from_logits)?;
            let is_per_pixel = self.reduction == Reduction::None;
            return if is_per_pixel { reshape(&loss, labels.dims()) } else { Ok(loss) };
        }
        if !(0.0..=1.0).contains(&smoothing) {
            bail!("{name}: label smoothing must be within 0..=1, got {smoothing}")
        }
        driver::check_vector(name, "class weight", self.class_weights.as_ref(), classes, dims)?;
        let loss = Loss { name, options: self.clone(), labels: labels.clone(), from_logits };
        precision::full(|| driver::run(name, loss, [input]))
    }
}

/// One batch's labels, and how to score them.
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
        let with_peak = |class: usize| (class, weights[class] * (1. - smoothing));
        let labels = labels.iter().map(|label| label.map(with_peak)).collect();
        let spread = || weights.iter().map(|weight| weight * smoothing / classes as f64).collect();
        Ok(Targets { labels, spread: (smoothing > 0.).then(spread), divisor, from_logits })
    }
}

/// A sample's loss is -Σ target · log probability. Its target is `spread` plus a peak at its label.
pub(crate) struct Targets {
    /// The class and the height of its peak; `None` for a sample that is left out.
    labels: Vec<Option<(usize, f64)>>,
    spread: Option<Vec<f64>>,
    /// Of the sum; `None` keeps the samples apart.
    divisor: Option<f64>,
    from_logits: bool,
}

impl Op for Loss {
    fn composed(&self, inputs: &[&Tensor]) -> Result<Tensor> {
        let classes = inputs[0].dim(1)? - self.options.head_padding.unwrap_or(0);
        let x = &inputs[0].narrow(1, 0, classes)?;
        let targets = self.targets(x)?;
        let log_probabilities =
            if targets.from_logits { log_softmax(x, D::Minus1)? } else { x.contiguous()? };
        let constant = |values: Vec<f64>| {
            Tensor::new(values, &Device::Cpu)?.to_dtype(x.dtype())?.to_device(x.device())
        };
        let labels = targets.labels.iter().map(|label| label.unwrap_or_default());
        let (classes, peaks): (Vec<_>, _) =
            labels.map(|(class, peak)| (class as u32, peak)).unzip();
        let classes = Tensor::new(classes, x.device())?.unsqueeze(1)?;
        let picked = log_probabilities.gather(&classes, 1)?.squeeze(1)?;
        let mut gains = (picked * constant(peaks)?)?;
        if let Some(spread) = &targets.spread {
            gains =
                (gains + log_probabilities.broadcast_mul(&constant(spread.clone())?)?.sum(1)?)?;
        }
        let counts = targets.labels.iter().map(|label| u8::from(label.is_some()));
        let counts = Tensor::from_iter(counts, x.device())?;
        let losses = counts.where_cond(&gains.neg()?, &gains.zeros_like()?)?;
        targets.divisor.map_or(Ok(losses.clone()), |divisor| losses.sum_all()? / divisor)
    }

    fn shape(&self, _: &[&Tensor]) -> Shape {
        let is_per_sample = self.options.reduction == Reduction::None;
        if is_per_sample { self.labels.shape().clone() } else { ().into() }
    }

    fn casting(&self) -> Casting {
        Casting::Scalar
    }
}
