//! A user's program: a module and its data, with a callback, optimizers, a schedule and a logger.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use candle_lightning::callbacks::{CallbackState, ModelCheckpoint};
use candle_lightning::checkpoint::Checkpoint;
use candle_lightning::loggers::{LogRow, LogWriter, Logger, Media, RunInfo};
use candle_lightning::metrics::{Goal, Reduce};
use candle_lightning::optim::{ClipAlgorithm, Optimizer, Schedule, Shard, Timeline, UpdateStep};
use candle_lightning::prelude::*;
use candle_lightning::trainer::{Accelerator, Limit, Report, Resume, Wrapped};
use candle_lightning::{Callback, Fitted, TrainerBuilder, ensure_config, settings, typetag};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    INITIAL_BIAS, INITIAL_WEIGHT, LR, MOMENTUM, POINTS, Reference, assert_close, updates_of, x_of,
    y_of,
};

pub type Pair = (Tensor, Tensor);

#[derive(Serialize, Deserialize)]
pub struct LineConfig {
    lr: f64,
    /// The step at which `training_step` returns an error.
    fails_at: Option<usize>,
}

pub const CONFIG: LineConfig = LineConfig { lr: LR, fails_at: None };

#[derive(Debug)]
pub struct Line {
    layer: nn::Block<nn::Linear>,
    fails_at: Option<usize>,
    hooks: Mutex<Vec<String>>,
}

impl Line {
    /// The weight and the bias.
    pub fn parameters(&self) -> Vec<f64> {
        [values(self.layer.weight()), values(self.layer.bias().unwrap())].concat()
    }

    fn loss(&self, (x, y): &Pair) -> Result<Tensor> {
        Ok(nn::loss::mse(&self.layer.forward(x)?, y)?)
    }

    fn note(&self, hook: String) -> Result<()> {
        self.hooks.lock().unwrap().push(hook);
        Ok(())
    }
}

impl LightningModule for Line {
    type Config = LineConfig;
    type Batch = Pair;

    fn new(config: &LineConfig, vb: VarBuilder) -> Result<Self> {
        let vb = vb.pp("line");
        let weight = vb.get_with_hints((1, 1), "weight", nn::Init::Const(INITIAL_WEIGHT))?;
        let bias = vb.get_with_hints(1, "bias", nn::Init::Const(INITIAL_BIAS))?;
        let layer = nn::Block::new("line", nn::Linear::new(weight, Some(bias)));
        Ok(Self { layer, fails_at: config.fails_at, hooks: Mutex::default() })
    }

    fn training_step(&self, batch: &Pair, step: &mut Step) -> Result<Tensor> {
        if self.fails_at == Some(step.global_step()) {
            return Err(Error::Data("a bad point".into()));
        }
        let loss = self.loss(batch)?;
        step.log("train_loss", &loss)?.prog_bar(true);
        step.log("points", batch.0.dim(0)?)?.reduce(Reduce::Sum).on_step(false).on_epoch(true);
        step.output("x", &batch.0);
        Ok(loss)
    }

    fn validation_step(&self, batch: &Pair, step: &mut Step) -> Result<()> {
        step.log("val_loss", self.loss(batch)?)?;
        Ok(())
    }

    fn test_step(&self, batch: &Pair, step: &mut Step) -> Result<()> {
        step.log("test_loss", self.loss(batch)?)?;
        Ok(())
    }

    fn predict_step(&self, (x, _): &Pair, _: &mut Step) -> Result<Tensor> {
        Ok(self.layer.forward(x)?)
    }

    fn configure_optimizers(config: &LineConfig) -> Optimizers {
        Sgd::new(config.lr).momentum(MOMENTUM).into()
    }

    fn on_train_batch_start(&self, run: &mut Run) -> Result<()> {
        self.note(format!("start of update {}", run.global_step()))
    }

    fn on_before_backward(&self, _: &Tensor, step: &mut Step) -> Result<()> {
        self.note(format!("before batch {} of epoch {}", step.batch_idx(), step.current_epoch()))
    }

    fn on_after_backward(&self, step: &mut Step) -> Result<()> {
        self.note(format!("after it on replica {}", step.replica()))
    }

    fn on_train_epoch_end(&self, run: &mut Run) -> Result<()> {
        run.log("weight", self.parameters()[0])?;
        self.note(format!("end of epoch {}", run.current_epoch()))
    }
}

