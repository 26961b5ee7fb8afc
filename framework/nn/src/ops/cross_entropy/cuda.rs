//! Cross-entropy and accuracy of (samples, classes) scores.

use super::{CrossEntropy, Loss, Reduction};
use crate::backend::cuda::readings::{Reading, with_fault_check};
use crate::backend::cuda::{Indices, gpu};
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("cross_entropy");

/// The size of the kernels' `Sample`.
const SAMPLE_WORDS: usize = 4;

const ABSENT: Option<&Tensor> = None;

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

/// What the backward pass needs.
pub(crate) struct Scored {
    samples: Tensor,
    /// In f32.
    class_weights: Option<Tensor>,
    /// Of a mean.
    divisor: Option<Tensor>,
}

impl Kernel<Cuda> for Loss {
    type Saved = Scored;

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Scored)> {
        let CrossEntropy { ignore_index, label_smoothing, ref class_weights, reduction, padding } =
            self.options;
        let padded = call.tensor(0)?;
        let scores = &padded.narrow(1, 0, padded.dim(1)? - padding)?;
        let device = scores.device();
        let on_device = |weights: &Tensor| gpu::bring(&weights.to_dtype(DType::F32)?, device);
        let class_weights = class_weights.as_ref().map(on_device).transpose()?;
        let labels = &Indices::new(self.name, &self.labels, scores)?;
        let (count, classes) = scores.dims2()?;
        let losses = empty(count, DType::F32, device)?;
        let weights = empty_like(&losses)?;
        let samples = empty((count, SAMPLE_WORDS), DType::F32, device)?;
        let (by_class, smoothing, from_logits) =
            (class_weights.as_ref(), label_smoothing, self.from_logits);
        with_fault_check(device, |fault| {
            let labels = Labels { labels, fault, ignore_index, scores };
            let arguments: Arguments = &[
                scores,
                &by_class,
                &losses,
                &weights,
                &samples,
                &labels,
                &smoothing,
                &from_logits,
            ];
            KERNELS.launch("cross_entropy", scores, Grid::of_rows(count, classes), arguments)
        })?;
        if reduction == Reduction::None {
            return Ok((losses, Scored { samples, class_weights, divisor: None }));
        }
        let total = empty((), DType::F32, device)?;
        let divisor = (reduction == Reduction::Mean).then(|| empty_like(&total)).transpose()?;
        let arguments: Arguments = &[&losses, &weights, &total, &divisor.as_ref(), &ABSENT, &count];
        KERNELS.launch("sum_samples", scores, ONE_BLOCK, arguments)?;
        Ok((total, Scored { samples, class_weights, divisor }))
    }

    fn backward(&self, saved: &Scored, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let scores = back.tensor(0);
        let (count, cols) = scores.dims2()?;
        let dy_stride = usize::from(self.options.reduction == Reduction::None);
        let dx = empty_like(scores)?;
        let grid = Grid::of_cells(count, cols);
        let arguments: Arguments = &[
            scores,
            &saved.class_weights.as_ref(),
            &saved.samples,
            dy.peek(),
            &dy_stride,
            &saved.divisor.as_ref(),
            &dx,
            &self.options.label_smoothing,
            &self.from_logits,
            &count,
            &(cols - self.options.padding),
            &cols,
        ];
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
