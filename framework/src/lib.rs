//! A Lightning-style training framework for Candle.
//!
//! Implement [`LightningModule`] once. A [`Trainer`] runs it under any
//! [strategy], and logs, validates, checkpoints and resumes it.
//!
//! ```
//! use candle_lightning::prelude::*;
//!
//! struct Line(nn::Linear);
//!
//! impl LightningModule for Line {
//!     type Config = ();
//!     type Batch = (Tensor, Tensor);
//!
//!     fn new(_: &(), vb: VarBuilder) -> Result<Self> {
//!         Ok(Self(nn::linear(1, 1, vb)?))
//!     }
//!
//!     fn training_step(&self, (x, y): &Self::Batch, step: &mut Step) -> Result<Tensor> {
//!         let loss = nn::loss::mse(&self.0.forward(x)?, y)?;
//!         step.log("train_loss", &loss)?;
//!         Ok(loss)
//!     }
//!
//!     fn configure_optimizers(_: &()) -> Optimizers {
//!         Sgd::new(0.5).into()
//!     }
//! }
//!
//! # let dir = tempfile::tempdir().unwrap();
//! let points: InMemory<_> = (0..64).map(|i| i as f32 / 64.).map(|x| ([x], [3. * x + 1.])).collect();
//! let trainer = Trainer::builder().max_epochs(30).root_dir(dir.path()).build()?;
//! let fitted = trainer.fit::<Line>(&(), &DataLoader::new(points, 8).shuffle(true))?;
//! assert!(fitted.report.metrics["train_loss"] < 1e-6);
//! # Ok::<(), candle_lightning::Error>(())
//! ```

pub mod callbacks;
pub mod checkpoint;
pub mod cli;
pub mod console;
pub mod data;
mod distributed;
mod error;
mod exit;
pub mod files;
mod gradient_check;
#[cfg(feature = "hub")]
mod http;
mod json;
pub mod loggers;
pub mod metrics;
mod model;
mod module;
pub mod optim;
mod progress;
mod resources;
mod rollouts;
mod run;
mod settings;
mod step;
pub mod strategy;
mod tensors;
pub mod trainer;
mod values;
pub mod weights;

pub use callbacks::Callback;
pub use candle_core as candle;
pub use candle_lightning_nn as nn;
pub use error::{Error, Result, check_count};
pub use exit::exit_code;
pub use gradient_check::check_gradients;
pub use model::{LoadReport, Model};
pub use module::LightningModule;
pub use resources::{Resources, resource};
pub use run::{GradientShare, Run};
pub use step::{Loggable, Logged, Step};
pub use strategy::SingleDevice;
pub use tensors::Tensors;
pub use trainer::{BatchSearch, Fitted, Trainer, TrainerBuilder};
pub use typetag;

/// What this crate's macros expand to. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use inventory;

    pub use crate::settings::Setting;
}

/// What most programs need: `use candle_lightning::prelude::*;`.
pub mod prelude {
    pub use candle_core::{DType, Device, IndexOp, Module, ModuleT, Tensor};

    pub use crate::data::{DataLoader, DataModule, Dataset, InMemory};
    pub use crate::nn::VarBuilder;
    pub use crate::optim::{
        Adagrad, Adam, AdamW, OptimizerConfig, Optimizers, ParamGroup, Sgd, SparseAdam,
    };
    pub use crate::{
        Error, LightningModule, Model, Result, Run, SingleDevice, Step, Trainer, metrics, nn,
    };
}