struct Points;

impl Dataset for Points {
    type Item = ([f32; 1], [f32; 1]);

    fn len(&self) -> usize {
        POINTS
    }

    fn get(&self, index: usize, _: &mut nn::Rng) -> Result<Self::Item> {
        Ok(([x_of(index) as f32], [y_of(index) as f32]))
    }
}

pub struct LineData {
    pub batch_size: usize,
}

impl DataModule for LineData {
    type Batch = Pair;

    fn train_dataloader(&self) -> Result<DataLoader<Pair>> {
        Ok(DataLoader::new(Points, self.batch_size))
    }

    /// Its last batch is short, which a mean over the batches must allow for.
    fn val_dataloader(&self) -> Result<Vec<DataLoader<Pair>>> {
        Ok(vec![DataLoader::new(Points, 6).workers(0)])
    }

    fn test_dataloader(&self) -> Result<Vec<DataLoader<Pair>>> {
        self.val_dataloader()
    }

    fn predict_dataloader(&self) -> Result<Vec<DataLoader<Pair>>> {
        self.val_dataloader()
    }
}

/// SGD with momentum.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct HeavyBall {
    lr: f64,
    momentum: f64,
    weight_decay: f64,
}

const HEAVY_BALL: HeavyBall = HeavyBall { lr: LR, momentum: MOMENTUM, weight_decay: 0. };

#[typetag::serde(name = "released_heavy_ball")]
impl Optimizer for HeavyBall {
    fn base_lr(&self) -> f64 {
        self.lr
    }

    fn base_weight_decay(&self) -> f64 {
        self.weight_decay
    }

    fn validate(&self) -> Result<()> {
        ensure_config!(self.momentum < 1., "a momentum of {} never slows", self.momentum);
        Ok(())
    }

    fn state_names(&self) -> Vec<&'static str> {
        vec!["velocity"]
    }

    fn update(&self, step: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
        for index in 0..shard.weights.len() {
            let gradient = shard.gradient[index] + step.weight_decay as f32 * shard.weights[index];
            let velocity = self.momentum as f32 * shard.state[0][index] + gradient;
            shard.state[0][index] = velocity;
            shard.weights[index] -= step.lr as f32 * velocity;
        }
        None
    }

    fn momentum_mut(&mut self) -> Option<&mut f64> {
        Some(&mut self.momentum)
    }
}

/// Moves each parameter by `lr / n` in its nth update. The gradient's norm takes a second pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Normalized {
    lr: f64,
}

#[typetag::serde(name = "released_normalized")]
impl Optimizer for Normalized {
    fn base_lr(&self) -> f64 {
        self.lr
    }

    fn update(&self, _: &UpdateStep, shard: &mut Shard) -> Option<[f64; 2]> {
        Some([shard.gradient.iter().map(|&value| f64::from(value).powi(2)).sum(), 0.])
    }

    fn finish(&self, step: &UpdateStep, totals: [f64; 2], shard: &mut Shard) {
        let scale = step.lr / step.count as f64 / totals[0].sqrt();
        for (weight, gradient) in shard.weights.iter_mut().zip(shard.gradient.iter()) {
            *weight -= scale as f32 * gradient;
        }
    }
}

settings! {
    /// Rises over a warm-up, and halves whenever it is shown the validation loss.
    struct Halving {
        /// The updates until the factor is 1.
        warmup_steps: usize = 1,
        ;
        observations: i32,
    }
}

#[typetag::serde(name = "released_halving")]
impl Schedule for Halving {
    fn factor(&self, now: &Timeline) -> Result<f64> {
        let warmup = ((now.step + 1) as f64 / self.warmup_steps as f64).min(1.);
        Ok(warmup * 0.5f64.powi(self.observations))
    }

    fn watches(&self) -> Option<&str> {
        Some("val_loss")
    }

    fn observe(&mut self, _: f64) {
        self.observations += 1;
    }

    fn state(&self) -> Result<Value> {
        Ok(json!(self.observations))
    }

    fn load_state(&mut self, state: &Value) -> Result<()> {
        self.observations = serde_json::from_value(state.clone()).map_err(Error::other)?;
        Ok(())
    }
}

/// Keeps its log in memory, where all its clones see it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct MemoryLogger {
    #[serde(skip)]
    log: Arc<Mutex<Log>>,
}

