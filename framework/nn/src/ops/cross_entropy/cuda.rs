//! Cross-entropy and accuracy of (samples, classes) scores.

use parking_lot::Mutex;

use super::{Loss, Reduction};
use crate::backend::cuda::readings::{Reading, with_fault_check};
use crate::backend::cuda::{Indices, gpu};
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("cross_entropy");

/// The size of the kernels' `Sample`.
const SAMPLE_WORDS: usize = 4;

const ONE_BLOCK: Grid = Grid::new(1, [256, 1]);

/// The kernels' `Labels`.
struct Labels<'a> {
    labels: &'a Indices,
    fault: &'a Tensor,
    ignore_index: i64,
    /// Its rows may have gaps between them.
    scores: &'a Tensor,
}

impl Argument for Labels<'_> {
    fn write(&self, bytes: &mut Vec<u8>) {
        let Indices { values, type_number } = self.labels;
        Struct(&[values, self.fault, &self.ignore_index, type_number, &self.scores.dims()])
            .write(bytes);
        self.scores.stride()[0].write(bytes);
    }
}

/// The kernels' `Options`.
struct Options {
    /// In f32.
    class_weights: Option<Tensor>,
    smoothing: f64,
    from_logits: bool,
    classes: usize,
    cols: usize,
}

impl Argument for Options {
    fn write(&self, bytes: &mut Vec<u8>) {
        let Self { class_weights, smoothing, from_logits, classes, cols } = self;
        Struct(&[&class_weights.as_ref(), smoothing, from_logits, classes, cols]).write(bytes);
    }
}

/// What the backward pass needs.
pub(crate) struct Scored {
    samples: Tensor,
    options: Options,
    /// Of a mean.
    divisor: Option<Tensor>,
    /// The gradient for a `dy` of 1, if the forward pass has made it. The first backward pass takes it.
    gradient: Mutex<Option<Tensor>>,
}

impl Loss {
    /// A head's logits are too many for the cache, and the backward pass follows at once. In f16 the loss is scaled,
    /// so its `dy` is not 1.
    fn makes_gradient_early(&self, call: &Call<Cuda>) -> bool {
        self.options.head_padding.is_some()
            && self.options.reduction != Reduction::None
            && call.wanted.any()
            && call.dtype() != DType::F16
    }
}

impl Kernel<Cuda> for Loss {
    type Saved = Scored;

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Scored)> {
        let padded = call.tensor(0)?;
        let (device, (count, cols)) = (padded.device(), padded.dims2()?);
        let on_device = |weights: &Tensor| gpu::bring(&weights.to_dtype(DType::F32)?, device);
        let options = Options {
            class_weights: self.options.class_weights.as_ref().map(on_device).transpose()?,
            smoothing: self.options.label_smoothing,
            from_logits: self.from_logits,
            classes: cols - self.options.head_padding.unwrap_or(0),
            cols,
        };
        let scores = &padded.narrow(1, 0, options.classes)?;
        let labels = &Indices::new(self.name, &self.labels, scores)?;
        let losses = empty(count, DType::F32, device)?;
        let weights = empty_like(&losses)?;
        let samples = empty((count, SAMPLE_WORDS), DType::F32, device)?;
        let is_mean = self.options.reduction == Reduction::Mean;
        let divisor = is_mean.then(|| empty((), DType::F32, device)).transpose()?;
        let dx = self.makes_gradient_early(call).then(|| empty_like(padded)).transpose()?;
        with_fault_check(device, |fault| {
            let labels = Labels { labels, fault, ignore_index: self.options.ignore_index, scores };
            if let (Some(_), Some(divisor)) = (&dx, &divisor) {
                let arguments: Arguments = &[&options.class_weights.as_ref(), divisor, &labels];
                KERNELS.launch("weigh_labels", scores, ONE_BLOCK, arguments)?;
            }
            let (dx, divisor) = (dx.as_ref(), divisor.as_ref());
            let arguments: Arguments =
                &[scores, &losses, &weights, &samples, &dx, &divisor, &labels, &options];
            KERNELS.launch("cross_entropy", scores, Grid::of_rows(count, cols), arguments)
        })?;
        let saved = Scored { samples, options, divisor, gradient: Mutex::new(dx) };
        if self.options.reduction == Reduction::None {
            return Ok((losses, saved));
        }
        let total = empty((), DType::F32, device)?;
        let arguments: Arguments =
            &[&losses, &weights, &total, &saved.divisor.as_ref(), &ABSENT, &count];
        KERNELS.launch("sum_samples", scores, ONE_BLOCK, arguments)?;
        Ok((total, saved))
    }

    fn backward(&self, saved: &Scored, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let scores = back.tensor(0);
        let (count, cols) = scores.dims2()?;
        let dy_stride = usize::from(self.options.reduction == Reduction::None);
        let early = saved.gradient.lock().take();
        let is_written = early.is_some();
        let dx = early.map_or_else(|| empty_like(scores), Ok)?;
        let arguments: Arguments = &[
            scores,
            &saved.samples,
            dy.peek(),
            &dy_stride,
            &saved.divisor.as_ref(),
            &dx,
            &is_written,
            &count,
            &saved.options,
        ];
        let grid = Grid::of_cells(scores, count, cols);
        KERNELS.launch("cross_entropy_backward", scores, grid, arguments)?;
        back.give(0, || Ok(dx))
    }
}

/// How many samples have their label among their `k` highest scores, and how many samples count.
pub fn top_k_hits(
    scores: &Tensor,
    labels: &Tensor,
    k: usize,
    ignore_index: i64,
) -> Result<[Reading; 2]> {
    let has_dense_rows = scores.stride().last() == Some(&1);
    let scores =
        &if has_dense_rows { scores.detach() } else { copy::dense(scores, scores.dtype())? };
    let labels = &Indices::new("accuracy", labels, scores)?;
    let (count, classes) = scores.dims2()?;
    let hits = empty(count, DType::F32, scores.device())?;
    let weights = empty_like(&hits)?;
    with_fault_check(scores.device(), |fault| {
        let labels = Labels { labels, fault, ignore_index, scores };
        let grid = Grid::of_rows(count, classes);
        KERNELS.launch("top_k_hits", scores, grid, &[scores, &hits, &weights, &labels, &k])
    })?;
    Reading::written_by(scores.device(), |slots| {
        let arguments: Arguments = &[&hits, &weights, &ABSENT, &ABSENT, &slots.values, &count];
        KERNELS.launch("sum_samples", scores, ONE_BLOCK, arguments)
    })
}
