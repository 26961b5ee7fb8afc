use std::any::Any;
use std::fmt;

use candle_core::Tensor;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::data::{Batch, Repeated};
use crate::nn::VarBuilder;
use crate::optim::Optimizers;
use crate::run::{Hook, Run, declare_hooks, define_call_hook, for_all_hooks};
use crate::step::{Stage, Step, Steps};
use crate::tensors::Tensors;
use crate::weights::{Export, Pretrained, Weights};
use crate::{Error, Result, json};

/// A model and how to train it: the one trait to implement.
///
/// The replicas on a device share one module and run their steps at the same time. Hooks that take a [`Run`]
/// are called between steps, once in each process, and every later step sees what they have changed.
/// With several replicas a second module is built, for [throwaway steps](Step::is_compiling).
pub trait LightningModule: Send + Sync + Sized + 'static {
    /// The hyperparameters: they are logged, checkpointed, and set from the command line.
    type Config: Serialize + DeserializeOwned;

    /// What the loaders give and the steps take.
    type Batch: Batch;

    /// Builds the model, taking every parameter from `vb`.
    fn new(config: &Self::Config, vb: VarBuilder) -> Result<Self>;

    /// Returns the mean loss of one micro batch.
    fn training_step(&self, batch: &Self::Batch, step: &mut Step) -> Result<Tensor>;

    /// The optimizer, with any schedule and groups: `Adam::new(config.lr).into()`.
    fn configure_optimizers(config: &Self::Config) -> Optimizers;

    /// The published weights to start from, unless the Trainer is given `weights`.
    fn pretrained(_config: &Self::Config) -> Result<Option<Weights>> {
        Ok(None)
    }

    /// How many updates in a row train on the same micro batches, and so on the same [rollouts](Step::rollout). With more than
    /// one, an epoch leaves out what does not fill its last update.
    fn updates_per_rollout(_config: &Self::Config) -> usize {
        1
    }

    /// What checkpoints and exports know the module by: the type's name, unless this keeps an older one.
    fn name() -> &'static str {
        let path = std::any::type_name::<Self>().split('<').next().unwrap_or_default();
        path.rsplit("::").next().unwrap_or(path)
    }

    /// A classifier's classes, by label. Exports record them, and CSV files of predictions use them.
    fn class_names(&self) -> &[String] {
        &[]
    }

    /// Adds to an export what it takes to use the weights. It is called before the run starts.
    fn on_export(&self, _export: &mut Export) -> Result<()> {
        Ok(())
    }

    /// Whether `training_step` may give [features](Step::features) for [`Self::global_loss`]. It is asked
    /// when a run starts.
    fn has_global_loss(&self) -> bool {
        false
    }

    /// The mean loss of an update's global batch, for samples that depend on each other, as in
    /// contrastive learning.
    ///
    /// Each of the `features` is that of all micro batches, replicas and processes, joined in the order of
    /// the data. The gradient is that of one large batch, but only one micro batch's activations are kept
    /// at a time: `training_step` runs twice, with the same random numbers and buffers. This runs once
    /// for an update, in f32, and may use parameters and log values.
    fn global_loss(&self, _features: &[Tensor], _step: &mut Step) -> Result<Tensor> {
        Err(Error::Config("the step gives features, but the module has no global_loss".into()))
    }

    /// Logs the metrics of one validation batch.
    fn validation_step(&self, _batch: &Self::Batch, _step: &mut Step) -> Result<()> {
        Err(missing("validation_step"))
    }

    /// Logs the metrics of one test batch.
    fn test_step(&self, _batch: &Self::Batch, _step: &mut Step) -> Result<()> {
        Err(missing("test_step"))
    }

    /// Returns one batch's predictions, with the samples along the first axis.
    fn predict_step(&self, _batch: &Self::Batch, _step: &mut Step) -> Result<Tensor> {
        Err(missing("predict_step"))
    }

    /// Between a micro batch's `training_step` and its backward pass, on its replica.
    fn on_before_backward(&self, _loss: &Tensor, _step: &mut Step) -> Result<()> {
        Ok(())
    }

    /// After a micro batch's backward pass, on its replica.
    fn on_after_backward(&self, _step: &mut Step) -> Result<()> {
        Ok(())
    }

    /// Adds to a checkpoint what the module needs to carry on, besides its parameters and buffers: a replay
    /// buffer, say. It is called once in each process.
    fn on_save_checkpoint(&self, _state: &mut Tensors) -> Result<()> {
        Ok(())
    }

    /// Takes that back, on the CPU, if there was any. A process that the saved run did not have gets the first one's.
    fn on_load_checkpoint(&self, _state: Tensors) -> Result<()> {
        Ok(())
    }

    /// A process with several GPUs has a module on each, and hooks run on the `first`. This is then called on the
    /// others, to copy the fields that a hook may have changed; parameters and buffers need no copying. Without it, two
    /// throwaway steps follow each hook, and a module whose hook turns out to have changed the step is refused.
    ///
    /// The default returns an error, by which the Trainer knows that there is none. So a wrapper copies its own fields
    /// before it calls that of a module inside it.
    fn follow(&self, _first: &Self) -> Result<()> {
        Err(Error::other(NoFollow))
    }

    for_all_hooks!(declare_hooks, &Self);
}