#[derive(Debug, Default)]
struct Log {
    entries: Vec<Entry>,
    media: Vec<String>,
    /// The global step at which each run opened the log.
    opened_at: Vec<usize>,
    exit_codes: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq)]
struct Entry {
    name: String,
    step: usize,
    epoch: usize,
    value: f64,
}

impl MemoryLogger {
    fn entries(&self, name: &str) -> Vec<Entry> {
        let log = self.log.lock().unwrap();
        log.entries.iter().filter(|entry| entry.name == name).cloned().collect()
    }

    fn values(&self, name: &str) -> Vec<f64> {
        self.entries(name).iter().map(|entry| entry.value).collect()
    }
}

#[typetag::serde(name = "released_memory")]
impl Logger for MemoryLogger {
    fn open(&self, run: &RunInfo) -> Result<Box<dyn LogWriter>> {
        assert!(run.dir.is_dir() && !run.id.is_empty());
        assert_eq!(run.config["model"]["lr"], LR);
        let mut log = self.log.lock().unwrap();
        log.entries.truncate(run.resumed.and_then(Value::as_u64).unwrap_or(0) as usize);
        log.opened_at.push(run.global_step);
        Ok(Box::new(self.clone()))
    }
}

impl LogWriter for MemoryLogger {
    fn log_metrics(&mut self, row: &LogRow) -> Result<()> {
        for (name, value) in row.metrics {
            let entry =
                Entry { name: name.clone(), step: row.step, epoch: row.epoch, value: *value };
            self.log.lock().unwrap().entries.push(entry);
        }
        Ok(())
    }

    fn log_media(&mut self, name: &str, step: usize, media: &Media) -> Result<()> {
        let content = match media {
            Media::Text(text) => text.clone(),
            Media::Histogram(histogram) => format!("from {} to {}", histogram.min, histogram.max),
            _ => "a picture".into(),
        };
        self.log.lock().unwrap().media.push(format!("{name} at {step}: {content}"));
        Ok(())
    }

    fn flush(&mut self) -> Result<Value> {
        Ok(json!(self.log.lock().unwrap().entries.len()))
    }

    fn close(&mut self, exit_code: u8) -> Result<()> {
        self.log.lock().unwrap().exit_codes.push(exit_code);
        Ok(())
    }
}

/// Notes the name of every hook.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Recorder {
    #[serde(skip)]
    hooks: Arc<Mutex<Vec<&'static str>>>,
}

impl Recorder {
    fn take(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.hooks.lock().unwrap())
    }
}

macro_rules! record {
    ($($hook:ident)*) => {
        #[typetag::serde(name = "released_recorder")]
        impl Callback for Recorder {
            $(fn $hook(&mut self, _: &mut Run) -> Result<()> {
                self.hooks.lock().unwrap().push(stringify!($hook));
                Ok(())
            })*
        }
    };
}

record! {
    setup teardown on_fit_start on_fit_end on_sanity_check_start on_sanity_check_end on_signal
    on_exception on_train_start on_train_end on_train_epoch_start on_train_epoch_end
    on_train_batch_start on_train_batch_end on_before_optimizer_step on_after_optimizer_step
    on_validation_start on_validation_end on_validation_epoch_start on_validation_epoch_end
    on_validation_batch_start on_validation_batch_end on_test_start on_test_end on_test_epoch_start
    on_test_epoch_end on_test_batch_start on_test_batch_end on_predict_start on_predict_end
    on_predict_epoch_start on_predict_epoch_end on_predict_batch_start on_predict_batch_end
}

/// Halves every gradient, changes one update's rate, saves after another, and stops the run.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Meddler {
    checkpoint: PathBuf,
}

#[typetag::serde(name = "released_meddler")]
impl Callback for Meddler {
    fn on_train_start(&mut self, run: &mut Run) -> Result<()> {
        assert!(run.is_fitting() && !run.is_sanity_checking() && !run.is_closing());
        assert_eq!(run.total_steps(), Some(12));
        assert_eq!(run.total_epochs(), Some(3));
        assert_eq!(run.global_batch_size(), 4);
        assert_eq!(run.device_iterations(), 1);
        assert_eq!(run.instances().count(), 1);
        assert!(run.instances().is_first() && run.log_dir().unwrap().is_dir());
        assert_eq!(run.monitored("val_loss")?, None);
        let parameters = run.store().parameters();
        let names: Vec<_> = parameters.iter().map(nn::Parameter::name).collect();
        assert_eq!(names, ["line.weight", "line.bias"]);
        Ok(())
    }

