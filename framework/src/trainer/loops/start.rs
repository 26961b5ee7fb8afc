//! From a configuration to a running loop. All that can be refused is, before a folder is made.

use serde_json::{Map, Value, json};

use super::evaluate::{Evaluation, start_feeds};
use super::fit::{Fit, TrainingData, ValidationData};
use super::update::Caller;
use crate::checkpoint::{Archive, FrozenReference};
use crate::data::loader::Loader;
use crate::data::{Batch, DataLoader, DataModule};
use crate::model::Model;
use crate::module::LightningModule;
use crate::nn::ParamStore;
use crate::nn::context::Checks;
use crate::optim::Optimizers;
use crate::progress::Progress;
use crate::run::{Hook, LogPositions, Outline, Rates, Run, RunFolder};
use crate::step::Stage;
use crate::trainer::config::{Layout, Plan, Settings, TrainerBuilder, loaders};
use crate::trainer::persist::{
    Continuity, Description, PlannedOutputs, Saver, initial_model, origin_for_export,
    require_shared_disk,
};
use crate::trainer::report::predictions::Sink;
use crate::trainer::report::{Fitted, Report, say_what_is_evaluated, say_what_was_read};
use crate::trainer::session::signals::Signals;
use crate::trainer::session::{Learner, Replicas, Session, Target, compile};
use crate::{Error, Result, console, ensure_config, gradient_check};

pub fn fit<M: LightningModule>(
    config: &TrainerBuilder,
    layout: &Layout,
    hparams: &M::Config,
    data: &impl DataModule<Batch = M::Batch>,
) -> Result<Fitted<M>> {
    let settings = &config.trainer;
    let instances = &layout.instances;
    let signals = if settings.handle_signals { Signals::listen()? } else { Signals::default() };
    let optimizers = config.optimizers_for::<M>(hparams);

    // The data, and how long the run will take.
    instances.once_per_machine(|| data.prepare_data())?;
    let loader = data.train_dataloader()?;
    let mut train = loaders::for_training(
        settings,
        layout,
        loader.inner.clone(),
        M::updates_per_rollout(hparams),
    )?;
    let val = loaders::for_evaluation(settings, layout, Stage::Validate, || data.val_dataloader())?;
    let plan = Plan::new(settings, &train, layout.batching, !val.is_empty())?;

    // Whether it carries on from a checkpoint, and with which seed.
    let mut description =
        Description::new::<M>(config, layout, hparams, &optimizers, &train, &val)?;
    instances.require_same(|| common_ground(config, &description, &optimizers, &val))?;
    let mut resumed = description.checkpoint_to_resume(config, &plan, instances)?;
    let seed = description.settle_seed(layout, resumed.as_ref().map(|(saved, _)| saved))?;
    train.seed.get_or_insert(seed);
    train.share_among(instances, layout.batching.replicas())?;

    // The model and its replicas.
    let model = match &mut resumed {
        Some((saved, _)) => Model {
            origin: origin_for_export::<M>(config, hparams, saved),
            ..Model::for_resuming(hparams, saved, layout.new_store(seed)?, instances)?
        },
        None => initial_model::<M>(config, layout, hparams, seed)?,
    };
    instances.require_same(|| Ok(shapes(&model.store)))?;
    let outputs = PlannedOutputs::new(config, layout, &model, data, true)?;
    let replicas =
        Replicas::for_evaluation(settings, layout, &model, seed).replicate::<M>(hparams)?;
    let is_sharded = model.store.sharder().is_some();
    if settings.is_trial() && settings.check_gradients && is_sharded {
        console::info("The gradients are not checked, since that takes a whole model in f64.");
    } else if settings.is_trial() && settings.check_gradients {
        check_first_batch::<M>(hparams, &optimizers, loader.clone(), settings.check_forward)?;
    }

    if settings.is_talkative() {
        say_what_was_read(&train, &val, model.class_names());
    }

    // The strategy.
    let mut run =
        planned_run(config, layout, &plan, &model.store, &optimizers, &train, resumed.as_ref())?;
    run.stop_signal = signals.stop_flag();
    let largest_batch = || -> Result<Box<dyn Batch>> {
        match data.largest_batch()? {
            Some(batch) => Ok(Box::new(batch)),
            None => loader.inner.first_batch(),
        }
    };
    let target =
        Target { stage: Stage::Train, model: format!("{model:?}"), largest_batch: &largest_batch };
    let compiled = compile(config, &run, &replicas, target)?;
    let learner = Learner::new(settings, &run, &replicas, compiled.executor, train.batch_size)?;
    let train = TrainingData::start(&train, &run.progress, layout.batching.batches_per_call())?;

    // The run's folder.
    let is_generated = data.is_generated() || layout.options.training.synthetic_data;
    if is_generated && settings.enable_checkpointing {
        console::info("The data is generated, so no checkpoints are saved.");
    }
    let mut session = Session { signals, ..Session::new(config, run, replicas, !is_generated)? };
    let resolved = config.resolved(&model.hparams, Some(&optimizers), seed)?;
    description.recipe["weights classes"] = json!(model.class_names());
    if session.callbacks.saves() {
        let saved = resumed.as_ref().map(|(saved, _)| &saved.header);
        description.data.probe_early(&model.store, saved)?;
    }
    let frozen = frozen_reference(settings, &model)?;
    let mut saver = Saver::new(description, resolved, frozen, settings.instance_timeout.0);
    let has_files =
        settings.enable_checkpointing || settings.profiler || !settings.loggers.is_empty();
    if has_files && !settings.is_trial() && instances.is_first() {
        saver.open_folder(config, &mut session, resumed.as_ref())?;
    }
    if is_sharded {
        require_shared_disk(config, &session)?;
    }
    if let Some(dir) = session.run.log_dir() {
        data.save_beside_run(dir)?;
    }

    let caller = Caller::new(settings, layout.options.training.output_mode);
    let validation = ValidationData::new(val);
    let fit = Fit { settings, plan, session, learner, caller, saver, train, validation };
    let report = Report { compiled: compiled.plan, ..fit.run(resumed)? };
    outputs.write(&model.store, &report)?;
    Ok(Fitted { model, report })
}