/// What [`LightningModule::follow`] returns unless it is implemented.
#[derive(Debug)]
struct NoFollow;

impl fmt::Display for NoFollow {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the module does not implement follow")
    }
}

impl std::error::Error for NoFollow {}

fn missing(method: &str) -> Error {
    Error::Config(format!("the module has no {method}; implement it, or leave out the data for it"))
}

impl Pretrained {
    /// The hyperparameters of `M`, if these weights were exported or saved from that module.
    pub fn hparams<M: LightningModule>(&self) -> Result<Option<M::Config>> {
        let Some(hparams) = self.hparams_of(M::name())? else { return Ok(None) };
        let misfit = |error| self.error(format!("its hyperparameters do not fit: {error}"));
        json::from_value(&hparams).map(Some).map_err(misfit)
    }
}

for_all_hooks!(define_call_hook, &impl LightningModule);

/// The object-safe twin of [`LightningModule`], so that the Trainer is compiled once.
pub(crate) trait AnyModule: Steps + Any {
    /// Returns whether the module implements that hook.
    fn hook(&self, hook: Hook, run: &mut Run) -> Result<bool>;

    /// Returns whether the module implements [`LightningModule::follow`].
    fn follow_first(&self, first: &dyn AnyModule) -> Result<bool>;

    fn save_state(&self, state: &mut Tensors) -> Result<()>;

    fn load_state(&self, state: Tensors) -> Result<()>;
}

impl<M: LightningModule> AnyModule for M {
    fn hook(&self, hook: Hook, run: &mut Run) -> Result<bool> {
        call_hook(self, hook, run)
    }

    fn follow_first(&self, first: &dyn AnyModule) -> Result<bool> {
        let first = (first as &dyn Any).downcast_ref().expect("all replicas are of one type");
        match self.follow(first) {
            Err(Error::Other(error)) if error.is::<NoFollow>() => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn save_state(&self, state: &mut Tensors) -> Result<()> {
        self.on_save_checkpoint(state)
    }

    fn load_state(&self, state: Tensors) -> Result<()> {
        self.on_load_checkpoint(state)
    }
}

impl<M: LightningModule> Steps for M {
    fn step(&self, stage: Stage, batch: &dyn Batch, step: &mut Step) -> Result<Option<Tensor>> {
        let batch: &dyn Any = match (batch as &dyn Any).downcast_ref::<Repeated>() {
            Some(Repeated(shared)) => &**shared,
            None => batch,
        };
        let batch =
            batch.downcast_ref().expect("the Trainer's signatures match batches to modules");
        match stage {
            Stage::Train => self.training_step(batch, step).map(Some),
            Stage::Validate => self.validation_step(batch, step).map(|()| None),
            Stage::Test => self.test_step(batch, step).map(|()| None),
            Stage::Predict => self.predict_step(batch, step).map(Some),
        }
    }

    fn has_global_loss(&self) -> bool {
        LightningModule::has_global_loss(self)
    }

    fn global_loss(&self, features: &[Tensor], step: &mut Step) -> Result<Tensor> {
        LightningModule::global_loss(self, features, step)
    }

    fn before_backward(&self, loss: &Tensor, step: &mut Step) -> Result<()> {
        self.on_before_backward(loss, step)
    }

    fn after_backward(&self, step: &mut Step) -> Result<()> {
        self.on_after_backward(step)
    }
}