    fn on_train_batch_start(&mut self, run: &mut Run) -> Result<()> {
        if run.global_step() == 1 {
            run.blend_lr(3. * LR, 0.5);
        }
        Ok(())
    }

    fn on_before_optimizer_step(&mut self, run: &mut Run) -> Result<()> {
        assert_eq!(run.optimizer_idx(), 0);
        let mut bias_gradient = f32::NAN;
        for (name, gradient) in run.gradients() {
            if name == "line.bias" {
                bias_gradient = gradient[0];
            }
            gradient[0] *= 0.5;
        }
        run.log("bias_gradient", bias_gradient.into())
    }

    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        let step = run.global_step();
        assert_eq!(run.samples(), 4 * step);
        assert_eq!(run.current_epoch(), (step - 1) / 4);
        assert_eq!(run.is_at_epoch_end(), step == 4);
        assert!(run.is_logging_step() && !run.was_skipped() && run.outputs().is_none());
        assert_eq!(run.gradients().count(), 0);
        assert_close(&[run.loss().unwrap()], &[run.metrics().get("train_loss").unwrap()]);
        assert!(run.training_time() <= run.elapsed());

        let rates: Vec<(String, f64)> = run.learning_rates();
        assert_eq!(rates[0].0, "sgd");
        run.log("rate", rates[0].1)?;
        match step {
            3 => run.save_checkpoint(&self.checkpoint),
            5 => run.request_stop(),
            _ => {}
        }
        Ok(())
    }

    fn on_train_end(&mut self, run: &mut Run) -> Result<()> {
        assert!(run.is_closing());
        assert_eq!(run.monitored("val_loss")?.unwrap().1, run.global_step());
        run.log_text("note", "done")?;
        run.log_histogram("spread", &Tensor::new(&[1f32, 2., 4.], &Device::Cpu)?)?;
        run.log_image("blank", &Tensor::zeros((1, 2, 2), DType::F32, &Device::Cpu)?)
    }
}

/// Keeps a number and a tensor in checkpoints, and stops the run at once if it is told a step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct LossSum {
    stop_at: Option<usize>,
    #[serde(skip)]
    updates: usize,
    #[serde(skip)]
    sum: f32,
}

#[typetag::serde(name = "released_loss_sum")]
impl Callback for LossSum {
    fn is_monitor(&self) -> bool {
        true
    }

    fn on_train_batch_end(&mut self, run: &mut Run) -> Result<()> {
        self.updates += 1;
        self.sum += run.loss().unwrap() as f32;
        if self.stop_at == Some(run.global_step()) {
            run.stop();
        }
        run.log("mean_loss", f64::from(self.sum) / self.updates as f64)
    }

    fn on_save_checkpoint(&self, state: &mut CallbackState) -> Result<()> {
        assert!(state.weights.contains_key("line.weight"));
        state.tensors.insert("sum".into(), Tensor::new(&[self.sum], &Device::Cpu)?);
        state.set(&self.updates)
    }

    fn on_load_checkpoint(&mut self, state: &mut CallbackState) -> Result<()> {
        self.sum = state.tensors["sum"].to_vec1::<f32>()?[0];
        self.updates = state.get()?;
        Ok(())
    }
}

pub fn values(tensor: &Tensor) -> Vec<f64> {
    let values = tensor.flatten_all().unwrap().to_vec1::<f32>().unwrap();
    values.into_iter().map(f64::from).collect()
}

/// All the points in one batch.
pub fn host_batch() -> Result<Pair> {
    let column = |of: fn(usize) -> f64| {
        let values: Vec<_> = (0..POINTS).map(|point| of(point) as f32).collect();
        Tensor::from_vec(values, (POINTS, 1), &Device::Cpu)
    };
    Ok((column(x_of)?, column(y_of)?))
}

/// Settings that print nothing, and leave the process as it is.
pub fn quiet(dir: &Path) -> TrainerBuilder {
    Trainer::builder()
        .root_dir(dir)
        .seed(7)
        .accelerator(Accelerator::Cpu)
        .threads(2)
        .loggers(Vec::new())
        .log_every_n_steps(1)
        .enable_progress_bar(false)
        .enable_model_summary(false)
        .handle_signals(false)
        .tune_process(false)
}

