//! The Trainer and its settings.
//!
//! ```
//! use candle_lightning::Trainer;
//! use candle_lightning::trainer::Every;
//!
//! let trainer = Trainer::builder().max_epochs(3).val_check_interval(Every::Fraction(0.5)).build()?;
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod config;
mod loops;
mod persist;
mod report;
mod session;

use std::path::Path;

use candle_core::Tensor;
pub use config::TrainerBuilder;
pub(crate) use config::{Layout, Settings};
pub use loops::{BatchFit, BatchSearch, LrCurve, LrFind, Wrapped};
pub(crate) use persist::{
    configs_to_resume, find_checkpoint, hparams_to_evaluate, initial_model, origin_for_export,
};
use report::Table;
use report::predictions::{self, Sink};
pub use report::{Fitted, Report};

use crate::data::DataModule;
use crate::model::Model;
use crate::module::LightningModule;
use crate::step::Stage;
pub use crate::strategy::Accelerator;
pub use crate::values::{
    Count, Every, ExportAs, ExportDtype, ExportFrom, Limit, NonFinite, Precision, Resume, Seed,
    Time,
};
use crate::weights::Places;
use crate::{Result, console, ensure_config};

/// Trains and evaluates modules. It holds only settings, so one can make any number of runs.
#[derive(Clone, Debug)]
pub struct Trainer {
    pub(crate) config: TrainerBuilder,
}

impl TrainerBuilder {
    /// Checks the settings.
    pub fn build(self) -> Result<Trainer> {
        let config = config::settle(self)?;
        if config.trainer.handle_signals {
            session::signals::accept_save_requests()?;
        }
        Ok(Trainer { config })
    }
}

impl Trainer {
    /// Starts from Lightning's defaults.
    pub fn builder() -> TrainerBuilder {
        TrainerBuilder::default()
    }

    /// Builds the module from `hparams`, trains it and validates it.
    pub fn fit<M: LightningModule>(
        &self,
        hparams: &M::Config,
        data: &impl DataModule<Batch = M::Batch>,
    ) -> Result<Fitted<M>> {
        self.launch(|layout| loops::fit(&self.config, layout, hparams, data))
    }

    /// [`Self::fit`] from the weights and buffers of an `earlier` model, which stays as it is: the next stage
    /// of a training, with new optimizers and its own run. That may have been another module, whose names are
    /// then matched by [`fresh_layers`](TrainerBuilder::fresh_layers) and the other rules for `weights`.
    pub fn fit_from<M: LightningModule>(
        &self,
        earlier: &Model<impl LightningModule>,
        hparams: &M::Config,
        data: &impl DataModule<Batch = M::Batch>,
    ) -> Result<Fitted<M>> {
        ensure_config!(
            self.config.weights.is_none(),
            "fit_from starts from the model that it is given, so leave out `weights`"
        );
        let handover = Some(earlier.hand_over::<M>()?);
        let trainer = Self { config: TrainerBuilder { handover, ..self.config.clone() } };
        earlier.resources.provide(|| trainer.fit(hparams, data))
    }

    /// Runs `validation_step` on every validation sample.
    pub fn validate<M: LightningModule>(
        &self,
        model: &Model<M>,
        data: &impl DataModule<Batch = M::Batch>,
    ) -> Result<Report> {
        self.evaluate(Stage::Validate, model, data)
    }

    /// Runs `test_step` on every test sample.
    pub fn test<M: LightningModule>(
        &self,
        model: &Model<M>,
        data: &impl DataModule<Batch = M::Batch>,
    ) -> Result<Report> {
        self.evaluate(Stage::Test, model, data)
    }