/// What all ranks must agree on: everything but where their files are and how many threads they have.
fn common_ground(
    config: &TrainerBuilder,
    description: &Description,
    optimizers: &Optimizers,
    val: &[Loader],
) -> Result<Value> {
    let portable = config.clone().root_dir("").threads(1);
    let mut common = portable.whole(&description.identity["model"], Some(optimizers))?;
    common["data"] = description.portable_data();
    common["training data"] = description.identity["data"].clone();
    common["hashes of the training data"] = description.identity["content"].clone();
    common["validation samples"] = val.iter().map(Loader::samples).collect();
    Ok(common)
}

/// What checkpoints hold in place of the model's constants, unless they are to hold those.
fn frozen_reference<M>(settings: &Settings, model: &Model<M>) -> Result<Option<FrozenReference>> {
    if !settings.checkpoint_frozen_weights {
        return model.frozen.reference();
    }
    ensure_config!(
        !model.store.constants().is_empty(),
        "trainer.checkpoint_frozen_weights is set, but checkpoints hold all of this model anyway"
    );
    Ok(None)
}

fn shapes(store: &ParamStore) -> Value {
    let mut shapes = Map::new();
    for (name, tensor) in store.named_tensors() {
        shapes.insert(name, json!(format!("{:?}", tensor.dims())));
    }
    json!({ "the number of tensors": shapes.len(), "shape": shapes })
}