pub fn fit(settings: TrainerBuilder, batch_size: usize) -> Result<Fitted<Line>> {
    settings.build()?.fit::<Line>(&CONFIG, &LineData { batch_size })
}

#[test]
fn a_module_trains_evaluates_and_reloads() -> Result<()> {
    let dir = tempfile::tempdir().unwrap();
    let export = dir.path().join("line.safetensors");
    let best = ModelCheckpoint::new().monitor("val_loss").mode(Goal::Min);
    let fitted = fit(quiet(dir.path()).max_epochs(2).checkpoint(best).export(&export), 4)?;

    let reference = Reference::trained(2, 4);
    let loss = reference.loss(0..POINTS);
    let report: Report = fitted.report;
    assert_close(&fitted.model.parameters(), &reference.parameters);
    assert_eq!([report.global_step, report.calls, report.epochs], [8, 8, 2]);
    assert_eq!(report.skipped_updates, 0);
    assert_eq!(report.metrics.get("points"), Some(POINTS as f64));
    assert_close(&[report.metrics["weight"]], &reference.parameters[..1]);
    assert_close(&[report.metrics["val_loss"]], &[loss]);
    let first_loss = Reference::trained(1, 4).loss(0..POINTS);
    assert_close(&[report.best_model_score.unwrap()], &[loss.min(first_loss)]);
    assert!(report.best_model_path.unwrap().starts_with(report.log_dir.unwrap()));

    let trainer = quiet(dir.path()).build()?;
    let data = LineData { batch_size: 4 };
    let exported = Model::<Line>::load(&export)?;
    let saved = Model::<Line>::load_from_checkpoint(report.last_model_path.unwrap())?;
    assert_eq!(exported.parameters(), fitted.model.parameters());
    assert_eq!(saved.parameters(), fitted.model.parameters());
    assert_close(&[trainer.validate(&exported, &data)?.metrics["val_loss"]], &[loss]);
    assert_close(&[trainer.test(&saved, &data)?.metrics["test_loss"]], &[loss]);
    let predictions: Vec<Vec<Tensor>> = trainer.predict(&fitted.model, &data)?;
    let expected: Vec<_> = (0..POINTS).map(|point| reference.predict(point)).collect();
    assert_close(&values(&Tensor::cat(&predictions[0], 0)?), &expected);
    Ok(())
}

#[test]
fn hooks_run_in_their_documented_order() -> Result<()> {
    let dir = tempfile::tempdir().unwrap();
    let recorder = Recorder::default();
    let trainer = quiet(dir.path())
        .strategy(SingleDevice::new().gradient_accumulation(2))
        .max_epochs(1)
        .limit_val_batches(Limit::Batches(1))
        .limit_test_batches(Limit::Batches(1))
        .limit_predict_batches(Limit::Batches(1))
        .callback(recorder.clone())
        .build()?;
    let data = LineData { batch_size: 4 };
    let model = trainer.fit::<Line>(&CONFIG, &data)?.model;

    let pass_of = |stage: &str| {
        let parts = ["start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end"];
        parts.map(|part| format!("on_{stage}_{part}")).join(" ")
    };
    let validation = pass_of("validation");
    let update =
        "on_train_batch_start on_before_optimizer_step on_after_optimizer_step on_train_batch_end";
    assert_eq!(
        recorder.take().join(" "),
        format!(
            "setup on_fit_start on_sanity_check_start {validation} on_sanity_check_end \
             on_train_start on_train_epoch_start {update} {update} {validation} \
             on_train_epoch_end on_train_end on_fit_end teardown"
        )
    );
    assert_eq!(
        *model.hooks.lock().unwrap(),
        [
            "start of update 0",
            "before batch 0 of epoch 0",
            "after it on replica 0",
            "before batch 1 of epoch 0",
            "after it on replica 0",
            "start of update 1",
            "before batch 2 of epoch 0",
            "after it on replica 0",
            "before batch 3 of epoch 0",
            "after it on replica 0",
            "end of epoch 0",
        ]
    );

    trainer.test(&model, &data)?;
    assert_eq!(recorder.take().join(" "), format!("setup {} teardown", pass_of("test")));
    trainer.predict(&model, &data)?;
    assert_eq!(recorder.take().join(" "), format!("setup {} teardown", pass_of("predict")));
    Ok(())
}

