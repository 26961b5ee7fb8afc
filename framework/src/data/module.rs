use candle_core::Tensor;

use super::{Batch, DataLoader};
use crate::Result;
use crate::weights::Export;

/// The data of a task. A [`DataLoader`] is one too, and so is a (training, validation) pair.
///
/// Loaders take only the micro batch size: the Trainer works out the rest from the strategy.
pub trait DataModule {
    /// The module's kind of batch.
    type Batch: Batch;

    /// Downloads or converts the data. It runs before any loader is asked for.
    fn prepare_data(&self) -> Result<()> {
        Ok(())
    }

    /// The training data.
    fn train_dataloader(&self) -> Result<DataLoader<Self::Batch>>;

    /// If shapes vary, a micro batch with the largest, for a strategy to plan its memory by. By default
    /// the plan is for the first.
    fn largest_batch(&self) -> Result<Option<Self::Batch>> {
        Ok(None)
    }

    /// Whether the data is made up, so that checkpoints would be worthless and none are saved.
    fn is_generated(&self) -> bool {
        false
    }

    /// The dotted keys of the command line's `data` section that may differ between machines, or when a run is
    /// resumed, since they do not change what is learned. So may `dir`, `download`, `mirror`, `workers`
    /// and `mode` with values of their usual kinds, and a `file` whose content is the same.
    fn local_keys(&self) -> &'static [&'static str] {
        &[]
    }

    /// Writes into the run's folder what it takes to use the model later, such as a tokenizer.
    fn save_beside_run(&self, _dir: &std::path::Path) -> Result<()> {
        Ok(())
    }

    /// The same for an export, after the module's own `on_export`.
    fn on_export(&self, _export: &mut Export) -> Result<()> {
        Ok(())
    }

    /// The validation sets; none by default.
    fn val_dataloader(&self) -> Result<Vec<DataLoader<Self::Batch>>> {
        Ok(Vec::new())
    }

    /// What [`Trainer::validate`](crate::Trainer::validate) runs on; by default the validation sets.
    fn validate_dataloader(&self) -> Result<Vec<DataLoader<Self::Batch>>> {
        self.val_dataloader()
    }

    /// The test sets; none by default.
    fn test_dataloader(&self) -> Result<Vec<DataLoader<Self::Batch>>> {
        Ok(Vec::new())
    }

    /// The data to predict on; none by default.
    fn predict_dataloader(&self) -> Result<Vec<DataLoader<Self::Batch>>> {
        Ok(Vec::new())
    }

    /// A column that says which sample each row of predictions is of, such as `file`: its title, and
    /// a text for each sample, over all loaders.
    fn predict_column(&self) -> Result<Option<(String, Vec<String>)>> {
        Ok(None)
    }

    /// For a model that writes: the text of each sample in a batch of `predictions`. A table of predictions
    /// then has these in place of the numbers, and the command line prints a single one.
    fn completions(&self, _predictions: &Tensor) -> Result<Option<Vec<Completion>>> {
        Ok(None)
    }
}

/// A text that a model has written.
#[derive(Clone, Debug, PartialEq)]
pub struct Completion {
    /// Without its prompt.
    pub text: String,
    /// Whether the model has ended it, and not a limit on its length.
    pub has_stopped: bool,
}

/// `fit` trains on it without validating; `validate`, `test` and `predict` run on it.
impl<B: Batch> DataModule for DataLoader<B> {
    type Batch = B;

    fn train_dataloader(&self) -> Result<Self> {
        Ok(self.clone())
    }

    fn validate_dataloader(&self) -> Result<Vec<Self>> {
        Ok(vec![self.clone()])
    }

    fn test_dataloader(&self) -> Result<Vec<Self>> {
        Ok(vec![self.clone()])
    }

    fn predict_dataloader(&self) -> Result<Vec<Self>> {
        Ok(vec![self.clone()])
    }
}

/// Training and validation data.
impl<B: Batch> DataModule for (DataLoader<B>, DataLoader<B>) {
    type Batch = B;

    fn train_dataloader(&self) -> Result<DataLoader<B>> {
        Ok(self.0.clone())
    }

    fn val_dataloader(&self) -> Result<Vec<DataLoader<B>>> {
        Ok(vec![self.1.clone()])
    }
}
