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

/// The number of the class called `name`, or else what is wrong.
pub(crate) fn label_of(name: &str, classes: &[String]) -> Result<u32, String> {
    let unknown = || {
        format!(
            "{name:.60?} is not among the model's {} classes, such as {:?}",
            classes.len(),
            &classes[..classes.len().min(5)]
        )
    };
    classes.iter().position(|class| class == name).map(|label| label as u32).ok_or_else(unknown)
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
