//! What the classifiers share.

use candle_lightning::prelude::*;

/// Logs `STAGE_loss` and `STAGE_acc`.
pub(crate) fn log_scores(
    stage: &str,
    logits: &Tensor,
    labels: &Tensor,
    step: &mut Step,
) -> Result<()> {
    step.log(&format!("{stage}_loss"), nn::loss::cross_entropy(logits, labels)?)?;
    step.log(&format!("{stage}_acc"), metrics::accuracy(logits, labels)?)?.prog_bar(true);
    Ok(())
}

/// Logs and returns the loss of a training step.
pub(crate) fn train_loss(logits: &Tensor, labels: &Tensor, step: &mut Step) -> Result<Tensor> {
    let loss = nn::loss::cross_entropy(logits, labels)?;
    step.log("train_loss", &loss)?;
    Ok(loss)
}

pub(crate) fn check(classes: &[String]) -> Result<()> {
    match classes {
        [] => Err(Error::Config(
            "this model has no classes yet; `fit` one, then give --resume=last or --weights=EXPORT"
                .into(),
        )),
        [only] => Err(Error::Data(format!(
            "the data has only the class {only:?}; a classifier needs two"
        ))),
        _ => candle_lightning::check_count("the number of classes", classes.len(), 1 << 16),
    }
}