/// A run at its start or at the checkpoint that is `resumed`, with the rates of that update.
fn planned_run(
    config: &TrainerBuilder,
    layout: &Layout,
    plan: &Plan,
    store: &ParamStore,
    optimizers: &Optimizers,
    train: &Loader,
    resumed: Option<&(Archive, Continuity)>,
) -> Result<Run> {
    let outline = Outline {
        global_batch_size: train.batch_size * layout.batching.batches_per_update(),
        device_iterations: layout.batching.device_iterations(),
        steps_per_epoch: plan.steps_per_epoch,
        max_epochs: plan.max_epochs,
        has_validation: plan.has_validation(),
        has_given_weights: config.weights.is_some() || config.handover.is_some(),
        arithmetic: layout.arithmetic(),
    };
    let mut progress = match resumed {
        Some((checkpoint, _)) => checkpoint.header.progress.clone(),
        None => Progress::default(),
    };
    if resumed.is_some_and(|(_, continuity)| !continuity.is_same_validation) {
        progress.validated_at = Default::default();
        progress.closed_at = None;
    }
    progress.total_steps = progress.total_steps.or(plan.total_steps);
    progress.is_validation_due &= plan.has_validation();
    let rates = Rates::new(optimizers, &store.parameters(), outline.global_batch_size)?;
    let last_step = plan.last_step_from(&progress);
    rates.extend(&mut progress, plan.steps_per_epoch, last_step)?;
    let mut run = Run::training(store, &layout.instances, outline, rates, progress);
    run.schedule_rates()?;

    Ok(run)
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
    console::info(verdict.map_err(|error| match error {
        Error::Training(message) => Error::Training(format!(
            "{message}. If that is on purpose, set trainer.check_gradients to false"
        )),
        other => other,
    })?);
    Ok(())
}

/// This process's share of the loaders for `validate`, `test` or `predict`.
pub fn evaluation_loaders<D: DataModule>(
    config: &TrainerBuilder,
    layout: &Layout,
    stage: Stage,
    data: &D,
) -> Result<Vec<Loader>> {
    layout.instances.once_per_machine(|| data.prepare_data())?;
    let loaders = loaders::for_evaluation(&config.trainer, layout, stage, || match stage {
        Stage::Train | Stage::Validate => data.validate_dataloader(),
        Stage::Test => data.test_dataloader(),
        Stage::Predict => data.predict_dataloader(),
    })?;
    ensure_config!(
        !loaders.is_empty(),
        "there is no data for {}: no loader, or a limit of 0",
        stage.method()
    );
    Ok(loaders)
}

/// A whole run of `validate`, `test` or `predict`.
pub fn evaluate<M: LightningModule>(
    config: &TrainerBuilder,
    layout: &Layout,
    stage: Stage,
    model: &Model<M>,
    data: &impl DataModule,
    loaders: &[Loader],
    sink: Option<Sink>,
) -> Result<Report> {
    let settings = &config.trainer;
    let device = layout.device(0);
    let is_elsewhere = !model.store.device().same_device(&device);
    if is_elsewhere && settings.is_talkative() {
        console::info(
            "The model is on another device, so a copy is built from its hyperparameters as they are saved.",
        );
    }
    let moved = is_elsewhere.then(|| model.rebuilt_on(&device)).transpose()?;
    let model = moved.as_ref().unwrap_or(model);
    let seed = layout.draw_seed()?;
    if settings.is_talkative() {
        say_what_is_evaluated(stage, loaders, model.class_names());
    }
    let outputs = PlannedOutputs::new(config, layout, model, data, false)?;
    let run = Run::evaluating(&model.store, &layout.instances);
    let replicas = Replicas::for_evaluation(settings, layout, model, seed);
    let largest_batch = || loaders[0].first_batch();
    let target = Target { stage, model: format!("{model:?}"), largest_batch: &largest_batch };
    let mut compiled = compile(config, &run, &replicas, target)?;
    let mut feeds = start_feeds(loaders, seed)?;

    let mut session = Session::new(config, run, replicas, true)?;
    let has_files = settings.profiler || (stage != Stage::Predict && !settings.loggers.is_empty());
    if has_files && !settings.is_trial() && layout.instances.is_first() {
        let folder = RunFolder::create(&settings.root_dir)?;
        let resolved = config.resolved(&model.hparams, None, seed)?;
        session.open_logs(&settings.loggers, folder, &resolved, &LogPositions::new())?;
    }
    let result = session.fire(Hook::setup).and_then(|()| {
        Evaluation::new(&mut session, &mut *compiled.executor, stage).run(&mut feeds, sink)?;
        Ok(())
    });
    session.finish(result)?;
    let report = Report { compiled: compiled.plan, ..session.report(0) };
    outputs.write(&model.store, &report)?;
    Ok(report)
}