    /// Returns what `predict_step` gives: for each loader, a tensor for each batch, in the order of
    /// the dataset.
    pub fn predict<M: LightningModule>(
        &self,
        model: &Model<M>,
        data: &impl DataModule<Batch = M::Batch>,
    ) -> Result<Vec<Vec<Tensor>>> {
        self.launch(|layout| {
            let loaders = loops::evaluation_loaders(&self.config, layout, Stage::Predict, data)?;
            let mut predictions = vec![Vec::new(); loaders.len()];
            let keep: Sink = &mut |loader, batch| {
                predictions[loader].push(batch);
                Ok(())
            };
            loops::evaluate(
                &self.config,
                layout,
                Stage::Predict,
                model,
                data,
                &loaders,
                Some(keep),
            )?;
            Ok(predictions)
        })
    }

    /// [`Self::predict`] into a `.csv` or `.jsonl` file, with a row for each sample, or a `.safetensors` file.
    /// It replaces only earlier predictions.
    pub fn predict_to_file<M: LightningModule>(
        &self,
        model: &Model<M>,
        data: &impl DataModule<Batch = M::Batch>,
        path: impl AsRef<Path>,
    ) -> Result<Report> {
        let path = path.as_ref();
        let config = &TrainerBuilder { predictions: Some(path.into()), ..self.config.clone() };
        self.launch(|layout| {
            let loaders = loops::evaluation_loaders(config, layout, Stage::Predict, data)?;
            let predict = |sink: Option<Sink>| {
                loops::evaluate(config, layout, Stage::Predict, model, data, &loaders, sink)
            };
            if !layout.instances.is_first() {
                return predict(None);
            }
            if config.trainer.is_trial() {
                console::info(format_args!("A trial leaves {path:?} as it is."));
                return predict(Some(&mut |_, _| Ok(())));
            }
            let completions = |batch: &Tensor| data.completions(batch);
            let mut table = Table::new(
                loaders.len(),
                data.predict_column()?,
                model.class_names(),
                &completions,
            );
            let report = predictions::write(path, &mut table, |sink| predict(Some(sink)))?;
            Ok(Report { completion: table.into_only_text(), ..report })
        })
    }

    /// Trains a model of its own at a growing rate and records the loss, in a run of its own.
    pub fn lr_find<M: LightningModule>(
        &self,
        hparams: &M::Config,
        data: &impl DataModule<Batch = M::Batch>,
        search: LrFind,
    ) -> Result<LrCurve> {
        let fit = |config| Ok(Self { config }.fit::<M>(hparams, data)?.report);
        search.run(&self.config, self.config.optimizers_for::<M>(hparams), fit)
    }

    /// Finds the largest micro batch that fits in memory, and the accumulation that makes it the search's
    /// global batch. `data_for` gives the data with micro batches of a size.
    ///
    /// Each size is tried for two updates, on a model of its own and without callbacks or files. On the CPU,
    /// sizes are first held against an estimate.
    pub fn scale_batch_size<M: LightningModule, D: DataModule<Batch = M::Batch>>(
        &self,
        hparams: &M::Config,
        data_for: impl Fn(usize) -> Result<D>,
        search: BatchSearch,
    ) -> Result<BatchFit> {
        self.launch(|layout| search.run::<M, D>(&self.config, layout, hparams, &data_for))
    }

    fn evaluate<M: LightningModule>(
        &self,
        stage: Stage,
        model: &Model<M>,
        data: &impl DataModule<Batch = M::Batch>,
    ) -> Result<Report> {
        self.launch(|layout| {
            let loaders = loops::evaluation_loaders(&self.config, layout, stage, data)?;
            loops::evaluate(&self.config, layout, stage, model, data, &loaders, None)
        })
    }

    /// Runs `job` on the Trainer's threads, in step with any other processes.
    fn launch<T>(&self, job: impl FnOnce(&Layout) -> Result<T>) -> Result<T> {
        let layout = Layout::resolve(&self.config)?;
        let places = Places::default().and(self.config.weights.as_ref());
        let job = || self.config.resources.provide(|| places.provide(|| job(&layout)));
        layout.instances.together(|| layout.enter(&layout.new_thread_pool()?, job))
    }
}