#[test]
fn a_callback_reads_and_steers_the_run() -> Result<()> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("third.ckpt");
    let logger = MemoryLogger::default();
    let meddler = Meddler { checkpoint: path.clone() };
    // The callback asks to stop after five updates, which `min_steps` puts off by one.
    let settings = quiet(dir.path()).max_epochs(3).min_steps(6).callback(meddler);
    let fitted = fit(settings.logger(logger.clone()), 4)?;

    let rates = [LR, 2. * LR, LR, LR, LR, LR];
    let mut reference = Reference::new();
    let mut losses = Vec::new();
    let mut bias_gradients = Vec::new();
    let mut parameters = Vec::new();
    for (points, lr) in updates_of(4).chain(updates_of(4)).zip(rates) {
        let gradient = reference.gradient(points.clone());
        losses.push(reference.loss(points));
        bias_gradients.push(gradient[1]);
        reference.descend(gradient.map(|value| 0.5 * value), lr);
        parameters.push(reference.parameters);
    }
    assert_eq!(fitted.report.global_step, 6);
    assert_close(&fitted.model.parameters(), &reference.parameters);
    assert_close(&logger.values("train_loss"), &losses);
    assert_close(&logger.values("bias_gradient"), &bias_gradients);
    assert_close(&logger.values("rate"), &rates);
    let entries = logger.entries("train_loss");
    let times: Vec<_> = entries.iter().map(|entry| (entry.epoch, entry.step)).collect();
    assert_eq!(times, [(0, 0), (0, 1), (0, 2), (0, 3), (1, 4), (1, 5)]);
    assert_eq!(
        logger.log.lock().unwrap().media,
        ["note at 5: done", "spread at 5: from 1 to 4", "blank at 5: a picture"]
    );

    let checkpoint = Checkpoint::read(&path)?;
    assert_eq!([checkpoint.epoch(), checkpoint.global_step()], [0, 3]);
    assert_eq!(checkpoint.config()["optimizer"]["type"], "sgd");
    assert_close(&[checkpoint.metrics()["train_loss"]], &[losses[2]]);
    assert_close(&values(&checkpoint.tensors()["state_dict/line.bias"]), &[parameters[2][1]]);
    Ok(())
}

#[test]
fn an_optimizer_follows_its_schedule_groups_and_clipping() -> Result<()> {
    let optimizer = OptimizerConfig::new(HeavyBall { weight_decay: 0.25, ..HEAVY_BALL })
        .scheduler(Halving::default().warmup_steps(2))
        .group(ParamGroup::named(["*.bias"]).weight_decay(0.));

    let mut reference = Reference::new();
    let factors = [0.5, 1., 1., 1., 0.5, 0.5, 0.5, 0.5];
    for (points, factor) in updates_of(4).chain(updates_of(4)).zip(factors) {
        let mut gradient = reference.gradient(points).map(|value| value.clamp(-2., 2.));
        gradient[0] += 0.25 * reference.parameters[0];
        reference.descend(gradient, LR * factor);
    }
    // The generic accelerator takes a GPU's path, for which the optimizer has written nothing.
    for accelerator in [Accelerator::Cpu, Accelerator::Generic] {
        let dir = tempfile::tempdir().unwrap();
        let settings = quiet(dir.path())
            .accelerator(accelerator)
            .max_epochs(2)
            .optimizers(optimizer.clone())
            .gradient_clip_val(2.)
            .gradient_clip_algorithm(ClipAlgorithm::Value);
        assert_close(&fit(settings, 4)?.model.parameters(), &reference.parameters);
    }
    Ok(())
}

#[test]
fn an_optimizer_with_two_passes_is_chosen_by_its_type() -> Result<()> {
    let dir = tempfile::tempdir().unwrap();
    let optimizers = json!([{ "optimizer": { "type": "released_normalized", "lr": 0.25 } }]);
    let optimizers: Optimizers = serde_json::from_value(optimizers).unwrap();
    let fitted = fit(quiet(dir.path()).max_steps(3).optimizers(optimizers), 4)?;

    // The line stays below the points, so both parameters rise in every update.
    let distance = 0.25 * (1. + 1. / 2. + 1. / 3.);
    assert_close(&fitted.model.parameters(), &[INITIAL_WEIGHT + distance, INITIAL_BIAS + distance]);
    Ok(())
}

