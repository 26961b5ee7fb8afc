//! Cross-entropy and accuracy of (samples, classes) scores.

use candle_core::{DType, Result, Tensor};

use super::copy;
use super::embedding::Indices;
use super::gpu::{empty, empty_like};
use super::launch::{Argument, Struct};
use super::readings::{Reading, with_fault_check};
use super::work::{Grid, Source};

/// The size of the kernels' `Sample`.
const SAMPLE_WORDS: usize = 4;
const ABSENT: Option<&Tensor> = None;

fn one_block() -> Grid {
    Grid::new(1, [256, 1])
}

/// The kernels' `Labels`.
struct Labels<'a> {
    labels: &'a Indices,
    fault: &'a Tensor,
    ignore_index: i64,
    scores: &'a Tensor,
}

impl Argument for Labels<'_> {
    fn write(&self, bytes: &mut Vec<u8>) {
        let Indices { values, type_number } = self.labels;
        Struct(&[values, self.fault, &self.ignore_index, type_number, &self.scores.dims()])
            .write(bytes);
    }
}

/// What becomes of the samples' losses.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Total {
    Mean,
    Sum,
    None,
}

pub(crate) struct CrossEntropy {
    pub scores: Tensor,
    /// In f32.
    pub class_weights: Option<Tensor>,
    pub smoothing: f64,
    /// Whether the scores are not log probabilities yet.
    pub from_logits: bool,
    pub total: Total,
}

/// What the backward pass needs.
pub(crate) struct Scored {
    loss: CrossEntropy,
    samples: Tensor,
    divisor: Option<Tensor>,
}

impl CrossEntropy {
    /// The loss is f32.
    pub fn forward(self, labels: &Indices, ignore_index: i64) -> Result<(Tensor, Scored)> {
        let scores = &self.scores;
        let device = scores.device();
        let (count, classes) = scores.dims2()?;
        let losses = empty(count, DType::F32, device)?;
        let weights = empty_like(&losses)?;
        let samples = empty((count, SAMPLE_WORDS), DType::F32, device)?;
        with_fault_check(device, |fault| {
            Source::Labels.launch(
                "cross_entropy",
                scores,
                Grid::of_rows(count, classes),
                &[
                    scores,
                    &self.class_weights.as_ref(),
                    &losses,
                    &weights,
                    &samples,
                    &Labels { labels, fault, ignore_index, scores },
                    &self.smoothing,
                    &self.from_logits,
                ],
            )
        })?;
        if self.total == Total::None {
            return Ok((losses, Scored { loss: self, samples, divisor: None }));
        }
        let total = empty((), DType::F32, device)?;
        let divisor = (self.total == Total::Mean).then(|| empty_like(&total)).transpose()?;
        Source::Labels.launch(
            "sum_samples",
            scores,
            one_block(),
            &[&losses, &weights, &total, &divisor.as_ref(), &ABSENT, &count],
        )?;
        Ok((total, Scored { loss: self, samples, divisor }))
    }
}

impl Scored {
    /// The scores' gradient, from the f32 gradient of the loss.
    pub fn backward(&self, dy: &Tensor) -> Result<Tensor> {
        let CrossEntropy { scores, class_weights, smoothing, from_logits, total } = &self.loss;
        let (count, classes) = scores.dims2()?;
        let dx = empty_like(scores)?;
        Source::Labels.launch(
            "cross_entropy_backward",
            scores,
            Grid::of_cells(count, classes),
            &[
                scores,
                &class_weights.as_ref(),
                &self.samples,
                dy,
                &usize::from(*total == Total::None),
                &self.divisor.as_ref(),
                &dx,
                smoothing,
                from_logits,
                &count,
                &classes,
            ],
        )?;
        Ok(dx)
    }
}

/// How many samples have their label among their `k` highest scores, and how many samples count.
pub fn top_k_hits(
    scores: &Tensor,
    labels: &Tensor,
    k: usize,
    ignore_index: i64,
) -> Result<[Reading; 2]> {
    let scores = &copy::dense(scores, scores.dtype())?;
    let labels = &Indices::new("accuracy", labels, scores)?;
    let (count, classes) = scores.dims2()?;
    let hits = empty(count, DType::F32, scores.device())?;
    let weights = empty_like(&hits)?;
    with_fault_check(scores.device(), |fault| {
        let labels = Labels { labels, fault, ignore_index, scores };
        let grid = Grid::of_rows(count, classes);
        Source::Labels.launch("top_k_hits", scores, grid, &[scores, &hits, &weights, &labels, &k])
    })?;
    Reading::written_by(scores.device(), |slots| {
        Source::Labels.launch(
            "sum_samples",
            scores,
            one_block(),
            &[&hits, &weights, &ABSENT, &ABSENT, &slots.values, &count],
        )
    })
}
