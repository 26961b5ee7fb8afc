//! The Trainer and its settings.
//!
//! ```
//! use candle_lightning::Trainer;
//! use candle_lightning::trainer::Every;
//!
//! let trainer = Trainer::builder().max_epochs(3).val_check_interval(Every::Fraction(0.5)).build()?;
//! # Ok::<(), candle_lightning::Error>(())
//! ```

mod accelerator;
mod bar;
mod builder;
mod compile;
mod evaluate;
mod exchange;
mod fit;
mod folder;
mod guards;
mod logs;
mod lr_find;
mod numerics;
mod outputs;
mod plan;
mod predictions;
mod profiler;
mod progress;
mod rates;
mod report;
mod resume;
mod run;
mod saving;
mod session;
mod signals;
mod start;
mod update;
mod values;
mod weights;
mod wrapped;

use std::path::Path;

pub use accelerator::Accelerator;
pub(crate) use builder::Settings;
pub use builder::TrainerBuilder;
use candle_core::Tensor;
use evaluate::Sink;
pub use lr_find::{LrCurve, LrFind};
pub(crate) use progress::Progress;
pub use report::{Fitted, Report};
pub use run::Run;
use serde_json::{Map, Value};
use session::{Replicas, Session};
pub use values::{Count, Every, ExportFrom, Limit, NonFinite, Precision, Resume, Seed, Time};

pub use wrapped::Wrapped;

use crate::data::loader::Loader;
use crate::data::{DataLoader, DataModule};
use crate::hooks::Hook;
use crate::module::Stage;
use crate::nn::context;
use crate::nn::parallel::ThreadPool;
use crate::optim::Optimizers;
use crate::{Error, LightningModule, Model, Result, ensure_config, json};

