//! From a configuration to a running `fit`. All that can be refused is, before a folder is made.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use super::compile::Target;
use serde_json::{Value, json};

use super::exchange::require_same;
use super::fit::Fit;
use super::folder::RunFolder;
use super::plan::{Plan, is_checkpoint};
use super::run::{Activity, Run};
use super::saving::{self, Saver};
use super::session::{Replicas, Session};
use super::signals::Signals;
use super::update::Learner;
use super::{Fitted, Report, Trainer, TrainerBuilder};
use crate::checkpoint::Checkpoint;
use crate::data::loader::{Feed, Loader};
use crate::data::{DataLoader, DataModule};
use crate::module::Stage;
use crate::nn::ParamStore;
use crate::nn::context::Checks;
use crate::optim::Optimizers;
use crate::optim::updater::Updater;
use crate::{LightningModule, Model, Result, console, ensure_config, gradient_check, json};

impl Trainer {
    pub(super) fn start_fit<M: LightningModule>(
        &self,
        hparams: &M::Config,
        data: &impl DataModule<Batch = M::Batch>,
    ) -> Result<Fitted<M>> {
        let (config, settings) = (&self.config, &self.config.trainer);
        let signals = if settings.handle_signals { Signals::listen()? } else { Signals::default() };
        let (batching, instances) = (config.batching()?, config.instances()?);
        let optimizers =
            config.optimizers.clone().unwrap_or_else(|| M::configure_optimizers(hparams));
        self.prepare(data)?;
        let loader = data.train_dataloader()?;
        let mut train = settings.train_loader(loader.inner.clone(), batching)?;
        if config.strategy.options().training.synthetic_data {
            train = train.synthetic()?;
        }
        let val_loaders = config.eval_loaders(Stage::Validate, || data.val_dataloader())?;
        let plan = Plan::new(settings, &train, batching, !val_loaders.is_empty())?;

        let mut description =
            config.describe((M::name(), &json::to_value(hparams)?), &optimizers, &train)?;
        require_same(&instances, || {
            self.common_ground(&description.identity, &optimizers, &val_loaders)
        })?;
        train.share_among(&instances, batching.replicas)?;
        let checkpoint = config.checkpoint_to_resume(&description)?;
        let saved_seed = checkpoint
            .as_ref()
            .and_then(|checkpoint| checkpoint.header.identity["trainer"]["seed"].as_u64());
        let seed = saved_seed.map_or_else(|| self.draw_seed(), Ok)?;
        description.identity["trainer"]["seed"] = seed.into();
        train.seed.get_or_insert(seed);

        let model = if checkpoint.is_some() {
            Model::build(hparams, config.new_store(seed)?)
        } else {
            self.initial_model::<M>(hparams, seed)
        }?;
        require_same(&instances, || {
            let shapes = model
                .store
                .named_tensors()
                .into_iter()
                .map(|(name, tensor)| (name, json!(format!("{:?}", tensor.dims()))));
            let shapes: serde_json::Map<_, _> = shapes.collect();
            Ok(json!({ "the number of tensors": shapes.len(), "shape": shapes }))
        })?;
        let export = self.plan_outputs(&model, true)?;
        let replicas = Replicas::build(config, &model, Some(hparams), seed)?;
        if settings.is_trial() && settings.check_gradients {
            check_first_batch::<M>(hparams, &optimizers, loader.clone(), settings.check_forward)?;
        }

        let mut run =
            training_run(config, &model.store, (&optimizers, &replicas), train.batch_size)?;
        run.follow(&plan, checkpoint.as_ref())?;
        let saver = Saver {
            is_same_run: checkpoint.as_ref().is_some_and(|saved| {
                json::differences(&saved.header.recipe, &description.recipe).is_none()
            }),
            config: self.resolved_config(&model.hparams, Some(&optimizers), seed)?,
            identity: description.identity,
            recipe: description.recipe,
            sequence: 0,
            newest: None,
        };
        let largest_batch = || {
            data.largest_batch()?
                .map_or_else(|| loader.inner.first_batch(), |batch| Ok(Box::new(batch)))
        };
        let target = Target {
            stage: Stage::Train,
            model: format!("{model:?}"),
            largest_batch: &largest_batch,
        };
        let mut session = Session { signals, ..Session::new(config, run, replicas, target)? };
        if settings.enable_checkpointing
            && (data.is_generated() || session.options.training.synthetic_data)
        {
            console::info("The data is generated, so no checkpoints are saved.");
            session.callbacks.retain(|callback| !is_checkpoint(&**callback));
        }
        let report =
            self.run_fit(session, (plan, saver), (train, val_loaders), checkpoint, &|dir| {
                data.save_beside_run(dir)
            })?;
        self.write_outputs(export, &model.store, (&report, true))?;
        Ok(Fitted { model, report })
    }

    /// What all ranks must agree on: everything but where their files are and how many threads they have.
    fn common_ground(
        &self,
        identity: &Value,
        optimizers: &Optimizers,
        val_loaders: &[Loader],
    ) -> Result<Value> {
        let mut common = self
            .config
            .clone()
            .root_dir("")
            .threads(1)
            .whole(&identity["model"], Some(optimizers))?;
        common["data"] = self.config.data_recipe();
        common["training data"] = identity["data"].clone();
        common["validation samples"] = val_loaders.iter().map(Loader::samples).collect();
        Ok(common)
    }