#[test]
fn a_stopped_run_resumes_with_the_state_of_every_part() -> Result<()> {
    let settings = |dir: &Path, logger: &MemoryLogger, stop_at: Option<usize>| {
        quiet(dir)
            .max_epochs(3)
            .optimizers(OptimizerConfig::new(HEAVY_BALL).scheduler(Halving::default()))
            .callback(LossSum { stop_at, ..LossSum::default() })
            .logger(logger.clone())
    };
    let whole_dir = tempfile::tempdir().unwrap();
    let whole_log = MemoryLogger::default();
    let whole = fit(settings(whole_dir.path(), &whole_log, None), 4)?;

    let dir = tempfile::tempdir().unwrap();
    let log = MemoryLogger::default();
    let stopped = fit(settings(dir.path(), &log, Some(6)), 4)?;
    let resumed = fit(settings(dir.path(), &log, None).resume(Resume::Last), 4)?;

    assert_eq!([stopped.report.global_step, resumed.report.global_step], [6, 12]);
    assert_eq!(resumed.report.log_dir, stopped.report.log_dir);
    assert_eq!(resumed.model.parameters(), whole.model.parameters());
    for name in ["train_loss", "mean_loss"] {
        assert_eq!(log.entries(name).len(), 12);
        assert_eq!(log.entries(name), whole_log.entries(name));
    }
    assert_eq!(log.log.lock().unwrap().opened_at, [0, 6]);
    assert_eq!(log.log.lock().unwrap().exit_codes, [0, 0]);
    Ok(())
}

#[test]
fn errors_keep_their_types() -> Result<()> {
    let dir = tempfile::tempdir().unwrap();
    let endless = HeavyBall { momentum: 1., ..HEAVY_BALL };
    let refusal = fit(quiet(dir.path()).max_steps(1).optimizers(endless), 4).unwrap_err();
    assert!(matches!(&refusal, Error::Config(message) if message.contains("never slows")));
    assert_eq!(refusal.exit_code(), 2);

    let recorder = Recorder::default();
    let logger = MemoryLogger::default();
    let settings = quiet(dir.path()).max_steps(4).callback(recorder.clone()).logger(logger.clone());
    let config = LineConfig { fails_at: Some(2), ..CONFIG };
    match settings.build()?.fit::<Line>(&config, &LineData { batch_size: 4 }).unwrap_err() {
        Error::Replica { replica: 0, step: "training_step", source } => {
            assert!(matches!(*source, Error::Data(message) if message == "a bad point"));
        }
        other => panic!("{other}"),
    }
    assert!(recorder.take().ends_with(&["on_train_batch_start", "on_exception", "teardown"]));
    assert_eq!(logger.values("train_loss").len(), 2);
    assert_eq!(logger.log.lock().unwrap().exit_codes, [1]);
    Ok(())
}

#[test]
fn a_loop_of_ones_own_trains_and_infers() -> Result<()> {
    let settings = Trainer::builder()
        .accelerator(Accelerator::Cpu)
        .tune_process(false)
        .strategy(SingleDevice::new().gradient_accumulation(4).recompute(true))
        .optimizers(HEAVY_BALL);
    let mut wrapped = Wrapped::<Line>::with_settings(&CONFIG, settings)?;
    let batch = host_batch()?;
    assert!(wrapped.compile(&batch)?.is_none());

    let mut reference = Reference::new();
    for lr in [LR, 0.5 * LR, 2. * LR] {
        wrapped.set_lr(lr)?;
        let outputs = wrapped.train(&batch)?;
        // A call returns the outputs of its last micro batch, and logs the mean over all.
        assert_close(&values(&outputs["loss"]), &[reference.loss(12..POINTS)]);
        assert_close(&values(outputs.get("x").unwrap()), &[12, 13, 14, 15].map(x_of));
        assert_close(&[wrapped.metrics().unwrap()["train_loss"]], &[reference.loss(0..POINTS)]);
        reference.descend(reference.gradient(0..POINTS), lr);
    }
    assert_close(&wrapped.model().parameters(), &reference.parameters);
    let expected: Vec<_> = (0..POINTS).map(|point| reference.predict(point)).collect();
    assert_close(&values(&wrapped.infer(&batch)?["predictions"]), &expected);
    Ok(())
}