/// Trains and evaluates modules. It holds only settings, so one can make any number of runs.
#[derive(Clone, Debug)]
pub struct Trainer {
    pub(crate) config: TrainerBuilder,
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
        self.launch(|| self.start_fit(hparams, data))
    }

    /// Runs `validation_step` on every validation sample.
    pub fn validate<M: LightningModule>(
        &self,
        model: &Model<M>,
        data: &impl DataModule<Batch = M::Batch>,
    ) -> Result<Report> {
        self.launch(|| {
            let loaders =
                self.eval_loaders(Stage::Validate, data, DataModule::validate_dataloader)?;
            self.evaluate(Stage::Validate, model, &loaders, &mut |_, _| Ok(()))
        })
    }

    /// Runs `test_step` on every test sample.
    pub fn test<M: LightningModule>(
        &self,
        model: &Model<M>,
        data: &impl DataModule<Batch = M::Batch>,
    ) -> Result<Report> {
        self.launch(|| {
            let loaders = self.eval_loaders(Stage::Test, data, DataModule::test_dataloader)?;
            self.evaluate(Stage::Test, model, &loaders, &mut |_, _| Ok(()))
        })
    }

    /// Returns what `predict_step` gives: for each loader, a tensor for each batch, in the order of
    /// the dataset.
    pub fn predict<M: LightningModule>(
        &self,
        model: &Model<M>,
        data: &impl DataModule<Batch = M::Batch>,
    ) -> Result<Vec<Vec<Tensor>>> {
        self.launch(|| {
            let loaders =
                self.eval_loaders(Stage::Predict, data, DataModule::predict_dataloader)?;
            let mut predictions = vec![Vec::new(); loaders.len()];
            self.evaluate(Stage::Predict, model, &loaders, &mut |loader, batch| {
                predictions[loader].push(batch);
                Ok(())
            })?;
            Ok(predictions)
        })
    }

    /// [`Self::predict`] into a `.csv` file, with a row for each sample, or a `.safetensors` file.
    pub fn predict_to_file<M: LightningModule>(
        &self,
        model: &Model<M>,
        data: &impl DataModule<Batch = M::Batch>,
        path: impl AsRef<Path>,
    ) -> Result<Report> {
        self.launch(|| {
            let loaders =
                self.eval_loaders(Stage::Predict, data, DataModule::predict_dataloader)?;
            let predict = |sink: Sink| self.evaluate(Stage::Predict, model, &loaders, sink);
            if self.config.instances()?.is_first() {
                let table = predictions::Table::new(
                    loaders.len(),
                    data.predict_column()?,
                    model.class_names(),
                );
                predictions::write(path.as_ref(), table, predict)
            } else {
                predict(&mut |_, _| Ok(()))
            }
        })
    }

    fn eval_loaders<D: DataModule>(
        &self,
        stage: Stage,
        data: &D,
        get: impl FnOnce(&D) -> Result<Vec<DataLoader<D::Batch>>>,
    ) -> Result<Vec<Loader>> {
        self.prepare(data)?;
        let loaders = self.config.eval_loaders(stage, || get(data))?;
        ensure_config!(
            !loaders.is_empty(),
            "there is no data for {}: no loader, or a limit of 0",
            stage.method()
        );
        Ok(loaders)
    }

    fn evaluate<M: LightningModule>(
        &self,
        stage: Stage,
        model: &Model<M>,
        loaders: &[Loader],
        sink: Sink,
    ) -> Result<Report> {
        let (settings, seed, export) =
            (&self.config.trainer, self.draw_seed()?, self.plan_outputs(model, false)?);
        let (run, replicas) = (
            Run::new(run::Activity::Evaluating, &model.store),
            Replicas::build(&self.config, model, None, seed)?,
        );
        let target = compile::Target {
            stage,
            model: format!("{model:?}"),
            largest_batch: &|| loaders[0].first_batch(),
        };
        let mut session = Session::new(&self.config, run, replicas, target)?;
        let mut feeds = evaluate::start_feeds(loaders, seed)?;
        let has_files =
            settings.profiler || (stage != Stage::Predict && !settings.loggers.is_empty());
        if has_files && !settings.is_trial() && session.replicas.instances.is_first() {
            let (folder, config) = (
                folder::RunFolder::create(&settings.root_dir)?,
                self.resolved_config(&model.hparams, None, seed)?,
            );
            session.open_logs(&self.config, (folder, &config), &Default::default())?;
        }
        let result =
            session.fire(Hook::setup).and_then(|()| session.evaluate(stage, &mut feeds, sink));
        let report =
            session.finish(result).map(|_| Report::of(&session.run, session.run.samples()))?;
        self.write_outputs(export, &model.store, (&report, false)).map(|()| report)
    }

    fn thread_pool(&self) -> Result<ThreadPool> {
        let cores = self.config.instances()?.cores()?;
        let threads = self.config.trainer.threads.unwrap_or(cores);
        ThreadPool::new(threads)
            .map_err(|error| Error::Config(format!("cannot start {threads} threads: {error}")))
    }

    /// Runs `job` on the Trainer's threads, in step with any other instances.
    fn launch<T>(&self, job: impl FnOnce() -> Result<T>) -> Result<T> {
        self.config.instances()?.together(|| self.on_threads(&self.thread_pool()?, job))
    }

    fn on_threads<T>(&self, pool: &ThreadPool, job: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_generic = self.config.chosen_accelerator()? == Accelerator::Generic;
        pool.enter(|| if is_generic { context::composed(job) } else { job() })
    }

    pub(crate) fn draw_seed(&self) -> Result<u64> {
        match self.config.chosen_seed() {
            Seed::Fixed(seed) => Ok(seed),
            // Small enough to type, and for tools that read numbers as floats.
            Seed::Random => {
                self.config.instances()?.from_first(|| Ok(rand::random::<u32>().into()))
            }
        }
    }

    /// The configuration that repeats a run from its start.
    fn resolved_config(
        &self,
        hparams: &Value,
        optimizers: Option<&Optimizers>,
        seed: u64,
    ) -> Result<Value> {
        let mut config = self.config.clone().seed(seed);
        config.resume = None;
        config.whole(hparams, optimizers)
    }

    fn prepare(&self, data: &impl DataModule) -> Result<()> {
        self.config.instances()?.once_per_machine(|| data.prepare_data())
    }
}

impl TrainerBuilder {
    /// All sections of a configuration. A single optimizer's keys stand at the top level.
    pub(crate) fn whole(&self, hparams: &Value, optimizers: Option<&Optimizers>) -> Result<Value> {
        let mut sections = Map::from_iter([("model".to_owned(), hparams.clone())]);
        sections.extend(self.data.clone().map(|data| ("data".to_owned(), data)));
        match optimizers.map(|optimizers| &optimizers.0[..]) {
            Some([only]) => sections.extend(json::from_value::<Map<_, _>>(&json::to_value(only)?)?),
            Some(several) => {
                sections.extend([("optimizers".to_owned(), json::to_value(&several)?)])
            }
            None => {}
        }
        sections.extend(json::from_value::<Map<_, _>>(&json::to_value(self)?)?);
        Ok(sections.into())
    }
}
