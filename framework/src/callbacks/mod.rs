//! Code that runs at fixed points of a run.
//!
//! ```
//! use candle_lightning::{Callback, Result, Run, typetag};
//!
//! #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
//! struct GoodEnough {
//!     accuracy: f64,
//! }
//!
//! #[typetag::serde(name = "good_enough")]
//! impl Callback for GoodEnough {
//!     fn on_validation_end(&mut self, run: &mut Run) -> Result<()> {
//!         if run.metrics().get("val_acc") >= Some(self.accuracy) {
//!             run.request_stop();
//!         }
//!         Ok(())
//!     }
//! }
//! ```

mod averaging;
mod checkpoint;
mod early_stopping;
mod monitors;
mod step_log;
mod summary;
mod throughput;
mod unfreezing;

use std::any::Any;
use std::fmt::Debug;

pub use averaging::{Ema, Swa};
pub use checkpoint::ModelCheckpoint;
pub(crate) use checkpoint::{Best, best_checkpoint, save_before_exit};
use dyn_clone::DynClone;
pub use early_stopping::EarlyStopping;
pub use monitors::{GradientNorms, LearningRateMonitor, Timer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
pub use step_log::StepLog;
pub use summary::ModelSummary;
pub use throughput::Throughput;
pub use unfreezing::GradualUnfreezing;

use crate::run::{declare_hooks, define_call_hook, for_all_hooks};
use crate::tensors::Tensors;
use crate::{Result, json};

/// Hooks into a run. They are called on the Trainer's own thread, once however many replicas there
/// are, and before the module's hooks of the same name.
///
/// Each run works on a clone. What serde sees of it is its configuration: mark fields that change
/// `#[serde(skip)]`, and keep them in checkpoints with the two hooks for that.
#[typetag::serde(tag = "type")]
pub trait Callback: Any + Debug + DynClone + Send + Sync {
    /// Whether it judges the run by its metrics. If so it is called after the module, which may
    /// still log some, and `fast_dev_run` leaves it out.
    fn is_monitor(&self) -> bool {
        false
    }

    /// Whether its hooks may change the model's weights. Where each replica has its own copy of them,
    /// saying no spares copying them after every hook that it implements.
    fn changes_weights(&self) -> bool {
        true
    }

    /// Adds to a checkpoint what it needs to carry on.
    fn on_save_checkpoint(&self, _state: &mut CallbackState) -> Result<()> {
        Ok(())
    }

    /// Takes that back, before the weights are restored. It is not called if the checkpoint was
    /// saved without this callback.
    fn on_load_checkpoint(&mut self, _state: &mut CallbackState) -> Result<()> {
        Ok(())
    }

    for_all_hooks!(declare_hooks, &mut Self);
}

dyn_clone::clone_trait_object!(Callback);

for_all_hooks!(define_call_hook, &mut dyn Callback);

/// Those of the `callbacks` that are a `C`.
pub(crate) fn of_type<C: Callback>(callbacks: &[Box<dyn Callback>]) -> impl Iterator<Item = &C> {
    callbacks.iter().filter_map(|callback| (&**callback as &dyn Any).downcast_ref())
}

/// Whether its state has the names of the model's tensors, and is sharded as those are.
pub(crate) fn is_average(callback: &dyn Callback) -> bool {
    let callback = callback as &dyn Any;
    callback.is::<Ema>() || callback.is::<Swa>()
}

pub(crate) fn is_checkpoint(callback: &dyn Callback) -> bool {
    (callback as &dyn Any).is::<ModelCheckpoint>()
}

/// A callback's part of a checkpoint.
#[derive(Debug)]
#[non_exhaustive]
pub struct CallbackState<'a> {
    pub(crate) value: Value,
    /// Its own tensors.
    pub tensors: Tensors,
    /// The weights being saved or restored. Of a sharded one it has this process's pieces, which are vectors with names like
    /// `fc.weight@256[32, 16]`. A whole tensor under the plain name replaces those.
    pub weights: &'a mut Tensors,
}

impl CallbackState<'_> {
    /// Stores plain data, as JSON.
    pub fn set(&mut self, value: &impl Serialize) -> Result<()> {
        json::to_value(value).map(|value| self.value = value)
    }

    /// What was stored.
    pub fn get<T: DeserializeOwned>(&self) -> Result<T> {
        json::from_value(&self.value)
    }
}