    fn run_fit(
        &self,
        mut session: Session,
        (plan, mut saver): (Plan, Saver),
        (train, val_loaders): (Loader, Vec<Loader>),
        checkpoint: Option<Checkpoint>,
        save_beside_run: &dyn Fn(&Path) -> Result<()>,
    ) -> Result<Report> {
        let (settings, batching) = (&self.config.trainer, session.batching);
        let train =
            Feed::start(&train, session.run.progress.data_position(), batching.batches_per_call())?;
        if !settings.is_trial()
            && session.run.instances.is_first()
            && (settings.enable_checkpointing || settings.profiler || !settings.loggers.is_empty())
        {
            self.open_folder(&mut session, &mut saver, checkpoint.as_ref())?;
            session.run.log_dir().map_or(Ok(()), save_beside_run)?;
        }
        let learner = Learner::new(
            settings,
            &session,
            train.loader().batch_size,
            session.options.training.output_mode,
        )?;
        let (first_sample, val, validated) = (session.run.samples(), Vec::new(), Instant::now());
        let mut fit =
            Fit { session, settings, plan, train, val_loaders, val, learner, saver, validated };
        let result = fit.run(checkpoint);
        fit.session.finish(result)?;
        Ok(Report {
            last_model_path: fit.saver.newest,
            ..Report::of(&fit.session.run, fit.session.run.samples() - first_sample)
        })
    }

    /// The same run goes on in its folder, with its logs cut back to the checkpoint.
    fn open_folder(
        &self,
        session: &mut Session,
        saver: &mut Saver,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<()> {
        let root = &self.config.trainer.root_dir;
        if let Some(Checkpoint { path, header, .. }) = checkpoint {
            if let Some(changes) = json::differences(&header.recipe, &saver.recipe) {
                console::info(format_args!("Branching into a new run, since {changes}"));
            } else if let Some(folder) = RunFolder::reopen(root, path, &header.run)? {
                let folders =
                    [self.config.checkpoint_folders(), vec![folder.dir.join("checkpoints")]]
                        .concat();
                saver.sequence =
                    saving::last_sequence(&folders, &folder.run.id).max(header.sequence);
                let positions = header
                    .training
                    .as_ref()
                    .map(|training| training.loggers.clone())
                    .unwrap_or_default();
                return session.open_logs(&self.config, (folder, &saver.config), &positions);
            }
        }
        session.open_logs(&self.config, (RunFolder::create(root)?, &saver.config), &BTreeMap::new())
    }
}

/// A run with its optimizers.
pub(super) fn training_run(
    config: &TrainerBuilder,
    store: &ParamStore,
    (optimizers, replicas): (&Optimizers, &Replicas),
    batch_size: usize,
) -> Result<Run> {
    let mut run = Run::new(Activity::Training, store);
    ensure_config!(!optimizers.0.is_empty(), "the module has no optimizer");
    ensure_config!(
        !run.parameters.is_empty(),
        "the module has no parameters; take them from the VarBuilder that `new` gets"
    );
    let shards =
        config.strategy.options().shard_state_from.map(|least| (replicas.modules.len(), least));
    let updater = |config| {
        Updater::new(
            config,
            &run.parameters,
            replicas.numerics.storage(replicas.instances.clone(), shards, replicas.seed),
        )
    };
    run.updaters = optimizers.0.iter().map(updater).collect::<Result<_>>()?;
    let batching = config.batching()?;
    (run.global_batch_size, run.device_iterations) =
        (batch_size * batching.batches_per_update(), batching.device_iterations);
    run.updaters.iter_mut().for_each(|updater| updater.scale_for(run.global_batch_size));
    let kept: Vec<_> = run.updaters.iter().flat_map(Updater::state_names).collect();
    for name in &config.trainer.half_state {
        ensure_config!(
            kept.contains(&name.as_str()),
            "trainer.half_state names {name:?}, but the optimizer keeps {kept:?}"
        );
    }
    Ok(run)
}

impl Run {
    fn follow(&mut self, plan: &Plan, checkpoint: Option<&Checkpoint>) -> Result<()> {
        self.progress =
            checkpoint.map(|checkpoint| checkpoint.header.progress.clone()).unwrap_or_default();
        self.progress.total_steps = self.progress.total_steps.or(plan.total_steps);
        self.progress.is_validation_due &= plan.validation.is_some();
        self.steps_per_epoch = plan.steps_per_epoch;
        self.max_epochs = (plan.max_epochs < usize::MAX).then_some(plan.max_epochs);
        self.has_validation = plan.validation.is_some();
        self.schedule_rates()
    }
}

fn check_first_batch<M: LightningModule>(
    hparams: &M::Config,
    optimizers: &Optimizers,
    loader: DataLoader<M::Batch>,
    checks_forward: bool,
) -> Result<()> {
    let Some(batch) = loader.workers(0).batches()?.epoch().next() else { return Ok(()) };
    let checks = if checks_forward { Checks::Values } else { Checks::None };
    let verdict = gradient_check::check::<M>(hparams, optimizers, batch?, checks);
    let verdict = verdict.map_err(|error| match error {
        crate::Error::Training(message) => crate::Error::Training(format!(
            "{message}. If that is on purpose, set trainer.check_gradients to false"
        )),
        other => other,
    })?;
    console::info(verdict);
    Ok(())
}
