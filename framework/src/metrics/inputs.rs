//! Reading a classifier's scores and labels on the host.

use candle_core::{DType, Device, Tensor};

use crate::{Error, Result, nn};

/// The label that the loss ignores by default. `u32::MAX` stands for it in unsigned labels.
pub(super) const IGNORED_LABEL: i64 = -100;

fn is_ignored(label: f64, ignore_index: i64) -> bool {
    label == ignore_index as f64 || (ignore_index == IGNORED_LABEL && label == f64::from(u32::MAX))
}

fn on_host(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    Ok(tensor.detach().to_device(&Device::Cpu)?.to_dtype(dtype)?)
}

fn read_labels(labels: &Tensor) -> Result<Vec<f64>> {
    Ok(on_host(labels, DType::F64)?.flatten_all()?.to_vec1()?)
}

/// The number of classes, if there is a label for each sample or pixel of the scores.
pub(super) fn count_classes(scores: &Tensor, labels: &Tensor) -> Result<usize> {
    match scores.dims() {
        [samples, classes, pixels @ ..]
            if *classes > 0
                && labels.dims() == [&[*samples], pixels].concat()
                && labels.dtype().is_int() =>
        {
            Ok(*classes)
        }
        _ => Err(Error::other(format!(
            "scores {:?} and labels {:?} of {:?} are not (samples, classes) and (samples) integers, with any further \
             axes in both. For a score for each label, use metrics::Task::binary or Task::multilabel",
            scores.dims(),
            labels.dims(),
            labels.dtype()
        ))),
    }
}

/// Gives `visit` the scores of all classes and the label, for each sample or pixel that counts.
pub(super) fn for_each_sample(
    scores: &Tensor,
    labels: &Tensor,
    ignore_index: i64,
    mut visit: impl FnMut(&[f32], usize),
) -> Result<()> {
    let classes = count_classes(scores, labels)?;
    let labels = read_labels(labels)?;
    let mut scores = on_host(scores, DType::F32)?;
    if scores.rank() > 2 {
        scores = scores.flatten_from(2)?.t()?.contiguous()?;
    }
    nn::with_slice(&scores, |scores| {
        for (scores, label) in scores.chunks(classes).zip(labels) {
            if is_ignored(label, ignore_index) {
                continue;
            }
            if !(0.0..classes as f64).contains(&label) {
                return Err(Error::Data(format!("label {label} is outside the {classes} classes")));
            }
            visit(scores, label as usize);
        }
        Ok(())
    })?
}

/// Whether one sample or pixel has one label, and its score for that.
pub(super) struct Decision {
    pub label: usize,
    pub is_present: bool,
    pub score: f32,
}

/// Visits the elements that count, of tensors that have `label_count` labels along their second axis.
pub(super) fn for_each_decision(
    scores: &Tensor,
    labels: &Tensor,
    label_count: usize,
    ignore_index: i64,
    mut visit: impl FnMut(Decision),
) -> Result<()> {
    let pixels: usize = scores.dims().iter().skip(2).product();
    let scores = on_host(scores, DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
    for (position, (score, target)) in scores.into_iter().zip(read_labels(labels)?).enumerate() {
        if is_ignored(target, ignore_index) {
            continue;
        }
        if target != 0. && target != 1. {
            return Err(Error::Data(format!("label {target} is neither 0 nor 1")));
        }
        visit(Decision { label: position / pixels % label_count, is_present: target == 1., score });
    }
    Ok(())
}
